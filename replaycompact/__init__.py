"""A prioritized replay buffer for PyTorch that compacts in place.

The names below and those under `replaycompact.integrations` are the public interface.
"""

from .background import BackgroundWriter, Prefetcher
from .batch import Batch, cat
from .buffer import ReplayBuffer
from .compaction.compact import compact_
from .compaction.compactor import InplacePERCompactor
from .frames.options import SharedFrames
from .kernels.workspace import Workspace
from .priority import LossAdjusted, Proportional, Uniform
from .retention import KeepAll, KeepNewest, KeepRandom, KeepTop, Retention, Rows
from .samplers.hindsight import Hindsight
from .samplers.mix import Mix
from .samplers.returns import Returns
from .samplers.slices import Slices
from .sequences.buffer import SequenceBuffer
from .sequences.windows import SequenceBatch
from .simulation.history import DelayBuffer, HistoryBuffer

__all__ = [
    "BackgroundWriter",
    "Batch",
    "DelayBuffer",
    "Hindsight",
    "HistoryBuffer",
    "InplacePERCompactor",
    "KeepAll",
    "KeepNewest",
    "KeepRandom",
    "KeepTop",
    "LossAdjusted",
    "Mix",
    "Prefetcher",
    "Proportional",
    "ReplayBuffer",
    "Retention",
    "Returns",
    "Rows",
    "SequenceBatch",
    "SequenceBuffer",
    "SharedFrames",
    "Slices",
    "Uniform",
    "Workspace",
    "cat",
    "compact_",
]
