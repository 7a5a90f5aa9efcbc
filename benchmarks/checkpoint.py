"""Saving and loading, beside a raw write and read of as many bytes.

Files go to the system's temporary folder, which `TMPDIR` moves to the disk of interest.
"""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import replaycompact as rc

from .harness import Contender, Report, at_least, at_most, peak_bytes

ENVS, STATE, ACTION = 32, 64, 16
ROW_BYTES = 592  # two states, an action, a reward, a discount and two flags, padded


def run(report: Report, *, gigabytes: float = 4) -> None:
    size = int(2e7 if report.small else gigabytes * 1e9)
    rounds = 1 if report.small else 3
    buffer = filled(size // ROW_BYTES, report.device)
    case = f"{size / 1e9:g} GB of rows, state {STATE}, action {ACTION}"
    with tempfile.TemporaryDirectory() as folder:
        ours, raw = Path(folder, "buffer.zip"), Path(folder, "raw")
        save, load = partial(buffer.save, ours), partial(rc.ReplayBuffer.load, ours)
        cpu, held = torch.device("cpu"), buffer.nbytes
        peaks = {"save": peak_bytes(save, cpu)}
        size = ours.stat().st_size
        report.figure(case, "file", size / 1e9, "GB")

        # Random bytes, since a file system may compress others.
        block = np.random.default_rng(0).bytes(1 << 26)
        writes = {
            "save": Contender(save, ours.unlink),
            "raw write": Contender(partial(write, raw, block, size), partial(raw.unlink, True)),
        }
        times = report.race(case, writes, rounds=rounds, warmup=0)
        ratio = times["raw write"].median / times["save"].median
        report.figure(case, "save: speed over a raw write", ratio, "x", at_least(1 / 3))

        states = {"cached": warm}
        if hasattr(os, "posix_fadvise"):
            states["uncached"] = forget
        else:
            report.skip("uncached loads", "this system cannot drop one file from its cache")
        for state, prepare in states.items():
            reads = {
                f"load, {state}": Contender(load, partial(prepare, ours)),
                f"raw read, {state}": Contender(partial(read, raw), partial(prepare, raw)),
            }
            loaded, plain = report.race(case, reads, rounds=rounds, warmup=0).values()
            ratio = plain.median / loaded.median
            report.figure(case, f"load, {state}: speed over raw", ratio, "x", at_least(1 / 3))

        peak = peak_bytes(load, cpu)
        peaks["load"] = peak and max(peak - (0 if report.on_gpu else held), 0)
    for name, extra in peaks.items():
        if extra is None:
            report.skip("peak memory", "this system has no high-water mark that can be reset")
        else:
            report.figure(case, f"{name}: extra peak on the host", extra / 1e6, "MB")
            report.figure(
                case, f"{name}: share of the buffer", 100 * extra / held, "%", at_most(10)
            )


def filled(capacity: int, device: torch.device) -> rc.ReplayBuffer:
    buffer = rc.ReplayBuffer(capacity, num_envs=ENVS, device=device, seed=0)
    slots, steps = buffer.capacity // ENVS, 512
    obs, action = (torch.randn(ENVS, steps, size, device=device) for size in (STATE, ACTION))
    reward = torch.randn(ENVS, steps, device=device)
    for start in range(0, slots, steps):
        o, a, r = (part[:, : slots - start] for part in (obs, action, reward))
        buffer.extend(o, a, r, o, r > 2, td_error=r)
    return buffer


def write(path: Path, block: bytes, size: int) -> None:
    with open(path, "wb") as file:
        for start in range(0, size, len(block)):
            file.write(memoryview(block)[: size - start])
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> None:
    """Into new memory, as a load must."""
    np.fromfile(path, np.uint8)


def warm(path: Path) -> None:
    block = bytearray(1 << 24)
    with open(path, "rb") as file:
        while file.readinto(block):
            pass


def forget(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
