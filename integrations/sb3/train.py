"""Train an unmodified SB3 agent from a prioritized buffer far smaller than its run.

python integrations/sb3/train.py sac --save runs/sac
python integrations/sb3/train.py sac --resume runs/sac --steps 2000
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

CARTPOLE = {
    "buffer_size": 4000,
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [128, 128]},
}
PENDULUM = {
    "buffer_size": 1200,
    "learning_rate": 3e-3,
    "batch_size": 128,
    "gamma": 0.98,
    "tau": 0.02,
    "policy_kwargs": {"net_arch": [64, 64]},
}
# The agent, its task, its steps and its settings.
RECIPES: dict[str, tuple[Any, str, int, dict[str, Any]]] = {
    "dqn": (DQN, "CartPole-v1", 50_000, CARTPOLE),
    "sac": (SAC, "Pendulum-v1", 8000, PENDULUM),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agent", nargs="?", choices=RECIPES, default="sac")
    parser.add_argument("--env", help="a Gymnasium id; by default CartPole-v1 or Pendulum-v1")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the model and its buffer")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="one that --save wrote")
    args = parser.parse_args(arguments)
    agent, task, steps, settings = RECIPES[args.agent]
    task, steps = args.env or task, steps if args.steps is None else args.steps

    env = make_vec_env(task, seed=args.seed)
    if args.resume:
        model = agent.load(args.resume / "model.zip", env)
        model.load_replay_buffer(args.resume / "replay_buffer.pkl")
    else:
        model = agent(
            "MlpPolicy",
            env,
            replay_buffer_class=PrioritizedReplayBuffer,
            # Optional: this is the default.
            replay_buffer_kwargs={"priority": rc.Proportional(alpha=0.6, beta=0.4)},
            seed=args.seed,
            verbose=1,
            **settings,
        )
    callback = PrioritizedReplayCallback(log_every=1000)
    model.learn(steps, callback, log_interval=5, reset_num_timesteps=not args.resume)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        model.save(args.save / "model.zip")
        model.save_replay_buffer(args.save / "replay_buffer.pkl")

    mean, spread = evaluate_policy(model, make_vec_env(task, 10, seed=args.seed + 1))
    stats = model.replay_buffer.store.stats()
    print(
        f"Return {mean:.0f} +/- {spread:.0f}, with {stats['size']} of {stats['added']} "
        f"transitions kept through {stats['compactions']} compactions."
    )


if __name__ == "__main__":
    main()
