"""Shared frames on real Atari steps, beside SB3's buffer and cpprb's frame compression.

It replays 2,000 steps of random play, from SB3's Atari wrappers and `VecFrameStack`. Ours is
prioritized, and its adds include compactions. cpprb has `next_of` and `stack_compress`,
channel-last stacks, and `on_episode_end()` at each end. Each batch is dropped before the next, so
ours reuses its memory where the peers allocate.

Memory for each slot is what is resident after a lap and a half. Ours touches a frame's memory only
when it needs it, and reserves more. The steady state has independent log-normal errors, and gives
reserved bytes for each row held. A compacting policy keeps the buffer 75% to 100% full, so a row
held costs more than a slot.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

from .harness import Contender, Report, at_least, footprint
from .workloads.atari import Step, channels_first, record

FIRST, LAST = "ours, [4, 84, 84]", "ours, [84, 84, 4]"


class Filled(NamedTuple):
    add: Callable[[], object]  # the recording's next step
    sample: Callable[[int], object]


def ours(rows: int, steps: list[Step], dim: int, device: torch.device) -> Filled:
    frames = rc.SharedFrames(stack=4, dim=dim)
    buffer = rc.ReplayBuffer(rows, frames=frames, retention=rc.KeepTop(), device=device)
    coming = cycle(steps)
    return Filled(lambda: buffer.add(*next(coming)), buffer.sample)


def sb3(cls: Any, rows: int, steps: list[Step], device: torch.device, **options: Any) -> Filled:
    images = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer, coming = cls(rows, images, spaces.Discrete(18), device, **options), cycle(steps)

    def add() -> None:
        obs, action, reward, next_obs, done = next(coming)
        # As VecTransposeImage hands them over.
        obs, next_obs = obs.transpose(0, 3, 1, 2), next_obs.transpose(0, 3, 1, 2)
        buffer.add(obs, next_obs, action, reward, done, [{}])

    return Filled(add, buffer.sample)


def compressed(kind: str, rows: int, steps: list[Step], device: torch.device) -> Filled:
    """cpprb stacks along the last axis, and must be told of each episode's end."""
    import cpprb

    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {"dtype": np.int64}}
    buffer = getattr(cpprb, kind)(
        rows, fields | {"rew": {}, "done": {}}, next_of="obs", stack_compress="obs"
    )
    coming = cycle(steps)

    def add() -> None:
        obs, action, reward, next_obs, done = next(coming)
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done[0]:
            buffer.on_episode_end()

    def sample(size: int) -> object:
        batch = buffer.sample(size)
        if device.type == "cpu":
            return batch
        return [torch.as_tensor(batch[k], device=device) for k in (*fields, "next_obs")]

    return Filled(add, sample)


def run(report: Report) -> None:
    rows, length = (200, 100) if report.small else (16_000, 2000)
    # Breakout has short episodes. In Seaquest something always moves, so no frame comes free.
    for game in ("Breakout", "Seaquest")[: 1 if report.small else 2]:
        steps = record(game, length)
        turned, ends = channels_first(steps), sum(step.done[0] for step in steps)
        still = [np.array_equal(*step.next_obs[0, -2:]) for step in turned]
        report.figure(game, "episode length", len(steps) / ends, "steps")
        report.figure(game, "frames that repeat the one before", 100 * np.mean(still), "%")
        if game == "Breakout":
            speed_and_size(report, f"{game}, {rows:,} slots", rows, steps, turned)
        rows_held(report, game, rows * 3 // 8, turned)


def speed_and_size(
    report: Report, case: str, rows: int, steps: list[Step], turned: list[Step]
) -> None:
    device = report.device
    halved = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    adapted = {"frames": {"stack": 4}, "retention": rc.KeepTop()}
    makers: dict[str, Callable[[int], Filled]] = {
        FIRST: lambda n: ours(n, turned, 0, device),
        LAST: lambda n: ours(n, steps, -1, device),
        "ours, SB3 adapter": lambda n: sb3(Unwatched, n, steps, device, **adapted),
        "SB3": lambda n: sb3(ReplayBuffer, n, steps, device),
        "SB3, optimize_memory_usage": lambda n: sb3(ReplayBuffer, n, steps, device, **halved),
    }
    if report.installed("cpprb"):
        makers["cpprb, uniform"] = lambda n: compressed("ReplayBuffer", n, steps, device)
        makers["cpprb, prioritized"] = lambda n: compressed(
            "PrioritizedReplayBuffer", n, steps, device
        )

    buffers: dict[str, Filled] = {}

    def fill(name: str, size: int) -> None:
        buffers[name] = buffer = makers[name](size)
        # Past the first compactions, so that their scratch counts too.
        for _ in range(size * 3 // 2):
            buffer.add()

    for name in makers:
        fill(name, 64)  # compiled code is not the buffer's memory
        buffers.pop(name).sample(1)
        place = device if name.startswith("ours") else torch.device("cpu")
        if (held := footprint(partial(fill, name, rows), lambda _: None, place)) is None:
            fill(name, rows)
        else:
            report.figure(case, f"{name}: memory for each slot", held / rows, "bytes")

    rounds = 2 if report.small else 15
    for size in (32, 512):
        label, calls = f"{case}, batch {size}", 1 if report.small else max(1024 // size, 2)
        draws = {
            name: Contender(partial(b.sample, size), calls=calls) for name, b in buffers.items()
        }
        compare(report, label, draws, rounds, judged=True)
    # A turn spans a compaction, which ours makes once in a quarter of the slots.
    adds = {name: Contender(b.add, calls=rows // 4) for name, b in buffers.items()}
    compare(report, f"{case}, add", adds, min(rounds, 3), judged=False)


class Unwatched(PrioritizedReplayBuffer):
    def _warn_unanswered(self) -> None:
        """No agent trains here."""


def compare(
    report: Report, case: str, contenders: dict[str, Contender], rounds: int, *, judged: bool
) -> None:
    times = {name: t.median for name, t in report.race(case, contenders, rounds=rounds).items()}
    best = min(time for name, time in times.items() if not name.startswith("ours"))
    for name, time in times.items():
        if name.startswith("ours"):
            target = at_least(1) if judged else None
            report.figure(case, f"{name}: speed-up over the fastest peer", best / time, "x", target)


def rows_held(report: Report, game: str, rows: int, steps: list[Step]) -> None:
    """Over two more passes of a full buffer, with heavy-tailed errors that are independent.

    That scatters the survivors most. The unshared twin needs no pixels to count its rows.
    """
    policies = [(rc.KeepTop(), 1), (rc.KeepTop(), 3), (rc.KeepRandom(), 1), (rc.KeepNewest(), 1)]
    for retention, n_step in policies[: 1 if report.small else None]:
        options: dict[str, Any] = {"retention": retention, "n_step": n_step, "seed": 0}
        shared = rc.ReplayBuffer(rows, frames=rc.SharedFrames(stack=4), **options)
        plain, sizes = rc.ReplayBuffer(rows, **options), []
        errors = np.random.default_rng(0).lognormal(size=(3 * rows, 1))
        for count, (step, error) in enumerate(
            zip(islice(cycle(steps), 3 * rows), errors, strict=True)
        ):
            shared.add(*step, td_error=error)
            plain.add(*step._replace(obs=step.action, next_obs=step.action), td_error=error)
            if count >= rows and count % 10 == 0:
                sizes.append((len(shared), len(plain)))
        held, unshared = np.mean(sizes, 0)
        name = f"{type(retention).__name__}, n_step {n_step}"
        label = f"{game}, {rows:,} slots, steady state"
        report.figure(
            label, f"{name}: rows held, of unshared", 100 * held / unshared, "%", at_least(90)
        )
        report.figure(label, f"{name}: memory for each row held", shared.nbytes / held, "bytes")
