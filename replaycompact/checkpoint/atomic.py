"""Replacing a file so that, whatever happens, its path holds the whole old or the whole new one."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

PathLike = str | os.PathLike[str]

_writing: set[Path] = set()


def path_of(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file's name, as a str or a Path.")
    # Following links means that a save replaces the file, and not a link to it.
    found = Path(path).expanduser().resolve()
    if os.fspath(path).endswith(("/", os.sep)) or found.is_dir():
        raise IsADirectoryError(
            f"path is {os.fspath(path)!r}, a folder. A checkpoint is one file, so pass a name "
            f"such as {os.path.join(path, 'buffer.zip')!r}."
        )
    return found


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk."""
    target = path_of(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"path is '{target}', which is a pipe or a device. Pass a file's name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target)
    partial = target.with_name(f".{target.name}.{os.getpid()}-{secrets.token_hex(4)}.partial")
    _writing.add(partial)
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        cause = error.strerror or error
        remedy = "Free some space" if error.errno == errno.ENOSPC else "Mend that"
        message = f"'{target}' was not saved, and is as it was: {cause}. {remedy}, or pass another"
        raise OSError(error.errno, f"{message} path.") from error
    finally:
        _writing.discard(partial)
        with suppress(OSError):
            partial.unlink()
    # The new name survives a power cut only once its folder is on disk. Windows opens no folders.
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _sweep(target: Path) -> None:
    """Delete what killed saves to this path left, each as large as a checkpoint."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.(\d{{1,9}})-[0-9a-f]{{8}}\.partial")
    for entry in target.parent.iterdir():
        if match := pattern.fullmatch(entry.name):
            # A restarted container gives its process the same id as before.
            pid = int(match[1])
            if not (entry in _writing if pid == os.getpid() else psutil.pid_exists(pid)):
                with suppress(OSError):
                    entry.unlink()
