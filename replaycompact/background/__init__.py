"""Writing and sampling on a thread of their own."""

from .prefetcher import Prefetcher
from .writer import BackgroundWriter

__all__ = ["BackgroundWriter", "Prefetcher"]
