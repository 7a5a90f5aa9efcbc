"""`DelayBuffer`: a signal that reaches each env some steps late."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base import checks
from ..base.devices import zeros
from ..base.traceable import as_tensor
from .history import HistoryBuffer


class DelayBuffer:
    """Delays a signal by 0 to `max_delay` steps, chosen for each env. All delays start at 0.

    Args:
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses.
    """

    def __init__(
        self,
        max_delay: int,
        num_envs: int,
        device: torch.device | str = "cpu",
        *,
        backend: str | None = None,
    ) -> None:
        length = checks.integer("max_delay", max_delay, 0) + 1
        self._history = history = HistoryBuffer(length, num_envs, device, backend=backend)
        self._delays = zeros(history.num_envs, torch.int64, history.device)
        self._rows = zeros(history.num_envs, torch.int64, history.device).copy_(history._newest)

    def step(self, data: Any, *, out: Tensor | None = None) -> Tensor:
        """Take `[envs, ...]`, and return what each env was given its delay ago.

        Until that many steps have passed since its reset, an env gets its first value.

        Args:
            out: A tensor to fill, instead of allocating a new one. It may be `data`.
        """
        history = self._history
        if out is not None:
            frames = history._frames
            history._check_out(out, as_tensor("data", data)[:, None] if frames is None else frames)
        history.append(data)
        return history._pick(self._rows, out)

    def set_delays(self, delays: Any, *, mask_or_ids: Any = None) -> None:
        """Change the delays of all envs or some, from the next `step` on.

        Args:
            delays: One integer, or one for each env. With ids, one for each id.
            mask_or_ids: As for `reset`.
        """
        history = self._history
        mask, ids = history._selection(mask_or_ids)
        if ids is not None and len(ids) > self.num_envs:
            raise ValueError(f"mask_or_ids has {len(ids)} ids. Name each env at most once.")
        given = history._put("delays", delays, history._rows[: None if ids is None else len(ids)])
        if ids is not None:
            self._delays.index_copy_(0, ids, given)
        elif mask is not None:
            torch.where(mask, given, self._delays, out=self._delays)
        else:
            self._delays.copy_(given)
        torch.sub(history._newest, self._delays, out=self._rows)

    def reset(self, mask_or_ids: Any = None) -> None:
        """Forget the values on their way to some envs, or to all. Their delays stay.

        Args:
            mask_or_ids: A bool or float mask `[envs]`, or integer ids, or a slice.
        """
        self._history.reset(mask_or_ids)

    def __repr__(self) -> str:
        return f"DelayBuffer({self.max_delay}, {self.num_envs}, '{self.device}')"

    @property
    def delays(self) -> Tensor:
        """int64 `[envs]`, as a copy. Change them with `set_delays`."""
        return self._delays.clone()

    @property
    def max_delay(self) -> int:
        return self._history.length - 1

    @property
    def num_envs(self) -> int:
        return self._history.num_envs

    @property
    def device(self) -> torch.device:
        return self._history.device
