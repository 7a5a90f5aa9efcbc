"""TD3 on 4096 pendulums written in torch, with observation history and action delay.

Envs, buffers and networks share one device. Between logs, nothing in the training loop reads a
value back from it, and the buffers allocate nothing. Only the critics have target networks.
"""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

import replaycompact as rc
from replaycompact.integrations.simulator import Recorder


@dataclass
class Args:
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    log_dir: Path = Path("runs")
    """where TensorBoard's files go"""
    steps: int = 1_200
    """vector steps, each followed by one update"""
    num_envs: int = 4096
    slots: int = 100
    """rows for each env"""
    history: int = 3
    """frames in an observation"""
    max_delay: int = 2
    """an episode's actions arrive from 0 to this many steps late"""
    n_step: int = 1
    gamma: float = 0.96
    batch_size: int = 256
    width: int = 64
    """units in each hidden layer"""
    learning_rate: float = 5e-3
    """the critics' at the start, and twice the actor's; both fall to 0"""
    learning_starts: int = 20
    """vector steps before the first update"""
    tau: float = 0.1
    """how far the target critics move towards the critics at each policy update"""
    policy_frequency: int = 2
    exploration_noise: float = 2.0
    """the most: each env has its own, from 0 up, which keeps a short buffer varied"""
    target_noise: float = 0.1
    eval_episodes: int = 1_000


class Pendulums:
    """The task of Gymnasium's Pendulum-v1, with actions in [-1, 1]. Envs reset in the same step."""

    HORIZON = 200

    def __init__(self, count: int, device: str) -> None:
        self.angle, self.speed = torch.empty(2, count, device=device)
        self.angle, self.speed = self.starts()
        self.clock = torch.zeros(count, dtype=torch.int64, device=device)

    def starts(self) -> tuple[Tensor, Tensor]:
        angle, speed = (2 * torch.rand_like(self.angle) - 1 for _ in range(2))
        return math.pi * angle, speed

    def observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The observation before any reset, the reward, and which episodes ran out of time."""
        torque = 2 * action[:, 0].clamp(-1, 1)
        tilt = (self.angle + math.pi) % math.tau - math.pi
        reward = -(tilt.square() + 0.1 * self.speed.square() + 0.001 * torque.square())
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.clock = (self.clock + 1) % self.HORIZON
        last, truncated = self.observe(), self.clock == 0
        angle, speed = self.starts()
        self.angle = torch.where(truncated, angle, self.angle)
        self.speed = torch.where(truncated, speed, self.speed)
        return last, reward, truncated


class LaggedPendulums:
    """Actions arrive late, so an observation is the last few states and the actions sent."""

    def __init__(self, count: int, args: Args) -> None:
        self.envs = Pendulums(count, args.device)
        self.history = rc.HistoryBuffer(args.history, count, args.device)
        self.delay = rc.DelayBuffer(args.max_delay, count, args.device)
        self.delays = torch.empty(count, dtype=torch.int64, device=args.device)
        self.delay.set_delays(self.delays.random_(args.max_delay + 1))
        self.idle, self.arrived = (torch.zeros(count, 1, device=args.device) for _ in range(2))
        self.history.append(self.frame(self.envs.observe(), self.idle))
        self.final = self.observe().clone()

    @staticmethod
    def frame(state: Tensor, action: Tensor) -> Tensor:
        return torch.cat([state[:, :2], state[:, 2:] / 4, action], 1)

    def observe(self) -> Tensor:
        """The history's own memory, which the next step writes over."""
        return self.history.window().flatten(1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The observation before any reset, the reward, and which episodes ran out of time."""
        state, reward, ended = self.envs.step(self.delay.step(action, out=self.arrived))
        self.history.append(self.frame(state, action))
        self.final.copy_(self.observe())

        self.history.reset(ended)
        self.history.append(self.frame(self.envs.observe(), self.idle), mask=ended)
        self.delay.reset(ended)
        self.delay.set_delays(self.delays.random_(self.delay.max_delay + 1), mask_or_ids=ended)
        return self.final, reward, ended


def mlp(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )


def values(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    """`[2, batch]`"""
    pair = torch.cat([obs, action], 1)
    return torch.stack([critic(pair)[:, 0] for critic in critics])


@torch.no_grad()
def evaluate(actor: nn.Module, args: Args) -> float:
    envs = LaggedPendulums(args.eval_episodes, args)
    rewards = [envs.step(actor(envs.observe()))[1] for _ in range(Pendulums.HORIZON)]
    return torch.stack(rewards).sum(0).mean().item()


class Progress(NamedTuple):
    actor: nn.Module
    buffer: rc.ReplayBuffer
    reward: Tensor
    loss: Tensor


def train(args: Args) -> Iterator[Progress]:
    """Step the envs, record and learn. It yields after each step, for the caller to log or time."""
    torch.manual_seed(args.seed)
    envs = LaggedPendulums(args.num_envs, args)
    # Staggered, so that the buffer's newest rows are not all from one moment of an episode.
    envs.envs.clock.random_(Pendulums.HORIZON)
    buffer = rc.ReplayBuffer(
        args.slots * args.num_envs,
        num_envs=args.num_envs,
        device=args.device,
        # Rows never age out, as in this program's benchmark. For a long run, leave this line out.
        retention=rc.KeepTop(fraction=0.75, recent=0.25),
        n_step=args.n_step,
        gamma=args.gamma,
    )
    recorder = Recorder(buffer)
    recorder.reset(envs.observe())

    inputs = envs.observe().shape[1]
    actor = mlp(inputs, args.width).append(nn.Tanh()).to(args.device)
    critics = nn.ModuleList(mlp(inputs + 1, args.width) for _ in range(2)).to(args.device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(actor.parameters(), args.learning_rate / 2, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), args.learning_rate, fused=True)
    scales = torch.linspace(0, args.exploration_noise, args.num_envs, device=args.device)[:, None]
    batch, loss = None, torch.zeros((), device=args.device)

    for step in range(1, args.steps + 1):
        with torch.no_grad():
            action = actor(envs.observe())
            action = (action + scales * torch.randn_like(action)).clamp(-1, 1)
            final, reward, ended = envs.step(action)
        # Values near 0 are learned far sooner. No episode ends early, so a shift changes no policy.
        scaled, obs = (reward + 4) / 10, envs.observe()
        # With final observations no step is masked, so the buffer knows its fill without asking.
        recorder.record(action, scaled, obs, done=ended, truncated=ended, final_obs=final)
        if step < args.learning_starts:
            yield Progress(actor, buffer, reward, loss)
            continue

        progress = step / args.steps
        critic_optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        actor_optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress) / 2
        batch = buffer.sample(args.batch_size, beta=0.4 + 0.6 * progress, out=batch)
        with torch.no_grad():
            noise = (args.target_noise * torch.randn_like(batch.action)).clamp(-0.5, 0.5)
            following = (actor(batch.next_obs) + noise).clamp(-1, 1)
            value = values(targets, batch.next_obs, following).amin(0)
        errors = batch.reward + batch.discount * value - values(critics, batch.obs, batch.action)
        loss = (batch.weight * errors.square()).mean()
        critic_optimizer.zero_grad()
        loss.backward()
        critic_optimizer.step()
        buffer.update_priorities(batch.key, errors.detach().abs().mean(0))

        if step % args.policy_frequency == 0:
            raw = actor[:-1](batch.obs)
            # Without the second term, tanh can saturate early and pass no gradient ever after.
            actor_loss = -critics[0](torch.cat([batch.obs, raw.tanh()], 1)).mean()
            actor_loss = actor_loss + 0.01 * raw.square().mean()
            actor_optimizer.zero_grad()
            actor_loss.backward(inputs=list(actor.parameters()))
            actor_optimizer.step()
            for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(source.detach(), args.tau)
        yield Progress(actor, buffer, reward, loss.detach())


def main(args: Args) -> None:
    # Imported here, so that `train` can be checked and timed where TensorBoard is not installed.
    from torch.utils.tensorboard import SummaryWriter

    # The networks are too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    writer = SummaryWriter(args.log_dir / f"pendulums__td3__{args.seed}__{int(time.time())}")

    steps = tqdm(train(args), total=args.steps, unit="step", unit_scale=args.num_envs)
    for step, now in enumerate(steps, 1):
        if step % 250 == 0:
            timestep = step * args.num_envs
            writer.add_scalar("charts/mean_reward", now.reward.mean().item(), timestep)
            writer.add_scalar("losses/td_loss", now.loss.item(), timestep)
            for name, number in now.buffer.stats().items():
                writer.add_scalar(f"buffer/{name}", number, timestep)

    reached = evaluate(now.actor, args)
    writer.add_scalar("charts/eval_return", reached, args.steps * args.num_envs)
    writer.close()
    print(f"Return:      {reached:.1f} (mean of {args.eval_episodes} episodes without noise)")
    print(f"Compactions: {now.buffer.stats()['compactions']}")


if __name__ == "__main__":
    import tyro

    main(tyro.cli(Args, description=__doc__))
