"""The layout of a stored row, which holds cell numbers in place of each shared array."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import nest
from ..kernels.state import State
from ..store.layout import Column, Field, Layout
from .options import SharedFrames
from .pool import Part, Stacks
from .served import ServedLayout


class Shared(NamedTuple):
    """One array of the observation, whose frames are shared."""

    columns: tuple[int, int]  # in `obs` and in `next_obs`
    part: Part
    runs: dict[tuple[int, ...], int]  # `Stacks.run`, for each set of strides that needs no copy

    def stacks(self, tensor: Tensor, lead: int = 1) -> Stacks:
        """Stacks behind `lead` axes as the kernels take them, copied only if their strides must."""
        if (run := self.runs.get(tensor.stride()[lead:])) is None:
            return Stacks(tensor.contiguous(), self.part.run)
        return Stacks(tensor, run)


class SharedLayout(Layout):
    """The columns of `served`, with int32 `[stack]` cell numbers in place of each shared one.

    All shared arrays of an observation have the same cells, since a frame holds a part of each.
    """

    def __init__(self, served: Layout, frames: SharedFrames) -> None:
        self.shared: list[Shared] = []
        end = 0
        for pair in _chosen(served, frames):
            column, after = (served.columns[i] for i in pair)
            if column.stored != after.stored:
                raise TypeError(
                    f"{column.name} is stored as {column.stored} and {after.name} as "
                    f"{after.stored}, so they cannot share frames. Pass them in one dtype, and "
                    "give both the same storage_dtypes."
                )
            size, runs = column.nbytes // frames.stack, _runs(column, frames)
            part = Part(end + -end % math.gcd(16, size), size, runs[_strides(column.shape)])
            self.shared.append(Shared(pair, part, runs))
            end = part.offset + size

        columns = list(served.columns)
        taken = [i for shared in self.shared for i in shared.columns]
        for i in taken:
            columns[i] = Column(columns[i].name, torch.int32, torch.int32, (frames.stack,))
        leaves = iter(columns)
        super().__init__(
            {
                name: Field(spec, tuple(next(leaves) for _ in own))
                for name, (spec, own) in served.fields.items()
            }
        )
        self.served = ServedLayout(served.fields, encoded={columns[i].name for i in taken})

    def cells(self, state: State, shared: Shared | None = None) -> list[Tensor]:
        """Every row's cells for `obs` and for `next_obs`, as `[capacity + 1, stack]` views."""
        views = self.views(state.rows.view(-1, state.row_bytes))
        return [views[i] for i in (shared or self.shared[0]).columns]


def _chosen(layout: Layout, frames: SharedFrames) -> list[tuple[int, int]]:
    """The columns of each shared array. The two sides may list their entries in any order."""
    numbers = {column.name: i for i, column in enumerate(layout.columns)}
    spec = layout.fields["obs"].spec
    dotted = [path[1:] for path in nest.paths(spec, "", ".{}")]
    for key in frames.keys or ():
        if not any(_covers(key, path) for path in dotted):
            found = "is one array" if spec is None else f"has the entries {dotted}"
            raise ValueError(
                f"frames names the key {key!r}, but obs {found}. Name only entries that it has, "
                "or leave keys out to share all of it."
            )
    if not dotted:
        raise ValueError("obs has no arrays, so there are no frames to share. Leave frames out.")
    return [
        (numbers[f"obs{name}"], numbers[f"next_obs{name}"])
        for name, path in zip(nest.paths(spec, ""), dotted, strict=True)
        if frames.keys is None or any(_covers(str(key), path) for key in frames.keys)
    ]


def _covers(key: str | int, path: str) -> bool:
    return bool(path) and f"{path}.".startswith(f"{key}.")


def _runs(column: Column, frames: SharedFrames) -> dict[tuple[int, ...], int]:
    """`Shared.runs`, after checking that the column is a stack."""
    shape, stack, dim = column.shape, frames.stack, frames.dim
    if stack == 1:
        return {_strides(shape): column.nbytes}
    if not -len(shape) <= dim < len(shape) or shape[dim] % stack:
        raise ValueError(
            f"{column.name} has rows of shape {list(shape)}, which is not stack={stack} frames "
            f"along dim={dim}. Pass the axis that they are stacked on, not counting the env "
            "axis, and name only stacked entries in keys."
        )
    dim, unit = dim % len(shape), column.stored.itemsize
    runs = {}
    if shape[dim] == stack:
        # Channel-last memory seen channel-first, as Stable-Baselines3 hands its images over.
        others = [stride * stack for stride in _strides(shape[:dim] + shape[dim + 1 :])]
        second = (*others[:dim], 1, *others[dim:])
        runs[second] = unit
    return runs | {_strides(shape): math.prod(shape[dim:]) // stack * unit}


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
