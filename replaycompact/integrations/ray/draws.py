"""Sampling from all shards as if they were one store.

Each shard draws a little more than its expected share, and reports its mass at that moment. The
handle then takes from each in proportion to those masses, so an outdated guess can cost rows or
a second request, but never biases a batch.
"""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from .links import Call, Link, Links
from .messages import Settings, split
from .outbox import Outbox
from .packer import MESSAGE_BYTES

_SPARE = 1.04  # how far a shard's share may grow between two requests at no cost
_STALE_SECONDS = 2.0


class Order(NamedTuple):
    """Draws that have been asked for."""

    calls: list[Call]
    size: int
    batches: int
    sent: float


class Drawn(NamedTuple):
    """One batch."""

    columns: list[np.ndarray]  # uint8 [batch, bytes]
    keys: np.ndarray
    masses: np.ndarray
    low: float  # the least positive mass of all shards


def into_batches(order: Order, rng: np.random.Generator) -> deque[Drawn]:
    """As many batches as the answers to an order are sure to fill, copied out of Ray's memory."""
    answers = [(call.status, call.value) for call in order.calls if call.status and call.value]
    if not answers:
        return deque()
    size, low = order.size, min(status.low for status, _ in answers)
    masses = np.array([status.mass for status, _ in answers])
    draws = [split(*drawn) for _, drawn in answers]
    # Count on each batch taking the most that it could from every shard. To drop only the batches
    # that happened to run short would bias the rest.
    most = np.ceil(size * (masses / masses.sum()))
    batches = min(order.batches, int(([len(draw[0]) for draw in draws] // most).min()))

    # One offset for all of a batch's strata gives each shard its share to within a row.
    ends = masses.cumsum() / masses.cumsum()[-1] * size + rng.random((batches, 1))
    counts = np.diff(ends.astype(np.int64).clip(max=size), prepend=0)
    if len(draws) == 1:
        columns = [column[: batches * size].copy() for column in draws[0]]
    else:
        columns = [np.empty(batches * size, column.dtype) for column in draws[0]]
        places = rng.permuted(np.arange(batches * size).reshape(batches, size), axis=1).ravel()
        owners = np.tile(np.arange(len(draws)), batches).repeat(counts.ravel())
        for owner, draw in enumerate(draws):
            own = places[owners == owner]
            for column, source in zip(columns, draw, strict=True):
                column.put(own, source[: len(own)])
    keys = columns[0].view(np.int64).reshape(batches, size)
    masses = columns[1].view(np.float32).reshape(batches, size).astype(np.float64)
    fields = [c.view(np.uint8).reshape(batches, size, c.itemsize) for c in columns[2:]]
    return deque(Drawn([f[i] for f in fields], keys[i], masses[i], low) for i in range(batches))


class Draws:
    """A handle's batches: those that are ready, and one order for more that is on its way."""

    def __init__(
        self, settings: Settings, links: Links, outbox: Outbox, rng: np.random.Generator
    ) -> None:
        self._prefetch, self._links, self._outbox, self._rng = settings.prefetch, links, outbox, rng
        self._ready: deque[Drawn] = deque()
        self._coming: Order | None = None
        self._size, self._sent, self._batch_bytes = 0, 0.0, MESSAGE_BYTES

    def forget(self) -> None:
        """Drop what has been prefetched."""
        self._ready, self._coming = deque(), None

    def take(self, size: int) -> Drawn:
        if size != self._size:
            # Nothing is fetched ahead until a size is asked for twice running.
            self.forget()
            self._ready, self._size = self._next(size, 1, ahead=False), size
            self._batch_bytes = sum(column.nbytes for column in self._ready[0].columns)
        elif not self._ready or _stale(self._sent):
            batches = max(min(self._prefetch, MESSAGE_BYTES // self._batch_bytes), 1)
            self._ready = deque()
            self._ready = self._next(size, batches, ahead=self._prefetch > 0)
        return self._ready.popleft()

    def _next(self, size: int, batches: int, *, ahead: bool) -> deque[Drawn]:
        order, self._coming = self._coming, None
        if order is None or _stale(order.sent):
            self._links.revive()
            order = self._order(size, batches)
        # Sent before the wait, so that the shards go from one order straight to the next.
        coming = self._order(size, batches) if ahead else None
        self._links.wait_for("sample", order.calls)
        self._coming = coming
        while not (ready := into_batches(order, self._rng)):
            # The masses have shifted, or there were no rows. A whole batch from each is enough.
            self._coming, order = None, self._order(size, 1, guess=False)
            self._links.wait_for("sample", order.calls)
            if not any(call.value for call in order.calls):
                self._links.until("sample", self._worth_asking)
        self._sent = order.sent
        return ready

    def _worth_asking(self) -> bool:
        """Whether a shard that is up may have rows. It raises if all are up and empty."""
        up = self._links.up()
        if any(link.status is None or link.status.size for link in up):
            return True
        if len(up) < len(self._links.all):
            return False
        raise ValueError(
            "The buffer is empty, so there is nothing to sample. Add rows first, and flush() "
            "them if they come from another handle; masked steps store none, and with n_step > 1 "
            "a row waits for its later steps."
        )

    def _order(self, size: int, batches: int, *, guess: bool = True) -> Order:
        self._outbox.send_own_rows("sample")
        up, sent = self._links.up(), time.monotonic()
        total = sum(link.status.mass for link in up if link.status)

        def count(link: Link) -> int:
            if not (guess and total and link.status):
                return size * batches
            return min(int(size * _SPARE * link.status.mass / total) + 1, size) * batches

        calls = [self._outbox.request(link, count(link)) for link in up]
        self._outbox.note_rows_sent()
        return Order(calls, size, batches, sent)


def _stale(sent: float) -> bool:
    return time.monotonic() - sent > _STALE_SECONDS
