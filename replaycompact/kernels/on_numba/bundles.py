"""Kernels that are needed together, and so are compiled, cached and loaded together."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from ...base import devices
from ...base.versions import cached_property
from .. import Row, announce, load_feature
from ..state import State
from . import cache, native
from .translate import argument_kinds, translate

_C_TYPES: dict[str, Any] = {"int": ctypes.c_int64, "float": ctypes.c_double}


class Bundle:
    """A feature makes one as `BUNDLE` in its `on_numba.py`, and passes that module's `__name__`."""

    def __init__(self, name: str, module: str | None = None) -> None:
        self.name, self._module = name, module
        self._source = cache.source_of(module) if module else b""
        self.functions: dict[str, Callable[..., None]] = {}
        self.addresses: dict[str, int] = {}  # empty until it is loaded

    def key(self) -> str:
        """What its machine code is cached under."""
        return cache.fingerprint(self._module, self._source)

    def kernel(self, function: Callable[..., None]) -> Kernel:
        """Decorates a function of ints and floats that Python calls. It runs without the GIL."""
        name = f"{function.__module__}.{function.__name__}"
        self.functions[name] = function
        return Kernel(self, name)


class Kernel:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self._bundle, self._name = bundle, name

    @cached_property
    def address(self) -> int:
        load(self._bundle)
        return self._bundle.addresses[self._name]

    @cached_property
    def run(self) -> Callable[..., None]:
        kinds = argument_kinds(self._bundle.functions[self._name])
        return ctypes.CFUNCTYPE(None, *[_C_TYPES[kind] for kind in kinds])(self.address)


ROWS = Bundle("rows")  # what every store does
COMPACTION = Bundle("compaction")
RUNS = Bundle("runs")  # for a store that keeps or evicts consecutive rows together


def load(*bundles: Bundle) -> None:
    """Make these ready to run: from the cache, or else by compiling them, which it announces."""
    if all(bundle.addresses for bundle in bundles):
        return
    with devices.compiling, global_compiler_lock, _no_garbage_collection():
        cache.prune_drafts()
        keys = {bundle: bundle.key() for bundle in bundles if not bundle.addresses}
        cached = {bundle: cache.find(bundle.name, key) for bundle, key in keys.items()}
        if None in cached.values():
            announce("CPU")
        for bundle, found in cached.items():
            if found is not None:
                _, code = found
            else:
                code = native.assemble(translate(bundle.functions), bundle.functions)
                cache.write(bundle.name, keys[bundle], code)
            bundle.addresses = native.load(code, bundle.functions)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Numba makes so many objects that the collector would go through torch's many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def warm_up(state: State, row: Row, packages: Collection[str], runs: bool) -> None:
    """Load the bundles that a store needs. Its sizes and fields make no difference on a CPU."""
    own = [ROWS] if state.ring else [ROWS, COMPACTION, RUNS] if runs else [ROWS, COMPACTION]
    load(*own, *[load_feature(package, "numba").BUNDLE for package in packages])
