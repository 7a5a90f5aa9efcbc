"""n-step returns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..state import NO_ERROR, Pending, Write
from .machine import address_of, at, copy_bytes, kernel, share, table
from .threads import parts_for, spread


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    p = pending
    if p.bound is None:
        arrays = [p.rewards, p.errors, p.heads, p.counts, p.powers, p.returns, p.discounts, p.order]
        numbers = [p.envs, p.n, *[array.data_ptr() for array in arrays]]
        for held in p.held:
            numbers += (held.data_ptr(), *held.shape[1:])
        p.bound = table(numbers), p.envs * sum(held.shape[2] for held in p.held)
    job = [reward.data_ptr(), ends[0].data_ptr(), ends[1].data_ptr()]
    if step is not None:
        job += (address_of(step.errors), address_of(step.order))
        for source in step.sources:
            job += (source.data_ptr(), step.strides(source)[0])
    spread(_fold, parts_for(p.bound[1]), p.bound[0], table(job))


@kernel
def _fold(h: np.ndarray, job: np.ndarray, part: int, parts: int) -> None:
    n, rewards, errors = h[1], at(h[2], np.float32), at(h[3], np.int32)
    heads, counts, powers = at(h[4], np.int32), at(h[5], np.int32), at(h[6], np.float64)
    returns, discounts, order = at(h[7], np.float32), at(h[8], np.float32), at(h[9], np.int32)
    first, last = share(h[0], part, parts)
    for env in range(first, last):
        lane, head, count = env * n, heads[env], np.int64(counts[env])
        for cell in range(n):
            order[lane + cell] = 0
        if len(job) > 3:
            if job[4] and not at(job[4], np.uint8)[env]:
                continue
            cell = (head + count) % n
            rewards[lane + cell] = at(job[0], np.float32)[env]
            errors[lane + cell] = at(job[3], np.int32)[env] if job[3] else NO_ERROR
            for column in range((len(job) - 5) // 2):
                held, cells, size = h[10 + 3 * column], h[11 + 3 * column], h[12 + 3 * column]
                source = job[5 + 2 * column] + env * job[6 + 2 * column]
                copy_bytes(held + (lane + cell if cells > 1 else env) * size, source, size)
            count += 1
        terminated = at(job[1], np.uint8)[env]
        finished = count if terminated or at(job[2], np.uint8)[env] else np.int64(count == n)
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
