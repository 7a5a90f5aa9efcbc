"""`EpisodeSource`: a Minari dataset, which is read one episode at a time."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.inputs import as_tensor, cast
from . import arrays
from .source import Indices, map_arrays


class EpisodeSource:
    """A `Source`. Between reads it keeps only the episode that each env has come to."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._open: dict[int, dict[str, Any]] = {}
        forms: dict[str, tuple[Any, ...]] = {}
        lengths = np.array([_length(e, forms) for e in dataset.iterate_episodes()], np.int64)
        self._ids = np.asarray(dataset.episode_indices)[lengths > 0]
        self.ends: Indices = lengths[lengths > 0].cumsum()

    def read(self, rows: Indices) -> dict[str, Any]:
        flat = rows.reshape(-1)
        numbers = np.searchsorted(self.ends, flat, "right")
        edges = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(flat)]
        unread = [number for number in numbers[edges[:-1]] if number not in self._open]
        episodes = iter(self._dataset.iterate_episodes(self._ids[unread].tolist()))
        reached, still_open, parts = set(numbers.reshape(rows.shape)[:, -1]), {}, []
        for start, stop in pairwise(edges):
            number = numbers[start]
            values = self._open.get(number) or _transitions(next(episodes))
            if number in reached:
                still_open[number] = values
            steps = flat[None, start:stop] - (self.ends[number - 1] if number else 0)
            parts.append(map_arrays(lambda p, a: arrays.take(p, a, steps)[0], "", values))  # noqa: B023
        self._open = still_open

        def join(_: str, *tensors: Tensor) -> Tensor:
            return torch.cat(tensors).unflatten(0, rows.shape)

        return dict(map_arrays(join, "", *parts))


def _length(episode: Any, forms: dict[str, tuple[Any, ...]]) -> int:
    """An episode's steps, once it is checked. `forms` has the shapes of the episodes before it."""
    if not (steps := len(episode.rewards)):
        return 0

    def check(path: str, value: Any) -> None:
        name = f"{path} in episode {episode.id}"
        shape = arrays.checked(name, value).shape
        wanted = steps + path.startswith("observations")
        if shape[0] != wanted:
            raise ValueError(
                f"The dataset's {name} has {shape[0]:,} entries, but {steps:,} rewards call for "
                f"{wanted:,}. Leave that episode out with filter_episodes."
            )
        if forms.setdefault(path, shape[1:]) != shape[1:]:
            raise ValueError(
                f"The dataset's {name} has steps of shape {list(shape[1:])}, but earlier episodes "
                f"have {list(forms[path])}. Leave that episode out with filter_episodes."
            )

    for name in ("observations", "actions", "rewards", "terminations", "truncations"):
        map_arrays(check, name, getattr(episode, name))
    arrays.require_scalars(f"rewards in episode {episode.id}", episode.rewards)
    _transitions(episode)
    return steps


def _rewards(episode: Any) -> Tensor:
    try:
        return cast("reward", as_tensor("rewards", episode.rewards), torch.float32)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the dataset's episode {episode.id}, {error}") from None


def _transitions(episode: Any) -> dict[str, Any]:
    terminated, truncated = (
        arrays.flags(f"{name} in episode {episode.id}", getattr(episode, name))
        for name in ("terminations", "truncations")
    )
    truncated[-1] |= ~terminated[-1]
    obs = map_arrays(as_tensor, "observations", episode.observations)
    return {
        "obs": map_arrays(lambda _, array: array[:-1], "obs", obs),
        "action": map_arrays(as_tensor, "actions", episode.actions),
        "reward": _rewards(episode),
        "next_obs": map_arrays(lambda _, array: array[1:], "obs", obs),
        "terminated": terminated,
        "truncated": truncated,
    }
