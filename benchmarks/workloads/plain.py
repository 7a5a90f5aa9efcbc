"""A simulator's buffers as one would write them in plain torch, with the calls that ours have.

They never wait for a GPU, and on a CPU they index, where that is faster than a mask.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import replaycompact as rc

_LAW = rc.Proportional()


class RolledHistory:
    """Each append makes a new tensor: by `roll`, or by one `cat`."""

    def __init__(
        self,
        length: int,
        num_envs: int,
        device: torch.device | str,
        *,
        time_major: bool = False,
        by_cat: bool = False,
    ) -> None:
        self._length, self._time_major, self._by_cat = length, time_major, by_cat
        self._frames = torch.empty(0, device=device)
        self._fresh: Tensor | None = None  # the envs that were reset, if any may have been

    def reset(self, mask: Tensor) -> None:
        self._fresh = mask if self._fresh is None else self._fresh | mask

    def append(self, data: Tensor, *, mask: Tensor | None = None) -> None:
        """A `mask` must be the one just given to `reset`."""
        if not len(self._frames):
            self._frames = data[:, None].repeat_interleave(self._length, 1)
        elif mask is not None:
            pass
        elif self._by_cat:
            self._frames = torch.cat([self._frames[:, 1:], data[:, None]], 1)
        else:
            if self._time_major:
                self._frames = self._frames.transpose(0, 1).roll(-1, 0).transpose(0, 1)
            else:
                self._frames = self._frames.roll(-1, 1)
            self._frames[:, -1] = data
        if (fresh := self._fresh) is None:
            return
        if fresh.is_cpu:
            ids = fresh.nonzero()[:, 0]
            self._frames[ids] = data[ids, None]
        else:
            torch.where(fresh[:, None, None], data[:, None], self._frames, out=self._frames)
        self._fresh = None

    def window(self) -> Tensor:
        return self._frames


class RolledDelay:
    def __init__(self, max_delay: int, num_envs: int, device: torch.device | str) -> None:
        self._history = RolledHistory(max_delay + 1, num_envs, device, time_major=True)
        self._envs = torch.arange(num_envs, device=device)
        self._rows, self._most = self._envs + max_delay * num_envs, max_delay
        self.reset, self.max_delay = self._history.reset, max_delay

    def set_delays(self, delays: Tensor, *, mask_or_ids: Tensor | None = None) -> None:
        rows = self._envs + (self._most - delays) * len(self._envs)
        self._rows = rows if mask_or_ids is None else torch.where(mask_or_ids, rows, self._rows)

    def step(self, data: Tensor, *, out: Tensor) -> Tensor:
        self._history.append(data)
        frames = self._history.window().transpose(0, 1).flatten(0, 1)
        return torch.index_select(frames, 0, self._rows, out=out)


class Ring:
    """A time-major ring with uniform draws, or with proportional ones by `cumsum`.

    With a `retention`, it keeps what `rc.KeepTop` would, by `topk` and `index_select`.
    """

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int,
        device: str,
        gamma: float,
        n_step: int,
        prioritized: bool,
        retention: rc.Retention | None,
    ) -> None:
        assert n_step == 1
        self._slots, self._envs, self._gamma = capacity // num_envs, num_envs, gamma
        self._prioritized, self._retention = prioritized, retention
        self._fields: list[Tensor] = []
        self._masses = torch.zeros(self._slots, num_envs, device=device)
        self._peak = torch.ones((), device=device)
        self._next = self._filled = 0

    def add(self, obs: Tensor, action: Tensor, reward: Tensor, after: Tensor, end: Tensor) -> None:
        values = obs, action, reward, after, self._gamma * ~end
        if not self._fields:
            self._fields = [value.new_zeros(self._slots, *value.shape) for value in values]
        if self._next == self._slots:
            self._next = 0 if self._retention is None else self._compact(self._retention)
        for field, value in zip(self._fields, values, strict=True):
            field[self._next] = value
        if self._prioritized:
            self._masses[self._next] = self._peak
        self._next += 1
        self._filled = max(self._filled, self._next)

    def _compact(self, retention: rc.Retention) -> int:
        keep, recent = (
            int(share * self._slots) for share in (retention.fraction, retention.recent)
        )
        device, old = self._masses.device, self._slots - recent
        # Newer rows win ties, as they do in ours, where most rows still share the peak.
        ranks = self._masses[:old].view(torch.int32).long() << 32
        ranks += torch.arange(old, device=device)[:, None]
        best = ranks.topk(keep - recent, 0, sorted=False).indices.sort(0).values
        newest = torch.arange(old, self._slots, device=device)[:, None].expand(-1, self._envs)
        rows = torch.cat([best, newest]) * self._envs + torch.arange(self._envs, device=device)
        for field in (*self._fields, self._masses):
            flat = field.flatten(0, 1)
            flat[: rows.numel()] = flat.index_select(0, rows.view(-1))
        self._peak, self._filled = self._masses[:keep].max(), keep
        return keep

    def sample(self, size: int, *, beta: float, out: Any) -> Any:
        rows, device = self._filled * self._envs, self._masses.device
        if self._prioritized:
            masses = self._masses.view(-1)[:rows]
            sums = masses.cumsum(0)
            points = torch.rand(size, device=device) * sums[-1]
            key = torch.searchsorted(sums, points).clamp_(max=rows - 1)
            weight = masses[key] ** -beta
            weight /= weight.max()
        else:
            key, weight = torch.randint(rows, (size,), device=device), torch.ones((), device=device)
        drawn = (field.flatten(0, 1).index_select(0, key) for field in self._fields)
        fields = zip(("obs", "action", "reward", "next_obs", "discount"), drawn, strict=True)
        return SimpleNamespace(**dict(fields), weight=weight, key=key)

    def update_priorities(self, keys: Tensor, td_error: Tensor) -> None:
        if self._prioritized:
            masses = (td_error.abs() + _LAW.eps) ** _LAW.alpha
            self._masses.view(-1)[keys] = masses
            self._peak = torch.maximum(self._peak, masses.max())


class Recorder:
    """For a simulator whose `final_obs` is the step's result in every env, ended or not."""

    def __init__(self, buffer: Ring) -> None:
        self._buffer = buffer

    def reset(self, obs: Tensor) -> None:
        self._obs = obs.clone()

    def record(self, action: Tensor, reward: Tensor, obs: Tensor, **step: Tensor) -> None:
        terminated = step["done"] & ~step["truncated"]
        self._buffer.add(self._obs, action, reward, step["final_obs"], terminated)
        self._obs.copy_(obs)
