"""Lanes of transitions, and the ways to compact them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import replaycompact as rc

from ..harness import Contender


class Lanes:
    """The five classic float32 fields and their scores, `[envs, slots, ...]`, to cut to `share`."""

    def __init__(
        self,
        envs: int,
        slots: int,
        device: torch.device,
        *,
        state: int = 64,
        action: int = 16,
        share: float = 0.5,
        cold: bool = True,
    ) -> None:
        self.envs, self.slots, self.keep, self.device = envs, slots, int(slots * share), device
        self.label = f"{envs:,} x {slots:,} rows, state {state}, action {action}"
        shapes = [(state,), (action,), (), (state,), ()]
        # Nothing here reads a field's values, so only their pages have to be real.
        self.fields = [torch.ones(envs, slots, *shape, device=device) for shape in shapes]
        self.scores = torch.rand(envs, slots, device=device)
        self.arrays = [*self.fields, self.scores]
        self.nbytes = sum(array.nbytes for array in self.arrays)
        self.workspace, self._cold = rc.Workspace(), cold

    @property
    def moved_bytes(self) -> int:
        """What a compaction by random scores has to move, on average."""
        return self.nbytes * self.keep * (self.slots - self.keep) // self.slots**2

    def refresh(self) -> None:
        """New scores, since compacted lanes have nothing to move, and nothing left in cache."""
        self.scores.uniform_()
        if self._cold:
            chill(self.device)

    def compact(self, evicted: Literal["tail", "discard"]) -> None:
        rc.compact_(self.fields, self.scores, self.keep, evicted=evicted, workspace=self.workspace)

    def topk(self, *, preallocated: bool) -> None:
        """The baseline: `topk`, `index_select`, and a copy back. It discards the evicted rows."""
        best = self.scores.topk(self.keep, sorted=False).indices
        rows = best.add_(self._first_rows).view(-1)
        for number, array in enumerate(self.arrays):
            out = self._staging[number] if preallocated else None
            kept = torch.index_select(array.flatten(0, 1), 0, rows, out=out)
            array[:, : self.keep] = kept.unflatten(0, (self.envs, self.keep))

    def gather(self) -> None:
        """The way it is most often written: `topk`, `gather`, and a copy back."""
        best = self.scores.topk(self.keep, sorted=False).indices
        for array in self.arrays:
            index = best if array.ndim == 2 else best[..., None].expand(-1, -1, array.shape[2])
            array[:, : self.keep] = array.gather(1, index)

    def ours(self, evicted: Literal["tail", "discard"]) -> Contender:
        return Contender(lambda: self.compact(evicted), self.refresh)

    def baselines(self) -> dict[str, Contender]:
        return {
            "topk": Contender(lambda: self.topk(preallocated=False), self.refresh),
            "topk, preallocated": Contender(lambda: self.topk(preallocated=True), self.refresh),
            "topk, gather": Contender(self.gather, self.refresh),
        }

    def copies(self) -> dict[str, Contender]:
        """The floor: one contiguous copy of as many bytes as move, from equally cold memory."""
        source, target = (torch.ones(self.moved_bytes // 4, device=self.device) for _ in range(2))
        copies = {"copy, torch": Contender(lambda: target.copy_(source), self.refresh)}
        if self.device.type == "cpu":
            copies["copy, memcpy"] = Contender(lambda: memcpy(target, source), self.refresh)
        return copies

    @cached_property
    def _first_rows(self) -> Tensor:
        return torch.arange(self.envs, device=self.device)[:, None] * self.slots

    @cached_property
    def _staging(self) -> list[Tensor]:
        return [array.new_zeros(self.envs * self.keep, *array.shape[2:]) for array in self.arrays]


def memcpy(target: Tensor, source: Tensor) -> None:
    """The C library's copy on torch's number of threads. Unlike torch's, it can bypass caches."""
    threads = torch.get_num_threads()
    own, *rest = zip(*(np.array_split(t.numpy(), threads) for t in (target, source)), strict=True)
    others = [_pool().submit(np.copyto, *part) for part in rest]
    np.copyto(*own)
    for other in others:
        other.result()


def chill(device: torch.device) -> None:
    """Push everything out of the caches, by reading more than they hold."""
    _ballast(device).sum()


@cache
def _ballast(device: torch.device) -> Tensor:
    return torch.ones(2**26, device=device)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())
