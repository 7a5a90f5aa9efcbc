"""The CPU kernels. They take raw addresses, so one compiled copy serves every layout.

Most get their arguments as a *job*: a list of integers, which the kernel reads back with `words`.
`translate`, `native`, `cache` and `bundles` turn them into machine code.
"""

from .bundles import warm_up
from .move import move
from .rank import rank, rebuild_index_and_tree
from .runs import best_of_runs
from .sample import gather, sample
from .select import select
from .tree import fans
from .update import find, update
from .write import write

__all__ = [
    "best_of_runs",
    "fans",
    "find",
    "gather",
    "move",
    "rank",
    "rebuild_index_and_tree",
    "sample",
    "select",
    "update",
    "warm_up",
    "write",
]
