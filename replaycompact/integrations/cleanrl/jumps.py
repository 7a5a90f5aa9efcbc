"""Noticing resets that a script does not report. CleanRL's pass `terminations` alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base import nest
from ...base.inputs import as_tensor
from ...buffer import ReplayBuffer


def arrays_of(name: str, obs: Any) -> dict[str, Tensor]:
    """The arrays of an observation, by their paths inside it."""
    if isinstance(obs, Tensor):
        return {"": obs}
    spec = nest.spec_of(name, obs)
    leaves = zip(nest.paths(spec, ""), nest.flatten(spec, name, obs), strict=True)
    return {path: as_tensor(name + path, leaf) for path, leaf in leaves}


def newest_in(buffer: ReplayBuffer) -> dict[str, Tensor] | None:
    """Where each env's newest row led, for a buffer that was loaded or filled some other way."""
    if not len(buffer):
        return None
    return arrays_of("next_obs", buffer.get(buffer.newest_keys(), ("next_obs",)).next_obs)


def jumped(last: dict[str, Tensor], obs: dict[str, Tensor]) -> Tensor | None:
    """The envs whose `obs` is not where their `last` step led, or None if there is surely none.

    It is None too for an `obs` of another form, which `add` will refuse.
    """
    found = None
    for path, before in last.items():
        if (now := obs.get(path)) is None or now.shape != before.shape:
            return None
        if now.dtype != before.dtype:  # the same state may come as float64 and then as float32
            now, before = now.float(), before.float()
        if now.is_cpu and before.is_cpu and _bytes(now) == _bytes(before):
            continue
        before = before.to(now.device)
        differs = (now != before) & ((now == now) | (before == before))
        differs = differs.reshape(len(now), -1).any(1)
        found = differs if found is None else found | differs.to(found.device)
    return found


def _bytes(tensor: Tensor) -> bytes:
    """Comparing these takes a tenth of the time of torch's operations on one observation."""
    try:
        array: np.ndarray = tensor.numpy()
    except (TypeError, RuntimeError):  # NumPy has no bfloat16, and takes nothing with a gradient
        array = tensor.detach().to(torch.float64).numpy()
    return array.tobytes()
