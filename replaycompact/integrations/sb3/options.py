"""Reading `replay_buffer_kwargs`: policies from plain data, the rows' device, and refusals."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from ...base import checks
from ...frames.options import SharedFrames
from ...priority import LossAdjusted, Proportional, Uniform
from ...retention import KeepAll, KeepNewest, KeepRandom, KeepTop, default_retention
from ...store import memory

NO_HINDSIGHT = "Hindsight replay (HER) has a class of its own. Use PrioritizedHerReplayBuffer."
_HINDSIGHT_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "env"}
# The first of each is the kind of a dict that names none.
_KINDS: dict[str, tuple[type, ...]] = {
    "priority": (Proportional, LossAdjusted, Uniform),
    "retention": (KeepTop, KeepRandom, KeepNewest, KeepAll),
}


def refuse_unknown(unknown: Mapping[str, Any]) -> None:
    if hindsight := sorted(_HINDSIGHT_OPTIONS & unknown.keys()):
        raise ValueError(f"replay_buffer_kwargs has {hindsight}, as for HER. {NO_HINDSIGHT}")
    if unknown:
        raise TypeError(
            f"replay_buffer_kwargs has {dict(unknown)}. Pass only priority, retention, frames, "
            "n_steps, gamma, auto_priorities, storage_device, storage_dtypes, "
            "folder, handle_timeout_termination or seed, and for hindsight, HerReplayBuffer's "
            "options. A policy's settings go inside it, as in "
            "priority={'alpha': 0.7}."
        )


def discount(n_steps: int, gamma: float | None) -> float | None:
    if gamma is None and n_steps > 1:
        raise ValueError(
            f"n_steps is {n_steps}, but gamma is missing, and SB3 does not tell a buffer its "
            "agent's. Add the agent's gamma to replay_buffer_kwargs."
        )
    return None if gamma is None else checks.real("gamma", gamma, 0, 1)


def policy(name: str, value: Any, **defaults: Any) -> Any:
    """The policy that a dict such as `{"kind": "KeepRandom", "recent": 0.1}` stands for.

    It has those `defaults` that its kind takes.
    """
    kinds = {kind.__name__: kind for kind in _KINDS[name]}
    if isinstance(value, str):
        kind = value if value in kinds else next(iter(kinds))
        raise TypeError(
            f"{name} is {value!r}. Pass a dict such as {{'kind': {kind!r}}}, whose kind is one of "
            f"{list(kinds)}, or an object such as rc.{kind}()."
        )
    if value is not None and not isinstance(value, Mapping):
        return value
    if name == "retention" and not value:
        return default_retention(**defaults)
    settings = dict(value or {})
    kind = settings.pop("kind", next(iter(kinds)))
    checks.one_of(f"{name}['kind']", kind, list(kinds))
    known = list(inspect.signature(kinds[kind]).parameters)
    if extra := [key for key in settings if key not in known]:
        raise TypeError(
            f"{name} has {extra}, which {kind} does not take. Pass only {['kind', *known]}."
        )
    return kinds[kind](**{key: defaults[key] for key in known if key in defaults} | settings)


def shared_frames(frames: Any, optimize_memory_usage: bool) -> Any:
    """The frames that a dict such as `{"stack": 4}` stands for, or else that SB3's flag does."""
    if frames is None:
        return SharedFrames(stack=1) if optimize_memory_usage else None
    if not isinstance(frames, Mapping):
        return frames
    known = list(inspect.signature(SharedFrames).parameters)
    if "stack" not in frames or frames.keys() - known:
        raise TypeError(f"frames is {frames!r}. Pass 'stack', and any of {known[1:]}.")
    return SharedFrames(**frames)


def images(space: spaces.Space) -> dict[str, tuple[int, ...]]:
    """The shape of each image in an observation, by its key in a Dict space."""
    parts: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    return {key: part.shape for key, part in parts.items() if is_image_space(part)}


def warn_of_wrong_dim(frames: SharedFrames | None, space: spaces.Space) -> None:
    """An env's stacks are channel-last, so `dim=-1` looks right, and 84 is a multiple of 4."""
    if frames is None or frames.stack == 1 or frames.dim % 3 == 0:
        return
    for key, shape in images(space).items():
        shared = frames.keys is None or key in frames.keys
        if shared and shape[0] % frames.stack == 0 and shape[0] < min(shape[1:]):
            warnings.warn(
                f"frames has dim={frames.dim}, but the buffer's images are channel-first, "
                f"{list(shape)}, since SB3 transposes them. Few frames would be shared, and the "
                "buffer would hold fewer transitions. Leave dim at 0.",
                stacklevel=3,
            )
            return


def storage_for(agent_device: torch.device, capacity: int, row_bytes: int) -> torch.device:
    """Where `storage_device="auto"` keeps the rows."""
    needed = capacity * (row_bytes + memory.BOOKKEEPING_BYTES)
    fits = agent_device.type == "cuda" and needed < memory.free_bytes(agent_device) / 2
    # Without Triton, a step on the GPU is hundreds of launches, and the host is faster.
    if fits and memory.has_fast_kernels(agent_device):
        return agent_device
    return torch.device("cpu")
