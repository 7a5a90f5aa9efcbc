"""The GPU kernels. They keep four rules, since the interpreter that tests them hides races:

- programs of one launch never read what another writes, atomics aside;
- within a program, a barrier parts a load from a store to the same address;
- offsets are int64;
- no size that changes from call to call is a compile-time constant.
"""

from ..on_torch import fans
from .evict import rank, settle
from .fold import fold
from .frames import assemble, share
from .move import move
from .sample import sample
from .select import select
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
