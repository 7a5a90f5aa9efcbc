"""`SharedFrames`: which observations share their frames, and how many frames there is room for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..base import checks

MAX_STACK = 256


@dataclass(frozen=True)
class SharedFrames:
    """Store each frame of stacked observations once. Pass it as `ReplayBuffer(frames=...)`.

    You still add and sample whole stacks. Frames are shared only where their bytes are equal, so
    observations that do not overlap cost memory, and are never changed.

    Args:
        stack: Frames in an observation. With 1, `obs` is shared with the `next_obs` before it.
        dim: The axis of one observation, without the env axis, along which they are stacked or
            joined: 0 for `[4, 84, 84]` or `[12, 84, 84]`, and -1 for `[84, 84, 4]`.
        keys: The entries of a dict or tuple observation to share, as `["camera", "arm.depth"]`.
            By default, all of them.
        frames_per_row: The size of the pool of frames, as a multiple of the capacity. When the
            pool fills, the lowest-ranked rows go.
        compress: Store only how each frame differs from an earlier one. It is lossless, and undone
            on the device as a batch is gathered. Memory then grows as the frames need it.
        max_bytes: With `compress`, the most that the frames may take, beyond which the
            lowest-ranked rows go. By default no row goes for want of bytes.
    """

    stack: int
    _: KW_ONLY
    dim: int = 0
    keys: Iterable[str | int] | None = None
    frames_per_row: float = 1.15
    compress: bool = False
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            stack=checks.integer("stack", self.stack, 1, MAX_STACK),
            dim=checks.integer("dim", self.dim, -64, 63),
            keys=None if self.keys is None else _paths(self.keys),
            frames_per_row=checks.real("frames_per_row", self.frames_per_row, 1),
        )
        if not isinstance(self.compress, bool | np.bool_):
            raise TypeError(f"compress is {self.compress!r}. Pass True or False.")
        most = None if self.max_bytes is None else checks.integer("max_bytes", self.max_bytes, 1)
        if most is not None and not self.compress:
            raise ValueError(
                f"max_bytes is {most:,}, but compress is False, and the memory of raw frames is "
                "set by the capacity and frames_per_row. Pass compress=True, or leave it out."
            )
        vars(self).update(compress=bool(self.compress), max_bytes=most)


def _paths(keys: object) -> tuple[str, ...]:
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not listed or not all(isinstance(key, str | int | np.integer) for key in listed):
        raise TypeError(
            f"keys is {keys!r}. Pass the names of one or more of the observation's entries, such "
            "as ['camera'], or None to share them all."
        )
    return tuple(sorted(set(map(_name, listed))))


def _name(key: Any) -> str:
    """`str` would give an enum's member as `Class.NAME`, where an entry is known by its value."""
    if isinstance(key, str):
        return str.__str__(key)
    return str(key if isinstance(key, bool) else int(key))
