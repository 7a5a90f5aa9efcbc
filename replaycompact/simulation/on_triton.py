"""Each env's last few frames, kept in order, in one launch."""

import math

import triton.language as tl
from torch import Tensor

from ..kernels.on_triton.launch import (
    Kernel,
    cdiv,
    decode_unspecialized,
    encode_unspecialized,
    power_of_two,
)
from ..kernels.on_triton.rows import unsigned

_TILE = 2048  # words that a program holds at a time


def shift(frames: Tensor, lengths: Tensor, data: Tensor | None, mask: Tensor | None) -> None:
    envs, length = frames.shape[:2]
    size = frames.nbytes // (envs * length)
    source = () if data is None else (data.data_ptr(), data.stride(0) * data.itemsize)
    word = math.gcd(8, size, *source)
    width = min(power_of_two(length * size // word), _TILE)
    # An env's length is read and then changed, so one program does all of the env's work.
    _shift(
        (cdiv(envs, _TILE // width),),
        frames.device,
        *(lengths, mask, envs, encode_unspecialized(frames.data_ptr(), *source)),
        *(data is None, length, size // word, word, _TILE // width, width),
    )


@Kernel
def _shift(
    lengths: tl.tensor,
    mask: tl.tensor,
    envs: tl.int64,
    places: tl.tuple,
    CLEAR: tl.constexpr,
    LENGTH: tl.constexpr,
    FRAME: tl.constexpr,
    SIZE: tl.constexpr,
    ENVS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    WORD: tl.constexpr = unsigned(SIZE)
    BLOCK: tl.constexpr = LENGTH * FRAME
    env = tl.program_id(0).to(tl.int64) * ENVS + tl.arange(0, ENVS)
    chosen = env < envs
    if mask is not None:
        chosen &= tl.load(mask + env, chosen, other=0) != 0
    count = tl.load(lengths + env, chosen, other=0)
    frames = (decode_unspecialized(places[0]) + env * (BLOCK * SIZE)).to(tl.pointer_type(WORD))[
        :, None
    ]
    # Going up, a tile reads only what no earlier tile has written.
    for start in range(0, BLOCK, WIDTH):
        word = (start + tl.arange(0, WIDTH).to(tl.int64))[None, :]
        inside = chosen[:, None] & (word < BLOCK)
        if CLEAR:
            values = tl.zeros((ENVS, WIDTH), WORD)
        else:
            data = (decode_unspecialized(places[1]) + env * decode_unspecialized(places[2])).to(
                tl.pointer_type(WORD)
            )[:, None]
            kept = (count[:, None] > 0) & (word < BLOCK - FRAME)
            values = tl.load(tl.where(kept, frames + (word + FRAME), data + word % FRAME), inside)
        tl.debug_barrier()
        tl.store(frames + word, values, inside)
    tl.store(lengths + env, tl.minimum(count + 1, 0 if CLEAR else LENGTH), chosen)
