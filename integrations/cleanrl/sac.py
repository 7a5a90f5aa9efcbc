"""SAC on vectorized Pendulum with 3-step returns, which can be stopped, resumed and shrunk.

Ctrl-C, SIGTERM or --stop-at saves a checkpoint and ends the run, and --resume carries it on.
The buffer is halved at --halve-at, while training goes on.
"""

import copy
import math
import signal
import threading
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

import replaycompact as rc
from replaycompact.integrations.gymnasium import RecordTransitions

# By default, Gymnasium 0.29 would start a process for each env.
VECTORIZE = "sync" if gym.__version__.startswith("0.") else None


@dataclass
class Args:
    env_id: str = "Pendulum-v1"
    """an env with flat observations and bounded continuous actions"""
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    run_dir: Path = Path("runs/sac")
    """where the checkpoint and TensorBoard's files go"""
    resume: bool = False
    """carry on from the checkpoint in run-dir, whose buffer keeps its own settings"""
    stop_at: int | None = None
    """the timestep at which to save and stop"""
    halve_at: int | None = 30_000
    """the timestep at which the buffer is halved"""
    checkpoint_every: int = 10_000
    """timesteps between checkpoints"""
    total_timesteps: int = 48_000
    """steps of all envs together"""
    num_envs: int = 8
    buffer_size: int = 16_000
    """rows of all envs together"""
    n_step: int = 3
    gamma: float = 0.98
    batch_size: int = 128
    learning_rate: float = 1e-3
    learning_starts: int = 1_600
    """timesteps of random actions; from then on there is one update for each vector step"""
    tau: float = 0.01
    """how far the target critics move towards the critics at each update"""
    eval_episodes: int = 50


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


class Actor(nn.Module):
    """A Gaussian, squashed by tanh into the box of actions."""

    middle: Tensor
    reach: Tensor

    def __init__(self, inputs: int, box: gym.spaces.Box) -> None:
        super().__init__()
        self.net = mlp(inputs, 2 * box.shape[0])
        self.register_buffer("middle", torch.tensor((box.high + box.low) / 2).float())
        self.register_buffer("reach", torch.tensor((box.high - box.low) / 2).float())

    def forward(self, obs: Tensor, spread: float = 1.0) -> tuple[Tensor, Tensor]:
        """Actions, and their log-probabilities on the scale of [-1, 1]."""
        mean, log_std = self.net(obs).chunk(2, 1)
        log_std, noise = log_std.clamp(-5, 2), spread * torch.randn_like(mean)
        squashed = torch.tanh(mean + log_std.exp() * noise)
        log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_prob = (log_density - torch.log(1 + 1e-6 - squashed.square())).sum(1)
        return self.middle + self.reach * squashed, log_prob

    @torch.no_grad()
    def act(self, obs: np.ndarray, spread: float = 1.0) -> np.ndarray:
        action, _ = self(torch.as_tensor(obs).to(self.middle), spread)
        return action.cpu().numpy()


class Critics(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList([mlp(inputs, 1), mlp(inputs, 1)])

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """`[2, batch]`"""
        pair = torch.cat([obs, action], 1)
        return torch.stack([net(pair)[:, 0] for net in self.nets])


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv, args: Args) -> None:
        super().__init__()
        inputs, box = gym.spaces.flatdim(envs.single_observation_space), envs.single_action_space
        if not isinstance(box, gym.spaces.Box):
            raise SystemExit(f"{args.env_id} has actions {box}, but SAC needs a Box.")
        self.actor, self.critics = Actor(inputs, box), Critics(inputs + box.shape[0])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-1.0))
        self.target_entropy, self.tau = -box.shape[0], args.tau
        self.to(args.device)
        self.trained = [*self.critics.parameters()], [*self.actor.parameters(), self.log_alpha]
        self.optimizers = [
            torch.optim.Adam(p, args.learning_rate, fused=True) for p in self.trained
        ]

    def learn(self, batch: rc.Batch) -> Tensor:
        """One update. Returns each row's |TD error|, averaged over the critics."""
        obs, next_obs, alpha = (
            batch.obs.float(),
            batch.next_obs.float(),
            self.log_alpha.detach().exp(),
        )
        with torch.no_grad():
            action, log_prob = self.actor(next_obs)
            value = self.targets(next_obs, action).amin(0) - alpha * log_prob
        errors = batch.reward + batch.discount * value - self.critics(obs, batch.action.float())
        self.descend(0, (batch.weight * errors.square()).mean())

        action, log_prob = self.actor(obs)
        actor_loss = (alpha * log_prob - self.critics(obs, action).amin(0)).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach().mean() + self.target_entropy)
        self.descend(1, actor_loss + alpha_loss)

        for target, source in zip(self.targets.parameters(), self.trained[0], strict=True):
            target.lerp_(source.detach(), self.tau)
        return errors.detach().abs().mean(0)

    def descend(self, part: int, loss: Tensor) -> None:
        self.optimizers[part].zero_grad()
        loss.backward(inputs=self.trained[part])
        self.optimizers[part].step()


def save(run_dir: Path, timestep: int, agent: Agent, buffer: rc.ReplayBuffer) -> None:
    """The agent's file names its buffer's and is replaced last, so a crash leaves a whole pair."""
    rows = run_dir / f"buffer-{timestep}.zip"
    buffer.save(rows)
    state = {
        "timestep": timestep,
        "buffer": rows.name,
        "agent": agent.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in agent.optimizers],
    }
    torch.save(state, run_dir / "agent.partial")
    (run_dir / "agent.partial").replace(run_dir / "agent.pt")
    for stale in set(run_dir.glob("buffer-*.zip")) - {rows}:
        stale.unlink()


def load(run_dir: Path, agent: Agent, device: str) -> tuple[int, rc.ReplayBuffer]:
    state = torch.load(run_dir / "agent.pt", map_location=device)
    agent.load_state_dict(state["agent"])
    for optimizer, saved in zip(agent.optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
    return state["timestep"], rc.ReplayBuffer.load(run_dir / state["buffer"], device=device)


def evaluate(actor: Actor, args: Args) -> float:
    """The noiseless policy's mean return over the first episode of each of some new envs."""
    envs = gym.make_vec(args.env_id, args.eval_episodes, VECTORIZE)
    obs, _ = envs.reset(seed=args.seed + 1_000_000)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(actor.act(obs, spread=0))
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def describe(buffer: rc.ReplayBuffer) -> str:
    return f"{len(buffer):,} of {buffer.capacity:,} rows in {buffer.nbytes:,} bytes"


def main(args: Args) -> None:
    saved = (args.run_dir / "agent.pt").exists()
    if saved and not args.resume:
        raise SystemExit(f"{args.run_dir} holds a checkpoint. Pass --resume or another --run-dir.")
    if args.resume and not saved:
        raise SystemExit(f"{args.run_dir} holds no checkpoint. Leave out --resume to start a run.")
    torch.manual_seed(args.seed)
    # The networks are too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)

    envs: gym.vector.VectorEnv = gym.make_vec(args.env_id, args.num_envs, VECTORIZE)
    agent = Agent(envs, args)
    if args.resume:
        timestep, buffer = load(args.run_dir, agent, args.device)
        print(f"Resumed at timestep {timestep:,}: {describe(buffer)}")
        # The envs are not saved, so the episodes that were under way end here.
        buffer.end_episodes()
    else:
        timestep = 0
        buffer = rc.ReplayBuffer.from_env(
            envs, args.buffer_size, device=args.device, n_step=args.n_step, gamma=args.gamma
        )
    envs = RecordTransitions(envs, buffer)
    writer = SummaryWriter(args.run_dir, purge_step=timestep + 1)

    # Offset, so that a resumed run does not repeat the first one's starts and noise.
    obs, _ = envs.reset(seed=args.seed + timestep)
    torch.manual_seed(args.seed + timestep + 1)
    envs.action_space.seed(args.seed + timestep + args.num_envs)

    # A signal only asks for a stop, so that no checkpoint holds half an update.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())

    returns: deque[float] = deque(maxlen=20)
    earned = np.zeros(args.num_envs)
    bar = tqdm(initial=timestep, total=args.total_timesteps, unit="step", mininterval=0.5)
    while timestep < args.total_timesteps and not stop.is_set():
        learning = timestep >= args.learning_starts
        action = agent.actor.act(obs) if learning else envs.action_space.sample()
        obs, reward, terminated, truncated, _ = envs.step(action)
        earned += reward
        if (ended := terminated | truncated).any():
            returns.extend(earned[ended])
            earned[ended] = 0
            writer.add_scalar("charts/episodic_return", np.mean(returns), timestep)
            for name, value in buffer.stats().items():
                writer.add_scalar(f"buffer/{name}", value, timestep)
            bar.set_postfix_str(f"return {np.mean(returns):.0f}", refresh=False)
        if learning:
            batch = buffer.sample(args.batch_size, beta=0.4 + 0.6 * timestep / args.total_timesteps)
            buffer.update_priorities(batch.key, agent.learn(batch))

        passed = range(timestep + 1, timestep + args.num_envs + 1)
        timestep += args.num_envs
        bar.update(args.num_envs)
        if args.halve_at in passed:
            before = describe(buffer)
            buffer.resize(buffer.capacity // 2)
            bar.write(f"Halved at timestep {timestep:,}: from {before} to {describe(buffer)}")
        if args.stop_at in passed:
            stop.set()
        elif timestep % args.checkpoint_every < args.num_envs:
            save(args.run_dir, timestep, agent, buffer)

    bar.close()
    envs.close()
    save(args.run_dir, timestep, agent, buffer)
    if timestep < args.total_timesteps:
        print(f"Stopped at timestep {timestep:,}: {describe(buffer)}. Pass --resume to go on.")
    else:
        reached = evaluate(agent.actor, args)
        writer.add_scalar("charts/eval_return", reached, timestep)
        print(f"Return: {reached:.1f} (mean of {args.eval_episodes} episodes without noise)")
    writer.close()


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
