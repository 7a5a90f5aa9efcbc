"""Compressed frames on seven Atari games, beside raw ones, sb3-extra-buffers, cpprb and SB3.

Without the games, it draws a stream of its own. Peers that are not installed are left out.

Each game gives at least 20,000 steps of random play. Ours is a prioritized ring, and goes round
twice. Memory is the more of what is allocated and what is resident, so bookkeeping, garbage and
spare room count. SB3 and sb3-extra-buffers 0.5 have `optimize_memory_usage`.

Of 21 settings tried for sb3-extra-buffers, the three here are the smallest, the fastest to sample
and the fastest to add. It compresses each stack alone, so the two slow ones take an even sample of
the steps: one in 50 for `zstd22`, which takes about 15 ms a stack, and one in 5 for `lz4-block/9`.
Another 500 stacks of each game, drawn at random, gave `zstd22` a mean of 1,007 bytes, with a
standard error of 3.

Times vary between runs: in two, Riverraid's batch of 512 took 1.4 times as long as with raw frames.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

import replaycompact as rc

from .harness import Contender, Report, Target, at_least, at_most, footprint, race
from .workloads import recordings
from .workloads.recordings import Recording

GAMES = "Pong", "Breakout", "Seaquest", "MsPacman", "Qbert", "Enduro", "Riverraid"
OURS, RAW, PEER = "ours, compressed", "ours, raw", "sb3-extra-buffers"
# Of its methods and levels, the smallest, the fastest to sample and the fastest to add. It
# compresses each stack alone, so the slow ones take only one in so many steps of the whole game.
SETTINGS = {"zstd22": 50, "lz4-block/9": 5, "lz4-block/0": 1}
SMALLEST, FASTEST = f"{PEER}, zstd22", (f"{PEER}, lz4-block/9", f"{PEER}, lz4-block/0")
BYTES = "bytes for a stored transition"


class Filled(NamedTuple):
    add: Callable[[], object]  # the recording's next step
    sample: Callable[[int], object]
    nbytes: Callable[[], int]  # what it has allocated, whether or not it has touched it
    rows: Callable[[], int]


def ours(
    rows: int, play: Recording, device: torch.device, *, compress: bool, **given: Any
) -> Filled:
    options: dict[str, Any] = {"retention": rc.KeepNewest(), "device": device, "seed": 0} | given
    buffer = rc.ReplayBuffer(rows, frames=rc.SharedFrames(4, compress=compress), **options)
    steps = map(play.step, count())
    return Filled(
        lambda: buffer.add(*next(steps)), buffer.sample, lambda: buffer.nbytes, buffer.__len__
    )


def sb3(rows: int, play: Recording, device: torch.device, method: str | None = None) -> Filled:
    """SB3's own buffer, or with a `method`, that of sb3-extra-buffers."""
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    cls: Any = ReplayBuffer
    options: dict[str, Any] = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    if method is not None:
        from sb3_extra_buffers.compressed import CompressedReplayBuffer

        cls, options["compression_method"] = CompressedReplayBuffer, method
    images = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = cls(rows, images, spaces.Discrete(18), device, **options)
    steps = map(play.step, count(0, max(len(play.done) // rows, 1)))

    def add() -> None:
        obs, action, reward, next_obs, done = next(steps)
        buffer.add(obs, next_obs, action, reward, done, [{}])

    def nbytes() -> int:
        arrays = [array for array in vars(buffer).values() if isinstance(array, np.ndarray)]
        objects = buffer.observations.flat if method else ()
        return sum(array.nbytes for array in arrays) + sum(map(sys.getsizeof, objects))

    return Filled(add, buffer.sample, nbytes, buffer.size)


def cpprb_of(rows: int, play: Recording, device: torch.device) -> Filled:
    import cpprb

    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {"dtype": np.int64}}
    buffer = cpprb.ReplayBuffer(
        rows, fields | {"rew": {}, "done": {}}, next_of="obs", stack_compress="obs"
    )
    steps = map(play.step, count())

    def add() -> None:
        obs, action, reward, next_obs, done = next(steps)
        obs, next_obs = obs.transpose(0, 2, 3, 1), next_obs.transpose(0, 2, 3, 1)
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done[0]:
            buffer.on_episode_end()

    def sample(size: int) -> object:
        return [torch.as_tensor(array, device=device) for array in buffer.sample(size).values()]

    return Filled(add, sample, lambda: 0, buffer.get_stored_size)


def run(report: Report) -> None:
    rows = 300 if report.small else 20_000
    streams: dict[str, Callable[[], Recording]]
    if all(map(report.installed, ("ale_py", "cv2", "stable_baselines3"))):
        games = GAMES[: 1 if report.small else None]
        streams = {game: partial(recordings.atari, game, rows) for game in games}
    else:
        rows = min(rows, 8000)
        streams = {"drawn sprites": partial(recordings.drawn, rows)}

    results: dict[str, list[float]] = defaultdict(list)
    for name, make in streams.items():
        case, play = f"{name}, {rows:,} slots", make()
        buffers, found = sizes(report, case, rows, play)
        for label, value in (found | times(report, case, rows, play, buffers)).items():
            results[label].append(value)
        del buffers
    summarize(report, results)
    random_bytes(report, rows if len(streams) > 1 else rows // 4)
    if not report.on_gpu:
        name = "MsPacman" if "MsPacman" in streams else name
        scattered(report, rows, name, streams[name]())
        floats(report, rows // 2)


def makers_for(report: Report, play: Recording) -> dict[str, tuple[Callable[[int], Filled], int]]:
    """How to make each buffer, and one in how many steps it takes."""
    both: dict[str, Any] = {"play": play, "device": report.device}
    makers: dict[str, tuple[Callable[[int], Filled], int]] = {
        OURS: (partial(ours, **both, compress=True), 1),
        RAW: (partial(ours, **both, compress=False), 1),
    }
    if report.installed("stable_baselines3"):
        makers["SB3"] = partial(sb3, **both), 1
        if all(map(report.installed, ("sb3_extra_buffers", "zstd", "lz4"))):
            for method, every in SETTINGS.items():
                makers[f"{PEER}, {method}"] = partial(sb3, **both, method=method), every
    if report.installed("cpprb"):
        makers["cpprb"] = partial(cpprb_of, **both), 1
    return makers


def fill(
    report: Report, make: Callable[[int], Filled], rows: int, steps: int
) -> tuple[Filled, int]:
    """A buffer after that many steps, and the more of what it has allocated and has resident."""
    made: list[Filled] = []

    def build(rows: int, steps: int) -> None:
        made[:] = [make(rows)]
        for _ in range(steps):
            made[0].add()

    build(2, 3)  # compiled code and imports are not the buffer's memory
    made.pop().sample(1)
    on_host = getattr(make, "func", None) is not ours
    place = torch.device("cpu") if on_host else report.device
    resident = footprint(partial(build, rows, steps), lambda _: None, place)
    if resident is None:
        build(rows, steps)
    # Pages are too coarse a measure for a few hundred stacks.
    return made[0], max(made[0].nbytes(), (resident or 0) if rows >= 1000 else 0)


def sizes(
    report: Report, case: str, rows: int, play: Recording
) -> tuple[dict[str, Filled], dict[str, float]]:
    """Full rings, and their sizes by the labels that `summarize` knows."""
    buffers, found = {}, {}
    for name, (make, every) in makers_for(report, play).items():
        own = max(rows // every, 2)
        # Ours goes round again, so that its garbage and its spare room count.
        laps = (1.25 if report.on_gpu else 2) if name in (OURS, RAW) else 1
        buffers[name], held = fill(report, make, own, int(laps * own))
        found[f"{name}: {BYTES}"] = each = held / buffers[name].rows()
        report.figure(case, f"{name}: {BYTES}", each, "bytes")
    return buffers, found


def times(
    report: Report, case: str, rows: int, play: Recording, buffers: dict[str, Filled]
) -> dict[str, float]:
    found: dict[str, float] = {}
    for size in (32, 512):
        calls = 1 if report.small else max(1024 // size, 4)
        draws = {
            name: Contender(partial(buffer.sample, size), calls=calls)
            for name, buffer in buffers.items()
            if name != SMALLEST
        }
        timings = report.race(f"{case}, batch {size}", draws, rounds=2 if report.small else 9)
        found |= {f"{name}: sample {size}": each.median for name, each in timings.items()}

    # A turn of ours spans its sweeps and collections. Putting the step together is not counted.
    steps, turn = map(play.step, count()), rows // (16 if report.on_gpu else 6)
    adds = {
        name: Contender(buffer.add, calls=turn if name in (OURS, RAW) else max(turn // 30, 1))
        for name, buffer in buffers.items()
        if name != SMALLEST
    }
    adds["step"] = Contender(partial(next, steps), calls=turn)
    timings = race(adds, report.device, rounds=3)
    overhead = timings.pop("step").median
    for name, timing in timings.items():
        report.timing(f"{case}, add", name, net := timing.plus(-overhead))
        found[f"{name}: add"] = net.median
    return found


def summarize(report: Report, results: dict[str, list[float]]) -> None:
    each = {label: np.array(values) for label, values in results.items()}
    case, mine = "mean of the streams", each[f"{OURS}: {BYTES}"].mean()
    for label, values in each.items():
        if label.endswith(BYTES):
            target = at_most(1000) if label.startswith(OURS) else None
            report.figure(case, label, values.mean(), "bytes", target)
    if (smallest := each.get(f"{SMALLEST}: {BYTES}")) is not None:
        report.figure(case, "size, of the peer's smallest", mine / smallest.mean(), "x", at_most(1))

    def ratios(name: str, values: np.ndarray, target: Target) -> None:
        report.figure(case, name, values.mean(), "x", target)
        worst = values.max() if target.relation == "at most" else values.min()
        report.figure("worst of the streams", name, worst, "x", target)

    for job, most in (("sample 32", 1.3), ("sample 512", 1.3), ("add", 2)):
        mine = each[f"{OURS}: {job}"]
        ratios(f"{job}: time over raw frames", mine / each[f"{RAW}: {job}"], at_most(most))
        if smallest is not None and job != "add":
            best = np.min([each[f"{name}: {job}"] for name in FASTEST], 0)
            ratios(f"{job}: speed-up over the peer's fastest", best / mine, at_least(5))


def random_bytes(report: Report, rows: int) -> None:
    play = recordings.noise(rows)
    for retention in (rc.KeepNewest(), rc.KeepTop())[: 1 if report.on_gpu else 2]:
        case, rows_held, taken = f"random bytes, {rows:,} slots, {retention}", [], []
        for compress in (True, False):
            make = partial(ours, play=play, device=report.device, compress=compress)
            buffer, held = fill(report, partial(make, retention=retention), rows, 2 * rows)
            rows_held.append(buffer.rows())
            taken.append(held)
        report.figure(case, "rows, of raw frames'", rows_held[0] / rows_held[1], "x", at_least(1))
        report.figure(case, "memory, of raw frames'", taken[0] / taken[1], "x", at_most(1.05))


def scattered(report: Report, rows: int, name: str, play: Recording) -> None:
    """`KeepTop` with independent errors leaves short runs, and each keeps a base alive."""
    for retention in (rc.KeepTop(), rc.KeepTop(run=128)):
        case, rng = f"{name}, {rows:,} slots, {retention}", np.random.default_rng(0)
        frames = rc.SharedFrames(4, compress=True)
        buffer = rc.ReplayBuffer(rows, frames=frames, retention=retention, seed=0)
        for lap in range(1, 3 if report.small else 17):
            for t in range((lap - 1) * rows, lap * rows):
                obs, action, reward, next_obs, done = play.step(t)
                buffer.add(obs, action, reward, next_obs, done, td_error=rng.lognormal(size=1))
            if lap in (1, 4, 8, 12, 16):
                report.figure(
                    case, f"lap {lap}: memory for each slot", buffer.nbytes / rows, "bytes"
                )
        stats = buffer.stats()
        live = 100 * stats["compressed_bytes"] / stats["compressed_pool_bytes"]
        report.figure(case, "share of the pool that is live, at the end", live, "%")


def floats(report: Report, rows: int) -> None:
    """Observations of 1,024 floats, of which some change at each step, and the rest rarely."""
    rng = np.random.default_rng(0)
    walk = (0.01 * rng.standard_normal((rows + 1, 1, 1024), np.float32)).cumsum(0)
    quarter = np.where(np.arange(1024) < 256, walk, walk[np.arange(rows + 1) // 200 * 200])
    for name, states, dtype in (
        ("all change", walk, torch.float32),
        ("all change, as bfloat16", walk, torch.bfloat16),
        ("a quarter change", quarter, torch.float32),
    ):
        stored = []
        for compress in (True, False):
            frames = rc.SharedFrames(1, compress=compress, frames_per_row=1)
            buffer = rc.ReplayBuffer(rows, frames=frames, storage_dtypes={"obs": dtype})
            for t in range(rows):
                buffer.add(states[t], [0], [0.0], states[t + 1], [False])
            stored.append(buffer.nbytes)
        report.figure("1,024 floats", f"{name}: memory, of raw frames'", stored[0] / stored[1])
