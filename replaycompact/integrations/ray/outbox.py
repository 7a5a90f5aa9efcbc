"""Rows and priority updates on their way from a handle to the shards."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray

from ...store import EMPTY
from .links import Call, Link, Links
from .messages import Block, Request, Settings, Updates
from .packer import Packer

_HELD_UPDATES = 1 << 16
_INLINE_BYTES = 100_000  # Ray sends less than this inside the call
_IDLE_SECONDS = 0.1  # after which the flusher sends what waits
_FRESH_SECONDS = 1.0  # for which another shard's largest error is taken on trust


class Outbox:
    def __init__(self, settings: Settings, packer: Packer, links: Links, first: int) -> None:
        self._settings, self._packer, self._links = settings, packer, links
        # Each handle starts with another shard, or many brief ones would all fill the first.
        self._order = links.all[first:] + links.all[:first]
        self._dealt = dict.fromkeys(links.all, 0)  # rows sent to each shard
        self._updates: dict[Link, list[Updates]] = {link: [] for link in links.all}
        # Keys and errors, one pair for each call, that are not yet sorted into `_updates` by shard.
        self._unsorted: list[tuple[np.ndarray, np.ndarray]] = []
        self._held = self._calls = self._undelivered = self._nonfinite = 0
        # A shard's largest error, if reported after this time, will do for the rows that now wait.
        self._fresh_since: float | None = None
        self.emptied_at = -math.inf  # when the handle's own calls last left nothing waiting

    def hold(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Keep updates for the next request that goes to their shards."""
        self._unsorted.append((keys, errors))
        self._held += len(keys)
        if self._held >= _HELD_UPDATES:
            self._links.until("update_priorities", self.send_updates)

    def request(self, link: Link, draw: int = 0) -> Call:
        """Send a shard its updates, any counts of refused ones, and a request for `draw` rows."""
        self._sort()
        held, self._updates[link] = self._updates[link], []
        updates = Updates(*map(np.concatenate, zip(*held, strict=True))) if held else None
        return self._send(link, Request(updates=updates, draw=draw))

    def send_updates(self) -> bool:
        """Send the updates that there is room for, and tell whether that was all."""
        self._sort()
        for link in self._links.all:
            if link.down:
                self._undelivered += sum(len(part.keys) for part in self._updates[link])
                self._updates[link] = []
        for link in self._links.up():
            if (self._updates[link] or self._has_counts()) and self._has_room(link):
                self.request(link)
        return not any(self._updates.values())

    def send_rows(self) -> bool:
        """Send the finished blocks that there is room for, and tell whether that was all."""
        self._take_back()
        blocks, slots = self._packer.blocks, self._settings.slots
        while blocks and (up := [link for link in self._order if link.down is None]):
            link = min(up, key=self._dealt.__getitem__)
            dealt = self._dealt[link]
            # Stopping at each multiple of the capacity, no shard evicts while another has room.
            count = min(len(blocks[0].rows), self._packer.block_rows, slots - dealt % slots)
            block, others_peak = blocks[0].part(0, count), EMPTY
            if block.errors.min() < 0:  # unmeasured rows inherit the largest error of all shards
                if (peak := self._peak_among([other for other in up if other is not link])) is None:
                    return False
                others_peak = peak
            if not self._has_room(link):
                return False
            # The rows may be a view of the packer's memory, so they are copied, either way once.
            self._links.require_open()
            rows = ray.put(block.rows) if block.rows.nbytes > _INLINE_BYTES else block.rows.copy()
            self._send(link, Request(block.errors, others_peak), rows)
            blocks[0] = blocks[0].part(count, None)
            if not len(blocks[0].rows):
                blocks.popleft()
            self._dealt[link] += count
            for other in self._links.all:
                if other.down:  # or, once back, it would get every row until it had caught up
                    self._dealt[other] = max(self._dealt[other], dealt)
        if not blocks:
            self._fresh_since = None
        return not blocks

    def send_own_rows(self, what: str) -> None:
        """Send every finished row. A shard works in order, so later calls will see them."""
        self._packer.drain()
        self._links.until(what, self.send_rows)

    def send_all(self) -> bool:
        """Send what there is room for, finished or not, and tell whether that was all."""
        self._packer.drain()
        self._take_back()
        return self.send_updates() & self.send_rows()

    def landed(self) -> bool:
        """Go on sending, and tell whether the shards have answered for everything."""
        sent = self.send_all() and not self._has_counts()
        calls = (call for link in self._links.all for call in link.calls)
        return sent and not any(call.request and call.request.changes for call in calls)

    def note_rows_sent(self) -> None:
        if not (self._unsorted or any(self._updates.values())):
            self.emptied_at = time.monotonic()

    def expire_peaks(self) -> None:
        """Ask the shards for their largest errors again before any unmeasured row is sent."""
        self._fresh_since = time.monotonic()

    def _peak_among(self, others: list[Link]) -> int | None:
        """Their largest measured error, or None until they have all answered lately."""
        if self._fresh_since is None:
            self._fresh_since = time.monotonic() - _FRESH_SECONDS
        if stale := [link for link in others if link.heard < self._fresh_since]:
            for link in stale:
                if not link.calls:
                    self.request(link)
            return None
        peaks = [link.status.peak for link in others if link.status]
        for request in (call.request for link in others for call in link.calls):
            if request and request.errors is not None:
                peaks.append(int(request.errors.max()))
        return max([EMPTY, *peaks])

    def _has_room(self, link: Link) -> bool:
        return len(link.calls) < self._settings.max_in_flight

    def _has_counts(self) -> bool:
        self._nonfinite += self._packer.nonfinite()
        return bool(self._undelivered or self._nonfinite)

    def _send(self, link: Link, request: Request, rows: Any = None) -> Call:
        if self._has_counts():
            request.undelivered, request.nonfinite = self._undelivered, self._nonfinite
            self._undelivered = self._nonfinite = 0
        return self._links.send(link, request, rows)

    def _take_back(self) -> None:
        """Rows that a shard never took can go to any other. Its updates cannot."""
        while self._links.returned:
            request, rows = self._links.returned.pop()
            if request.errors is not None:
                rows = rows if isinstance(rows, np.ndarray) else ray.get(rows).copy()
                self._packer.blocks.appendleft(Block(rows, request.errors))
            self._undelivered += len(request.updates.keys) if request.updates else 0
            self._undelivered += request.undelivered
            self._nonfinite += request.nonfinite

    def _sort(self) -> None:
        if not self._unsorted:
            return
        keys, errors = map(np.concatenate, zip(*self._unsorted, strict=True))
        sizes = [len(part) for part, _ in self._unsorted]
        calls = np.arange(self._calls, self._calls + len(sizes)).repeat(sizes)
        self._calls, self._unsorted, self._held = self._calls + len(sizes), [], 0
        shards = keys % len(self._links.all)
        for link in self._links.all:
            if len(own := np.flatnonzero(shards == link.index)):
                if link.down:
                    self._undelivered += len(own)
                else:
                    self._updates[link].append(Updates(keys[own], errors[own], calls[own]))


class IdleFlusher:
    """A thread that sends what a handle has left waiting, when no further call comes to do it."""

    def __init__(self, links: Links, outbox: Outbox) -> None:
        self._links, self._outbox = links, outbox
        self._lock = threading.RLock()
        self._running, self._used = False, 0.0
        self._error: Exception | None = None

    @contextmanager
    def turn(self, *, writes: bool = False) -> Iterator[None]:
        """Lock the handle for one call, and raise any error that the thread has met."""
        with self._lock:
            self._links.require_open()
            if error := self._error:
                self._error = None
                raise error
            try:
                yield
            finally:
                self._used = time.monotonic()
                if writes and not self._running:
                    self._running = True
                    threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            if time.monotonic() - self._outbox.emptied_at < _IDLE_SECONDS:
                continue  # the handle's own calls are sending, and in fuller messages
            with self._lock:
                try:
                    self._links.poll()
                    done = self._outbox.landed()
                except Exception as error:
                    self._error, done = error, True
                # This thread keeps the shards alive, so it must not wait for ever on a dead one.
                if done or time.monotonic() - self._used > self._links.timeout:
                    self._running = False
                    return
