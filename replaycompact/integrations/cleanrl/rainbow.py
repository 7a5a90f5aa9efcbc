"""The buffer of CleanRL's Rainbow script."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...base.inputs import as_tensor, cast
from ...buffer import ReplayBuffer
from ...checkpoint.archive import PathLike
from ...frames.options import SharedFrames
from ...priority import Proportional
from ...retention import KeepNewest, Retention
from .adapter import BY_KEY, FILL, MAKE_ANOTHER, RESIZE, Adapter, device_for

_CUTS = 100  # episodes in a row that seem to be reset after one step, before a warning
_RETURNS = (
    "Returns are summed as steps are stored. To change them in a run, make the buffer with "
    "n_step=1 and draw from rc.Returns(rb.buffer, n_step, gamma), whose two can be assigned."
)
_ARRAYS = ("obs", "next_obs", "actions", "rewards", "dones")


class PrioritizedBatch(NamedTuple):
    """What `PrioritizedReplayBuffer.sample` gives: the Rainbow script's fields, and `discounts`."""

    observations: Tensor
    actions: Tensor  # int64 [batch, 1]
    rewards: Tensor  # float32 [batch, 1], summed over the row's k steps
    next_observations: Tensor
    dones: Tensor  # bool [batch, 1]
    indices: Tensor  # int64 [batch], for `update_priorities`
    weights: Tensor  # float32 [batch, 1]
    discounts: Tensor  # float32 [batch, 1]: gamma^k, and 0 after termination


class PrioritizedReplayBuffer(Adapter):
    """The class in `rainbow_atari.py`: one env, n-step returns, and by default a ring on the host.

    Observations keep the dtype of the first, except that float64 becomes float32.

    Unlike the original, it stores the last steps of an episode too, with shorter returns. Before a
    truncation those still bootstrap, so use `data.discounts` in place of
    `gamma_n * (1 - data.dones.float())`. To anneal `n_step` or `gamma`, make it with `n_step=1` and
    draw from `rc.Returns(rb.buffer, n_step, gamma)`.

    Args:
        device: Where samples are served.
        retention, frames, folder, seed: As for `rc.ReplayBuffer`, but the first defaults to
            `rc.KeepNewest()`.
        storage_device: Where the rows are kept.
    """

    _FIXED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("n_step", "gamma"), _RETURNS),
        **dict.fromkeys(("alpha", "eps"), MAKE_ANOTHER),
        **dict.fromkeys(("pos", "size"), FILL),
        **{f"buffer_{name}": BY_KEY for name in _ARRAYS},
        "capacity": RESIZE,
        "max_priority": "New rows take the largest stored priority. Call update_priorities.",
        "n_step_buffer": "Call rb.buffer.end_episodes() to close the waiting returns.",
    }
    _cuts = 0

    def __init__(
        self,
        capacity: int,
        obs_shape: Sequence[int],
        device: torch.device | str,
        n_step: int,
        gamma: float,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        retention: Retention | None = None,
        frames: SharedFrames | None = None,
        storage_device: torch.device | str = "cpu",
        folder: PathLike | None = None,
        seed: int | None = None,
    ) -> None:
        self._shape = tuple(obs_shape)
        buffer = ReplayBuffer(
            capacity,
            device=storage_device,
            sample_device=device_for(device),
            priority=Proportional(alpha, beta, eps),
            retention=KeepNewest() if retention is None else retention,
            n_step=n_step,
            gamma=gamma,
            frames=frames,
            folder=folder,
            seed=seed,
        )
        super().__init__(buffer)

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, truncated: Any = None
    ) -> None:
        """Store one step, with or without an env axis. `truncated` ends the n-step return too."""
        obs, next_obs = _row("obs", obs, self._shape), _row("next_obs", next_obs, self._shape)
        action = cast("action", _row("action", action, ()), torch.int64)
        cut = self._add(obs, action, reward, next_obs, done, truncated)
        # On a GPU, looking at the flags would wait.
        if cut is None or not cut.is_cpu or self.n_step == 1 or as_tensor("done", done).any():
            self._cuts = 0
            return
        self._cuts += 1
        if self._cuts == _CUTS:
            warnings.warn(
                f"For {_CUTS} steps obs has differed from the last next_obs, which is taken for a "
                f"reset, so returns have one step and not n_step={self.n_step}. Pass each step's "
                "next_obs as the following obs.",
                RuntimeWarning,
                stacklevel=2,
            )

    def sample(self, batch_size: int) -> PrioritizedBatch:
        """Draw transitions by priority, with their importance weights."""
        batch = self._draw(batch_size)
        return PrioritizedBatch(
            batch.obs,
            batch.action[:, None],
            batch.reward[:, None],
            batch.next_obs,
            batch.terminated[:, None],
            batch.key,
            batch.weight[:, None],
            batch.discount[:, None],
        )

    @property
    def n_step(self) -> int:
        return self.buffer.n_step

    @property
    def gamma(self) -> float:
        return self.buffer.gamma

    @property
    def alpha(self) -> float:
        return self.buffer.priority.params().alpha

    @property
    def eps(self) -> float:
        return self.buffer.priority.params().eps

    @property
    def capacity(self) -> int:
        return self.buffer.capacity

    @property
    def size(self) -> int:
        return len(self)


def _row(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """One env's value as `[1, *shape]`, with float64 narrowed to float32."""
    tensor = as_tensor(name, value)
    if tensor.shape not in (shape, (1, *shape)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}. Pass one env's {list(shape)}; for several "
            "envs, use rc.ReplayBuffer."
        )
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).reshape(1, *shape)
