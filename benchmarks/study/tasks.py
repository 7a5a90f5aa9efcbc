"""The tasks, and how long and how hard an agent trains on each."""

from __future__ import annotations

from dataclasses import dataclass

MINATAR = "MinAtar/"


@dataclass(frozen=True)
class Training:
    """In a *turn*, each env of a run takes one step, and the run draws once from its buffer.

    Args:
        updates: Gradient steps in a turn, each on `batch` rows of the draw.
        target_share: How far the target networks move after each turn.
        units: In each of two hidden layers. MinAtar has its own published network.
        warmup: Turns of random actions before the first draw.
    """

    envs: int
    updates: int
    target_share: float
    batch: int = 128
    units: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.99
    warmup: int = 64

    @property
    def draw(self) -> int:
        return self.updates * self.batch


DISCRETE = Training(envs=32, updates=2, target_share=0.04)
CONTINUOUS = Training(envs=16, updates=4, target_share=0.04)


@dataclass(frozen=True)
class Task:
    """
    Args:
        env: `MinAtar/` and a game, or a Gymnasium id.
        steps: Transitions in a run, over all its envs.
        ladder: The buffer sizes that sizing may give it, smallest first.
        cost: CPU microseconds of env and buffer for each transition. Only for predicting times.
    """

    env: str
    training: Training
    steps: int
    ladder: tuple[int, ...] = ()
    cost: float = 100

    @property
    def turns(self) -> int:
        return self.steps // self.training.envs


# More memory is known not to help in the first two, which are here to catch harm at that size.
TASKS = {
    "Breakout": Task(MINATAR + "breakout", DISCRETE, 256_000, (5120,), 14),
    "Space Invaders": Task(MINATAR + "space_invaders", DISCRETE, 192_000, (5120,), 58),
    "HalfCheetah": Task("HalfCheetah-v5", CONTINUOUS, 51_200, (256, 2560), 103),
    "InvertedDoublePendulum": Task(
        "InvertedDoublePendulum-v5", CONTINUOUS, 51_200, (256, 2560), 133
    ),
    "Reacher": Task("Reacher-v5", CONTINUOUS, 51_200, (256, 2560), 100),
    "Hopper": Task("Hopper-v5", CONTINUOUS, 51_200, (256, 2560), 215),
}
