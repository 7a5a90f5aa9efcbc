"""What `RecordTransitions` stores, against each env stepped alone."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import replaycompact as rc

gym = pytest.importorskip("gymnasium")

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv  # noqa: E402

from replaycompact.base.versions import release  # noqa: E402
from replaycompact.integrations.gymnasium import AutoresetMode, RecordTransitions  # noqa: E402

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
ENVS, GAMMA = 3, 0.5
GYMNASIUM = release(gym.__version__)
# Before 1.1 there is one mode, and no reset_mask.
MODES = {(0, 29): [SAME], (1, 0): [NEXT]}.get(GYMNASIUM, [*AutoresetMode])
CHOOSES = len(MODES) > 1
FINAL = "final_obs" if CHOOSES else "final_observation"
modes = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
on_0_29 = pytest.mark.skipif(GYMNASIUM != (0, 29), reason="tests Gymnasium 0.29's own classes")
from_1_0 = pytest.mark.skipif(GYMNASIUM < (1, 0), reason="needs Gymnasium 1.0")

if GYMNASIUM >= (1, 0):
    from gymnasium.vector import VectorWrapper
    from gymnasium.wrappers.vector import DictInfoToList
else:
    from gymnasium.vector import VectorEnvWrapper as VectorWrapper
    from gymnasium.wrappers import VectorListInfo as DictInfoToList


class Walk(gym.Env):
    """Episodes of 1 to 12 steps that terminate, are truncated, or both."""

    action_space = gym.spaces.Discrete(4)
    observation_space = gym.spaces.Dict(
        noise=gym.spaces.Box(0, 1, (2,)),
        state=gym.spaces.Tuple([gym.spaces.Discrete(13), gym.spaces.Box(0, 255, (2, 2), np.uint8)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sum = 0, 0
        self.length, self.ending = self.np_random.integers(1, 13), self.np_random.integers(1, 4)
        return self.observe(), {}

    def step(self, action):
        self.time, self.sum = self.time + 1, self.sum + int(action)
        ending = self.ending if self.time >= self.length else 0
        return self.observe(), float(self.sum), bool(ending & 1), bool(ending & 2), {}

    def observe(self):
        state = self.time, np.full((2, 2), self.sum, np.uint8)
        return {"noise": self.np_random.random(2, np.float32), "state": state}


def vector(mode, kind=SyncVectorEnv, makers=(Walk,) * ENVS, **options):
    if mode not in MODES:
        pytest.skip(f"Gymnasium {gym.__version__} has no {mode}")
    return kind(makers, **options, **({"autoreset_mode": mode} if CHOOSES else {}))


class Alone:
    """One env, and the n-step rows of its episodes."""

    def __init__(self, env, seed, n):
        self.env, self.n, self.rows, self.steps = env, n, [], []
        self.reset(seed)

    def reset(self, seed=None):
        if self.n == 1 and self.rows and not self.rows[-1][4]:
            self.rows[-1] = (*self.rows[-1][:5], True, self.rows[-1][6])
        self.close(False, True)
        self.obs, self.over = self.env.reset(seed=seed)[0], False

    def step(self, action):
        before = self.obs
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.steps.append((before, action, reward))
        self.over = terminated or truncated
        if self.over:
            self.close(terminated, truncated)
        elif len(self.steps) == self.n:
            self.finish(False, False)

    def close(self, *flags):
        while self.steps:
            self.finish(*flags)

    def finish(self, terminated, truncated):
        total = sum(GAMMA**k * reward for k, (_, _, reward) in enumerate(self.steps))
        discount = 0 if terminated else GAMMA ** len(self.steps)
        obs, action, _ = self.steps.pop(0)
        self.rows.append((obs, action, total, self.obs, terminated, truncated, discount))


def assert_stored(buffer, lanes):
    rows = buffer.contents()
    assert buffer.stats()["added"] == sum(len(lane.rows) for lane in lanes)
    expected = [tree_leaves(lanes[key % ENVS].rows[key // ENVS]) for key in rows.key.tolist()]
    fields = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "discount")
    stored = tree_leaves([getattr(rows, name) for name in fields])
    for found, wanted in zip(stored, zip(*expected, strict=True), strict=True):
        np.testing.assert_array_equal(found.cpu().numpy(), np.array(wanted))


def compare(envs, mode, n, *, make=Walk, steps=120, resets=0.0, capacity=90, **options):
    buffer = rc.ReplayBuffer.from_env(envs, capacity, n_step=n, gamma=GAMMA, **options)
    envs, chance = RecordTransitions(envs, buffer), np.random.default_rng(0)
    lanes = [Alone(make(), 5 + i, n) for i in range(ENVS)]
    envs.reset(seed=5)
    for step in range(steps):
        actions = chance.integers(envs.single_action_space.n, size=ENVS)
        for lane, action in zip(lanes, actions, strict=True):
            lane.reset() if lane.over else lane.step(action)
            if lane.over and mode is SAME:
                lane.reset()
        envs.step(actions)
        mask = np.resize(chance.random(ENVS if CHOOSES else 1), ENVS) < resets
        if mode is DISABLED:
            mask |= [lane.over for lane in lanes]
        if mask.any():
            envs.reset(options=None if mask.all() else {"reset_mask": mask})
            for i in np.flatnonzero(mask):
                lanes[i].reset()
        if step % 15 == 14:
            assert_stored(buffer, lanes)
    envs.close()
    return buffer


@modes
@pytest.mark.parametrize("n", [1, 3, 8])
def test_rows_are_those_of_each_env_alone(fast_backend, mode, n):
    place = {"device": fast_backend.device, "backend": fast_backend.name}
    buffer = compare(vector(mode, copy=False), mode, n, retention=rc.KeepTop(), **place)
    rows = buffer.contents()
    assert buffer.stats()["compactions"] > 3
    assert (rows.terminated & ~rows.truncated).any() and (rows.truncated & ~rows.terminated).any()


@modes
@pytest.mark.parametrize("n", [1, 3, 8])
@pytest.mark.parametrize("resets", [0.1, 0.6])
def test_no_row_spans_a_full_or_partial_reset(mode, n, resets):
    compare(vector(mode, copy=False), mode, n, resets=resets)


@modes
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_async_envs(mode):
    compare(vector(mode, AsyncVectorEnv, copy=False), mode, 3, steps=60, resets=0.1)


@modes
def test_cartpole_with_a_time_limit(mode):
    make = partial(gym.make, "CartPole-v1", max_episode_steps=15)
    compare(vector(mode, makers=[make] * ENVS), mode, 3, make=make)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_async_envs_without_shared_memory_store_no_second_reset():
    envs = vector(NEXT, AsyncVectorEnv, shared_memory=False)
    envs = RecordTransitions(envs, buffer := rc.ReplayBuffer.from_env(envs, 900))
    envs.reset(seed=0)
    for _ in range(60):
        if np.logical_or(*envs.step(np.ones(ENVS, int))[2:4]).any():
            envs.reset()
    envs.close()
    rows = buffer.contents()
    assert len(rows) > 100 and torch.equal(rows.next_obs["state"][0], rows.obs["state"][0] + 1)


@from_1_0
def test_an_env_that_ignores_the_reset_mask_has_all_its_episodes_closed():
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    envs = RecordTransitions(envs, buffer := rc.ReplayBuffer.from_env(envs, 8, n_step=3))
    envs.reset(seed=0)
    before = envs.step(np.ones(2, int))[0]
    after = envs.reset(options={"reset_mask": np.array([True, False])})[0]
    assert len(buffer) == (before != after).any(1).sum() == 2


class Simulator(VectorWrapper):
    """As GPU simulators are: tensors, a batch of final observations, actions changed in place."""

    def reset(self, **options):
        obs, infos = self.env.reset(**options)
        return tree_map(torch.from_numpy, obs), infos

    def step(self, actions):
        *result, infos = self.env.step(actions)
        actions[:] = 0
        if FINAL in infos:
            junk = self.single_observation_space.sample()
            finals = [junk if final is None else final for final in infos[FINAL]]
            infos = {FINAL: tree_map(lambda *x: torch.from_numpy(np.stack(x)), *finals)}
        return *tree_map(torch.from_numpy, result), infos


@modes
@pytest.mark.parametrize("wrapper", [Simulator, DictInfoToList])
def test_other_forms_of_results(mode, wrapper):
    compare(wrapper(vector(mode, copy=False)), mode, 3, steps=60, resets=0.05)


@from_1_0
@pytest.mark.parametrize("mode", [NEXT, DISABLED])
def test_observations_are_stored_as_the_wrappers_beneath_give_them(mode):
    envs = gym.wrappers.vector.FlattenObservation(vector(mode))
    compare(envs, mode, 3, make=lambda: gym.wrappers.FlattenObservation(Walk()), steps=45)


class Changed(VectorWrapper):
    """Transforms observations, and forgets `final_obs`."""

    def __init__(self, envs, change, space):
        super().__init__(envs)
        self.change, self.single_observation_space = change, space

    def reset(self, **options):
        obs, infos = self.env.reset(**options)
        return self.change(obs), infos

    def step(self, actions):
        obs, *rest = self.env.step(actions)
        return self.change(obs), *rest


@pytest.mark.parametrize(
    ("change", "space", "message"),
    [
        (lambda obs: obs[:, :2], gym.spaces.Box(-9, 9, (2,)), r"has shape \[4\]"),
        (lambda obs: {"a": obs}, gym.spaces.Dict(a=gym.spaces.Box(-9, 9, (4,))), "not structured"),
        (lambda obs: obs + 20, gym.spaces.Box(10, 30, (4,)), "lies in Box"),
    ],
)
def test_a_final_observation_that_missed_a_transform_is_refused(change, space, message):
    make = partial(gym.make, "CartPole-v1", max_episode_steps=1)
    envs = Changed(vector(SAME, makers=[make]), change, space)
    envs = RecordTransitions(envs, buffer := rc.ReplayBuffer.from_env(envs, 8))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=f"(?s){message}.*Apply it to each env"):
        envs.step([0])
    assert len(buffer) == 0


class Forgetful(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def test_a_missing_final_observation_is_refused():
    envs = Forgetful(vector(MODES[0]))
    envs = RecordTransitions(envs, rc.ReplayBuffer.from_env(envs, 90), autoreset_mode=SAME)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="lacks its last observation"):
        for _ in range(12):
            envs.step([0] * ENVS)


def test_extras_are_stored_and_results_pass_through():
    bare, buffer = vector(SAME), rc.ReplayBuffer(90, num_envs=ENVS)
    envs = RecordTransitions(vector(SAME), buffer)
    np.testing.assert_equal(envs.reset(seed=0), bare.reset(seed=0))
    for step in range(20):
        ours = envs.step([1, 2, 3], extras={"step": [step] * ENVS})
        np.testing.assert_equal(ours[:4], bare.step([1, 2, 3])[:4])
    assert buffer.contents().extras["step"].tolist() == [*range(20)] * ENVS


def test_a_failed_step_needs_a_reset_and_leaves_no_gap_in_a_return():
    envs = gym.make_vec("Pendulum-v1", 1, "sync")
    envs = RecordTransitions(envs, buffer := rc.ReplayBuffer.from_env(envs, 8, n_step=3))
    with pytest.raises(RuntimeError, match=r"Call its reset\(\) first"):
        envs.step([[0.0]])
    envs.reset()
    obs = envs.step(np.zeros((1, 1)))[0]
    with pytest.raises(ValueError, match="is new"):
        envs.step(np.zeros((1, 1)), extras={"late": [1]})
    with pytest.raises(RuntimeError, match="a step failed"):
        envs.step(np.zeros((1, 1)))
    envs.reset()
    assert buffer.contents().next_obs.tolist() == obs.tolist()


def test_arguments_are_checked():
    envs, buffer = vector(MODES[0]), rc.ReplayBuffer(9, num_envs=ENVS)
    with pytest.raises(TypeError, match="not a vector env"):
        RecordTransitions(Walk(), buffer)
    with pytest.raises(TypeError, match="buffer is 9"):
        RecordTransitions(envs, 9)
    with pytest.raises(ValueError, match="num_envs=1, but envs has 3"):
        RecordTransitions(envs, rc.ReplayBuffer(9))
    with pytest.raises(ValueError, match=r"autoreset_mode is 'soon'.*'NextStep', 'SameStep'"):
        RecordTransitions(envs, buffer, autoreset_mode="soon")


@from_1_0
def test_an_env_that_declares_no_mode_is_refused():
    class Silent(gym.vector.VectorEnv):
        num_envs = ENVS

    silent, buffer = Silent(), rc.ReplayBuffer(9, num_envs=ENVS)
    with pytest.raises(ValueError, match=r"metadata\['autoreset_mode'\] is None.*autoreset_mode="):
        RecordTransitions(silent, buffer)


@on_0_29
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_experimental_envs_of_make_vec(kind):
    envs = gym.make_vec("CartPole-v1", ENVS, kind)
    assert compare(envs, SAME, 3, make=partial(gym.make, "CartPole-v1")).contents().terminated.any()
    assert envs.closed


@on_0_29
def test_final_observations_that_are_plain_integers():
    make = partial(gym.make, "FrozenLake-v1")
    assert (
        compare(vector(SAME, makers=[make] * ENVS), SAME, 3, make=make).contents().terminated.any()
    )


@on_0_29
@pytest.mark.parametrize(
    "outer",
    [
        VectorWrapper,  # which steps by step_async and step_wait
        lambda envs: gym.experimental.vector.VectorWrapper(envs),
        lambda envs: gym.wrappers.RecordEpisodeStatistics(envs),
    ],
)
def test_each_kind_of_wrapper_can_go_around_it(outer):
    bare, buffer = vector(SAME), rc.ReplayBuffer(90, num_envs=ENVS)
    envs = outer(RecordTransitions(vector(SAME), buffer))
    np.testing.assert_equal(envs.reset(seed=0)[0], bare.reset(seed=0)[0])
    for _ in range(20):
        np.testing.assert_equal(envs.step([1, 2, 3])[:4], bare.step([1, 2, 3])[:4])
    assert len(buffer) == 20 * ENVS


@on_0_29
def test_dropping_the_wrapper_leaves_the_envs_open():
    envs = vector(MODES[0])
    RecordTransitions(envs, rc.ReplayBuffer(9, num_envs=ENVS))
    assert not envs.closed
