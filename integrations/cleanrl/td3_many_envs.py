"""TD3 on many pendulums written in torch, so that envs, buffer and networks share one device.

Between logs, nothing in the training loop reads a value back from the device. Only the critics
have target networks.
"""

import copy
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import replaycompact as rc


@dataclass
class Args:
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    log_dir: Path = Path("runs")
    """where TensorBoard's files go"""
    steps: int = 6_000
    """vector steps, each followed by one update"""
    num_envs: int = 256
    slots: int = 400
    """rows for each env"""
    gamma: float = 0.98
    batch_size: int = 256
    width: int = 64
    """units in each hidden layer"""
    learning_rate: float = 2e-3
    """the critics' at the start, and twice the actor's; both fall to 0"""
    learning_starts: int = 20
    """vector steps before the first update"""
    tau: float = 0.05
    """how far the target critics move towards the critics at each policy update"""
    policy_frequency: int = 2
    exploration_noise: float = 0.3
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
    envs = Pendulums(args.eval_episodes, args.device)
    rewards = [envs.step(actor(envs.observe()))[1] for _ in range(envs.HORIZON)]
    return torch.stack(rewards).sum(0).mean().item()


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    # The networks are too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    writer = SummaryWriter(args.log_dir / f"pendulums__td3__{args.seed}__{int(time.time())}")

    envs = Pendulums(args.num_envs, args.device)
    # Staggered, so that the buffer's newest rows are not all from one moment of an episode.
    envs.clock.random_(envs.HORIZON)
    buffer = rc.ReplayBuffer(
        args.slots * args.num_envs, num_envs=args.num_envs, device=args.device, gamma=args.gamma
    )
    never = torch.zeros(args.num_envs, dtype=torch.bool, device=args.device)

    actor = mlp(3, args.width).append(nn.Tanh()).to(args.device)
    critics = nn.ModuleList([mlp(4, args.width), mlp(4, args.width)]).to(args.device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(actor.parameters(), args.learning_rate / 2, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), args.learning_rate, fused=True)

    for step in tqdm(range(1, args.steps + 1), unit="step", unit_scale=args.num_envs):
        with torch.no_grad():
            obs = envs.observe()
            action = actor(obs)
            action = (action + args.exploration_noise * torch.randn_like(action)).clamp(-1, 1)
            next_obs, reward, truncated = envs.step(action)
        buffer.add(obs, action, reward, next_obs, never, truncated=truncated)
        if step < args.learning_starts:
            continue

        progress = step / args.steps
        critic_optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        actor_optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress) / 2
        batch = buffer.sample(args.batch_size, beta=0.4 + 0.6 * progress)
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

        if step % 250 == 0:
            timestep = step * args.num_envs
            writer.add_scalar("charts/mean_reward", reward.mean().item(), timestep)
            writer.add_scalar("losses/td_loss", loss.item(), timestep)
            for name, number in buffer.stats().items():
                writer.add_scalar(f"buffer/{name}", number, timestep)

    reached = evaluate(actor, args)
    writer.add_scalar("charts/eval_return", reached, args.steps * args.num_envs)
    writer.close()
    print(f"Return:      {reached:.1f} (mean of {args.eval_episodes} episodes without noise)")
    print(f"Compactions: {buffer.stats()['compactions']}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
