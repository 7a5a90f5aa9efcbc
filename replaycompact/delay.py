"""Older pickles look for `DelayBuffer` here."""

from .simulation.delay import DelayBuffer as DelayBuffer
