import pytest
import torch

import replaycompact as rc
from tests.conftest import BACKENDS, triton_or_skip
from tests.kernels.test_warm_up import BUFFERS, add

triton = triton_or_skip()
from replaycompact.kernels.on_triton import launch, warm  # noqa: E402

[TRITON] = [backend for backend in BACKENDS if backend.name == "triton"]
needs_cuda = pytest.mark.skipif(TRITON.device != "cuda", reason="needs a GPU")


def use(buffer):
    for size in (3, 700):
        batch = buffer.sample(size)
        buffer.update_priorities(batch.key, batch.weight)
    buffer.priorities(batch.key)
    buffer.compact(2)


@pytest.mark.parametrize("kind", ["plain", "ring", "own policy"])
@pytest.mark.parametrize("capacity", [64, 40_000])
def test_the_rehearsal_asks_for_every_kernel_that_the_store_does(monkeypatch, kind, capacity):
    asked = {"meta": set(), TRITON.device: set()}

    def note(kernel, grid, device, *args, warps=4):
        dtypes = [getattr(args[i], "dtype", None) for i in kernel._tensors]
        asked[device.type].add((kernel.jit.__name__, warps, kernel._constants(args), *dtypes))

    buffer = TRITON.buffer(capacity, num_envs=2, retention=BUFFERS[kind]().retention)
    monkeypatch.setattr(launch.Kernel, "__call__", note)
    for step in range(3):
        add(buffer, step)
    asked[TRITON.device].clear()
    # No kernel runs, so `find` would leave its positions unwritten.
    state, kernels = buffer._store.state, buffer._store.kernels
    monkeypatch.setattr(buffer, "priorities", lambda keys: kernels.find(state, keys))
    use(buffer)
    warm.rehearse(state, (state.columns, state.row_bytes))
    assert any(key[0] == "_rebuild" for key in asked[TRITON.device])
    assert asked[TRITON.device] <= asked["meta"]


@pytest.fixture
def built(monkeypatch):
    """The kernels that Triton compiles, or reads from its disk cache."""
    names, real = [], triton.compiler.CompiledKernel.__init__

    def note(kernel, *args):
        real(kernel, *args)
        names.append(kernel.name)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "__init__", note)
    return names


@needs_cuda
def test_only_the_first_add_and_a_resize_compile(built, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    extras = {"width_of_no_other_test": torch.zeros(2, 211)}
    buffer = TRITON.buffer(8, num_envs=2)
    add(buffer, 0, extras=extras)
    assert "_move" in built
    assert sum("is compiling" in line for line in caplog.messages) == 1
    for capacity in (8, 3000):
        built.clear()
        for step in range(6):
            add(buffer, step, extras=extras)
        use(buffer)
        assert built == [], capacity
        buffer.resize(3000)
    caplog.clear()
    add(TRITON.buffer(8, num_envs=2), 0, extras=extras)
    assert caplog.messages == []


@needs_cuda
def test_warming_up_takes_no_memory_and_changes_no_state():
    buffer = rc.ReplayBuffer(100_000, num_envs=2, device="cuda")
    add(buffer, 0)
    store = buffer._store

    def everything():
        tensors = [value for value in vars(store.state).values() if isinstance(value, torch.Tensor)]
        held = [tensor.cpu() for tensor in (*tensors, torch.cuda.get_rng_state())]
        return held, buffer.nbytes, torch.cuda.memory_stats()["allocation.all.allocated"]

    before = everything()
    store.warm_up(store.layout)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
