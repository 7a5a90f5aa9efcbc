"""The maintenance hook on time-major NumPy arrays, against `argpartition` and fancy indexing.

Each keeps half of 262,144 rows, with 64 floats of state and 16 of action.
"""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from replaycompact.integrations.hook import CleanRLReplayBufferInplaceHook, compact_buffer

from .harness import Contender, Report, at_least

_STATE, _ACTION = 64, 16


class Arrays:
    """A full CleanRL buffer's arrays, `[slots, envs, ...]`, and the ways to keep `keep` slots."""

    def __init__(self, slots: int, envs: int, keep: int) -> None:
        self.slots, self.envs, self.keep, self._rng = slots, envs, keep, np.random.default_rng(0)
        shapes = {
            "observations": (_STATE,),
            "actions": (_ACTION,),
            "rewards": (),
            "next_observations": (_STATE,),
            "dones": (),
        }
        fields = {k: self._rng.random((slots, envs, *s), np.float32) for k, s in shapes.items()}
        self.fields, self.errors = list(fields.values()), np.empty((slots, envs), np.float32)
        self.rb = SimpleNamespace(**fields, buffer_size=slots, n_envs=envs)
        self._hook = CleanRLReplayBufferInplaceHook(_STATE, _ACTION, keep, time_major=True)

    def refill(self) -> None:
        """New errors, or a second call would find nothing to move."""
        self._rng.standard_normal(dtype=np.float32, out=self.errors)
        self.rb.pos, self.rb.full = 0, True

    def hook(self) -> None:
        states, actions, rewards, next_states, dones = self.fields
        self._hook(states, actions, rewards, next_states, dones, self.errors)

    def compact_buffer(self) -> None:
        compact_buffer(self.rb, self.errors, keep=self.keep)

    def argpartition(self) -> None:
        best = np.argpartition(np.abs(self.errors), -self.keep, axis=0)[-self.keep :]
        lanes = np.arange(self.envs)
        for array in self.fields:
            array[: self.keep] = array[best, lanes]


def run(report: Report) -> None:
    if report.on_gpu:
        report.skip("the hook", "NumPy arrays are on the CPU")
        return
    sizes = [(256, 4, 128)] if report.small else [(8192, 32, 4096), (262_144, 1, 131_072)]
    for slots, envs, keep in sizes:
        arrays = Arrays(slots, envs, keep)
        case = f"{slots} slots x {envs} envs, state {_STATE}, action {_ACTION}, keep {keep}"
        ways = (arrays.argpartition, arrays.hook, arrays.compact_buffer)
        contenders = {way.__name__: Contender(way, arrays.refill) for way in ways}
        times = report.race(case, contenders, rounds=2 if report.small else 21)
        for name in ("hook", "compact_buffer"):
            speedup = times["argpartition"].median / times[name].median
            report.figure(case, f"{name}: speed-up", speedup, "x", at_least(4))
