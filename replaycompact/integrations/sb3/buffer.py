"""`PrioritizedReplayBuffer`: SB3's replay buffer interface, in front of an `rc.ReplayBuffer`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from ... import disk
from ...base import checks, devices
from ...base.versions import Self, add_note
from ...batch import Batch
from ...buffer import ReplayBuffer
from ...checkpoint.archive import PathLike
from ...core.buffer import intake_of
from ...core.spaces import buffer_for
from ...frames.options import SharedFrames
from ...priority import Priority
from ...retention import Retention
from .._errors import needs_errors
from . import callers, options, overrides, samples, steps, stock, tracing
from .attributes import Elsewhere, Fixed, StockAttributes

# The buffer warns after this many draws in a row with no TD error reported. It is enough that
# looking at a few batches, or drawing several before training, is no cause.
_UNANSWERED_DRAWS = 16
# After this many, the agent may be computing rewards of its own, and `dones` is followed into the
# target as well. Doing that from the start would slow every other agent.
_DRAWS_BEFORE_DONES = 4
_CPU = torch.device("cpu")
_REBUILD = "Make a new agent or buffer with it."
_IN_KWARGS = "Pass it in a new agent's replay_buffer_kwargs."


class PrioritizedReplayBuffer(StockAttributes):
    """Prioritized replay for an unmodified off-policy agent: pass it as `replay_buffer_class`.

    SB3 supplies the positional arguments. The others go in `replay_buffer_kwargs`. It takes Box,
    Discrete, MultiDiscrete, MultiBinary and Dict spaces. Of the options, `auto_priorities` and
    `handle_timeout_termination` can be assigned at any time, and `gamma` and `n_steps` until the
    first step.

    `model.save` keeps the options. `save_replay_buffer` keeps the rows, priorities, beta and random
    state too, and a loaded buffer has its own options, whatever the agent's `replay_buffer_kwargs`
    say. Its `storage_device` is applied anew at first use, and you can assign another until then.
    Saving and loading each take a copy of the rows in host memory.

    Args:
        optimize_memory_usage: Stands for `frames={"stack": 1}`. A second `learn()` still gives
            SB3's warning, but no step is made terminal.
        handle_timeout_termination: As in SB3.
        priority: An object, or a dict of its arguments in which `"kind"` names the class:
            `{"kind": "LossAdjusted"}`. The default, and the default kind, is `Proportional`.
        retention: Likewise, and by default as in `rc.ReplayBuffer`. A dict with no kind is a
            `KeepTop` with only those settings, so `{"run": "episode", "half_life": 1}` keeps whole
            episodes and lets old ones go.
        frames: Store each frame of stacked observations once: `{"stack": 4}`, or an
            `rc.SharedFrames`.
        n_steps: Steps whose rewards are summed into each row as it is written, so the newest
            `n_steps - 1` steps wait. `samples.discounts` is 0 after termination.
        gamma: The agent's discount. Required when `n_steps` is above 1. With 1, the agent's own
            applies.
        auto_priorities: Take TD errors from the agent's loss, and weight its gradients. With False,
            the agent uses `samples.weights` and calls `update_priorities` itself.
        storage_device: Where the rows are kept. `"auto"` is the agent's GPU if they need under half
            of its free memory and Triton runs there, and otherwise the host. Batches always arrive
            on the agent's device.
        storage_dtypes: Float fields to store narrower, as `{"obs": torch.bfloat16}`.
        folder: Keep the rows in scratch files there, as `rc.ReplayBuffer` does.
        seed: For draws. By default it is drawn at first use from NumPy's global generator, which
            SB3 seeds.
    """

    _relabels = False  # whether it does a HerReplayBuffer's work
    _traces_dones = False
    _folder: str | None = None
    _drawn: overrides.Draw | None = None

    n_envs: Any = Fixed("_history", _REBUILD)
    observation_space: Any = Fixed("_history", _REBUILD)
    action_space: Any = Fixed("_history", _REBUILD)
    optimize_memory_usage: Any = Fixed("_history", _REBUILD)
    storage_device: Any = Fixed(
        "_writer", "The rows are in use. Assign it straight after load_replay_buffer."
    )
    priority = Elsewhere(_IN_KWARGS)
    retention = Elsewhere(_IN_KWARGS)
    frames = Elsewhere(_IN_KWARGS)
    folder = Elsewhere(_IN_KWARGS)
    storage_dtypes = Elsewhere(_IN_KWARGS)
    alpha = Elsewhere("Pass replay_buffer_kwargs={'priority': {'alpha': ...}} to a new agent.")
    beta = Elsewhere("Assign buffer.store.beta, or let PrioritizedReplayCallback anneal it.")
    seed = Elsewhere("Call buffer.store.reseed(seed).")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        priority: Priority | Mapping[str, Any] | None = None,
        retention: Retention | Mapping[str, Any] | None = None,
        frames: SharedFrames | Mapping[str, Any] | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        auto_priorities: bool = True,
        storage_device: torch.device | str = "auto",
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
        folder: PathLike | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> None:
        options.refuse_unknown(unknown)
        self._n_steps = checks.integer("n_steps", n_steps, 1)
        self._gamma = options.discount(self._n_steps, gamma)
        if not isinstance(auto_priorities, bool):
            raise TypeError(f"auto_priorities is {auto_priorities!r}. Pass True or False.")
        if storage_device != "auto":
            devices.parse("storage_device", storage_device)
        self.auto_priorities, self.storage_device = auto_priorities, storage_device
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_envs = checks.integer("n_envs", n_envs, 1)
        # As in SB3, each env has at least one slot. RL Zoo asks for fewer when it only evaluates.
        slots = max(checks.integer("buffer_size", buffer_size, 0) // self.n_envs, 1)
        self._capacity = slots * self.n_envs
        self._saved: dict[str, Any] | None = None  # a loaded state dict, until first use
        # Not the constructor of SB3's ReplayBuffer, which would allocate its arrays too.
        buffers.BaseBuffer.__init__(
            self, slots, observation_space, action_space, device, self.n_envs
        )

        self._spaces = steps.stored_spaces(observation_space, action_space)
        self._options: dict[str, Any] = {
            "num_envs": self.n_envs,
            "priority": options.policy("priority", priority),
            "retention": options.policy("retention", retention),
            "frames": options.shared_frames(frames, optimize_memory_usage),
            "n_step": self._n_steps,
            "storage_dtypes": storage_dtypes,
        } | ({} if gamma is None else {"gamma": gamma})
        self._seed = seed
        # Not among the options, since a model that is loaded only to predict must not need it.
        self._folder = None if folder is None else str(disk.FileAllocator(folder).folder)
        probe = self._probe(self._options, 0 if seed is None else seed)
        self._row_bytes = stock.held_bytes(probe, self._capacity)
        options.warn_of_wrong_dim(probe.frames, observation_space)
        self._history = steps.History()
        # Each live batch's feedback, by the id of its keys. It refers back to this buffer, so a
        # strong reference would keep a discarded buffer's memory until the next collection.
        self._feedback: dict[int, weakref.ref[tracing.Feedback]] = {}
        self._latest = 0  # that id for the latest batch
        self._unanswered, self._warned_unanswered, self._warned_clipping = 0, False, False

    def _probe(self, chosen: dict[str, Any], seed: int) -> ReplayBuffer:
        """A buffer with one slot for each env, which checks the options before the first use."""
        return buffer_for(ReplayBuffer, *self._spaces, self.n_envs, seed=seed, **chosen)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if issubclass(cls, HerReplayBuffer) and not cls._relabels:
            raise TypeError(f"{cls.__name__} is also a HerReplayBuffer. {options.NO_HINDSIGHT}")
        super().__init_subclass__(**kwargs)

    @classmethod
    def from_sb3(cls, buffer: buffers.ReplayBuffer, **kwargs: Any) -> Self:
        """A copy of a stock buffer's transitions, with its settings unless `kwargs` differ.

        It takes a `ReplayBuffer`, `DictReplayBuffer` or `NStepReplayBuffer`, and the rows start
        with equal priorities. Assign the result to `model.replay_buffer`, and this class to
        `model.replay_buffer_class`, or a later `load()` builds a stock one.
        `PrioritizedReplayCallback` does all of that for you.
        """
        if isinstance(buffer, HerReplayBuffer) and not cls._relabels:
            raise TypeError(f"buffer is a {type(buffer).__name__}. {options.NO_HINDSIGHT}")
        new = cls(**stock.settings_of(buffer) | kwargs)
        for obs, next_obs, action, reward, done, timeout, reset in stock.stretches(buffer):
            if new.n_steps == 1:
                timeout = (timeout > 0) & new.handle_timeout_termination
                terminated = (done > 0) & ~timeout
                rows = obs, action, reward, next_obs, terminated, (timeout | reset) & ~terminated
                *by_env, truncated = tree_map(lambda array: array.swapaxes(0, 1), rows)
                new.flush().extend(*by_env, truncated=truncated)
                continue
            for step in range(len(reward)):
                infos = [{"TimeLimit.truncated": flag} for flag in timeout[step]]
                before, after = stock.pick((obs, next_obs), step)
                new.add(before, after, action[step], reward[step], done[step], infos)
        new.flush().end_episodes()
        return new

    @property
    def store(self) -> ReplayBuffer:
        """The rows. They are allocated at first use, so a model loaded to predict holds none.

        Steps are gathered, and written once for each draw. After you first read `store`, each is
        written at once, which is a little slower. `flush()` lets the gathering go on.

        With `n_steps` of 1, the agent discounts by its own `gamma`, and the store's plays no part.
        """
        # The caller may keep it and look at any time, so from now on no step may wait.
        return self._writer.stop_gathering()

    def flush(self) -> ReplayBuffer:
        """The `rc.ReplayBuffer` inside, with every step so far, as for `stats()` or `nbytes`.

        Later steps may wait to be written, so call this again each time that you look.
        """
        return self._writer.flush()

    @cached_property
    def _writer(self) -> steps.Writer:
        # By now the networks have their memory, and a loaded buffer knows its new agent's device.
        device = self.storage_device
        if device == "auto" and self._folder is not None:
            device = "cpu"
        elif device == "auto":
            device = options.storage_for(get_device(self.device), self._capacity, self._row_bytes)
        device = devices.resolve("storage_device", device)
        capacity = self._capacity if self._saved is None else self.n_envs
        seed = self._seed if self._saved is None else 0
        if seed is None:
            # Only now, so that a set_random_seed() after load() counts. Not from torch's
            # generator, so that the agent's own noise is what it always was.
            seed = int(np.random.randint(2**62, dtype=np.int64))
        try:
            replay = buffer_for(
                ReplayBuffer,
                *self._spaces,
                capacity,
                device=device,
                folder=self._folder,
                seed=seed,
                **self._options,
            )
        except MemoryError as error:
            add_note(error, "The capacity is the agent's buffer_size.")
            if self._options["frames"] is None and options.images(self.observation_space):
                add_note(
                    error,
                    "To store each frame of a stack of 4 once, and compressed, pass "
                    "replay_buffer_kwargs={'frames': {'stack': 4, 'compress': True}}.",
                )
            raise
        if self._saved is not None:
            self._load(replay, self._saved)
        # A step that overflows float16 is refused, and must not take gathered ones with it.
        gathers = torch.float16 not in (self._options["storage_dtypes"] or {}).values()
        writer = steps.Writer(replay, *self._spaces, self._history, gathers=gathers)
        # In one statement, so that Ctrl-C cannot drop the loaded rows before they have a home.
        self._writer, self._saved = writer, None
        return writer

    def _load(self, replay: ReplayBuffer, saved: dict[str, Any]) -> None:
        replay.load_state_dict(tree_map_only(np.ndarray, torch.from_numpy, saved))

    def _slots(self) -> int:
        return (self.flush().capacity if "_writer" in vars(self) else self._capacity) // self.n_envs

    def _steps_taken(self) -> int:
        return stock.steps_taken(self.flush()) - self._history.forgotten

    @property
    def n_steps(self) -> int:
        """Steps in each return. It can be assigned until the first step is added."""
        return self._n_steps

    @n_steps.setter
    def n_steps(self, value: int) -> None:
        self._set_returns(checks.integer("n_steps", value, 1), self._gamma)

    @property
    def gamma(self) -> float | None:
        """The discount. It is fixed with `n_steps`, unless that is 1 and the agent's applies."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._set_returns(self._n_steps, checks.real("gamma", value, 0, 1))

    def _set_returns(self, n_steps: int, gamma: float | None) -> None:
        if (n_steps, gamma) == (self._n_steps, self._gamma):
            return
        chosen = self._options | {"n_step": n_steps, "gamma": options.discount(n_steps, gamma)}
        in_use = "_writer" in vars(self) or self._saved is not None
        if in_use and max(n_steps, self._n_steps) > 1:
            old = self.flush()
            if self._history.next_obs is not None or (old.newest_keys() >= 0).any():
                raise ValueError(
                    f"n_steps={n_steps} and gamma={gamma} are asked for, but the buffer keeps the "
                    f"returns that it was filled with: n_steps={self._n_steps} and gamma="
                    f"{self._gamma}. Pass those to the agent and in replay_buffer_kwargs, or start "
                    "with a new buffer."
                )
            # In place, since the caller may hold `store`.
            capacity, beta, probe = old.capacity, old.beta, self._probe(chosen, stock.seed_of(old))
            old.load_state_dict(probe.state_dict())
            old.resize(capacity)
            old.beta = beta
            self._writer = steps.Writer(old, *self._spaces, self._history, gathers=False)
        else:
            self._probe(chosen, 0)
        vars(self).update(_options=chosen, _n_steps=n_steps, _gamma=gamma)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every env. The agent calls this, with SB3's usual arguments.

        Where an env's `obs` is not its last `next_obs`, it was reset, and the step before is marked
        as truncated. That holds after `store.load_state_dict` too.

        Ctrl-C can lose only this step, and with `n_steps` above 1, the row that it would have
        finished. No return spans the gap. Any other error in a write, such as one from your own
        retention policy, also loses the steps that were gathered for it, which are at most 64.

        Args:
            done: True where an episode ended, for either reason.
            infos: A dict for each env, whose `"TimeLimit.truncated"` marks a timeout.
        """
        if (
            envs := done.size if type(done) is np.ndarray else np.asarray(done).size
        ) != self.n_envs:
            raise ValueError(
                f"This step has {envs} envs, but the buffer was made for n_envs="
                f"{self.n_envs}. Give the agent that many envs, or a "
                "new buffer."
            )
        timeouts = None
        if self.handle_timeout_termination:
            if isinstance(infos, dict) or len(infos) != envs:
                raise ValueError(
                    f"infos is a {type(infos).__name__} of {len(infos)}. Pass a list of {envs}, "
                    "with a dict for each env, or handle_timeout_termination=False to ignore it."
                )
            for info in infos:
                if info.get("TimeLimit.truncated"):
                    timeouts = [bool(info.get("TimeLimit.truncated")) for info in infos]
                    break
        self._writer.add(obs, action, reward, next_obs, done, timeouts)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """SB3's samples, drawn by priority, with `keys` and `weights` as further attributes."""
        replay = self._writer.flush()
        if self._n_steps > 1 and not len(replay):
            # An agent may train before any return is whole. SB3 also serves shorter ones then.
            replay.end_episodes()
        batch = self._draw(replay, batch_size)
        by_agent = not callers.in_callback()  # a callback's losses are not the critic's
        traced = by_agent and self.auto_priorities
        if getattr(self._get_samples, "__func__", None) is PrioritizedReplayBuffer._get_samples:
            drawn = self._samples(batch, env, traced)
        else:
            drawn = self._overridden_samples(batch, env, traced)
        self._unanswered += by_agent
        if self._unanswered > _UNANSWERED_DRAWS and not self._warned_unanswered:
            self._warn_unanswered()
        return drawn

    def _draw(self, replay: ReplayBuffer, batch_size: int) -> Batch:
        return replay.sample(batch_size)

    def _samples(self, batch: Batch, env: VecNormalize | None, traced: bool) -> Any:
        drawn = samples.samples_of(self._served(batch, env), discounts=self._n_steps > 1)
        if traced:
            feedback = tracing.Feedback(batch.key, batch.weight, self._update)
            tracing.trace(drawn.rewards, feedback).is_field = True
            if self._traces_dones or self._unanswered >= _DRAWS_BEFORE_DONES:
                tracing.trace(drawn.dones, feedback)
                self._traces_dones = True
            self._latest = latest = id(batch.key)
            # The entry removes itself, as in a WeakValueDictionary, which is slower.
            self._feedback[latest] = weakref.ref(feedback, partial(self._feedback.pop, latest))
        else:
            drawn.weights = batch.weight
        return drawn

    def _overridden_samples(self, batch: Batch, env: VecNormalize | None, traced: bool) -> Any:
        """What a subclass's `_get_samples` makes of the batch, which ours hands to it."""
        slots = self._slots_of(batch.key.cpu().numpy())
        self._drawn = draw = overrides.Draw(
            slots, lambda env: self._samples(tree_map(Tensor.clone, batch), env, traced)
        )
        try:
            theirs = self._get_samples(slots.copy(), env=env)
        finally:
            self._drawn = None
        if draw.asked:
            return theirs
        if self.n_envs > 1 or self._n_steps > 1 or self._relabels:
            raise TypeError(
                f"{type(self).__name__}._get_samples reads the arrays itself, but batch_inds says "
                "nothing of the envs, returns or goals that were drawn. Change what "
                "super()._get_samples(batch_inds, env) returns instead."
            )
        return samples.adopted(theirs, draw.serve(None))

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Record TD errors, `[batch]` or `[batch, 1]`, for the rows of `samples.keys`.

        They take the place of that batch's automatic ones. Any other `keys`, such as a copy, stand
        for the latest batch.
        """
        self._update(keys, td_error)
        entry = self._feedback.get(id(keys)) or self._feedback.get(self._latest)
        if entry and (feedback := entry()):
            feedback.report = None

    def _update(self, keys: Any, td_error: Any) -> None:
        self._writer.flush().update_priorities(keys, td_error)
        self._unanswered = 0

    def size(self) -> int:
        """The fewest rows that any env has: as in SB3, it counts steps and not transitions."""
        if "_writer" not in vars(self) and self._saved is None:
            return 0
        return int(stock.lengths(self.flush()).min())

    def reset(self) -> None:
        """Forget every transition. Keys that are still held never reach a later row."""
        replay = self.flush()
        replay.end_episodes()
        replay.compact(0)
        self._history.largest_reward, self._history.forgotten = 0.0, stock.steps_taken(replay)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """The rows at these places in the arrays, each from a random env.

        While `sample` is asking a subclass for these places, they are the rows that it drew.
        """
        if (draw := self._drawn) is not None:
            draw.asked = True
            if np.array_equal(batch_inds, draw.slots):
                return draw.serve(env)
        if not np.all((batch_inds >= 0) & (batch_inds < self.size())):
            raise IndexError(f"batch_inds is {batch_inds}. Pass indices below {self.size()}.")
        keys = self._keys_at(batch_inds, np.random.randint(self.n_envs, size=len(batch_inds)))
        batch = self._served(self.flush().get(keys), env)
        return samples.samples_of(batch, discounts=self._n_steps > 1)

    def _served(self, batch: Batch, env: VecNormalize | None) -> Batch:
        if overrides.converts(self):
            overrides.convert(self, batch, env)
        elif env is not None:
            samples.normalize(
                batch, env, clip_reward=self._n_steps == 1 or self._clips_rewards(env)
            )
        if not (batch.key.is_cpu and self.device == _CPU):
            samples.move(batch, torch.device(self.device))  # users assign strings to it
        return batch

    def _clips_rewards(self, env: VecNormalize) -> bool:
        """Whether `env` would have clipped any single reward so far.

        SB3 normalizes and clips each reward, and then sums them. Until one is clipped, that is the
        same as scaling the stored sum.
        """
        largest = self._history.largest_reward / samples.reward_scale(env)
        clips = env.norm_reward and largest > env.clip_reward
        if clips and not self._warned_clipping:
            self._warned_clipping = True
            warnings.warn(
                f"A normalized reward of {largest:.3g} exceeds VecNormalize's clip_reward="
                f"{env.clip_reward}. With n_steps={self._n_steps}, rewards are summed as they are "
                "stored, so the sum is clipped, where SB3 clips each reward. To match it, pass "
                "clip_reward=np.inf and clip in the env, or use n_steps=1.",
                stacklevel=5,
            )
        return clips

    def _warn_unanswered(self) -> None:
        if not needs_errors(intake_of(self.flush()).store):
            return
        self._warned_unanswered = True
        cause = "auto_priorities is False."
        if self.auto_priorities:
            cause = (
                "The buffer follows samples.rewards into mse_loss, smooth_l1_loss, huber_loss, "
                "l1_loss or a subtraction, and saw none backpropagated, so no loss was weighted."
            )
        warnings.warn(
            f"{_UNANSWERED_DRAWS} batches were drawn and no TD error came back, so replay is not "
            f"being prioritized. {cause} A custom agent can pass auto_priorities=False, weight its "
            "loss by samples.weights, and call update_priorities(samples.keys, td_error).",
            stacklevel=3,
        )

    def __getstate__(self) -> dict[str, Any]:
        # Pickle cannot name a user's policy class that came back from model.load.
        state = vars(self) | {"_feedback": None, "_options": cloudpickle.dumps(self._options)}
        state.pop("_places", None)
        state.pop("_traces_dones", None)
        # Whoever loads this has not seen the warnings, and may train another agent.
        state |= {"_unanswered": 0, "_warned_unanswered": False, "_warned_clipping": False}
        if (writer := state.pop("_writer", None)) is not None:
            replay = writer.flush()
            # Pickle writes arrays without the copy that it makes of tensors.
            state["_saved"] = tree_map_only(Tensor, Tensor.numpy, replay.state_dict())
            state["_capacity"] = replay.capacity
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _options=cloudpickle.loads(state["_options"]))
        self._feedback, self._folder = {}, disk.unpickled_folder(self._folder, None)
