"""`compact_` for the five classic tensors, ranked by the size of their TD errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..base import checks
from ..kernels.spans import Array
from ..kernels.workspace import Workspace
from .compact import compact_named_, is_contiguous, kept_view

Five = tuple[Any, Any, Any, Any, Any]


class InplacePERCompactor:
    """Keeps the transitions with the largest |TD error|, in place, with scratch of its own.

    Args:
        state_dim: The values in one state, or its shape.
        action_dim: The values in one stored action: 1 for a discrete one.
        time_major: The arrays are `[slots, envs, ...]`, as CleanRL and SB3 keep them. The results
            are then `[:capacity]` views.
        backend: As for `compact_`.
    """

    def __init__(
        self,
        state_dim: int | Sequence[int],
        action_dim: int | Sequence[int],
        *,
        time_major: bool = False,
        backend: str | None = None,
    ) -> None:
        self.state_dim = _values("state_dim", state_dim)
        self.action_dim = _values("action_dim", action_dim)
        self.time_major, self.backend = time_major, backend
        self.workspace = Workspace()

    def compact(
        self,
        states: Array,
        actions: Array,
        rewards: Array,
        next_states: Array,
        dones: Array,
        td_errors: Array,
        capacity: int,
        *,
        lengths: Any = None,
        evicted: Literal["tail", "discard"] = "tail",
        contiguous: bool = False,
        time_major: bool | None = None,
    ) -> Five:
        """Keep `capacity` rows of each env, and return views of them.

        `td_errors` moves with the rows and keeps its signs. The evicted rows lie beyond
        `capacity`. The options are those of `compact_`; `time_major` overrides the compactor's.
        """
        checks.one_of("evicted", evicted, ("tail", "discard"))
        time_major = self.time_major if time_major is None else time_major
        arrays: dict[str, Any] = {
            "states": states,
            "actions": actions,
            "rewards": rewards,
            "next_states": next_states,
            "dones": dones,
            "td_errors": td_errors,
        }
        self._check(arrays, time_major, contiguous)
        lanes = {name: a.swapaxes(0, 1) for name, a in arrays.items()} if time_major else arrays
        errors = lanes.pop("td_errors")
        keep = compact_named_(
            lanes,
            ("td_errors", errors),
            ("capacity", capacity),
            magnitude=True,
            lengths=lengths,
            exchange=evicted == "tail",
            contiguous=contiguous and not time_major,
            workspace=self.workspace,
            backend=self.backend,
        )
        s, a, r, ns, d = (
            array[:keep] if time_major else kept_view(array, keep, contiguous)
            for array in (states, actions, rewards, next_states, dones)
        )
        return s, a, r, ns, d

    def _check(self, arrays: dict[str, Any], time_major: bool, contiguous: bool) -> None:
        axes = "[slots, envs, ...]" if time_major else "[envs, slots, ...]"
        dims = {"states": "state_dim", "next_states": "state_dim", "actions": "action_dim"}
        for name, array in arrays.items():
            if not isinstance(array, (Tensor, np.ndarray)):  # torch 2.7 cannot trace a union
                raise TypeError(
                    f"{name} is a {type(array).__name__}. Pass a tensor or NumPy array; "
                    "rc.compact_ takes nested ones."
                )
            width = getattr(self, dims[name]) if name in dims else 1
            if array.ndim < 2 or math.prod(array.shape[2:]) != width:
                source = f", as {dims[name]} says" if name in dims else ""
                raise ValueError(
                    f"{name} has shape {list(array.shape)}. Pass {axes} with {width} "
                    f"value(s) in each row{source}."
                )
            if array.shape[:2] != arrays["states"].shape[:2]:
                raise ValueError(
                    f"{name} has shape {list(array.shape)}, but states has "
                    f"{list(arrays['states'].shape)}. Pass them all as {axes}."
                )
            if contiguous and name != "td_errors" and not is_contiguous(array):
                raise ValueError(
                    f"contiguous is True, but {name} is a strided view. Pass contiguous=False."
                )


def _values(name: str, dim: int | Sequence[int]) -> int:
    sizes = dim if isinstance(dim, Sequence) else [dim]
    return math.prod([checks.integer(name, size, 1) for size in sizes])
