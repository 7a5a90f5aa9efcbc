"""One view of the vector envs of Gymnasium 0.29, 1.0 and later, and of ManiSkill."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from ..base.versions import release

_GYMNASIUM = release(gymnasium.__version__)

if TYPE_CHECKING or _GYMNASIUM >= (1, 1):
    from gymnasium.vector import AutoresetMode as AutoresetMode
else:

    class AutoresetMode(enum.Enum):
        """As Gymnasium has it from 1.1."""

        NEXT_STEP = "NextStep"
        SAME_STEP = "SameStep"
        DISABLED = "Disabled"


if TYPE_CHECKING or _GYMNASIUM >= (1, 0):
    from gymnasium.vector import VectorWrapper as VectorWrapper

    _VECTOR_ENVS: tuple[type, ...] = (VectorEnv,)
else:
    from gymnasium.experimental.vector import VectorEnv as ExperimentalVectorEnv

    # `make_vec` gives the second kind, and each kind's wrappers accept only their own.
    _VECTOR_ENVS = (VectorEnv, ExperimentalVectorEnv)

    class VectorWrapper(VectorEnv, ExperimentalVectorEnv):
        """A wrapper of either kind. 0.29's own would let `step_async` go past `step`."""

        def __init__(self, env: Any) -> None:
            self.env = env
            super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
            self.observation_space, self.action_space = env.observation_space, env.action_space
            for name in ("metadata", "spec", "render_mode"):
                setattr(self, name, getattr(env, name, getattr(VectorEnv, name)))

        def reset_async(self, **options: Any) -> None:
            """Nothing to start: `reset_wait` is given the same options."""

        def reset_wait(self, **options: Any) -> Any:
            return self.reset(**options)

        def step_async(self, actions: Any) -> None:
            self._actions = actions

        def step_wait(self) -> Any:
            return self.step(self._actions)

        def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
            return self.env.call(name, *args, **kwargs)

        def set_attr(self, name: str, values: Any) -> None:
            self.env.set_attr(name, values)

        def render(self) -> Any:
            return self.env.render()

        def close_extras(self, **options: Any) -> None:
            self.env.close(**options)

        @property
        def unwrapped(self) -> Any:
            return self.env.unwrapped

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name == "env":
                raise AttributeError(name)
            return getattr(self.env, name)

        def __del__(self) -> None:
            """Leave the env open, since its owner may go on without the wrapper."""


def _layers(envs: Any) -> Iterator[Any]:
    """`envs` and all that it wraps, outermost first."""
    while envs is not None:
        yield envs
        envs = getattr(envs, "__dict__", {}).get("env")


def is_vector_env(envs: Any) -> bool:
    """In Gymnasium 0.29 an ordinary wrapper may go around a vector env, so look beneath."""
    return any(isinstance(layer, _VECTOR_ENVS) for layer in _layers(envs))


def _maniskill_in(envs: Any) -> Any:
    """The `ManiSkillVectorEnv` at or beneath `envs`, or None."""
    module = sys.modules.get("mani_skill.vector.wrappers.gymnasium")
    kind = getattr(module, "ManiSkillVectorEnv", ())
    return next((layer for layer in _layers(envs) if isinstance(layer, kind)), None)


def _declared_mode(envs: Any) -> Any:
    if (maniskill := _maniskill_in(envs)) is not None:
        # Its metadata says SAME_STEP even where it resets nothing.
        return AutoresetMode.SAME_STEP if maniskill.auto_reset else AutoresetMode.DISABLED
    if _GYMNASIUM < (1, 0):
        return AutoresetMode.SAME_STEP
    mode, base = envs.metadata.get("autoreset_mode"), envs.unwrapped
    if _GYMNASIUM < (1, 1) and type(base).__module__.startswith("gymnasium."):
        return AutoresetMode.NEXT_STEP  # 1.0 declares no mode, so only its own envs are known
    if envs.metadata is base.metadata:
        # The dict may be the env class's own, in which each new vector env overwrites the mode.
        return getattr(base, "autoreset_mode", mode)
    return mode


def mode_of(envs: Any, given: AutoresetMode | str | None) -> AutoresetMode:
    """What `envs` does at an episode's end."""
    mode = given or _declared_mode(envs)
    try:
        return AutoresetMode(mode)
    except ValueError:
        source = "autoreset_mode" if given else "envs.metadata['autoreset_mode']"
        raise ValueError(
            f"{source} is {mode!r}, so the episodes' ends cannot be told. Pass autoreset_mode= "
            f"one of {', '.join(repr(mode.value) for mode in AutoresetMode)}."
        ) from None


def reset_mask(envs: Any, options: Mapping[str, Any]) -> Any:
    """A flag for each env that `envs.reset(options=options)` resets, or None for all of them."""
    if _maniskill_in(envs) is None:
        return options.get("reset_mask")
    if "env_idx" not in options:
        return None
    chosen = torch.as_tensor(options["env_idx"])
    mask = torch.zeros(envs.num_envs, dtype=torch.bool, device=chosen.device)
    mask[chosen] = True
    return mask


def final_observations(infos: Any) -> tuple[str, Any]:
    """The entry of a step's `infos` that holds the last observations, and its value or None."""
    # Gymnasium 0.29 and ManiSkill write the longer name.
    for key in ("final_obs", "final_observation"):
        if isinstance(infos, Mapping):
            if key in infos:
                return f"infos[{key!r}]", infos[key]
        elif any(key in info for info in infos):  # beneath DictInfoToList
            return f"infos[{key!r}]", [info.get(key) for info in infos]
    return "infos['final_obs'] or infos['final_observation']", None
