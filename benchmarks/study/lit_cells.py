"""MinAtar's convolution and ReLU on a CPU, visiting only the cells of a screen that are lit.

About a tenth of them are, so this halves the time of a DQN run. Each lit cell adds the kernel to a
window of a padded output, and in the backward pass it collects the gradient from that window.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

SIDE, KERNEL, FILTERS = 10, 3, 16
PLACES = SIDE - KERNEL + 1
MARGIN = KERNEL - 1
# The lengths of a flat row of a window, of the output and of the padded output. The kernel gains a
# column of zeros, since a loop over 64 values is vectorized and one over 48 is not.
WINDOW, OUTPUT, PADDED = (KERNEL + 1) * FILTERS, PLACES * FILTERS, (SIDE + KERNEL) * FILTERS


@njit(cache=True)
def _find(screen: NDArray, channels: int, corners: NDArray, kernels: NDArray) -> int:
    """Where each lit cell's window and its channel's kernel begin. Returns how many are lit."""
    count = 0
    for byte in range(len(screen)):
        if screen[byte]:
            for bit in range(8):
                index = np.uint32(8 * byte + bit)
                if screen[byte] & (128 >> bit) and index < SIDE * SIDE * channels:
                    cell = index // np.uint32(channels)
                    corners[count] = cell // SIDE * PADDED + cell % SIDE * FILTERS
                    kernels[count] = (index - cell * channels) * KERNEL * WINDOW
                    count += 1
    return count


@njit(inline="always")
def _add_window(to: NDArray, at: int, step: int, source: NDArray, start: int, stride: int) -> None:
    for y in range(KERNEL):
        for i in range(WINDOW):
            to[np.uint64(at + y * step + i)] += source[np.uint64(start + y * stride + i)]


@njit(inline="always")
def _inside(y: int, i: int) -> np.uint64:
    return np.uint64((y + MARGIN) * PADDED + MARGIN * FILTERS + i)


@njit(cache=True)
def _forward(screens: NDArray, kernel: NDArray, bias: NDArray, out: NDArray) -> None:
    channels, zero = kernel.shape[1] // (KERNEL * WINDOW), out.dtype.type(0)
    corners, kernels = np.empty((2, SIDE * SIDE * channels), np.int64)
    padded = np.empty((SIDE + MARGIN) * PADDED, out.dtype)
    for run in range(len(screens)):
        own, biases = kernel[run].copy(), bias[run].copy()
        for row in range(screens.shape[1]):
            padded[:] = 0
            for lit in range(_find(screens[run, row], channels, corners, kernels)):
                _add_window(padded, corners[lit], PADDED, own, kernels[lit], WINDOW)
            for y in range(PLACES):
                for i in range(OUTPUT):
                    out[run, row, y, i] = max(padded[_inside(y, i)] + biases[i], zero)


@njit(cache=True)
def _backward(
    screens: NDArray, out: NDArray, grad: NDArray, kernel_grad: NDArray, bias_grad: NDArray
) -> None:
    channels, zero = kernel_grad.shape[1] // (KERNEL * WINDOW), out.dtype.type(0)
    corners, kernels = np.empty((2, SIDE * SIDE * channels), np.int64)
    padded = np.zeros((SIDE + MARGIN) * PADDED, out.dtype)
    for run in range(len(screens)):
        own, biases = np.zeros(kernel_grad.shape[1], out.dtype), np.zeros(OUTPUT, out.dtype)
        for row in range(screens.shape[1]):
            for y in range(PLACES):
                for i in range(OUTPUT):
                    incoming = grad[run, row, y, i]
                    passed = incoming if out[run, row, y, i] > 0 else zero
                    padded[_inside(y, i)] = passed
                    biases[i] += passed
            for lit in range(_find(screens[run, row], channels, corners, kernels)):
                _add_window(own, kernels[lit], WINDOW, padded, corners[lit], PADDED)
        kernel_grad[run], bias_grad[run] = own, biases


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, screens: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        out = kernel.new_empty(*screens.shape[:2], PLACES, OUTPUT)
        _forward(*(each.detach().numpy() for each in (screens, kernel, bias, out)))
        ctx.save_for_backward(screens, kernel, bias, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        screens, kernel, bias, out = ctx.saved_tensors
        grads = torch.empty_like(kernel), torch.empty_like(bias)
        _backward(*(each.detach().numpy() for each in (screens, out, grad.contiguous(), *grads)))
        return None, *grads


def convolve(screens: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """`[runs, batch, bytes]` through `[runs, y, x, channels, filters]` and a row's biases."""
    by_channel = pad(kernel.flip(1, 2).permute(0, 3, 1, 2, 4), (0, 0, 0, 1)).flatten(1)
    return _Convolve.apply(screens.contiguous(), by_channel, bias.flatten(1))
