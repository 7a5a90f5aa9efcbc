"""Replay that is sharded over Ray actors."""

# ruff: noqa: E402
from ...base import optional

optional.require("ray", "ray")

from .buffer import ShardedReplayBuffer
from .local import local_cluster

__all__ = ["ShardedReplayBuffer", "local_cluster"]
