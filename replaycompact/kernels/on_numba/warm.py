"""Which bundles a store needs. Its sizes and its fields make no difference on a CPU."""

from __future__ import annotations

from collections.abc import Collection

from .. import Row, load_feature
from ..state import State
from .bundles import COMPACTION, ROWS, load


def warm_up(state: State, row: Row, packages: Collection[str]) -> None:
    own = [ROWS] if state.ring else [ROWS, COMPACTION]
    load(*own, *[load_feature(package, "numba").BUNDLE for package in packages])
