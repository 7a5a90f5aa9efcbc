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
from ..core.transitions import FIRST, REWARD
from ..kernels import load_feature
from ..store import RowStore, Write
from ..store.layout import Layout
from ..store.protocols import RowSink
from .pending import HELD_TERMINATED, HELD_TRUNCATED, NStepKernels, Pending
from .runs import fold_run

_PACKAGE = __name__.rpartition(".")[0]

# `extend` takes a run of steps at once, unless it is so short that single steps are faster.
SHORTEST_RUN = 16
# A run is cut so that its rows take about this much memory at most, on their way to the store.
RUN_BYTES = 1 << 24


class NStepCollector:
    """A `Collector` that holds each lane's last `n - 1` steps, until their returns are known."""

    def __init__(self, store: RowStore, layout: Layout, n: int, gamma: float) -> None:
        store.warm_up(layout, _PACKAGE)
        self._kernels = cast(NStepKernels, load_feature(_PACKAGE, store.backend))
        envs, device = store.envs, store.device

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, device).view(shape)

        def cells(count: int, nbytes: int) -> Tensor:
            return make(torch.uint8, count, envs, nbytes).transpose(0, 1)

        first_step_fields = sum(len(layout.fields[name].columns) for name in FIRST)
        self.pending = p = Pending(
            envs,
            n,
            device,
            held=[
                cells(n if i < first_step_fields else 1, column.nbytes)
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
        # The store reads finished rows straight from their cells, where `order` marks them.
        sources = [*[held.expand(envs, n, -1) for held in p.held], p.returns, p.discounts]
        finished = Write(sources, n, p.errors.view(torch.float32), p.order)
        self._finished = finished._replace(known_strides=finished.all_strides())
        self._all_false = make(torch.bool, envs)
        # A step of a run takes up to `n` rows' memory in each lane: see `RunPlan`.
        columns = min(n, envs) if device.type == "cpu" else n
        self._longest_run = RUN_BYTES // (envs * columns * layout.row_bytes)

    def add(self, sink: RowSink, step: Write) -> None:
        """`step.sources` has each column of a row but the last, the discount."""
        *held, reward = step.sources
        ends = held[HELD_TERMINATED], held[HELD_TRUNCATED]
        if not step.contiguous:
            reward, ends = reward.contiguous(), (ends[0].contiguous(), ends[1].contiguous())
        sink.begin_write()
        self._kernels.fold(self.pending, Write(held, *step[1:]), reward, ends)
        release(sink, self._finished, 1, masked=step.order is not None)

    def extend(self, sink: RowSink, steps: Write) -> None:
        """Runs stop short of each compaction, so that `add` decides where it comes."""
        done, total = 0, steps.steps or 0
        while done < total:
            count = min(total - done, sink.longest_run(), self._longest_run)
            if count >= SHORTEST_RUN:
                part = steps.part(done, done + count)
                sink.release_run(fold_run(self._kernels, self.pending, part))
            else:
                count = min(total - done, SHORTEST_RUN)
                for step in steps.part(done, done + count).one_by_one():
                    self.add(sink, step)
            done += count

    def end_episodes(self, sink: RowSink, mask: Tensor | None) -> None:
        mask = ~self._all_false if mask is None else mask
        sink.begin_write()
        self.pending.held[HELD_TRUNCATED].view(-1).masked_fill_(mask, 1)
        no_reward = self.pending.returns  # any float32 tensor: without a step, it is not read
        self._kernels.fold(self.pending, None, no_reward, (self._all_false, mask))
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
            snapshot.require(within, f"an env's {name} of pending steps is not below n_step")
