"""Changes of several steps that must not be left half done, whatever is raised in their midst."""

from __future__ import annotations

from collections.abc import Callable

from ..base.versions import add_note

Step = Callable[[], object]


class Journal:
    """The steps that one buffer still owes. Use it with the buffer's lock held.

    A change lists its steps here before it begins, and each is struck off once it has run. Ctrl-C
    can come between a step and its striking off, so every step must be safe to repeat. An exception
    is passed on once the rest have run. If a second one cuts that short too, they stay listed, and
    the buffer's next call runs them first.
    """

    def __init__(self) -> None:
        self.owed: list[Step] = []  # the next is last
        self._running = False

    def finish(self, *steps: Step) -> None:
        """Run none of the steps, or all."""
        self.attempt(None, *steps)

    def attempt(self, action: Step | None, *steps: Step) -> None:
        """Try `action` once, and then run `steps`, however far it got."""
        depth, nested = len(self.owed), self._running
        try:
            self._running = True
            self.owed += steps[::-1]
            if action is not None:
                action()
            self._run_down_to(depth)
        except BaseException:
            self._run_down_to(depth)
            raise
        finally:
            self._running = nested

    def refuse_reentry(self) -> None:
        # The lock is reentrant, so it does not keep a signal's handler out.
        if self._running:
            raise RuntimeError(
                "The buffer is in the middle of a change, which a signal has interrupted. "
                "Have the handler set a flag or raise, and read or save the buffer outside it."
            )

    def resume(self) -> None:
        """Run what is `owed`, before anything else looks at the buffer."""
        self.refuse_reentry()
        try:
            self._running = True
            self._run_down_to(0)
        except Exception as error:
            add_note(
                error,
                "This came from finishing a change that an earlier call began. The rows are "
                "intact: remove the cause, such as a lack of memory, and call again.",
            )
            raise
        finally:
            self._running = False

    def _run_down_to(self, depth: int) -> None:
        owed = self.owed
        while (count := len(owed)) > depth:
            owed[-1]()
            del owed[count - 1]
