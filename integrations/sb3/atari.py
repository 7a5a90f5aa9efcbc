"""Train an unmodified SB3 DQN on Atari from a prioritized buffer that stores each frame once.

The defaults make a run of a few CPU minutes, far too short to learn a game. For SB3's usual one:

python integrations/sb3/atari.py --steps 10000000 --buffer-size 1000000 --learning-starts 100000
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import ale_py
import gymnasium
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

gymnasium.register_envs(ale_py)


def stock_bytes(model: DQN) -> int:
    """The arrays of the buffer that SB3 would have made. The whole one may not fit in memory."""
    one = ReplayBuffer(1, model.observation_space, model.action_space, "cpu")
    arrays = [value for value in vars(one).values() if isinstance(value, np.ndarray)]
    return model.buffer_size * sum(array.nbytes for array in arrays)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="BreakoutNoFrameskip-v4")
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--buffer-size", type=int, default=4000)
    parser.add_argument("--learning-starts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compress", action="store_true", help="store only what changes")
    args = parser.parse_args(arguments)
    frames = rc.SharedFrames(stack=4, compress=args.compress)

    model = DQN(
        "CnnPolicy",
        VecFrameStack(make_atari_env(args.env, seed=args.seed), n_stack=4),
        buffer_size=args.buffer_size,
        learning_starts=args.learning_starts,
        target_update_interval=1000,
        exploration_final_eps=0.01,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"frames": frames},
        seed=args.seed,
        verbose=1,
    )
    model.learn(args.steps, PrioritizedReplayCallback(log_every=1000), log_interval=100)

    assert isinstance(model.replay_buffer, PrioritizedReplayBuffer)
    store, stock = model.replay_buffer.store, stock_bytes(model)
    stats = store.stats()
    print(
        f"Kept:   {stats['size']:,} of {stats['added']:,} transitions, through "
        f"{stats['compactions']} compactions; {stats['size'] - stats['unmeasured']:,} have a TD "
        f"error from the agent\n"
        f"Memory: {store.nbytes / 1e6:,.1f} MB for {store.capacity:,} slots, where SB3's buffer "
        f"takes {stock / 1e6:,.1f} MB: {stock / store.nbytes:.2f} times as much"
    )


if __name__ == "__main__":
    main()
