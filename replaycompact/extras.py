"""The error for a feature whose optional dependency is not installed."""

from __future__ import annotations

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    """Raise unless the top-level `module`, which `extra` of pyproject.toml installs, is there."""
    if find_spec(module) is None:
        # The project is not on PyPI, where its bare name could fetch someone else's package.
        raise ModuleNotFoundError(
            f"This part of replaycompact needs {module}, which is not installed. "
            f'In a clone of replaycompact, run: pip install ".[{extra}]"',
            name=module,
        )
