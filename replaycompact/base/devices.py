"""Naming devices, allocating on them, copying between them and timing them."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")  # comparing with it is three times as fast as reading a `type`

# OpenMP's threads do not survive a fork, and waiting for them would hang the child.
forked = False
# A fork waits for whoever holds this, since the child would inherit a half-done compile's locks.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


def parse(name: str, value: torch.device | str | int) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name} is {value!r}. Pass a device, such as 'cpu' or 'cuda'.") from error


def resolve(name: str, value: torch.device | str | int) -> torch.device:
    """The device as tensors report it, such as `cuda:0` for `"cuda"`."""
    try:
        return torch.empty(0, device=parse(name, value)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).split(". ")[0].strip()
        raise ValueError(
            f"{name} is {value!r}, which torch cannot use here ({reason}). "
            "Pass 'cpu' or a device that is present."
        ) from error


def may_not_wait(source: Tensor, device: torch.device) -> bool:
    """Whether a copy to `device` can return early with the caller still free to change `source`.

    CUDA stages pageable memory before it returns, but reads pinned memory later.
    """
    return device.type == "cuda" and source.is_cpu and not source.is_pinned()


def moved(source: Tensor, device: torch.device) -> Tensor:
    return source.to(device, non_blocking=may_not_wait(source, device))


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph, instead of run."""
    return device != CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor that starts on a cache line and can be written in or out of inference mode."""
    with torch.inference_mode(False):
        if device.type != "cpu":
            return torch.zeros(count, dtype=dtype, device=device)
        # NumPy asks for huge pages, which random access needs, and touches none until used.
        size = count * dtype.itemsize
        raw = np.zeros(size + 128, np.uint8)
        start = -raw.ctypes.data % 64
        return torch.from_numpy(raw[start : start + size + 64])[:size].view(dtype)


class Stopwatch:
    """Times work on a device without waiting for it."""

    def __init__(self, device: torch.device, seconds: float = 0.0) -> None:
        self._device, self._seconds = device, seconds
        self._events: deque[list[torch.cuda.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cpu":
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start
            return
        while self._events and self._events[0][1].query():
            self._collect()
        stream = torch.cuda.current_stream(self._device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        events[0].record(stream)
        yield
        events[1].record(stream)
        self._events.append(events)

    def seconds(self) -> float:
        """The total so far. This waits for the timed work."""
        while self._events:
            self._collect()
        return self._seconds

    def _collect(self) -> None:
        start, end = self._events.popleft()
        end.synchronize()
        self._seconds += start.elapsed_time(end) / 1000
