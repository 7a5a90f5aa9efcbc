"""The programs that show the hook, the store on one device, and TorchRL."""

import importlib
import re

import numpy as np
import pytest
import torch

for _module in ("gymnasium", "tyro", "tensorboard"):
    pytest.importorskip(_module)


@pytest.fixture
def train(tmp_path, capsys):
    """Runs a program, and gives the return that it reached and its compactions."""

    def run(name, **options):
        if name.startswith("torchrl"):
            pytest.importorskip("torchrl")
        program = importlib.import_module(f"integrations.{name}")
        program.main(program.Args(log_dir=tmp_path, **options))
        summary = dict(re.findall(r"^(\w+): +(\S+)", capsys.readouterr().out, re.MULTILINE))
        return float(summary["Return"]), int(summary["Compactions"])

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_td3_learns_to_swing_up_in_a_short_run(train):
    reached, compactions = train("cleanrl.td3_many_envs", steps=3_000)
    assert reached >= -500  # random actions get about -1,200
    assert compactions == 26


def test_the_torch_pendulums_are_gymnasiums():
    import gymnasium as gym

    from integrations.cleanrl.td3_many_envs import Pendulums

    ours, theirs = Pendulums(1, "cpu"), gym.make("Pendulum-v1")
    theirs.reset(seed=0)
    for action in torch.linspace(-1.2, 1.2, ours.HORIZON).view(-1, 1, 1):
        theirs.unwrapped.state = np.array([ours.angle.item(), ours.speed.item()])
        obs, reward, _, truncated, _ = theirs.step(2 * action[0].numpy())
        found = torch.cat([part.flatten() for part in ours.step(action)])
        np.testing.assert_allclose(found, [*obs, reward, truncated], atol=1e-3)


def test_the_hook_program_compacts_on_schedule(train):
    options = {"total_timesteps": 1_200, "slots": 50, "keep": 30, "eval_episodes": 1}
    assert train("cleanrl.dqn_hook", **options)[1] == 6


def test_the_torchrl_program_compacts_on_schedule(train):
    options = {"total_timesteps": 600, "buffer_size": 200, "updates": 2, "eval_episodes": 1}
    assert train("torchrl.dqn", **options)[1] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "due"),
    [("cleanrl.dqn_hook", 400), ("cleanrl.td3_many_envs", -250), ("torchrl.dqn", 400)],
)
def test_each_program_reaches_its_return(train, name, due):
    reached, compactions = train(name)
    assert reached >= due
    assert compactions >= 15
