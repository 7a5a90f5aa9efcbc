"""A scratch file as memory. It has no name, so the system frees it however its process ends."""

from __future__ import annotations

import errno
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

if sys.platform != "win32":
    import resource

_ZEROS_BYTES = 1 << 22
_SPARE_DESCRIPTORS = 128  # for the rest of the program


def mapped(folder: Path, nbytes: int) -> mmap.mmap:
    """Zeros in a new file, with all their space taken now.

    A write to a mapping cannot raise: if it finds the disk full, a bus error ends the process.
    """
    file = tempfile.TemporaryFile(buffering=0, prefix="replaycompact-", dir=folder)  # noqa: SIM115
    try:
        _allow_open_files(file.fileno() + _SPARE_DESCRIPTORS)
        _reserve(file, nbytes)
        mapping = mmap.mmap(file.fileno(), nbytes)
        weakref.finalize(mapping, _release, file, os.getpid()).atexit = False
    except BaseException:
        file.close()  # or the traceback would hold what was reserved
        raise
    return mapping


def _allow_open_files(count: int) -> None:
    """Raise this process's own limit, often 1,024, which compressed frames' files would use up."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(OSError, ValueError):
                wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _reserve(file: IO[bytes], nbytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    zeros = memoryview(bytes(min(nbytes, _ZEROS_BYTES)))
    while left := nbytes - file.tell():
        file.write(zeros[:left])
    os.fsync(file.fileno())  # a network's file system may report a full disk only now


def _release(file: IO[bytes], owner: int) -> None:
    # Closing is not enough while a forked child, such as an env's worker, has the file open too.
    with file, suppress(OSError):
        if os.getpid() == owner:
            file.truncate(0)


def is_in_memory(folder: Path) -> bool:
    """Whether files there take memory and no disk, as in `/dev/shm` and on many systems `/tmp`."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((path for path in (folder, *folder.parents) if path in kinds), None)
    return nearest is not None and kinds[nearest] in ("tmpfs", "ramfs")
