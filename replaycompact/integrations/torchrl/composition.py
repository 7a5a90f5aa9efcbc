"""Fitting a TorchRL buffer to our storage, and refusing those that compaction would corrupt."""

# ruff: noqa: SLF001, since TorchRL keeps a buffer's parts and options under private names
from __future__ import annotations

from typing import Any

from torchrl.data.replay_buffers.her import HERReplayBuffer
from torchrl.data.replay_buffers.sample_units import Transition
from torchrl.data.replay_buffers.storages.utils import _collate_id

UNORDERED = "compaction moves and evicts single rows, so neighbours are not consecutive steps"
UNSHARED = (
    "its rows, tree and compactions belong to one process, so another would write to a copy. "
    "Extend the buffer from the process that samples it"
)


def adapt(buffer: Any, ndim: int) -> None:
    """Check and set the options of a buffer that has not yet made its sampler and writer."""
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
            f"sample_unit is a {type(buffer._sample_unit).__name__}, but {UNORDERED}. Use "
            "make_replay_buffer(..., slice_len=), or store each sequence as one row."
        )
    if buffer._dim_extend not in (None, ndim - 1):
        raise ValueError(
            f"dim_extend is {buffer._dim_extend}. Leave it out, and pass batches as [rows], "
            "or as [envs, time] with ndim=2."
        )
    # Rows lie in one lane whatever `ndim` is, so the buffer must transpose nothing.
    buffer._dim_extend = 0
    # TorchRL knows a default only for its own storages.
    buffer._init_collate_fn = buffer._init_collate_fn or _collate_id


def check_parts(buffer: Any) -> None:
    """Refuse a shared buffer, and any sampler or writer but ours."""
    if buffer.shared:
        raise ValueError(f"shared is True, but a CompactingStorage cannot be shared: {UNSHARED}.")
    if not getattr(buffer._sampler, "_goes_by_key", False):
        raise TypeError(
            f"sampler is a {type(buffer._sampler).__name__}, which goes by slot, but {UNORDERED} "
            "and a slot changes hands. Pass sampler=CompactingSampler(), with "
            "priority=rc.Uniform() on the storage for uniform draws, or use make_replay_buffer, "
            "whose slice_len= draws slices."
        )
    if not getattr(buffer._writer, "_goes_by_key", False):
        raise TypeError(
            f"writer is a {type(buffer._writer).__name__}, which would overwrite the rows that "
            "compaction kept. Pass writer=CompactingWriter(), or use make_replay_buffer."
        )


def check_buffers(storage: Any) -> Any:
    """Check a storage's buffers again, and return a `TensorDictReplayBuffer` among them, if any.

    `share`, `set_sampler` and `set_writer` tell the storage nothing, so every read and write asks.
    """
    found = None
    for buffer in storage._attached_entities:
        check_parts(buffer)
        buffer._sampler.register_storage(storage)
        found = buffer if buffer._is_tensordict else found
    return found


def sampler_of(buffer: Any) -> Any:
    return buffer._sampler


def refuse_setting(name: str) -> None:
    """Refuse an assignment to a buffer or a storage that would make an attribute nothing reads."""
    if name == "beta":
        raise AttributeError("beta cannot be assigned here. Assign rb.sampler.beta.")
    if name in ("alpha", "eps", "priority", "retention", "folder", "seed", "backend"):
        raise AttributeError(f"{name} cannot be assigned. Pass it to make_replay_buffer.")
