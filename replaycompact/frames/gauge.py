"""Knowing on the host that every lane has room for a step, without waiting for the GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Gauge:
    """A floor under every lane's free cells, from counting each step at its worst.

    Halfway down, the true number is ordered from the device, and it has long arrived when the count
    runs out. The gauge only says when to look. What is evicted never depends on it.
    """

    def __init__(self, most: int) -> None:
        self._most = most  # cells that one step can take
        self.reset(0)

    def reset(self, least: int) -> None:
        self._ordered: tuple[Callable[[], int], int] | None = None  # with `least` at that time
        self.least, self._halfway = least, least // 2

    def has_room(self) -> bool:
        if self.least < self._most and self._ordered is not None:
            arrived, then = self._ordered
            self.reset(arrived() - (then - self.least))
        return self.least >= self._most

    def book(self, room: Tensor) -> None:
        """Count a step that is about to take its cells from `room`."""
        if self._ordered is None and 2 * self._most <= self.least <= self._halfway:
            self._ordered = _order(room.min()), self.least
        self.least -= self._most


def _order(number: Tensor) -> Callable[[], int]:
    """Start a copy to the host. Reading it waits for that, and not for the work queued since."""
    if number.is_cpu:
        return number.__int__
    copy = number.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(number.device).record_event()

    def arrived() -> int:
        done.synchronize()
        return int(copy)

    return arrived
