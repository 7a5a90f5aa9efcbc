"""What every buffer offers of the row store beneath it, whatever its rows are."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import checks, compiled, devices, handles, serving
from .checkpoint.persistent import Parts, Persistent
from .kernels.state import zeros
from .priority import Priority
from .retention import Retention
from .serving import Kind
from .store.layout import Layout
from .store.resize import resize
from .store.stats import stats
from .versions import increment_versions

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Front(Persistent[Parts], Generic[Kind, Parts]):
    _kind: type[Kind]  # of batch

    def _install(self, parts: Any) -> None:
        """Subclasses call this once they have taken the store."""
        self.sample_device = parts.sample_device
        self._untruncated = zeros(self.num_envs, torch.bool, self.device)
        self._handle = handles.issue(self)

    @abstractmethod
    def _unknown(self) -> Layout:
        """What a buffer that has never been written serves, with no rows."""

    def sample(
        self, batch_size: int, *, beta: float | None = None, out: Kind | None = None
    ) -> Kind:
        """Draw rows in proportion to their mass: stratified, in random order, with replacement.

        Args:
            beta: The weights' exponent for this call, in place of `buffer.beta`.
            out: An earlier batch of this size, to fill instead of allocating a new one.
        """
        store, served = self._store, self._sample_device
        if is_dynamo_compiling():
            known = None if store.layout is None else store.layout.served
            return compiled.sample(self._handle, self._kind, known, batch_size, beta, out, served)
        size = checks.integer("batch_size", batch_size, 1, 2**30)
        with store.lock:  # or another thread could load rows of another layout meanwhile
            layout, device, targets = store.require_rows().served, store.device, None
            if out is not None:
                targets = serving.targets_in(self._kind, out, layout, size, served)
            if targets is not None and served == device and not layout.narrowed:
                drawn = targets
            else:
                drawn = serving.empty(layout, size, device)
            store.sample(drawn[:-2], drawn[-2], drawn[-1], beta)
        if out is None or targets is None:
            return serving.batch_of(self._kind, layout, drawn, served)
        if drawn is targets:
            increment_versions(targets)
        else:
            for target, tensor in zip(targets, drawn, strict=True):
                target.copy_(tensor, non_blocking=devices.may_not_wait(tensor, served))
        return out

    def priorities(self, keys: Any) -> Tensor:
        """Each row's last |TD error|, as float32 `[batch]`, with NaN where the row is gone."""
        return devices.moved(self._store.errors(keys), self._sample_device)

    def compact(self, keep: int) -> None:
        """Evict now, down to the best `keep // num_envs` rows of each lane."""
        keep = checks.integer("keep", keep, 0, self.capacity, ", the capacity")
        self._store.compact(keep // self.num_envs)

    def resize(self, capacity: int) -> None:
        """Move to new memory, keeping all that fits, or else what the retention policy values.

        The old and the new memory are both held until the move is done.
        """
        self._store.warn_of_graphs("resize")
        resize(self._store, capacity)

    def contents(self) -> Kind:
        """A copy of every stored row, by env and oldest first, with unit weights."""
        with self._store.lock:
            for batch in self._read(None):
                return batch
        layout = (self._store.layout or self._unknown()).served
        nothing = serving.empty(layout, 0, self.device)
        return serving.batch_of(self._kind, layout, nothing, self._sample_device)

    def chunks(self, size: int) -> Iterator[Kind]:
        """`contents()`, at most `size` rows at a time. The buffer may be used in between."""
        return self._read(checks.integer("size", size, 1))

    def _read(self, size: int | None) -> Iterator[Kind]:
        for layout, columns, key in self._store.read(size):
            tensors = [*columns, torch.ones_like(key, dtype=torch.float32), key]
            yield serving.batch_of(self._kind, layout.served, tensors, self._sample_device)

    def stats(self) -> dict[str, float]:
        """Fill, counters and quantiles, as flat numbers to log. This reads every row's error."""
        return stats(self._store)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the rows' age against their priority, on `ax` or a new figure. Needs matplotlib."""
        from .plot import plot

        return plot(self._store, ax)

    def __len__(self) -> int:
        return len(self._store)

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Assign to it to anneal. It stays 0 for unit weights."""
        return self._store.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._store.set_beta(value)

    @property
    def sample_device(self) -> torch.device:
        """Where batches are served. Assign None for the store's own device."""
        return self._sample_device

    @sample_device.setter
    def sample_device(self, value: torch.device | str | None) -> None:
        chosen = self.device if value is None else value
        self._sample_device = devices.resolve("sample_device", chosen)

    @property
    def capacity(self) -> int:
        return self._store.state.capacity

    @property
    def num_envs(self) -> int:
        return self._store.envs

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def backend(self) -> str:
        return self._store.backend

    @property
    def priority(self) -> Priority:
        return self._store.priority

    @property
    def retention(self) -> Retention:
        return self._store.retention
