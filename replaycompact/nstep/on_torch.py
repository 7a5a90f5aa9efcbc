"""`NStepKernels` in torch operations, for any device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.on_torch.rows import as_bytes
from ..kernels.state import NO_ERROR, Write
from .pending import Pending, RunPlan


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    envs, n = pending.envs, pending.n
    env = torch.arange(envs, device=pending.device)
    terminated, ended = ends[0], ends[0] | ends[1]
    counts, rewards, errors = pending.counts, pending.rewards.clone(), pending.errors.clone()
    rows = []
    if step is not None:
        active = torch.ones_like(ended) if step.order is None else step.order
        ended = ended & active
        cell = (pending.heads + counts).long() % n
        error = NO_ERROR if step.errors is None else step.errors.view(torch.int32)
        rewards[env, cell] = reward
        errors[env, cell] = torch.zeros_like(pending.heads) + error
        for held, source in zip(pending.held, step.sources, strict=True):
            at = cell % held.shape[1]
            row = torch.where(active[:, None], as_bytes(source, envs), held[env, at])
            rows.append((held, at, row))
        counts = counts + active

    # An episode's end finishes every waiting row. Otherwise a full ring finishes its oldest.
    finished = torch.where(ended, counts, counts // n)
    place = (torch.arange(n, device=pending.device) - pending.heads[:, None]) % n
    horizon = (counts[:, None] - place).clamp(min=0)  # the rewards in each cell's return
    total = torch.zeros(envs, n, dtype=torch.float64, device=pending.device)
    for k in range(n):
        term = pending.powers[k] * rewards.roll(-k, 1).double()
        total += torch.where(k < horizon, term, 0)
    changes = [
        (pending.rewards, rewards),
        (pending.errors, errors),
        (pending.returns, total),
        (pending.discounts, torch.where(terminated[:, None], 0, pending.powers[horizon])),
        (pending.order, torch.where(place < finished[:, None], place + 1, 0)),
        (pending.heads, (pending.heads + finished) % n),
        (pending.counts, counts - finished),
    ]

    def commit() -> None:
        for held, at, row in rows:
            held[env, at] = row
        for target, value in changes:
            target.copy_(value)

    pending.journal.finish(commit)


def plan_run(
    pending: Pending, reward: Tensor, ends: Sequence[Tensor], mask: Tensor | None
) -> RunPlan:
    """A step's *rank* here is its number in its lane, from 0 for the oldest that is waiting."""
    envs, n, steps = pending.envs, pending.n, reward.shape[1]
    heads, terminated = pending.heads[:, None], ends[0]
    active = torch.ones_like(terminated) if mask is None else mask
    arange = partial(torch.arange, device=pending.device)

    # After each step of the run: the lane's steps so far, and how many of them have become rows.
    taken = pending.counts[:, None] + active.cumsum(1)
    up_to_last_end = (taken * ((terminated | ends[1]) & active)).cummax(1).values
    done = up_to_last_end.maximum(taken - (n - 1))
    done_before = pad(done[:, :-1], (1, 0))

    step, first_column = _columns(done - done_before, n)
    rank = done_before[:, step] + (arange(len(step)) - first_column)
    horizon = (taken[:, step] - rank).clamp(min=0)

    # Each rank's origin. The padding keeps what follows in bounds, and masked steps go to its end.
    origins = pad((heads + arange(n)) % n, (0, steps + 2 * n))
    ranks = torch.where(active, taken - 1, origins.shape[1] - 1)
    origins.scatter_(1, ranks, (n + arange(steps)).expand(envs, -1))

    # The sum is in `fold`'s order, so that it rounds alike.
    rewards = torch.cat([pending.rewards, reward], 1).gather(1, origins).double()
    total = torch.zeros_like(rank, dtype=torch.float64)
    for k in range(n):
        total += torch.where(k < horizon, pending.powers[k] * rewards[:, k:].gather(1, rank), 0)

    newest = taken[:, -1:] - 1
    in_cell = newest - (heads + newest - arange(n)) % n  # the last rank that falls on each cell
    return RunPlan(
        first_column,
        is_row=rank < done[:, step],
        first=origins.gather(1, rank),
        last=(n + step).expand(envs, -1),
        returns=total.float(),
        discounts=torch.where(terminated[:, step], 0, pending.powers[horizon]).float(),
        cells=torch.where(in_cell < 0, arange(n), origins.gather(1, in_cell.clamp(min=0))),
        newest=origins.gather(1, newest.clamp(min=0)),
        heads=(pending.heads + done[:, -1]) % n,
        counts=taken[:, -1] - done[:, -1],
    )


def _columns(finished: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Each column's step, and that step's first column, from the rows that each step finishes."""
    if finished.is_cpu:
        widths = finished.amax(0).clamp(min=1)
        step = torch.repeat_interleave(widths)
        return step, (widths.cumsum(0) - widths)[step]
    # Sizes that depend on the data would make the host wait, so each step gets all it could need.
    step = torch.arange(finished.shape[1] * n, device=finished.device) // n
    return step, step * n


def pick(pending: Pending, held: Tensor, source: Tensor, origins: Tensor) -> Tensor:
    envs, steps = source.shape[:2]
    run = as_bytes(source, envs * steps).view(envs, steps, -1)
    both = torch.cat([held.expand(-1, pending.n, -1), run], 1)
    return both[torch.arange(envs, device=pending.device)[:, None], origins].contiguous()
