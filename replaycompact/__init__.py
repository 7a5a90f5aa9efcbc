"""A prioritized replay buffer for PyTorch that compacts in place.

The names below and those under `replaycompact.integrations` are the public interface.
"""

from .batch import Batch, cat
from .buffer import ReplayBuffer
from .compaction.compact import compact_
from .compaction.compactor import InplacePERCompactor
from .kernels.workspace import Workspace
from .priority import LossAdjusted, Proportional, Uniform
from .retention import KeepNewest, KeepRandom, KeepTop, Retention, Rows

__all__ = [
    "Batch",
    "InplacePERCompactor",
    "KeepNewest",
    "KeepRandom",
    "KeepTop",
    "LossAdjusted",
    "Proportional",
    "ReplayBuffer",
    "Retention",
    "Rows",
    "Uniform",
    "Workspace",
    "cat",
    "compact_",
]
