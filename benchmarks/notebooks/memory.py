"""The memory notebook's measurements: host bytes for each transition that a buffer really holds."""

from __future__ import annotations

import gc
import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import replaycompact as rc

from .. import compression
from ..compression import Filled
from ..harness import Report, footprint
from ..workloads import recordings
from ..workloads.peers import ALPHA, BETA
from ..workloads.recordings import Recording
from ..workloads.steps import Step, Workload

DEFAULT, RING, TIGHT = "ours, default", "ours, ring", "ours, ring, tight pool"
SB3, CPPRB, TORCHRL, EXTRA = "SB3", "cpprb", "TorchRL", compression.PEER
_MODULES = {SB3: "stable_baselines3", CPPRB: "cpprb", TORCHRL: "torchrl"}
_CPU = torch.device("cpu")
_RESULTS = Path(__file__).parents[1] / "results/cpu/compression.json"

Sizes = dict[str, float]  # by contender
Maker = Callable[[int], Filled]  # from the capacity for each env


class Episodes(NamedTuple):
    """One episode of each env, as `[steps, envs, ...]`, to be played in a loop."""

    fields: tuple[np.ndarray, ...]

    @classmethod
    def made_up(cls, envs: int, steps: int, floats: int, actions: int) -> Episodes:
        made = Workload(0, envs, 0, floats, actions, _CPU).transitions(steps + 1, envs)
        ends = (torch.arange(steps) == steps - 1)[:, None].repeat(1, envs)
        step = Step(made.obs[:-1], made.action[:-1], made.reward[:-1], made.obs[1:], ends)
        return cls(tuple(field.numpy() for field in step))

    def halved(self) -> Episodes:
        obs, action, reward, next_obs, done = self.fields
        return Episodes((obs.astype(np.float16), action, reward, next_obs.astype(np.float16), done))

    def step(self, t: int) -> tuple[np.ndarray, ...]:
        return tuple(field[t % len(field)] for field in self.fields)


def vectors(report: Report, play: Episodes, slots: int) -> dict[str, Sizes]:
    """Every contender, with and without each of the two savings."""
    found = {}
    for precision, given in (("float32", play), ("float16", play.halved())):
        for once in (False, True):
            makers = _ours(play, int(once), storage_dtypes={"obs": getattr(torch, precision)})
            makers[SB3] = partial(_sb3, play=given, once=once)
            makers[CPPRB] = partial(_cpprb, play=given, once=once)
            makers[TORCHRL] = partial(_torchrl, play=given, once=once)
            setting = f"{precision}, {'each observation once' if once else 'obs and next_obs'}"
            found[setting] = _sizes(report, makers, slots)
    return found


def games(report: Report, steps: int) -> dict[str, Callable[[], Recording]]:
    if report.small or not all(map(report.installed, ("ale_py", "cv2", "stable_baselines3"))):
        return {"drawn sprites": partial(recordings.drawn, steps)}
    return {game: partial(recordings.atari, game, steps) for game in compression.GAMES}


def frames(report: Report, play: Recording, slots: int) -> dict[str, Sizes]:
    """Stacks of four frames, uncompressed, at each degree of sharing."""
    peers: dict[str, Maker] = {
        CPPRB: partial(compression.cpprb_of, play=play, device=_CPU),
        TORCHRL: partial(_torchrl_frames, play=play),
    }
    settings = {
        "obs and next_obs": _ours(play, 0) | {SB3: partial(_sb3, play=play, once=False)},
        "each stack once": _ours(play, 1) | {SB3: partial(_sb3, play=play, once=True)},
        "each frame once": _ours(play, 4) | peers,
    }
    return {setting: _sizes(report, makers, slots) for setting, makers in settings.items()}


def compressed(report: Report, play: Recording, slots: int) -> Sizes:
    """Our default policy and TorchRL, which the committed results lack."""
    make = partial(_buffer, play=play, frames=rc.SharedFrames(4, compress=True))
    found = _sizes(report, {DEFAULT: make}, slots, laps=3)
    peer = not report.small and all(map(report.installed, ("torchrl", "zstd")))
    if peer and (overhead := _torchrl_overhead()) is not None:
        # Each frame is compressed alone, and slowly, so an even sample stands for them all.
        zstd, newest = import_module("zstd"), play.frames[play.stacks[::100, 1, -1]]
        packed = [len(zstd.compress(frame.tobytes(), 22, 1)) for frame in newest]
        found[TORCHRL] = overhead + float(np.mean(packed))
    return found


def committed() -> dict[str, Sizes]:
    """By game, what `python -m benchmarks compression` saved: our ring and the peer's smallest."""
    cases = json.loads(_RESULTS.read_text())["cases"]
    names = {RING: compression.OURS, EXTRA: compression.SMALLEST}
    return {
        game: {
            name: cases[f"{game}, 20,000 slots"]["figures"][f"{saved}: {compression.BYTES}"][
                "value"
            ]
            for name, saved in names.items()
        }
        for game in compression.GAMES
    }


def _sizes(report: Report, makers: Mapping[str, Maker], slots: int, laps: int = 2) -> Sizes:
    found = {}
    for name, make in makers.items():
        peer = name in _MODULES
        if peer and not report.installed(_MODULES[name]):
            continue
        # A peer stays as full as its first lap leaves it.
        if (size := _measure(make, slots, 1 if peer else laps)) is None:
            report.skip("host memory", "this system has no high-water mark that can be reset")
        else:
            found[name] = size
    return found


def _measure(make: Maker, slots: int, laps: int) -> float | None:
    _filled(make, min(slots, 64), laps)  # compiled code and imports are not the buffer's memory
    gc.collect()
    gc.freeze()  # or each of the probe's collections walks all of torch
    made: list[tuple[Filled, float]] = []
    resident = footprint(lambda: made.append(_filled(make, slots, laps)), lambda _: None, _CPU)
    if resident is None:
        return None
    [(buffer, held)] = made
    return max(resident, buffer.nbytes()) / held


def _filled(make: Maker, slots: int, laps: int) -> tuple[Filled, float]:
    """A buffer, and the transitions it held: at the end of one lap, or on average in the last."""
    buffer, total = make(slots), 0
    for step in range(slots * laps):
        buffer.add()
        if laps > 1 and step >= slots * (laps - 1):
            total += buffer.rows()
    return buffer, total / slots if laps > 1 else buffer.rows()


def _ours(play: Episodes | Recording, stack: int, **options: Any) -> dict[str, Maker]:
    """With a `stack` of 0, nothing is shared."""
    make = partial(_buffer, play=play, frames=rc.SharedFrames(stack) if stack else None, **options)
    makers: dict[str, Maker] = {DEFAULT: make, RING: partial(make, retention=rc.KeepNewest())}
    if stack:
        tight = rc.SharedFrames(stack, frames_per_row=1)
        makers[TIGHT] = partial(make, retention=rc.KeepNewest(), frames=tight)
    return makers


def _buffer(slots: int, play: Episodes | Recording, **options: Any) -> Filled:
    """Errors are independent, which scatters what stays and so costs the most frames."""
    envs, steps, rng = len(play.step(0)[0]), map(play.step, count()), np.random.default_rng(0)
    buffer = rc.ReplayBuffer(slots * envs, num_envs=envs, device=_CPU, seed=0, **options)

    def add() -> None:
        obs, action, reward, next_obs, done = next(steps)
        buffer.add(obs, action, reward, next_obs, done, td_error=rng.lognormal(size=envs))

    return Filled(add, buffer.sample, lambda: buffer.nbytes, buffer.__len__)


def _sb3(slots: int, play: Episodes | Recording, once: bool) -> Filled:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    obs, action, *_ = play.step(0)
    envs, steps = len(obs), map(play.step, count())
    buffer = ReplayBuffer(
        slots * envs,
        Box(0, 1, obs.shape[1:], obs.dtype.type),
        Box(0, 1, action.shape[1:] or (1,), action.dtype.type),
        _CPU,
        envs,
        optimize_memory_usage=once,
        handle_timeout_termination=False,
    )

    def add() -> None:
        obs, action, reward, next_obs, done = next(steps)
        buffer.add(obs, next_obs, action, reward, done, [])

    return Filled(add, buffer.sample, lambda: 0, lambda: buffer.size() * envs)


def _by_episode(slots: int, play: Episodes, write: Callable[..., object]) -> Callable[[], None]:
    """An `add` that writes each env's episode as it ends: sharing needs an env's steps in order."""
    length, steps = min(slots, len(play.fields[0])), count(1)

    def add() -> None:
        if next(steps) % length == 0:
            for env in range(play.fields[0].shape[1]):
                write(*(field[:length, env] for field in play.fields))

    return add


def _cpprb(slots: int, play: Episodes, once: bool) -> Filled:
    from cpprb import PrioritizedReplayBuffer

    step = dict(zip(Step._fields, play.step(0), strict=True))
    fields = {
        name: {"shape": field.shape[1:] or 1, "dtype": field.dtype}
        for name, field in step.items()
        if not (once and name == "next_obs")
    }
    buffer = PrioritizedReplayBuffer(
        slots * len(step["obs"]), fields, next_of="obs" if once else None
    )

    def write(*episode: np.ndarray) -> None:
        buffer.add(**dict(zip(Step._fields, episode, strict=True)))
        buffer.on_episode_end()

    return Filled(_by_episode(slots, play, write), buffer.sample, lambda: 0, buffer.get_stored_size)


def _torchrl_buffer(capacity: int) -> tuple[Any, Callable[..., object]]:
    """A prioritized buffer, and a function that writes arrays to it by name."""
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=LazyTensorStorage(capacity))
    return buffer, lambda **fields: buffer.extend(TensorDict(fields, [len(fields["action"])]))


def _torchrl(slots: int, play: Episodes, once: bool) -> Filled:
    buffer, extend = _torchrl_buffer(slots * len(play.step(0)[0]))

    def write(*episode: np.ndarray) -> None:
        fields = dict(zip(Step._fields, episode, strict=True))
        extend(**{name: a for name, a in fields.items() if not (once and name == "next_obs")})

    return Filled(_by_episode(slots, play, write), buffer.sample, lambda: 0, buffer.__len__)


def _torchrl_frames(slots: int, play: Recording) -> Filled:
    """Each step's newest frame alone."""
    (buffer, extend), steps = _torchrl_buffer(slots), count()

    def add() -> None:
        if (start := next(steps)) % 100 == 0:
            at = slice(start, min(start + 100, slots))
            frame = play.frames[play.stacks[at, 1, -1]]
            extend(frame=frame, action=play.action[at], reward=play.reward[at], done=play.done[at])

    return Filled(add, buffer.sample, lambda: 0, buffer.__len__)


@cache
def _torchrl_overhead() -> float | None:
    """What `CompressedListStorage` takes for a frame that shrinks to one byte.

    These are small Python objects, so it takes many for resident memory to tell their size.
    """
    from torchrl.data import CompressedListStorage

    def pack(_: torch.Tensor) -> torch.Tensor:
        return torch.frombuffer(bytearray(1), dtype=torch.uint8)

    def make(slots: int) -> Filled:
        storage, steps = CompressedListStorage(slots, compression_fn=pack), count()
        frame = torch.zeros(recordings.SIDE, recordings.SIDE, dtype=torch.uint8)
        return Filled(
            lambda: storage.set(next(steps), frame), storage.get, lambda: 0, lambda: slots
        )

    return _measure(make, 100_000, 1)
