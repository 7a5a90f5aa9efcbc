"""n-step returns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.machine import Pointer, address_of, at, copy_bytes, on_stack, words
from ..kernels.on_numba.threads import parallel
from ..kernels.on_numba.translate import helper
from ..kernels.state import NO_ERROR, Write
from .pending import Pending

BUNDLE = Bundle("nstep", __name__)
_BLOCK = 256


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p = pending
    if p.prepared is None:
        arrays = [p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order]
        p.prepared = (
            [p.n, *[array.data_ptr() for array in arrays]],
            [(h.data_ptr(), h.stride(1) * (h.shape[1] > 1), h.shape[2]) for h in p.held],
            p.envs * (256 + sum(held.shape[2] for held in p.held)),
        )
    own, columns, work = p.prepared
    job = [*own, reward.data_ptr(), ends[0].data_ptr(), ends[1].data_ptr()]
    if step is None:
        job += (0, 0, 0)
    else:
        job += (address_of(step.errors), address_of(step.order), len(columns))
        for column, source in zip(columns, step.sources, strict=True):
            job += (*column, source.data_ptr(), step.strides(source)[0])
    _fold(p.envs, work, job)


@helper
def _wrap(cell: int, n: int) -> int:
    return cell if cell < n else cell - n


@helper
def _hold(column: tuple[int, ...], start: int, count: int, cells: Pointer) -> None:
    """Copy a block of envs' rows to their cells. Until masks part them, that is one long copy."""
    held, pitch, size, source, stride = column
    i = 0
    while i < count:
        cell, end = cells[i], i + 1
        while stride == size and end < count and cells[end] == cell:
            end += 1
        if cell >= 0:
            to = held + cell * pitch + (start + i) * size
            copy_bytes(to, source + (start + i) * stride, (end - i) * size)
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
                total, cell = 0.0, _wrap(head + place, n)
                for k in range(count - place):
                    total += powers[k] * rewards[lane + _wrap(cell + k, n)]
                returns[lane + cell] = total
                discounts[lane + cell] = 0.0 if terminated else powers[count - place]
                order[lane + cell] = place + 1
            heads[env], counts[env] = _wrap(head + finished, n), count - finished
        for column in range(columns):
            _hold(words(job + 8 * (15 + 5 * column), 5), start, stop - start, cells)
