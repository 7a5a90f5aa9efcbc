"""Rows in files, for a CPU buffer that is larger than memory: `ReplayBuffer(..., folder=)`.

Several buffers may use one folder, which is made if it is missing. A `resize` needs room for the
old files and the new. A folder that is itself in memory, such as `/dev/shm`, is held to the memory
that is free. Compressed frames lie in some hundreds of files, for which the process's soft limit on
open files is raised. `load_state_dict` keeps the receiver's folder, and `from_dataset(like=)` does
not pass one on.
"""

from .allocator import FileAllocator, allocator_for, checked_name, folder_of, unpickled_folder

__all__ = ["FileAllocator", "allocator_for", "checked_name", "folder_of", "unpickled_folder"]
