"""A storage, sampler and writer for TorchRL's own replay buffers."""

from importlib.util import find_spec

if find_spec("torchrl") is None:
    raise ModuleNotFoundError(
        'The TorchRL adapter needs torchrl. In a clone, run: pip install ".[torchrl]"',
        name="torchrl",
    )

from .factory import make_replay_buffer
from .sampler import CompactingSampler
from .storage import CompactingStorage
from .writer import CompactingWriter

__all__ = ["CompactingSampler", "CompactingStorage", "CompactingWriter", "make_replay_buffer"]
