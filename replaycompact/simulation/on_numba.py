"""Each env's last few frames, kept in order."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.machine import address_of, at, copy_bytes, words
from ..kernels.on_numba.threads import parallel
from ..kernels.on_numba.translate import helper

BUNDLE = Bundle("history", __name__)
_RUN = 8192  # bytes that slide at once, so that they are still in L1 when the new frames go in


def shift(frames: Tensor, lengths: Tensor, data: Tensor | None, mask: Tensor | None) -> None:
    shape, total = frames.shape, frames.nbytes
    size = total // (shape[0] * shape[1])
    source = stride = 0
    if data is not None:
        source = data.data_ptr()
        stride = size if data.is_contiguous() else data.stride(0) * data.itemsize
    job = [frames.data_ptr(), lengths.data_ptr(), address_of(mask), source, stride, shape[1], size]
    _shift(shape[0], total, job)


@intrinsic
def _slide(_: Any, to: Any, source: Any, size: Any) -> Any:
    """Copy bytes between ranges that may overlap."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, source = (builder.inttoptr(end, ir.IntType(8).as_pointer()) for end in args[:2])
        cgutils.raw_memmove(builder, to, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@helper
def _chosen(mask: int, env: int) -> bool:
    return mask == 0 or at(mask, np.uint8)[env] != 0


@helper
def _copy_rows(to: int, step: int, source: int, stride: int, count: int, size: int) -> None:
    for i in range(count):
        copy_bytes(to + i * step, source + i * stride, size)


@parallel(BUNDLE)
def _shift(begin: int, end: int, job: int) -> None:
    frames, lengths_at, mask, data, stride, length, size = words(job, 7)
    lengths, block = at(lengths_at, np.int64), length * size
    most = max(1, _RUN // block)
    while begin < end:
        if not _chosen(mask, begin):
            begin += 1
            continue
        stop = min(end, begin + most) if mask == 0 else begin + 1
        while stop < min(end, begin + most) and _chosen(mask, stop):
            stop += 1
        start = frames + begin * block
        if data == 0:
            for byte in range((stop - begin) * block):
                at(start, np.uint8)[byte] = 0
            for env in range(begin, stop):
                lengths[env] = 0
        else:
            # Neighbouring envs slide in one copy. That puts each one's oldest frame in the newest
            # place of the env before it, which the new frames then overwrite.
            _slide(start, start + size, (stop - begin) * block - size)
            least = length
            for env in range(begin, stop):
                least = min(least, lengths[env])
            _copy_rows(
                start + block - size, block, data + begin * stride, stride, stop - begin, size
            )
            for env in range(begin, stop if least < length else begin):
                if lengths[env] == 0:
                    _copy_rows(frames + env * block, size, data + env * stride, 0, length - 1, size)
                lengths[env] = min(lengths[env] + 1, length)
        begin = stop
