"""A wrapper that stores a Gymnasium vector env's transitions as it is stepped."""

# ruff: noqa: E402
from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import nest
from ..base.inputs import as_tensor
from ..base.optional import require
from ..buffer import ReplayBuffer

require("gymnasium", "gymnasium")

from gymnasium.vector import AsyncVectorEnv, VectorEnv

from . import _vector_envs
from ._vector_envs import AutoresetMode, VectorWrapper

__all__ = ["RecordTransitions"]

_TRANSFORM_EACH = (
    "A wrapper beneath RecordTransitions changes observations but not the final ones. "
    "Apply it to each env inside the vector env, or from Gymnasium 1.0 use next-step resets."
)


class RecordTransitions(VectorWrapper):
    """Adds each true transition of `envs` to `buffer`, under any autoreset mode.

    What `step` and `reset` return is unchanged. The rows hold observations, actions and rewards as
    they are at this point in the stack of wrappers. Envs may be synchronous or asynchronous, may
    return NumPy arrays or tensors, and may reuse their output arrays (`copy=False`).

    At an episode's end, this is what each mode stores:

    - `NEXT_STEP`: the last step as returned. The following step, which only resets, is skipped. In
      Gymnasium 1.4, `AsyncVectorEnv(shared_memory=False)` resets an env a second time if you reset
      it right after its episode ends, and that env's next step is skipped too.
    - `SAME_STEP`: the last step, with `infos["final_obs"]` or `infos["final_observation"]` as
      `next_obs`. That may hold one entry for each env, or be a batch like `obs`. A final
      observation is refused if it has another structure or shape, or lies in the base env's space
      but not the wrapper's. An env whose `reset` overwrites the array that its `step` returned
      loses its final observation before any vector wrapper sees it, so return a new array.
    - `DISABLED`, or ManiSkill's `auto_reset=False`: the last step as returned, and nothing more
      from that env until you reset it.

    Args:
        autoreset_mode: `"NextStep"`, `"SameStep"` or `"Disabled"`, if the env's metadata does not
            say. Gymnasium declares no mode before 1.1: envs of 0.29 are taken to reset in the same
            step, and 1.0's own in the next.
    """

    def __init__(
        self,
        envs: VectorEnv,
        buffer: ReplayBuffer,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not _vector_envs.is_vector_env(envs):
            raise TypeError(
                f"envs is {envs!r}, not a vector env. Pass one from gymnasium.make_vec, or "
                "gymnasium.vector.SyncVectorEnv([lambda: env])."
            )
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"buffer is {buffer!r}. Pass rc.ReplayBuffer.from_env(envs, capacity).")
        if buffer.num_envs != envs.num_envs:
            raise ValueError(
                f"buffer has num_envs={buffer.num_envs}, but envs has {envs.num_envs}. "
                "Make it with rc.ReplayBuffer.from_env(envs, capacity)."
            )
        self._mode = _vector_envs.mode_of(envs, autoreset_mode)
        super().__init__(envs)
        self.buffer = buffer
        self._obs: Any = None  # None while the envs' state is unknown
        # The envs that have ended and await their reset, so that their next step is no transition.
        self._ended = torch.zeros(envs.num_envs, dtype=torch.bool, device="cpu")

        base = envs.unwrapped
        self._space_changed = envs.single_observation_space != base.single_observation_space
        # These workers forget a reset that comes right after an episode's end, and reset again.
        self._resets_twice = (
            isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
            and self._mode is AutoresetMode.NEXT_STEP
        )

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `options["reset_mask"]`, and close their episodes.

        ManiSkill's are chosen by `options["env_idx"]`. Any other env whose observation has changed
        has its episode closed too.
        """
        # Read first, since Gymnasium removes it from the options.
        asked = _vector_envs.reset_mask(self.env, options or {})
        before, self._obs = self._obs, None
        obs, infos = self.env.reset(seed=seed, options=options)
        now = self._copy("obs", obs)

        mask = torch.ones_like(self._ended) if asked is None else self._flags("reset_mask", asked)
        mask = mask.to(self._ended.device)
        if asked is None or before is None:
            self.buffer.end_episodes()
        else:
            # Some envs ignore the mask and reset all. No n-step return may span that either.
            self.buffer.end_episodes(mask | self._changed(before, now))
        if not self._resets_twice:
            self._ended = self._ended & ~mask
        self._obs = now
        return obs, infos

    def step(self, actions: Any, *, extras: Any = None) -> tuple[Any, Any, Any, Any, Any]:
        """Step the envs and store the result. `extras` is as for `ReplayBuffer.add`.

        New rows start with the largest measured priority. To give them a TD error of their own,
        call `buffer.add` yourself. If this raises, call `reset()` before the next step.
        """
        if self._obs is None:
            raise RuntimeError(
                "The envs' observations are unknown, because they have not been reset through "
                "RecordTransitions, or a step failed. Call its reset() first."
            )
        # An env may clip actions in place, or reuse the arrays that extras came from.
        action = self._copy("actions", actions)
        extras = None if extras is None else self._copy("extras", extras)
        before, self._obs = self._obs, None
        obs, reward, terminated, truncated, infos = result = self.env.step(actions)
        now = self._copy("obs", obs)

        ended = self._flags("terminated", terminated) | self._flags("truncated", truncated)
        idle = self._ended.to(ended.device)
        if self._mode is AutoresetMode.SAME_STEP:
            after, mask = self._last_observations(now, ended, infos), None
        else:
            after, mask = now, ~idle
            self._ended = ended if self._mode is AutoresetMode.NEXT_STEP else idle | ended
        self.buffer.add(
            before, action, reward, after, terminated, truncated=truncated, mask=mask, extras=extras
        )
        self._obs = now
        return result

    def _last_observations(self, obs: Any, ended: Tensor, infos: Any) -> Any:
        """`obs`, with each ended episode's last observation in place of the next one's first."""
        name, final = _vector_envs.final_observations(infos)
        spec = nest.spec_of("obs", obs)
        leaves = nest.flatten(spec, "obs", obs)
        by_env = isinstance(final, list) or getattr(final, "dtype", None) == np.object_
        if final is not None and not by_env:
            # A simulator's batch of them needs no look at the flags, so no wait for its GPU.
            lasts = _like(spec, name, final, leaves)
            leaves = [
                torch.where(ended.to(leaf.device).view(-1, *[1] * (leaf.ndim - 1)), last, leaf)
                for leaf, last in zip(leaves, lasts, strict=True)
            ]
        elif envs := ended.nonzero().view(-1).tolist():
            leaves = [leaf.clone() for leaf in leaves]
            for env in envs:
                if final is None or final[env] is None:
                    raise ValueError(
                        f"Env {env} ended its episode and was reset in the same step, but "
                        f"{name} lacks its last observation. Make the env report it."
                    )
                rows = [leaf[env] for leaf in leaves]
                for row, last in zip(rows, _like(spec, name, final[env], rows), strict=True):
                    row.copy_(last)
                self._check_transformed(name, final[env])
        return nest.unflatten(spec, iter(leaves), (self.num_envs,))

    def _check_transformed(self, name: str, final: Any) -> None:
        ours, base = self.single_observation_space, self.unwrapped.single_observation_space
        if self._space_changed and final not in ours and final in base:
            raise ValueError(f"{name} lies in {base}, not {ours}. {_TRANSFORM_EACH}")

    def _copy(self, name: str, value: Any) -> Any:
        spec = nest.spec_of(name, value)
        leaves = (as_tensor(name, leaf).clone() for leaf in nest.flatten(spec, name, value))
        return nest.unflatten(spec, leaves, (self.num_envs,))

    def _flags(self, name: str, value: Any) -> Tensor:
        return as_tensor(name, value).bool().reshape(self.num_envs)

    def _changed(self, before: Any, now: Any) -> Tensor:
        spec, changed = nest.spec_of("obs", now), torch.zeros_like(self._ended)
        for old, new in zip(*(nest.flatten(spec, "obs", v) for v in (before, now)), strict=True):
            changed |= (old != new).reshape(self.num_envs, -1).any(1).to(changed.device)
        return changed


def _like(spec: nest.Spec, name: str, final: Any, wanted: list[Tensor]) -> list[Tensor]:
    """The arrays of a final observation, in the form of the `wanted` ones."""
    try:
        found = [as_tensor(name, leaf) for leaf in nest.flatten(spec, name, final)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not structured as obs is. {_TRANSFORM_EACH}") from error
    for last, leaf in zip(found, wanted, strict=True):
        if last.shape != leaf.shape:
            raise ValueError(
                f"{name} has shape {list(last.shape)}, where obs has {list(leaf.shape)}. "
                f"{_TRANSFORM_EACH}"
            )
    return [last.to(leaf) for last, leaf in zip(found, wanted, strict=True)]
