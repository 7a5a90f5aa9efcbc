"""Cutting windows, stated plainly. It rewrites every lane's whole window at each step."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.on_torch.rows import as_bytes
from .open_windows import OpenWindows, Step, Track


def close(w: OpenWindows, mask: Tensor) -> None:
    """Abandon the episodes of `mask`. This is rare, so it serves every back end."""
    env = torch.arange(w.envs, device=mask.device)
    unstored = mask & (w.fills > 0) & (w.fills < w.length)
    last = env, w.sides, w.truncated_offset + (w.fills - 1).clamp(min=0)
    fills = w.fills.masked_fill(mask, 0)

    def commit() -> None:
        w.rows[last] |= unstored
        w.order.zero_()
        w.order[env, w.sides] = unstored.int()
        w.fills.copy_(fills)

    w.journal.finish(commit)


def append(w: OpenWindows, step: Step) -> None:
    envs, stride = w.envs, w.length - w.overlap
    env = torch.arange(envs, device=w.fills.device)
    active = torch.ones_like(step.terminated) if step.mask is None else step.mask
    w.discounts.copy_(~step.terminated * w.gamma)

    def entries(window: Tensor, track: Track, count: int) -> Tensor:
        return window[:, track.offset : track.offset + count * track.size].view(envs, count, -1)

    # The three steps that `open_windows` lists.
    old, broken = w.rows[env, w.sides], torch.zeros_like(active)
    for track, obs in zip(w.obs, step.obs, strict=True):
        broken |= (entries(old, track, w.length + 1)[env, w.fills] != as_bytes(obs, envs)).any(1)
    broken &= active & (w.fills > 0)
    close(w, broken)

    begins, slides = active & (w.fills == 0), active & (w.fills == w.length)
    sides = w.sides ^ (begins | slides)
    fills = torch.where(slides, w.overlap, w.fills)
    starts = torch.where(begins, 0, w.starts + slides * stride)
    new = old.masked_fill((begins | slides)[:, None], 0)
    for tracks, sources, extra in ((w.obs, step.next_obs, 1), (w.entries, step.entries, 0)):
        for track, source in zip(tracks, sources, strict=True):
            before, after = (
                entries(old, track, w.length + extra),
                entries(new, track, w.length + extra),
            )
            _copy_where(after[:, : w.overlap + extra], before[:, stride:], slides)
            after[env, (fills + extra) * active] = as_bytes(source, envs)
    for track, obs in zip(w.obs, step.obs, strict=True):
        _copy_where(entries(new, track, 1)[:, 0], as_bytes(obs, envs), begins)

    states, time = w.states.clone(), starts + fills
    now, first = time // stride % states.shape[1], starts // stride % states.shape[1]
    for track, source in zip(w.state, step.state, strict=True):
        saved = states[..., track.ring_offset : track.ring_offset + track.size]
        due = active & (time % stride == 0)
        saved[env, now] = torch.where(due[:, None], as_bytes(source, envs), saved[env, now])
        _copy_where(entries(new, track, 1)[:, 0], saved[env, first], begins | slides)
    new[:, w.start_offset : w.start_offset + 8] = as_bytes(starts, envs)

    ended = active & (step.terminated | step.truncated)
    order = w.order.clone()
    order[env, sides] += (ended | (active & (fills + 1 == w.length))) * (order.sum(1).int() + 1)
    fills, breaks = torch.where(ended, 0, fills + active), w.breaks + broken
    _copy_where(new, old, ~active)

    def commit() -> None:
        w.rows[env, sides] = new
        changed = (w.states, w.sides, w.fills, w.starts, w.breaks, w.order)
        for target, value in zip(
            changed, (states, sides, fills, starts, breaks, order), strict=True
        ):
            target.copy_(value)

    w.journal.finish(commit)


def _copy_where(target: Tensor, source: Tensor, lanes: Tensor) -> None:
    target.copy_(torch.where(lanes.view(-1, *[1] * (target.ndim - 1)), source, target))
