"""Writing to and learning from replay on Ray: ours, and TorchRL's, batched and pipelined alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, PrioritizedSampler, RayReplayBuffer
from torchrl.data import TensorDictReplayBuffer as Stock

import replaycompact as rc
from replaycompact.integrations.ray import ShardedReplayBuffer

from .peers import ALPHA, BETA, EPS
from .steps import Step, Workload

# Our defaults: rows in a write, writes in flight to a shard, and batches in a draw.
BLOCK, IN_FLIGHT, PREFETCH = 8192, 4, 16


class Feed:
    """The same rows and errors for every contender."""

    def __init__(self, work: Workload) -> None:
        self.work, self.per_block = work, BLOCK // work.envs
        self.steps = cycle([(step, work.errors(work.envs)) for step in work.steps()])
        lead = work.envs, self.per_block
        self.blocks = cycle([(work.transitions(*lead), work.errors(*lead)) for _ in range(4)])
        self.errors = cycle(work.updates())


class Ours:
    def __init__(self, feed: Feed, shards: int) -> None:
        self._feed = feed
        self.buffer = ShardedReplayBuffer(
            feed.work.rows,
            shards,
            num_envs=feed.work.envs,
            priority=rc.Proportional(ALPHA, BETA, EPS, "buffer"),
            write_batch=BLOCK,
            max_in_flight=IN_FLIGHT,
            prefetch=PREFETCH,
            seed=0,
        )

    def write_blocks(self, blocks: int) -> None:
        for _ in range(blocks):
            block, errors = next(self._feed.blocks)
            self.buffer.extend(*block, td_error=errors)
        self.buffer.flush()

    def write_steps(self, blocks: int) -> None:
        for _ in range(blocks * self._feed.per_block):
            step, errors = next(self._feed.steps)
            self.buffer.add(*step, td_error=errors)
        self.buffer.flush()

    def learn(self, draws: int) -> None:
        for _ in range(draws * PREFETCH):
            batch = self.buffer.sample(self._feed.work.batch)
            self.buffer.update_priorities(batch.key, next(self._feed.errors))
        self.buffer.flush()

    def added(self) -> int:
        return int(self.buffer.stats()["added"])

    def close(self) -> None:
        self.buffer.close()


class TorchRL:
    """A `RayReplayBuffer` for each shard. Its calls block, so threads keep several in flight.

    It has no sharding, so each gives an equal part of a draw, with no regard to their masses.
    """

    def __init__(self, feed: Feed, shards: int) -> None:
        self._feed, rows = feed, feed.work.rows // shards
        self._buffers = [
            RayReplayBuffer(
                replay_buffer_cls=Stock,
                storage=partial(LazyTensorStorage, rows),
                sampler=partial(PrioritizedSampler, rows, ALPHA, BETA, EPS),
                remote_config={"num_cpus": 0, "enable_task_events": False},
            )
            for _ in range(shards)
        ]
        self._turns, self._most = cycle(self._buffers), IN_FLIGHT * shards
        self._pool = ThreadPoolExecutor(self._most + shards)
        self._flying: deque[Future[Any]] = deque()

    def _submit(self, call: Callable[..., Any], *args: Any) -> None:
        self._land(self._most - 1)
        self._flying.append(self._pool.submit(call, *args))

    def _land(self, left: int = 0) -> None:
        while len(self._flying) > left:
            self._flying.popleft().result()

    def _extend(self, fields: list[Tensor]) -> None:
        rows = TensorDict(dict(zip((*Step._fields, "td_error"), fields, strict=True)), [BLOCK])
        self._submit(next(self._turns).extend, rows)

    def write_blocks(self, blocks: int) -> None:
        for _ in range(blocks):
            block, errors = next(self._feed.blocks)
            self._extend([field.flatten(0, 1) for field in (*block, errors)])
        self._land()

    def write_steps(self, blocks: int) -> None:
        for _ in range(blocks):
            steps = [next(self._feed.steps) for _ in range(self._feed.per_block)]
            fields = zip(*((*step, errors) for step, errors in steps), strict=True)
            self._extend([torch.cat(field) for field in fields])
        self._land()

    def learn(self, draws: int) -> None:
        size = self._feed.work.batch // len(self._buffers)

        def order() -> list[Future[Any]]:
            return [self._pool.submit(each.sample, size * PREFETCH) for each in self._buffers]

        coming = order()
        for left in reversed(range(draws)):
            due, coming = coming, order() if left else []
            lots = [future.result() for future in due]
            errors = []
            for parts in zip(*(lot.split(size) for lot in lots), strict=True):
                self.batch = parts[0] if len(parts) == 1 else torch.cat(parts)
                errors.append(next(self._feed.errors).view(len(lots), size))
            for each, lot, own in zip(self._buffers, lots, torch.cat(errors, 1), strict=True):
                # A copy, since a view would be pickled with all that it is a view of.
                self._submit(each.update_priority, lot["index"].clone(), own.clone())
        self._land()

    def added(self) -> int:
        return sum(each.write_count for each in self._buffers)

    def close(self) -> None:
        self._pool.shutdown()
        for each in self._buffers:
            each.close()
