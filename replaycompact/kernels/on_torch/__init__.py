"""The plain statement of each kernel, in torch. It allocates freely but never waits for a GPU."""

from .compact import move, rank, rebuild_index_and_tree, select
from .rows import fans, find, gather, sample, update, write
from .runs import best_of_runs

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
    "write",
]
