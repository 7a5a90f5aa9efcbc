"""Processes that hold a cohort's envs and buffers.

A message on each one's pipe is the barrier between its half of a turn and the learner's. Waiting on
a pipe takes no CPU, and ends with an error if the process at the other end has died.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from time import process_time
from typing import Any

import torch

from .arms import Arm
from .exchange import Exchange
from .processes import worker_context
from .run import Run
from .tasks import Task


class WorkerError(RuntimeError):
    pass


class Workers:
    """Each takes its first turns, up to the first draw, as soon as it has started."""

    def __init__(
        self, count: int, task: Task, runs: Sequence[tuple[Arm, int]], exchange: Exchange
    ) -> None:
        context, numbered = worker_context(), list(enumerate(runs))
        self._pipes: list[Connection] = []
        self.processes = []
        for i in range(count):
            ours, theirs = context.Pipe()
            arguments = theirs, task, numbered[i::count], exchange, count > 1
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def release(self) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `wait` reports it
                pipe.send_bytes(b"")

    def wait(self) -> list[Any]:
        """Each worker's CPU seconds so far in envs and in buffers, or at the end its records."""
        replies = []
        for pipe, process in zip(self._pipes, self.processes, strict=True):
            try:
                replies.append(pipe.recv())
            except (EOFError, OSError):
                process.join(5)
                raise WorkerError(f"A worker died, with exit code {process.exitcode}.") from None
            if isinstance(replies[-1], WorkerError):
                raise replies[-1]
        return replies

    def close(self) -> None:
        for pipe, process in zip(self._pipes, self.processes, strict=True):
            pipe.close()
            process.kill()
        for process in self.processes:
            process.join()


def _serve(
    pipe: Connection,
    task: Task,
    mine: Sequence[tuple[int, tuple[Arm, int]]],
    exchange: Exchange,
    crowded: bool,
) -> None:
    if crowded:
        os.nice(5)  # a learner that waits for a core leaves the device idle
    torch.set_num_threads(1)
    try:
        shared: dict[str, torch.Tensor] = {}
        for block in exchange.to_learner, exchange.to_workers:
            shared |= block.views(block.shared())
        runs = {
            i: Run(task, arm, seed, {name: each[i] for name, each in shared.items()})
            for i, (arm, seed) in mine
        }
        in_envs = in_buffers = 0.0
        for turn in range(1, task.turns + 1):
            start = process_time()
            for run in runs.values():
                run.step_envs()
            middle = process_time()
            for run in runs.values():
                run.use_buffer()
            in_envs, in_buffers = in_envs + middle - start, in_buffers + process_time() - middle
            if task.training.warmup <= turn < task.turns:
                pipe.send((in_envs, in_buffers))
                pipe.recv_bytes()
        pipe.send({i: run.record() for i, run in runs.items()})
    except KeyboardInterrupt:
        pass
    except Exception:
        with suppress(OSError):  # the learner has gone
            pipe.send(WorkerError(f"A worker failed:\n{traceback.format_exc()}"))
