"""A simulator's buffers as one would write them in plain torch, with the calls that ours have.

They never wait for a GPU, and on a CPU they index, where that is faster than a mask.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import replaycompact as rc


class RolledHistory:
    """Each append makes a new tensor: by `roll`, or by one `cat`."""

    def __init__(
        self,
        length: int,
        num_envs: int,
        device: torch.device | str,
        *,
        time_major: bool = False,
        by_cat: bool = False,
    ) -> None:
        self._length, self._time_major, self._by_cat = length, time_major, by_cat
        self._frames = torch.empty(0, device=device)
        self._fresh: Tensor | None = None  # the envs that were reset, if any may have been

    def reset(self, mask: Tensor) -> None:
        self._fresh = mask if self._fresh is None else self._fresh | mask

    def append(self, data: Tensor, *, mask: Tensor | None = None) -> None:
        """A `mask` must be the one just given to `reset`."""
        if not len(self._frames):
            self._frames = data[:, None].repeat_interleave(self._length, 1)
        elif mask is not None:
            pass
        elif self._by_cat:
            self._frames = torch.cat([self._frames[:, 1:], data[:, None]], 1)
        else:
            if self._time_major:
                self._frames = self._frames.transpose(0, 1).roll(-1, 0).transpose(0, 1)
            else:
                self._frames = self._frames.roll(-1, 1)
            self._frames[:, -1] = data
        if (fresh := self._fresh) is None:
            return
        if fresh.is_cpu:
            ids = fresh.nonzero()[:, 0]
            self._frames[ids] = data[ids, None]
        else:
            torch.where(fresh[:, None, None], data[:, None], self._frames, out=self._frames)
        self._fresh = None

    def window(self) -> Tensor:
        return self._frames


class RolledDelay:
    def __init__(self, max_delay: int, num_envs: int, device: torch.device | str) -> None:
        self._history = RolledHistory(max_delay + 1, num_envs, device, time_major=True)
        self._envs = torch.arange(num_envs, device=device)
        self._rows, self._most = self._envs + max_delay * num_envs, max_delay
        self.reset = self._history.reset

    def set_delays(self, delays: Tensor, *, mask_or_ids: Tensor | None = None) -> None:
        rows = self._envs + (self._most - delays) * len(self._envs)
        self._rows = rows if mask_or_ids is None else torch.where(mask_or_ids, rows, self._rows)

    def step(self, data: Tensor, *, out: Tensor) -> Tensor:
        self._history.append(data)
        frames = self._history.window().transpose(0, 1).flatten(0, 1)
        return torch.index_select(frames, 0, self._rows, out=out)
