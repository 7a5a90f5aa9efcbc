"""The error for a feature whose optional dependency is missing or too old."""

from __future__ import annotations

from importlib import metadata
from importlib.util import find_spec

from .versions import release

# The floors of pyproject.toml below which an adapter would fail with an obscure error.
OLDEST = {"stable_baselines3": "2.7", "torchrl": "0.15"}


def require(module: str, extra: str) -> None:
    """Raise unless the top-level `module`, which `extra` of pyproject.toml installs, is there."""
    if find_spec(module) is None:
        # The project is not on PyPI, where its bare name could fetch someone else's package.
        raise ModuleNotFoundError(
            f"This part of replaycompact needs {module}, which is not installed. "
            f'In a clone of replaycompact, run: pip install ".[{extra}]"',
            name=module,
        )
    if module not in OLDEST:
        return
    try:
        found = metadata.version(module)
    except metadata.PackageNotFoundError:  # a checkout or a nightly build
        return
    if release(found) < release(OLDEST[module]):
        raise ImportError(
            f"This part of replaycompact needs {module} {OLDEST[module]} or later, and this is "
            f'{found}. In a clone of replaycompact, run: pip install ".[{extra}]"',
            name=module,
        )
