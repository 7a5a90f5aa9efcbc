"""The host's count of the free cells in a pool, so that `add` need not wait for a GPU to ask.

It counts `2 * stack` frames for each step, and corrects that from copies that the GPU sends without
being waited for. That suffices while the GPU is only a few steps behind: with `stack=1` and the
default pool, four steps for every 256 slots of a lane. However far behind it is, those settings
wait at most about three times for each compaction or sweep. What is evicted never depends on the
timing.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

_REPORTS = 4  # that are asked for in the time that the bound would take to run out


class _Report(NamedTuple):
    counts: Tensor  # on the host, and filled once `done`
    done: torch.cuda.Event
    spent: int  # `RoomEstimate._spent` when it was asked for


class RoomEstimate:
    """A lower bound on a number of cells that each lane has.

    Each step is counted as taking the most that it could. A GPU now and then copies the true
    numbers to the host, and the copies that have arrived correct the bound. The bound only says
    when to look: what is evicted never depends on it.
    """

    def __init__(self, per_step: int) -> None:
        self._per_step = per_step  # the most cells that one step can take
        # The bound is `_limit - _spent`. Each changes alone, so Ctrl-C cannot leave it too high.
        self._spent = self._limit = self._next_report = 0
        self._reports: deque[_Report] = deque()

    @property
    def least(self) -> int:
        return self._limit - self._spent

    def reset(self, least: int) -> None:
        self._reports.clear()
        self._limit = self._spent + least
        self._next_report = self._spent + least // _REPORTS

    def covers(self, cells: int) -> bool:
        """Whether every lane surely has that many. It never waits."""
        if self._limit - self._spent < cells:
            self._read_reports()
        return self._limit - self._spent >= cells

    def steps_that_fit(self, most: int) -> int:
        return most if self.covers(most * self._per_step) else self.least // self._per_step

    def spend(self, steps: int) -> None:
        """Count steps, before they take their cells."""
        self._spent += steps * self._per_step

    def report_if_due(self, counts: Tensor) -> None:
        if self._spent >= self._next_report:
            self.report(counts)

    def report(self, counts: Tensor) -> None:
        """Ask for each lane's true number, as it is once the work queued so far is done."""
        if counts.is_cpu:
            return self.reset(int(counts.min()))
        self._read_reports()
        copy = counts.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(counts.device).record_event()
        self._reports.append(_Report(copy, done, self._spent))
        self._next_report = self._spent + self.least // _REPORTS

    def _read_reports(self) -> None:
        newest = None
        while self._reports and self._reports[0].done.query():
            newest = self._reports.popleft()
        if newest is not None:
            self._limit = max(self._limit, newest.spent + int(newest.counts.numpy().min()))
