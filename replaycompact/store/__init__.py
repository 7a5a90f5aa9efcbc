"""The row store: named fields, keys, priorities and retention, with no notion of a transition.

Start with `rows.RowStore`. `protocols` says how a feature plugs into it.
"""

from ..kernels.state import EMPTY, NO_ERROR, Write
from .rows import RowStore

__all__ = ["EMPTY", "NO_ERROR", "RowStore", "Write"]
