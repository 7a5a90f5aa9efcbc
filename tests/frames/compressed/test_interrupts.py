"""Ctrl-C at any point of a call leaves every row right, and the buffer usable."""

import pytest

import replaycompact as rc
from replaycompact.frames.compressed.heap import Heap
from tests.conftest import BACKENDS
from tests.frames.compressed.scenes import Scenes, compressed
from tests.frames.streams import assert_among
from tests.frames.test_interrupts import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:An env's .* frames are taken")
MOST = 16_000


def after(backend, count):
    """Built afresh each time, since a copy would have no garbage."""
    options = {"num_envs": 2, "n_step": 2}
    frames = compressed(2, frames_per_row=3, max_bytes=MOST)
    buffer = backend.buffer(200, frames=frames, retention=rc.KeepRandom(0.5, 0), **options)
    stream, everything = Scenes(2, (1, 128), 2, cuts=0.6), rc.ReplayBuffer(400, **options)
    if count:
        steps = stream.steps(count)
        buffer.extend(**steps), everything.extend(**steps)
    return buffer, stream, everything


def first_step_that_calls(name, backend, monkeypatch):
    (buffer, stream, _), calls, real = after(backend, 0), [], getattr(Heap, name)
    with monkeypatch.context() as patch:
        patch.setattr(Heap, name, lambda *given: calls.append(0) or real(*given))
        for count in range(150):
            stream.feed(1, buffer)
            if calls:
                return count
    raise AssertionError(f"{name} was never called")


def check(backend, call, stride, monkeypatch):
    name = "rows_that_fit" if call == "evicting add" else "_evacuate"
    count = first_step_that_calls(name, backend, monkeypatch)
    for line in range(1, 1000, stride):
        buffer, stream, everything = after(backend, count)
        step = stream.step()
        action = (lambda: buffer.resize(24)) if call == "resize" else lambda: buffer.add(**step)  # noqa: B023
        if not interrupted(action, line):
            break
        # The same step again, whose frames it may or may not have, and then enough to reuse slabs.
        buffer.add(**step), everything.add(**step)
        assert_among(buffer.contents(), everything)
        stream.feed(20, buffer, everything)
        assert_among(buffer.contents(), everything)
        assert buffer.stats()["compressed_pool_bytes"] <= MOST
    assert line > 60


CALLS = ["evicting add", "collecting add", "resize"]


@pytest.mark.parametrize("call", CALLS)
def test_at_some_lines(call, monkeypatch):
    check(BACKENDS[0], call, 11, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", BACKENDS[:2], ids="-".join)
def test_at_every_line(backend, call, monkeypatch):
    check(backend, call, 1, monkeypatch)
