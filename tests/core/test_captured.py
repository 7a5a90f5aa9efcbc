"""CUDA graphs. Without a GPU, Triton's launches or torch's operations are recorded and replayed."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replaycompact as rc
from replaycompact.base import devices
from replaycompact.store import RowStore
from tests.conftest import BACKENDS, triton_or_skip
from tests.core.test_compiled import assert_same, slow

triton_or_skip()
on_triton = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.name == "triton"], ids="-".join
)


class Recording(list):
    """What a CUDA graph is to these calls: their launches, with the arguments frozen."""

    def replay(self):
        for launch, args, options in self:
            launch(*args, **options)


class Recorder(TorchDispatchMode):
    """Puts off torch's operations, and has each replay write to the memory of the first result."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function._schema.is_mutable:
            self.graph.append((function, args, kwargs))
            return args[0]
        first = function(*args, **kwargs)

        def repeat():
            for old, new in zip(*map(tree_leaves, (first, function(*args, **kwargs))), strict=True):
                old.copy_(new)

        if not function.is_view:
            self.graph.append((repeat, (), {}))
        return first


@contextlib.contextmanager
def captured(backend):
    if backend.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
        return
    graph = Recording()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "capturing", lambda device: True)
        patch.setattr(RowStore, "_on_gpu", property(lambda _: True), raising=False)
        if backend.name == "torch":
            with Recorder(graph):
                yield graph
            return
        from replaycompact.kernels.on_triton.launch import Kernel

        launch = Kernel.__call__
        patch.setattr(Kernel, "__call__", lambda *a, **k: graph.append((launch, a, k)))
        yield graph


class Loop:
    """A step whose inputs stay at fixed addresses, and are rewritten for each turn."""

    def __init__(self, backend, capacity, **options):
        self.buffer = backend.buffer(capacity, num_envs=2, gamma=0.5, **options)
        self.number, self.errors = torch.zeros(2, 2, device=backend.device)
        self.done = torch.zeros(2, dtype=torch.bool, device=backend.device)
        self.turn, self.batch = 0, None

    def add(self):
        self.buffer.add(*[self.number] * 4, self.done)

    def step(self):
        self.add()
        self.batch = self.buffer.sample(2, out=self.batch)
        self.buffer.update_priorities(self.batch.key, self.errors)

    def run(self, call, turns=1):
        for _ in range(turns):
            self.turn += 1
            self.number.fill_(self.turn)
            self.errors.fill_(self.turn * 7 % 5)
            self.done[0] = self.turn % 3 == 0
            self.buffer.beta = 1 / self.turn
            call()
        return self


@pytest.mark.parametrize("backend", [b for b in BACKENDS if b.name != "numba"], ids="-".join)
@pytest.mark.parametrize(
    "options", [{}, slow({"n_step": 2}), slow({"retention": rc.KeepNewest()})], ids=str
)
def test_replays_do_what_the_calls_would_have_done(backend, options):
    ours, plain = Loop(backend, 12, **options), Loop(backend._replace(name="torch"), 12, **options)
    for loop in (ours, plain):
        loop.run(loop.add).run(loop.step)
    with captured(backend) as graph:
        ours.step()
    for _ in range(3 if backend.interpreted else 20):
        for loop, call in ((ours, graph.replay), (plain, plain.step)):
            loop.buffer.reserve(2)
            loop.run(call, 2)
        torch.testing.assert_close(vars(ours.batch), vars(plain.batch))
    assert_same(ours.buffer.contents(), plain.buffer.contents())
    assert ours.buffer.stats()["evictions"] > 0


@pytest.mark.parametrize("backend", [b for b in BACKENDS if b.name != "numba"], ids="-".join)
def test_a_capture_leaves_no_memory_of_its_own_in_the_buffer(backend):
    """A graph's memory is shared with its temporaries, and holds nothing until a replay."""
    loop = Loop(backend, 12)
    buffer = loop.run(loop.add).buffer
    buffer.sample(5)
    before = buffer.nbytes
    with captured(backend):
        loop.step()
    assert buffer.nbytes == before


@on_triton
def test_replaying_past_the_reservation_is_reported(backend):
    loop = Loop(backend, 8)
    loop.run(loop.add).buffer.reserve(2)
    with captured(backend) as graph:
        loop.add()
    loop.run(graph.replay, 4)
    with pytest.raises(RuntimeError, match=r"2 rows were not stored.*reserve"):
        loop.buffer.reserve(2)
    loop.buffer.reserve(2)
    assert len(loop.run(graph.replay, 2).buffer) == 8


@on_triton
@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_calls_between_replays_count_the_replayed_rows(backend, retention):
    loop = Loop(backend, 8, retention=retention)
    buffer = loop.run(loop.add).buffer
    with captured(backend) as graph:
        loop.add()
    if isinstance(retention, rc.KeepTop):
        buffer.reserve(3)
    buffer.compact(0)
    loop.run(graph.replay, 3).run(loop.add, 2)
    assert buffer.contents().reward.tolist() == [3, 4, 5, 6] * 2
    with pytest.warns(RuntimeWarning, match="Capture the graph again"):
        buffer.resize(16)


@on_triton
def test_compact_sees_rows_that_were_replayed_without_a_reservation(backend):
    loop = Loop(backend, 8)
    loop.run(loop.add)
    with captured(backend) as graph:
        loop.add()
    loop.run(graph.replay, 2).buffer.compact(2)
    assert loop.buffer.contents().reward.tolist() == [3, 3]


@on_triton
def test_what_a_graph_cannot_hold_is_refused(backend):
    loop = Loop(backend, 8)
    with captured(backend), pytest.raises(RuntimeError, match="Add a step outside"):
        loop.add()
    loop.buffer.add(*[loop.number] * 4, loop.done, mask=~loop.done)
    for call in (loop.buffer.sample, loop.buffer.compact, loop.buffer.reserve):
        with captured(backend), pytest.raises(RuntimeError, match="outside the graph"):
            call(2)
    assert len(loop.buffer) == 2


@on_triton
def test_a_compaction_of_your_own_tensors_can_be_captured(backend):
    scores = torch.randn(2, 9, device=backend.device)
    options = {"workspace": rc.Workspace(), "backend": "triton"}
    rc.compact_([], scores, 4, **options)
    with captured(backend) as graph:
        rc.compact_([], scores, 4, **options)
    scores.copy_(torch.arange(9))
    graph.replay()
    assert scores[:, :4].tolist() == [[5, 6, 7, 8]] * 2


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("steps", [1, 5, slow(18)])
def test_no_compaction_falls_within_reserved_steps(fast_backend, steps, n_step):
    loop = Loop(fast_backend, 40, n_step=n_step)
    for _ in range(25):
        loop.buffer.reserve(steps)
        before = loop.buffer.stats()["evictions"]
        assert loop.run(loop.add, steps).buffer.stats()["evictions"] == before
    assert before > 0


def test_reserving_evicts_only_when_the_rows_would_not_fit(fast_backend):
    loop = Loop(fast_backend, 40, retention=rc.KeepTop(0.75, 0.25))
    buffer = loop.run(loop.add, 12).buffer
    for _ in range(5):
        buffer.reserve(8)
    assert len(buffer) == 24
    buffer.reserve(9)
    assert len(buffer) == 22
    with pytest.raises(ValueError, match=r"steps is 21\. Pass a number from 0 to 20"):
        buffer.reserve(21)
