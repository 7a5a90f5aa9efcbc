"""Ape-X-style double DQN on CartPole: several actors, sharded replay, and a shard that dies."""

import copy
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
import torch
import tyro
from torch import nn
from tqdm import tqdm

import replaycompact as rc
from replaycompact.integrations.ray import ShardedReplayBuffer, local_cluster


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    """an env with flat observations and discrete actions"""
    seed: int = 1
    address: str | None = None
    """of a Ray cluster to use; by default one is started on this machine"""
    checkpoint_dir: Path = Path("runs/apex-replay")
    """for the shards; on a cluster, a folder that all nodes share"""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    """the learner's"""
    num_actors: int = 3
    num_envs: int = 16
    """for each actor"""
    num_shards: int = 2
    buffer_size: int = 40_000
    """rows of all shards together"""
    max_rounds: int = 400
    """in each, the actors collect with the last round's network while the learner trains"""
    min_rounds: int = 160
    """after these, the run ends as soon as the greedy policy reaches the goal"""
    goal: float = 498
    """a mean return"""
    actor_steps: int = 10
    """vector steps for each actor in a round"""
    learner_steps: int = 30
    """updates in a round"""
    checkpoint_frequency: int = 35
    """rounds between checkpoints of the replay buffer"""
    kill: bool = True
    """kill a shard halfway through min_rounds"""
    n_step: int = 5
    gamma: float = 0.99
    batch_size: int = 128
    learning_rate: float = 2e-3
    """at the start; it falls to 0"""
    target_frequency: int = 3
    """rounds between copies to the target network"""
    eval_episodes: int = 20


def q_network(envs: gym.vector.VectorEnv) -> nn.Module:
    inputs = gym.spaces.flatdim(envs.single_observation_space)
    actions = gym.spaces.flatdim(envs.single_action_space)
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
    )


@torch.no_grad()
def values(q: nn.Module, obs: np.ndarray) -> np.ndarray:
    return q(torch.as_tensor(obs, dtype=torch.float32)).numpy()


class Actor:
    def __init__(self, index: int, args: Args, buffer: ShardedReplayBuffer) -> None:
        torch.set_num_threads(1)
        self.args, self.buffer = args, buffer
        self.rng = np.random.default_rng([args.seed, index])
        self.envs = gym.wrappers.vector.RecordEpisodeStatistics(
            gym.make_vec(args.env_id, args.num_envs)
        )
        self.q = q_network(self.envs)
        self.obs, _ = self.envs.reset(seed=int(self.rng.integers(2**31)))
        self.ended = np.zeros(args.num_envs, bool)
        # Every env of the run explores at a fixed rate of its own.
        rates = np.geomspace(0.6, 0.02, args.num_actors * args.num_envs)
        self.epsilon = rates[index :: args.num_actors]

    def collect(self, weights: dict[str, np.ndarray]) -> list[float]:
        """Play a round, and give the returns of the episodes that ended."""
        self.q.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        returns, now = [], values(self.q, self.obs)
        envs, choices = now.shape
        for _ in range(self.args.actor_steps):
            explore = self.rng.random(envs) < self.epsilon
            action = np.where(explore, self.rng.integers(choices, size=envs), now.argmax(1))
            obs, reward, terminated, truncated, info = self.envs.step(action)
            then = values(self.q, obs)
            # The one-step error costs nothing here, and ranks the row until the learner draws it.
            goal = reward + self.args.gamma * ~terminated * then.max(1)
            self.buffer.add(
                self.obs,
                action,
                reward,
                obs,
                terminated,
                truncated=truncated,
                td_error=goal - now[np.arange(envs), action],
                mask=~self.ended,  # the step after an episode's end only resets the env
            )
            self.obs, now, self.ended = obs, then, terminated | truncated
            if "episode" in info:
                returns += info["episode"]["r"][info["_episode"]].tolist()
        self.buffer.flush()
        return returns


def td_errors(online: nn.Module, target: nn.Module, batch: rc.Batch) -> torch.Tensor:
    obs, after = batch.obs.float(), batch.next_obs.float()
    with torch.no_grad():
        value = target(after).take_along_dim(online(after).argmax(1, keepdim=True), 1)[:, 0]
    chosen = online(obs).take_along_dim(batch.action[:, None], 1)[:, 0]
    return batch.reward + batch.discount * value - chosen


def evaluate(q: nn.Module, envs: gym.vector.VectorEnv) -> float:
    """The greedy policy's mean return over a new episode of each env."""
    q, (obs, _) = copy.deepcopy(q).cpu(), envs.reset()
    totals, over = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    while not over.all():
        obs, reward, terminated, truncated, _ = envs.step(values(q, obs).argmax(1))
        totals, over = totals + reward * ~over, over | terminated | truncated
    return float(totals.mean())


def train(args: Args) -> None:
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    buffer = ShardedReplayBuffer(
        args.buffer_size,
        args.num_shards,
        num_envs=args.num_envs,
        sample_device=args.device,
        n_step=args.n_step,
        gamma=args.gamma,
        shard_options=[{"name": f"shard{index}"} for index in range(args.num_shards)],
    )
    actors = [ray.remote(Actor).remote(index, args, buffer) for index in range(args.num_actors)]

    trials = gym.make_vec(args.env_id, args.eval_episodes)
    trials.reset(seed=args.seed + 1_000_000)
    q = q_network(trials).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    def collect() -> list[ray.ObjectRef]:
        weights = {name: tensor.cpu().numpy() for name, tensor in q.state_dict().items()}
        return [actor.collect.remote(weights) for actor in actors]

    ray.get(collect())
    returns: deque[float] = deque(maxlen=50)
    for number in (bar := tqdm(range(1, args.max_rounds + 1), unit="round", mininterval=0.5)):
        collecting, progress = collect(), number / args.max_rounds
        buffer.beta = 0.4 + 0.6 * progress
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        for _ in range(args.learner_steps):
            batch = buffer.sample(args.batch_size)
            error = td_errors(q, target, batch)
            optimizer.zero_grad()
            (batch.weight * error.square()).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch.key, error.detach())
        # Waiting here keeps updates in step with new rows, however fast the machines are.
        for episodes in ray.get(collecting):
            returns.extend(episodes)
        if returns:
            bar.set_postfix_str(f"return {np.mean(returns):.0f}", refresh=False)

        if number % args.target_frequency == 0:
            target.load_state_dict(q.state_dict())
        if number % args.checkpoint_frequency == 0:
            buffer.save(args.checkpoint_dir)
        if args.kill and number == args.min_rounds // 2:
            ray.kill(ray.get_actor("shard0"), no_restart=False)
        if number >= args.min_rounds and number % 10 == 0 and evaluate(q, trials) >= args.goal:
            break
    bar.close()

    # New episodes, since those that ended the run may have been lucky.
    reached = evaluate(q, trials)
    buffer.save(args.checkpoint_dir)
    stats = buffer.stats()
    buffer.close()
    trials.close()
    print(f"Return:      {reached:.1f} (mean of {args.eval_episodes} greedy episodes)")
    print(f"Rounds:      {number}")
    print(f"Rows:        {stats['added']:,} added, of which {stats['size']:,} are stored")
    print(f"Compactions: {stats['compactions']}")
    print(f"Restarts:    {stats['restarts']}")
    print(f"Lost:        {stats['lost_rows']:,} rows and {stats['lost_updates']:,} updates")


def main(args: Args) -> None:
    cluster: AbstractContextManager[object]
    # Ray starts an idle worker for each CPU, and these actors reserve none.
    cluster = ray.init(args.address) if args.address else local_cluster(num_cpus=1)
    with cluster:
        train(args)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
