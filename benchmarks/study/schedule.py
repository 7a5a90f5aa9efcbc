"""Train several cohorts at once, so that one's envs step while another's networks learn."""

from __future__ import annotations

import math
import multiprocessing
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch

import replaycompact as rc

from . import results
from .cohort import Cohort, train_alone, warm_up
from .phases import SEEDS
from .processes import cores, prepare_learner

RUNS_A_WORKER = 2
CPU_COHORT = 10  # the most runs that are left together
# Guesses at the seconds of `Cohort.work` done in a second by each core, until there are records.
FIRST_PACE = {"cuda": 0.55, "cpu": 0.2}


def pace(folder: Path, device: str) -> float:
    """The `Cohort.work` done in a second, by the folder's cohorts on that kind of device."""
    shares = [
        record["schedule"]
        for phase in SEEDS
        for record in results.records(folder, phase)
        if record.get("schedule", {}).get("device") == device
    ]
    if not shares:
        return FIRST_PACE[device] * cores()
    return sum(each["work"] for each in shares) / sum(each["seconds"] for each in shares)


@dataclass
class _Started:
    """`seconds` is its share of the time so far: the cohorts that run at once split it evenly."""

    cohort: Cohort
    seconds: float = 0.0


class Schedule:
    """
    Args:
        deadline: On the `monotonic` clock. No cohort starts if it is predicted to end later.
    """

    def __init__(
        self, folder: Path, device: str, *, at_once: int, graphs: bool, deadline: float = math.inf
    ) -> None:
        self._folder, self._device, self._graphs = folder, device, graphs
        self._at_once, self._deadline = at_once, deadline
        context = multiprocessing.get_context("spawn")
        self._learners = ProcessPoolExecutor(at_once, context, prepare_learner)

    def close(self) -> None:
        self._learners.shutdown(cancel_futures=True)

    def run(self, phase: str, cohorts: Sequence[Cohort]) -> bool:
        """Whether all were trained and saved. One that fails does not stop the others."""
        if self._device == "cpu":  # Large cohorts are no faster there, and would be saved later.
            cohorts = [part for each in cohorts for part in _parts(each)]
        # Turns follow one another, so a cohort with many would be left running alone at the end.
        waiting = [each for each in cohorts if each.runs]
        waiting.sort(key=lambda each: (each.task.turns, each.work), reverse=True)
        if waiting:
            for cohort in waiting[: self._at_once]:
                self._learners.submit(warm_up, cohort.task.env, self._device)
            _compile_kernels(waiting[0])
        running: dict[Future[results.Record], _Started] = {}
        # The pace is not revised on the way: the first cohorts to finish are not typical ones.
        whole, rate, end = True, pace(self._folder, self._device), monotonic()
        while waiting or running:
            if waiting and len(running) < self._at_once:
                cohort = waiting.pop(0)
                later = max(end, monotonic()) + cohort.work / rate
                if later > self._deadline:
                    print(f"{cohort.trial}: not started, since it would be late.", flush=True)
                    whole = False
                else:
                    running[self._start(cohort)], end = _Started(cohort), later
                continue
            before = monotonic()
            finished, _ = wait(running, return_when=FIRST_COMPLETED)
            for each in running.values():
                each.seconds += (monotonic() - before) / len(running)
            for future in finished:
                whole &= self._save(phase, future, running.pop(future))
        return whole

    def _start(self, cohort: Cohort) -> Future[results.Record]:
        # On a CPU the networks take nearly all the time, so more workers would gain nothing.
        wanted = math.ceil(len(cohort.runs) / RUNS_A_WORKER) if self._device == "cuda" else 1
        workers = min(wanted, cores())
        return self._learners.submit(train_alone, cohort, self._device, workers, self._graphs)

    def _save(self, phase: str, future: Future[results.Record], started: _Started) -> bool:
        if error := future.exception():
            print(f"{started.cohort.trial} failed:", file=sys.stderr)
            traceback.print_exception(error)
            return False
        share = {"device": self._device, "work": started.cohort.work, "seconds": started.seconds}
        results.save(self._folder, phase, future.result() | {"schedule": share})
        return True


def _parts(cohort: Cohort) -> list[Cohort]:
    return cohort.by_seed() if len(cohort.runs) > CPU_COHORT else [cohort]


def _compile_kernels(cohort: Cohort) -> None:
    """Once, here, or with a cold cache every worker would compile them for itself."""
    ring = all(isinstance(arm.retention, rc.KeepNewest) for arm in cohort.arms.values())
    buffer = rc.ReplayBuffer(8, retention=rc.KeepNewest() if ring else rc.KeepTop())
    row = torch.zeros(1)
    for _ in range(9):
        buffer.add(row, row, row, row, row.bool())
    buffer.update_priorities(buffer.sample(1).key, row)
