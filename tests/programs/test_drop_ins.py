"""The programs that show the hook and TorchRL."""

import importlib
import re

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


def test_the_hook_program_compacts_on_schedule(train):
    options = {"total_timesteps": 1_200, "slots": 50, "keep": 30, "eval_episodes": 1}
    assert train("cleanrl.dqn_hook", **options)[1] == 6


def test_the_torchrl_program_compacts_on_schedule(train):
    options = {"total_timesteps": 600, "buffer_size": 200, "updates": 2, "eval_episodes": 1}
    assert train("torchrl.dqn", **options)[1] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "due"),
    [("cleanrl.dqn_hook", 400), ("torchrl.dqn", 400)],
)
def test_each_program_reaches_its_return(train, name, due):
    reached, compactions = train(name)
    assert reached >= due
    assert compactions >= 15
