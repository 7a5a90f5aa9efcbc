"""Sampling from all shards as if they were one store.

Each shard draws a little more than its expected share, and reports its mass at that moment. The
handle then takes from each in proportion to those masses, so an outdated guess can cost rows or
a second request, but never biases a batch.
"""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from .links import Call, Link, Links
from .messages import Settings
from .outbox import Outbox
from .stage import MESSAGE_BYTES

_SPARE = 1.04  # how far a shard's share may grow between two requests at no cost
_STALE_SECONDS = 2.0


class Order(NamedTuple):
    """Draws that have been asked for."""

    calls: list[Call]
    rows: int
    sent: float


class Taken(NamedTuple):
    columns: list[np.ndarray]  # uint8 [batch, bytes]
    keys: np.ndarray
    masses: np.ndarray
    low: float  # the least positive mass of all shards


class Lot:
    """The rows of an order, copied out of Ray's memory, to be cut into batches."""

    def __init__(self, order: Order) -> None:
        answers = [(call.status, call.value) for call in order.calls if call.status and call.value]
        self.left, self.sent = order.rows if answers else 0, order.sent
        if not answers:
            return
        statuses, draws = zip(*answers, strict=True)
        masses = np.array([status.mass for status in statuses])
        self._shares, self._low = masses / masses.sum(), min(status.low for status in statuses)
        self._edges = np.append(0, masses.cumsum() / masses.cumsum()[-1])
        columns = zip(*((*d.columns, d.keys, d.masses) for d in draws), strict=True)
        self._columns = [np.concatenate(column) for column in columns]
        self.row_bytes = sum(column[0].nbytes for column in self._columns)
        counts = np.array([len(draw.keys) for draw in draws])
        self._stops = counts.cumsum()
        self._next = self._stops - counts

    def covers(self, size: int) -> bool:
        # By the most that a batch could take, since refusing only unlucky ones would be a bias.
        return size <= self.left and bool(
            (np.ceil(size * self._shares) <= self._stops - self._next).all()
        )

    def take(self, size: int, rng: np.random.Generator) -> Taken:
        # One offset for all strata gives each shard its share to within a row.
        edges = (self._edges * size + rng.random()).astype(np.int64).clip(max=size)
        counts = edges[1:] - edges[:-1]
        index = (self._next - edges[:-1]).repeat(counts) + np.arange(size)
        rng.shuffle(index)
        self._next += counts
        self.left -= size
        *columns, keys, masses = (column.take(index, 0) for column in self._columns)
        return Taken(columns, keys, masses, self._low)


class Draws:
    def __init__(
        self, settings: Settings, links: Links, outbox: Outbox, rng: np.random.Generator
    ) -> None:
        self._prefetch, self._links, self._outbox, self._rng = settings.prefetch, links, outbox, rng
        self._lot: Lot | None = None
        self._coming: Order | None = None
        self._row_bytes = MESSAGE_BYTES  # until a row has been seen

    def forget(self) -> None:
        """Drop what has been prefetched."""
        self._lot = self._coming = None

    def take(self, size: int) -> Taken:
        lot = self._lot
        if lot is None or not lot.covers(size) or _stale(lot.sent):
            self._lot = None
            self._lot = lot = self._next(size)
            self._row_bytes = lot.row_bytes
            if self._prefetch:
                self._coming = self._order(size)
        return lot.take(size, self._rng)

    def _next(self, size: int) -> Lot:
        coming, self._coming = self._coming, None
        if coming and not _stale(coming.sent) and (lot := self._receive(coming)).covers(size):
            return lot
        self._links.revive()
        lot = self._receive(self._order(size))
        while not lot.covers(size):
            self._links.until("sample", self._worth_asking)
            lot = self._receive(self._order(size, guess=False))
        return lot

    def _worth_asking(self) -> bool:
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

    def _order(self, size: int, *, guess: bool = True) -> Order:
        self._outbox.send_own_rows("sample")
        up, sent = self._links.up(), time.monotonic()
        batches = max(min(self._prefetch, MESSAGE_BYTES // size // self._row_bytes) * guess, 1)
        total = sum(link.status.mass for link in up if link.status)

        def count(link: Link) -> int:
            if not (guess and total and link.status):
                return size * batches
            return min(int(size * _SPARE * link.status.mass / total) + 1, size) * batches

        return Order([self._outbox.request(link, count(link)) for link in up], size * batches, sent)

    def _receive(self, order: Order) -> Lot:
        self._links.wait_for("sample", order.calls)
        return Lot(order)


def _stale(sent: float) -> bool:
    return time.monotonic() - sent > _STALE_SECONDS
