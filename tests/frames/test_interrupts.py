"""Ctrl-C between any two lines of a call leaves every row right, and the buffer usable."""

import copy
import sys
from pathlib import Path

import pytest

import replaycompact as rc
from tests.conftest import BACKENDS
from tests.frames.streams import Stream, assert_among

pytestmark = pytest.mark.filterwarnings("ignore:An env's .* frames are taken")

ROOT = Path(rc.__file__).parent
WATCHED = (str(ROOT / "frames"), *map(str, ROOT.glob("kernels/*/frames.py")))


def interrupted(call, line):
    """Whether `call` was stopped, before the `line`-th line of the frames' code that it reached."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        # A `with` comes back to its line to leave, where a real signal is not handled.
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) == line:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def about_to_evict(backend, policy):
    """A buffer whose pool cannot take its next step, that step, and an unshared buffer."""
    options = {"num_envs": 2, "n_step": 2}
    buffer = backend.buffer(64, frames=rc.SharedFrames(2), retention=policy, **options)
    everything, stream = (
        rc.ReplayBuffer(400, **options),
        Stream(2, stack=2, ends=0.6, padding="repeat"),
    )
    while True:
        before, step = copy.deepcopy(buffer), stream.step()
        buffer.add(**step)
        if buffer.stats()["frame_evictions"]:
            return before, step, everything
        everything.add(**step)


def check(backend, policy, call, stride):
    start, step, known = about_to_evict(backend, policy)
    calls = {
        "add": lambda: buffer.add(**step),
        "compact": lambda: buffer.compact(20),
        "resize": lambda: buffer.resize(24),
    }
    for line in range(1, 1000, stride):
        buffer, everything = copy.deepcopy(start), copy.deepcopy(known)
        if not interrupted(calls[call], line):
            break
        # Enough new frames to overwrite any that was wrongly freed.
        Stream(2, stack=2, seed=1, messy=True).feed(8, buffer, everything)
        assert_among(copy.deepcopy(buffer).contents(), everything)
    assert line > 20


@pytest.mark.parametrize("call", ["add", "compact", "resize"])
def test_at_some_lines(call):
    check(BACKENDS[0], rc.KeepTop(), call, 13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "policy", "call"),
    [(0, rc.KeepTop(), "resize"), (0, rc.KeepNewest(), "add"), (1, rc.KeepTop(), "add")],
)
def test_at_every_line(backend, policy, call):
    check(BACKENDS[backend], policy, call, 1)
