"""A user's own task and policies, from the command line's words."""

from __future__ import annotations

import pickle
from importlib import import_module

import gymnasium as gym

import replaycompact as rc

from . import envs
from .tasks import CONTINUOUS, DISCRETE, MINATAR, Task

FILLS, LEAST_SLOTS = 20, 8


def task(name: str, rows: int, steps: int | None) -> Task:
    try:
        spaces = envs.make(name).spaces
    except (gym.error.Error, ImportError) as error:
        raise ValueError(
            f"--task is {name!r}, which cannot be made: {error} Pass a Gymnasium id, "
            f"my_module:MyEnv-v0 for one that my_module registers, or {MINATAR}breakout."
        ) from error
    training = DISCRETE if spaces.discrete else CONTINUOUS
    if rows < (least := LEAST_SLOTS * training.envs):
        raise ValueError(
            f"--rows is {rows}, but {training.envs} envs share the buffer. Pass at least {least}."
        )
    least = max(FILLS * rows, 2 * training.warmup * training.envs)
    if steps is not None and steps < least:
        raise ValueError(
            f"--steps is {steps}, too few to learn and to fill {rows} rows {FILLS} times. "
            f"Pass at least {least}, or fewer --rows."
        )
    return Task(name, training, steps or max(least, 50_000))


def policy(spec: str) -> rc.Retention:
    module, _, name = spec.partition(":")
    remedy = (
        "Pass module:name, where name is an rc.Retention, or a class or function that makes one "
        "without arguments."
    )
    if not module or not name:
        raise ValueError(f"--policy is {spec!r}. {remedy}")
    try:
        found = getattr(import_module(module), name)
        made = found() if callable(found) else found
        pickle.dumps(made)  # it has to reach the workers
    except (ImportError, AttributeError, TypeError, pickle.PicklingError) as error:
        raise ValueError(f"--policy is {spec!r}, but: {error}. {remedy}") from error
    if not isinstance(made, rc.Retention):
        raise ValueError(f"--policy is {spec!r}, which gives {made!r}. {remedy}")
    return made


def library_default() -> dict[str, rc.Retention]:
    """Named by its settings, so that saved runs keep their meaning if the default changes."""
    retention = rc.ReplayBuffer(LEAST_SLOTS).retention
    return {repr(retention): retention}
