"""Reading a CleanRL or stock SB3 buffer object: its fill, and the arrays that hold its rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones")


def filled(rb: Any) -> int:
    """The slots in use, once `rb` is known to hold rows that each stand alone."""
    kind = type(rb).__name__
    if any(base.__module__.startswith("replaycompact.") for base in type(rb).__mro__):
        raise TypeError(f"rb is replaycompact's {kind}, which compacts itself. Pass it retention=.")
    ordered = f"rb is a {kind} that relies on slot order"
    if getattr(rb, "optimize_memory_usage", False):
        raise ValueError(
            f"{ordered}: it reads next_obs from the next slot. Pass optimize_memory_usage=False."
        )
    if getattr(rb, "n_steps", 1) > 1:
        raise ValueError(
            f"{ordered}: n_steps={rb.n_steps} sums the rewards of later slots. Use "
            "replaycompact.integrations.sb3, which sums them as it writes."
        )
    if hasattr(rb, "ep_start"):
        raise ValueError(f"{ordered}: hindsight replay reads whole episodes. Leave it as a ring.")
    needed = (*_FIELDS, "pos", "full", "buffer_size", "n_envs")
    if missing := [name for name in needed if not hasattr(rb, name)]:
        raise TypeError(
            f"rb is a {kind} with no {', '.join(missing)}. Pass a CleanRL or SB3 ReplayBuffer, or "
            "give your arrays to CleanRLReplayBufferInplaceHook."
        )
    return rb.buffer_size if rb.full else rb.pos


def movable_arrays(rb: Any) -> dict[str, Any]:
    """Every `[slots, envs, ...]` array, a subclass's own included, so that none is left behind."""
    slots, envs, arrays = rb.buffer_size, rb.n_envs, {}
    for attribute, held in vars(rb).items():
        for name, value in _leaves(f"rb.{attribute}", held, slots):
            is_array = isinstance(value, Tensor | np.ndarray)
            shape = tuple(value.shape) if is_array else ()
            if isinstance(value, list | deque):
                shape = (len(value),)
            if is_array and shape[:2] == (slots, envs):
                arrays[name] = value
            elif is_array and envs == 1 and shape[:1] == (slots,):
                arrays[name] = value[:, None]
            elif attribute in _FIELDS or {slots, slots * envs} & {*shape[:2]}:
                raise ValueError(
                    f"{name} is a {type(value).__name__} of shape {list(shape)}, which cannot move "
                    f"with the rows. Make it an array that begins with {[slots, envs]}."
                )
    return arrays


def _leaves(name: str, value: Any, slots: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _leaves(f"{name}[{key!r}]", child, slots)
    elif (
        isinstance(value, list | tuple) and value and getattr(value[0], "shape", ())[:1] == (slots,)
    ):
        yield from _leaves(name, dict(enumerate(value)), slots)
    else:
        yield name, value
