"""DQN on CartPole with plain NumPy replay arrays, which a hook compacts when they fill."""

import copy
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from replaycompact.integrations import CleanRLReplayBufferInplaceHook

# Gymnasium 0.29 always resets in the same step, and has another name for the last observation.
OLD_GYM = gym.__version__.startswith("0.")
FINAL_OBS = "final_observation" if OLD_GYM else "final_obs"


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    """an env with flat observations and discrete actions"""
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    log_dir: Path = Path("runs")
    """where TensorBoard's files go"""
    total_timesteps: int = 80_000
    """steps of all envs together"""
    num_envs: int = 8
    slots: int = 2_000
    """rows for each env"""
    keep: int = 1_500
    """rows for each env that a compaction leaves"""
    gamma: float = 0.99
    batch_size: int = 128
    learning_rate: float = 2e-3
    """at the start; it falls to 0"""
    learning_starts: int = 1_000
    """timesteps before the first update; from then on there is one for each vector step"""
    target_frequency: int = 50
    """vector steps between copies to the target network"""
    exploration_fraction: float = 0.2
    """the share of the run over which epsilon falls from 1"""
    end_epsilon: float = 0.05
    eval_episodes: int = 20


@torch.no_grad()
def greedy(q: nn.Module, obs: np.ndarray, device: str) -> np.ndarray:
    return q(torch.as_tensor(obs, dtype=torch.float32, device=device)).argmax(1).cpu().numpy()


def td_errors(q: nn.Module, target: nn.Module, rows: list[np.ndarray], args: Args) -> Tensor:
    """Double DQN's errors, for rows with any leading axes."""
    obs, action, reward, next_obs, done = (torch.as_tensor(a, device=args.device) for a in rows)
    with torch.no_grad():
        value = target(next_obs).gather(-1, q(next_obs).argmax(-1, keepdim=True))[..., 0]
    return reward + args.gamma * (1 - done) * value - q(obs).gather(-1, action[..., None])[..., 0]


def evaluate(q: nn.Module, args: Args) -> float:
    """The greedy policy's mean return over the first episode of each of some new envs."""
    envs = gym.make_vec(args.env_id, args.eval_episodes, "sync" if OLD_GYM else None)
    obs, _ = envs.reset(seed=args.seed + 1_000_000)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(q, obs, args.device))
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def main(args: Args) -> None:
    if not 0 < args.keep < args.slots:
        raise SystemExit(f"--keep is {args.keep}. Pass from 1 to {args.slots - 1}, below --slots.")
    torch.manual_seed(args.seed)
    # The network is too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    rng = np.random.default_rng(args.seed)
    writer = SummaryWriter(args.log_dir / f"{args.env_id}__hook__{args.seed}__{int(time.time())}")

    # With same-step resets every step is a transition, so all envs share one cursor.
    same_step = {} if OLD_GYM else {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(args.env_id, args.num_envs, "sync", same_step)
    width, choices = map(
        gym.spaces.flatdim, (envs.single_observation_space, envs.single_action_space)
    )
    q = nn.Sequential(
        nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, choices)
    ).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    lead = (args.slots, args.num_envs)
    states, next_states = (np.zeros((*lead, width), np.float32) for _ in range(2))
    rewards, dones, errors = (np.zeros(lead, np.float32) for _ in range(3))
    actions = np.zeros(lead, np.int64)
    arrays: list[np.ndarray] = [states, actions, rewards, next_states, dones]
    hook = CleanRLReplayBufferInplaceHook(width, 1, args.keep, time_major=True)
    size = compactions = 0

    returns: deque[float] = deque(maxlen=20)
    earned = np.zeros(args.num_envs)
    obs, _ = envs.reset(seed=args.seed)
    envs.action_space.seed(args.seed)
    steps = args.total_timesteps // args.num_envs
    for step in tqdm(range(1, steps + 1), unit="step", unit_scale=args.num_envs, mininterval=0.5):
        timestep, progress = step * args.num_envs, step / steps
        epsilon = max(1 - progress / args.exploration_fraction, args.end_epsilon)
        explore = rng.random(args.num_envs) < epsilon
        action = np.where(explore, envs.action_space.sample(), greedy(q, obs, args.device))
        next_obs, reward, terminated, truncated, info = envs.step(action)
        for array, value in zip(arrays, (obs, action, reward, next_obs, terminated), strict=True):
            array[size] = value
        earned += reward
        for env in np.flatnonzero(terminated | truncated):
            next_states[size, env] = info[FINAL_OBS][env]
            returns.append(earned[env])
            earned[env] = 0
        obs, size = next_obs, size + 1

        if size == args.slots:
            with torch.no_grad():
                for start in range(0, size, 256):
                    part = slice(start, start + 256)
                    errors[part] = td_errors(q, target, [a[part] for a in arrays], args).cpu()
            hook(states, actions, rewards, next_states, dones, errors)
            size, compactions = args.keep, compactions + 1
            writer.add_scalar("buffer/least_kept_error", np.abs(errors[:size]).min(), timestep)
        if timestep < args.learning_starts:
            continue

        at = np.divmod(rng.integers(size * args.num_envs, size=args.batch_size), args.num_envs)
        loss = td_errors(q, target, [array[at] for array in arrays], args).square().mean()
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.target_frequency == 0:
            target.load_state_dict(q.state_dict())
        if step % 250 == 0 and returns:
            writer.add_scalar("charts/episodic_return", np.mean(returns), timestep)
            writer.add_scalar("losses/td_loss", loss.item(), timestep)

    reached = evaluate(q, args)
    writer.add_scalar("charts/eval_return", reached, steps * args.num_envs)
    writer.close()
    envs.close()
    print(f"Return:      {reached:.1f} (mean of {args.eval_episodes} greedy episodes)")
    print(f"Compactions: {compactions}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
