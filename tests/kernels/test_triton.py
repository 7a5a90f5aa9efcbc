"""What makes the Triton path fast: few launches, no allocation and no wait for the host."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import replaycompact as rc
from tests.conftest import BACKENDS
from tests.store.model import add, names

pytestmark = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.name == "triton"], ids="-".join, indirect=True
)

READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "tolist"}


class Watch(TorchDispatchMode):
    """Records Triton's launches, and each torch operation that allocates or reads a value."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches, self.faults, self.launching = [], [], False
        from replaycompact.kernels.on_triton.launch import Kernel

        launch = Kernel.__call__

        def record(kernel, *args, **options):
            self.launches.append(kernel.jit.fn.__name__)
            self.launching = True  # the interpreter's own copies do not count
            launch(kernel, *args, **options)
            self.launching = False

        monkeypatch.setattr(Kernel, "__call__", record)
        tolist = torch.Tensor.tolist
        monkeypatch.setattr(
            torch.Tensor, "tolist", lambda t: self.faults.append("tolist") or tolist(t)
        )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        fresh = any(
            r.alias_info is None and "Tensor" in str(r.type) for r in function._schema.returns
        )
        if not self.launching and (fresh or function.overloadpacket.__name__ in READS):
            self.faults.append(str(function))
        return result


@contextlib.contextmanager
def watched(backend):
    with contextlib.ExitStack() as stack:
        if backend.device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        watch = stack.enter_context(Watch(stack.enter_context(pytest.MonkeyPatch.context())))
        before = gpu_allocations()
        yield watch
        if count := gpu_allocations() - before:
            watch.faults.append(f"{count} allocations on the GPU")


def gpu_allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def test_the_watch_sees_allocations_and_reads(backend):
    values = torch.ones(2)
    with watched(backend) as watch:
        values.add_(1)[0].item()
        values + 1
    assert watch.faults == ["aten._local_scalar_dense.default", "aten.add.Tensor"]


def test_a_warm_compaction_is_two_launches_and_allocates_nothing(backend):
    fields = [torch.randn(3, 20, *row, device=backend.device) for row in [(64,), (3,), ()]]
    scores = torch.randn(3, 20, device=backend.device)
    lengths = torch.tensor([20, 5, 11], dtype=torch.int32, device=backend.device)
    options = {"lengths": lengths, "workspace": rc.Workspace(), "backend": "triton"}
    rc.compact_(fields, scores, 15, **options)
    with watched(backend) as watch:
        rc.compact_(fields, scores, 10, **options)
    assert (watch.launches, watch.faults) == (["_whole_lane", "_move"], [])


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepRandom(), rc.KeepNewest()], ids=repr)
def test_a_warm_step_keeps_to_its_budget_compactions_included(backend, retention):
    buffer = backend.buffer(8, num_envs=2, retention=retention)
    obs, number = torch.randn(2, 4, device=backend.device), torch.rand(2, device=backend.device)
    step = obs, number, number, obs, number > 0.5
    for _ in range(5):
        buffer.add(*step)
    batch = buffer.sample(2)
    with watched(backend) as watch:
        buffer.sample(2, out=batch)
        assert watch.launches == ["_sample"]
        buffer.update_priorities(batch.key, number)
        assert watch.launches[1:] == ["_update", "_refresh"]
        buffer.add(*step, td_error=number)
    assert watch.launches[-2:] == ["_write", "_refresh"]
    assert watch.launches.count("_move") == (not isinstance(retention, rc.KeepNewest))
    assert watch.faults == []


def test_n_step_adds_do_not_wait_even_to_compact(backend):
    buffer = backend.buffer(16, num_envs=2, n_step=3, retention=rc.KeepTop(0.5, 0))
    number = torch.rand(2, device=backend.device)
    step = number, number, number, number, torch.tensor([True, False], device=backend.device)
    for _ in range(9):
        buffer.add(*step)
    with watched(backend) as watch:
        for _ in range(2):
            buffer.add(*step)
    assert (watch.launches.count("_move"), watch.faults) == (1, [])


def test_a_masked_add_does_not_wait_while_there_is_room(backend):
    buffer = backend.buffer(40, num_envs=2, n_step=3)
    number = torch.rand(2, device=backend.device)
    step = number, number, number, number, number > 0.5
    buffer.add(*step)
    with watched(backend) as watch:
        buffer.add(*step, mask=step[-1])
    assert (watch.launches, watch.faults) == (["_fold", "_write", "_refresh"], [])


def test_the_order_of_programs_does_not_matter(backend, monkeypatch):
    if not backend.interpreted:
        pytest.skip("a GPU chooses its own order")
    from triton.runtime.interpreter import interpreter_builder as builder

    forward = builder.set_grid_idx

    def backward(*index):
        forward(*[size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)])

    def run(name):
        scores = torch.from_numpy(
            np.random.default_rng(0).integers(9, size=(1, 16_400), dtype="i1")
        )
        rows = rc.compact_(torch.arange(16_400)[None], scores, 16_300, backend=name)
        buffer = rc.ReplayBuffer(160, num_envs=40, seed=0, backend=name)
        add(buffer, np.arange(200).reshape(40, 5), "extend", td_error=np.ones((40, 5)))
        buffer.update_priorities(np.arange(300) % 170, np.arange(300) % 11)
        return rows.tolist(), names(buffer), buffer.sample(70).key.tolist()

    monkeypatch.setattr(builder, "set_grid_idx", backward)
    assert run("triton") == run("torch")
