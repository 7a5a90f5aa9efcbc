"""Older pickles look for `DelayBuffer` here."""

from .simulation.history import DelayBuffer as DelayBuffer
