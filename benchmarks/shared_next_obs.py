"""`SharedFrames(stack=1)` at a GPU simulator's size, beside a buffer that stores `next_obs` too."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial

import torch

import replaycompact as rc

from .harness import Contender, Report, at_least, at_most

SHARED, PLAIN = "shared", "unshared"
_EPISODE = 200  # steps, on average


class Loop:
    """A buffer, and envs that go round three observations, so that making steps takes no time."""

    def __init__(
        self, name: str, shape: tuple[int, int, int], device: torch.device, policy: rc.Retention
    ) -> None:
        self.envs, self.slots, floats = shape
        self.buffer = rc.ReplayBuffer(
            self.envs * self.slots,
            num_envs=self.envs,
            device=device,
            retention=policy,
            frames=rc.SharedFrames(stack=1) if name == SHARED else None,
            seed=0,
        )
        generator = torch.Generator(device).manual_seed(0)
        self.random = partial(torch.rand, generator=generator, device=device)
        self.obs, self.steps = self.random(3, self.envs, floats).unbind(), 0
        self.action, self.reward = self.random(self.envs, 12), self.random(self.envs)
        self.done, self.errors = self.reward < 0, self.random(1)
        self.turn = self.slots // 4  # the steps from one compaction to the next

    def add(self) -> None:
        obs, after = self.obs[self.steps % 3], self.obs[(self.steps + 1) % 3]
        self.buffer.add(obs, self.action, self.reward, after, self.done)
        self.steps += 1

    def step(self) -> None:
        self.add()
        self.buffer.update_priorities(self.buffer.sample(len(self.errors)).key, self.errors)

    def begin_turn(self, batch: int) -> None:
        """Reset a turn's share of the envs: their next `obs` is not their last `next_obs`."""
        self.obs[self.steps % 3][:, 0] += self.random(self.envs) < self.turn / _EPISODE
        self.errors = self.random(batch)

    def fill(self, turns: int) -> None:
        """Errors are independent, which scatters the rows that stay and so costs most frames."""
        for _ in range(turns):
            self.begin_turn(self.envs * self.turn)
            for _ in range(self.turn):
                self.add()
            drawn = self.buffer.sample(len(self.errors), fields=("reward",))
            self.buffer.update_priorities(drawn.key, self.errors)


def pair(report: Report, shape: tuple[int, int, int], policy: rc.Retention) -> dict[str, Loop]:
    return {name: Loop(name, shape, report.device, policy) for name in (SHARED, PLAIN)}


def label(shape: tuple[int, int, int], policy: rc.Retention) -> str:
    return f"{shape[0]:,} envs, {shape[1]} slots, {shape[2]:,} floats, {type(policy).__name__}"


def compare(report: Report, case: str, contenders: dict[str, Contender], most: float) -> None:
    times = report.race(case, contenders, rounds=2 if report.small else 7)
    ratio = times[SHARED].median / times[PLAIN].median
    report.figure(case, "time, over unshared", ratio, "x", at_most(most))


def memory(report: Report, shape: tuple[int, int, int]) -> None:
    loops = pair(report, shape, policy := rc.KeepTop())
    for name, loop in loops.items():
        loop.step()
        report.figure(label(shape, policy), f"{name}: memory", loop.buffer.nbytes / 1e6, "MB")
    ratio = loops[SHARED].buffer.nbytes / loops[PLAIN].buffer.nbytes
    report.figure(label(shape, policy), "memory, over unshared", ratio, "x", at_most(0.6))


def steps(report: Report, case: str, loops: dict[str, Loop], batch: int) -> None:
    """A turn spans a compaction, so its cost is in the figure."""
    turns = {
        name: Contender(loop.step, partial(loop.begin_turn, batch), loop.turn)
        for name, loop in loops.items()
    }
    compare(report, f"{case}: add, sample {batch:,} and update", turns, 1.3)


def compaction(report: Report, case: str, loops: dict[str, Loop]) -> None:
    turns = {
        name: Contender(
            partial(loop.buffer.compact, 3 * loop.turn * loop.envs), partial(loop.fill, 1)
        )
        for name, loop in loops.items()
    }
    compare(report, f"{case}: a compaction", turns, 3)


def waits(report: Report, case: str, loop: Loop, batch: int) -> None:
    """Nothing else waits in this loop, so the host runs as far ahead of the GPU as it can."""
    codec, rooms = loop.buffer._store.codec, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(8):
                loop.begin_turn(batch)
                for _ in range(loop.turn):
                    loop.step()
                    rooms.append(codec.pool.room.sum())  # type: ignore[union-attr]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    count = sum("called a synchronizing" in str(each.message) for each in caught)
    sweeps = int((torch.stack(rooms).diff() > 0).sum())
    report.figure(case, "waits for each compaction or sweep", count / sweeps, "waits", at_most(1))


def extend(report: Report, shape: tuple[int, int, int]) -> None:
    """A rollout of half the slots, into an empty buffer."""
    loops, (envs, slots, floats) = pair(report, shape, policy := rc.KeepTop()), shape
    random, count = loops[SHARED].random, slots // 2
    obs, reward = random(envs, count + 1, floats), random(envs, count)
    rollout = obs[:, :-1], random(envs, count, 12), reward, obs[:, 1:], reward < 0
    singly = list(zip(*[field.unbind(1) for field in rollout], strict=True))

    def add_each() -> None:
        for step in singly:
            loops[SHARED].buffer.add(*step)

    def turn(name: str, call: Callable[[], None] | None = None) -> Contender:
        buffer = loops[name].buffer
        return Contender(call or partial(buffer.extend, *rollout), partial(buffer.compact, 0))

    case = f"{label(shape, policy)}: extend by {count} steps"
    turns = {SHARED: turn(SHARED), PLAIN: turn(PLAIN), "shared, by add": turn(SHARED, add_each)}
    times = report.race(case, turns, rounds=2 if report.small else 7)
    ours = times[SHARED].median
    report.figure(case, "time, over unshared", ours / times[PLAIN].median)
    report.figure(
        case, "speed-up over add", times["shared, by add"].median / ours, "x", at_least(3)
    )


def run(report: Report) -> None:
    envs, slots, floats = (8, 64, 64) if report.small else (4096, 256, 1024)
    memory(report, (envs, slots, floats))
    # The pair takes 14 GB at full length. A CPU takes no page until it is written, as above.
    shape = envs, slots if report.on_gpu else 64, floats
    for policy in (rc.KeepTop(), rc.KeepNewest()):
        loops, case = pair(report, shape, policy), label(shape, policy)
        for loop in loops.values():
            loop.fill(4)
        for batch in (16,) if report.small else (256, 8192):
            steps(report, case, loops, batch)
        if report.on_gpu:
            waits(report, case, loops[SHARED], batch)
        if isinstance(policy, rc.KeepTop):
            compaction(report, case, loops)
        del loops, loop

    # With short rows, a plain compaction has little to move, and ranking and sweeping stand out.
    shape, policy = (envs, slots, 64), rc.KeepTop()
    loops = pair(report, shape, policy)
    for loop in loops.values():
        loop.fill(4)
    compaction(report, label(shape, policy), loops)
    del loops, loop
    extend(report, (8, slots, 64) if report.small else (16, 1024, 64))
