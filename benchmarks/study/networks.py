"""A network for each run, stacked, so that one `bmm` serves all. Inputs are `[runs, batch, ...]`.

Each run's first weights come from its own generator, and are distributed as `torch.nn`'s are.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from .lit_cells import FILTERS, KERNEL, PLACES, SIDE, convolve


class Linear(nn.Module):
    def __init__(self, rngs: Sequence[Generator], inputs: int, outputs: int) -> None:
        super().__init__()

        def drawn(rows: int) -> nn.Parameter:
            values = np.stack([rng.uniform(-1, 1, (rows, outputs)) for rng in rngs])
            return nn.Parameter(torch.tensor(values / inputs**0.5, dtype=torch.float32))

        self.weight, self.bias = drawn(inputs), drawn(1)

    def forward(self, x: Tensor) -> Tensor:
        """An input with fewer runs than there are networks goes through the first ones."""
        if len(x) < len(self.weight):
            return torch.baddbmm(self.bias[: len(x)], x, self.weight[: len(x)])
        return torch.baddbmm(self.bias, x, self.weight)


class Screen(Linear):
    """A 3x3 convolution of bit-packed screens, and a ReLU. Its output is flat: row, column, filter.

    On a GPU, three whole rows of the screen go through a banded matrix that holds the kernel once
    for each column. That moves under half the memory that 3x3 patches would, and suits `bmm`.
    """

    bits: Tensor
    band: Tensor

    def __init__(self, rngs: Sequence[Generator], channels: int) -> None:
        super().__init__(rngs, KERNEL * KERNEL * channels, FILTERS)
        self.channels = channels
        self.register_buffer("bits", torch.tensor([128 >> i for i in range(8)], dtype=torch.uint8))
        column, place, offset = np.ogrid[:SIDE, :PLACES, :KERNEL]
        self.register_buffer("band", torch.tensor(column == place + offset, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.view(len(x), KERNEL, KERNEL, self.channels, FILTERS)
        method = self.banded if x.is_cuda else convolve
        return method(x, kernel, self.bias.repeat(1, 1, PLACES)).view(*x.shape[:2], -1)

    def banded(self, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        runs, row = len(x), SIDE * self.channels
        cells = ((x[..., None] & self.bits) != 0).flatten(2)[..., : SIDE * row]
        strips = cells.unfold(2, KERNEL * row, row)
        strips = strips.to(self.weight.dtype, memory_format=torch.contiguous_format).flatten(1, 2)
        banded = torch.einsum("xpk,rykcf->ryxcpf", self.band, kernel)
        banded = banded.reshape(runs, KERNEL * row, PLACES * FILTERS)
        return torch.baddbmm(bias, strips, banded).relu_()


def mlp(rngs: Sequence[Generator], *sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [Linear(rngs, inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class MinAtarNetwork(nn.Module):
    """That of Young and Tian (2019): 16 filters, then 128 units."""

    def __init__(self, rngs: Sequence[Generator], channels: int, actions: int) -> None:
        super().__init__()
        self.screen = Screen(rngs, channels)
        self.head = mlp(rngs, PLACES * PLACES * FILTERS, 128, actions)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.screen(x))
