"""A store in flat numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.state import DROPPED, MAGNITUDE, NONFINITE, State
from .rows import RowStore

_QUANTILES = {"min": 0.0, "p10": 0.1, "p50": 0.5, "p90": 0.9, "max": 1.0}


def ages_and_errors(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """Each stored row's age, its |TD error|, and whether that is measured."""
    live = state.keys >= 0
    keys, bits = state.keys[live], state.errors[: len(live)][live]
    ages = state.counts[keys % state.envs] - 1 - keys // state.envs
    return ages, (bits & MAGNITUDE).view(torch.float32), bits >= 0


def stats(store: RowStore) -> dict[str, float]:
    with store.lock:
        size, state = len(store), store.state
        counters, added = state.counters.tolist(), int(state.counts.sum())
        ages, errors, measured = ages_and_errors(state)
        masses = state.masses.double()
        numbers: dict[str, float] = {
            "size": size,
            "capacity": state.capacity,
            "fill": size / state.capacity,
            "added": added,
            "evictions": added - size,
            "compactions": store.compactions,
            "compaction_seconds": store.stopwatch.seconds(),
            "scratch_bytes": state.workspace.nbytes,
            "dropped_updates": counters[DROPPED],
            "nonfinite_updates": counters[NONFINITE],
            "beta": store.beta,
            **(store.codec.stats(store) if store.codec else {}),
        }
    numbers["unmeasured"] = size - int(measured.sum())
    numbers["effective_sample_size"] = float(masses.sum() ** 2 / masses.dot(masses)) if size else 0
    for name, values in (("age", ages), ("priority", errors)):
        ranks = [round(share * (size - 1)) for share in _QUANTILES.values()]
        ordered = values.cpu().numpy()
        ordered.sort()
        for label, rank in zip(_QUANTILES, ranks, strict=True):
            numbers[f"{name}_{label}"] = ordered[rank].item() if size else 0
    return numbers
