"""Each adapter takes `folder=` to its rows, and keeps it through its own ways of reloading."""

import pickle
import sys

import numpy as np
import pytest
import torch

from tests.disk.test_folder import reserved, steps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the files in /proc")


def test_sb3_makes_the_folder_only_when_it_stores(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

    folder = tmp_path / "rows"
    agent = sb3.DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=1000,
        learning_starts=20,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"folder": folder},
        seed=0,
    )
    assert not folder.exists()
    rows = agent.learn(40).replay_buffer.store.contents()
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    agent.load_replay_buffer(tmp_path / "buffer.pkl")
    assert torch.equal(agent.replay_buffer.store.contents().obs, rows.obs)
    assert len(reserved(folder)) == 1


def test_cleanrl(tmp_path):
    spaces = pytest.importorskip("gymnasium").spaces
    from replaycompact.integrations import cleanrl

    obs = np.ones((1, 3), np.float32)
    plain = cleanrl.ReplayBuffer(10, spaces.Box(0, 1, (3,)), spaces.Discrete(2), folder=tmp_path)
    rainbow = cleanrl.PrioritizedReplayBuffer(10, (3,), "cpu", 1, 0.9, folder=tmp_path)
    plain.add(obs, obs, np.zeros(1, int), np.zeros(1), np.zeros(1, bool), [{}])
    rainbow.add(obs, 0, 0.0, obs, False)
    assert (len(plain), len(rainbow), len(reserved(tmp_path))) == (1, 1, 2)


def test_torchrl(tmp_path):
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    from replaycompact.integrations.torchrl import make_replay_buffer

    folder, data = tmp_path / "rows", TensorDict({"obs": torch.arange(8.0)}, [8])
    buffer = make_replay_buffer(20, folder=folder, batch_size=4)
    buffer.extend(data)
    buffer.dumps(tmp_path / "dump")
    buffer.empty()
    buffer.loads(tmp_path / "dump")
    twin = pickle.loads(pickle.dumps(buffer))
    assert torch.equal(twin[:]["obs"], data["obs"])
    assert len(reserved(folder)) == 2


@pytest.mark.slow
def test_ray(tmp_path):
    pytest.importorskip("ray")
    from replaycompact.integrations.ray import ShardedReplayBuffer, local_cluster

    with local_cluster(num_cpus=1, object_store_memory=2**27):
        buffer = ShardedReplayBuffer(20, 1, folder=tmp_path / "first")
        buffer.extend(*steps(10, 4))
        buffer.save(tmp_path / "saved")
        buffer.close()
        loaded = ShardedReplayBuffer.load(tmp_path / "saved", folder=tmp_path / "second")
        assert len(loaded) == 10
        loaded.close()
    assert (tmp_path / "first").is_dir() and (tmp_path / "second").is_dir()
    assert "first" not in (tmp_path / "saved" / "shards.json").read_text()
