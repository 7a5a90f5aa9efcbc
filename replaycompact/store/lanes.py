"""The writing half of `RowStore`: counting the room in its lanes, and when to compact."""

from __future__ import annotations

import threading
import warnings

from torch import Tensor

from .. import checks, devices
from ..kernels import Backend
from ..kernels.journal import Journal
from ..kernels.state import NONFINITE, OVERFLOWS, State, Write
from ..retention import Retention
from . import evict
from .fill import Fill
from .layout import Layout
from .steps import stretch
from .stopwatch import Stopwatch


class Lanes:
    kernels: Backend
    retention: Retention
    layout: Layout | None
    journal: Journal

    def __init__(self, state: State) -> None:
        self.envs, self.device, self.lock = state.envs, state.device, threading.RLock()
        self.compactions, self.stopwatch = 0, Stopwatch(self.device)
        self.fill = Fill(state.slots, ring=state.ring)
        self._warned = False
        self._writing = False  # left set by a write that raised, whose rows may be miscounted
        # Rows that a collector has given up, and that are not yet stored: a compaction must come
        # first, and it has raised or is under way.
        self.deferred: Write | None = None
        self.adopt(state, 0)

    def adopt(self, state: State, most: int, *, exact: bool = True) -> None:
        """Take settled memory, whose lanes have at most so many rows. It is safe to repeat."""
        self.state, self._has_rows, self._captured = state, False, False
        self.fill.restart(state.slots, most, exact=exact)
        self._counters = state.counters.numpy() if self.device.type == "cpu" else None

    def recover(self) -> None:
        """Finish whatever an earlier call left undone when it raised. Hold the lock."""
        if self.journal.owed:
            self.journal.resume()
        if self._writing:
            self.fill.forget()
            self._writing = False

    def write(self, write: Write) -> None:
        """Add at most one row to each lane, compacting first if a lane has no room for its own."""
        with self.lock:
            self.begin_write()
            self._make_room(write)
            self._write(write)
            self._writing = False

    def extend(self, write: Write) -> None:
        """Add `[envs, steps]` rows, with a mask as their order, as if step by step."""
        with self.lock:
            self.begin_write()
            state, done, steps = self.state, 0, write.steps or 0
            while done < steps:
                captured = self._capturing()
                room = 0 if captured else self.fill.room
                count = min(steps - done, state.slots if state.ring or captured else max(room, 1))
                part = stretch(state, write, done, done + count, wraps=state.ring and count > room)
                self._make_room(part, count)
                self._write(part)
                done += count
            self._writing = False

    def write_fitting(self, write: Write, steps: int) -> None:
        """`extend`, for unmasked steps that fit and need no error from the steps before them."""
        with self.lock:
            self.begin_write()
            self._make_room(write, steps)
            self._write(write)
            self._writing = False

    def begin_write(self) -> None:
        """A collector calls this before it takes a step, and then `release` or `release_none`."""
        if self._writing or self.journal.owed:
            self.recover()
        self._writing = True
        if self.deferred is not None:
            self._flush_deferred()

    def release(self, write: Write, steps: int, *, masked: bool) -> None:
        """Add the rows, up to `rows_held + 1` a lane, that a collector gives up for `steps`."""
        with self.lock:
            self.deferred, slots, held = write, self.state.slots, self.fill.rows_held
            fits = held < slots and self._book(write, steps, masked)
            if not fits and not self.state.ring and self._keep() + held < slots:
                self._compact(self._keep())
                fits = self._book(write, steps, masked)
            if fits:
                self.deferred = None
                self._write(write)
            else:
                self._flush_deferred()
            self._writing = False

    def release_none(self, steps: int) -> None:
        """Count `steps` that a collector took, and that finished no row."""
        self.fill.count_held(steps)
        self._writing = False

    def defer(self, write: Write) -> None:
        """Take a collector's finished rows, to be stored before its next step."""
        self.deferred = write
        self.fill.forget()

    def _flush_deferred(self) -> None:
        """Add the deferred rows one by one, since they may not fit at once."""
        write = self.deferred
        assert write is not None and write.order is not None
        for place in range(1, self.fill.rows_held + 2):
            turn = write.order == place
            part = write._replace(order=turn.int())
            self._make_room(part)
            write.order.masked_fill_(turn, 0)
            self._write(part)
        self.deferred = None

    def _keep(self) -> int:
        return evict.slots_for(self.retention.fraction, self.state.slots)

    def _make_room(self, write: Write, steps: int = 1) -> None:
        if not self._book(write, steps, write.order is not None):
            self._compact(self._keep())
            self._book(write, steps, write.order is not None)

    def _book(self, write: Write, steps: int, masked: bool) -> bool:
        """Whether the rows fit. If so, `fill` now counts them."""
        if self._capturing():
            if self.state.ring:
                self.fill.reserve(0, self._longest)
            return True

        def longest_after() -> int:
            taken = steps if write.order is None else (write.order.view(self.envs, -1) > 0).sum(1)
            return int((self.state.lengths + taken).max())

        return self.fill.book(steps, masked, longest_after)

    def _longest(self) -> int:
        self.check_counters()
        return int(self.state.lengths.max())

    def reserve(self, steps: int) -> None:
        """Make room for `steps`, and count them, in place of any that were reserved before."""
        with self.lock:
            room = self.state.slots - self.fill.rows_held
            if self.state.ring:
                steps = checks.integer("steps", steps, 0)
            else:
                why = ", which is what a lane holds"
                steps = checks.integer("steps", steps, 0, max(room, 0), why)
                self.refuse_capture("reserve may compact", "Call it")
            self.begin_write()
            if not self.fill.reserve(steps, self._longest):
                self._compact(max(min(self._keep(), room - steps), 0))
                self.fill.reserve(steps, self._longest)
            self._writing = False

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
        self.kernels.write(self.state, write)
        self._has_rows |= write.order is None
        if write.errors is not None and self._counters is not None:
            self.check_counters()

    def compact(self, keep: int) -> None:
        """Cut each lane to its best `keep` rows."""
        with self.lock:
            self.recover()
            self._writing = True
            self._compact(keep)
            self._writing = False

    def _compact(self, keep: int) -> None:
        state = self.state
        self.refuse_capture("compact keeps its count on the host", "Call it, or reserve,")
        # Replays that nobody reserved have added rows that `fill` does not count.
        most = state.slots if self._captured else min(self.fill.most, state.slots)
        if self.layout is None or keep >= most:
            return
        with self.stopwatch.running():
            moves = keep > 0 and not state.ring
            by = self.scores(state) if moves else 0
            recent = evict.slots_for(self.retention.recent, state.slots)
            self._has_rows &= keep > 0
            evict.compact(self.kernels, state, by, keep, recent)
        self.fill.cut_to(keep)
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
            self.fill.forget()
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
