"""Raising `KeyboardInterrupt` at a chosen point inside the library."""

import inspect
import sys
from pathlib import Path

import replaycompact as rc

LIBRARY = str(Path(rc.__file__).parent)


def interrupted(call, point, *, again=False):
    """Whether `call` was stopped at its `point`-th point, and did not end before that.

    Python runs a signal's handler as a function begins and after a native call. The points are
    those and every return, which stands in for the native calls that a profiler does not see.
    With `again`, a second interrupt stops the first one's cleaning up.
    """
    count, launching = 0, None

    def profile(frame, event, _):
        nonlocal count, launching
        code = frame.f_code
        if launching is not None:  # the interpreter runs in Python what a GPU runs as a whole
            launching = None if event == "return" and frame is launching else launching
        elif event == "call" and frame.f_globals.get("__name__", "").startswith("triton."):
            launching = frame
        elif event != "c_call" and in_library(code):
            count += 1
            if count == point:
                sys.settrace(second if again else None)
                raise KeyboardInterrupt

    def second(frame, event, _):
        if frame.f_code.co_name == "_run_down_to":
            raise KeyboardInterrupt

    tracer = sys.gettrace()
    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        sys.settrace(tracer)
    assert count < point, "the interrupt was swallowed"
    return False


def in_library(code):
    # What a generator raises as it is collected is printed and lost, whoever wrote it.
    return code.co_filename.startswith(LIBRARY) and not code.co_flags & inspect.CO_GENERATOR
