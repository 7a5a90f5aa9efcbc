"""A replay buffer as the manual states it: lists of rows, and one step at a time."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch

import replaycompact as rc

GAMMA = 0.9


@dataclass
class Row:
    name: int  # stored as `obs`, and so the way to tell rows apart
    serial: int
    error: float
    measured: bool
    poisoned: bool = False  # its last error was not finite
    drawn_by: float = 0.0  # then, the error that it had before


class Model:
    def __init__(self, slots, envs, retention, score):
        self.slots, self.retention, self.score = slots, retention, score
        self.ring = isinstance(retention, rc.KeepNewest)
        self.lanes, self.counts = [[] for _ in range(envs)], [0] * envs
        self.dropped = self.nonfinite = 0

    def rows(self):
        return [row for lane in self.lanes for row in lane]

    def add(self, names, errors, mask):
        errors = [None] * len(names) if errors is None else errors
        steps = zip(names, errors, mask, strict=True)
        self.write([[(int(name), error)] if taken else [] for name, error, taken in steps])

    def overflows(self, arriving):
        pairs = zip(self.lanes, arriving, strict=True)
        return not self.ring and any(len(lane) + len(new) > self.slots for lane, new in pairs)

    def keep(self):
        return int(self.retention.fraction * self.slots)

    def write(self, arriving):
        """Store each lane's list of (name, error), all at one time."""
        if self.overflows(arriving):
            self.compact(self.keep())
        peak = max((row.error for row in self.rows() if row.measured), default=1.0)
        for env, new in enumerate(arriving):
            for name, given in new:
                measured = given is not None and math.isfinite(given)
                self.nonfinite += given is not None and not measured
                error = abs(given) if measured else peak
                self.lanes[env].append(Row(name, self.counts[env], error, measured))
                self.lanes[env] = self.lanes[env][-self.slots :]
                self.counts[env] += 1

    def rank(self, row):
        return -math.inf if row.poisoned and not self.ring else self.score(row), row.serial

    def compact(self, keep):
        recent = int(self.retention.recent * self.slots)
        for lane, count in zip(self.lanes, self.counts, strict=True):
            window = [row for row in lane if row.serial >= count - recent]
            rest = sorted(lane[: len(lane) - len(window)], key=self.rank)
            lane[:] = sorted((rest + window)[::-1][:keep], key=lambda row: row.serial)

    def reserve(self, steps):
        fits = max(map(len, self.lanes)) + steps <= self.slots
        if not fits and not self.ring:
            self.compact(min(self.keep(), self.slots - steps))

    def resize(self, slots):
        self.slots = slots
        self.compact(slots)

    def update(self, names, errors):
        rows, seen = {row.name: row for row in self.rows()}, set()
        for name, error in zip(names, errors, strict=True):
            if not math.isfinite(error):
                self.nonfinite += 1
                if (row := rows.get(name)) and name not in seen and not row.poisoned:
                    row.drawn_by = row.error
                    row.error, row.measured, row.poisoned = 0.0, False, True
            elif name not in rows:
                self.dropped += 1
            else:
                row = rows[name]
                row.error = max(abs(error), row.error) if name in seen else abs(error)
                row.measured, row.poisoned = True, False
                seen.add(name)


class NStepModel(Model):
    """Rows wait for their returns, and room is kept for them.

    So a compaction may come a little before a lane is full. Calls that leave such a thing open
    return every model that may follow, and the test says which one did.
    """

    def __init__(self, slots, envs, retention, score, n):
        super().__init__(slots, envs, retention, score)
        self.n, self.waiting = n, [[] for _ in range(envs)]
        self.folded = {}  # by name: reward, next_obs, terminated, truncated and discount

    def fork(self):
        other = copy.copy(self)
        other.lanes, other.counts = [list(lane) for lane in self.lanes], list(self.counts)
        return other

    def after_step(self, names, errors, mask, terminated, truncated):
        arriving = [[] for _ in self.lanes]
        for env in np.flatnonzero(mask):
            self.waiting[env].append((int(names[env]), None if errors is None else errors[env]))
            arriving[env] = self.finish(env, bool(terminated[env]), bool(truncated[env]))
        return self.after_write(arriving)

    def after_ends(self, mask):
        return self.after_write(
            [self.finish(e, False, True) if m else [] for e, m in enumerate(mask)]
        )

    def finish(self, env, terminated, truncated):
        waiting, rows = self.waiting[env], []
        while waiting and (terminated or truncated or len(waiting) == self.n):
            reward = 0.0
            for k, (name, _) in enumerate(waiting):
                reward += GAMMA**k * (name * 0.5)
            discount = 0.0 if terminated else GAMMA ** len(waiting)
            self.folded[waiting[0][0]] = reward, -waiting[-1][0], terminated, truncated, discount
            rows.append(waiting.pop(0))
        return rows

    def after_write(self, arriving):
        together, early, singly = self.fork(), self.fork(), self.fork()
        together.write(arriving)
        early.compact(self.keep())
        early.write(arriving)
        for place in range(self.n):
            singly.write([new[place : place + 1] for new in arriving])
        if self.n > self.slots:
            return [singly]
        if self.ring:
            return [together]
        if self.keep() + self.n > self.slots:  # a compaction may not free room for all at once
            return [singly] if self.overflows(arriving) else [singly, together]
        return [together, early] if self.nearly_full(1) else [together]

    def nearly_full(self, steps):
        return max(map(len, self.lanes)) + 2 * (self.n - 1) + steps > self.slots

    def after_reserve(self, steps):
        if self.ring:
            return [self]
        compacted = self.fork()
        compacted.compact(max(min(self.keep(), self.slots - (self.n - 1) - steps), 0))
        longest = max(len(a) + len(b) for a, b in zip(self.lanes, self.waiting, strict=True))
        if self.n <= self.slots < longest + steps:
            return [compacted]
        return [self, compacted] if self.nearly_full(steps) else [self]

    def assert_whole(self, batch):
        names = batch.obs
        assert torch.equal(batch.action, names[:, None] + torch.arange(5.0, device=names.device))
        wanted = zip(*[self.folded[name] for name in names.tolist()], strict=True)
        found = batch.reward, batch.next_obs, batch.terminated, batch.truncated, batch.discount
        for field, values in zip(found, wanted, strict=True):
            assert torch.equal(field.cpu(), torch.tensor(values, dtype=field.dtype))


def add(buffer, names, method="add", terminated=None, **options):
    """Write rows in which every field tells the row's name."""
    names = torch.as_tensor(names)
    wide = names[..., None] + torch.arange(5.0)
    terminated = names % 3 == 0 if terminated is None else terminated
    getattr(buffer, method)(names, wide, names * 0.5, -names, terminated, **options)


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
