"""Parts of the arrays in an `.npz` file, of which NumPy itself reads only the whole."""

from __future__ import annotations

import io
import math
import struct
import tempfile
import zipfile
import zlib
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from . import source

_COPY_BYTES = 1 << 20


def open_array(file: NpzFile, key: str, cleanup: ExitStack) -> Any:
    """`file[key]`, or if that is large, something that reads its slices. The checksum is tested."""
    if (archive := file.zip) is None:
        raise ValueError("source is a closed .npz file. Pass it while it is open.")
    member = archive.getinfo(key if key in archive.namelist() else f"{key}.npy")
    try:
        with archive.open(member) as stream:
            old = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran, dtype = header(stream)
            if dtype.hasobject:  # refused later for its dtype, and never unpickled
                return np.empty(0, dtype)
            if member.file_size <= source.PIECE_BYTES // 8:
                return file[key]
            if member.file_size - stream.tell() < math.prod(shape) * dtype.itemsize:
                raise EOFError(f"it is too short for its shape {list(shape)}")
            if member.compress_type == zipfile.ZIP_STORED and type(archive.fp) is io.BufferedReader:
                offset = stream.tell() + _start_of(member, archive.fp)
                while stream.read(_COPY_BYTES):  # zipfile tests the checksum at the end
                    pass
                return _Mapped(archive.fp, offset, shape, dtype, fortran)
            # A compressed stream can only be read from its start, and each env starts elsewhere.
            unpacked = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while block := stream.read(_COPY_BYTES):
                unpacked.write(block)
            unpacked.flush()
            return _Mapped(unpacked, 0, shape, dtype, fortran)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise OSError(
            f"The dataset's {key} cannot be read, so its file may be damaged: {error}"
        ) from error


def _start_of(member: zipfile.ZipInfo, file: IO[bytes]) -> int:
    """Where a member's bytes begin. Its 30-byte header ends with the lengths of two more parts."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


class _Mapped:
    """An array in a file. It is mapped anew for each slice, so that no pages stay resident."""

    def __init__(
        self, file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: Any, fortran: bool
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._file, self._offset, self._fortran = file, offset, fortran

    def __getitem__(self, steps: slice) -> NDArray[Any]:
        order: Any = "F" if self._fortran else "C"
        whole = np.memmap(self._file, self.dtype, "r", self._offset, self.shape, order)
        return np.array(whole[steps], order="C")
