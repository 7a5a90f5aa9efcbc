"""Rows per second into and out of 1 and 2 shards on Ray, beside TorchRL's `RayReplayBuffer`.

Rows have 64 state and 16 action floats, the capacity is 2^19, and writes carry TD errors and
include compactions. TorchRL has a `RayReplayBuffer` with a `PrioritizedSampler` for each shard, on
its default transport. It is batched and pipelined as ours is: writes of 8,192 rows with four in
flight, and 16 batches to a draw, fetched ahead by threads. It draws equally from its shards,
whatever their priorities.

The processor times give an estimate, which is not a measurement, for shards with cores of their
own. With 8 shards, writes scale with the actors to about 9 million rows a second, or 5 GB/s, if the
network allows, and one learner gets about 270,000. With 64, its calls to every shard take about 60
ms for each 16 batches, so it gets about 65,000, and Ray's head, which notes about 3,000 requests a
second, caps writes near 25 million.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import psutil
import ray
import torch

from replaycompact.integrations.ray import local_cluster
from replaycompact.integrations.ray.ledger import Ledger, Tally

from .harness import Contender, Report, at_least
from .workloads.shards import BLOCK, PREFETCH, Feed, Ours, TorchRL
from .workloads.steps import Workload


def run(report: Report) -> None:
    if report.on_gpu:
        report.skip("TorchRL", "its wheel on PyPI has no CUDA trees")
        return
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    feed = Feed(Workload(2**17 if report.small else 2**19, 256, 256, 64, 16, report.device))
    threads = torch.get_num_threads()
    # As in every Ray worker. Torch's idle threads spin, and would take a shard's core.
    torch.set_num_threads(1)
    try:
        with local_cluster(num_cpus=1, log_to_driver=False, logging_level=logging.WARNING):
            for shards in (1, 2):
                with closing(Ours(feed, shards)) as ours, closing(TorchRL(feed, shards)) as theirs:
                    compare(report, feed.work, ours, theirs)
                    if shards == 1:
                        costs(report, feed.work, ours)
    finally:
        torch.set_num_threads(threads)


def compare(report: Report, work: Workload, ours: Ours, theirs: TorchRL) -> None:
    # Each turn of writes is a quarter of the capacity, so it holds one compaction of each shard.
    blocks, draws = work.rows // 4 // BLOCK, 2 if report.small else 16
    both: dict[str, Ours | TorchRL] = {"TorchRL": theirs, "ours": ours}
    for each in both.values():
        each.write_blocks(4 * blocks)
    shards = ours.buffer.num_shards
    for name, method, count, rows in [
        (f"in, {BLOCK} rows a call", "write_blocks", blocks, BLOCK),
        (f"in, {work.envs} rows a call", "write_steps", blocks, BLOCK),
        (f"out, batch {work.batch}, with updates", "learn", draws, work.batch * PREFETCH),
    ]:
        case = f"{shards} shard{'s' * (shards > 1)}: {name}"
        turns = {
            who: Contender(partial(getattr(each, method), count)) for who, each in both.items()
        }
        times = report.race(case, turns, rounds=1 if report.small else 5)
        for who, timing in times.items():
            report.figure(case, f"{who}: rate", count * rows / timing.median, "rows/s")
        gain = times["TorchRL"].median / times["ours"].median
        report.figure(case, "speed-up", gain, "x", at_least(2))
    if ours.added() != theirs.added():
        raise RuntimeError(f"We stored {ours.added()} rows, and TorchRL {theirs.added()}.")


def costs(report: Report, work: Workload, ours: Ours) -> None:
    """Processor time at each end, from which to estimate more shards than fit this machine."""
    [actor] = ours.buffer._actors
    shard = psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))
    [server] = [p for p in psutil.Process().children() if p.name() == "gcs_server"]

    def spent(what: str, job: Callable[[], object], count: float, **others: psutil.Process) -> None:
        def clocks() -> list[float]:
            return [time.process_time(), *(sum(p.cpu_times()[:2]) for p in others.values())]

        before = clocks()
        job()
        for end, start, stop in zip(("handle", *others), before, clocks(), strict=True):
            report.figure("processor time", f"{what}: {end}", (stop - start) / count * 1e6, "us")

    n = 4 if report.small else 60
    spent("1,000 rows in", partial(ours.write_blocks, n), n * BLOCK / 1000, shard=shard)
    drawn = n * PREFETCH * work.batch
    spent("1,000 rows out", partial(ours.learn, n), drawn / 1000, shard=shard)
    spent("an empty call", lambda: [len(ours.buffer) for _ in range(4 * n)], 4 * n, shard=shard)
    record = partial(Ledger().record, 0, Tally(recent=list(range(2**60, 2**60 + 64))))
    spent("a journal entry", lambda: [record() for _ in range(8 * n)], 8 * n, server=server)
