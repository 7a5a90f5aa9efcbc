"""Launching without recompiling."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

_HIGH = tl.constexpr(2**62)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but not specialized on the values of integers or the alignment of pointers."""
    parameters = inspect.signature(function).parameters.values()
    varying = [p.name for p in parameters if "constexpr" not in str(p.annotation)]
    return triton.jit(function, do_not_specialize=varying)


def launch(
    function: Any, grid: tuple[int, ...], device: torch.device, *args: Any, warps: int = 4
) -> None:
    # Triton launches on the current device, whichever one the pointers belong to.
    with torch.cuda.device(-1 if device.index is None else device.index):
        function[grid](*args, num_warps=warps)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def hide(*numbers: int) -> tuple[int, ...]:
    """Addresses and strides as odd 64-bit integers, which `reveal` turns back.

    Inside a tuple, Triton always compiles anew for a 1, a multiple of 16 or another width.
    """
    return tuple([2 * number + (2**62 + 1) for number in numbers])


@triton.jit
def reveal(number: tl.tensor) -> tl.tensor:
    return (number - _HIGH) >> 1
