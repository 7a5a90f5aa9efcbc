"""The way from the steps that SB3 adds into an `rc.ReplayBuffer`."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from torch.utils._pytree import tree_leaves, tree_map

from ...base import inputs
from ...buffer import ReplayBuffer
from ...core.buffer import intake_of
from ...store import Write
from .. import _jumps as jumps
from . import resets, stock

_GATHERED_STEPS, _GATHERED_BYTES = 64, 1 << 20
_SMALL = 1024  # bytes, below which an observation is remembered as bytes and not as an array
_NAMES = "obs", "action", "reward", "next_obs", "done"
_shape = attrgetter("shape")


def stored_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> tuple[Any, Any]:
    """Spaces with the shapes and dtypes that SB3's own buffers serve. The bounds mean nothing."""

    def box(space: Any) -> spaces.Box:
        if isinstance(space, spaces.Dict):
            raise TypeError(
                f"observation_space is {observation_space}, but SB3 does not support nested Dict "
                "spaces. Flatten it with a wrapper."
            )
        return spaces.Box(0, 1, get_obs_shape(space), space.dtype)  # type: ignore[arg-type]

    dtype: Any = buffers.ReplayBuffer._maybe_cast_dtype(action_space.dtype)  # noqa: SLF001
    action = spaces.Box(0, 1, (get_action_dim(action_space),), dtype)
    if isinstance(observation_space, spaces.Dict):
        return spaces.Dict([(k, box(part)) for k, part in observation_space.items()]), action
    return box(observation_space), action


@dataclass
class History:
    """What a step needs to know of earlier ones."""

    # The last step's: a list of `[envs, ...]` arrays, or the bytes of one small one. It is an empty
    # list if that step may be lost.
    next_obs: Any = None
    largest_reward: float = 0.0
    done: bytes = b""  # the last step's, a byte for each env
    forgotten: int = 0  # the steps that came before the last `reset()`
    loads: int = 0  # the calls to `store.load_state_dict` that have been noticed
    just_loaded: bool = False  # whether no step has come since the last of them


class Writer:
    """Gathers steps in arrays, and writes them to `replay` in one call when it is next needed.

    One call for each step would cost a small DQN several percent of its speed, and a buffer on a
    GPU as many transfers. The result is the same, since `extend` equals a series of `add`.
    """

    def __init__(
        self, replay: ReplayBuffer, obs: Any, action: spaces.Box, history: History, *, gathers: bool
    ) -> None:
        self._replay, self._store, self._history = replay, intake_of(replay).store, history
        self._intake = intake_of(replay)  # which a load replaces
        # Shared frames are compared a step at a time, and best where they lie: SB3's images are
        # transposed views, which take longer to copy than to store.
        self._in_place = replay.frames is not None and replay.n_step == 1
        # KeepAll must refuse the one step that does not fit, and not those gathered with it.
        gathers &= replay.n_step == 1 and not self._in_place and not self._store.keeps_all
        fitting = _GATHERED_BYTES // (replay.num_envs * stock.row_bytes(replay))
        self._limit = max(1, min(fitting, _GATHERED_STEPS)) if gathers else 1
        lead = (self._limit, replay.num_envs)
        # obs, action, reward, next_obs, terminated and truncated, as `[steps, envs, ...]`.
        self._arrays = (
            *(stock.zeros(lead, space) for space in (obs, action, None, obs)),
            *np.zeros((2, *lead), bool),
        )
        self._count = 0  # the steps that wait in them
        # Each step's `obs` and `next_obs` in them, as lists of views.
        both = [tree_leaves(self._arrays[field]) for field in (0, 3)]
        self._observations = [
            [[array[step] for array in arrays] for arrays in both] for step in range(self._limit)
        ]
        self._small = len(both[0]) == 1 and both[0][0][0].nbytes < _SMALL
        self._first = tree_map(lambda array: torch.from_numpy(array[0]), self._arrays)
        # For each span of steps written so far: views of it, and the `Write` that reads them.
        self._spans: dict[Any, tuple[Any, Write | None]] = {}
        # The shapes of the last step that passed the checks, and the arrays viewed in those.
        self._checked: list[Any] = []
        self._reshaped: list[np.ndarray] = []
        # The rows that each lane had ever taken when a flush began, until that flush has ended.
        self._added_before: Any = None

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, timeouts: Any
    ) -> None:
        """Take one step. `timeouts` has a flag for each env, or is None if none ran out of time."""
        with self._store.lock:
            if intake_of(self._replay) is not self._intake:
                self._follow_load()
            if self._count == self._limit or self._added_before is not None:
                self._flush()
            step, (all_obs, _, _, _, terminated, truncated) = self._count, self._arrays
            in_place = self._in_place and _alike(all_obs, obs) and _alike(all_obs, next_obs)
            values = obs, action, reward, next_obs, done
            try:
                parts = self._parts(values, in_place)
                shapes = [*map(_shape, parts)]
            except (AttributeError, LookupError, TypeError):  # a list, or not this space's dict
                shapes = None
            if shapes != self._checked or not self._copied(parts):
                self._check_and_copy(values, shapes, in_place)
            history, done = self._history, terminated[step].tobytes()
            truncated[step] = timeouts or False
            if timeouts:
                terminated[step] &= ~truncated[step]
            if in_place:
                before, after = _leaves(all_obs, obs), _leaves(all_obs, next_obs)
            else:
                before, after = self._observations[step]
            if type(last := history.next_obs) is not bytes or last != before[0].tobytes():
                self._end_abandoned(before)

            # If Ctrl-C loses this step, the next one continues no episode.
            history.next_obs, history.done = [], b""
            if self._limit > 1:
                self._count += 1
            else:
                if self._replay.n_step > 1:
                    largest = float(abs(self._arrays[2]).max())
                    if largest > history.largest_reward:
                        self._intake.check_rewards(self._first[2], None)  # or it would count
                        history.largest_reward = largest
                self._add_now((obs, next_obs) if in_place else None)
            last = after[0].tobytes() if self._small else [array.copy("K") for array in after]
            history.next_obs, history.done = last, done

    def _follow_load(self) -> None:
        """Forget what came before a `load_state_dict`, with any steps that still waited."""
        with self._store.lock:
            history = self._history
            self._count, self._added_before = 0, None
            self._spans.clear()
            history.next_obs, history.done, history.just_loaded = [], b"", True
            history.loads += 1
            if history.forgotten > stock.steps_taken(self._replay):
                history.forgotten = 0
            self._intake = intake_of(self._replay)

    def _end_abandoned(self, obs: list[np.ndarray]) -> None:
        """End the episodes that this step does not continue.

        SB3 resets its envs for a new `learn()` and tells no buffer, but the observations jump.
        """
        if self._history.just_loaded:
            now: Any = [np.array(part, order="C") for part in obs]
            keys = self._arrays[0]
            now = dict(zip(keys, now, strict=True)) if type(keys) is dict else now[0]
            cut = jumps.jumped_from_stored(self._replay, jumps.arrays_of("obs", now))
            if cut is not None:
                self._replay.end_episodes(cut)
            self._history.just_loaded = False
            return
        last, done = self._history.next_obs, self._history.done
        if last is None or (done and all(done)) or resets.same(last, obs):
            return
        jumped = resets.jumped(last, obs)
        if done:
            jumped &= ~np.frombuffer(done, bool)
        if not jumped.any():
            return
        if self._count:
            terminated, truncated = (flags[self._count - 1] for flags in self._arrays[4:])
            truncated |= jumped & ~terminated
        else:
            self._replay.end_episodes(jumped)

    def _parts(self, values: tuple[Any, ...], in_place: bool) -> tuple[Any, ...]:
        """The arrays of a step that are copied, with dicts taken apart."""
        keys = self._arrays[0]
        if not in_place and type(keys) is not dict:
            return values
        obs, action, reward, next_obs, done = values
        if in_place:
            return action, reward, done
        return *_leaves(keys, obs), action, reward, *_leaves(keys, next_obs), done

    def _copied(self, parts: tuple[Any, ...]) -> bool:
        """Copy a step that has the last one's shapes, unless that would change its values."""
        if any(isinstance(part, np.ma.MaskedArray) for part in parts):
            return False
        step = self._count
        try:
            with np.errstate(over="raise"):
                for array, part in zip(self._reshaped, parts, strict=False):
                    array[step] = part
        except FloatingPointError:
            return False
        return True

    def _check_and_copy(self, values: tuple[Any, ...], shapes: Any, in_place: bool) -> None:
        for name, array, value in zip(_NAMES, self._arrays, values, strict=False):
            if not (in_place and name.endswith("obs")):
                _put(name, array, self._count, value, any_shape=not name.endswith("obs"))
        if shapes:
            arrays = zip(self._parts(self._arrays[:5], in_place), shapes, strict=True)
            views = [array.reshape(len(array), *shape) for array, shape in arrays]
            self._checked, self._reshaped = shapes, views

    def flush(self) -> ReplayBuffer:
        """Write the steps that wait. After Ctrl-C, the next call goes on where this one stopped."""
        if intake_of(self._replay) is not self._intake:
            self._follow_load()
        if self._count:
            with self._store.lock:
                self._flush()
        return self._replay

    def _flush(self) -> None:
        store, start = self._store, 0
        if store.journal.owed:
            store.recover()
        added = store.state.counts
        if self._added_before is None:
            # Reading a GPU's counts would wait for it.
            self._added_before = added.tolist() if added.is_cpu else added.clone()
        else:
            start = int(added[0] - self._added_before[0])
        try:
            if start < self._count:
                self._extend(start, self._count)
        except Exception:
            # A retention policy that raises would do so again, and forbid even a save.
            self._history.next_obs, self._history.done = [], b""
            self._count, self._added_before = 0, None
            raise
        self._count, self._added_before = 0, None

    def stop_gathering(self) -> ReplayBuffer:
        """Flush, and from now on write each step at once."""
        with self._store.lock:
            self.flush()
            self._limit = 1
        return self._replay

    def _extend(self, start: int, stop: int) -> None:
        """Checking a few steps takes longer than storing them, so the checks are reused."""
        key = start, stop, self._store.layout
        values, write = self._spans.get(key, (None, None))
        if write is not None:
            return self._store.extend(write, inherits=False)  # as no step brings an error
        intake = intake_of(self._replay)
        if values is None:
            views = tree_map(lambda a: torch.from_numpy(a[start:stop].swapaxes(0, 1)), self._arrays)
            obs, action, reward, next_obs, terminated, truncated = views
            values = obs, action, None, next_obs, terminated, truncated, reward
            write = intake.checked(values, None, None, stop - start)
            # A cast or a transfer makes a copy, which would not show the later steps.
            addresses = {view.data_ptr() for view in tree_leaves(views)}
            direct = all(source.data_ptr() in addresses for source in write.sources)
            self._spans[key] = values, write if direct and intake.collector is None else None
        intake.extend(values, None, None)

    def _add_now(self, observations: tuple[Any, Any] | None = None) -> None:
        """Write the arrays' first step, with this `obs` and `next_obs` if they were not copied."""
        obs, action, reward, next_obs, terminated, truncated = self._first
        obs, next_obs = observations or (obs, next_obs)
        self._replay.add(obs, action, reward, next_obs, terminated, truncated=truncated)


def _leaves(arrays: Any, value: Any) -> list[np.ndarray]:
    return [value[key] for key in arrays] if type(arrays) is dict else [value]


def _alike(array: Any, value: Any) -> bool:
    """Whether `value` is one step of `array` with no cast or reshape."""
    if type(array) is dict:
        entries = isinstance(value, dict) and array.keys() == value.keys()
        return entries and all(_alike(part, value[key]) for key, part in array.items())
    plain = type(value) is np.ndarray
    return plain and value.dtype == array.dtype and value.shape == array.shape[1:]


def _put(name: str, array: Any, step: int, value: Any, *, any_shape: bool = False) -> None:
    """Set `array[step]`, casting as SB3's own buffers do, but with no broadcast or overflow."""
    if type(array) is dict:
        if not hasattr(value, "keys") or not array.keys() <= value.keys():
            found = f"has {list(value)}" if hasattr(value, "keys") else "is no dict"
            raise ValueError(f"{name} {found}. Pass a dict with the entries {list(array)}.")
        for key, part in array.items():
            _put(f"{name}[{key!r}]", part, step, value[key])
        return
    if inputs.hides_entries(value):
        raise inputs.hidden_entries(name)
    value, shape = np.asarray(value), array.shape[1:]
    if value.shape != shape:
        # Discrete values come without their last axis, and a single env's may lack the first.
        flexible = any_shape or not value.ndim or shape in ((*value.shape, 1), (1, *value.shape))
        if not flexible or value.size != array[step].size:
            raise ValueError(f"{name} has shape {list(value.shape)}. Pass {list(shape)}.")
        value = value.reshape(shape)
    try:
        with np.errstate(over="raise"):
            array[step] = value
    except FloatingPointError:
        largest = abs(value[np.isfinite(value)]).max()
        raise ValueError(
            f"{name} holds a value of size {largest}, which overflows {array.dtype}. Scale or clip "
            "it."
        ) from None
