"""Between an `rc.ReplayBuffer` and the `[slots, envs, ...]` arrays of SB3's own buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from torch.utils._pytree import tree_leaves, tree_map

from ...buffer import ReplayBuffer
from ...core.buffer import intake_of
from ...frames.codec import FrameCodec
from . import resets

_CHUNK_BYTES = 1 << 26


def lengths(replay: ReplayBuffer) -> np.ndarray:
    """The rows in each lane."""
    return intake_of(replay).store.state.lengths.cpu().numpy()


def steps_taken(replay: ReplayBuffer) -> int:
    """The rows that every lane has ever taken."""
    return int(intake_of(replay).store.state.counts.min())


def seed_of(replay: ReplayBuffer) -> int:
    return intake_of(replay).store.seed


def row_bytes(replay: ReplayBuffer) -> int:
    """The size of a row as it is added and served, with whole observations."""
    layout = intake_of(replay).store.layout
    assert layout is not None
    return layout.served.row_bytes


def held_bytes(replay: ReplayBuffer, capacity: int) -> int:
    """The most memory that each of so many rows takes, with its share of any shared frames."""
    store = intake_of(replay).store
    if not isinstance(codec := store.codec, FrameCodec):
        return store.state.row_bytes
    # How well frames will compress is not yet known, so only a limit lowers this.
    share = (codec.frames.max_bytes or math.inf) / capacity
    share = min(share, codec.frames.frames_per_row * codec.pool.frame_bytes)
    return store.state.row_bytes + math.ceil(share)


def zeros(lead: tuple[int, ...], space: Any) -> Any:
    """Arrays for a Box or a Dict of them, or with no space, for one float32 each."""
    if space is None:
        return np.zeros(lead, np.float32)
    if isinstance(space, spaces.Dict):
        return {key: zeros(lead, part) for key, part in space.items()}
    return np.zeros(lead + space.shape, space.dtype)


def settings_of(buffer: Any) -> dict[str, Any]:
    """The constructor's arguments for a buffer like this stock one."""
    if not isinstance(buffer, buffers.ReplayBuffer) or "observations" not in vars(buffer):
        raise TypeError(
            f"buffer is a {type(buffer).__name__}. Pass one of SB3's own: a ReplayBuffer, "
            "DictReplayBuffer, NStepReplayBuffer or HerReplayBuffer."
        )
    names = ["observation_space", "action_space", "device", "n_envs"]
    names += ["optimize_memory_usage", "handle_timeout_termination", "n_steps", "gamma"]
    settings = {name: getattr(buffer, name) for name in names if hasattr(buffer, name)}
    return settings | {"buffer_size": buffer.buffer_size * buffer.n_envs}


def oldest_first(buffer: buffers.ReplayBuffer) -> np.ndarray:
    """The slots that hold its steps."""
    size, shared = buffer.buffer_size, buffer.optimize_memory_usage
    # When both observations share an array, the newest next_obs has replaced the oldest obs.
    return (buffer.pos + np.arange(shared, size)) % size if buffer.full else np.arange(buffer.pos)


def stretches(buffer: buffers.ReplayBuffer) -> Iterator[tuple[Any, ...]]:
    """Its `obs, next_obs, action, reward, done, timeout`, as `[steps, envs, ...]`, oldest first.

    Last comes where the env was reset after the step, as the next observation shows.
    """
    order = oldest_first(buffer)
    step_bytes = 2 * sum(array[0].nbytes for array in tree_leaves(buffer.observations))
    count = max(1, _CHUNK_BYTES // step_bytes)
    for start in range(0, len(order), count):
        slots = order[start : start + count]
        following = pick(buffer.observations, (slots + 1) % buffer.buffer_size)
        shared = buffer.optimize_memory_usage
        next_obs = following if shared else pick(buffer.next_observations, slots)
        pair = (
            [a.reshape(-1, *a.shape[2:]) for a in tree_leaves(o)] for o in (next_obs, following)
        )
        reset = resets.jumped(*pair).reshape(len(slots), -1)
        rest = (buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts)
        yield pick(buffer.observations, slots), next_obs, *pick(rest, slots), reset


def pick(arrays: Any, index: Any) -> Any:
    return tree_map(lambda array: array[index], arrays)
