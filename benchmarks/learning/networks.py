"""One small MLP for each seed, trained side by side. Tensors are `[seeds, features, batch]`.

The backward pass and Adam are written out: at this size, autograd and `torch.optim` cost several
times as much as the arithmetic, and would leave time for only a fraction of the seeds.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

WIDTH, LEARNING_RATE = 32, 2e-3


class Networks:
    """Two hidden ReLU layers, initialised as `nn.Linear` is, with a target copy."""

    def __init__(self, seeds: int, inputs: int, outputs: int, rng: Generator, device: torch.device):
        self._seeds, self._sizes = seeds, list(pairwise([inputs, WIDTH, WIDTH, outputs]))
        first = [rng.uniform(-1, 1, seeds * out * (fan + 1)) / fan**0.5 for fan, out in self._sizes]
        self.values = torch.tensor(np.concatenate(first), dtype=torch.float32, device=device)
        self.target_values, self.gradient = self.values.clone(), torch.zeros_like(self.values)
        self._mean, self._square, self._steps = self.gradient.clone(), self.gradient.clone(), 0
        self.layers, self._targets, self._gradients = map(
            self._split, (self.values, self.target_values, self.gradient)
        )

    def _split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        shapes = [(self._seeds, out, width) for fan, out in self._sizes for width in (fan, 1)]
        parts = flat.split([int(np.prod(shape)) for shape in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    def trace(self, x: Tensor, *, target: bool = False) -> list[Tensor]:
        """The input, each hidden layer and the output."""
        trace = [x]
        for weight, bias in self._targets if target else self.layers:
            trace.append(torch.bmm(weight, trace[-1]).add_(bias))
            if len(trace) <= len(self.layers):
                trace[-1].relu_()
        return trace

    def __call__(self, x: Tensor, *, target: bool = False) -> Tensor:
        return self.trace(x, target=target)[-1]

    def _slopes(self, trace: list[Tensor], slope: Tensor) -> list[Tensor]:
        slopes = [slope]
        for (weight, _), hidden in zip(self.layers[:0:-1], trace[-2:0:-1], strict=True):
            back = torch.bmm(weight.mT, slopes[0])
            slopes.insert(0, torch.ops.aten.threshold_backward.default(back, hidden, 0))
        return slopes

    def input_slope(self, trace: list[Tensor], slope: Tensor) -> Tensor:
        """A loss's gradient at the input, from its gradient at the output."""
        return torch.bmm(self.layers[0][0].mT, self._slopes(trace, slope)[0])

    def descend(self, trace: list[Tensor], slope: Tensor) -> None:
        """One step of Adam, from a loss's gradient at the output."""
        slopes = self._slopes(trace, slope)
        for (weight, bias), below, above in zip(self._gradients, trace[:-1], slopes, strict=True):
            torch.bmm(above, below.mT, out=weight)
            torch.sum(above, 2, keepdim=True, out=bias)
        self._steps += 1
        self._mean.lerp_(self.gradient, 0.1)
        self._square.lerp_(self.gradient.square(), 0.001)
        scale = (1 - 0.999**self._steps) ** 0.5
        size = LEARNING_RATE * scale / (1 - 0.9**self._steps)
        self.values.addcdiv_(self._mean, self._square.sqrt().add_(1e-8 * scale), value=-size)

    def move_target(self, share: float) -> None:
        self.target_values.lerp_(self.values, share)
