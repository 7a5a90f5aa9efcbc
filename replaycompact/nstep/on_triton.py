"""`NStepKernels` for a GPU: a step takes one launch, and a run of steps is left to torch."""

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
from .on_torch import pick, plan_run
from .pending import Pending

__all__ = ["fold", "pick", "plan_run"]


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p, addresses, columns = pending, [], []
    if step is not None:
        for held, source in zip(p.held, step.sources, strict=True):
            address, stride, (_, cells, size) = (
                source.data_ptr(),
                step.strides(source)[0],
                held.shape,
            )
            addresses.append(encode_unspecialized(address, stride, held.data_ptr()))
            alignment = math.gcd(16, size, address, stride)
            columns.append((size, alignment, cells))
    # The grid splits only the envs: a second program on one lane could read a `head` or `count`
    # that the first has already advanced.
    _fold(
        (cdiv(p.envs, ROWS), 1),
        p.device,
        *(p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order),
        *(p.envs, tuple(addresses), reward, *ends),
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
    addresses: tl.tuple,  # for each field: the step's, its stride from env to env, and the cells'
    reward: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    error: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,  # for each field: its bytes, alignment and cells; empty with no step
    N: tl.constexpr,
    CELLS: tl.constexpr,  # `N`, rounded up to a power of two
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
            to = decode_unspecialized(addresses[c][2]) + row * COLUMNS[c][0]
            stride = decode_unspecialized(addresses[c][1])
            source = decode_unspecialized(addresses[c][0]) + env * stride
            copy_rows(to, source, active, COLUMNS[c][0], COLUMNS[c][1])
        count += active.to(tl.int32)
    tl.debug_barrier()  # other threads read the reward that was just stored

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
        # A plain product would be fused with the sum, and round unlike `plan_run`'s.
        total += tl.fma(tl.load(powers + k), term.to(tl.float64), tl.zeros_like(total))
    discount = tl.load(powers + horizon, done & ~terminal[:, None], other=0.0)
    tl.store(returns + lane + cell, total.to(tl.float32), done)
    tl.store(discounts + lane + cell, discount.to(tl.float32), done)
    tl.store(orders + lane + cell, tl.where(done, place + 1, 0), inside)
    tl.store(heads + env, (head + finished) % N, real)
    tl.store(counts + env, count - finished, real)
