"""`NStepCollector`: where a step waits for the later steps whose rewards it needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..base.devices import zeros
from ..checkpoint.snapshot import Snapshot
from ..core.collector import release
from ..core.transitions import FIRST, REWARD, TERMINATED, TRUNCATED
from ..kernels import load_feature
from ..store import RowStore, Write
from ..store.layout import Layout
from ..store.protocols import RowSink
from .pending import NStepKernels, Pending

_PACKAGE = __name__.rpartition(".")[0]


class NStepCollector:
    """A `Collector` that holds each lane's last `n - 1` steps, until their returns are known."""

    def __init__(self, store: RowStore, layout: Layout, n: int, gamma: float) -> None:
        store.warm_up(layout, _PACKAGE)
        self._kernels = cast(NStepKernels, load_feature(_PACKAGE, store.backend))
        envs, device = store.envs, store.device

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, device).view(shape)

        first = sum(len(layout.fields[name].columns) for name in FIRST)
        self.pending = p = Pending(
            envs,
            n,
            device,
            held=[
                make(torch.uint8, n if i < first else 1, envs, column.nbytes).transpose(0, 1)
                for i, column in enumerate(layout.columns[:REWARD])
            ],
            rewards=make(torch.float32, envs, n),
            errors=make(torch.int32, envs, n),
            heads=make(torch.int32, envs),
            counts=make(torch.int32, envs),
            powers=make(torch.float64, n + 1),
            returns=make(torch.float32, envs, n),
            discounts=make(torch.float32, envs, n),
            order=make(torch.int32, envs, n),
            journal=store.journal,
        )
        p.powers.copy_(p.powers.new_tensor([gamma**k for k in range(n + 1)]))
        sources = [*[held.expand(envs, n, -1) for held in p.held], p.returns, p.discounts]
        self._finished = Write(sources, n, p.errors.view(torch.float32), p.order)
        self._never = make(torch.bool, envs)

    def add(self, sink: RowSink, step: Write) -> None:
        """The step's sources are a row's columns, up to the reward."""
        *held, reward = step.sources
        ends = held[TERMINATED - REWARD].contiguous(), held[TRUNCATED - REWARD].contiguous()
        sink.begin_write()
        waiting = Write(held, None, step.errors, step.order)
        self._kernels.fold(self.pending, waiting, reward.contiguous(), ends)
        release(sink, self._finished, 1, masked=step.order is not None)

    def extend(self, sink: RowSink, steps: Write) -> None:
        for step in steps.one_by_one():
            self.add(sink, step)

    def end_episodes(self, sink: RowSink, mask: Tensor | None) -> None:
        mask = ~self._never if mask is None else mask
        sink.begin_write()
        self.pending.held[TRUNCATED - REWARD].view(-1).masked_fill_(mask, 1)
        self._kernels.fold(self.pending, None, self.pending.returns, (self._never, mask))
        release(sink, self._finished, 0, masked=True)

    def finished(self) -> Write:
        return self._finished

    @property
    def held(self) -> Sequence[Tensor]:
        return self.pending.held

    @property
    def counts(self) -> Tensor:
        return self.pending.counts

    def arrays(self) -> dict[str, Tensor]:
        p = self.pending
        return {
            **{f"pending.{n}": getattr(p, n) for n in ("heads", "counts", "rewards", "errors")},
            **{f"pending.column{i}": held for i, held in enumerate(p.held)},
            **{f"deferred.{n}": getattr(p, n) for n in ("order", "returns", "discounts")},
            "scratch.powers": p.powers,
        }

    def loaded(self, snapshot: Snapshot) -> None:
        for name, values in (("head", self.pending.heads), ("count", self.pending.counts)):
            within = (values >= 0) & (values < self.pending.n)
            snapshot.require(within, f"a lane's {name} of pending steps is not below n_step")
