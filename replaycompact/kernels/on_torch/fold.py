"""n-step returns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..state import NO_ERROR, Pending, Write
from .write import as_bytes


def fold(pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]) -> None:
    envs, n = pending.envs, pending.n
    env = torch.arange(envs, device=pending.device)
    terminated, ended = ends[0], ends[0] | ends[1]
    if step is not None:
        active = torch.ones_like(ended) if step.order is None else step.order
        ended = ended & active
        cell = (pending.heads + pending.counts).long() % n
        error = NO_ERROR if step.errors is None else step.errors.view(torch.int32)
        pending.rewards[env, cell] = reward
        pending.errors[env, cell] = torch.zeros_like(pending.heads) + error
        for held, source in zip(pending.held, step.sources, strict=True):
            at = cell % held.shape[1]
            held[env, at] = torch.where(active[:, None], as_bytes(source, envs), held[env, at])
        pending.counts += active

    counts = pending.counts[:, None]
    finished = torch.where(ended[:, None], counts, counts // n)
    place = (torch.arange(n, device=pending.device) - pending.heads[:, None]) % n
    horizon = (counts - place).clamp(min=0)
    total = torch.zeros(envs, n, dtype=torch.float64, device=pending.device)
    for k in range(n):
        term = pending.powers[k] * pending.rewards.roll(-k, 1).double()
        total += torch.where(k < horizon, term, 0)
    pending.returns.copy_(total)
    pending.discounts.copy_(torch.where(terminated[:, None], 0, pending.powers[horizon]))
    pending.order.copy_(torch.where(place < finished, place + 1, 0))
    pending.heads.add_(finished[:, 0]).remainder_(n)
    pending.counts -= finished[:, 0]
