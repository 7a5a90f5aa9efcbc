"""A window as a row: its fields, the steps that fill them, and the batch that serves them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base import nest
from ..base.inputs import as_tensor
from ..base.versions import register_dataclass
from ..core import transitions
from ..store.layout import Field, Layout

# What `add` takes for each step besides its observations, in the order of a window's columns.
GIVEN = ("action", "extras", "terminated", "truncated", "reward")


@dataclass(eq=False)
class SequenceBatch:
    """Windows as contiguous `[batch, length, ...]` tensors that never alias the store. A pytree.

    The target of step t is `reward[:, t] + discount[:, t] * value(obs[:, t + 1])`. A window's
    valid steps come first, and all that follows them is zero.
    """

    obs: Any  # [batch, length + 1, ...]: before each step, and after the last
    action: Any  # [batch, length, ...]
    reward: Tensor  # float32 [batch, length]
    terminated: Tensor  # bool [batch, length]
    truncated: Tensor  # bool [batch, length]
    discount: Tensor  # float32 [batch, length]: gamma, and 0 at termination
    valid: Tensor  # bool [batch, length]
    start: Tensor  # int64 [batch]: the episode's steps before the window
    weight: Tensor  # float32 [batch], the importance weight
    key: Tensor  # int64 [batch], for `update_priorities`
    state: Any = field(default_factory=dict)  # [batch, ...], as added with the first step
    extras: Any = field(default_factory=dict)  # [batch, length, ...]

    def __len__(self) -> int:
        return self.key.shape[0]


register_dataclass(SequenceBatch, "replaycompact.SequenceBatch")


def layout_of(
    values: Mapping[str, Any], axes: int, length: int, storage_dtypes: Mapping[str, torch.dtype]
) -> Layout:
    """The layout of windows of steps like `values`, which have that many leading axes."""
    step = transitions.layout_of(values, axes, storage_dtypes).fields
    step["valid"] = Field.scalar("valid", torch.bool)
    fields = {}
    for name in ("obs", *GIVEN, "discount", "valid"):
        spec, columns = step[name]
        count = length + (name == "obs")
        columns = tuple(c._replace(shape=(count, *c.shape), scalar=False) for c in columns)
        fields[name] = Field(spec, columns)
    state = Field.like("state", {} if values["state"] is None else values["state"], axes)
    return Layout(fields | {"state": state, "start": Field.scalar("start", torch.int64)})


def unknown_layout(length: int) -> Layout:
    """What a buffer that has never been written serves, with no rows."""
    values = dict.fromkeys(("obs", "action", "next_obs"), torch.zeros(1, device="cpu"))
    return layout_of(values | {"extras": None, "state": None}, 1, length, {})


def step_layout(windows: Layout) -> Layout:
    """The arguments of `add` for such windows, as the fields that check them."""
    fields = {"state": windows.fields["state"]}
    for name in ("obs", *GIVEN):
        spec, columns = windows.fields[name]
        scalar = name in GIVEN[2:]
        columns = tuple(c._replace(shape=c.shape[1:], scalar=scalar) for c in columns)
        fields[name] = Field(spec, columns)
    spec, columns = fields["obs"]
    fields["next_obs"] = Field(spec, tuple(c._replace(name=f"next_{c.name}") for c in columns))
    return Layout(fields)


def check_first_state(state: Any, lead: tuple[int, ...]) -> None:
    """Recurrent layers put their own axis first, which must not be taken for the envs'."""
    spec = nest.spec_of("state", state)
    for path, part in zip(
        nest.paths(spec, "state"), nest.flatten(spec, "state", state), strict=True
    ):
        if isinstance(part, list) and any(getattr(entry, "ndim", 0) for entry in part):
            raise TypeError(
                f"{path} is a list of arrays, which would be read as one for each env. Pass "
                f"tuple({path}) if they are its parts, such as [h, c], or else stack them."
            )
        if (shape := as_tensor(path, part).shape)[: len(lead)] != lead:
            raise ValueError(
                f"{path} has shape {list(shape)}. Pass it with {list(lead)} in front: for "
                "torch's [layers, envs, hidden], that is .transpose(0, 1)."
            )


def window_errors(errors: Tensor, counted: Tensor, eta: float) -> Tensor:
    """R2D2's mix of the largest and the mean |error|, over the `counted` steps of the last axis."""
    sizes = torch.where(counted, errors.abs(), 0)
    mean = sizes.sum(-1, dtype=torch.float64) / counted.sum(-1).clamp_(min=1)
    return torch.lerp(mean, sizes.amax(-1).double(), eta).float()
