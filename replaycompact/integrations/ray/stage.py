"""Where a handle's rows wait: a small store that, when full, gives them up instead of evicting."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...buffer import ReplayBuffer
from ...kernels.state import NONFINITE, Write
from ...priority import Uniform
from ...retention import KeepTop
from ...store.layout import Layout
from ...store.rows import RowStore
from .ledger import Ledger
from .messages import Block, Settings

# Enough that a call's fixed cost vanishes beside its copies in Ray.
MESSAGE_BYTES = 1 << 23


class _Outvoted(Exception):
    """Another handle has fixed other fields."""


class Stage(RowStore):
    """Its `front` is a `ReplayBuffer`, so input is checked, copied and folded as it always is."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        super().__init__(
            settings.num_envs, settings.num_envs, "cpu", Uniform(), KeepTop(0, 0), 0, None
        )
        self._settings, self._ledger = settings, ledger
        self.fill.hold_back(settings.n_step - 1)
        self.blocks: deque[Block] = deque()
        self.block_rows, self._reported = 1, 0
        self.front = ReplayBuffer(
            settings.num_envs,
            num_envs=settings.num_envs,
            n_step=settings.n_step,
            gamma=settings.gamma,
            storage_dtypes=settings.storage_dtypes,
            seed=0,
        )
        self.front._install(self.front._parts()._replace(store=self))

    def take(self, method: Callable[..., None], *args: Any, **options: Any) -> None:
        """Call one of the front's ways to write."""
        try:
            return self._take(method, args, options)
        except _Outvoted as outvoted:
            self.front._define(outvoted.args[0], fixed=True)
        self._take(method, args, options)

    def _take(self, method: Callable[..., None], args: Any, options: Any) -> None:
        method(*args, **options)
        if self.fill.room <= 0:
            self.compact(0)

    def define(self, layout: Layout) -> None:
        if (agreed := self._ledger.agree(layout)).fields != layout.fields:
            raise _Outvoted(agreed)
        # Blocks that are small beside a shard keep the shards level.
        most = min(self._settings.slots // 8, MESSAGE_BYTES // layout.row_bytes)
        self.block_rows = max(min(self._settings.write_batch, most), 1)
        steps = max(self.block_rows // self.envs, 1)
        self.adopt(self.allocate((steps + self.fill.rows_held) * self.envs), 0)
        super().define(layout)

    def extend(self, write: Write) -> None:
        steps = write.steps or 0
        if write.order is None and 0 < steps <= self.fill.room:
            self.write_fitting(write, steps)  # what unmeasured rows inherit is moot here
        else:
            super().extend(write)

    def _write(self, write: Write) -> None:
        if self.blocks and np.may_share_memory(self.blocks[-1].rows, self.state.rows.numpy()):
            self.blocks[-1] = self.blocks[-1]._replace(rows=self.blocks[-1].rows.copy())
        super()._write(write)

    def _compact(self, keep: int) -> None:
        """Move all the finished rows to `blocks`, oldest first.

        Most are sent before the next write, so they are copied only if that comes first.
        """
        state, clear = self.state, partial(super()._compact, 0)
        if not (count := int(state.lengths.numpy().max()) * self.envs):
            return clear()
        live = state.keys.numpy()[:count] >= 0
        rows = state.rows.numpy().reshape(-1, state.row_bytes)[:count]
        rows = rows if live.all() else rows.compress(live, 0)
        block = Block(rows, state.errors.numpy()[:count][live])

        def hand_over() -> None:
            if not self.blocks or self.blocks[-1] is not block:
                self.blocks.append(block)

        self.journal.finish(hand_over, clear)

    def nonfinite(self) -> int:
        """The NaN and inf errors that have been refused since this was last asked."""
        before, self._reported = self._reported, int(self.state.counters.numpy()[NONFINITE])
        return self._reported - before
