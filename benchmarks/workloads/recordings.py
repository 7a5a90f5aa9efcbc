"""Long runs of stacked frames, held with each frame once: from Atari, from a file, or drawn."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

SIDE, STACK = 84, 4


class Recording(NamedTuple):
    """Whole episodes of one env, so that they can be played in a loop."""

    frames: np.ndarray  # uint8 `[frames, 84, 84]`
    stacks: np.ndarray  # `[steps, 2, 4]`: which of them make up `obs` and `next_obs`
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray

    def step(self, t: int) -> tuple[np.ndarray, ...]:
        """The arguments of `rc.ReplayBuffer.add`, with `[1, 4, 84, 84]` stacks."""
        at = slice(t := t % len(self.done), t + 1)
        obs, after = self.frames[self.stacks[t, :, None]]
        return obs, self.action[at], self.reward[at], after, self.done[at]


def atari(game: str, least: int) -> Recording:
    """Random play. It is kept in the temporary folder, since recording takes minutes."""
    path = Path(tempfile.gettempdir(), "replaycompact-atari", f"{game}-{least}.npz")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.npz")
        np.savez_compressed(draft, **_play(game, least)._asdict())
        draft.replace(path)
    with np.load(path) as arrays:
        return Recording(**arrays)


def _play(game: str, least: int) -> Recording:
    from .atari import record

    steps, numbers = record(game, least), dict[bytes, int]()
    stacks = [
        [
            [numbers.setdefault(side[0, :, :, j].tobytes(), len(numbers)) for j in range(STACK)]
            for side in (step.obs, step.next_obs)
        ]
        for step in steps
    ]
    frames = np.frombuffer(b"".join(numbers), np.uint8).reshape(-1, SIDE, SIDE)
    action, reward, done = (np.concatenate([step[i] for step in steps]) for i in (1, 2, 4))
    return Recording(frames, np.array(stacks), action, reward, done)


def drawn(steps: int) -> Recording:
    """Sprites that wander over a fixed background, for a machine without the Atari games."""
    rng = np.random.default_rng(0)
    frames = np.tile(rng.integers(256, size=(SIDE, SIDE), dtype=np.uint8), (steps + STACK, 1, 1))
    walks = rng.integers(-2, 3, (len(frames), 8, 2)).cumsum(0) + rng.integers(SIDE, size=(8, 2))
    time, side = np.arange(len(frames))[:, None, None], np.arange(5)
    for shade, (y, x) in enumerate(walks.transpose(1, 2, 0)[..., None, None] % (SIDE - 5)):
        frames[time, y + side[:, None], x + side] = 30 * shade
    return _in_order(frames)


def noise(steps: int) -> Recording:
    shape = steps + STACK, SIDE, SIDE
    return _in_order(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def _in_order(frames: np.ndarray) -> Recording:
    time = np.arange(len(frames) - STACK)
    stacks = time[:, None, None] + np.arange(2)[:, None] + np.arange(STACK)
    return Recording(frames, stacks, time % 4, np.zeros(len(time), np.float32), time == time[-1])
