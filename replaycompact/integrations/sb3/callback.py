"""What the buffer cannot do alone, because SB3 never shows it the agent."""

from __future__ import annotations

import math

from stable_baselines3.common.callbacks import BaseCallback

from ...base import checks
from ...priority import Proportional
from .buffer import PrioritizedReplayBuffer


class PrioritizedReplayCallback(BaseCallback):
    """Anneals beta, logs `store.stats()`, and checks the buffer against its agent.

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
        buffer = self._buffer
        n_steps, gamma = self.model.n_steps, self.model.gamma  # type: ignore[attr-defined]
        # SB3 tells users of any custom buffer to leave the agent's own n_steps at 1.
        if n_steps not in (1, buffer.n_steps):
            raise ValueError(
                f"The agent's n_steps is {n_steps}, but its buffer's is {buffer.n_steps}, and only "
                f"the buffer's counts. Pass replay_buffer_kwargs={{'n_steps': {n_steps}, "
                f"'gamma': {gamma}}}."
            )
        asked = getattr(self.model, "replay_buffer_kwargs", {}).get("n_steps", buffer.n_steps)
        if asked != buffer.n_steps:
            raise ValueError(
                f"replay_buffer_kwargs has n_steps={asked}, but the buffer's is {buffer.n_steps}: "
                "a loaded buffer keeps the returns that it was filled with. Pass "
                f"n_steps={buffer.n_steps} there, or start with an empty buffer."
            )
        if buffer.gamma is not None and not math.isclose(gamma, buffer.gamma, rel_tol=1e-7):
            raise ValueError(
                f"The agent's gamma is {gamma}, but its buffer's is {buffer.gamma}. Pass the same "
                "gamma to the agent and in replay_buffer_kwargs."
            )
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
