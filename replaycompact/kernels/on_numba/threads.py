"""Running a kernel on torch's own threads.

They spin for milliseconds after each torch operation, so they start at once, and any other pool
would have to fight them for the cores. Numba's pools are also unsafe after a fork or from two
threads. A job is one native call, so Ctrl-C cannot cut it short.
"""

from __future__ import annotations

import ctypes
import logging
import struct
from array import array
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_uint, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...base import devices
from ...base.versions import cached_property
from .bundles import Bundle
from .machine import words
from .translate import helper

# Waking a thread costs about as much as copying this many bytes.
_GRAIN = 1 << 19


def _from_torch(name: str, *arguments: Any) -> Any:
    """A C function of torch's or of a library that it links, or None."""
    path = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*"))
    function = getattr(ctypes.CDLL(str(path)), name, None)
    if function is not None:
        function.argtypes = arguments
    return function


# Part of torch's stable C interface, from torch 2.10 on.
_parallel_for = _from_torch("torch_parallel_for", c_int64, c_int64, c_int64, c_void_p, c_char_p)
# What an older torch's own loops call. The OpenMP libraries of GNU, LLVM and Intel all have it.
_openmp_parallel = _from_torch("GOMP_parallel", c_void_p, c_void_p, c_uint, c_uint)


def parallel(bundle: Bundle) -> Callable[[Callable[[int, int, int], None]], Parallel]:
    """Decorates a kernel `(begin, end, job)`, where `job` is the address of int64 arguments."""
    return partial(Parallel, bundle)


class Parallel:
    def __init__(self, bundle: Bundle, function: Callable[[int, int, int], None]) -> None:
        self._kernel, self._member = bundle.kernel(function), bundle.kernel(_take_turns)

    @cached_property
    def _run(self) -> Callable[[int, int, bytes], None]:
        return ctypes.CFUNCTYPE(None, c_int64, c_int64, c_char_p)(self._kernel.address)

    def __call__(self, count: int, work: int, job: list[int]) -> None:
        """Run over `range(count)`, a job that is worth `work` bytes of copying in all."""
        if not count:
            return
        arguments = _packer(len(job))(*job)
        if work < 2 * _GRAIN or devices.forked:
            return self._run(0, count, arguments)
        kernel, grain = self._kernel.address, max(1, count * _GRAIN // work)
        if _parallel_for is not None:
            if _parallel_for(0, count, grain, kernel, arguments):
                raise RuntimeError(
                    "torch could not start its threads. Try torch.set_num_threads(1)."
                )
        elif (threads := torch.get_num_threads()) == 1:
            self._run(0, count, arguments)
        elif _openmp_parallel is not None:
            # The whole team, as torch asks for it: OpenMP ends the threads that a call leaves out.
            share = -(-count // min(threads, -(-count // grain)))
            shared = array("q", job)
            team = array("q", [0, share, count, kernel, shared.buffer_info()[0]])
            _openmp_parallel(self._member.address, team.buffer_info()[0], threads, 0)
        else:
            _say_what_threads_need()
            self._run(0, count, arguments)


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}q").pack


@cache
def _say_what_threads_need() -> None:
    logging.getLogger("replaycompact").warning(
        "replaycompact runs its CPU kernels on one thread. More need torch 2.10 or later, or a "
        "build of torch with OpenMP, and this is torch %s.",
        torch.__version__,
    )


def _take_turns(team: int) -> None:
    """One thread of an OpenMP team. The team's first word is where the next share begins."""
    share, count, kernel, job = words(team + 8, 4)
    begin = fetch_and_add(team, share)
    while begin < count:
        _call(kernel, begin, min(begin + share, count), job)
        begin = fetch_and_add(team, share)


@helper
def is_last(remaining: int, done: int) -> bool:
    """Count a thread's share off the int64 at `remaining`, and tell whether it was the last.

    That thread then does the serial end of the job. So the whole job is one native call, which is
    faster than two, and which Ctrl-C cannot part.
    """
    return fetch_and_add(remaining, -done) == done


@intrinsic
def fetch_and_add(_: Any, address: Any, amount: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], args[1].type.as_pointer())
        return builder.atomic_rmw("add", counter, args[1], "acq_rel")

    return types.int64(types.int64, types.int64), build


@intrinsic
def add_shared(_: Any, pointer: Any, index: Any, amount: Any) -> Any:
    """`pointer[index] += amount`, for an integer that other threads add to as well."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.void(pointer, types.int64, pointer.dtype), build


@intrinsic
def _call(_: Any, kernel: Any, begin: Any, end: Any, job: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(args[0], shape.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), build
