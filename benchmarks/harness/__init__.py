"""What the comparisons share: the timer, the memory probe and the format of results."""

from .memory import footprint, peak_bytes
from .report import Figure, Report, Target, at_least, at_most
from .timer import Contender, Timing, latencies, race

__all__ = [
    "Contender",
    "Figure",
    "Report",
    "Target",
    "Timing",
    "at_least",
    "at_most",
    "footprint",
    "latencies",
    "peak_bytes",
    "race",
]
