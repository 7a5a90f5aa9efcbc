"""A thread that runs numbered jobs in order, and survives Ctrl-C, a fork and being forgotten."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable

# `devices` has a fork hook that stops kernels from compiling. `_pause` below must run before it, or
# it would wait for a job that cannot compile. Hooks run last first, so that one is registered now.
from ..base import devices  # noqa: F401
from ..base.versions import add_note


class _Bell:
    """Wakes one waiter. Each call is one C call, so Ctrl-C cannot wedge it as it can an `Event`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.wait = self._lock.acquire

    def ring(self) -> None:
        try:  # noqa: SIM105, since `suppress` costs more than the rest of a hand-over
            self._lock.release()
        except RuntimeError:
            pass


class Worker:
    """Holds at most `depth` unfinished jobs. Callers hold `lock` around `wait` and `submit`.

    The first job that raises is the last to run, so the finished jobs are always a prefix.
    """

    def __init__(self, owner: object, depth: int) -> None:
        self.name, self.depth = type(owner).__name__, depth
        self.sent = self.done = 0
        self.closed = False
        self._jobs: list[tuple[int, Callable[[], None]] | None] = [None] * depth
        self._error: BaseException | None = None
        self._reported = False
        self.renew()
        # Garbage collection may run this on a thread that holds the buffer's lock, so it must not
        # wait for the jobs, which need that lock.
        weakref.finalize(owner, self._stop).atexit = False

    def renew(self) -> None:
        """Start with new locks and no thread, as a forked child must."""
        self.lock, self._busy = threading.RLock(), threading.Lock()
        self._work, self._progress = _Bell(), _Bell()
        self._thread: threading.Thread | None = None

    def pause(self) -> bool:
        """Wait for the job under way, and start no other. False if called from that job itself."""
        return self._thread is not threading.current_thread() and self._busy.acquire()

    def resume(self) -> None:
        self._busy.release()

    def check(self) -> None:
        """Raise if no more jobs can be taken."""
        if self._error is not None and not (self.closed and self._reported):
            self._raise()
        if self.closed:
            raise RuntimeError(f"This {self.name} is closed. Make a new one.")

    def submit(self, job: Callable[[], None]) -> None:
        """Queue job number `sent`, for which the caller has waited until there is room."""
        self._jobs[self.sent % self.depth] = self.sent, job
        try:
            self.sent += 1  # the one step that takes the job, so Ctrl-C leaves all of it or none
        finally:
            self._wake()

    def wait(self, count: int) -> None:
        """Block until `count` jobs are finished, or raise what stopped them."""
        if self.done < count:
            self._wake()
        while self.done < count:
            if self._error is not None:
                self._raise()
            self._progress.wait()

    def close(self) -> None:
        """Finish the jobs and end the thread. An error is raised unless it has been already."""
        with self.lock:
            if not self._reported:
                self.wait(self.sent)
            self._stop()
            if self._thread is not None:
                self._thread.join()
            self._jobs = [None] * self.depth
            _running.discard(self)

    def _raise(self) -> None:
        assert self._error is not None
        if not self._reported:
            self._reported = True
            _running.discard(self)
            add_note(
                self._error,
                f"This stopped a {self.name}'s thread at its call number {self.done + 1}. The "
                f"calls before that were finished, and the {self.sent - self.done - 1} queued "
                "after it were not made.",
            )
            raise self._error
        raise RuntimeError(
            f"This {self.name} has stopped, after {self._error!r}. Make a new one."
        ) from self._error

    def _stop(self) -> None:
        self.closed = True
        self._work.ring()

    def _wake(self) -> None:
        if self._thread is None:
            _running.add(self)
            self._thread = thread = threading.Thread(target=self._run, name=self.name, daemon=True)
            try:
                thread.start()
            except BaseException:
                self._thread = None  # if it did start, it sees this and ends
                raise
        self._work.ring()

    def _run(self) -> None:
        me = threading.current_thread()
        while self._error is None and self._thread is me:
            closed = self.closed
            if self.done < self.sent:
                with self._busy:
                    if self._thread is me and self._error is None and self.done < self.sent:
                        self._next()
                self._progress.ring()
            elif closed:
                _running.discard(self)
                break
            else:
                self._work.wait()
        self._work.ring()

    def _next(self) -> None:
        try:
            number, job = self._jobs[self.done % self.depth] or (None, None)
            if job is None or number != self.done:
                raise RuntimeError(
                    f"{self.name} found call {number} where call {self.done} was due. "
                    "This is a fault in replaycompact, so please report it."
                )
            job()
        except BaseException as error:
            self._error = error
        else:
            self.done += 1


# Workers with a thread, or with an error that nobody has seen.
_running: set[Worker] = set()
_paused: dict[int, list[Worker]] = {}


@atexit.register
def _close_all() -> None:
    # A daemon thread that is cut off inside torch aborts the process.
    for worker in list(_running):
        try:
            worker.close()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)


def _pause() -> None:
    """Fork between jobs, or the child would get a locked and half-written buffer."""
    _paused[threading.get_ident()] = paused = []
    for worker in sorted(_running, key=id):
        if worker.pause():
            paused.append(worker)


def _resume() -> None:
    for worker in _paused.pop(threading.get_ident(), ()):
        worker.resume()


def _restart() -> None:
    # The child's copy gets a thread when it is next used, and none if it never is.
    for worker in _running:
        worker.renew()
    _running.clear()
    _paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_restart)
