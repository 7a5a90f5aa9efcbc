"""`FileAllocator`: what fits in a folder, and what to tell the user when something does not."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..store import RowStore, memory
from ..store.protocols import Allocator
from . import files, forks
from .advice import PageAdvice

_REMEDIES = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EFBIG, errno.EDQUOT), "Free some space, or pass another folder."
    ),
    errno.EMFILE: "Raise the limit on open files, as with ulimit -n.",
}


class FileAllocator:
    """An `Allocator` that maps each array to a scratch file of its own in `folder`."""

    def __init__(self, folder: Any) -> None:
        self.folder = Path(checked_name(folder)).expanduser().resolve()
        self.advice = PageAdvice() if sys.platform == "linux" else None

    def attach(self, store: RowStore) -> None:
        if store.device.type != "cpu":
            raise ValueError(
                f"folder is '{self.folder}', but the rows would be on '{store.device}', which "
                f"cannot read files. Pass device='cpu' with sample_device='{store.device}', or "
                "leave folder out."
            )
        self.allocate(1, store.device)  # so that a bad folder shows now, and not at the first add
        forks.guard(store)

    def require(self, capacity: int, row_bytes: int, device: torch.device) -> None:
        each = memory.BOOKKEEPING_BYTES
        if capacity * each > (free := memory.free_bytes(device)):
            raise MemoryError(
                f"capacity is {capacity:,}, whose keys and priorities need {capacity * each:,} "
                f"bytes of memory even with folder=, but {free:,} are free. Pass a capacity under "
                f"{free // each:,}."
            )
        if capacity * row_bytes > (free := self._free_bytes()):
            raise OSError(
                errno.ENOSPC,
                f"capacity is {capacity:,}, which needs {capacity * row_bytes:,} bytes in folder "
                f"'{self.folder}' ({row_bytes:,} a row), but {free:,} are free. Free some space, "
                f"or pass another folder or a capacity under {free // row_bytes:,}.",
            )

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        if not nbytes:
            return memory.allocate(0, device)
        free = self._free_bytes()
        with self._explained(f"{nbytes:,} bytes cannot be reserved there"):
            # An attempt would fill the disk for other programs before it failed.
            if nbytes > free:
                raise OSError(errno.ENOSPC, f"only {free:,} are free")
            mapping = files.mapped(self.folder, nbytes)
        with torch.inference_mode(False):
            array = torch.frombuffer(mapping, dtype=torch.uint8)
        if self.advice is not None:
            self.advice.watch(array.data_ptr(), mapping)
        return array

    def _free_bytes(self) -> int:
        with self._explained("it cannot be used as one"):
            # Each time, since the folder looks empty and so may have been cleared away.
            self.folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(self.folder).free
        if files.is_in_memory(self.folder):
            return min(free, memory.free_bytes(torch.device("cpu")))
        return free

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = _REMEDIES.get(error.errno or 0, "Mend that, or pass another folder.")
            raise OSError(
                error.errno,
                f"folder is '{self.folder}', but {problem}: {error.strerror or error}. {remedy}",
            ) from error


def checked_name(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder is {folder!r}. Pass a folder's name, as a str or a Path.")
    return os.fspath(folder)


def allocator_for(folder: Any) -> Allocator:
    """What a `folder=` argument stands for."""
    return memory if folder is None else FileAllocator(folder)


def folder_of(store: RowStore) -> str | None:
    return str(store.allocator.folder) if isinstance(store.allocator, FileAllocator) else None


def unpickled_folder(folder: str | None, device: torch.device | str | None) -> str | None:
    """A pickle's folder, if it suits. It takes no arguments, and must open on any machine."""
    if folder is None or torch.device(device or "cpu").type != "cpu":
        return None
    if os.path.isdir(folder) and os.access(folder, os.W_OK):
        return folder
    warnings.warn(
        f"This buffer was pickled with folder='{folder}', which is missing or read-only here, so "
        "its rows are now in memory. To have them on disk, make that folder first.",
        RuntimeWarning,
        stacklevel=3,
    )
    return None
