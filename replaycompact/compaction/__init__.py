"""In-place compaction of arrays that the caller owns.

A *hole* is a slot below `keep` whose row is evicted, and a *mover* is a kept row from above it.
"""

from ..kernels import warm_up_cpu_compaction
from ..kernels.spans import Array
from ..kernels.workspace import Workspace

__all__ = ["Array", "Workspace", "warm_up_cpu_compaction"]
