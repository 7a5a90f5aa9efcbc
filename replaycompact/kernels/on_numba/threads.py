"""Running a kernel on torch's own threads.

They spin for milliseconds after each torch operation, so they start at once, and any other pool
would have to fight them for the cores. Numba's pools are also unsafe after a fork or from two
threads. A job is one native call, so Ctrl-C cannot cut it short.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from numba import cfunc

from ... import devices

# Waking a thread costs about as much as copying this many bytes.
_GRAIN = 1 << 19

# Part of torch's stable C interface, from torch 2.10 on.
_library = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*"))
_parallel_for = getattr(ctypes.CDLL(str(_library)), "torch_parallel_for", None)
if _parallel_for is not None:
    _parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]


class Parallel:
    """Decorates a kernel `(begin, end, job)`, where `job` is the address of int64 arguments."""

    def __init__(self, function: Callable[[int, int, int], None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> cfunc:
        return cfunc("void(int64, int64, int64)", cache=True, error_model="numpy")(self._function)

    def __call__(self, count: int, work: int, job: list[int]) -> None:
        """Run over `range(count)`, a job that is worth `work` bytes of copying in all."""
        if _parallel_for is None:
            words = array("q", job)
            if count:
                self._compiled.ctypes(0, count, words.buffer_info()[0])
            return
        alone = work < 2 * _GRAIN or devices.forked
        grain = count if alone else max(1, count * _GRAIN // work)
        if _parallel_for(0, count, grain, self._compiled.address, array("q", job).tobytes()):
            raise RuntimeError("torch could not start its threads. Try torch.set_num_threads(1).")
