"""SAC that takes half of each batch from demonstrations, after RLPD (Ball et al., 2023).

The critics have LayerNorm, which keeps their values bounded for actions that no data covers. By
default the task is MountainCarContinuous, whose only positive reward is at the goal, and a noisy
script makes the demonstrations. --demo-share 0 is the same agent without them.
"""

import copy
import math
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
SCRIPTED_ENV = "MountainCarContinuous-v0"


@dataclass
class Args:
    env_id: str = SCRIPTED_ENV
    """an env with flat observations and bounded continuous actions"""
    dataset: Path | None = None
    """an .npz file of demonstrations with D4RL's names, in place of the scripted ones"""
    demo_episodes: int = 20
    """episodes that the script plays"""
    demo_share: float = 0.5
    """the share of each batch that comes from the demonstrations"""
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    run_dir: Path = Path("runs/rlpd")
    """where TensorBoard's files go"""
    total_timesteps: int = 8_000
    """steps of all envs together"""
    num_envs: int = 4
    buffer_size: int = 4_000
    """the agent's own rows, of all envs together"""
    n_step: int = 5
    gamma: float = 0.99
    batch_size: int = 128
    learning_rate: float = 1e-3
    learning_starts: int = 400
    """timesteps of random actions; from then on there is one update for each vector step"""
    tau: float = 0.02
    """how far the target critics move towards the critics at each update"""
    eval_every: int = 500
    eval_episodes: int = 10


def demonstrate(episodes: int, seed: int) -> dict[str, np.ndarray]:
    """Push the way that the car is moving, with noise. The arrays are as D4RL has them."""
    env, noise, steps = gym.make(SCRIPTED_ENV), np.random.default_rng(seed), []
    for _ in range(episodes):
        obs, _ = env.reset(seed=int(noise.integers(2**31)))
        terminated = truncated = False
        while not (terminated or truncated):
            action = np.clip(0.7 * np.sign(obs[1:]) + noise.normal(0, 0.5, 1), -1, 1)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def mlp(inputs: int, outputs: int, norm: type[nn.Module] = nn.Identity) -> nn.Module:
    hidden = [(nn.Linear(width, 64), norm(64), nn.ReLU()) for width in (inputs, 64)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(64, outputs))


class Scale(nn.Module):
    """Between a box and [-1, 1]. Unbounded entries stay as they are."""

    middle: Tensor
    reach: Tensor

    def __init__(self, box: gym.spaces.Box) -> None:
        super().__init__()
        bounded = box.bounded_below & box.bounded_above
        low, high = np.where(bounded, box.low, -1), np.where(bounded, box.high, 1)
        self.register_buffer("middle", torch.tensor((high + low) / 2).float())
        self.register_buffer("reach", torch.tensor((high - low) / 2).float())

    def forward(self, values: Tensor) -> Tensor:
        return (values.to(self.middle) - self.middle) / self.reach

    def undo(self, values: Tensor) -> Tensor:
        return self.middle + self.reach * values


class Critics(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList([mlp(inputs, 1, nn.LayerNorm) for _ in range(2)])

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """`[2, batch]`"""
        pair = torch.cat([obs, action], 1)
        return torch.stack([net(pair)[:, 0] for net in self.nets])


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv, args: Args) -> None:
        super().__init__()
        seen, box = envs.single_observation_space, envs.single_action_space
        if not (isinstance(seen, gym.spaces.Box) and isinstance(box, gym.spaces.Box)):
            raise SystemExit(f"{args.env_id} has the spaces {seen} and {box}, but SAC needs Boxes.")
        self.scale_obs, self.scale_action = Scale(seen), Scale(box)
        self.actor = mlp(seen.shape[0], 2 * box.shape[0])
        self.critics = Critics(seen.shape[0] + box.shape[0])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-1.0))
        self.target_entropy, self.tau = -box.shape[0] / 2, args.tau
        self.to(args.device)
        self.trained = [*self.critics.parameters()], [*self.actor.parameters(), self.log_alpha]
        self.optimizers = [
            torch.optim.Adam(p, args.learning_rate, fused=True) for p in self.trained
        ]

    def policy(self, obs: Tensor, spread: float = 1.0) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] from a Gaussian squashed by tanh, and their log-probabilities."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        log_std, noise = log_std.clamp(-5, 2), spread * torch.randn_like(mean)
        action = torch.tanh(mean + log_std.exp() * noise)
        log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return action, (log_density - torch.log(1 + 1e-6 - action.square())).sum(1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, spread: float = 1.0) -> np.ndarray:
        action, _ = self.policy(self.scale_obs(torch.as_tensor(obs)), spread)
        return self.scale_action.undo(action).cpu().numpy()

    def learn(self, batch: rc.Batch) -> Tensor:
        """One update. Returns each row's |TD error|, averaged over the critics."""
        obs, next_obs = self.scale_obs(batch.obs), self.scale_obs(batch.next_obs)
        with torch.no_grad():
            # No entropy bonus here: it would pay the agent for putting off the goal.
            value = self.targets(next_obs, self.policy(next_obs)[0]).amin(0)
        target = batch.reward + batch.discount * value
        errors = target - self.critics(obs, self.scale_action(batch.action))
        self.descend(0, (batch.weight * errors.square()).mean())

        action, log_prob = self.policy(obs)
        alpha = self.log_alpha.detach().exp()
        actor_loss = (alpha * log_prob - self.critics(obs, action).mean(0)).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach().mean() + self.target_entropy)
        self.descend(1, actor_loss + alpha_loss)

        for slow, source in zip(self.targets.parameters(), self.trained[0], strict=True):
            slow.lerp_(source.detach(), self.tau)
        return errors.detach().abs().mean(0)

    def descend(self, part: int, loss: Tensor) -> None:
        self.optimizers[part].zero_grad()
        loss.backward(inputs=self.trained[part])
        self.optimizers[part].step()


def evaluate(agent: Agent, args: Args) -> float:
    """The noiseless policy's mean return over the first episode of each of some new envs."""
    envs = gym.make_vec(args.env_id, args.eval_episodes, VECTORIZE)
    obs, _ = envs.reset(seed=args.seed + 1_000_000)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.act(obs, spread=0))
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def main(args: Args) -> tuple[dict[int, float], rc.ReplayBuffer, rc.ReplayBuffer]:
    """Returns the evaluations by timestep, the demonstrations, and the agent's own buffer."""
    if args.dataset is None and args.env_id != SCRIPTED_ENV:
        raise SystemExit(f"The script plays only {SCRIPTED_ENV}. Pass --dataset for {args.env_id}.")
    torch.manual_seed(args.seed)
    # The networks are too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)

    envs: gym.vector.VectorEnv = gym.make_vec(args.env_id, args.num_envs, VECTORIZE)
    agent = Agent(envs, args)
    online = rc.ReplayBuffer.from_env(
        envs, args.buffer_size, device=args.device, n_step=args.n_step, gamma=args.gamma
    )
    if args.dataset is None:
        demos = rc.ReplayBuffer.from_dataset(
            demonstrate(args.demo_episodes, args.seed), like=online
        )
    else:
        with np.load(args.dataset) as file:
            demos = rc.ReplayBuffer.from_dataset(file, like=online)
    both = rc.Mix([demos, online], shares=[args.demo_share, 1 - args.demo_share])

    envs = RecordTransitions(envs, online)
    obs, _ = envs.reset(seed=args.seed)
    envs.action_space.seed(args.seed)
    writer, returns = SummaryWriter(args.run_dir), {}
    bar = tqdm(total=args.total_timesteps, unit="step", mininterval=0.5)
    timestep = 0
    while timestep < args.total_timesteps:
        learning = timestep >= args.learning_starts
        obs, *_ = envs.step(agent.act(obs) if learning else envs.action_space.sample())
        if learning:
            batch = both.sample(args.batch_size, beta=0.4 + 0.6 * timestep / args.total_timesteps)
            both.update_priorities(batch.key, agent.learn(batch))
        timestep += args.num_envs
        bar.update(args.num_envs)
        if timestep % args.eval_every < args.num_envs or timestep >= args.total_timesteps:
            returns[timestep] = evaluate(agent, args)
            writer.add_scalar("charts/eval_return", returns[timestep], timestep)
            bar.write(f"Timestep {timestep:,}: return {returns[timestep]:.1f}")

    bar.close()
    envs.close()
    writer.close()
    for name, buffer in (("Demonstrations", demos), ("Own steps", online)):
        print(f"{name}: {len(buffer):,} of {buffer.stats()['added']:,.0f} kept")
    return returns, demos, online


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
