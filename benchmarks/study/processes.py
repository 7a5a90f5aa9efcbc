"""How the study's processes start. Its imports are light, so that it can act before torch loads."""

from __future__ import annotations

import multiprocessing
import os
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext


def worker_context() -> ForkServerContext:
    """Workers are forked from a process that has done their imports and has never used CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.worker", "minatar", "gymnasium.envs.mujoco"])
    return context


def prepare_learner() -> None:
    """Let the workers' imports run beside the learner's own."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.setdefault("MUJOCO_GL", "disable")
    worker_context()
    forkserver.ensure_running()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
