"""`RowStore`: making a store, and reading its rows. The kernels do the work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks, devices
from ..kernels import backend_name, load_backend
from ..kernels.journal import Journal
from ..kernels.on_torch.chance import random_word
from ..kernels.on_torch.evict import by_lane
from ..kernels.state import BETA, MAGNITUDE, SALT, SEED, State
from ..kernels.warm import warm_up
from ..priority import Priority
from ..retention import KeepNewest, Retention
from . import inputs, memory
from .lanes import Lanes
from .layout import Layout


class RowStore(Lanes):
    """Rows of any named fields, in one lane for each env. Safe to call from several threads."""

    when_stored = "masked steps store none, and with n_step > 1 a row waits for its later steps"
    extra_kernels: tuple[str, ...] = ()  # that a subclass calls

    def __init__(
        self,
        capacity: int,
        envs: int,
        device: torch.device | str,
        priority: Priority,
        retention: Retention,
        seed: int | None,
        backend: str | None,
    ) -> None:
        if not isinstance(priority, Priority):
            raise TypeError(
                f"priority is {priority!r}. Pass rc.Proportional(), rc.LossAdjusted() or "
                "rc.Uniform()."
            )
        if not isinstance(retention, Retention):
            raise TypeError(
                f"retention is {retention!r}. Pass rc.KeepTop(), rc.KeepRandom(), "
                "rc.KeepNewest() or an instance of your own subclass of rc.Retention."
            )
        self.envs = checks.integer("num_envs", envs, 1)
        self.backend = backend_name(backend, devices.parse("device", device))
        self.device = devices.resolve("device", device)
        self.kernels = load_backend(backend, self.device)
        self.priority, self.retention, self.law = priority, retention, priority._law()
        self.layout: Layout | None = None
        self.journal = Journal()
        self.state = state = self.allocate(capacity)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        state.counters[SEED] = checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**63
        state.counters[SALT] = random_word(state.counters[SEED], -1)
        state.law.copy_(torch.tensor(self.law[: BETA + 1], dtype=torch.float64, device="cpu"))
        self.beta = self.law.beta

        super().__init__(state)

    def allocate(self, capacity: int) -> State:
        """Empty memory for this store's rows at some capacity."""
        why = ": it counts the rows of all envs, and each of num_envs needs a slot"
        capacity = checks.integer("capacity", capacity, self.envs, why=why)
        capacity -= capacity % self.envs
        memory.require(capacity, self.layout.row_bytes if self.layout else 0, self.device)
        checks.integer("capacity", capacity, 1, 2**31 - 2, ", or use several buffers")
        state = State(
            self.envs,
            capacity // self.envs,
            self.kernels.fans(capacity + 1),
            self.device,
            ring=type(self.retention).score is KeepNewest.score,
            by_buffer=self.law.by_buffer,
            journal=self.journal,
        )
        if self.layout:
            self.warm_up(self.layout, state=state)  # a GPU's kernels depend on the capacity
            state.add_rows(self.layout.places, self.layout.row_bytes)
        return state

    def move_in(self, state: State, most: int) -> None:
        """Take the settled memory that `resize` has filled."""
        self.journal.finish(lambda: self.adopt(state, most, exact=self.fill.exact))

    def packed(self, layout: Layout) -> Layout:
        """What to `define`, for rows that are written and served as `layout`."""
        return layout

    def define(self, layout: Layout) -> None:
        memory.require(self.state.capacity, layout.row_bytes, self.device)
        self.warm_up(layout)
        rows = self.state.new_rows(layout.row_bytes)

        def install() -> None:
            self.state.add_rows(layout.places, layout.row_bytes, rows)
            self.layout = layout

        self.journal.finish(install)

    def warm_up(self, layout: Layout, *extras: str, state: State | None = None) -> None:
        """Compile what these rows will need. A stage in front names the kernels that it adds."""
        row = layout.places, layout.row_bytes
        warm_up(self.backend, state or self.state, row, (*self.extra_kernels, *extras))

    def set_beta(self, beta: float) -> None:
        beta = checks.real("beta", beta, 0, 1)
        if self.law.weighted:
            with self.lock:
                self.journal.finish(
                    lambda: self.state.law[BETA].fill_(beta), lambda: setattr(self, "beta", beta)
                )

    def __len__(self) -> int:
        with self.lock:
            if self.journal.owed:
                self.journal.resume()
            self.check_counters()
            return int(self.state.lengths.sum())

    def require_rows(self) -> Layout:
        """The layout of the rows, which holds for as long as the caller has the lock."""
        if self.journal.owed:
            with self.lock:
                self.journal.resume()
        if not self._has_rows:
            self.refuse_capture("The first sample checks that there are rows", "Sample once")
            with self.lock:
                if not len(self):
                    raise ValueError(
                        "The buffer is empty, so there is nothing to sample. Add rows first; "
                        f"{self.when_stored}."
                    )
                self._has_rows = True
        assert self.layout is not None
        return self.layout

    def sample(self, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: Any) -> None:
        """Fill contiguous tensors on the store's device with a draw of `len(key)` rows."""
        beta = -1.0 if beta is None else checks.real("beta", beta, 0, 1) * self.law.weighted
        with self.lock:
            self.require_rows()
            self._capturing()
            self.kernels.sample(self.state, columns, weight, key, beta)

    def update(self, keys: Any, td_error: Any) -> None:
        keys = inputs.keys_of(keys, self.device)
        errors = inputs.errors_of(td_error, keys.shape[0], self.device)
        if keys.shape[0]:
            with self.lock:
                if self.journal.owed:
                    self.journal.resume()
                self._capturing()
                self.kernels.update(self.state, keys, errors)
                if self._counters is not None:
                    self.check_counters()

    def find(self, keys: Tensor) -> Tensor:
        """The position of each key's row, or -1 where it is gone. Hold the lock."""
        if self.journal.owed:
            self.journal.resume()
        return self.kernels.find(self.state, keys) if len(keys) else keys

    def errors(self, keys: Any) -> Tensor:
        """Each row's |TD error|, and NaN where the row is gone."""
        keys = inputs.keys_of(keys, self.device)
        with self.lock:
            positions = self.find(keys)
            errors = (self.state.errors[positions] & MAGNITUDE).view(torch.float32)
        return errors.masked_fill_(positions < 0, torch.nan)

    def read(self, size: int | None) -> Iterator[tuple[Layout, list[Tensor], Tensor]]:
        """Copies of the rows stored now and their keys, by env and oldest first, `size` at a time.

        Rows that are evicted before their turn are left out. Each part comes with its layout.
        """
        with self.lock:
            if self.journal.owed:
                self.journal.resume()
            keys = by_lane(self.state, self.state.keys).sort().values
        keys = keys[keys >= 0]
        for part in keys.split(size or len(keys)) if len(keys) else ():
            with self.lock:
                positions = self.find(part)
                found = positions >= 0
                layout, columns = self.layout, self.rows_at(positions[found])
            if len(left := part[found]):
                assert layout is not None
                yield layout, columns, left

    def rows_at(self, positions: Tensor) -> list[Tensor]:
        assert self.layout is not None
        rows = self.state.rows.view(-1, self.state.row_bytes)
        columns = self.layout.empty(len(positions), self.device)
        for column, (offset, width) in zip(columns, self.layout.places, strict=True):
            raw = column.view(-1).view(torch.uint8).view(-1, width)
            torch.index_select(rows[:, offset : offset + width], 0, positions, out=raw)
        return columns

    def more_stats(self) -> dict[str, float]:
        """What a subclass adds to `stats`."""
        return {}
