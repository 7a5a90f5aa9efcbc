"""extend + sample + update through TorchRL's own API, on our storage and on its own.

Both buffers are prioritized, and full with a million rows. TorchRL's is a
`TensorDictPrioritizedReplayBuffer` on a `LazyTensorStorage`. Our time includes each step's share of
a compaction.
"""

from __future__ import annotations

import logging
from itertools import cycle
from typing import Any

from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

from replaycompact.integrations.torchrl import make_replay_buffer

from .harness import Contender, Report, at_least, race
from .workloads.peers import ALPHA, BETA, EPS
from .workloads.steps import Workload

# Rows for each extend, and the batch.
_SIZES = [(1, 256), (32, 256), (4096, 8192)]
_SMALL_SIZES = [(8, 16)]


class Loop:
    """The same calls on either buffer."""

    def __init__(self, buffer: Any, work: Workload, rows: int) -> None:
        self.buffer, self._work = buffer, work
        self._batches = cycle([self._rows(work.envs) for _ in range(4)])
        self._errors = cycle(work.updates())
        self.fill(rows)

    def _rows(self, count: int) -> Any:
        obs, action, reward, next_obs, done = self._work.transitions(count)
        following = {"observation": next_obs, "reward": reward[:, None], "done": done[:, None]}
        return TensorDict({"observation": obs, "action": action, "next": following}, [count])

    def fill(self, rows: int) -> None:
        for count in self._work.pieces(rows):
            index = self.buffer.extend(self._rows(count))
            self.buffer.update_priority(index, self._work.errors(count))

    def step(self) -> None:
        self.buffer.extend(next(self._batches))
        batch = self.buffer.sample()
        batch.set("td_error", next(self._errors))
        self.buffer.update_tensordict_priority(batch)


def run(report: Report) -> None:
    if report.on_gpu:
        report.skip("TorchRL", "its wheel on PyPI has no CUDA trees")
        return
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    rows, sizes = (4096, _SMALL_SIZES) if report.small else (1_000_000, _SIZES)
    for state, action in [(64, 16), (17, 6)]:
        for count, batch in sizes:
            compare(report, Workload(rows, count, batch, state, action, report.device))


def compare(report: Report, work: Workload) -> None:
    case = f"extend {work.envs}, batch {work.batch}, state {work.state}, action {work.action}"
    options: dict[str, Any] = {"alpha": ALPHA, "beta": BETA, "eps": EPS, "batch_size": work.batch}
    stock = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(work.rows), **options)
    theirs = Loop(stock, work, work.rows)
    # The default policy frees a quarter. The first compaction loads kernels, and is not counted.
    period = work.rows // 4
    ours = Loop(make_replay_buffer(work.rows, seed=0, **options), work, work.rows + 1)
    stats = ours.buffer.storage.stats
    first = stats()
    ours.fill(3 * period)
    before = stats()
    compaction = (before["compaction_seconds"] - first["compaction_seconds"]) / 3

    rounds, calls = (2, 3) if report.small else (9, 200 if work.batch < 1000 else 6)
    loops = {"TorchRL": theirs, "ours": ours}
    contenders = {name: Contender(loop.step, calls=calls) for name, loop in loops.items()}
    times = race(contenders, report.device, rounds=rounds)
    if stats()["compactions"] != first["compactions"] + 3:
        raise RuntimeError(f"A compaction fell in the turns of {case}, and would count twice.")
    times["ours"] = times["ours"].plus(compaction * work.envs / period)
    for name, timing in times.items():
        report.timing(case, name, timing)
    report.figure(case, "one compaction, added pro rata", compaction * 1e3, "ms")
    speedup = times["TorchRL"].median / times["ours"].median
    report.figure(case, "speed-up", speedup, "x", at_least(2))
