"""`NStepKernels` for a CPU. Each kernel reads its arguments from `job`, in the caller's order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.machine import Pointer, address_of, at, copy_bytes, on_stack, words
from ..kernels.on_numba.threads import parallel
from ..kernels.on_numba.translate import helper
from ..kernels.state import NO_ERROR, Write
from .pending import Pending, RunPlan

BUNDLE = Bundle("nstep", __name__)
_BLOCK = 256  # envs
_NO_ROW = -1  # the origin in a column that a lane has no row for, which `pick` skips
_COLUMNS = 15  # where the fields begin in the job of `_fold`
_data_ptr = Tensor.data_ptr


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p = pending
    if p.prepared is None:
        arrays = [p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order]
        p.prepared = (
            [p.n, *[array.data_ptr() for array in arrays]],
            [word for held in p.held for word in _column(held)],
            p.envs * (256 + sum(held.shape[2] for held in p.held)),
        )
    own, columns, work = p.prepared
    job = [*own, reward.data_ptr(), ends[0].data_ptr(), ends[1].data_ptr()]
    if step is None:
        job += (0, 0, 0)
    else:
        job += (address_of(step.errors), address_of(step.order), len(p.held), *columns)
        job[_COLUMNS + 3 :: 5] = map(_data_ptr, step.sources)
        if not step.contiguous:
            job[_COLUMNS + 4 :: 5] = [step.strides(source)[0] for source in step.sources]
    _fold(p.envs, work, job)


def _column(held: Tensor) -> tuple[int, int, int, int, int]:
    """What `_hold` reads of a field. The last two are its source's address and stride."""
    return held.data_ptr(), _cell_stride(held), held.shape[2], 0, held.shape[2]


def _cell_stride(held: Tensor) -> int:
    """0 for a field that has only one cell, so that every cell's number leads to it."""
    return held.stride(1) if held.shape[1] > 1 else 0


@helper
def _wrap(cell: int, n: int) -> int:
    return cell if cell < n else cell - n


@helper
def _discounted(
    rewards: Pointer, lane: int, n: int, cell: int, count: int, powers: Pointer
) -> float:
    """The return over `count` of a lane's cells, from this one on."""
    total = 0.0
    for k in range(count):
        total += powers[k] * rewards[lane + cell]
        cell = 0 if cell + 1 == n else cell + 1
    return total


@helper
def _hold(fields: int, columns: int, start: int, count: int, cells: Pointer) -> None:
    """Copy the fields of a block of envs to their `cells`, where a negative cell skips the env.

    Neighbours that use the same cell take one long copy, and without masks all of them do.
    """
    i = 0
    while i < count:
        cell, end = cells[i], i + 1
        while end < count and cells[end] == cell:
            end += 1
        for column in range(columns if cell >= 0 else 0):
            held, pitch, size, source, stride = words(fields + 8 * 5 * column, 5)
            env, together = start + i, end - i if stride == size else 1
            while env < start + end:
                copy_bytes(held + cell * pitch + env * size, source + env * stride, together * size)
                env += together
        i = end


@parallel(BUNDLE)
def _fold(first: int, last: int, job: int) -> None:
    h = words(job, 9)
    n, rewards, errors = h[0], at(h[1], np.float32), at(h[2], np.int32)
    heads, counts, powers = at(h[3], np.int32), at(h[4], np.int32), at(h[5], np.float64)
    returns, discounts, order = at(h[6], np.float32), at(h[7], np.float32), at(h[8], np.int32)
    reward, terminals, truncations, error, mask, columns = words(job + 8 * 9, 6)
    cells = on_stack(_BLOCK, np.int32)
    for start in range(first, last, _BLOCK):
        stop = min(start + _BLOCK, last)
        for cell in range(start * n, stop * n):
            order[cell] = 0
        for env in range(start, stop):
            lane, head, count = env * n, heads[env], np.int64(counts[env])
            if columns:
                if mask and not at(mask, np.uint8)[env]:
                    cells[env - start] = -1
                    continue
                cells[env - start] = cell = _wrap(head + count, n)
                rewards[lane + cell] = at(reward, np.float32)[env]
                errors[lane + cell] = at(error, np.int32)[env] if error else NO_ERROR
                count += 1
            terminated = at(terminals, np.uint8)[env]
            ended = terminated | at(truncations, np.uint8)[env]
            finished = count if ended else np.int64(count == n)
            for place in range(finished):
                cell = _wrap(head + place, n)
                returns[lane + cell] = _discounted(rewards, lane, n, cell, count - place, powers)
                discounts[lane + cell] = 0.0 if terminated else powers[count - place]
                order[lane + cell] = place + 1
            heads[env], counts[env] = _wrap(head + finished, n), count - finished
        if columns:
            _hold(job + 8 * _COLUMNS, columns, start, stop - start, cells)


def plan_run(
    pending: Pending, reward: Tensor, ends: Sequence[Tensor], mask: Tensor | None
) -> RunPlan:
    p, (envs, steps) = pending, reward.shape
    heads, counts, rewards = p.heads.clone(), p.counts.clone(), p.rewards.clone()
    starts = _empty(torch.int64, steps + 1)
    job = [p.n, steps, address_of(mask), *_addresses(*ends, counts, starts)]
    _lay_out_columns(envs, 0, job)  # 0 bytes of work keeps it on one thread, as it must be
    columns = int(starts[-1])
    plan = RunPlan(
        first_column=_empty(torch.int64, columns),
        is_row=_empty(torch.bool, envs, columns),
        first=_empty(torch.int32, envs, columns),
        last=_empty(torch.int32, envs, columns),
        returns=_empty(torch.float32, envs, columns),
        discounts=_empty(torch.float32, envs, columns),
        cells=_empty(torch.int32, envs, p.n),
        newest=_empty(torch.int32, envs, 1),
        heads=heads,
        counts=counts,
    )
    job += _addresses(reward, rewards, p.powers, *plan[:-1])
    _plan_run(envs, 64 * envs * columns, job)
    return plan


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _addresses(*arrays: Tensor) -> list[int]:
    return [array.data_ptr() for array in arrays]


@parallel(BUNDLE)
def _lay_out_columns(first: int, last: int, job: int) -> None:
    """Fill `starts` with each step's first column, followed by the number of columns."""
    n, steps, mask, terminals, truncations, counts, address = words(job, 7)
    starts = at(address, np.int64)
    for step in range(steps):
        starts[step + 1] = 1
    for env in range(first, last):
        count = np.int64(at(counts, np.int32)[env])
        for step in range(steps):
            i = env * steps + step
            if not mask or at(mask, np.uint8)[i]:
                if at(terminals, np.uint8)[i] | at(truncations, np.uint8)[i]:
                    starts[step + 1], count = max(starts[step + 1], count + 1), 0
                else:
                    count = min(count + 1, n - 1)
    starts[0] = 0
    for step in range(steps):
        starts[step + 1] += starts[step]


@parallel(BUNDLE)
def _plan_run(first: int, last: int, job: int) -> None:
    """`_fold` for each step, on copies of the cursors and rewards, with origins for fields."""
    n, steps, mask, terminals, truncations = words(job, 5)
    h = words(job + 8 * 5, 14)
    counts, starts, reward = at(h[0], np.int32), at(h[1], np.int64), at(h[2], np.float32)
    rewards, powers, first_column = at(h[3], np.float32), at(h[4], np.float64), at(h[5], np.int64)
    is_row, firsts, lasts = at(h[6], np.uint8), at(h[7], np.int32), at(h[8], np.int32)
    returns, discounts = at(h[9], np.float32), at(h[10], np.float32)
    cells, newest, heads = at(h[11], np.int32), at(h[12], np.int32), at(h[13], np.int32)
    columns = starts[steps]
    if first == 0:
        for step in range(steps):
            for column in range(starts[step], starts[step + 1]):
                first_column[column] = starts[step]
    for env in range(first, last):
        lane, head, count = env * n, np.int64(heads[env]), np.int64(counts[env])
        for row in range(env * columns, (env + 1) * columns):
            is_row[row], firsts[row], lasts[row] = 0, _NO_ROW, _NO_ROW
        for cell in range(n):
            cells[lane + cell] = cell
        latest = 0
        for step in range(steps):
            i = env * steps + step
            if mask and not at(mask, np.uint8)[i]:
                continue
            cell, latest = _wrap(head + count, n), n + step
            rewards[lane + cell], cells[lane + cell] = reward[i], latest
            count += 1
            terminated = at(terminals, np.uint8)[i]
            finished = count if terminated | at(truncations, np.uint8)[i] else np.int64(count == n)
            for place in range(finished):
                row, cell = env * columns + starts[step] + place, _wrap(head + place, n)
                is_row[row], firsts[row], lasts[row] = 1, cells[lane + cell], latest
                returns[row] = _discounted(rewards, lane, n, cell, count - place, powers)
                discounts[row] = 0.0 if terminated else powers[count - place]
            head, count = _wrap(head + finished, n), count - finished
        heads[env], counts[env], newest[env] = head, count, latest


def pick(pending: Pending, held: Tensor, source: Tensor, origins: Tensor) -> Tensor:
    (envs, width), size, unit = origins.shape, held.shape[2], source.itemsize
    out = _empty(torch.uint8, envs, width, size)
    job = [pending.n, width, size, *_addresses(origins, out)]
    job += (held.data_ptr(), held.stride(0), _cell_stride(held))
    job += (source.data_ptr(), source.stride(0) * unit, source.stride(1) * unit)
    _pick(envs * width, envs * width * (size + 16), job)
    return out


@parallel(BUNDLE)
def _pick(first: int, last: int, job: int) -> None:
    n, width, size, origins, out = words(job, 5)
    held, held_env, held_cell, source, source_env, source_step = words(job + 8 * 5, 6)
    for env in range(first // width, (last - 1) // width + 1):
        cells, steps = held + env * held_env, source + env * source_env
        for i in range(max(first, env * width), min(last, (env + 1) * width)):
            origin = at(origins, np.int32)[i]
            if origin >= n:
                copy_bytes(out + i * size, steps + (origin - n) * source_step, size)
            elif origin != _NO_ROW:
                copy_bytes(out + i * size, cells + origin * held_cell, size)
