"""What the frame kernels see: a pool of frames, and the stacks that go into and out of it.

A *frame* is one step's share of every shared array, side by side. It lies in a *cell*, and a row
holds the cell of each of its frames. Cell 0 is all zeros for good; each lane owns `cells` others.

A stack may interleave its frames. Its `run` is the bytes of one frame that lie together: the whole
frame in uint8 `[4, 84, 84]`, and 1 in `[84, 84, 4]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..base.devices import zeros
from ..kernels.workspace import Workspace

if TYPE_CHECKING:
    from .cells import Users

GUESSES = 4  # known frames that a new one is compared with


class Part(NamedTuple):
    """One array's bytes in a frame. A served stack is `[size // run, stack, run]` bytes."""

    offset: int
    size: int
    run: int


class Stacks(NamedTuple):
    """One stack for each env, at any stride. Each lies as `[size // run, stack, run]` bytes."""

    tensor: Tensor
    run: int


def guesses(stack: int) -> list[list[int]]:
    """Where each frame of `obs`, then of `next_obs`, may have been seen, likeliest first.

    The known frames are numbered in this order: the zero frame, the lane's last `next_obs`, this
    `obs` and this `next_obs`. Besides the usual overlap, the guesses cover padding, a skipped step,
    a `next_obs` that repeats `obs`, and stacks with the newest frame first.
    """
    last, obs, after = (range(1 + i * stack, 1 + (i + 1) * stack) for i in range(3))

    def known(*places: tuple[range, int]) -> list[int]:
        found = [frames[j] for frames, j in places if 0 <= j < stack]
        return (found + [0] * GUESSES)[:GUESSES]

    return [known((last, j), (obs, j - 1), (last, j + 1)) for j in range(stack)] + [
        known((obs, j + 1), (after, j - 1), (obs, j), (obs, j - 1)) for j in range(stack)
    ]


def frame_bytes(parts: Sequence[Part]) -> int:
    end = parts[-1].offset + parts[-1].size
    return end + -end % max(math.gcd(16, part.size) for part in parts)


class Pool:
    """The frames of one store, and each lane's free cells."""

    def __init__(
        self, envs: int, cells: int, stack: int, parts: Sequence[Part], memory: Tensor
    ) -> None:
        """`memory` is flat uint8 zeros, for `1 + envs * cells` frames, or none if compressed."""
        device = memory.device
        self.envs, self.cells, self.stack, self.parts = envs, cells, stack, tuple(parts)
        self.device, self.frame_bytes = device, frame_bytes(parts)

        with torch.inference_mode(False):

            def make(dtype: torch.dtype, rows: int, width: int) -> Tensor:
                return zeros(rows * width, dtype, device).view(rows, width)

            self.frames = memory.view(-1, self.frame_bytes)
            # `room` counts a lane's free cells, of which it takes `free[env, room[env] - 1]` next.
            self.free = make(torch.int32, envs, cells)
            self.room = zeros(envs, torch.int32, device)
            # The cells of each lane's last step: those of `obs`, then those of `next_obs`.
            self.latest = make(torch.int32, envs, 2 * stack)
            self.sides = self.latest.split(stack, 1)  # those two halves
            self.guesses = make(torch.int32, 2 * stack, GUESSES)
        self.guesses.copy_(torch.tensor(guesses(stack), device="cpu"))

        self.workspace = Workspace()
        self.prepared: Any = None  # whatever the back end derives from the above

    @property
    def nbytes(self) -> int:
        held = sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))
        return held + self.workspace.nbytes


class FrameKernels(Protocol):
    def share(self, pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
        """Set `pool.latest` to the cells of a step, given as each part's `obs` and `next_obs`.

        A frame takes the cell of the first of its guesses with the same bytes, or else a free one.
        Every lane of the bool `mask` must have `2 * stack` free.
        """

    def share_steps(
        self, pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None, out: Tensor
    ) -> None:
        """`share` for each of `[envs, steps]` in turn, with room for all of them.

        Contiguous int32 `out[envs, steps, 2 * stack]` gets `pool.latest` as each step leaves it.
        """

    def in_use(self, pool: Pool, users: Users) -> Tensor:
        """bool `[envs, cells]`: whether a row or a step refers to the cell."""

    def free_all_but(self, pool: Pool, used: Tensor, when: Tensor | None = None) -> None:
        """List the other cells as free, lowest on top, unless the one bool `when` is false."""

    def assemble(self, pool: Pool, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
        """Fill one or two contiguous `outs` with stacks, from int32 `cells[outs, rows, stack]`."""
