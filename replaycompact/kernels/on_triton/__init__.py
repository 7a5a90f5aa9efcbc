"""The GPU kernels. They keep four rules, since the interpreter that tests them hides races:

- programs of one launch never read what another writes, atomics aside;
- within a program, a barrier separates a load from a store to the same address;
- offsets in bytes are int64, and int32 holds only the numbers of rows, nodes and draws, which
  stay under 2^31;
- no size that changes from call to call is a compile-time constant, unless it is rounded to one
  of a few powers of two.
"""

from ..on_torch.runs import best_of_runs  # a GPU sorts fast enough
from .move import move
from .rank import rank, rebuild_index_and_tree
from .sample import gather, sample
from .select import select
from .tree import fans
from .update import find, update
from .warm import warm_up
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
