"""Compiling what a store will need before its first rows, so that nothing stalls in mid-run."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Collection

from .state import State

Row = tuple[tuple[tuple[int, int], ...], int]  # the arguments of `State.add_rows`


def warm_up(backend: str, state: State, row: Row, extras: Collection[str]) -> None:
    """Compile or load the kernels of a store with such rows, and leave the store as it is.

    Args:
        extras: Those of `Backend`'s `"fold"`, `"share"` and `"append"` that it will call too.
    """
    if backend != "torch":
        importlib.import_module(f"..on_{backend}.warm", __name__).warm_up(state, row, extras)


def warm_up_cpu_compaction() -> None:
    """Compile or load what compacts any arrays on a CPU."""
    from .on_numba import bundles

    bundles.load(bundles.COMPACTION)


def announce(kind: str) -> None:
    """Say why the program waits. A back end calls this once it finds that it must compile."""
    logging.getLogger("replaycompact").warning(
        "replaycompact is compiling its %s kernels, which takes some seconds and is then cached.",
        kind,
    )
