"""A batch of transitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .base import devices, nest
from .base.versions import register_dataclass
from .sequences.windows import SequenceBatch


@dataclass(eq=False)
class Batch:
    """Transitions as contiguous `[batch, ...]` tensors that never alias the store. A pytree.

    The learning target is always `reward + discount * value(next_obs)`.
    """

    obs: Any  # nested as it was added
    action: Any  # nested as it was added
    reward: Tensor  # float32 [batch], summed over k steps, where k is at most `n_step`
    next_obs: Any  # the observation after those k steps
    terminated: Tensor  # bool [batch]
    truncated: Tensor  # bool [batch]
    discount: Tensor  # float32 [batch]: gamma^k, and 0 after termination
    weight: Tensor  # float32 [batch], the importance weight
    key: Tensor  # int64 [batch], for `update_priorities`
    extras: Any = field(default_factory=dict)  # from the first of the k steps

    def __len__(self) -> int:
        return self.key.shape[0]

    @property
    def valid(self) -> Tensor:
        """Where there is a transition: `key >= 0`. `get` and `Slices` give zeros elsewhere."""
        return self.key >= 0

    __iter__ = None  # or `obs, action, *_ = batch` would quietly unpack its rows

    def __getitem__(self, index: Any) -> Batch:
        """Index every field along its leading axes, as in `batch[:n]` or `batch[batch.valid]`."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, str) or part is Ellipsis for part in parts):
            raise TypeError(
                f"A Batch was indexed with {index!r}. Index its leading axes, as in batch[:n] or "
                "batch[:, 0], and read a field as batch.obs."
            )
        self.key[index]  # refuses an index that would reach into the rows' own axes
        return self._mapped(lambda tensor: tensor[index])

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Batch:
        """This batch with every field on `device`."""
        device = devices.parse("device", device)
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def _mapped(self, change: Callable[[Any], Any]) -> Batch:
        def mapped(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: mapped(part) for key, part in value.items()}
            if isinstance(value, tuple):
                return getattr(type(value), "_make", tuple)(mapped(part) for part in value)
            return None if value is None else change(value)

        return replace(self, **{f.name: mapped(getattr(self, f.name)) for f in fields(self)})


register_dataclass(Batch, "replaycompact.Batch")
Kind = TypeVar("Kind", Batch, SequenceBatch)


def cat(batches: Iterable[Kind]) -> Kind:
    """Join batches, in order.

    A key means something only to the buffer that it came from. After joining batches from
    several buffers, give each buffer back its own slice of the keys.
    """
    parts: list[Any] = list(batches) if isinstance(batches, Iterable) else []
    if not any(parts and all(isinstance(p, k) for p in parts) for k in (Batch, SequenceBatch)):
        held = sorted({type(part).__name__ for part in parts})
        raise TypeError(
            f"batches is a {type(batches).__name__} that holds {held or 'no batches'}. "
            "Pass a list of one or more Batch, or of SequenceBatch."
        )
    joined: dict[str, Any] = {}
    for name in [entry.name for entry in fields(parts[0])]:
        if any(absent := [getattr(part, name) is None for part in parts]):
            if not all(absent):
                raise ValueError(
                    f"batches[{absent.index(True)}].{name} is None, but not every batch's is. "
                    "Read them with the same fields=."
                )
            joined[name] = None
            continue
        spec = nest.spec_of(name, getattr(parts[0], name))
        leaves = [
            nest.flatten(spec, f"batches[{i}].{name}", getattr(part, name))
            for i, part in enumerate(parts)
        ]
        columns = zip(nest.paths(spec, name), *leaves, strict=True)
        tensors = (_join(path, column) for path, *column in columns)
        joined[name] = nest.unflatten(
            spec, tensors, (sum(map(len, parts)), *parts[0].key.shape[1:])
        )
    return type(parts[0])(**joined)


def _join(path: str, tensors: list[Tensor]) -> Tensor:
    forms = [f"{t.dtype} rows of shape {list(t.shape[1:])} on '{t.device}'" for t in tensors]
    for i, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"batches[{i}].{path} has {form}, but batches[0].{path} has {forms[0]}. "
                "Give their buffers the same fields and sample_device."
            )
    return torch.cat(tensors)
