"""Where a handle's rows wait: packed by a small store, which is emptied before it could evict."""

from __future__ import annotations

from collections import deque

import numpy as np

from ...core.intake import Settings as IntakeSettings
from ...core.intake import TransitionIntake
from ...nstep.collector import NStepCollector
from ...priority import Uniform
from ...retention import KeepTop
from ...store import RowStore, Write
from ...store.layout import Layout
from ...store.protocols import Run
from .ledger import Ledger
from .messages import Block, Settings

# Enough that a call's fixed cost vanishes beside its copies in Ray.
MESSAGE_BYTES = 1 << 23


class Packer:
    """A `RowSink` that turns rows into `blocks` for the outbox to send."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        envs, held = settings.num_envs, settings.n_step - 1
        self._settings, self._ledger = settings, ledger
        self.store = RowStore(envs, envs, "cpu", Uniform(), KeepTop(0, 0), 0, None, rows_held=held)
        self.blocks: deque[Block] = deque()
        self.block_rows, self._reported = 1, 0

    def intake(self) -> TransitionIntake:
        """What checks steps and sums their returns, as for any buffer, and writes them here."""
        s = self._settings
        chosen = IntakeSettings(s.n_step, s.gamma, dict(s.storage_dtypes or {}))
        return TransitionIntake(self.store, chosen, NStepCollector, sink=self, agree=self._agree)

    def _agree(self, layout: Layout) -> Layout:
        layout, store = self._ledger.agree(layout), self.store
        # Blocks that are small beside a shard keep the shards level.
        most = min(self._settings.slots // 8, MESSAGE_BYTES // layout.row_bytes)
        self.block_rows = max(min(self._settings.write_batch, most), 1)
        steps = max(self.block_rows // store.envs, 1)
        store.resize((steps + store.fill.rows_held) * store.envs)
        return layout

    def write(self, write: Write) -> None:
        self._make_room()
        self.store.write(write)
        self._drain_if_full()

    def extend(self, write: Write) -> None:
        done, steps = 0, write.steps or 0
        while done < steps:
            self._make_room()
            count = min(steps - done, self.store.fill.room)
            # A shard decides what unmeasured rows inherit.
            self.store.extend(write.part(done, done + count), inherits=False)
            done += count
        self._drain_if_full()

    def begin_write(self) -> None:
        self._make_room()
        self.store.begin_write()

    def release(self, rows: Write | None, steps: int, *, masked: bool) -> None:
        self.store.release(rows, steps, masked=masked)
        self._drain_if_full()

    def longest_run(self) -> int:
        self._make_room()
        return self.store.longest_run()

    def release_run(self, run: Run) -> None:
        self.store.release_run(run)
        self._drain_if_full()

    def _make_room(self) -> None:
        self.store.recover()
        self._drain_if_full()
        # Most blocks are sent before the next write, so one is copied only if it is still here.
        if self.blocks and np.may_share_memory(self.blocks[-1].rows, self.store.state.rows.numpy()):
            self.blocks[-1] = self.blocks[-1]._replace(rows=self.blocks[-1].rows.copy())

    def _drain_if_full(self) -> None:
        if self.store.fill.room <= 0:
            self.drain()

    def drain(self) -> None:
        """Move all the finished rows to `blocks`, oldest first."""
        store, state = self.store, self.store.state
        store.recover()
        if not (count := int(state.lengths.numpy().max()) * store.envs):
            return store.clear()
        live = state.keys.numpy()[:count] >= 0
        rows = state.rows.numpy().reshape(-1, state.row_bytes)[:count]
        rows = rows if live.all() else rows.compress(live, 0)
        block = Block(rows, state.errors.numpy()[:count][live])

        def hand_over() -> None:
            if not self.blocks or self.blocks[-1] is not block:
                self.blocks.append(block)

        store.journal.finish(hand_over, store.clear)

    def nonfinite(self) -> int:
        """The NaN and inf errors that have been refused since this was last asked."""
        before, self._reported = self._reported, self.store.nonfinite
        return self._reported - before
