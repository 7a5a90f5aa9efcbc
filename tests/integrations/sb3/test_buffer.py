"""The buffer's side of SB3's contract, with SB3's own buffers as the reference."""

import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

import gymnasium
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._pytree import tree_map_only

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, options

BOX = spaces.Box(-9, 9, (3,))
IMAGE = spaces.Box(0, 255, (3, 8, 8), np.uint8)
SPACES = {
    "box": (BOX, spaces.Box(-1, 1, (2, 2), np.float64)),
    "float64": (spaces.Box(-9, 9, (2,), np.float64), BOX),
    "discrete": (spaces.Discrete(1000), spaces.Discrete(4)),
    "multi-discrete": (spaces.MultiDiscrete([50, 60]), spaces.MultiDiscrete([3, 4])),
    "multi-binary": (spaces.MultiBinary([2, 9]), spaces.MultiBinary(3)),
    "image": (IMAGE, spaces.Discrete(4)),
    "dict": (spaces.Dict(pixels=IMAGE, state=BOX, level=spaces.Discrete(5)), BOX),
}


def play(buffers, steps, *, scale=1.0, ends=0.15):
    """Give each buffer the same random episodes. The last step ends them all."""
    first, rng = buffers[0], np.random.default_rng(0)
    envs = first.n_envs

    def draw(space):
        if isinstance(space, spaces.Dict):
            return {key: draw(part) for key, part in space.items()}
        space.seed(int(rng.integers(2**31)))
        return np.array([space.sample() for _ in range(envs)])

    obs = draw(first.observation_space)
    for step in range(steps):
        done = (rng.random(envs) < ends) | (step == steps - 1)
        infos = [{"TimeLimit.truncated": flag} for flag in done & (rng.random(envs) < 0.5)]
        next_obs = draw(first.observation_space)
        rest = draw(first.action_space), scale * (1 + rng.random(envs)), done, infos
        for buffer in buffers:
            buffer.add(*deepcopy((obs, next_obs, *rest)))
        obs = next_obs


def assert_same_rows(ours, stock, env=None, slots=None):
    """Both draw each index's env from NumPy's generator."""
    places = np.arange(ours.size()).repeat(8)
    np.random.seed(0)
    expected = stock._get_samples(places if slots is None else slots.repeat(8), env)
    np.random.seed(0)
    found = ours._get_samples(places, env)
    if expected.discounts is not None:
        expected = expected._replace(discounts=expected.discounts * (1 - expected.dones))
    assert isinstance(found, type(expected))
    torch.testing.assert_close(tuple(found), tuple(expected))


def agent(env="Pendulum-v1", policy="MlpPolicy", *, buffer=None, **settings):
    defaults = {"buffer_size": 100, "batch_size": 8, "learning_starts": 10, "train_freq": 8}
    return sb3.TD3(
        policy,
        env,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs=buffer,
        policy_kwargs={"net_arch": [8]},
        seed=0,
        **defaults | settings,
    )


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("name", SPACES)
def test_rows_and_samples_match_sb3s(name, envs):
    kind = DictReplayBuffer if name == "dict" else ReplayBuffer
    ours, stock = (
        cls(20 * envs, *SPACES[name], "cpu", envs) for cls in (PrioritizedReplayBuffer, kind)
    )
    play([ours, stock], 15)
    assert_same_rows(ours, stock)
    for array in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_equal(getattr(ours, array), getattr(stock, array))
    for number in ("pos", "full", "buffer_size", "obs_shape", "action_dim"):
        assert getattr(ours, number) == getattr(stock, number)
    forms = [
        tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape), tuple(b.sample(5)))
        for b in (ours, stock)
    ]
    assert forms[0] == forms[1] and forms[0][-1] is None


def test_timeouts_can_be_treated_as_terminal():
    ours, stock = (
        cls(40, BOX, BOX, "cpu", 2, handle_timeout_termination=False)
        for cls in (PrioritizedReplayBuffer, ReplayBuffer)
    )
    play([ours, stock], 20, ends=0.5)
    assert_same_rows(ours, stock)
    assert not ours.store.contents().truncated.any()


def normalizer(**settings):
    env = VecNormalize(make_vec_env("Pendulum-v1"), **settings)
    env.ret_rms.var = 4.0
    if env.norm_obs:
        env.obs_rms.mean, env.obs_rms.var = np.ones(3), np.full(3, 0.25)
    return env


def pair(n_steps):
    return (
        cls(60, BOX, BOX, "cpu", 2, n_steps=n_steps, gamma=0.5)
        for cls in (PrioritizedReplayBuffer, NStepReplayBuffer)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [None, {}, {"norm_obs": False}, {"norm_reward": False}])
def test_n_step_returns_match_sb3s(settings):
    ours, stock = pair(3)
    # Each normalized reward is under the clip of 10, and most of their sums are over it.
    play([ours, stock], 30, scale=9.9)
    assert_same_rows(ours, stock, None if settings is None else normalizer(**settings))


def test_one_step_rewards_are_clipped_as_in_sb3():
    ours, stock = (cls(30, BOX, BOX, "cpu") for cls in (PrioritizedReplayBuffer, ReplayBuffer))
    play([ours, stock], 30, scale=15)
    assert_same_rows(ours, stock, normalizer())
    assert ours.sample(30, normalizer()).rewards.max() == 10


def test_clipping_that_differs_from_sb3s_is_announced():
    ours, _ = pair(3)
    play([ours], 30, scale=15)
    with pytest.warns(UserWarning, match="the sum is clipped"):
        assert ours.sample(30, normalizer()).rewards.max() == 10


@pytest.mark.parametrize("n_steps", [1, 3])
def test_an_agent_learns_from_normalized_dict_observations(n_steps):
    def halved():
        env = gymnasium.make("Pendulum-v1")
        env = gymnasium.ObservationWrapper(env)
        env.observation = lambda obs: {"angle": obs[:2], "speed": obs[2:]}
        parts = {"angle": spaces.Box(-1, 1, (2,)), "speed": spaces.Box(-8, 8, (1,))}
        env.observation_space = spaces.Dict(parts)
        return env

    env = VecNormalize(make_vec_env(halved, 2), norm_obs_keys=["speed"], clip_reward=np.inf)
    model = agent(
        env,
        "MultiInputPolicy",
        buffer={"n_steps": n_steps, "gamma": 0.99, "retention": rc.KeepTop()},
    )
    stats = model.learn(160).replay_buffer.store.stats()
    assert stats["compactions"] > 0 and stats["unmeasured"] < stats["size"]
    buffer = model.replay_buffer
    raw, served = deepcopy(buffer).sample(16).observations, buffer.sample(16, env).observations
    expected = env.normalize_obs({key: value.cpu().numpy() for key, value in raw.items()})
    np.testing.assert_equal({key: value.cpu().numpy() for key, value in served.items()}, expected)
    assert not torch.equal(served["speed"], raw["speed"])


@pytest.mark.parametrize(
    "options",
    [{}, {"storage_dtypes": {"obs": torch.bfloat16}}, {"retention": rc.KeepNewest()}],
    ids=str,
)
def test_gathering_steps_changes_nothing(options):
    gathering, direct = (
        PrioritizedReplayBuffer(50, BOX, BOX, "cpu", 2, seed=0, **options) for _ in "ab"
    )
    store = direct.store
    for steps in (1, 5, 150, 2, 150):
        play([gathering, direct], steps)
        added = store.stats()["added"]
        for buffer in (gathering, direct):
            samples = buffer.sample(9)
            buffer.update_priorities(samples.keys, samples.actions[:, 0])
        assert store.stats()["added"] == added
    assert added == 2 * 308
    torch.testing.assert_close(
        vars(gathering.store.contents()), vars(store.contents()), rtol=0, atol=0
    )
    assert torch.equal(gathering.sample(50).observations, direct.sample(50).observations)


@pytest.mark.parametrize("restart", ["learn", "set_env", "load"])
def test_no_return_spans_a_reset(restart, tmp_path):
    model = agent(buffer={"n_steps": 3, "gamma": 0.5}, gamma=0.5).learn(16)
    last = model._last_obs.copy()
    if restart == "set_env":
        model.set_env(make_vec_env("Pendulum-v1", seed=5))
    elif restart == "load":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "rows")
        model = sb3.TD3.load(tmp_path / "model", make_vec_env("Pendulum-v1"), seed=5)
        model.load_replay_buffer(tmp_path / "rows")
    rows = model.learn(16, reset_num_timesteps=restart == "learn").replay_buffer.store.contents()
    assert rows.discount.tolist() == [0.125] * 14 + [0.25, 0.5] + [0.125] * 14
    assert (rows.next_obs[13:16].cpu().numpy() == last).all() and not rows.terminated.any()


def test_a_continued_run_keeps_its_returns_whole():
    model = agent(buffer={"n_steps": 3, "gamma": 0.5}, gamma=0.5).learn(16)
    rows = model.learn(16, reset_num_timesteps=False).replay_buffer.store.contents()
    assert rows.discount.tolist() == [0.125] * 30


def test_training_may_start_before_any_return_is_whole():
    model = agent(
        make_vec_env("Pendulum-v1", 16), buffer={"n_steps": 3, "gamma": 0.5}, train_freq=1
    )
    assert model.learn(16).replay_buffer.store.contents().discount.tolist() == [0.5] * 16


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("retention", ["KeepTop", "KeepNewest"])
def test_reset_forgets_everything(retention, n_steps):
    model = agent(buffer={"n_steps": n_steps, "gamma": 0.99, "retention": {"kind": retention}})
    buffer = model.learn(16).replay_buffer
    old = buffer.sample(8).keys
    buffer.reset()
    assert (buffer.size(), buffer.pos, buffer.full) == (0, 0, False)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    model.learn(16, reset_num_timesteps=False)
    assert buffer.size() == 17 - n_steps and buffer.store.priorities(old).isnan().all()


@pytest.mark.parametrize(
    "settings",
    [
        {"priority": rc.LossAdjusted(alpha=0.3), "retention": rc.KeepRandom(0.5, 0.1)},
        {
            "priority": {"kind": "LossAdjusted", "alpha": 0.3},
            "retention": {"kind": "KeepRandom", "fraction": 0.5, "recent": 0.1},
        },
    ],
    ids=["objects", "dicts"],
)
def test_settings_survive_saving_the_model(settings, tmp_path):
    agent(buffer=settings | {"n_steps": 2, "gamma": 0.99}).save(tmp_path / "model")
    store = sb3.TD3.load(tmp_path / "model").replay_buffer.store
    assert store.priority == rc.LossAdjusted(alpha=0.3) and store.n_step == 2
    assert repr(store.retention) == "KeepRandom(fraction=0.5, recent=0.1)"


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_loaded_buffer_goes_on_as_the_saved_one(n_steps, tmp_path):
    class Local(rc.Retention):
        """Pickle cannot name this class, as it cannot one that came back from `model.load`."""

        def score(self, rows):
            return rows.reward

    model = agent(buffer={"n_steps": n_steps, "gamma": 0.99, "retention": Local()}).learn(120)
    saved = model.replay_buffer
    saved.flush().resize(80)
    play([saved], 3)
    model.save_replay_buffer(tmp_path / "rows")
    model.load_replay_buffer(tmp_path / "rows")
    loaded = model.replay_buffer
    assert loaded is not saved and loaded.flush().capacity == 80 and loaded.size() == saved.size()
    play([saved, loaded], 60)
    a, b = saved.sample(64), loaded.sample(64)
    assert torch.equal(a.keys, b.keys) and torch.equal(a.rewards, b.rewards)
    assert torch.equal(saved.store.priorities(a.keys), loaded.store.priorities(a.keys))


def test_a_buffer_saved_for_a_gpu_can_be_given_another_place():
    saved = PrioritizedReplayBuffer(10, BOX, BOX, "cpu")
    play([saved], 3)
    loaded = deepcopy(saved)
    loaded.storage_device = "cuda:99"
    loaded = deepcopy(loaded)
    with pytest.raises(ValueError, match="storage_device is 'cuda:99'"):
        loaded.size()
    loaded.storage_device = "cpu"
    assert loaded.size() == 3


def test_loading_a_model_to_predict_needs_no_room_for_rows(tmp_path):
    agent(make_vec_env("Pendulum-v1", 4)).save(tmp_path / "model")
    assert sb3.TD3.load(tmp_path / "model", buffer_size=10**12).replay_buffer.size() == 0
    # RL Zoo's enjoy asks for one row, whatever the number of envs.
    assert sb3.TD3.load(tmp_path / "model", buffer_size=1).replay_buffer.store.capacity == 4


def test_seeding_a_loaded_model_seeds_its_draws(tmp_path):
    agent().save(tmp_path / "model")
    found = []
    for earlier in range(2):
        np.random.seed(earlier)
        model = sb3.TD3.load(tmp_path / "model", gymnasium.make("Pendulum-v1"), seed=None)
        model.set_random_seed(7)
        found.append(model.learn(24).policy.parameters_to_vector())
    np.testing.assert_array_equal(*found)


def test_a_buffer_that_cannot_fit_is_refused_in_sb3s_terms():
    frames = spaces.Box(0, 255, (3000, 3000), np.uint8)
    with pytest.raises(MemoryError, match="the agent's buffer_size"):
        play([PrioritizedReplayBuffer(10**5, frames, BOX, "cpu")], 1)


@pytest.mark.parametrize("frames", [None, {"stack": 4}])
def test_images_that_cannot_fit_are_pointed_to_shared_frames(frames):
    stacks = spaces.Box(0, 255, (4, 500, 500), np.uint8)
    with pytest.raises(MemoryError) as caught:
        PrioritizedReplayBuffer(10**8, stacks, BOX, "cpu", frames=frames).flush()
    assert ("{'frames': {'stack': 4" in " ".join(caught.value.__notes__)) == (frames is None)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [("retention", "KeepNewest", "KeepNewest"), ("priority", "per", "Proportional")],
)
def test_a_policy_given_by_its_name_alone_is_shown_the_dict(name, value, kind):
    with pytest.raises(TypeError, match=f"{name} is '{value}'.*'kind': '{kind}'"):
        PrioritizedReplayBuffer(10, BOX, BOX, "cpu", **{name: value})


def test_another_number_of_envs_needs_a_new_buffer(tmp_path):
    model = agent(make_vec_env("Pendulum-v1", 2)).learn(16)
    with pytest.raises(AssertionError, match="number of environments"):
        model.set_env(make_vec_env("Pendulum-v1", 1))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    model = sb3.TD3.load(tmp_path / "model", make_vec_env("Pendulum-v1", 1))
    assert len(model.learn(8).replay_buffer.store) == 8
    model.load_replay_buffer(tmp_path / "rows")
    with pytest.raises(ValueError, match=r"has 1 envs.*n_envs=2"):
        model.learn(8)
    assert len(model.replay_buffer.store) == 16


@pytest.mark.parametrize("steps", [0, 7, 25])
@pytest.mark.parametrize("kind", ["plain", "dict", "n-step", "shared"])
def test_from_sb3_keeps_every_transition_oldest_first(kind, steps):
    cls, name, settings = {
        "plain": (ReplayBuffer, "discrete", {}),
        "dict": (DictReplayBuffer, "dict", {}),
        "n-step": (NStepReplayBuffer, "box", {"n_steps": 3, "gamma": 0.5}),
        "shared": (
            ReplayBuffer,
            "image",
            {"optimize_memory_usage": True, "handle_timeout_termination": False},
        ),
    }[kind]
    stock = cls(20, *SPACES[name], "cpu", 2, **settings)
    play([stock], steps)
    ours = PrioritizedReplayBuffer.from_sb3(stock, priority={"alpha": 0.5})
    slots = np.arange(steps)[-9 if kind == "shared" else -10 :] % 10
    assert len(ours.store) == 2 * len(slots) and ours.store.priority.alpha == 0.5
    if steps and kind != "shared":
        assert_same_rows(ours, stock, slots=slots)
    elif steps:
        assert (ours.observations[: len(slots)] == stock.observations[slots]).all()
        assert (ours.next_observations[: len(slots)] == stock.observations[(slots + 1) % 10]).all()


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")  # as newer SB3 says on loading
def test_a_converted_agent_stays_prioritized_when_saved(tmp_path):
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=50, n_steps=3).learn(8)
    model.replay_buffer = PrioritizedReplayBuffer.from_sb3(model.replay_buffer)
    model.replay_buffer_class = PrioritizedReplayBuffer
    model.save(tmp_path / "model")
    assert sb3.DQN.load(tmp_path / "model").replay_buffer.store.n_step == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 4}, "frames is 4"),
        ({"frames": {"n_stack": 4}}, "Pass 'stack'"),
        ({"frames": {"stack": 4}}, "not stack=4 frames"),
        ({"n_sampled_goal": 4}, "Hindsight replay"),
        ({"n_steps": 3}, "gamma is missing"),
        ({"n_steps": 0}, "n_steps is 0"),
        ({"gamma": 2}, "gamma is 2"),
        ({"alpha": 0.7}, r"priority=\{'alpha'"),
        ({"priority": {"kind": "Rank"}}, r"priority\['kind'\] is 'Rank'"),
        ({"priority": {"alpha": -1}}, "alpha is -1"),
        ({"priority": 0.6}, "priority is 0.6"),
        ({"retention": {"keep": 1}}, r"retention has \['keep'\]"),
        ({"auto_priorities": "no"}, "auto_priorities is 'no'"),
        ({"storage_device": "disk"}, "storage_device is 'disk'"),
        ({"storage_dtypes": {"reward": torch.half}}, "storage_dtypes names 'reward'"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PrioritizedReplayBuffer(10, BOX, BOX, **settings)


def test_hindsight_replay_is_left_to_its_own_class():
    her = sb3.HerReplayBuffer
    model = sb3.DQN("MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=her, buffer_size=9)
    with pytest.raises(TypeError, match="Hindsight replay"):
        PrioritizedReplayBuffer.from_sb3(model.replay_buffer)
    with pytest.raises(TypeError, match="Hindsight replay"):
        type("Both", (her, PrioritizedReplayBuffer), {})


def test_a_bad_step_is_refused_whole():
    buffer = PrioritizedReplayBuffer(10, IMAGE, BOX, "cpu")
    good, channels_last = np.zeros((1, 3, 8, 8)), np.zeros((1, 8, 8, 3))
    with pytest.raises(ValueError, match=r"next_obs has shape \[1, 8, 8, 3\]"):
        buffer.add(good, channels_last, np.zeros(3), [0], [False], [{}])
    with pytest.raises(ValueError, match="action has shape"):
        buffer.add(good, good, np.zeros(1), [0], [False], [{}])
    assert buffer.size() == 0


def test_a_step_that_overflows_float16_loses_no_other():
    buffer = PrioritizedReplayBuffer(20, BOX, BOX, "cpu", storage_dtypes={"obs": torch.float16})
    play([buffer], 10)
    huge = np.full((1, 3), 1e6)
    with pytest.raises(ValueError, match="overflows"):
        buffer.add(huge, huge, np.zeros(3), [0], [False], [{}])
    assert buffer.size() == 10


@pytest.mark.parametrize("infos", [None, {}, {"lives": np.ones(2)}])
def test_infos_are_ignored_unless_timeouts_are_handled(infos):
    step = *np.ones((3, 2, 3)), np.ones(2), np.zeros(2)
    buffer = PrioritizedReplayBuffer(10, BOX, BOX, "cpu", 2, handle_timeout_termination=False)
    buffer.add(*step, infos)
    assert buffer.size() == 1
    with pytest.raises(ValueError, match=r"infos is a \w+ of \d\. Pass a list of 2"):
        PrioritizedReplayBuffer(10, BOX, BOX, "cpu", 2).add(*step, infos or [{}])


def test_a_single_envs_step_may_be_scalars():
    buffer = PrioritizedReplayBuffer(10, *SPACES["discrete"], "cpu")
    buffer.add(np.int64(5), np.int64(6), np.int64(1), 2.0, False, [{}])
    assert [tensor.item() for tensor in buffer.sample(1)[:5]] == [5, 1, 6, 0, 2]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_device_may_be_assigned_as_a_string(device):
    buffer = PrioritizedReplayBuffer(10, BOX, BOX, "cpu")
    play([buffer], 3)
    buffer.device = device
    assert buffer.sample(2).observations.device.type == device


def test_writing_to_the_stock_attributes_fails_loudly():
    buffer = PrioritizedReplayBuffer(10, BOX, BOX, "cpu")
    with pytest.raises(ValueError, match="read-only"):
        buffer.rewards[0] = 1
    for name, value in [("pos", 3), ("full", True), ("rewards", np.ones((10, 1)))]:
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(buffer, name, value)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("n_envs", 2, "new agent"),
        ("observation_space", IMAGE, "new agent"),
        ("optimize_memory_usage", True, "new agent"),
        ("storage_device", "cpu", "after load_replay_buffer"),
        ("priority", rc.Uniform(), "replay_buffer_kwargs"),
        ("retention", rc.KeepNewest(), "replay_buffer_kwargs"),
        ("folder", "rows", "replay_buffer_kwargs"),
        ("alpha", 0.1, "replay_buffer_kwargs"),
        ("beta", 1, r"store\.beta"),
        ("seed", 1, r"store\.reseed"),
        ("n_steps", 3, "new buffer"),
    ],
)
def test_a_setting_that_cannot_change_is_refused(name, value, remedy):
    buffer = PrioritizedReplayBuffer(10, BOX, BOX, "cpu", gamma=0.9)
    play([buffer], 3)
    before = getattr(buffer, name, None)
    with pytest.raises((AttributeError, ValueError), match=f"{name}.*{remedy}"):
        setattr(buffer, name, value)
    assert getattr(buffer, name, None) == before


def test_a_subclass_may_have_attributes_with_the_names_of_options():
    buffer = type("Own", (PrioritizedReplayBuffer,), {})(10, BOX, BOX)
    buffer.alpha = 0.1
    assert (buffer.alpha, buffer.store.priority.alpha) == (0.1, 0.6)


def test_auto_storage_takes_under_half_of_the_gpus_free_memory(monkeypatch):
    monkeypatch.setattr(options.memory, "free_bytes", lambda device: 2_000_000)
    monkeypatch.setattr(options.memory, "backend_name", lambda name, device: "triton")
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert options.storage_for(gpu, 900, 1000) == gpu
    assert options.storage_for(gpu, 1000, 1000) == cpu
    assert options.storage_for(torch.device("mps"), 1, 1000) == cpu
    monkeypatch.setattr(options.memory, "backend_name", lambda name, device: "torch")
    assert options.storage_for(gpu, 900, 1000) == cpu


@pytest.mark.parametrize("device", ["meta", "cuda"] if torch.cuda.is_available() else ["meta"])
@pytest.mark.parametrize("storage", ["auto", "cpu"])
def test_batches_arrive_on_the_agents_device(device, storage):
    buffer = PrioritizedReplayBuffer(
        20, BOX, BOX, device, n_steps=2, gamma=0.5, storage_device=storage
    )
    play([buffer], 10)
    for env in (None, normalizer()):
        assert {tensor.device.type for tensor in buffer.sample(4, env)} == {device}
    assert buffer.store.device.type == ("cuda" if (device, storage) == ("cuda", "auto") else "cpu")


def test_without_sb3_the_error_names_the_install_command():
    code = (
        "import sys; sys.modules['stable_baselines3'] = None; import replaycompact.integrations.sb3"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sb3]"' in result.stderr.splitlines()[-1]
