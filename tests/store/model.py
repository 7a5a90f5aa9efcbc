"""A replay buffer as the manual states it: lists of rows, and one step at a time."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import replaycompact as rc


@dataclass
class Row:
    name: int  # stored as `obs`, and so the way to tell rows apart
    serial: int
    error: float
    measured: bool


class Model:
    def __init__(self, slots, envs, retention, score):
        self.slots, self.retention, self.score = slots, retention, score
        self.lanes, self.counts = [[] for _ in range(envs)], [0] * envs
        self.dropped = self.nonfinite = 0

    def rows(self):
        return [row for lane in self.lanes for row in lane]

    def add(self, names, errors, mask):
        ring = isinstance(self.retention, rc.KeepNewest)
        full = [len(lane) == self.slots and m for lane, m in zip(self.lanes, mask, strict=True)]
        if any(full) and not ring:
            self.compact(int(self.retention.fraction * self.slots))
        peak = max((row.error for row in self.rows() if row.measured), default=1.0)
        for env in np.flatnonzero(mask):
            measured = errors is not None and math.isfinite(errors[env])
            self.nonfinite += errors is not None and not measured
            error = abs(errors[env]) if measured else peak
            self.lanes[env].append(Row(int(names[env]), self.counts[env], error, measured))
            self.lanes[env] = self.lanes[env][-self.slots :]
            self.counts[env] += 1

    def compact(self, keep):
        recent = int(self.retention.recent * self.slots)
        for lane, count in zip(self.lanes, self.counts, strict=True):
            window = [row for row in lane if row.serial >= count - recent]
            rest = sorted(lane[: len(lane) - len(window)], key=lambda r: (self.score(r), r.serial))
            lane[:] = sorted((rest + window)[::-1][:keep], key=lambda row: row.serial)

    def reserve(self, steps):
        fits = max(map(len, self.lanes)) + steps <= self.slots
        if not fits and not isinstance(self.retention, rc.KeepNewest):
            self.compact(min(int(self.retention.fraction * self.slots), self.slots - steps))

    def resize(self, slots):
        self.slots = slots
        self.compact(slots)

    def update(self, names, errors):
        rows, seen = {row.name: row for row in self.rows()}, set()
        for name, error in zip(names, errors, strict=True):
            if not math.isfinite(error):
                self.nonfinite += 1
            elif name not in rows:
                self.dropped += 1
            else:
                row = rows[name]
                row.error = max(abs(error), row.error) if name in seen else abs(error)
                row.measured = True
                seen.add(name)


def add(buffer, names, method="add", **options):
    """Write rows in which every field tells the row's name."""
    names = torch.as_tensor(names)
    wide = names[..., None] + torch.arange(5.0)
    getattr(buffer, method)(names, wide, names * 0.5, -names, names % 3 == 0, **options)


def assert_whole(batch):
    """No row mixes the fields of two transitions."""
    names = batch.obs
    assert torch.equal(batch.action, names[:, None] + torch.arange(5.0, device=names.device))
    assert torch.equal(batch.reward, names * 0.5)
    assert torch.equal(batch.next_obs, -names)
    assert torch.equal(batch.terminated, names % 3 == 0)
    assert torch.equal(batch.discount, 0.99 * (names % 3 != 0))


def filled(backend, errors, capacity=None, **options):
    """One lane of rows 0, 1, ... with these errors."""
    buffer = backend.buffer(capacity or len(errors), **options)
    errors = torch.as_tensor(errors, dtype=torch.float32)[None]
    add(buffer, torch.arange(errors.shape[1])[None], "extend", td_error=errors)
    return buffer


def names(buffer):
    return buffer.contents().obs.tolist()
