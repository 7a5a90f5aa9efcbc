"""A thread that sends what a handle has left waiting, when no further call comes to do it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .links import Links
from .outbox import Outbox

LINGER_SECONDS = 0.1


class IdleFlusher:
    def __init__(self, links: Links, outbox: Outbox) -> None:
        self._links, self._outbox = links, outbox
        self._lock = threading.RLock()
        self._running, self._used = False, 0.0
        self._error: Exception | None = None

    @contextmanager
    def turn(self, *, writes: bool = False) -> Iterator[None]:
        """The handle, to one call at a time."""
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
            time.sleep(LINGER_SECONDS)
            if time.monotonic() - self._outbox.cleared < LINGER_SECONDS:
                continue  # the handle's own calls are sending, and in fuller messages
            with self._lock:
                try:
                    self._links.poll()
                    done = self._outbox.landed()
                except Exception as error:
                    self._error, done = error, True
                # It holds the shards alive, so it must not wait for ever on one that is gone.
                if done or time.monotonic() - self._used > self._links.timeout:
                    self._running = False
                    return
