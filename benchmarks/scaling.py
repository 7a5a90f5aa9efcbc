"""Ten times the rows: `compact_` in longer lanes and in more of them, and a whole buffer."""

from __future__ import annotations

from functools import partial

from .harness import Contender, Report, at_most, footprint, peak_bytes
from .replay_step import Ours
from .workloads.lanes import Lanes
from .workloads.steps import Workload


def run(report: Report) -> None:
    arrays(report)
    buffers(report)


def arrays(report: Report) -> None:
    envs, slots = (2, 256) if report.small else (32, 8192)
    sizes = {
        "base": Lanes(envs, slots, report.device),
        "10x the slots": Lanes(envs, 10 * slots, report.device),
        "10x the envs": Lanes(10 * envs, slots, report.device),
    }
    case = sizes["base"].label
    contenders = {name: lanes.ours("discard") for name, lanes in sizes.items()}
    times = report.race(case, contenders, rounds=2 if report.small else 31)
    base = times.pop("base").median
    for name, timing in times.items():
        report.figure(case, f"{name}: time over base", timing.median / base, "x", at_most(12))


def buffers(report: Report) -> None:
    """A step needs one more level of the tree. A compaction, and memory, need ten times as much."""
    rows, rounds, calls = (6400, 2, 3) if report.small else (1_000_000, 7, 400)
    case = f"a buffer of {rows:,} rows, 32 envs, batch 256, state 17, action 6"
    sizes = {"base": rows, "10x the rows": 10 * rows}
    works = {name: Workload(size, 32, 256, 17, 6, report.device) for name, size in sizes.items()}
    Ours(Workload(6400, 32, 256, 17, 6, report.device)).step()  # loading kernels takes memory too

    ours: dict[str, Ours] = {}

    def build(name: str) -> Ours:
        return ours.setdefault(name, Ours(works[name]))

    held = {name: footprint(partial(build, name), _steps, report.device) for name in sizes}
    # Too few steps to reach a compaction, which is timed on its own.
    steps = {f"step, {name}": Contender(each.step, calls=calls) for name, each in ours.items()}
    times = report.race(case, steps, rounds=rounds)
    compactions = {
        f"compaction, {name}": Contender(each.compact, each.fill) for name, each in ours.items()
    }
    times |= report.race(case, compactions, rounds=rounds)
    for job, due in (("step", 1.5), ("compaction", 12)):
        growth = times[f"{job}, 10x the rows"].median / times[f"{job}, base"].median
        report.figure(case, f"{job}: time over base", growth, "x", at_most(due))

    base, large = held.values()
    if base is None or large is None:
        report.skip("peak memory", "this system has no high-water mark that can be reset")
        return
    report.figure(case, "memory, 10x the rows", large / 1e6, "MB")
    report.figure(case, "memory over base", large / max(base, 1), "x", at_most(10.5))
    for name, each in ours.items():
        each.fill()
        share = 100 * (peak_bytes(each.compact, report.device) or 0) / each.buffer.nbytes
        report.figure(case, f"compaction's extra peak, {name}", share, "%", at_most(1))


def _steps(ours: Ours) -> None:
    for _ in range(3):
        ours.step()
