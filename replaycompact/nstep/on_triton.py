"""n-step returns, in one launch."""

import math
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..kernels.on_triton.header import NO_ERROR
from ..kernels.on_triton.launch import (
    Kernel,
    cdiv,
    decode_unspecialized,
    encode_unspecialized,
    power_of_two,
)
from ..kernels.on_triton.rows import ROWS, copy_rows
from ..kernels.state import Write
from .pending import Pending


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p, places, columns = pending, [], []
    if step is not None:
        for held, source in zip(p.held, step.sources, strict=True):
            place, (_, cells, size) = (source.data_ptr(), step.strides(source)[0]), held.shape
            places.append(encode_unspecialized(*place, held.data_ptr()))
            columns.append((size, math.gcd(16, size, *place), cells))
    # A lane's cursor is read and then moved, so one program does all of the lane's work.
    _fold(
        (cdiv(p.envs, ROWS), 1),
        p.device,
        *(p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order),
        *(p.envs, tuple(places), reward, *ends),
        *((None, None) if step is None else (step.errors, step.order)),
        *(tuple(columns), p.n, power_of_two(p.n), ROWS),
    )


@Kernel
def _fold(
    rewards: tl.tensor,
    errors: tl.tensor,
    heads: tl.tensor,
    counts: tl.tensor,
    powers: tl.tensor,
    returns: tl.tensor,
    discounts: tl.tensor,
    orders: tl.tensor,
    envs: tl.int64,
    places: tl.tuple,
    reward: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    error: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
    CELLS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = env < envs
    head, count = tl.load(heads + env, real, other=0), tl.load(counts + env, real, other=0)
    active = real
    if mask is not None:
        active &= tl.load(mask + env, real, other=0) != 0
    if len(COLUMNS) > 0:
        newest = (head + count) % N
        tl.store(rewards + env * N + newest, tl.load(reward + env, active), active)
        bits = tl.full((ROWS,), NO_ERROR, tl.int32)
        if error is not None:
            bits = tl.load(error + env, active).to(tl.int32, bitcast=True)
        tl.store(errors + env * N + newest, bits, active)
        for c in tl.static_range(len(COLUMNS)):
            row = (newest % COLUMNS[c][2]).to(tl.int64) * envs + env
            to = decode_unspecialized(places[c][2]) + row * COLUMNS[c][0]
            source = decode_unspecialized(places[c][0]) + env * decode_unspecialized(places[c][1])
            copy_rows(to, source, active, COLUMNS[c][0], COLUMNS[c][1])
        count += active.to(tl.int32)
    tl.debug_barrier()

    terminal = tl.load(terminated + env, active, other=0) != 0
    ended = terminal | (tl.load(truncated + env, active, other=0) != 0)
    finished = tl.where(ended, count, count // N)
    cell, lane = tl.arange(0, CELLS)[None, :], env[:, None] * N
    inside = real[:, None] & (cell < N)
    place = (cell + N - head[:, None]) % N
    done = inside & (place < finished[:, None])
    horizon = count[:, None] - place
    total = tl.zeros((ROWS, CELLS), tl.float64)
    for k in range(N):
        term = tl.load(rewards + lane + (cell + k) % N, done & (k < horizon), other=0.0)
        total += tl.load(powers + k) * term.to(tl.float64)
    discount = tl.load(powers + horizon, done & ~terminal[:, None], other=0.0)
    tl.store(returns + lane + cell, total.to(tl.float32), done)
    tl.store(discounts + lane + cell, discount.to(tl.float32), done)
    tl.store(orders + lane + cell, tl.where(done, place + 1, 0), inside)
    tl.store(heads + env, (head + finished) % N, real)
    tl.store(counts + env, count - finished, real)
