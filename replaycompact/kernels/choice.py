"""Which back end serves a device."""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from functools import cache

import torch

from ..base import devices, versions

BACKENDS = ("triton", "numba", "torch")


def backend_name(name: str | None, device: torch.device) -> str:
    """The back end to use on `device`: `name` if it can serve there, else the device's own."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"device is '{device}', but the kernels run on 'cpu' and 'cuda' only (they need raw "
            "addresses and float64). Keep the rows on 'cpu'; a ReplayBuffer then serves batches "
            f"with sample_device='{device}'."
        )
    if name is None:
        return "numba" if device.type == "cpu" else _for_gpu(devices.resolve("device", device))
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}. Pass one of {BACKENDS}, or None to choose it.")
    serves = {"numba": "cpu", "torch": device.type}.get(name)
    if serves is None:
        _refuse_triton(_installation_fault())
        serves = "cpu" if _interpreted() else "cuda"
    if serves != device.type:
        raise ValueError(
            f"backend is {name!r}, which serves '{serves}' here, but the data is on '{device}'. "
            "Pass backend=None to use the device's own."
        )
    if name == "triton" and serves == "cuda":
        _refuse_triton(_triton_fault(devices.resolve("device", device)))
    return name


def is_default(name: str, device: torch.device) -> bool:
    """Whether `backend=None` would choose `name`. Asking gives no warning."""
    if device.type == "cpu":
        return name == "numba"
    return name == ("torch" if _triton_fault(device) else "triton")


@cache
def _for_gpu(device: torch.device) -> str:
    fault = _triton_fault(device)
    if fault and importlib.util.find_spec("triton"):
        warnings.warn(
            f"replaycompact cannot use its Triton kernels on '{device}': {fault}. Data on that "
            "GPU goes through plain torch operations, which give the same results more slowly. "
            "To silence this, pass backend='torch', or to an adapter storage_device='cpu'.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "torch" if fault else "triton"


def _refuse_triton(fault: str | None) -> None:
    if fault:
        raise ValueError(f"backend is 'triton', but {fault}. Pass backend=None.")


def _interpreted() -> bool:
    return importlib.import_module(".on_triton.launch", __package__).INTERPRETED


def _installation_fault() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        return f"importing Triton raised {_summary(error)}"
    if versions.release(version) < versions.OLDEST_TRITON:
        return f"Triton is {version}, and the kernels need 3.3, which comes with torch 2.7"
    return None


@cache
def _triton_fault(device: torch.device) -> str | None:
    """Why Triton cannot run the kernels on a GPU, or None if it can."""
    if fault := _installation_fault():
        return fault
    if _interpreted():
        return "TRITON_INTERPRET is set, and the interpreter cannot read a GPU's memory"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 7 and torch.version.hip is None:
        return f"the GPU is sm_{major}{minor}, and the kernels need sm_70 or later"
    try:
        importlib.import_module(".on_triton.launch", __package__).try_out(device)
    except Exception as error:
        return (
            f"a trial launch raised {_summary(error)} (Triton needs a C compiler, Python's "
            "headers and a cache directory that it can write)"
        )
    return None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
