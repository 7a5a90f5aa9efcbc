"""Slices beside TorchRL's, and hindsight and draw-time returns beside Stable-Baselines3's.

Each buffer has a million steps of 17 floats and an action of 6. Ours draws by priority, as a ring
and after three compactions by whole episodes. Both sides serve the same fields, and theirs draw
uniformly. TorchRL may cache its episodes, except where a step is added before each draw, since it
must then find them again. Hindsight's times include a sparse `compute_reward`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

import replaycompact as rc

from .harness import Contender, Report, at_least, at_most

BATCH, STATE, ACTION, GOAL = 256, 17, 6, 3
_PIECE = 2**14  # steps that are written at once


def run(report: Report) -> None:
    rows = 4000 if report.small else 1_000_000
    slices(report, rows)
    returns(report, rows)
    hindsight(report, rows)
    memory(report)


def episodes(rows: int, length: int, goals: bool = False) -> dict[str, Any]:
    """`[rows, ...]` random steps of one env, named as the arguments of `add` are."""

    def observations() -> Any:
        sizes = {"observation": STATE, "achieved_goal": GOAL, "desired_goal": GOAL}
        if goals:
            return {name: torch.rand(rows, size) for name, size in sizes.items()}
        return torch.rand(rows, STATE)

    return {
        "obs": observations(),
        "action": torch.rand(rows, ACTION),
        "reward": torch.rand(rows),
        "next_obs": observations(),
        "terminated": torch.arange(rows) % length == length - 1,
    }


def filled(report: Report, steps: dict[str, Any]) -> Iterator[tuple[str, rc.ReplayBuffer]]:
    """A full ring, and a buffer whose episodes three compactions have moved about."""
    rows = len(steps["reward"])
    policies = {
        "ring": (rc.KeepNewest(), rows),
        "compacted": (rc.KeepTop(run="episode"), 1.7 * rows),
    }
    for name, (policy, total) in policies.items():
        buffer = rc.ReplayBuffer(rows, device=report.device, retention=policy, seed=0)
        for part in (torch.arange(int(total)) % rows).split(_PIECE):
            piece = tree_map(lambda values: values[None, part], steps)  # noqa: B023
            buffer.extend(**piece, td_error=torch.randn(1, len(part)))
        yield name, buffer


def timed(report: Report, case: str, runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    rounds, calls = (2, 2) if report.small else (11, 100)
    contenders = {
        name: Contender(run, calls=min(calls, 20) if name in ("SB3", "TorchRL") else calls)
        for name, run in runs.items()
    }
    times = report.race(case, contenders, rounds=rounds)
    return {name: timing.median for name, timing in times.items()}


def slices(report: Report, rows: int) -> None:
    """Both sides serve the same four fields. Nothing is written, so TorchRL's cache holds."""
    if not report.installed("torchrl"):
        return
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    steps, fields = episodes(rows, 500), ("obs", "action", "reward", "terminated")
    buffers, storage = dict(filled(report, steps)), LazyTensorStorage(rows, device=report.device)
    ReplayBuffer(storage=storage).extend(TensorDict({n: steps[n] for n in fields}, [rows]))
    settings: dict[str, dict[str, Any]] = {"cached": {"cache_values": True}}
    if not report.small:  # compiling takes a minute
        settings["cached and compiled"] = {"cache_values": True, "compile": {"dynamic": False}}
    for count, length in [(256, 4), (16, 64)]:
        runs: dict[str, Callable[[], object]] = {}
        for name, options in settings.items():
            sampler = SliceSampler(
                slice_len=length, end_key="terminated", truncated_key=None, init_key=None, **options
            )
            theirs = ReplayBuffer(storage=storage, sampler=sampler, batch_size=count * length)
            runs[f"TorchRL, {name}"] = theirs.sample
        for name, buffer in buffers.items():
            runs[name] = partial(rc.Slices(buffer, length, fields=fields).sample, count)
        times = timed(report, case := f"slices, {count} x {length}", runs)
        best = min(seconds for name, seconds in times.items() if name not in buffers)
        for name in buffers:
            report.figure(case, f"{name}: speed-up", best / times[name], "x", at_least(5))

    # An online agent writes between draws, and TorchRL then finds its episodes again.
    sampler = SliceSampler(slice_len=4, end_key="terminated", truncated_key=None, init_key=None)
    theirs = ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH * 4)
    step = tree_map(lambda values: values[:1], steps)
    row, ours = TensorDict({n: step[n] for n in fields}, [1]), buffers["ring"]
    draw = rc.Slices(ours, 4, fields=fields).sample

    def add_and_draw() -> None:
        ours.add(**step)
        draw(BATCH)

    runs = {"TorchRL": lambda: (theirs.extend(row), theirs.sample()), "ring": add_and_draw}
    times = timed(report, case := "add a step, then 256 x 4", runs)
    report.figure(case, "ring: speed-up", times["TorchRL"] / times["ring"])


def returns(report: Report, rows: int) -> None:
    steps, theirs = episodes(rows, 500), None
    if report.installed("stable_baselines3"):
        from stable_baselines3.common.buffers import NStepReplayBuffer

        theirs = NStepReplayBuffer(rows, _box(STATE), _box(ACTION), report.device, n_steps=10)
        _copy_into(theirs, steps)
    buffers = dict(filled(report, steps))
    against_plain(report, "returns, n = 10", buffers, lambda b: rc.Returns(b, 10, 0.99), theirs)


def sparse_reward(achieved: Tensor, desired: Tensor, rows: rc.Batch) -> Tensor:
    return -(torch.linalg.vector_norm(achieved - desired, dim=1) > 0.05).float()


class _GoalEnv:
    """As much of a vector env as SB3's buffer uses, with `sparse_reward` in NumPy."""

    def env_method(self, name: str, achieved: Any, desired: Any, *_: Any, **__: Any) -> list[Any]:
        return [-(np.linalg.norm(achieved - desired, axis=1) > 0.05).astype(np.float32)]


def hindsight(report: Report, rows: int) -> None:
    steps, theirs = episodes(rows, 50, goals=True), None
    if report.installed("stable_baselines3"):
        from gymnasium.spaces import Dict
        from stable_baselines3 import HerReplayBuffer

        space = Dict({name: _box(values.shape[1]) for name, values in steps["obs"].items()})
        env: Any = _GoalEnv()
        theirs = HerReplayBuffer(rows, space, _box(ACTION), env, report.device)
        _copy_into(theirs, steps)
        theirs.ep_start[:, 0], theirs.ep_length[:] = np.arange(rows) // 50 * 50, 50
    buffers = dict(filled(report, steps))
    against_plain(report, "hindsight", buffers, lambda b: rc.Hindsight(b, sparse_reward), theirs)

    def first_draw(buffer: rc.ReplayBuffer) -> None:
        rc.Hindsight(buffer, sparse_reward).sample(BATCH)

    first_draws = {name: Contender(partial(first_draw, buffer)) for name, buffer in buffers.items()}
    report.race(
        "hindsight, a draw that builds its index", first_draws, rounds=2 if report.small else 5
    )


def against_plain(
    report: Report,
    case: str,
    buffers: dict[str, rc.ReplayBuffer],
    make: Callable[[rc.ReplayBuffer], Any],
    theirs: Any,
) -> None:
    runs: dict[str, Callable[[], object]] = {}
    for name, buffer in buffers.items():
        runs[f"{name}, plain sample"] = partial(buffer.sample, BATCH)
        runs[name] = partial(make(buffer).sample, BATCH)
    if theirs is not None:
        runs["SB3"] = partial(theirs.sample, BATCH)
    times = timed(report, case, runs)
    for name in buffers:
        ratio = times[name] / times[f"{name}, plain sample"]
        report.figure(case, f"{name}: time over a plain sample", ratio, "x", at_most(3))
        if theirs is not None:
            report.figure(case, f"{name}: speed-up over SB3", times["SB3"] / times[name])


def _box(size: int) -> Any:
    from gymnasium.spaces import Box

    return Box(0, 1, (size,))


def _copy_into(theirs: Any, steps: dict[str, Any]) -> None:
    """Fill one of SB3's buffers at once, as a million calls of its `add` would."""
    arrays = {
        "obs": theirs.observations,
        "action": theirs.actions,
        "reward": theirs.rewards,
        "next_obs": theirs.next_observations,
        "terminated": theirs.dones,
    }
    tree_map(lambda values, array: np.copyto(array[:, 0], values.numpy()), steps, arrays)
    theirs.full = True


def memory(report: Report) -> None:
    """Everything that a buffer of images holds, once a lap and a half of steps has filled it."""
    rows, length = (200, 50) if report.small else (20_000, 500)
    buffer = rc.ReplayBuffer(
        rows, device=report.device, retention=rc.KeepNewest(), frames=rc.SharedFrames(stack=1)
    )
    for _ in range(rows * 3 // 2 // length):
        images = torch.randint(256, (length + 1, 64, 64, 3), dtype=torch.uint8)
        steps = episodes(length, length) | {"obs": images[:-1], "next_obs": images[1:]}
        buffer.extend(**tree_map(lambda values: values[None], steps))
    rc.Slices(buffer, length // 10).sample(16)
    raw = sum(steps[name][0].nbytes for name in ("obs", "action", "reward", "terminated"))
    ratio = buffer.nbytes / len(buffer) / raw
    report.figure("64 x 64 x 3 images", "a slot over one raw step", ratio, "x", at_most(1.25))
