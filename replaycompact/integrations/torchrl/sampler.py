"""TorchRL's `PrioritizedSampler`, on the row store's tree."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, Sampler

from ...base import checks
from ...base.inputs import as_tensor
from ...store import RowStore
from .._errors import needs_errors
from .storage import CompactingStorage, one_each

_PATIENCE = 1000  # samples with no TD error reported, before a buffer that needs them warns


class CompactingSampler(PrioritizedSampler):
    """Draws from a `CompactingStorage` by that storage's `priority`.

    Unlike `PrioritizedSampler`'s, its draws are stratified, and a new row takes the largest error
    among the stored rows, not the largest ever seen.

    Args:
        reduction: How several errors for one row become one: `"max"`, `"min"`, `"mean"`,
            `"median"` or `"sum"`.
    """

    _goes_by_key = True  # for `composition.check_parts`
    _patience = _PATIENCE  # samples left, or 0 never to warn
    _default_was_read = False

    # `update_tensordict_priority` ignores any sampler that is no `PrioritizedSampler`. That
    # class's own constructor is not called, since it builds trees from the C++ extension.
    def __init__(self, *, reduction: str = "max") -> None:
        checks.one_of("reduction", reduction, ("max", "min", "mean", "median", "sum"))
        self.reduction = reduction
        self._storage: CompactingStorage | None = None
        self._expects_reset = False
        self._added: Any = None

    def register_storage(self, storage: CompactingStorage, *, new_buffer: bool = False) -> None:
        """The storage calls this when a buffer joins the two, as TorchRL does for a writer."""
        self._storage = storage
        if new_buffer:
            # It will give all stored rows the default priority. They have their own, so that one
            # update is ignored.
            self._expects_reset = len(storage) > 0

    def _using(self, storage: Any) -> CompactingStorage:
        storage = self._storage if storage is None else storage
        if not isinstance(storage, CompactingStorage):
            found = "None" if storage is None else f"a {type(storage).__name__}"
            raise TypeError(
                f"storage is {found}. Put the CompactingSampler in a buffer with a "
                "CompactingStorage, which holds the priorities."
            )
        self._storage = storage
        return storage

    @property
    def _store(self) -> RowStore:
        return self._using(None).table.store

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[Any, Tensor]]:
        """The drawn rows' indices, and a dict with their `priority_weight`."""
        storage, size = self._using(storage), checks.integer("batch_size", batch_size, 1, 2**30)
        if (generator := self._rng) is not None:
            self._store.reseed(
                torch.randint(2**62, (), generator=generator, device=generator.device)
            )
        drawn = self._draw(storage, size)
        if self._patience > 1:
            self._patience -= 1
        elif self._patience and needs_errors(storage.table.store):
            self._patience = 0
            warnings.warn(
                f"After {_PATIENCE} samples no td_error has been reported, so priorities play no "
                "part in what is drawn or kept. Set batch['td_error'], which a loss writes only "
                "in its forward, and call rb.update_tensordict_priority(batch).",
                RuntimeWarning,
                stacklevel=2,
            )
        return drawn

    def _draw(self, storage: CompactingStorage, size: int) -> tuple[Tensor, dict[Any, Tensor]]:
        index, weight = storage.table.draw(size)
        return index, {"priority_weight": weight}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Record TD errors. An index that is repeated takes its largest.

        A batch without `td_error` changes no priority.
        """
        table = self._using(storage).table
        if self._expects_reset:
            self._expects_reset = False
            return
        index, errors = table.integers(index), as_tensor("priority", priority)
        was_read, self._default_was_read = self._default_was_read, False
        # For a batch with no `td_error`, TorchRL reads `default_priority` and expands it. That is
        # no measurement, and would raise every sampled row to the top.
        if was_read and errors.stride() == (0,):
            return
        if index.ndim != 1 or errors.shape != index.shape:
            index, errors = (
                index.reshape(-1),
                one_each(errors, index.shape, self.reduction).reshape(-1),
            )
        added, self._added = self._added, None
        with table.store.lock:
            keys = table.keys(index)
            # `TensorDictReplayBuffer.add` follows each row with `default_priority`. To record
            # that would pass an inherited error off as measured, and it would never fall again.
            if added is not None and _is_echo(table.store, index, added, keys, errors):
                return
            table.store.update(keys, errors)
        self._patience = 0

    def add(self, index: Any) -> None:
        """Note a new row. The storage has given it its priority already."""
        self._added = index

    def extend(self, index: Any) -> None:
        """New rows need nothing, since the storage has given them their priority."""
        self._added = None

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Give these rows `default_priority`."""
        self._using(storage)
        self._added = None
        self.update_priority(index, self._store.default_error())

    @property
    def default_priority(self) -> float:
        """The largest measured error among the stored rows, or 1. A new row starts with it."""
        self._default_was_read = True
        return float(self._store.default_error())

    @property
    def alpha(self) -> float:
        """The priorities' exponent, which the storage's `priority` fixes."""
        return self._store.params.alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        if value != self.alpha:
            raise ValueError(
                f"alpha is {value}, but the storage's is fixed at {self.alpha}. Choose it with "
                "priority= when you make the storage, and schedule beta alone."
            )

    @property
    def beta(self) -> float:
        """The importance weights' exponent. It can be assigned or scheduled, up to 1."""
        return self._store.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._store.set_beta(value)

    @property
    def eps(self) -> float:
        """What is added to each error, which the storage's `priority` fixes."""
        return self._store.params.eps

    @eps.setter
    def eps(self, value: float) -> None:
        if value != self.eps:
            raise ValueError(
                f"eps is {value}, but the storage's is fixed at {self.eps}. Choose it with "
                "priority= when you make the storage."
            )

    # Programs older than TorchRL's properties assign to these, which must not be ignored.
    _alpha, _beta, _eps = alpha, beta, eps

    @property
    def max_size(self) -> int:
        """The storage's capacity."""
        return self._store.state.capacity

    @property
    def device(self) -> torch.device:
        """The storage's device."""
        return self._store.device

    def _empty(self) -> None:
        self._added = None

    def state_dict(self) -> dict[str, Any]:
        """Empty, since priorities, beta and the random state are all saved with the storage."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """There is nothing to restore: see `state_dict`."""
        self._added = None

    def dumps(self, path: str | Path) -> None:
        """There is nothing to write: see `state_dict`."""
        pass

    def loads(self, path: str | Path) -> None:
        """There is nothing to read: see `state_dict`."""
        self._added = None

    def __getstate__(self) -> dict[str, Any]:
        return Sampler.__getstate__(self)

    def __repr__(self) -> str:
        return f"CompactingSampler(reduction={self.reduction!r})"


def _is_echo(store: RowStore, index: Tensor, added: Any, keys: Tensor, errors: Tensor) -> bool:
    """Whether an update gives the rows that were just added the error that they have."""
    added = torch.as_tensor(added, device=index.device)
    if added.shape not in ((), index.shape) or not (index == added).all():
        return False
    return torch.equal(store.errors(keys), errors.to(store.device, torch.float32))
