"""Work of several steps that must not be left half done."""

from __future__ import annotations

from collections.abc import Callable


def finish(*steps: Callable[[], object]) -> None:
    """Run steps that can each be repeated, to the end even if Ctrl-C or a signal comes between."""
    done = 0
    try:
        for step in steps:
            step()
            done += 1
    except BaseException:
        for step in steps[done:]:
            step()
        raise
