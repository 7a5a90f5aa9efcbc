"""A GPU on which Triton cannot run gets the torch back end, and one warning that says why."""

import importlib.util
import os
import subprocess
import sys
import warnings

import pytest
import torch

from replaycompact.base import devices
from replaycompact.kernels import choice

GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """An sm_90 GPU on which a trial launch succeeds, until a test breaks something."""
    if fault := choice._installation_fault():
        pytest.skip(fault)
    from replaycompact.kernels.on_triton import launch

    monkeypatch.setattr(devices, "resolve", lambda name, device: GPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "try_out", lambda device: None)
    for remembering in (choice._for_gpu, choice._triton_fault):
        remembering.cache_clear()
    yield launch
    for remembering in (choice._for_gpu, choice._triton_fault):
        remembering.cache_clear()


def no_compiler(device):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


@pytest.mark.filterwarnings("error")
def test_a_working_triton_is_chosen_in_silence(gpu):
    assert choice.backend_name(None, GPU) == choice.backend_name("triton", GPU) == "triton"
    assert choice.is_default("triton", GPU)


@pytest.mark.parametrize(
    ("target", "value", "cause"),
    [
        ("replaycompact.kernels.on_triton.launch.try_out", no_compiler, "find C compiler. Please"),
        ("torch.cuda.get_device_capability", lambda device: (6, 1), "sm_61.*need sm_70"),
        ("triton.__version__", "3.0.0", r"Triton is 3\.0\.0.*need 3\.3"),
    ],
    ids=["compiler", "old-gpu", "old-triton"],
)
def test_a_triton_that_cannot_run_gives_way_with_one_warning(
    gpu, monkeypatch, target, value, cause
):
    monkeypatch.setattr(target, value)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert choice.backend_name("torch", GPU) == "torch"
        assert choice.is_default("torch", GPU)
    with pytest.warns(RuntimeWarning, match=cause) as seen:
        assert [choice.backend_name(None, d) for d in (GPU, torch.device("cuda"))] == ["torch"] * 2
    assert len(seen) == 1
    with pytest.raises(ValueError, match=f"backend is 'triton', but .*{cause}.*backend=None"):
        choice.backend_name("triton", GPU)


@pytest.mark.filterwarnings("error")
def test_without_triton_there_is_nothing_to_warn_of(gpu, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert choice.backend_name(None, GPU) == "torch"
    with pytest.raises(ValueError, match="Triton is not installed"):
        choice.backend_name("triton", GPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_buffer_works_on_cuda_without_a_c_compiler(gpu, tmp_path):
    program = (
        "import torch, replaycompact as rc\n"
        "buffer = rc.ReplayBuffer(4, device='cuda')\n"
        "buffer.add(*[torch.ones(1)] * 5)\n"
        "print(buffer._store.backend, buffer.sample(1).reward.item())"
    )
    broken = os.environ | {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", program], env=broken, capture_output=True, text=True
    )
    assert run.stdout == "torch 1.0\n", run.stderr
    assert run.stderr.count("cannot use its Triton kernels") == 1
