"""Launching without recompiling, and compiling without launching."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.cache import get_cache_manager

from .. import announce

announced = False  # during the warm-up under way


def compile_ahead(jit: Any, grid: tuple[int, ...], args: tuple[Any, ...], warps: int) -> None:
    """Leave Triton ready to launch with such arguments on the current device."""
    global announced
    start = time.time()
    kernel = jit.warmup(*args, grid=grid, num_warps=warps)
    # Not every Triton tells a hit in its disk cache from a miss, but the file's age does.
    record = get_cache_manager(kernel.hash).get_file(f"{kernel.name}.json")
    if not announced and record and os.path.getmtime(record) > start:
        announced = True
        announce("GPU")
    kernel[1, 1, 1]  # loads it, and builds its launcher


_HIGH = tl.constexpr(2**62)
Launcher = Callable[[tuple[int, ...], tuple[Any, ...]], None]


class Kernel:
    """`triton.jit`, but not specialized on the values of integers or the alignment of pointers.

    What is left to specialize on is little enough to look up here. Triton's own look-up takes
    longer than most of these kernels run.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        kinds = {name: str(parameter.annotation) for name, parameter in parameters.items()}
        varying = [name for name, kind in kinds.items() if "constexpr" not in kind]
        self.jit = triton.jit(function, do_not_specialize=varying)
        self._constants = itemgetter(*[i for i, name in enumerate(kinds) if name not in varying])
        self._tensors = [i for i, kind in enumerate(kinds.values()) if "tensor" in kind]
        self._takes_store = "Store" in next(iter(kinds.values()))
        self._launchers: dict[Any, Launcher] = {}

    def __call__(
        self, grid: tuple[int, ...], device: torch.device, *args: Any, warps: int = 4
    ) -> None:
        dtypes = [None if args[i] is None else args[i].dtype for i in self._tensors]
        # ROCm has another way to address tensors under 2 GB, so a store's size counts too.
        sizes = self._takes_store and args[0].addresses[:2]
        key = device, warps, self._constants(args), sizes, *dtypes
        index, launch = device.index, self._launchers.get(key)
        # Triton launches on the current device, whichever one the pointers belong to.
        if launch is not None and index == torch.cuda.current_device():
            return launch(grid, (args[0].addresses, *args[1:]) if self._takes_store else args)
        if self._takes_store:
            args = args[0].tensors, *args[1:]
        with torch.cuda.device(-1 if index is None else index):
            if launch is not None:
                launch(grid, args)
            elif device.type == "meta":  # a warm-up; see `warm.py`
                compile_ahead(self.jit, grid, args, warps)
            elif (compiled := self.jit[grid](*args, num_warps=warps)) is not None:
                self._launchers[key] = _launcher(compiled, index)


def _launcher(compiled: Any, index: int) -> Launcher:
    """The shortest way to launch a compiled kernel, which is also `torch.compile`'s."""
    run, current_stream = compiled.run, triton.runtime.driver.active.get_current_stream
    no_hooks = None, None, None

    def launch(grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        stream = current_stream(index)
        run(x, y, z, stream, compiled.function, compiled.packed_metadata, *no_hooks, *args)

    return launch


@Kernel
def _nothing(UNUSED: tl.constexpr) -> None:
    pass


INTERPRETED = not isinstance(_nothing.jit, triton.JITFunction)


def try_out(device: torch.device) -> None:
    """Compile and launch an empty kernel, to raise whatever keeps Triton from doing so."""
    _nothing((1,), device, 0)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def encode_unspecialized(*numbers: int) -> tuple[int, ...]:
    """Addresses and strides as odd 64-bit integers, which `decode_unspecialized` turns back.

    Triton specializes on the integers in a tuple whatever it is told: it would compile anew for a
    1, for a multiple of 16, and for one that needs 64 bits. The encoded ones all look alike to it.
    """
    return tuple([2 * number + (2**62 + 1) for number in numbers])


@triton.jit
def decode_unspecialized(number: tl.tensor) -> tl.tensor:
    return (number - _HIGH) >> 1


@triton.jit
def divided(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The int64 quotient and remainder of numbers below 2^32. A GPU divides 64 bits slowly."""
    number, divisor = number.to(tl.uint32), divisor.to(tl.uint32)
    quotient = number // divisor
    return quotient.to(tl.int64), (number - quotient * divisor).to(tl.int64)
