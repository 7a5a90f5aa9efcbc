"""The cache's key: a hash of everything that goes into the kernels' machine code."""

from __future__ import annotations

import hashlib
import sys
from importlib import resources
from typing import Any

import llvmlite
import numba
import numpy as np

from . import native

_PACKAGE = __name__.rpartition(".")[0]


def _read_sources() -> dict[str, bytes]:
    """This back end's files, the definitions that back ends share, and how LLVM is run."""
    root = resources.files(_PACKAGE.partition(".")[0])
    files = {"base/versions.py": root / "base" / "versions.py"}
    for folder in ("kernels", "kernels/on_numba"):
        files |= {f"{folder}/{file.name}": file for file in (root / folder).iterdir()}
    return {
        name: hashlib.sha256(file.read_bytes()).digest()
        for name, file in files.items()
        if name.endswith((".py", ".pyc")) and file.is_file()
    }


# Read while these files are being imported. By the time that a kernel is first called, an upgrade
# may have replaced them, and the old code must not be saved under the new one's key.
SOURCES = _read_sources()


def source_of(module: str) -> bytes:
    """A hash of a feature's module. Like `SOURCES`, it must be read during the import."""
    found: Any = sys.modules[module]
    return hashlib.sha256(found.__loader__.get_data(found.__file__)).digest()


def _constants(feature: str | None) -> list[tuple[str, str, object]]:
    """The numbers that kernels can name, as they are now, whichever file they came from."""
    return sorted(
        (module, name, value)
        for module in list(sys.modules)
        if module.startswith(f"{_PACKAGE}.") or module == feature
        for name, value in vars(sys.modules[module]).items()
        if name.isupper() and isinstance(value, int | float)
    )


def fingerprint(feature: str | None = None, source: bytes = b"") -> str:
    versions = sys.version_info[:3], numba.__version__, llvmlite.__version__, np.__version__
    everything = sorted(SOURCES.items()), source, _constants(feature), versions, native.target()
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]
