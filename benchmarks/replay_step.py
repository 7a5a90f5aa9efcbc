"""add + sample + update on a full buffer, compactions included, against other buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import cycle

import torch

import replaycompact as rc

from .harness import Contender, Report, Timing, at_least, race
from .workloads.peers import ALPHA, BETA, EPS, PRIORITIZED, SB3, Peer, PlainTorch
from .workloads.steps import Workload

# Envs, batch, and the speed-up due over the fastest prioritized peer on a CPU.
_SIZES = [(1, 32, 3.0), (32, 32, 3.0), (1, 256, 3.0), (32, 256, 4.0), (4096, 8192, 2.5)]
_SMALL_SIZES = [(1, 16, 3.0), (64, 32, 3.0)]


class Ours:
    """A default buffer that has been through several compactions, and is halfway to the next."""

    def __init__(self, work: Workload) -> None:
        priority = rc.Proportional(ALPHA, BETA, EPS)
        self.buffer = buffer = rc.ReplayBuffer(
            work.capacity, num_envs=work.envs, device=work.device, priority=priority, seed=0
        )
        self._work, self._steps, self._updates = work, cycle(work.steps()), cycle(work.updates())
        self.period = work.slots - math.floor(buffer.retention.fraction * work.slots)
        # The first compaction also loads kernels, so it is left out of their mean.
        self._extend(work.slots + self.period // 2 + 1)
        before = buffer.stats()
        self._extend(4 * self.period)
        after = buffer.stats()
        seconds, count = (after[k] - before[k] for k in ("compaction_seconds", "compactions"))
        self.compaction_seconds = seconds / count

    def _extend(self, steps: int) -> None:
        work = self._work
        pieces = work.pieces(steps, max(2**16 // work.envs, 1))
        rows = work.transitions(work.envs, pieces[0])
        for count in pieces:
            errors = work.errors(work.envs, count)
            self.buffer.extend(*(field[:, :count] for field in rows), td_error=errors)

    def fill(self) -> None:
        """Add rows until the next step would compact."""
        if room := self._work.slots - len(self.buffer) // self._work.envs:
            self._extend(room)

    def compact(self) -> None:
        """The compaction that the next step of a full buffer would begin with."""
        self.buffer.compact((self._work.slots - self.period) * self._work.envs)

    def step(self) -> rc.Batch:
        self.buffer.add(*next(self._steps))
        batch = self.buffer.sample(self._work.batch)
        self.buffer.update_priorities(batch.key, next(self._updates))
        return batch


def run(report: Report) -> None:
    rows, sizes = (4096, _SMALL_SIZES) if report.small else (1_000_000, _SIZES)
    for state, action in [(64, 16), (17, 6)]:
        for envs, batch, due in sizes:
            compare(report, Workload(rows, envs, batch, state, action, report.device), due)
    if not report.small:
        # Where the notebook's sweeps come closest to SB3: short lanes, which compact often.
        compare(report, Workload(250_000, 4096, 256, 64, 16, report.device), None)


def peers_of(report: Report, work: Workload, kinds: Iterable[type[Peer]]) -> dict[str, Peer]:
    """Those that are installed, full. All but plain torch keep rows and batches on the host."""
    host = replace(work, device=torch.device("cpu"))
    return {
        kind.__name__: kind(work if kind is PlainTorch else host)
        for kind in kinds
        if report.installed(kind.module)
    }


def step_times(
    ours: Ours, peers: Mapping[str, Peer], *, rounds: int, calls: int
) -> tuple[dict[str, Timing], bool]:
    """Seconds a step, and whether our compactions were timed with the steps or added pro rata."""
    contenders = {name: Contender(peer.step, calls=calls) for name, peer in peers.items()}
    # A turn of ours is one period, and so holds one compaction, unless that would take too long.
    whole = ours.period <= max(25, 2 * rounds + 4) * calls
    contenders["ours"] = Contender(ours.step, calls=ours.period if whole else calls)
    before = ours.buffer.stats()["compactions"]
    times = race(contenders, ours.buffer.device, rounds=rounds)
    timed = ours.buffer.stats()["compactions"] - before
    if timed != (rounds + 1 if whole else 0):
        raise RuntimeError(f"{timed} compactions fell in {rounds + 1} turns of {ours.buffer}.")
    if not whole:
        times["ours"] = times["ours"].plus(ours.compaction_seconds / ours.period)
    return times, whole


def compare(report: Report, work: Workload, due: float | None) -> None:
    case = f"{work.envs} envs, batch {work.batch}, state {work.state}, action {work.action}"
    rounds, calls = (2, 5) if report.small else (7, 400 if work.envs < 1000 else 20)
    if report.on_gpu:
        report.skip("the other libraries", "they are compared on the CPU")
        rounds, calls = 2 * rounds + 1, 5 if report.small else 200
    peers = peers_of(report, work, [PlainTorch] if report.on_gpu else [*PRIORITIZED, SB3])
    ours = Ours(work)
    times, whole = step_times(ours, peers, rounds=rounds, calls=calls)

    for name, timing in times.items():
        report.timing(case, name, timing)
    report.figure(case, "one compaction", ours.compaction_seconds * 1e3, "ms")
    how = "timed with the steps" if whole else "added pro rata"
    report.figure(case, f"compactions, {how}, every", ours.period, "steps")
    speedups = {name: timing.median / times["ours"].median for name, timing in times.items()}
    if prioritized := [speedups[kind.__name__] for kind in PRIORITIZED if kind.__name__ in peers]:
        label = "speed-up over the fastest prioritized peer"
        report.figure(case, label, min(prioritized), "x", at_least(due) if due else None)
    if "SB3" in speedups:
        report.figure(case, "speed-up over SB3, uniform", speedups["SB3"], "x", at_least(1))
    if "PlainTorch" in speedups:
        report.figure(case, "speed-up over plain torch", speedups["PlainTorch"], "x", at_least(5))
