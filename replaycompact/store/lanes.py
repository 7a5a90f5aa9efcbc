"""The writing half of `RowStore`: counting the room in its lanes, and when to compact."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import checks, devices
from ..kernels import Backend
from ..kernels.state import NONFINITE, OVERFLOWS, State, Write
from ..retention import Retention
from . import evict
from .layout import Layout
from .steps import stretch
from .stopwatch import Stopwatch


class Lanes:
    kernels: Backend
    retention: Retention
    layout: Layout | None

    def __init__(self, state: State) -> None:
        self.envs, self.device, self.lock = state.envs, state.device, threading.RLock()
        self.compactions, self.stopwatch = 0, Stopwatch(self.device)
        self.slack = 0  # rows that a stage in front may hold back from a lane, and release at once
        self._warned = self._changing = False
        self._owed: Write | None = None
        self.adopt(state, 0)

    def adopt(self, state: State, bound: int, *, exact: bool = True) -> None:
        """Take settled memory, with a bound on its fill."""
        self.state = state
        # No lane's rows, those held back included, number more than `bound`. If `exact`, no mask
        # has come since it was last known, so some lane has that many, give or take `slack`.
        self.bound, self.exact, self._has_rows = bound, exact, False
        # Steps that replays of a CUDA graph may yet add, unseen by the host. `bound` counts them.
        self.reserved, self._captured = 0, False
        self._counters = state.counters.numpy() if self.device.type == "cpu" else None

    def write(self, write: Write) -> None:
        """Add at most one row to each lane, compacting first if a lane has no room for its own."""
        with self.lock:
            self._make_room(write)
            self._write(write)

    def extend(self, write: Write) -> None:
        """Add `[envs, steps]` rows, with a mask as their order, as if step by step."""
        with self.lock:
            state, done, steps = self.state, 0, write.steps or 0
            while done < steps:
                captured = self._capturing()
                room = 0 if captured else state.slots - self.bound
                count = min(steps - done, state.slots if state.ring or captured else max(room, 1))
                part = stretch(state, write, done, done + count, wraps=state.ring and count > room)
                self._make_room(part, count)
                self._write(part)
                done += count

    def release(self, write: Write, steps: int, *, masked: bool) -> None:
        """Add the rows, up to `slack + 1` a lane, that the stage in front gives up for `steps`."""
        with self.lock:
            self._owed, slots = write, self.state.slots
            fits = self.slack < slots and self._book(write, steps, masked)
            if not fits and not self.state.ring and self._keep() + self.slack < slots:
                self.compact(self._keep())
                fits = self._book(write, steps, masked)
            if fits:
                self._owed = None
                self._write(write)
            self.pay()

    def pay(self) -> None:
        """Add, one by one, released rows that did not fit at once or whose compaction raised."""
        if (write := self._owed) is not None:
            assert write.order is not None
            for place in range(1, self.slack + 2):
                turn = write.order == place
                part = write._replace(order=turn.int())
                self._make_room(part)
                write.order.masked_fill_(turn, 0)
                self._write(part)
            self._owed = None

    def _keep(self) -> int:
        return evict.slots_for(self.retention.fraction, self.state.slots)

    def _make_room(self, write: Write, steps: int = 1) -> None:
        if not self._book(write, steps, write.order is not None):
            self.compact(self._keep())
            self._book(write, steps, write.order is not None)

    def _book(self, write: Write, steps: int, masked: bool) -> bool:
        """Whether the rows fit. If so, the bound on fill now counts them."""
        state = self.state
        if self._capturing():
            if state.ring:
                self.reserve(0)
            return True
        if state.ring:
            self.bound += steps
        elif self.bound + steps <= state.slots:
            self.bound, self.reserved = self.bound + steps, max(self.reserved - steps, 0)
        elif self.exact and not masked:
            return False
        else:
            taken = steps if write.order is None else (write.order.view(self.envs, -1) > 0).sum(1)
            if (longest := int((state.lengths + taken).max())) > state.slots:
                return False
            self.reserved = max(self.reserved - steps, 0)
            self.bound, self.exact = longest + self.slack + self.reserved, not self.reserved
            return True
        self.exact &= not masked
        return True

    def reserve(self, steps: int) -> None:
        """Make room for `steps`, and count them, in place of any that were reserved before."""
        with self.lock:
            state, room = self.state, self.state.slots - self.slack
            if state.ring:
                # Nothing overflows, so it is enough to take the ring for full from now on.
                checks.integer("steps", steps, 0)
                self.bound, self.reserved, self.exact = state.slots, state.slots, False
                return
            steps = checks.integer("steps", steps, 0, max(room, 0), ", which is what a lane holds")
            self.refuse_capture("reserve may compact", "Call it")
            self.pay()
            self.reserved = 0
            if self.bound + steps > state.slots and not self.exact:
                self.check_counters()
                self.bound = int(state.lengths.max()) + self.slack
            if self.bound + steps > state.slots:
                self.compact(max(min(self._keep(), room - steps), 0))
            self.bound, self.reserved, self.exact = self.bound + steps, steps, False

    def _capturing(self) -> bool:
        if capturing := devices.capturing(self.device):
            self._captured = True
        return capturing

    def refuse_capture(self, why: str, remedy: str) -> None:
        if devices.capturing(self.device):
            raise RuntimeError(
                f"{why}, which a CUDA graph cannot hold. {remedy} outside the graph."
            )

    def warn_of_graphs(self, call: str) -> None:
        if self._captured:
            warnings.warn(
                f"{call} moves the buffer to new memory, and a CUDA graph holds the old addresses. "
                "Capture the graph again before you replay it.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _write(self, write: Write) -> None:
        self._change(self.kernels.write, self.state, write)
        self._has_rows |= write.order is None
        if write.errors is not None and self._counters is not None:
            self.check_counters()

    def _change(self, function: Callable[..., None], *args: Any) -> None:
        # The lock is reentrant, so it does not keep a signal's handler from saving half a change.
        self._changing = True
        try:
            function(*args)
        finally:
            self._changing = False

    def compact(self, keep: int) -> None:
        """Cut each lane to its best `keep` rows."""
        with self.lock:
            state = self.state
            self.refuse_capture("compact keeps its count on the host", "Call it, or reserve,")
            # Replays that nobody reserved have added rows that the bound does not count.
            most = state.slots if self._captured else min(self.bound, state.slots)
            if self.layout is None or keep >= most:
                return
            with self.stopwatch.running():
                moves = keep > 0 and not state.ring
                by = self.scores(state) if moves else 0
                recent = evict.slots_for(self.retention.recent, state.slots)
                known = self.exact, self._has_rows and keep > 0
                self.exact = self._has_rows = False  # if it raises, it may or may not have happened
                self._change(evict.compact, self.kernels, state, by, keep, recent)
            self.bound = min(self.bound, keep + self.slack + self.reserved)
            self.exact, self._has_rows = known
            self.compactions += 1

    def scores(self, state: State) -> int | Tensor:
        """What a compaction ranks these rows by, in the form that `Backend.rank` takes."""
        assert self.layout is not None
        return evict.scores_of(state, self.layout, self.retention)

    def check_counters(self) -> None:
        """Report what the kernels could only count. On a GPU, this waits."""
        counters = self.state.counters.tolist() if self._counters is None else self._counters
        if lost := int(counters[OVERFLOWS]):
            self.state.counters[OVERFLOWS].zero_()
            self.bound, self.exact = self.state.slots + self.slack, False
            raise RuntimeError(
                f"{lost} rows were not stored, because their lanes were full. "
                "A CUDA graph added more steps than buffer.reserve(steps) had made room for."
            )
        if counters[NONFINITE] and not self._warned:
            self._warned = True
            warnings.warn(
                "td_error held NaN or inf, so the learner may have diverged. Those rows keep the "
                "priority that they had. stats()['nonfinite_updates'] counts any more.",
                RuntimeWarning,
                stacklevel=4,
            )
