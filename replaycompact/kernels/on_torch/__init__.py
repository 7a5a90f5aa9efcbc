"""The plain statement of each kernel, in torch. It allocates freely but never waits for a GPU."""

from .compact import move, select
from .rank import rank, rebuild_index_and_tree
from .sample import sample
from .tree import fans
from .update import find, update
from .write import write

__all__ = [
    "fans",
    "find",
    "move",
    "rank",
    "rebuild_index_and_tree",
    "sample",
    "select",
    "update",
    "write",
]
