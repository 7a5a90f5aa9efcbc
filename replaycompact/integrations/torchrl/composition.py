"""Refusing the TorchRL buffers that compaction would corrupt."""

from __future__ import annotations

from typing import Any

from torchrl.data.replay_buffers.her import HERReplayBuffer
from torchrl.data.replay_buffers.sample_units import Transition

UNORDERED = "compaction moves and evicts single rows, so neighbours are not consecutive steps"
UNSHARED = (
    "its rows, tree and compactions belong to one process, so another would write to a copy. "
    "Extend the buffer from the process that samples it"
)


def check_options(buffer: Any) -> None:
    """What can be judged before the buffer has made its parts."""
    if buffer._init_compilable:
        raise ValueError(
            "compilable is True, but torch.compile cannot trace a CompactingStorage's kernels or "
            "its decision to compact. Pass False, and compile the loss alone."
        )
    if isinstance(buffer, HERReplayBuffer):
        raise TypeError(
            f"{type(buffer).__name__} looks for goals in later rows, but {UNORDERED}. "
            "Give it a LazyTensorStorage."
        )
    if not isinstance(buffer._sample_unit, Transition | None):
        raise TypeError(
            f"sample_unit is a {type(buffer._sample_unit).__name__}, but {UNORDERED}. Store each "
            "sequence as one row instead."
        )


def check_parts(buffer: Any) -> None:
    """`share`, `set_sampler` and `set_writer` can undo this, so every read and write repeats it."""
    if buffer.shared:
        raise ValueError(f"shared is True, but a CompactingStorage cannot be shared: {UNSHARED}.")
    if not getattr(buffer._sampler, "_goes_by_key", False):
        raise TypeError(
            f"sampler is a {type(buffer._sampler).__name__}, which goes by slot, but {UNORDERED} "
            "and a slot changes hands. Pass sampler=CompactingSampler(), with "
            "priority=rc.Uniform() on the storage for uniform draws, or use make_replay_buffer."
        )
    if not getattr(buffer._writer, "_goes_by_key", False):
        raise TypeError(
            f"writer is a {type(buffer._writer).__name__}, which would overwrite the rows that "
            "compaction kept. Pass writer=CompactingWriter(), or use make_replay_buffer."
        )
