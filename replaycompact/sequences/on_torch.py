"""Cutting windows, stated plainly. It rewrites every lane's whole window at each step."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.on_torch.rows import as_bytes
from .open_windows import OpenWindows, Step, Track


def close(s: OpenWindows, mask: Tensor) -> None:
    """Abandon the episodes of `mask`. This is rare, so it serves every back end."""
    env = torch.arange(s.envs, device=mask.device)
    unstored = mask & (s.fills > 0) & (s.fills < s.length)
    last = env, s.sides, s.truncated_place + (s.fills - 1).clamp(min=0)
    fills = s.fills.masked_fill(mask, 0)

    def commit() -> None:
        s.windows[last] |= unstored
        s.order.zero_()
        s.order[env, s.sides] = unstored.int()
        s.fills.copy_(fills)

    s.journal.finish(commit)


def append(s: OpenWindows, step: Step) -> None:
    envs, stride = s.envs, s.length - s.overlap
    env = torch.arange(envs, device=s.fills.device)
    active = torch.ones_like(step.terminated) if step.mask is None else step.mask
    s.discounts.copy_(~step.terminated * s.gamma)

    def cells(window: Tensor, track: Track, count: int) -> Tensor:
        return window[:, track.place : track.place + count * track.size].view(envs, count, -1)

    old, broken = s.windows[env, s.sides], torch.zeros_like(active)
    for track, obs in zip(s.obs, step.obs, strict=True):
        broken |= (cells(old, track, s.length + 1)[env, s.fills] != as_bytes(obs, envs)).any(1)
    broken &= active & (s.fills > 0)
    close(s, broken)

    begins, slides = active & (s.fills == 0), active & (s.fills == s.length)
    sides = s.sides ^ (begins | slides)
    fills = torch.where(slides, s.overlap, s.fills)
    starts = torch.where(begins, 0, s.starts + slides * stride)
    new = old.masked_fill((begins | slides)[:, None], 0)
    for tracks, sources, lead in ((s.obs, step.next_obs, 1), (s.entries, step.entries, 0)):
        for track, source in zip(tracks, sources, strict=True):
            before, after = cells(old, track, s.length + lead), cells(new, track, s.length + lead)
            _put(after[:, : s.overlap + lead], before[:, stride:], slides)
            after[env, (fills + lead) * active] = as_bytes(source, envs)
    for track, obs in zip(s.obs, step.obs, strict=True):
        _put(cells(new, track, 1)[:, 0], as_bytes(obs, envs), begins)

    states, time = s.states.clone(), starts + fills
    now, first = time // stride % states.shape[1], starts // stride % states.shape[1]
    for track, source in zip(s.state, step.state, strict=True):
        saved = states[..., track.saved : track.saved + track.size]
        due = active & (time % stride == 0)
        saved[env, now] = torch.where(due[:, None], as_bytes(source, envs), saved[env, now])
        _put(cells(new, track, 1)[:, 0], saved[env, first], begins | slides)
    new[:, s.start_place : s.start_place + 8] = as_bytes(starts, envs)

    ended = active & (step.terminated | step.truncated)
    order = s.order.clone()
    order[env, sides] += (ended | (active & (fills + 1 == s.length))) * (order.sum(1).int() + 1)
    fills, breaks = torch.where(ended, 0, fills + active), s.breaks + broken
    _put(new, old, ~active)

    def commit() -> None:
        s.windows[env, sides] = new
        changed = s.states, s.sides, s.fills, s.starts, s.breaks, s.order
        for target, value in zip(
            changed, (states, sides, fills, starts, breaks, order), strict=True
        ):
            target.copy_(value)

    s.journal.finish(commit)


def _put(target: Tensor, source: Tensor, lanes: Tensor) -> None:
    target.copy_(torch.where(lanes.view(-1, *[1] * (target.ndim - 1)), source, target))
