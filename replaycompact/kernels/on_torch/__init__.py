"""The plain statement of each kernel, in torch. It allocates freely but never waits for a GPU."""

from .compact import move, select
from .evict import rank, settle
from .fold import fold
from .frames import assemble, share
from .sample import sample
from .tree import fans
from .update import find, update
from .windows import append
from .write import write

__all__ = [
    "append",
    "assemble",
    "fans",
    "find",
    "fold",
    "move",
    "rank",
    "sample",
    "select",
    "settle",
    "share",
    "update",
    "write",
]
