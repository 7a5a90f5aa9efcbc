"""Double DQN with an LSTM, in the manner of R2D2, on a task that needs memory.

With `--length 1 --overlap 0` it learns from single steps, and stays at chance.
"""

import copy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

import replaycompact as rc

SIGNS = 4
State = tuple[Tensor, Tensor]


@dataclass
class Args:
    seed: int = 1
    device: str = "cpu"
    total_timesteps: int = 48_000
    """steps of all envs together"""
    num_envs: int = 32
    length: int = 16
    """steps in a window"""
    overlap: int = 8
    """steps that a window shares with the one before it"""
    buffer_steps: int = 16_384
    """the capacity, as windows times their length"""
    batch_steps: int = 512
    """the batch, as windows times their length"""
    hidden_size: int = 32
    gamma: float = 0.95
    learning_rate: float = 5e-3
    """at the start; it falls to 0"""
    learning_starts: int = 2_000
    """timesteps before the first update; from then on there is one for each vector step"""
    target_frequency: int = 50
    """vector steps between copies to the target network"""
    epsilon: float = 0.3
    eval_episodes: int = 500


class Recall(gym.Env):
    """A sign is shown, and then 5 to 19 random others. Naming the first when asked earns 1."""

    observation_space = gym.spaces.Box(0, 1, (SIGNS + 2,))
    action_space = gym.spaces.Discrete(SIGNS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.integers([0, 5], [SIGNS, 20])
        return self.show(self.sign, first=True), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        answered = self.left == 0
        self.left -= 1
        obs = self.show(int(self.np_random.integers(SIGNS)), first=False)
        return obs, float(answered and action == self.sign), answered, False, {}

    def show(self, sign: int, first: bool) -> np.ndarray:
        obs = np.zeros(SIGNS + 2, np.float32)
        obs[sign], obs[-2], obs[-1] = 1, first, self.left == 0
        return obs


class QNetwork(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(SIGNS + 2, size), nn.ReLU())
        self.lstm = nn.LSTM(size, size, batch_first=True)
        # Forget gates that start open let the gradient reach back across a window.
        nn.init.constant_(self.lstm.get_parameter("bias_hh_l0")[size : 2 * size], 2.0)
        self.head = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, SIGNS))

    def forward(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        """Values `[batch, steps, actions]`. The state's parts are `[batch, size]`."""
        features, (h, c) = self.lstm(self.encoder(obs), (state[0][None], state[1][None]))
        return self.head(features), (h[0], c[0])


@torch.no_grad()
def greedy(q: QNetwork, obs: np.ndarray, state: State) -> tuple[np.ndarray, State]:
    values, state = q(torch.as_tensor(obs, device=state[0].device)[:, None], state)
    return values[:, 0].argmax(1).cpu().numpy(), state


def td_errors(q: QNetwork, target: QNetwork, batch: rc.SequenceBatch) -> Tensor:
    """`[batch, length]`, from one pass of each network over the `length + 1` observations."""
    values, _ = q(batch.obs, batch.state)
    with torch.no_grad():
        later, _ = target(batch.obs, batch.state)
        best = later.gather(2, values.argmax(2, keepdim=True))[:, 1:, 0]
    taken = values[:, :-1].gather(2, batch.action[..., None])[..., 0]
    return batch.reward + batch.discount * best - taken


def start(count: int, seed: int, args: Args) -> tuple[gym.vector.VectorEnv, np.ndarray, State]:
    envs = gym.vector.SyncVectorEnv([Recall] * count)
    zero = torch.zeros(count, args.hidden_size, device=args.device)
    return envs, envs.reset(seed=seed)[0], (zero, zero)


def evaluate(q: QNetwork, args: Args) -> float:
    """The greedy policy's share of right answers, over the first episode of some new envs."""
    envs, obs, state = start(args.eval_episodes, args.seed + 1_000_000, args)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        action, state = greedy(q, obs, state)
        obs, reward, terminated, _, _ = envs.step(action)
        returns += reward * running
        running &= ~terminated
    return float(returns.mean())


def main(args: Args) -> float:
    if gym.__version__.startswith("0."):
        raise SystemExit(
            f"Gymnasium is {gym.__version__}, and this program relies on the next-step resets of "
            '1.0 and later. Run: pip install "gymnasium>=1.1"'
        )
    torch.manual_seed(args.seed)
    # The network is too small to gain from threads, which only wait for one another.
    torch.set_num_threads(1)
    rng = np.random.default_rng(args.seed)
    buffer = rc.SequenceBuffer(
        args.buffer_steps // args.length,
        args.length,
        args.overlap,
        num_envs=args.num_envs,
        device=args.device,
        gamma=args.gamma,
    )
    q = QNetwork(args.hidden_size).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    envs, obs, state = start(args.num_envs, args.seed * args.num_envs, args)
    ended = np.zeros(args.num_envs, bool)
    steps = args.total_timesteps // args.num_envs
    for step in tqdm(range(1, steps + 1), unit="step", unit_scale=args.num_envs, mininterval=0.5):
        action, (h, c) = greedy(q, obs, state)
        explore = rng.random(args.num_envs) < args.epsilon
        action = np.where(explore, rng.integers(SIGNS, size=args.num_envs), action)
        after, reward, terminated, truncated, _ = envs.step(action)
        # The step after an episode's end only resets its env: it is not stored, and clears memory.
        buffer.add(
            obs, action, reward, after, terminated, truncated=truncated, state=state, mask=~ended
        )
        goes_on = torch.as_tensor(~ended, device=args.device)[:, None]
        obs, state, ended = after, (h * goes_on, c * goes_on), terminated | truncated
        if step * args.num_envs < args.learning_starts:
            continue

        batch = buffer.sample(args.batch_steps // args.length, beta=0.4 + 0.6 * step / steps)
        error = td_errors(q, target, batch)
        loss = (batch.weight[:, None] * error.square())[batch.valid].mean()
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        buffer.update_priorities(batch.key, error.detach())
        if step % args.target_frequency == 0:
            target.load_state_dict(q.state_dict())

    reached, stats = evaluate(q, args), buffer.stats()
    print(f"Right answers: {reached:.1%} of {args.eval_episodes}, where chance is {1 / SIGNS:.0%}")
    print(f"Compactions:   {stats['compactions']}, which evicted {stats['evictions']:,} windows")
    return reached


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
