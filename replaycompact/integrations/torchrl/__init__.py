"""A storage, sampler and writer for TorchRL's own replay buffers."""

# ruff: noqa: E402
from ...base import optional

optional.require("torchrl", "torchrl")

from .factory import make_replay_buffer
from .sampler import CompactingSampler
from .storage import CompactingStorage
from .writer import CompactingWriter

__all__ = ["CompactingSampler", "CompactingStorage", "CompactingWriter", "make_replay_buffer"]
