"""`Hindsight`: rows relabelled with goals that their episodes did reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import checks, inputs
from ..base.devices import moved
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..store.layout import Layout
from .base import StretchSampler
from .stretches import Stretches

_SHORTEST_RUN = 2  # only the user knows how far ahead a goal must lie to be of use


class Hindsight(StretchSampler):
    """Hindsight experience replay (Andrychowicz et al., 2017). The stored rows never change.

    The first `round(share * batch_size)` rows of a batch are the relabelled ones. Each gets, in
    both observations, the goal that some step of its stretch achieved in its `next_obs`. It keeps
    its key, so its TD error goes to the stored row. An episode that is still running takes part
    with the steps that it has.

    The buffer's retention may have any `run` above 1, but goals may then lie no further off than
    the run's end. The sampler keeps an index of 20 bytes for each row of capacity, which
    `buffer.nbytes` does not count. The first draw after a compaction, a load or a rewritten flag
    rebuilds it.

    Args:
        compute_reward: `(achieved, desired, rows)` to the reward, or to the reward and
            `terminated`, as tensors or arrays. Without `terminated`, the stored flag stays. It gets
            only the relabelled rows, all at once and as tensors: `achieved` is from their own
            `next_obs`, `desired` is their new goal, and `rows` is a `Batch` of them, with that goal
            but their stored reward. It is called on the buffer's `sample_device`, without the
            buffer's lock.
        strategy: Which step of the row's stretch gives the goal: this or a later one (`"future"`),
            the last (`"final"`), or any (`"episode"`). The choice among them is uniform.
        share: Of each batch, to relabel.
        achieved: The observation's entry for the goal that was reached.
        desired: Its entry for the goal that was set.
    """

    _ARGUMENTS = "achieved", "desired"
    _DERIVED = (*StretchSampler._DERIVED, "_index", "_goal_column")  # noqa: SLF001

    def __init__(
        self,
        buffer: ReplayBuffer,
        compute_reward: Callable[[Tensor, Tensor, Batch], Any],
        strategy: str = "future",
        share: float = 0.8,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
    ) -> None:
        if not callable(compute_reward):
            raise TypeError(
                f"compute_reward is {compute_reward!r}. Pass a function of (achieved, desired, "
                "rows) that returns each row's reward."
            )
        if achieved == desired:
            raise ValueError(f"achieved and desired are both {achieved!r}. Name two entries.")
        self.compute_reward, self.strategy, self.share = compute_reward, strategy, share
        self._achieved, self._desired = achieved, desired
        self._index: Stretches | None = None
        self._goal_column: tuple[Layout, int] | None = None
        super().__init__(buffer, _SHORTEST_RUN)
        if (layout := self._store.layout) is not None:
            self._column_of_goals(layout.served)

    @property
    def strategy(self) -> str:
        return self._strategy

    @strategy.setter
    def strategy(self, value: str) -> None:
        checks.one_of("strategy", value, ("future", "final", "episode"))
        self._strategy = value

    @property
    def share(self) -> float:
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = checks.real("share", value, 0, 1)

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw rows by priority, and relabel the first `share` of them."""
        store, served = self._store, self._buffer.sample_device
        with store.lock:
            form, gamma = self._prepare(batch_size, _SHORTEST_RUN), self._buffer.gamma
            column, count = self._column_of_goals(form.layout), round(self._share * form.lead[0])
            *columns, weight, key = arrays = form.empty()
            store.sample(columns, weight, key, beta)
            goals = self._goals(key[:count], form.layout, column) if count else None
        arrays = form.served(arrays, served)
        if goals is not None:
            goals = goals if served == store.device else moved(goals, served)
            self._relabel(form.batch([array[:count] for array in arrays]), goals, gamma)
        return form.batch(arrays)

    def _goals(self, keys: Tensor, layout: Layout, column: int) -> Tensor:
        store, count = self._store, keys.shape[0]
        if self._index is None or not self._index.belongs_to(store):
            self._index = None  # so that both are never held at once
            self._index = Stretches(store)
        self._index.catch_up(store, self._kernels)
        columns: list[Tensor | None] = [None] * len(layout.columns)
        columns[column] = goals = layout.columns[column].empty(count, store.device)
        self._kernels.fill_goals(store, self._index, keys, self._strategy, columns)
        return goals

    def _relabel(self, rows: Batch, goals: Tensor, gamma: float) -> None:
        """Change `rows`, which are views of the batch, in place."""
        name = f"next_obs[{self._achieved!r}], as the new {self._desired!r},"
        goals = inputs.cast(name, goals, rows.next_obs[self._desired].dtype)
        rows.obs[self._desired].copy_(inputs.cast(name, goals, rows.obs[self._desired].dtype))
        desired = rows.next_obs[self._desired].copy_(goals)
        result = self.compute_reward(rows.next_obs[self._achieved], desired, rows)
        if isinstance(result, tuple) and len(result) == 2:
            result, terminated = result
            rows.terminated.copy_(_one_each("terminated", terminated, rows.terminated))
            rows.discount.fill_(gamma).masked_fill_(rows.terminated, 0)
        rows.reward.copy_(_one_each("reward", result, rows.reward))

    def _column_of_goals(self, layout: Layout) -> int:
        """Which column holds `next_obs[achieved]`, once both entries are known to be usable."""
        if self._goal_column is not None and self._goal_column[0] is layout:
            return self._goal_column[1]
        numbers = {column.name: i for i, column in enumerate(layout.columns)}
        found = []
        for argument, entry in (("achieved", self._achieved), ("desired", self._desired)):
            if (number := numbers.get(f"next_obs[{entry!r}]")) is None:
                arrays = ", ".join(column.name for column in layout.fields["obs"].columns)
                raise ValueError(
                    f"{argument} is {entry!r}, but the observations' arrays are {arrays}. Store "
                    "dict observations, and name an entry that is one array."
                )
            found.append(number)
        reached, wanted = (layout.columns[number] for number in found)
        if reached.shape != wanted.shape or not torch.can_cast(reached.dtype, wanted.dtype):
            raise ValueError(
                f"{reached.name} is {reached.dtype} {list(reached.shape)}, which cannot stand in "
                f"for {wanted.name}, {wanted.dtype} {list(wanted.shape)}. Store both goals alike."
            )
        self._goal_column = layout, found[0]
        return found[0]


def _one_each(name: str, value: Any, like: Tensor) -> Tensor:
    name = f"compute_reward's {name}"
    tensor, count = inputs.as_tensor(name, value), like.shape[0]
    if tensor.shape != like.shape:
        if tensor.shape != (count, 1):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, for {count} rows. Return [{count}] or "
                f"[{count}, 1], by reducing over the goal's own axes only."
            )
        tensor = tensor[:, 0]
    tensor = inputs.cast(name, tensor, like.dtype)
    return tensor if tensor.device == like.device else moved(tensor, like.device)
