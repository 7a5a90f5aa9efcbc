import pickle

import pytest

pytest.importorskip("stable_baselines3")

from integrations.sb3 import bit_flipping
from integrations.sb3.train import main
from replaycompact.retention import default_retention


def test_the_training_program_resumes_with_its_buffer(tmp_path, capsys):
    main(["dqn", "--steps", "512", "--save", str(tmp_path)])
    assert "512 of 512 transitions" in capsys.readouterr().out
    saved = pickle.loads((tmp_path / "replay_buffer.pkl").read_bytes())
    assert repr(saved.store.retention) == repr(default_retention())
    main(["dqn", "--steps", "512", "--resume", str(tmp_path)])
    assert "1024 of 1024 transitions" in capsys.readouterr().out


def test_the_hindsight_program_solves_a_few_bits(capsys):
    bit_flipping.main(["--bits", "3", "--steps", "600"])
    assert "Solved 100.0% of 200 episodes, with 600 of 600" in capsys.readouterr().out
