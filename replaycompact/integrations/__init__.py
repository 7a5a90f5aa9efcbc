"""Adapters for other frameworks. Each module imports its own, so import the one you need."""

from .hook import CleanRLReplayBufferInplaceHook

__all__ = ["CleanRLReplayBufferInplaceHook"]
