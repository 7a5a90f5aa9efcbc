"""The one timer: contenders take turns, so that a busy spell on the machine slows them all."""

from __future__ import annotations

import gc
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch


@dataclass(frozen=True)
class Contender:
    """Something to time.

    Args:
        run: The timed work.
        setup: Untimed work before each turn, such as making fresh data.
        calls: How many times a turn calls `run`. Times are for one call.
    """

    run: Callable[[], object]
    setup: Callable[[], object] | None = None
    calls: int = 1


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, from each round."""

    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def quartiles(self) -> tuple[float, float]:
        low, high = np.quantile(self.seconds, [0.25, 0.75])
        return float(low), float(high)

    def plus(self, seconds: float) -> Timing:
        return Timing(tuple(each + seconds for each in self.seconds))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def race(
    contenders: Mapping[str, Contender], device: torch.device, *, rounds: int, warmup: int = 1
) -> dict[str, Timing]:
    """Give every contender one turn a round, after `warmup` rounds that do not count."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    # A fixed order would always hand the same contender the caches that another has filled.
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(warmup + rounds):
        shuffler.shuffle(order)
        for name in order:
            seconds[name].append(_turn(contenders[name], device))
    return {name: Timing(tuple(turns[warmup:])) for name, turns in seconds.items()}


def latencies(
    runs: Mapping[str, Callable[[], object]], device: torch.device, *, calls: int, rounds: int
) -> dict[str, Timing]:
    """The time of each single call in `rounds` turns of `calls`, after a turn of warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}

    def timed(name: str) -> None:
        start = time.perf_counter()
        runs[name]()
        synchronize(device)
        seconds[name].append(time.perf_counter() - start)

    contenders = {name: Contender(partial(timed, name), calls=calls) for name in runs}
    race(contenders, device, rounds=rounds)
    return {name: Timing(tuple(each[calls:])) for name, each in seconds.items()}


def _turn(contender: Contender, device: torch.device) -> float:
    if contender.setup is not None:
        contender.setup()
    # A collection would charge one contender for the garbage of all.
    collecting = gc.isenabled()
    gc.disable()
    try:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(contender.calls):
            contender.run()
        synchronize(device)
        return (time.perf_counter() - start) / contender.calls
    finally:
        if collecting:
            gc.enable()
