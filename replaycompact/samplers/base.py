"""What the samplers that join a row to its neighbours have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from ..base import checks
from ..base.checks import FixedSettings
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..core.buffer import intake_of
from ..kernels import warm_up
from ..retention import KeepAll, Retention, is_ring, run_of
from ..store import RowStore
from .forms import Form
from .stretches import PACKAGE, SamplerKernels, kernels_for


class StretchSampler(FixedSettings, ABC):
    """It keeps nothing that a checkpoint would need, and its keys are its buffer's."""

    def __init__(self, buffer: ReplayBuffer, run: int) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"buffer is a {type(buffer).__name__}. Pass an rc.ReplayBuffer.")
        self._buffer = buffer
        self._require_runs(run)
        self._attach()

    def _attach(self) -> None:
        self._store: RowStore = intake_of(self._buffer).store
        self._kernels: SamplerKernels = kernels_for(self._store)
        self._accepted: tuple[Retention | None, int | str | None] = None, None
        self._form: Form | None = None
        load_kernels(self._store)

    @property
    def buffer(self) -> ReplayBuffer:
        return self._buffer

    @abstractmethod
    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch: ...

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Record new TD errors in the buffer, for the rows of `batch.key`."""
        self._buffer.update_priorities(keys, td_error)

    def get(self, keys: Any, fields: Any = None) -> Batch:
        """The rows as the buffer stores them."""
        return self._buffer.get(keys, fields=fields)

    def update(self, keys: Any, **values: Any) -> None:
        """Rewrite fields of the stored rows, as `ReplayBuffer.update` does."""
        self._buffer.update(keys, **values)

    def _require_runs(self, run: int) -> None:
        """Refuse a buffer that does not keep `run` consecutive single steps together."""
        name, buffer = type(self).__name__, self._buffer
        if buffer.n_step != 1:
            raise ValueError(
                f"buffer has n_step={buffer.n_step}, and {name} needs single steps. Make the "
                "buffer with n_step=1. rc.Returns can then sum n-step returns as it draws."
            )
        policy = buffer.retention
        whole = is_ring(policy) or isinstance(policy, KeepAll)
        kept = run_of(policy) or 1
        if not whole and not isinstance(kept, str) and kept < run:
            raise ValueError(
                f"buffer has retention={policy}, but {name} needs at least {run} consecutive rows "
                "to be kept together, or else a row's neighbours would survive because of their "
                f"own errors. Give the policy run='episode' or run={run} or more, or pass "
                "rc.KeepNewest() or rc.KeepAll()."
            )

    def _prepare(
        self, batch_size: int, run: int, names: Collection[str] | None = None, *steps: int
    ) -> Form:
        """Check a call. Hold the lock, since `load_state_dict` can change the buffer's settings."""
        store, form = self._store, self._form
        lead = checks.integer("batch_size", batch_size, 1, 2**30), *steps
        policy, kept = self._accepted
        if store.retention is not policy or run_of(policy) != kept or self._buffer.n_step != 1:
            self._require_runs(run)
            self._accepted = store.retention, run_of(store.retention)
        layout = store.require_rows().served
        if form is None or form.layout is not layout or form.lead != lead:
            names = layout.fields if names is None else names
            self._form = form = Form(layout, names, lead, store.device)
        return form

    _DERIVED: tuple[str, ...] = ("_store", "_kernels", "_accepted", "_form")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(self._DERIVED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()


def load_kernels(store: RowStore) -> None:
    """Compile now, and not at the first draw. A GPU needs only kernels that the store has."""
    if store.backend == "numba":
        warm_up("numba", store.state, ((), 0), [PACKAGE])
