"""Folding a run of many steps at once, which is what makes `extend` fast."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.state import NO_ERROR, Write
from ..store.protocols import Run
from .pending import HELD_TERMINATED, HELD_TRUNCATED, NStepKernels, Pending


def fold_run(kernels: NStepKernels, pending: Pending, steps: Write) -> Run:
    """The rows that these steps finish. `pending` changes only when the result is committed."""
    *sources, reward = steps.sources
    ends = sources[HELD_TERMINATED].contiguous(), sources[HELD_TRUNCATED].contiguous()
    plan = kernels.plan_run(pending, reward.contiguous(), ends, steps.order)

    def pick_numbers(held: Tensor, source: Tensor, origins: Tensor) -> Tensor:
        picked = kernels.pick(pending, held[..., None].view(torch.uint8), source, origins)
        return picked.view(held.dtype).squeeze(2)

    errors = steps.errors
    if errors is None:
        errors = pending.errors.new_full((1, 1), NO_ERROR).expand(reward.shape)
    fields, changes = [], [(pending.heads, plan.heads), (pending.counts, plan.counts)]
    for held, source in zip(pending.held, sources, strict=True):
        from_first_step = held.shape[1] > 1
        rows, staying = (plan.first, plan.cells) if from_first_step else (plan.last, plan.newest)
        fields.append(kernels.pick(pending, held, source, rows))
        changes.append((held, kernels.pick(pending, held, source, staying)))
    for held, source in ((pending.rewards, reward), (pending.errors, errors)):
        changes.append((held, pick_numbers(held, source, plan.cells)))

    def commit() -> None:
        for target, value in changes:
            target.copy_(value)

    finished = Write(
        [*fields, plan.returns, plan.discounts],
        len(plan.first_column),
        pick_numbers(pending.errors, errors, plan.first).view(torch.float32),
        plan.is_row,
    )
    return Run(finished, plan.first_column, reward.shape[1], steps.order is not None, commit)
