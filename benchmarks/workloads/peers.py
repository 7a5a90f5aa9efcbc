"""Other buffers, full, each with a `step` that adds, samples and updates priorities.

Each is given the types that it works in, made beforehand, and its batch is left in the type that
it returns. Peers import their library when built, so that a missing one can be skipped.
"""

from __future__ import annotations

import logging
import os
from itertools import cycle
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from .steps import Step, Workload

ALPHA, BETA, EPS = 0.6, 0.4, 1e-6


class Peer(Protocol):
    module: ClassVar[str]

    def __init__(self, work: Workload) -> None: ...

    def step(self) -> Any: ...


class Cpprb:
    module: ClassVar[str] = "cpprb"

    def __init__(self, work: Workload) -> None:
        from cpprb import PrioritizedReplayBuffer

        shapes = (work.state, work.action, 1, work.state, 1)
        fields = {name: {"shape": shape} for name, shape in zip(Step._fields, shapes, strict=True)}
        self.buffer = PrioritizedReplayBuffer(work.capacity, fields, alpha=ALPHA, eps=EPS)
        for count in work.pieces(work.capacity):
            rows = self._arrays(work.transitions(count))
            self.buffer.add(**rows, priorities=work.errors(count).numpy())
        self._batch = work.batch
        self._steps = cycle([self._arrays(step) for step in work.steps()])
        self._updates = cycle([errors.numpy() for errors in work.updates()])

    @staticmethod
    def _arrays(step: Step) -> dict[str, np.ndarray]:
        return {name: field.float().numpy() for name, field in step._asdict().items()}

    def step(self) -> Any:
        self.buffer.add(**next(self._steps))
        batch = self.buffer.sample(self._batch, beta=BETA)
        self.buffer.update_priorities(batch["indexes"], next(self._updates))
        return batch


class TorchRL:
    """Updates go by index, which is faster than writing errors into the sampled TensorDict."""

    module: ClassVar[str] = "torchrl"

    def __init__(self, work: Workload) -> None:
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.buffer = PrioritizedReplayBuffer(
            alpha=ALPHA,
            beta=BETA,
            eps=EPS,
            storage=LazyTensorStorage(work.capacity),
            batch_size=work.batch,
        )
        for count in work.pieces(work.capacity):
            index = self.buffer.extend(TensorDict(work.transitions(count)._asdict(), [count]))
            self.buffer.update_priority(index, work.errors(count))
        self._steps = cycle([TensorDict(step._asdict(), [work.envs]) for step in work.steps()])
        self._updates = cycle(work.updates())

    def step(self) -> Any:
        self.buffer.extend(next(self._steps))
        batch, info = self.buffer.sample(return_info=True)
        self.buffer.update_priority(info["index"], next(self._updates))
        return batch


class Tianshou:
    """The vector buffer that its collector takes for several envs, and the plain one for one."""

    module: ClassVar[str] = "tianshou"

    def __init__(self, work: Workload) -> None:
        from tianshou.data import Batch, PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer

        if work.envs == 1:
            self.buffer = PrioritizedReplayBuffer(work.capacity, ALPHA, BETA)
        else:
            self.buffer = PrioritizedVectorReplayBuffer(
                work.capacity, work.envs, alpha=ALPHA, beta=BETA
            )
        self._batch, self._envs = work.batch, np.arange(work.envs)
        self._steps = cycle([Batch(self._arrays(step)) for step in work.steps()])
        self._updates = cycle([errors.numpy() for errors in work.updates()])

        # It has no bulk write, and a million adds take minutes. One lays the arrays out.
        buffer, start = self.buffer, 0
        buffer.add(next(self._steps), self._envs)
        for count in work.pieces(work.capacity):
            rows = np.arange(start, start := start + count)
            for name, array in self._arrays(work.transitions(count)).items():
                getattr(buffer, name)[rows] = array
            buffer.update_weight(rows, work.errors(count).numpy())
        for lane in getattr(buffer, "buffers", [buffer]):
            lane._size = lane.maxsize
        buffer.add(next(self._steps), self._envs)  # which has the vector buffer count its lanes

    @staticmethod
    def _arrays(step: Step) -> dict[str, np.ndarray]:
        names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
        fields = *step, torch.zeros_like(step.terminated)
        return {name: field.numpy() for name, field in zip(names, fields, strict=True)}

    def step(self) -> Any:
        self.buffer.add(next(self._steps), self._envs)
        batch, indices = self.buffer.sample(self._batch)
        self.buffer.update_weight(indices, next(self._updates))
        return batch


class Flashbax:
    """The item buffer, which its README prefers for speed, on the CPU.

    Its calls are compiled, and the state is donated, so that it changes in place. Compiling all
    three as one is slower on a CPU. A step waits for its results, or JAX would only queue the work.
    """

    module: ClassVar[str] = "flashbax"

    def __init__(self, work: Workload) -> None:
        # Or JAX looks for accelerators, and takes most of a GPU's memory from the others.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        import flashbax
        import jax
        from flashbax.buffers import sum_tree

        cpu = jax.devices("cpu")[0]
        buffer = flashbax.make_prioritised_item_buffer(
            work.capacity, 1, work.batch, add_batches=True, priority_exponent=ALPHA, device="cpu"
        )

        def arrays(tree: Any) -> Any:
            return jax.device_put(jax.tree.map(Tensor.numpy, tree), cpu)

        # Adding a million rows walks the tree once for each, which takes seconds.
        def full(row: Step, errors: Any) -> Any:
            state, rows = buffer.init(row), jax.numpy.arange(work.capacity)
            return state.replace(
                experience=jax.tree.map(jax.numpy.ones_like, state.experience),
                is_full=~state.is_full,
                running_index=state.running_index + work.capacity,
                sum_tree_state=sum_tree.set_batch_bincount(
                    state.sum_tree_state, rows, errors**ALPHA
                ),
            )

        def sample(state: Any, key: Any) -> Any:
            key, draw = jax.random.split(key)
            batch = buffer.sample(state, draw)
            weights = batch.probabilities**-BETA
            return key, batch, weights / weights.max()

        self.state = jax.jit(full)(*arrays((work.transitions(), work.errors(work.capacity))))
        self._add, self._sample = jax.jit(buffer.add, donate_argnums=0), jax.jit(sample)
        self._update = jax.jit(buffer.set_priorities, donate_argnums=0)
        self._key, self._wait = jax.device_put(jax.random.key(0), cpu), jax.block_until_ready
        self._steps, self._updates = cycle(arrays(work.steps())), cycle(arrays(work.updates()))

    def step(self) -> Any:
        state = self._add(self.state, next(self._steps))
        self._key, batch, weights = self._sample(state, self._key)
        self.state = self._update(state, batch.indices, next(self._updates))
        self._wait((self.state, batch, weights))
        return batch


class SB3:
    """Uniform, so it has no priorities to update. Timeouts are off, which spares it a loop."""

    module: ClassVar[str] = "stable_baselines3"

    def __init__(self, work: Workload) -> None:
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = buffer = ReplayBuffer(
            work.capacity,
            Box(0, 1, (work.state,)),
            Box(0, 1, (work.action,)),
            device="cpu",
            n_envs=work.envs,
            handle_timeout_termination=False,
        )
        # It has no bulk write. Pages left untouched would all be one shared page of zeros.
        arrays = buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards
        for array in (*arrays, buffer.dones):
            array.fill(1)
        buffer.full = True
        self._batch = work.batch
        self._steps = cycle([[field.numpy() for field in step] for step in work.steps()])

    def step(self) -> Any:
        obs, action, reward, next_obs, terminated = next(self._steps)
        self.buffer.add(obs, next_obs, action, reward, terminated, [])
        return self.buffer.sample(self._batch)


class PlainTorch:
    """A ring that draws by `cumsum` and `searchsorted`, and never waits for the host."""

    module: ClassVar[str] = "torch"

    def __init__(self, work: Workload) -> None:
        self.fields = work.transitions(work.capacity)
        self.masses = (work.errors(work.capacity) + EPS) ** ALPHA
        self._largest = self.masses.max()
        self._sums = torch.empty_like(self.masses)
        self._work, self._starts = work, cycle(range(0, work.capacity, work.envs))
        self._steps, self._updates = cycle(work.steps()), cycle(work.updates())

    def add(self, step: Step) -> None:
        start = next(self._starts)
        rows = slice(start, start + self._work.envs)
        torch._foreach_copy_([field[rows] for field in self.fields], list(step))
        self.masses[rows] = self._largest

    def sample(self, size: int) -> tuple[list[Tensor], Tensor, Tensor]:
        sums = torch.cumsum(self.masses, 0, out=self._sums)
        rows = torch.searchsorted(sums, torch.rand(size, device=sums.device).mul_(sums[-1]))
        weights = self.masses.index_select(0, rows).pow_(-BETA)
        batch = [field.index_select(0, rows) for field in self.fields]
        return batch, weights.div_(weights.max()), rows

    def update(self, rows: Tensor, errors: Tensor) -> None:
        masses = errors.abs().add_(EPS).pow_(ALPHA)
        self.masses.index_copy_(0, rows, masses)
        torch.maximum(self._largest, masses.max(), out=self._largest)

    def step(self) -> Any:
        self.add(next(self._steps))
        batch, _, rows = self.sample(self._work.batch)
        self.update(rows, next(self._updates))
        return batch


PRIORITIZED: list[type[Peer]] = [Cpprb, TorchRL, Tianshou, Flashbax]
