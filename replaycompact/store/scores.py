"""From a retention policy to what the rank kernel takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..base.inputs import as_tensor
from ..compaction.targets import score_format
from ..kernels import Backend
from ..kernels.fading import Faded, Ranking
from ..kernels.on_torch.compact import ordered
from ..kernels.spans import Scores, Span
from ..kernels.state import BY_ERROR, BY_RANDOM, State
from ..retention import KeepRandom, KeepTop, Retention, Rows, half_life_of, run_of
from . import evict, runs
from .layout import Layout

# Scores that the ranking kernel works out itself, with no tensor in between.
_IN_KERNEL: dict[Any, int] = {KeepTop.score: BY_ERROR, KeepRandom.score: BY_RANDOM}


def ranking(
    kernels: Backend, state: State, layout: Layout, policy: Retention, least_run: int, *, held: bool
) -> Ranking:
    """What a compaction ranks these rows by.

    Args:
        least_run: The consecutive rows that a codec needs together. Whole episodes always do,
            since they share nothing with each other.
        held: Whether the rows come from a collector.
    """
    by, run = _of_rows(state, layout, policy), run_of(policy)
    length = run_length(policy, least_run)
    if run != "episode" and length == 1:
        return by
    scores = evict.ranks_of(kernels, state, by, 0).bitwise_right_shift_(32)
    if run != "episode":
        return kernels.best_of_runs(state, scores, length)
    fields = _fields(state, layout)
    return runs.of_episodes(state, scores, [fields[n] for n in runs.end_flags(layout)], held=held)


def run_length(policy: Retention, least_run: int = 1) -> int:
    """The consecutive rows that are ranked as one, unless whole episodes are."""
    run = run_of(policy)
    return least_run if run in (None, "episode") else max(int(run), least_run)


def _of_rows(state: State, layout: Layout, policy: Retention) -> Ranking:
    score: Any = policy.score
    if (known := _IN_KERNEL.get(getattr(score, "__func__", None))) is not None:
        half_life = half_life_of(score.__self__)
        return known if half_life is None else Faded.halving(known, half_life * state.slots)
    lead, name = (state.envs, state.slots), f"{type(policy).__name__}.score(rows)"
    with torch.no_grad():
        scores = as_tensor(name, score(Rows(state, _fields(state, layout))))
    if scores.shape not in (lead, (*lead, 1)):
        raise ValueError(f"{name} has shape {list(scores.shape)}. Return [envs, slots]: {[*lead]}.")
    scores = scores.to(state.device).contiguous()
    values = ordered(Scores(Span.of(scores), *lead, state.device, *score_format(name, scores)))
    if scores.itemsize > 4:
        # The other half of a rank breaks ties by age, so wide scores give way to their places.
        values = torch.searchsorted(values.sort().values, values)
    return values.int()


def _fields(state: State, layout: Layout) -> Mapping[str, Any]:
    """The stored fields, as `[envs, slots, ...]` views."""
    rows = state.rows[: -state.row_bytes].view(state.slots, state.envs, -1).transpose(0, 1)
    return layout.nested(layout.views(rows), (state.envs, state.slots))
