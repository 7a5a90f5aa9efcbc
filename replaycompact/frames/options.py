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

    You still add and sample whole stacks. Each frame is compared with up to four that it may
    repeat: from the env's last `next_obs`, from this step, or all zeros. So a step takes one new
    frame, an episode's first takes two with zero or repeated padding, and an observation that
    overlaps nothing takes up to `stack`. `obs` and `next_obs` must be stored in one dtype.

    **When frames run out.** Each env has its own part of the pool. If that fills, its lowest-ranked
    rows go until `(1 - fraction) / 2` of it is free, and other envs lose rows only if they have
    less than that free. A ring first frees the frames of overwritten rows, and drops its oldest
    rows only if that leaves under 1/32 free. `KeepAll` raises once fewer than `2 * stack` frames
    are free. If an env is then under 60% of its capacity, one warning says so: the usual cause is a
    wrong `stack`, `dim` or `keys`, or shuffled steps.

    **Runs.** Every compacting policy ranks rows in runs, as short as the pool allows: at most an
    eighth of an env's capacity, and 1 if `frames_per_row` is at least twice `stack`. A policy's own
    `run` applies if it is longer, and `"episode"` always does.

    **In `stats()`**, `frames`, `frame_capacity` and `frame_fill` are the frames in use, the pool's
    size and their ratio. `frame_evictions` are those that a full pool forced, and `run_length` is
    the rows in a run, or with `"episode"` what the pool alone would need. `compressed_bytes` is the
    compressed frames in use, and `compressed_pool_bytes` the memory that holds them.

    **Memory that `nbytes` does not count.** Ranking in runs takes temporary tensors. On a CPU, the
    stacks of one dropped batch, up to 128 MiB an array, are kept for the next.

    **On a GPU**, `sample(out=)` and `update_priorities` never wait and can be captured, but `add`
    cannot, and `reserve` raises. `add` waits when a full pool evicts rows, and when a ring frees
    frames, about seven times a lap. It may also wait if the GPU is more than a few steps behind.
    With `compress`, it waits when the frames' memory fills, at most about 64 times a lap, and to
    check `max_bytes`. A captured `sample` stays valid as that memory grows. Without Triton,
    compressed frames wait at every `add` and `sample`, and a capture is refused.

    Args:
        stack: Frames in an observation. With 1, `obs` is shared with the `next_obs` before it.
        dim: The axis of one observation, without the env axis, along which they are stacked or
            joined: 0 for `[4, 84, 84]` or `[12, 84, 84]`, and -1 for `[84, 84, 4]`. Its size must
            be a multiple of `stack`.
        keys: The entries of a dict or tuple observation to share, as `["camera", "arm.depth"]`. By
            default, all of them. They have one `stack` and `dim`, and if one of them does not
            overlap, none is shared.
        frames_per_row: The size of the pool of frames, as a multiple of the capacity, and at least
            1. Each env also has a few spare frames: 16 with `stack=4` and `n_step=1`.
        compress: Store only the 4-byte words in which each frame differs from an earlier one. It is
            lossless for any dtype, and suits frames of kilobytes: each has 20 bytes of bookkeeping
            and is padded to a multiple of 32. Memory then grows without copying, in slabs of about
            1/256 of the raw size or of `max_bytes`. If one does not fit, `add` raises a
            `MemoryError`, or with `folder=` an `OSError`, and an `extend` or a dataset keeps the
            steps before that one. `resize` holds the old and the new frames at once.
        max_bytes: With `compress`, the most that the slabs may take. It does not count the rows,
            the bookkeeping, or `3 * stack` raw frames for each env. Beyond it, every env is cut to
            the same number of its highest-ranked rows, until `(1 - fraction) / 2` of the room is
            free, or in a ring 1/32. `KeepAll` raises instead, and stores nothing of that call. By
            default no row goes for want of bytes.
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
