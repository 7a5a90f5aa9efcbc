"""The CPU kernels. They take raw addresses, so one compiled copy serves every layout."""

from .evict import rank, settle
from .fold import fold
from .frames import assemble, share
from .history import shift
from .move import move
from .sample import sample
from .select import select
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
    "shift",
    "update",
    "write",
]
