"""SB3's buffer interface and its unmodified agents, on a GPU."""

import pickle
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.integrations import main_job
from tests.integrations.main_job import OPTIONS, SLOTS, needs_cuda, on_triton, without_waiting

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback
from tests.integrations.sb3 import test_hindsight

pytestmark = needs_cuda
SPACES = spaces.Box(-99, 99, (3,)), spaces.Discrete(5)
GAMMA = 0.5


class Manual:
    """The calls of an agent that applies the weights and reports the errors itself."""

    envs = 2

    def __init__(self):
        self.buffer = PrioritizedReplayBuffer(
            2 * SLOTS, *SPACES, "cuda", 2, auto_priorities=False, seed=0, **OPTIONS
        )

    def add(self, obs, action, reward, next_obs, done):
        self.buffer.add(obs, next_obs, action, reward, done, [{}, {}])

    def sample(self, size):
        data = self.buffer.sample(size)
        fields = data.observations, data.actions, data.rewards, data.next_observations, data.dones
        return *fields, data.weights, data.keys

    def update(self, keys, errors):
        self.buffer.update_priorities(keys, errors)

    def stats(self):
        return self.buffer.flush().stats()  # `store` would turn the gathering of steps off


def agent(kind, env, device="cuda", options=(), **buffer_options):
    model = kind(
        "MlpPolicy",
        env,
        buffer_size=2 * SLOTS,
        learning_starts=2 * SLOTS - 4,
        batch_size=8,
        gamma=GAMMA,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs=OPTIONS | buffer_options,
        policy_kwargs={"net_arch": [8]},
        seed=0,
        device=device,
        **dict(options),
    )
    model.set_logger(Logger(None, []))
    return model


def test_the_main_job():
    adapter = Manual()
    main_job.check_the_main_job(adapter)
    assert adapter.buffer.store.backend == "triton"


@pytest.mark.parametrize(
    ("kind", "device", "storage"),
    [
        (sb3.DQN, "cuda", "auto"),
        (sb3.TD3, "cuda", "auto"),
        (sb3.DQN, "cuda", "cpu"),
        (sb3.DQN, "cpu", "cuda"),
    ],
)
def test_an_agent_reports_its_errors_and_takes_the_weights(kind, device, storage):
    dqn = kind is sb3.DQN
    options = {"max_grad_norm": 1e9} if dqn else {"target_policy_noise": 0.0}
    env = make_vec_env("CartPole-v1" if dqn else "Pendulum-v1", 2)
    model = agent(kind, env, device, options, storage_device=storage)
    model.learn(2 * SLOTS + 8, PrioritizedReplayCallback(final_beta=None))
    store = model.replay_buffer.store
    assert store.backend == ("numba" if storage == "cpu" else "triton")
    assert model.logger.name_to_value["replay/compactions"] == 1
    store.update_priorities(store.contents().key, torch.linspace(1, 9, len(store)))

    twin = deepcopy(store)
    twin.sample_device = device
    batch = twin.sample(8)
    if dqn:
        optimizer, loss = model.policy.optimizer, F.smooth_l1_loss
        values = [model.q_net(batch.obs).gather(1, batch.action)]
        ahead = model.q_net_target(batch.next_obs)
        ahead = ahead.amax(1, keepdim=True)
    else:
        optimizer, loss = model.critic.optimizer, F.mse_loss
        values = model.critic(batch.obs, batch.action)
        ahead = model.critic_target(batch.next_obs, model.actor_target(batch.next_obs))
        ahead = torch.minimum(*ahead)
    target = (batch.reward[:, None] + GAMMA * ~batch.terminated[:, None] * ahead).detach()
    losses = sum(loss(value, target, reduction="none")[:, 0] for value in values)
    parameters, given = optimizer.param_groups[0]["params"], []
    expected = torch.autograd.grad((batch.weight * losses).mean(), parameters)
    optimizer.register_step_pre_hook(lambda *_: given.extend(p.grad.clone() for p in parameters))

    model.train(gradient_steps=1, batch_size=8)

    assert batch.weight.min() < 0.9
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    close(given, list(expected))
    errors = (torch.cat(list(values), 1) - target).abs().mean(1)
    close(store.priorities(batch.key).to(device), errors)


def test_a_gradient_step_never_waits_for_the_gpu():
    buffer = PrioritizedReplayBuffer(2 * SLOTS, *SPACES, "cuda", 2, **OPTIONS)
    network = torch.nn.Linear(3, 1).cuda()

    def step(number):
        obs, action, reward, next_obs, done = main_job.fields_of(2 * number + np.arange(2))
        buffer.add(obs, next_obs, action, reward, done, [{}, {}])
        data = buffer.sample(8)
        target, value = data.rewards + data.dones, network(data.observations)
        F.mse_loss(value, target).backward()
        return data.keys, (target - value.detach())[:, 0].abs()

    step(0)
    with on_triton(), without_waiting():
        for number in range(1, SLOTS + 1):
            keys, errors = step(number)
    assert buffer.store.priorities(keys).tolist() == pytest.approx(errors.tolist())
    assert buffer.store.stats()["compactions"] == 1


@pytest.mark.parametrize(
    "options", [{}, {"n_steps": 3, "gamma": GAMMA}, {"frames": {"stack": 2}}], ids=str
)
def test_a_wrapped_env_gives_the_samples_that_it_does_on_the_host(options):
    def sampled(storage):
        env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2))
        given = options | ({"frames": {"stack": 2, "dim": -1}} if "frames" in options else {})
        model = agent(
            sb3.DQN, env, "cuda", {"gradient_steps": 0}, storage_device=storage, seed=0, **given
        )
        model.learning_starts = 99
        buffer = model.learn(2 * SLOTS + 16).replay_buffer
        assert buffer.store.stats()["compactions"]
        data = buffer.sample(8, env)
        return [*data, buffer.observations.copy(), buffer.dones.copy(), data.keys.cpu()]

    with on_triton():
        ours = sampled("cuda")
    torch.testing.assert_close(ours, sampled("cpu"))


def test_a_pickle_from_a_gpu_goes_on_there_or_on_the_host():
    adapter = Manual()
    for step in range(SLOTS + 2):
        adapter.add(*main_job.fields_of(2 * step + np.arange(2)))
    saved, expected = pickle.dumps(adapter.buffer), adapter.sample(8)
    for device, backend in [("cuda", "triton"), ("cpu", "numba")]:
        adapter.buffer = pickle.loads(saved)
        adapter.buffer.device = device  # as load_replay_buffer does
        torch.testing.assert_close(adapter.sample(8), [tensor.to(device) for tensor in expected])
        assert adapter.buffer.store.backend == backend


def test_hindsight_relabels_rows_on_the_gpu():
    model = test_hindsight.agent(size=2 * SLOTS, trains=True, copy_info_dict=True)
    buffer = model.learn(2 * SLOTS + 12).replay_buffer
    stats = buffer.store.stats()
    assert buffer.store.backend == "triton" and stats["compactions"]
    assert stats["unmeasured"] < stats["size"] == len(buffer._infos)
    assert len(test_hindsight.check(buffer.sample(20), bonus=True)[0]) == 16


def test_a_stock_buffer_is_copied_to_the_gpu():
    stock = ReplayBuffer(2 * SLOTS, *SPACES, "cuda", 2)
    for step in range(SLOTS):
        obs, action, reward, next_obs, done = main_job.fields_of(2 * step + np.arange(2))
        stock.add(obs, next_obs, action, reward, done, [{}, {}])
    with on_triton():
        ours = PrioritizedReplayBuffer.from_sb3(stock)
    for name in ("observations", "actions", "rewards", "next_observations"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name))
    # These steps do not follow one another, so all the others count as timeouts.
    np.testing.assert_array_equal(ours.dones - ours.timeouts, stock.dones)
    rows = ours._get_samples(np.arange(SLOTS))
    assert (rows.observations[:, 0] // 2).tolist() == list(range(SLOTS))
