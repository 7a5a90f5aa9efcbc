"""A sequence buffer as the manual states it: each episode is a list, and a window a slice of it."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_map

import replaycompact as rc
from tests.store.model import Model, Row

GAMMA = 0.5


def make(backend, capacity, length, overlap, **options):
    options = {"seed": 0, "device": backend.device, "backend": backend.name} | options
    return rc.SequenceBuffer(capacity, length, overlap, gamma=GAMMA, **options)


def obs_of(names):
    names = np.asarray(names, np.int64)
    return {"name": names, "pixels": (names[..., None] * [1, 3, 7]).astype(np.uint8)}


def fields_of(names):
    """All that a step has besides its observations and flags, from the name of its `obs`."""
    names = np.asarray(names, np.int64)
    return {
        "action": (names[..., None] + [0, 1]).astype(np.int16),
        "reward": names * 0.25,
        "extras": {"odd": names % 2 == 1},
        "state": ((names[..., None] + [0.0, 0.5]).astype(np.float32), {"c": names.astype("u1")}),
    }


def add(buffer, names, next_names, terminated, method="add", **options):
    arguments = {"obs": obs_of(names), "next_obs": obs_of(next_names), "terminated": terminated}
    getattr(buffer, method)(**arguments | fields_of(names) | options)


@dataclass
class Step:
    name: int
    next_name: int
    terminated: bool
    truncated: bool
    error: float | None


def mixed(errors, eta=0.9):
    sizes = np.abs(np.array(errors or [0], np.float64))
    return float(np.float32(eta * sizes.max() + (1 - eta) * sizes.mean()))


class Windows(Model):
    """A row's name is its place in `cut`, which holds each window's start and steps."""

    def __init__(self, slots, envs, length, overlap, retention, score):
        super().__init__(slots, envs, retention, score)
        self.length, self.overlap = length, overlap
        self.episodes, self.cut, self.broken = [[] for _ in range(envs)], [], 0
        self.starts, self.stored = [0] * envs, [0] * envs
        self.expected = functools.cache(self._expected)

    def _window(self, env):
        episode, start = self.episodes[env], self.starts[env]
        self.cut.append((start, [Step(**vars(step)) for step in episode[start:]]))
        self.starts[env], self.stored[env] = start + self.length - self.overlap, len(episode)
        return len(self.cut) - 1

    def _close(self, env, abandoned):
        windows = []
        if self.stored[env] < len(self.episodes[env]):
            self.episodes[env][-1].truncated |= abandoned
            windows.append(self._window(env))
        self.episodes[env], self.starts[env], self.stored[env] = [], 0, 0
        return windows

    def step(self, steps):
        finished = [[] for _ in steps]
        for env, step in enumerate(steps):
            if step is None:
                continue
            if self.episodes[env] and self.episodes[env][-1].next_name != step.name:
                self.broken += 1
                finished[env] += self._close(env, True)
            self.episodes[env].append(step)
            if step.terminated or step.truncated:
                finished[env] += self._close(env, False)
            elif len(self.episodes[env]) == self.starts[env] + self.length:
                finished[env].append(self._window(env))
        self._store(finished)

    def end_episodes(self, mask):
        self._store([self._close(env, True) if m else [] for env, m in enumerate(mask)])

    def _store(self, finished):
        """A step's windows go in together, unless the lanes are too short for two."""
        ring, keep = isinstance(self.retention, rc.KeepNewest), self.retention.fraction * self.slots

        def overflows(new):
            return not ring and any(
                len(lane) + len(names) > self.slots
                for lane, names in zip(self.lanes, new, strict=True)
            )

        together = self.slots > 1 and (int(keep) + 1 < self.slots or not overflows(finished))
        for new in [finished] if together else [[f[i : i + 1] for f in finished] for i in (0, 1)]:
            if overflows(new):
                self.compact(int(keep))
            peak = max((row.error for row in self.rows() if row.measured), default=1.0)
            for env, names in enumerate(new):
                for name in names:
                    errors = [step.error for step in self.cut[name][1]]
                    measured = None not in errors and math.isfinite(mixed(errors))
                    self.nonfinite += None not in errors and not measured
                    row = Row(name, self.counts[env], mixed(errors) if measured else peak, measured)
                    self.lanes[env] = [*self.lanes[env], row][-self.slots :]
                    self.counts[env] += 1

    def _expected(self, name):
        start, steps = self.cut[name]
        names = [step.name for step in steps]
        fields = fields_of(names)
        state, short = fields.pop("state"), self.length - len(steps)
        fields |= {
            "obs": obs_of([*names, steps[-1].next_name]),
            "terminated": np.array([step.terminated for step in steps]),
            "truncated": np.array([step.truncated for step in steps]),
            "discount": np.array([GAMMA * (not step.terminated) for step in steps], np.float32),
            "valid": np.ones(len(steps), bool),
            "reward": fields["reward"].astype(np.float32),
        }
        pad = lambda a: np.concatenate([a, np.zeros((short, *a.shape[1:]), a.dtype)])  # noqa: E731
        first = tree_map(lambda a: a[0], state)
        return tree_map(pad, fields) | {
            "state": first,
            "start": np.int64(start),
        }

    def check(self, batch, names):
        assert len(batch) == len(names)
        if names:
            stack = lambda *leaves: torch.from_numpy(np.stack(leaves))  # noqa: E731
            wanted = tree_map(stack, *map(self.expected, names))
            found = {name: getattr(batch, name) for name in wanted}
            tree_map(assert_identical, found, wanted)


def assert_identical(found, wanted):
    assert found.dtype == wanted.dtype
    assert torch.equal(found.cpu(), wanted.cpu())
