"""n-step returns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.on_torch.rows import as_bytes
from ..kernels.state import NO_ERROR, Write
from .pending import Pending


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

    finished = torch.where(ended, counts, counts // n)
    place = (torch.arange(n, device=pending.device) - pending.heads[:, None]) % n
    horizon = (counts[:, None] - place).clamp(min=0)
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
