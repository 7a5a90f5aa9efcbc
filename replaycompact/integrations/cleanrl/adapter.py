"""What the two CleanRL buffers share."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...batch import Batch
from ...buffer import ReplayBuffer
from ...core.buffer import intake_of
from .. import _jumps as jumps
from .._errors import needs_errors

_PATIENCE = 1000  # samples with no TD error reported, before a buffer that needs them warns

# Remedies for assignments that would do nothing.
MAKE_ANOTHER = "Make a new buffer with that value."
RESIZE = "Call rb.buffer.resize(capacity), which counts the rows of all envs."
BY_KEY = "Rewrite stored rows with rb.buffer.update(data.indices, reward=...), and so on."
FILL = "Rows are counted as they are added. To drop some, call rb.buffer.compact(keep)."
# What the originals lack. A user's subclass may have attributes of its own by these names.
_OPTIONS = {
    **dict.fromkeys(
        ("priority", "alpha", "retention", "frames", "storage_device", "folder"), MAKE_ANOTHER
    ),
    "seed": "Call rb.buffer.reseed(seed).",
}


def device_for(device: torch.device | str) -> torch.device | str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return device


class Adapter:
    """Holds an `rc.ReplayBuffer` as `buffer`, where `stats()`, `save` and the rest are."""

    # The original's attributes that cannot be assigned here, each with what to do instead.
    _FIXED: ClassVar[dict[str, str]] = {}
    _last: dict[str, Tensor]  # a copy of the last step's `next_obs`
    _intake: object = None  # the buffer's at that step, which a load replaces

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._patience = _PATIENCE  # samples left, or 0 never to warn

    def __setattr__(self, name: str, value: Any) -> None:
        remedy = self._FIXED.get(name)
        if remedy is None and name in _OPTIONS:
            remedy = _OPTIONS[name] if type(self).__module__.startswith("replaycompact.") else None
        if remedy is None:
            object.__setattr__(self, name, value)
        elif "buffer" not in vars(self):  # still being made
            vars(self)[name] = value
        elif not hasattr(self, name) or not _same(value, getattr(self, name)):
            shown = f"{value!r}" if isinstance(value, int | float) else f"a {type(value).__name__}"
            raise AttributeError(
                f"{name} cannot be set to {shown}, since the buffer would not follow it. {remedy}"
            )

    def _add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, truncated: Any
    ) -> Tensor | None:
        """End the episodes of the envs that jumped to `obs`, store the step, and return those."""
        buffer, now = self.buffer, jumps.arrays_of("obs", obs)
        intake = intake_of(buffer)
        if known := intake is self._intake:
            cut = jumps.jumped(self._last, now)
        else:
            cut = jumps.jumped_from_stored(buffer, now)
        if cut is not None:
            buffer.end_episodes(cut)
        buffer.add(obs, action, reward, next_obs, done, truncated=truncated)
        arrays = jumps.arrays_of("next_obs", next_obs)
        self._last = {path: array.detach().clone() for path, array in arrays.items()}
        if not known:
            self._intake = intake
        return cut

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_intake": None}

    def _draw(self, batch_size: int) -> Batch:
        batch = self.buffer.sample(batch_size)
        if self._patience > 1:
            self._patience -= 1
        elif self._patience and needs_errors(intake_of(self.buffer).store):
            self._patience = 0
            warnings.warn(
                f"After {_PATIENCE} samples no TD error has been reported, so priorities play no "
                "part in what is drawn or kept. Call rb.update_priorities(data.indices, td).",
                RuntimeWarning,
                stacklevel=3,
            )
        return batch

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Record TD errors, `[batch]` or `[batch, 1]`, for the rows of `data.indices`.

        Those are keys and not positions, so an update made after a compaction reaches its own row.
        A buffer that needs errors and has had none after 1,000 samples warns. A retention policy of
        your own needs them once a compaction has seen it read `rows.error` or `rows.measured`.
        """
        self.buffer.update_priorities(indices, priorities)
        self._patience = 0

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Assign to it to anneal."""
        return self.buffer.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.buffer.beta = value

    @property
    def device(self) -> torch.device:
        """Where samples are served."""
        return self.buffer.sample_device

    @device.setter
    def device(self, value: torch.device | str) -> None:
        self.buffer.sample_device = device_for(value)

    def __len__(self) -> int:
        return len(self.buffer)


def _same(value: Any, current: Any) -> bool:
    return value is current or (isinstance(value, Real) and value == current)
