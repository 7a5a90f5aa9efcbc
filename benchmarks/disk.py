"""Rows in a folder: a step beside one in memory, draws from disk, and a buffer beyond memory.

Files go to the system's temporary folder, which `TMPDIR` moves to the disk of interest.

A step is `add`, `sample(out=)` and `update_priorities`, with its share of compactions, on 0.5 GB of
rows. The files are written back before every 100 steps, so that writes pay for their page faults.
Uncached draws are also timed with Linux's read-ahead always on and always off. The buffer turns it
off while `sample` draws rows of up to 64 KiB.

The buffer beyond memory is three times its process's limit. Its rows are checked at the end, as is
that it fails without a folder. Its times are single runs, which vary by 2x and more. The limit is
`RLIMIT_DATA`, which bounds the heap and all other private memory, but not the page cache, as a
container's limit does. The cache is emptied before each stage, but a container that evicts during
one would be slower.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

import replaycompact as rc
from replaycompact.disk import advice

from .harness import Contender, Report, Timing, at_least, at_most

# The bytes of an observation, the envs, and the batch size.
ROWS = {
    "states, 0.5 kB a row": (256, 16, 256),
    "small images, 14 kB a row": (84 * 84, 1, 32),
    "Atari stacks, 56 kB a row": (4 * 84 * 84, 1, 32),
    "two cameras, 786 kB a row": (2 * 3 * 256 * 256, 1, 32),
    "two cameras, in batches of 8": (2 * 3 * 256 * 256, 1, 8),
}


def run(report: Report) -> None:
    if sys.platform != "linux" or report.on_gpu:
        return report.skip("rows on disk", "this is measured on a CPU under Linux")
    for case in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            cached_steps(report, case, Path(folder))
    for case in list(ROWS)[:-1]:  # the last differs only in its batch size
        with tempfile.TemporaryDirectory() as folder:
            uncached_draws(report, case, Path(folder))
    beyond_memory(report)


def filled(case: str, nbytes: float, folder: Path | None) -> rc.ReplayBuffer:
    width, envs, _ = ROWS[case]
    buffer = rc.ReplayBuffer(int(nbytes) // (2 * width), num_envs=envs, folder=folder, seed=0)
    slots, steps = buffer.capacity // envs, max(1, 2**22 // (envs * width))
    obs = torch.randint(256, (envs, steps, width), dtype=torch.uint8)
    for start in range(0, slots, steps):
        part = obs[:, : slots - start]
        reward = torch.rand(part.shape[:2])
        buffer.extend(part, reward, reward, part, reward > 2, td_error=reward)
    return buffer


def cached_steps(report: Report, case: str, folder: Path) -> None:
    """Add, sample and update. Each turn follows a write-back, as the system makes every so often.

    After one, the first write to each page faults again, which is the cost of a cached file.
    Batches are refilled, since allocating large ones would take most of both times.
    """
    (width, envs, size), nbytes = ROWS[case], 8e6 if report.small else 5e8
    obs, reward = torch.randint(256, (envs, width), dtype=torch.uint8), torch.rand(envs)
    values = obs, reward, reward, obs, reward > 2
    buffers = {"memory": filled(case, nbytes, None), "folder": filled(case, nbytes, folder)}

    def step(buffer: rc.ReplayBuffer, batch: rc.Batch, errors: Any) -> None:
        buffer.add(*values)
        buffer.update_priorities(buffer.sample(size, out=batch).key, next(errors))

    errors, calls = torch.rand(61, size).unbind(), 2 if report.small else 100
    contenders = {
        f"step, {name}": Contender(
            partial(step, buffer, buffer.sample(size), itertools.cycle(errors)),
            partial(write_back, folder),
            calls,
        )
        for name, buffer in buffers.items()
    }
    memory, disk = report.race(case, contenders, rounds=2 if report.small else 15).values()
    ratio = disk.median / memory.median
    report.figure(case, "cached step: time over memory", ratio, "x", at_most(1.5))


def uncached_draws(report: Report, case: str, folder: Path) -> None:
    """A batch of 32 with nothing cached, as the buffer draws it and with either advice forced."""
    buffer = filled(case, 8e6 if report.small else 5e8, folder)

    def draw(narrow: float) -> None:
        with mock.patch.object(advice, "NARROW_ROW_BYTES", narrow):
            buffer.sample(32)

    limits = {"ours": advice.NARROW_ROW_BYTES, "reading ahead": 0, "not reading ahead": 2**62}
    contenders = {
        f"uncached draw, {name}": Contender(partial(draw, limit), partial(forget, folder))
        for name, limit in limits.items()
    }
    ours, *forced = report.race(case, contenders, rounds=2 if report.small else 9).values()
    best = min(timing.median for timing in forced)
    report.figure(case, "uncached draw: time over the better advice", ours.median / best)


def beyond_memory(report: Report) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        limit, nbytes, seconds = child.submit(live_limited, Path(folder), report.small).result()
    case = "two cameras, in a process with limited memory"
    report.figure(case, "the process's limit", limit / 1e9, "GB")
    report.figure(case, "the buffer over the limit", nbytes / limit, "x", at_least(3))
    for name, taken in seconds.items():
        report.timing(case, name, Timing((taken,)))


def live_limited(folder: Path, small: bool) -> tuple[int, int, dict[str, float]]:
    """Limit this process for good, and take a buffer of three times that through its life.

    RLIMIT_DATA bounds private memory, which is all that a process cannot give back: its heap,
    stacks and tensors. It does not bound the page cache, so that is emptied before each stage.
    """
    import resource

    width = 2 * 3 * 256 * 256
    pattern = torch.randint(256, (1, width), dtype=torch.uint8)

    def fill(buffer: rc.ReplayBuffer, count: int) -> None:
        for serial in range(count):
            obs, error = pattern + serial % 251, torch.rand(1)
            buffer.add(obs, [serial], error, obs + 1, [False], td_error=error)

    def check(batch: rc.Batch) -> None:
        obs = pattern + (batch.key % 251).byte()[:, None]
        whole = torch.equal(batch.obs, obs) and torch.equal(batch.next_obs, obs + 1)
        if not (whole and torch.equal(batch.action, batch.key)):
            raise AssertionError("a row came back altered")

    def timed(name: str, work: Callable[[], Any]) -> Any:
        forget(folder)
        start = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - start
        return result

    # A small buffer first, so that the limit leaves room for the kernels and threads.
    fill(buffer := rc.ReplayBuffer(4), 8)
    check(buffer.sample(8))
    limit = psutil.Process().memory_info().data + 200_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    capacity = 20 if small else 3 * limit // (2 * width) + 1
    if not small:
        with suppress(MemoryError):
            fill(rc.ReplayBuffer(capacity), 1)
            raise AssertionError("this system does not enforce the limit")

    seconds: dict[str, float] = {}
    buffer, path = rc.ReplayBuffer(capacity, folder=folder, seed=0), folder / "buffer.zip"
    timed("fill", lambda: fill(buffer, capacity))
    nbytes = buffer.nbytes
    timed("save", lambda: buffer.save(path))
    buffer = rc.ReplayBuffer(1)  # so that the disk holds two copies at most
    buffer = timed("load", lambda: rc.ReplayBuffer.load(path, folder=folder))
    path.unlink()
    timed("compact to 75%", lambda: buffer.compact(3 * capacity // 4))
    check(timed("sample 32", lambda: buffer.sample(32)))
    timed("resize to 50%", lambda: buffer.resize(capacity // 2))
    for batch in buffer.chunks(8):
        check(batch)
    if len(buffer) != capacity // 2:
        raise AssertionError(f"{len(buffer)} rows are left of {capacity // 2}")
    return limit, nbytes, seconds


def descriptors(folder: Path) -> list[int]:
    """One for each file in `folder` that this process has open, though it has no name."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder.resolve():
                found[link.stat().st_ino] = int(link.name)
    return list(found.values())


def write_back(folder: Path) -> None:
    for number in descriptors(folder):
        os.fsync(number)


def forget(folder: Path) -> None:
    """Drop the folder's files from the page cache, which keeps whatever is dirty or mapped."""
    write_back(folder)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {folder.resolve()}/" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
    named = [os.open(path, os.O_RDONLY) for path in folder.iterdir()]
    for number in descriptors(folder):
        os.posix_fadvise(number, 0, 0, os.POSIX_FADV_DONTNEED)
    for number in named:
        os.close(number)
