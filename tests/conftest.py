import os
from typing import NamedTuple

import pytest
import torch

# Triton reads this as each kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import replaycompact as rc
from replaycompact.base.versions import COMPILES_CALLS, OLDEST_TRITON

compiles_calls = pytest.mark.skipif(not COMPILES_CALLS, reason="needs a newer torch")


def triton_or_skip():
    """Triton, unless it is missing or older than the kernels need, as torch 2.4's is."""
    return pytest.importorskip("triton", minversion=".".join(map(str, OLDEST_TRITON)))


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        """Triton's interpreter takes tens of milliseconds a program, so tests shrink for it."""
        return self == ("triton", "cpu")

    def buffer(self, capacity, **options):
        options = {"seed": 0, "device": self.device, "backend": self.name} | options
        return rc.ReplayBuffer(capacity, **options)


BACKENDS = [Backend("numba", "cpu"), Backend("torch", "cpu")]
if torch.cuda.is_available():
    BACKENDS += [Backend("triton", "cuda"), Backend("torch", "cuda")]
else:
    BACKENDS += [Backend("triton", "cpu")]


@pytest.fixture(params=BACKENDS, ids="-".join)
def backend(request):
    """Every back end: Triton on the GPU if there is one, else in its interpreter."""
    if request.param.name == "triton":
        triton_or_skip()
    return request.param


@pytest.fixture(params=[b for b in BACKENDS if not b.interpreted], ids="-".join)
def fast_backend(request):
    """Every back end that can run thousands of operations."""
    if request.param.name == "triton":
        triton_or_skip()
    return request.param
