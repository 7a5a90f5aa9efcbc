"""n-step returns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..state import NO_ERROR, Pending, Write
from .machine import address_of, at, copy_bytes, words
from .threads import Parallel


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p = pending
    if p.bound is None:
        arrays = [p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order]
        p.bound = (
            [p.n, *[array.data_ptr() for array in arrays]],
            [(held.data_ptr(), *held.shape[1:]) for held in p.held],
            p.envs * sum(held.shape[2] for held in p.held),
        )
    own, columns, work = p.bound
    job = [*own, reward.data_ptr(), ends[0].data_ptr(), ends[1].data_ptr()]
    if step is None:
        job += (0, 0, 0)
    else:
        job += (address_of(step.errors), address_of(step.order), len(columns))
        for column, source in zip(columns, step.sources, strict=True):
            job += (*column, source.data_ptr(), step.strides(source)[0])
    _fold(p.envs, work, job)


@Parallel
def _fold(first: int, last: int, job: int) -> None:
    h = words(job, 9)
    n, rewards, errors = h[0], at(h[1], np.float32), at(h[2], np.int32)
    heads, counts, powers = at(h[3], np.int32), at(h[4], np.int32), at(h[5], np.float64)
    returns, discounts, order = at(h[6], np.float32), at(h[7], np.float32), at(h[8], np.int32)
    reward, terminals, truncations, error, mask, columns = words(job + 8 * 9, 6)
    for env in range(first, last):
        lane, head, count = env * n, heads[env], np.int64(counts[env])
        for cell in range(n):
            order[lane + cell] = 0
        if columns:
            if mask and not at(mask, np.uint8)[env]:
                continue
            cell = (head + count) % n
            rewards[lane + cell] = at(reward, np.float32)[env]
            errors[lane + cell] = at(error, np.int32)[env] if error else NO_ERROR
            for column in range(columns):
                held, cells, size, source, stride = words(job + 8 * (15 + 5 * column), 5)
                to = held + (lane + cell if cells > 1 else env) * size
                copy_bytes(to, source + env * stride, size)
            count += 1
        terminated = at(terminals, np.uint8)[env]
        finished = count if terminated or at(truncations, np.uint8)[env] else np.int64(count == n)
        for place in range(finished):
            total, cell = 0.0, head + place
            for k in range(count - place):
                total += powers[k] * rewards[lane + (cell + k if cell + k < n else cell + k - n)]
            cell = lane + (cell if cell < n else cell - n)
            returns[cell] = total
            discounts[cell] = 0.0 if terminated else powers[count - place]
            order[cell] = place + 1
        heads[env] = (head + finished) % n
        counts[env] = count - finished
