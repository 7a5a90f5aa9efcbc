"""Teach an unmodified DQN to flip 15 bits, by hindsight, from a buffer far smaller than its run.

python integrations/sb3/bit_flipping.py
python integrations/sb3/bit_flipping.py --goals 0    # without hindsight
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv

from replaycompact.integrations.sb3 import PrioritizedHerReplayBuffer, PrioritizedReplayCallback

BITS, STEPS, EPISODES = 15, 12_000, 200


def make_envs(bits: int, count: int, seed: int) -> VecEnv:
    return make_vec_env(lambda: BitFlippingEnv(bits), count, seed=seed)


def train(bits: int = BITS, goals: int = 4, steps: int = STEPS, seed: int = 0) -> DQN:
    model = DQN(
        "MultiInputPolicy",
        make_envs(bits, 1, seed),
        replay_buffer_class=PrioritizedHerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": goals, "goal_selection_strategy": "future"},
        buffer_size=3000,
        learning_starts=200,
        learning_rate=2e-3,
        batch_size=128,
        gamma=0.9,
        train_freq=2,
        target_update_interval=200,
        exploration_final_eps=0.05,
        policy_kwargs={"net_arch": [128]},
        seed=seed,
    )
    return model.learn(steps, PrioritizedReplayCallback())


def success_rate(model: DQN, bits: int = BITS) -> float:
    """The share of fresh episodes in which the greedy policy reaches the goal."""
    envs = make_envs(bits, EPISODES, seed=1000)
    obs, running, solved = envs.reset(), np.ones(EPISODES, bool), 0
    while running.any():
        obs, _, dones, infos = envs.step(model.predict(obs, deterministic=True)[0])  # type: ignore[arg-type]
        solved += sum(infos[env]["is_success"] for env in np.flatnonzero(running & dones))
        running &= ~dones
    return solved / EPISODES


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=BITS)
    parser.add_argument("--goals", type=int, default=4, help="n_sampled_goal; 0 for no hindsight")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)

    model = train(args.bits, args.goals, args.steps, args.seed)
    assert isinstance(model.replay_buffer, PrioritizedHerReplayBuffer)
    stats = model.replay_buffer.store.stats()
    print(
        f"Solved {success_rate(model, args.bits):.1%} of {EPISODES} episodes, with {stats['size']} "
        f"of {stats['added']} transitions kept through {stats['compactions']} compactions."
    )


if __name__ == "__main__":
    main()
