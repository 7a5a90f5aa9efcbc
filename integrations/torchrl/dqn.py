"""Double DQN on CartPole with TorchRL's collector and loss. Only the buffer's making is ours."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from tensordict.nn import TensorDictSequential
from torch.utils.tensorboard import SummaryWriter
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, SerialEnv, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from tqdm import tqdm

from replaycompact.integrations.torchrl import make_replay_buffer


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
    rollout: int = 25
    """steps of each env in one batch from the collector"""
    updates: int = 25
    """updates after each such batch"""
    buffer_size: int = 16_000
    gamma: float = 0.99
    batch_size: int = 128
    learning_rate: float = 2e-3
    """at the start; it falls to 0"""
    target_frequency: int = 50
    """updates between copies to the target network"""
    exploration_fraction: float = 0.2
    """the share of the run over which epsilon falls from 1"""
    eval_episodes: int = 10


@torch.no_grad()
def evaluate(policy: Any, args: Args) -> float:
    env = GymEnv(args.env_id, categorical_action_encoding=True, device=args.device)
    env.set_seed(args.seed + 1_000_000)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = [env.rollout(10_000, policy) for _ in range(args.eval_episodes)]
    env.close()
    return sum(episode["next", "reward"].sum().item() for episode in episodes) / len(episodes)


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    # The network is too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    writer = SummaryWriter(args.log_dir / f"{args.env_id}__trl__{args.seed}__{int(time.time())}")

    env = SerialEnv(
        args.num_envs,
        lambda: GymEnv(args.env_id, categorical_action_encoding=True, device=args.device),
    )
    env.set_seed(args.seed)
    width, spec = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched
    network = MLP(width, spec.n, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    policy = QValueActor(network, in_keys=["observation"], spec=spec).to(args.device)
    annealing = int(args.exploration_fraction * args.total_timesteps)
    explore = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=annealing, device=args.device)
    collector = Collector(
        env,
        TensorDictSequential(policy, explore),
        frames_per_batch=args.num_envs * args.rollout,
        total_frames=args.total_timesteps,
        auto_register_policy_transforms=False,
    )
    loss_module = DQNLoss(policy, action_space=spec, double_dqn=True)
    loss_module.make_value_estimator(gamma=args.gamma)
    updater = HardUpdate(loss_module, value_network_update_interval=args.target_frequency)
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, fused=True)

    # DQNLoss reports squared errors, so alpha=0.3 is the usual 0.6 on their magnitudes.
    rb = make_replay_buffer(
        args.buffer_size, alpha=0.3, ndim=2, batch_size=args.batch_size, device=args.device
    )

    for data in tqdm(collector, unit="batch", mininterval=0.5):
        rb.extend(data)
        explore.step(data.numel())
        progress = rb.write_count / args.total_timesteps
        rb.sampler.beta = min(0.4 + 0.6 * progress, 1)
        optimizer.param_groups[0]["lr"] = args.learning_rate * max(1 - progress, 0)
        for _ in range(args.updates):
            batch = rb.sample()
            loss = loss_module(batch)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            updater.step()
            rb.update_tensordict_priority(batch)
        writer.add_scalar("losses/td_loss", loss.item(), rb.write_count)
        for name, value in rb.storage.stats().items():
            writer.add_scalar(f"buffer/{name}", value, rb.write_count)

    collector.shutdown()
    reached = evaluate(policy, args)
    writer.add_scalar("charts/eval_return", reached, rb.write_count)
    writer.close()
    print(f"Return:      {reached:.1f} (mean of {args.eval_episodes} greedy episodes)")
    print(f"Compactions: {rb.storage.stats()['compactions']}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
