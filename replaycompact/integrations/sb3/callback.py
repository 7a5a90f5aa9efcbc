"""What the buffer cannot do alone, because SB3 never shows it the agent."""

from __future__ import annotations

import math
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback

from ...base import checks
from ...priority import Proportional
from .buffer import PrioritizedReplayBuffer
from .hindsight import PrioritizedHerReplayBuffer

# Not their subclasses, whose own behaviour a copy would lose.
_STOCK = buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer, HerReplayBuffer


class PrioritizedReplayCallback(BaseCallback):
    """Anneals beta, logs `store.stats()`, and fits the buffer to its agent.

    SB3 never shows a buffer its agent, so before the first step the callback does these things:

    - It converts one of SB3's own buffers, as after `load_replay_buffer` or RL Zoo's `-i`, with the
      agent's `replay_buffer_kwargs`. A subclass of one is refused.
    - For n-step returns, it passes on the agent's `gamma`, and its `n_steps` if that is above 1,
      though SB3 still warns that it ignores `n_steps`. If the buffer already holds returns of other
      values, as a loaded one may, `learn()` stops with an error. Without the callback, the buffer's
      values are used.
    - It ends the running episodes if `learn()` has reset the envs. The buffer alone misses a reset
      to exactly the last observation, and an n-step return would then span it.

    Args:
        final_beta: Where beta ends. It starts at the priority's own, and follows the same progress
            as the agent's learning rate. None leaves beta alone.
        log_every: Env steps between readings of `stats()`, each of which visits every row. They
            appear under `replay/` when the agent next writes its log.
    """

    def __init__(self, *, final_beta: float | None = 1.0, log_every: int = 5000) -> None:
        super().__init__()
        self.final_beta = (
            final_beta if final_beta is None else checks.real("final_beta", final_beta, 0, 1)
        )
        self.log_every = checks.integer("log_every", log_every, 1)
        self._next_log = 0

    @property
    def _buffer(self) -> PrioritizedReplayBuffer:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise TypeError(
                f"The agent's replay_buffer is a {type(buffer).__name__}. Pass "
                "replay_buffer_class=PrioritizedReplayBuffer to an off-policy agent, or convert a "
                "loaded buffer with PrioritizedReplayBuffer.from_sb3."
            )
        return buffer

    def _on_training_start(self) -> None:
        agent: Any = self.model
        if type(getattr(agent, "replay_buffer", None)) in _STOCK:
            _convert(agent)
        buffer = self._buffer
        _pass_on_returns(agent, buffer)
        # SB3 sets these whenever it resets the envs, and an off-policy agent never clears them.
        starts = self.model._last_episode_starts  # noqa: SLF001
        if starts is not None and starts.any():
            buffer.flush().end_episodes()
            starts[:] = False
        self._next_log = 0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        replay = self._buffer.flush()
        if self.final_beta is not None and isinstance(replay.priority, Proportional):
            # Setting beta writes to the buffer's device. Rounded, it seldom changes.
            done = min(round(1 - self.model._current_progress_remaining, 3), 1)  # noqa: SLF001
            beta = replay.priority.beta * (1 - done) + self.final_beta * done
            if beta != replay.beta:
                replay.beta = min(beta, 1)
        if self.num_timesteps >= self._next_log:
            self._log()

    def _on_training_end(self) -> None:
        self._log()

    def _log(self) -> None:
        self._next_log = self.num_timesteps + self.log_every
        for name, value in self._buffer.flush().stats().items():
            self.logger.record(f"replay/{name}", value)


def _returns_of(agent: Any) -> dict[str, Any]:
    # SB3 tells users of any custom buffer to leave the agent's own n_steps at 1.
    asked = agent.replay_buffer_kwargs.get("n_steps", getattr(agent.replay_buffer, "n_steps", 1))
    return {"n_steps": agent.n_steps if agent.n_steps > 1 else asked, "gamma": agent.gamma}


def _convert(agent: Any) -> None:
    kind, settings = agent.replay_buffer_class, agent.replay_buffer_kwargs | _returns_of(agent)
    if not issubclass(kind, PrioritizedReplayBuffer):
        relabels = isinstance(agent.replay_buffer, HerReplayBuffer)
        kind = PrioritizedHerReplayBuffer if relabels else PrioritizedReplayBuffer
    if issubclass(kind, HerReplayBuffer):
        settings["env"] = agent.env
    agent.replay_buffer = kind.from_sb3(agent.replay_buffer, **settings)
    agent.replay_buffer_class = kind  # or a later load() would build a stock one


def _pass_on_returns(agent: Any, buffer: PrioritizedReplayBuffer) -> None:
    returns = _returns_of(agent)
    if returns["n_steps"] == buffer.n_steps == 1:
        return  # the samples have no discounts, so the agent's gamma applies
    if buffer.gamma is None or not math.isclose(agent.gamma, buffer.gamma, rel_tol=1e-7):
        buffer.gamma = agent.gamma
    buffer.n_steps = returns["n_steps"]
    # A new dict, since other agents may share the old one. It is saved with the model.
    agent.replay_buffer_kwargs = agent.replay_buffer_kwargs | returns
