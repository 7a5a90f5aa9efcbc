"""A snapshot as a file: an uncompressed ZIP of a JSON manifest and safetensors chunks."""

from __future__ import annotations

import errno
import itertools
import json
import math
import os
import re
import secrets
import shutil
import threading
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from .snapshot import (
    PART_BYTES,
    Array,
    Snapshot,
    check_header,
    damaged,
    dtype_name,
    dtype_named,
    parsing,
    whole,
)

PathLike = str | os.PathLike[str]

MANIFEST = "manifest.json"
MEMBER_BYTES = 64_000_000  # the most that is read of one entry in the ZIP
QUIET_SECONDS = 2.0  # before a progress bar shows
_REMEDY = "Pass a file that save() wrote."
_SAFETENSORS_DTYPES = {
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float32: "F32",
    torch.float64: "F64",
}
_writing: set[Path] = set()  # the partial files of this process's saves under way


def write(file: BinaryIO, snapshot: Snapshot) -> None:
    listed = {
        name: {"dtype": dtype_name(array.dtype), "shape": array.shape}
        for name, array in snapshot.arrays.items()
    }
    manifest = snapshot.header() | {"settings": snapshot.settings, "arrays": listed}
    total = sum(array.nbytes for array in snapshot.arrays.values())
    with zipfile.ZipFile(file, "w") as archive, _progress("Saving", total) as progress:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
        for name, array in snapshot.arrays.items():
            size = PART_BYTES // array.dtype.itemsize
            chunks = (chunk for part in array.parts for chunk in part.split(size) if len(chunk))
            for number, chunk in enumerate(chunks):
                with archive.open(_member(name, number), "w") as member:
                    member.write(_preamble(name, chunk))
                    member.write(chunk.cpu().view(torch.uint8).numpy().data)
                progress.update(chunk.nbytes)


def _preamble(name: str, chunk: Tensor) -> bytes:
    """A lone tensor's safetensors header. The library's own writer is slower than a disk."""
    entry = {
        "dtype": _SAFETENSORS_DTYPES[chunk.dtype],
        "shape": [len(chunk)],
        "data_offsets": [0, chunk.nbytes],
    }
    text = json.dumps({name: entry}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def read(path: PathLike) -> Iterator[Snapshot]:
    """The file's snapshot, whose arrays are read, and checked, as they are used."""
    source = path_of(path)
    origin = f"'{source}'"
    with open(source, "rb") as file, _opened(file, origin) as zipped:
        archive = _Members(zipped)
        if MANIFEST not in archive.listed:
            raise ValueError(
                f"{origin} has no {MANIFEST}, so it is damaged or not a replaycompact checkpoint. "
                f"{_REMEDY} One from torch.save goes to torch.load, then to load_state_dict."
            )
        text = _bytes_of(archive, MANIFEST, origin)
        with parsing(origin):
            manifest = json.loads(text)
        check_header(origin, manifest, _REMEDY)
        size = sum(min(info.file_size, MEMBER_BYTES) for info in archive.listed.values())
        with _progress("Loading", size) as progress, ThreadPoolExecutor(1) as pool:
            with parsing(origin):
                settings, arrays = dict(manifest["settings"]), {}
                for name, entry in manifest["arrays"].items():
                    dtype = dtype_named(entry["dtype"])
                    shape = tuple(whole(f"an axis of {name!r}", n, 0) for n in entry["shape"])
                    members = _members(archive, origin, name, pool)
                    parts = _chunks(members, origin, name, dtype, math.prod(shape), progress)
                    arrays[name] = Array(dtype, shape, parts)
            if (total := sum(array.nbytes for array in arrays.values())) > size:
                raise damaged(origin, f"it lists {total:,} bytes of arrays, but has {size:,}")
            yield Snapshot(settings, arrays, origin)


class _Members:
    """A ZIP's files, by the names that `write` gave them.

    One that was unpacked and packed again may be compressed, and have them all in a folder.
    """

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self.read = zipped.read
        listed = {info.filename.replace("\\", "/"): info for info in zipped.infolist()}
        manifests = [name for name in listed if f"/{name}".endswith(f"/{MANIFEST}")]
        folder = manifests[0].removesuffix(MANIFEST) if len(manifests) == 1 else ""
        self.listed = {name.removeprefix(folder): info for name, info in listed.items()}


def _opened(file: BinaryIO, origin: str) -> zipfile.ZipFile:
    start = file.read(4)
    if not b"PK\x03\x04".startswith(start):
        raise ValueError(f"{origin} is not a ZIP, so not a replaycompact checkpoint. {_REMEDY}")
    try:
        return zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise damaged(origin, "it is truncated, or the index at its end is altered") from error


def _members(
    archive: _Members, origin: str, name: str, pool: Executor
) -> Iterator[tuple[str, bytes]]:
    """An array's members. The next is read and checksummed while this one is copied into place."""
    coming = pool.submit(_bytes_of, archive, _member(name, 0), origin)
    for number in itertools.count():
        # The one past the last is missing, which raises only if it is asked for.
        due, coming = coming, pool.submit(_bytes_of, archive, _member(name, number + 1), origin)
        yield _member(name, number), due.result()


def _chunks(
    members: Iterator[tuple[str, bytes]],
    origin: str,
    name: str,
    dtype: torch.dtype,
    count: int,
    progress: tqdm[Any],
) -> Iterator[Tensor]:
    while count:
        member, data = next(members)
        try:
            chunk = safetensors.torch.load(data)[name]
        except (safetensors.SafetensorError, KeyError) as error:
            raise damaged(origin, f"{member} does not hold the tensor {name!r}") from error
        if chunk.dtype != dtype or chunk.ndim != 1 or not 0 < len(chunk) <= count:
            found = f"{chunk.dtype} {list(chunk.shape)}"
            raise damaged(origin, f"{member} holds {found}, where {count} of {dtype} remain")
        count -= len(chunk)
        progress.update(len(data))
        yield chunk


def _bytes_of(archive: _Members, member: str, origin: str) -> bytes:
    try:
        info = archive.listed[member]
    except KeyError:
        raise damaged(origin, f"{member} is missing") from None
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{origin} is damaged, or was zipped again by a method other than deflate. Unpack it, "
            "and zip it with the default settings or without compression."
        )
    if info.header_offset < 0 or max(info.file_size, info.compress_size) > MEMBER_BYTES:
        raise damaged(origin, f"{member} has an impossible place or size")
    try:
        return archive.read(info)
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError, zlib.error) as error:
        raise damaged(origin, f"{member} is altered ({error or 'it ends early'})") from error


def _member(name: str, number: int) -> str:
    return f"{name}/{number:06d}.safetensors"


class _Bar(tqdm):
    # tqdm's own lock spans forked processes, so one killed while saving would hang all the rest.
    _lock = threading.RLock()
    monitor_interval = 0


def _progress(verb: str, total: int) -> tqdm[Any]:
    return _Bar(
        desc=f"{verb} the replay buffer",
        total=total,
        unit="B",
        unit_scale=True,
        delay=QUIET_SECONDS,
        mininterval=QUIET_SECONDS / 4,
        leave=False,
    )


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
    _delete_leftovers(target)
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


def _delete_leftovers(target: Path) -> None:
    """Delete what killed saves to this path left, each as large as a checkpoint."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.(\d{{1,9}})-[0-9a-f]{{8}}\.partial")
    for entry in target.parent.iterdir():
        if match := pattern.fullmatch(entry.name):
            # A restarted container gives its process the same id as before.
            pid = int(match[1])
            if not (entry in _writing if pid == os.getpid() else psutil.pid_exists(pid)):
                with suppress(OSError):
                    entry.unlink()
