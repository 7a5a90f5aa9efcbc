"""Double DQN on vectorized CartPole, from a buffer that is compacted by its TD errors."""

import copy
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import replaycompact as rc
from replaycompact.integrations.gymnasium import RecordTransitions

# By default, Gymnasium 0.29 would start a process for each env.
VECTORIZE = "sync" if gym.__version__.startswith("0.") else None


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    """an env with flat observations and discrete actions"""
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    log_dir: Path = Path("runs")
    """where TensorBoard's files go"""
    total_timesteps: int = 320_000
    """steps of all envs together"""
    num_envs: int = 16
    buffer_size: int = 20_000
    """rows of all envs together"""
    n_step: int = 5
    gamma: float = 0.99
    batch_size: int = 128
    learning_rate: float = 2e-3
    """at the start; it falls to 0"""
    learning_starts: int = 1_000
    """timesteps before the first update; from then on there is one for each vector step"""
    target_frequency: int = 100
    """vector steps between copies to the target network"""
    exploration_fraction: float = 0.2
    """the share of the run over which epsilon falls from 1"""
    end_epsilon: float = 0.05
    eval_episodes: int = 20


def q_network(envs: gym.vector.VectorEnv) -> nn.Module:
    inputs = gym.spaces.flatdim(envs.single_observation_space)
    actions = gym.spaces.flatdim(envs.single_action_space)
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
    )


@torch.no_grad()
def greedy(q: nn.Module, obs: np.ndarray, device: str) -> np.ndarray:
    return q(torch.as_tensor(obs, dtype=torch.float32, device=device)).argmax(1).cpu().numpy()


def td_errors(q: nn.Module, target: nn.Module, batch: rc.Batch) -> torch.Tensor:
    with torch.no_grad():
        best = q(batch.next_obs).argmax(1, keepdim=True)
        goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
    return goal - q(batch.obs).gather(1, batch.action[:, None])[:, 0]


def evaluate(q: nn.Module, args: Args) -> float:
    """The greedy policy's mean return over the first episode of each of some new envs."""
    envs = gym.make_vec(args.env_id, args.eval_episodes, VECTORIZE)
    obs, _ = envs.reset(seed=args.seed + 1_000_000)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(q, obs, args.device))
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    # The network is too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    rng = np.random.default_rng(args.seed)
    run_dir = args.log_dir / f"{args.env_id}__dqn__{args.seed}__{int(time.time())}"
    writer = SummaryWriter(run_dir)

    envs: gym.vector.VectorEnv = gym.make_vec(args.env_id, args.num_envs, VECTORIZE)
    buffer = rc.ReplayBuffer.from_env(
        envs, args.buffer_size, device=args.device, n_step=args.n_step, gamma=args.gamma
    )
    # Each step now lands in the buffer, except those that only reset an env.
    envs = RecordTransitions(envs, buffer)

    q = q_network(envs).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    returns: deque[float] = deque(maxlen=20)
    earned = np.zeros(args.num_envs)
    early = buffer.stats()  # as of the first compactions, whose time may include compiling
    obs, _ = envs.reset(seed=args.seed)
    choices = gym.spaces.flatdim(envs.single_action_space)
    steps = args.total_timesteps // args.num_envs
    bar = tqdm(range(1, steps + 1), unit="step", unit_scale=args.num_envs, mininterval=0.5)
    for step in bar:
        timestep, progress = step * args.num_envs, step / steps
        epsilon = max(1 - progress / args.exploration_fraction, args.end_epsilon)
        explore = rng.random(args.num_envs) < epsilon
        action = np.where(
            explore, rng.integers(choices, size=args.num_envs), greedy(q, obs, args.device)
        )
        obs, reward, terminated, truncated, _ = envs.step(action)
        earned += reward
        if (ended := terminated | truncated).any():
            returns.extend(earned[ended])
            earned[ended] = 0
        if timestep < args.learning_starts:
            continue

        batch = buffer.sample(args.batch_size, beta=0.4 + 0.6 * progress)
        error = td_errors(q, target, batch)
        loss = (batch.weight * error.square()).mean()
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        buffer.update_priorities(batch.key, error.detach())
        if step % args.target_frequency == 0:
            target.load_state_dict(q.state_dict())

        if step % 250 == 0 and returns:
            stats, recent = buffer.stats(), np.mean(returns)
            early = early if early["compactions"] else stats
            writer.add_scalar("charts/episodic_return", recent, timestep)
            writer.add_scalar("losses/td_loss", loss.item(), timestep)
            for name, value in stats.items():
                writer.add_scalar(f"buffer/{name}", value, timestep)
            postfix = f"return {recent:.0f}, {stats['compactions']} compactions"
            bar.set_postfix_str(postfix, refresh=False)

    reached, stats = evaluate(q, args), buffer.stats()
    writer.add_scalar("charts/eval_return", reached, steps * args.num_envs)
    writer.close()
    envs.close()
    print(f"Return:          {reached:.1f} (mean of {args.eval_episodes} greedy episodes)")
    print(f"Compactions:     {stats['compactions']}, which evicted {stats['evictions']:,} rows")
    seconds, count = (stats[name] - early[name] for name in ("compaction_seconds", "compactions"))
    each = f", and {seconds / count * 1e3:,.2f} ms each once compiled" if count else ""
    print(f"Compaction time: {stats['compaction_seconds'] * 1e3:,.1f} ms in all{each}")
    print(f"Scratch memory:  {stats['scratch_bytes']:,} of the buffer's {buffer.nbytes:,} bytes")
    print(f"Logs:            tensorboard --logdir {run_dir}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
