import pytest

pytest.importorskip("stable_baselines3")

from integrations.sb3.train import main


def test_the_training_program_resumes_with_its_buffer(tmp_path, capsys):
    main(["dqn", "--steps", "512", "--save", str(tmp_path)])
    assert "512 of 512 transitions" in capsys.readouterr().out
    main(["dqn", "--steps", "512", "--resume", str(tmp_path)])
    assert "1024 of 1024 transitions" in capsys.readouterr().out
