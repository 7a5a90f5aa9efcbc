"""Timing work on a device without waiting for it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._events: deque[list[torch.cuda.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cpu":
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start
            return
        while self._events and self._events[0][1].query():
            self._collect()
        stream = torch.cuda.current_stream(self._device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        events[0].record(stream)
        yield
        events[1].record(stream)
        self._events.append(events)

    def seconds(self) -> float:
        """The total so far. This waits for the timed work."""
        while self._events:
            self._collect()
        return self._seconds

    def _collect(self) -> None:
        start, end = self._events.popleft()
        end.synchronize()
        self._seconds += start.elapsed_time(end) / 1000
