"""`Returns`: n-step returns that are summed at each draw, so that the horizon can change."""

from __future__ import annotations

import torch
from torch import Tensor

from ..base import checks, inputs
from ..base.devices import capturing, moved
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..core.transitions import REWARD, TERMINATED
from .base import StretchSampler


class Returns(StretchSampler):
    """Batches like those of `ReplayBuffer(n_step=, gamma=)`, from a buffer of single steps.

    The horizon stops where the row's stretch does, and `discount` says so. `n_step` and `gamma`
    can be assigned at any time, and the buffer's own `gamma` plays no part. Nor does a stored
    `discount`, even one that `update` has changed.

    It follows updates to the stored rewards and flags. On a CPU, a sum of finite rewards that
    overflows float32 raises.
    """

    _DERIVED = (*StretchSampler._DERIVED, "_powers")  # noqa: SLF001

    def __init__(self, buffer: ReplayBuffer, n_step: int, gamma: float) -> None:
        self._n_step, self.gamma = checks.integer("n_step", n_step, 1), gamma
        self._powers: tuple[tuple[int, float], Tensor] | None = None
        super().__init__(buffer, self._n_step)

    @property
    def n_step(self) -> int:
        return self._n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._require_runs(n_step := checks.integer("n_step", value, 1))
        self._n_step = n_step

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = checks.real("gamma", value, 0, 1)

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw rows whose `reward` is the return, with the `next_obs` and flags of its end."""
        store = self._store
        with store.lock:
            form = self._prepare(batch_size, self._n_step)
            *columns, weight, key = arrays = form.empty()
            # What a row takes from its first step comes before what it takes from its last.
            first = len(columns) + TERMINATED - len(form.layout.fields["next_obs"].columns)
            store.sample(columns[:first] + [None] * (len(columns) - first), weight, key, beta)
            last = [None] * first + columns[first:]
            self._kernels.fold(store, key, self._powers_of_gamma(), last)
            # Checked on the host only, since reading them from a GPU would wait for it.
            if key.is_cpu and not inputs.far_from_overflow(columns[REWARD]):
                self._refuse_overflow(key[columns[REWARD].isinf()])
        return form.batch(form.served(arrays, self._buffer.sample_device))

    def _refuse_overflow(self, keys: Tensor) -> None:
        """These rows' returns are infinite, which is right only where one of their rewards is."""
        steps = self._buffer.follow(keys, min(self._n_step, self._store.state.slots))
        rewards = self._buffer.get(steps, ("reward",)).reward
        if (finite := rewards[rewards.isfinite().all(1)]).numel():
            raise ValueError(
                f"A stored reward is {finite.view(-1)[finite.abs().argmax()].item():.3g}, and a "
                f"sum of n_step={self._n_step} rewards overflows torch.float32. Scale or clip the "
                "rewards, and rewrite the stored ones with buffer.update(keys, reward=...)."
            )

    def _powers_of_gamma(self) -> Tensor:
        n, gamma = wanted = min(self._n_step, self._store.state.slots), self._gamma
        if capturing(self._store.device):  # a graph needs a copy of its own
            return gamma ** torch.arange(n + 1, dtype=torch.float64, device=self._store.device)
        if self._powers is None or self._powers[0] != wanted:
            powers = [gamma**k for k in range(n + 1)]
            on_host = torch.tensor(powers, dtype=torch.float64, device="cpu")
            self._powers = wanted, moved(on_host, self._store.device)
        return self._powers[1]
