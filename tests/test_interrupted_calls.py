"""Ctrl-C at each point in turn of each call that changes a buffer, and then by real signals.

Step `t` of an env has obs `t`, reward 1, next_obs `t + 1` and an error that follows from `t`, so
each row shows by itself whether it is whole.
"""

import copy
import itertools
import random
import signal
import time
from types import SimpleNamespace

import pytest
import torch

import replaycompact as rc
from tests.conftest import BACKENDS
from tests.interrupting import interrupted

HALF = rc.KeepTop(0.5, 0.25)
KINDS = {
    "plain": {"retention": HALF},
    "ring": {"retention": rc.KeepNewest()},
    "n_step": {"retention": HALF, "n_step": 3},
    "frames": {"retention": HALF, "n_step": 2, "frames": rc.SharedFrames(1, frames_per_row=2)},
    "sequences": {"retention": HALF},
}


def make(backend, kind):
    options = {"num_envs": 2, "gamma": 1, **KINDS[kind]}
    if kind == "sequences":
        where = {"device": backend.device, "backend": backend.name, "seed": 0}
        return rc.SequenceBuffer(12, 2, 1, **options, **where)
    return backend.buffer(12, **options)


def error_of(t):
    return t * 5 % 7 + 1


def steps(start, stop, width=()):
    t = torch.arange(start, stop).float().expand(2, -1)
    obs = t.view(2, -1, *[1] * len(width)).expand(2, -1, *width)
    return obs, t, torch.ones_like(t), obs + 1, t < 0, error_of(t)


def add(buffer, t, width=()):
    *fields, error = (field[:, 0] for field in steps(t, t + 1, width))
    buffer.add(*fields, td_error=error)


def extend(buffer, start, stop):
    *fields, errors = steps(start, stop)
    buffer.extend(*fields, td_error=errors)


def rows_of(buffer):
    """Each key's first step, having checked that every row is whole and can be found and drawn."""
    rows = buffer.contents()
    assert len(rows) == len(buffer)
    if not len(rows):
        return {}
    errors, first = buffer.priorities(rows.key), rows.action
    if isinstance(buffer, rc.SequenceBuffer):
        first = rows.action[:, 0]
        assert ((rows.action == first[:, None] + first.new_tensor([0, 1])) | ~rows.valid).all()
        assert ((rows.obs[:, 1:] == rows.action + 1) | ~rows.valid).all()
        assert (errors >= 1).all()
    else:
        assert (rows.obs.view(len(rows), -1) == first[:, None]).all()
        assert (rows.next_obs.view(len(rows), -1) == (first + rows.reward)[:, None]).all()
        assert (errors == error_of(first)).all() or (errors == 9).all()
    found = dict(zip(rows.key.tolist(), first.tolist(), strict=True))
    assert len({(key % 2, t) for key, t in found.items()}) == len(rows), "a row is there twice"
    assert set(buffer.sample(8).key.tolist()) <= set(found)
    state = buffer._store.state
    torch.testing.assert_close(state.sums[state.levels[-1] :].sum(), state.masses.double().sum())
    return found


def about_to_evict(backend, kind):
    """A buffer whose next step evicts, and that step."""
    buffer = make(backend, kind)
    for t in itertools.count():
        before = copy.deepcopy(buffer)
        add(buffer, t)
        if buffer.stats()["evictions"]:
            return before, t


def saved_from_elsewhere(backend, kind):
    other = make(backend, kind)
    other.resize(8)
    extend(other, 50, 55)
    return other.state_dict()


CALLS = {
    "first add": lambda buffer, t, saved: add(buffer, 0),
    "add": lambda buffer, t, saved: add(buffer, t),
    "extend": lambda buffer, t, saved: extend(buffer, t, t + 2),
    "end_episodes": lambda buffer, t, saved: buffer.end_episodes(),
    "update": lambda buffer, t, saved: buffer.update_priorities(torch.arange(14), [9.0] * 14),
    "rewrite": lambda buffer, t, saved: buffer.update(
        torch.arange(14), truncated=[True] * 14, terminated=[False] * 14, discount=[0.5] * 14
    ),
    "compact": lambda buffer, t, saved: buffer.compact(4),
    "resize": lambda buffer, t, saved: buffer.resize(8),
    "reserve": lambda buffer, t, saved: buffer.reserve(2),
    "load": lambda buffer, t, saved: buffer.load_state_dict(saved),
}
CASES = [
    (kind, name)
    for kind, name in itertools.product(KINDS, CALLS)
    if name not in ("reserve", "rewrite") or kind in ("plain", "n_step")
]


def check(backend, kind, name, stride):
    start, t = (make(backend, kind), 0) if name == "first add" else about_to_evict(backend, kind)
    saved = saved_from_elsewhere(backend, kind) if name == "load" else None
    CALLS[name](whole := copy.deepcopy(start), t, saved)
    before, after = rows_of(copy.deepcopy(start)), rows_of(whole)
    for trial, point in enumerate(
        itertools.count(1 + random.Random(name).randrange(stride), stride)
    ):
        buffer = copy.deepcopy(start)
        call = lambda buffer=buffer: CALLS[name](buffer, t, saved)  # noqa: E731
        if not interrupted(call, point, again=trial % 2 == 1):
            return trial
        # Whichever call comes first must finish what a second interrupt has left.
        first_look = [len, copy.deepcopy, lambda buffer: buffer.priorities([0])][trial % 3]
        first_look(buffer)
        now = rows_of(buffer)
        if name in ("load", "compact", "resize", "update", "rewrite"):
            assert now in (before, after), point
        else:
            assert now.items() >= before.items() & after.items(), point
            assert all(before.get(key, first) == first for key, first in now.items()), point
        assert rows_of(copy.deepcopy(buffer)) == now, point
        if name != "update" and not backend.interpreted:
            buffer.end_episodes()
            extend(buffer, 100, 109)
            assert max(rows_of(buffer).values()) >= 106, point


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_at_some_points(kind, name):
    check(BACKENDS[0], kind, name, 61)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_at_every_point(backend, kind, name):
    if backend.name != "numba" and name in ("first add", "extend", "resize", "reserve", "load"):
        pytest.skip("the kernels that these call are those of the other calls")
    if backend.interpreted and (kind == "frames" or name not in ("add", "update")):
        pytest.skip("the interpreter is slow, and these launch no other kernels that change rows")
    assert check(backend, kind, name, 5 if backend.interpreted else 1) > 0


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("ring", 10),
        *[pytest.param(kind, 100, marks=pytest.mark.slow) for kind in ("plain", "ring", "n_step")],
    ],
)
def test_by_real_signals_while_threads_copy_wide_rows(kind, wanted):
    buffer, armed, chance = make(BACKENDS[0], kind), [], random.Random(0)
    width, hits, longest = (2**17,), 0, 1e-4

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    handler, before = signal.signal(signal.SIGALRM, interrupt), {}
    try:
        for t in range(5000):
            if hits == wanted:
                break
            *fields, error = (field[:, 0].contiguous() for field in steps(t, t + 1, width))
            try:
                began = time.perf_counter()
                if t > 2:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 + longest * chance.random())
                buffer.add(*fields, td_error=error)
                armed.clear()
                longest = min(1.5 * (time.perf_counter() - began), 0.01)
            except KeyboardInterrupt:
                hits += 1
                buffer.end_episodes()
            now = rows_of(buffer)
            assert all(before.get(key, first) == first for key, first in now.items())
            before = now
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert hits == wanted


def test_a_late_step_never_reads_what_the_caller_has_since_changed(backend, monkeypatch):
    if backend.name != "triton":
        pytest.skip("only Triton takes a sequence's step in two launches")

    def fail(*args):
        raise KeyboardInterrupt

    from replaycompact.sequences import on_triton as windows

    buffer = make(backend, "sequences")
    *fields, _ = (field[:, 0].to(backend.device, copy=True) for field in steps(0, 1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(windows, "_copy_step", fail)
        buffer.add(*fields)
    fields[0].fill_(99)
    buffer.end_episodes()
    assert len(buffer) == 0


def test_a_change_that_cannot_be_finished_says_so_and_yields_to_a_load():
    def fail(state):
        raise MemoryError

    buffer, t = about_to_evict(BACKENDS[0], "plain")
    saved, rows = buffer.state_dict(), rows_of(copy.deepcopy(buffer))
    buffer._store.kernels = SimpleNamespace(
        **vars(buffer._store.kernels) | {"rebuild_index_and_tree": fail}
    )
    with pytest.raises(MemoryError):
        add(buffer, t)
    with pytest.raises(MemoryError) as caught:
        len(buffer)
    assert "The rows are intact" in caught.value.__notes__[0]
    buffer.load_state_dict(saved)
    assert rows_of(buffer) == rows
