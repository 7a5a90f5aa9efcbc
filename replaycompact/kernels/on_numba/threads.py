"""A pool for `nogil` kernels. Numba's own pools are unsafe after a fork or from two threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

# Waking a thread costs about as much as moving this many bytes.
_GRAIN = 1 << 19


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "replaycompact")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def parts_for(work: int) -> int:
    """How many ways to split a job that is worth `work` bytes of copying."""
    if work < 2 * _GRAIN or (threads := torch.get_num_threads()) == 1:
        return 1
    # Several parts to a thread, so that one that wakes late does not hold up the rest.
    return min(work // _GRAIN, 4 * threads)


def spread(kernel: Callable[..., Any], parts: int, *args: Any) -> None:
    """Call `kernel(*args, part, parts)` for every part, on as many threads as torch uses."""
    if parts == 1:
        kernel(*args, 0, 1)
        return
    todo = iter(range(parts))

    def drain() -> None:
        for part in todo:
            kernel(*args, part, parts)

    helpers = [_pool().submit(drain) for _ in range(min(parts, torch.get_num_threads()) - 1)]
    try:
        drain()
    finally:
        # Even after an interrupt, no thread may go on writing to the caller's memory.
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    for helper in helpers:
        helper.result()
