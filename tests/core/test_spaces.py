import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import replaycompact as rc
from replaycompact.store import memory

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces


class Idle(gym.Env):
    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space


def add(buffer, **options):
    buffer.add(np.full((1, 2), 0.5), np.int8([2]), 1, np.ones((1, 2), int), True, **options)


def plain(**options):
    return rc.ReplayBuffer.from_env(Idle(spaces.Box(0, 1, (2,))), 8, **options)


def test_every_kind_of_space_keeps_its_shape_and_dtype(fast_backend):
    obs = spaces.Dict(
        camera=spaces.Box(0, 255, (2, 3), np.uint8),
        rest=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Box(0, 1, (), np.float64)]),
        mode=spaces.Discrete(4, start=-1),
    )
    action = spaces.Tuple([spaces.MultiDiscrete([3, 4], np.int32), spaces.Box(-1, 1, (2,))])
    envs = gym.vector.SyncVectorEnv([lambda: Idle(obs, action)] * 3)
    buffer = rc.ReplayBuffer.from_env(
        envs, 9, device=fast_backend.device, backend=fast_backend.name
    )
    assert buffer.num_envs == 3 and buffer.contents().obs["camera"].shape == (0, 2, 3)
    given = envs.observation_space.sample(), envs.action_space.sample()
    buffer.add(*given, np.zeros(3), given[0], np.zeros(3))
    rows = buffer.contents()
    expected = tree_map(torch.from_numpy, given)
    torch.testing.assert_close(
        (rows.obs, rows.action), expected, rtol=0, atol=0, check_device=False
    )


def test_writes_are_cast_to_the_spaces():
    add(buffer := plain())
    rows = buffer.contents()
    assert rows.obs.dtype == rows.next_obs.dtype == torch.float32
    assert (rows.obs.tolist(), rows.action.dtype) == ([[0.5, 0.5]], torch.int64)
    with pytest.raises(ValueError, match=r"obs has shape \[1, 3\]"):
        plain().add(np.zeros((1, 3)), 0, 0, np.zeros((1, 3)), False)


@pytest.mark.parametrize("n_step", [1, 3])
def test_the_first_add_fixes_extras_even_after_a_copy(n_step):
    narrow = {"obs": torch.float16, "extras.p": torch.bfloat16}
    buffer = copy.deepcopy(plain(n_step=n_step, storage_dtypes=narrow))
    with pytest.raises(ValueError, match="mask has shape"):
        add(buffer, extras={"p": [0.0], "q": [0]}, mask=[1, 1])
    add(buffer, extras={"p": [257.0]})
    assert copy.deepcopy(buffer).contents().extras["p"].tolist() == [256]
    with pytest.raises(ValueError, match=r"extras\['p'\] is missing"):
        add(buffer)

    fresh = plain()
    fresh.load_state_dict(buffer.state_dict())
    assert fresh.contents().extras["p"].tolist() == [256]
    add(without := plain())
    with pytest.raises(ValueError, match=r"extras\['p'\] is new"):
        add(without, extras={"p": [1.0]})


def test_the_first_extend_fixes_extras():
    buffer, obs, flat = plain(), np.zeros((1, 3, 2)), np.zeros((1, 3), int)
    buffer.extend(obs, flat, flat, obs, flat, extras={"v": obs})
    assert buffer.contents().extras["v"].shape == (3, 2)


def test_extras_that_do_not_fit_leave_the_buffer_usable(monkeypatch):
    buffer = plain()
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1000)
    with pytest.raises(MemoryError):
        add(buffer, extras={"wide": np.zeros((1, 1000))})
    add(buffer)
    assert buffer.sample(1).obs.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(4),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        *([spaces.OneOf([spaces.Discrete(2)])] if hasattr(spaces, "OneOf") else []),
    ],
    ids=lambda space: type(space).__name__,
)
def test_spaces_of_no_fixed_shape_are_refused(space):
    with pytest.raises(TypeError, match=r"observation_space\['a'\] is .* one fixed shape"):
        rc.ReplayBuffer.from_env(Idle(spaces.Dict(a=space)), 8)


def test_other_arguments_are_checked():
    with pytest.raises(TypeError, match=r"envs is 'CartPole-v1'.*gymnasium.make"):
        rc.ReplayBuffer.from_env("CartPole-v1", 8)
    with pytest.raises(ValueError, match="num_envs is 4, but envs has 2"):
        rc.ReplayBuffer.from_env(gym.make_vec("CartPole-v1", 2), 8, num_envs=4)
    assert rc.ReplayBuffer.from_env(gym.make("CartPole-v1"), 8, num_envs=4).num_envs == 4


def test_the_core_imports_neither_gymnasium_nor_matplotlib():
    code = "import sys, replaycompact; print({'gymnasium', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
