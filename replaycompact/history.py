"""Older pickles look for `HistoryBuffer` here."""

from .simulation.history import HistoryBuffer as HistoryBuffer
