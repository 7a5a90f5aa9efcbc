"""Which bundles a store needs. Its sizes and its fields make no difference on a CPU."""

from __future__ import annotations

from collections.abc import Collection

from ..state import State
from ..warm import Row
from .bundles import COMPACTION, FRAMES, NSTEP, ROWS, WINDOWS, load

_EXTRAS = {"fold": NSTEP, "share": FRAMES, "append": WINDOWS}


def warm_up(state: State, row: Row, extras: Collection[str]) -> None:
    own = [ROWS] if state.ring else [ROWS, COMPACTION]
    load(*own, *[_EXTRAS[name] for name in extras])
