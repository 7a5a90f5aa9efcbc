"""One handle's calls to the shards: what is in flight, who is down, and how long to wait."""

from __future__ import annotations

import math
import pickle
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ...base.versions import add_note
from .ledger import Ledger, closed_error
from .messages import Request, Status

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 0.25  # between calls to a shard that is down, to see whether it is back
_GRACE_SECONDS = 1.0  # for which `revive` waits for the answer to such a call


@dataclass(eq=False)
class Call:
    """One remote call, and in time its answer."""

    ref: Any
    request: Request | None
    sent: float
    done: bool = False
    status: Status | None = None  # still None once it is done, if it failed
    value: Any = None
    rows: Any = None  # a block's, or a reference to them, kept in case they must be sent again


@dataclass(eq=False)
class Link:
    """What a handle knows of one shard. Times are `time.monotonic()`."""

    index: int
    actor: Any
    calls: deque[Call] = field(default_factory=deque)  # unanswered, oldest first
    status: Status | None = None
    heard: float = -math.inf  # `status` is no older than this
    down: str | None = None  # the cause
    probed: float = -math.inf


class Links:
    def __init__(self, actors: list[Any], ledger: Ledger, timeout: float) -> None:
        self.all = [Link(index, actor) for index, actor in enumerate(actors)]
        # Requests that a shard died without taking, each with its rows, for the outbox to resend.
        self.returned: deque[tuple[Request, Any]] = deque()
        self._ledger, self.timeout = ledger, timeout
        self._number, self._answers, self.closed = secrets.randbits(62), 0, False

    def up(self) -> list[Link]:
        return [link for link in self.all if link.down is None]

    def require_open(self) -> None:
        # Any call into Ray after a shutdown would start a new cluster.
        if self.closed or not ray.is_initialized():
            raise closed_error()

    def send(self, link: Link, request: Request, rows: Any) -> Call:
        request.number = self._number = self._number + 1
        # Ray passes bytes as they are, and anything else through a slower pickler than this.
        call = self.call(link, "serve", pickle.dumps(request, 5), rows)
        call.request, call.rows = request, rows
        return call

    def call(self, link: Link, method: str, *args: Any) -> Call:
        self.require_open()
        link.calls.append(Call(getattr(link.actor, method).remote(*args), None, time.monotonic()))
        return link.calls[-1]

    def ask(self, what: str, method: str, args: Mapping[Link, tuple[Any, ...]]) -> dict[Link, Call]:
        """Call these shards, and wait until each has answered or failed."""
        calls = {link: self.call(link, method, *each) for link, each in args.items()}
        self.wait_for(what, calls.values())
        return calls

    def wait_for(self, what: str, calls: Iterable[Call]) -> None:
        self.until(what, lambda: all(call.done for call in calls))

    def until(self, what: str, ready: Callable[[], object]) -> None:
        """Take answers until `ready()`. If none comes for the timeout, the error names `what`."""
        waited = 0.0
        while not ready():
            if waited >= self.timeout:
                raise self._timed_out(what)
            start, answers = time.monotonic(), self._answers
            self.poll(_POLL_SECONDS)
            # Time for which this process was itself suspended says nothing of the shards.
            waited += min(time.monotonic() - start, 2 * _POLL_SECONDS)
            if answers != self._answers:
                waited = 0.0

    def poll(self, seconds: float = 0) -> None:
        """Take the answers that have come, waiting this long for the first."""
        self.require_open()
        self._probe()
        while heads := {link.calls[0].ref: link for link in self.all if link.calls}:
            ready, _ = ray.wait(list(heads), timeout=seconds)
            if not ready:
                return
            self._receive(heads[ready[0]])
            seconds = 0
        if seconds:
            time.sleep(seconds)

    def revive(self) -> None:
        """Give the shards that were down when last tried a moment to show that they are back."""
        if down := [link for link in self.all if link.down]:
            self.poll()
            probes = [(link.calls[0], link.probed + _GRACE_SECONDS) for link in down if link.calls]
            while any(not call.done and time.monotonic() < end for call, end in probes):
                self.poll(_POLL_SECONDS)

    def _probe(self) -> None:
        for link in self.all:
            if link.down and not link.calls and time.monotonic() > link.probed + _PROBE_SECONDS:
                link.probed = self.call(link, "prepare").sent

    def _receive(self, link: Link) -> None:
        call = link.calls[0]
        try:
            fields, value = ray.get(call.ref)
        except RayError as error:
            self._fail(link, call, error)
            return
        link.calls.popleft()
        before, status = link.status, Status(*fields)
        call.status, call.value, call.done = status, value, True
        call.ref = call.request = call.rows = None
        link.status, link.heard, link.down = status, max(link.heard, call.sent), None
        self._answers += 1
        if status.trouble and not (before and before.trouble == status.trouble):
            _warn(f"Shard {link.index} restarted empty, without its checkpoint: {status.trouble}")

    def _fail(self, link: Link, call: Call, error: RayError) -> None:
        taken, request = self._ledger.taken(link.index), call.request
        link.calls.popleft()
        call.done = True
        if request and request.changes and request.number not in taken:
            self.returned.append((request, call.rows))
        if isinstance(error, RayTaskError) and (link.down is None or request):
            add_note(error, f"Shard {link.index} raised this, perhaps for an earlier call.")
            raise error
        was_up, link.down = link.down is None, " ".join(str(error).split())
        if was_up:
            _warn(
                f"Shard {link.index} is down, and the others go on without it until Ray has "
                f"restarted it. stats() counts what is lost. {link.down}"
            )

    def _timed_out(self, what: str) -> TimeoutError:
        for link in self.up():
            if link.calls:
                link.down = (
                    "It has not answered, so it is hung, busy saving, or waiting for resources "
                    f"that the cluster lacks. Free now: {ray.available_resources()}."
                )
        causes = " ".join(f"Shard {link.index}: {link.down}" for link in self.all if link.down)
        return TimeoutError(
            f"{what} got no answer for {self.timeout:g} s. {causes} Call again, which uses the "
            "shards that are up, or make the buffer with a longer timeout."
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
