"""Rows in files, for a CPU buffer that is larger than memory: `ReplayBuffer(..., folder=)`."""

from .allocator import FileAllocator, allocator_for, checked_name, folder_of, unpickled_folder

__all__ = ["FileAllocator", "allocator_for", "checked_name", "folder_of", "unpickled_folder"]
