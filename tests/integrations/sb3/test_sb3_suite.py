"""SB3's own tests, from the source distribution of the installed version, on our buffer."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3

FILES = ["test_buffers.py", "test_n_step_replay.py", "test_save_load.py", "test_vec_normalize.py"]


@pytest.mark.slow
def test_sb3s_own_tests_pass(tmp_path):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", tmp_path]
    wanted = ["--no-binary", "stable-baselines3", f"stable-baselines3=={sb3.__version__}"]
    subprocess.run([*pip, *wanted], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as source:
        for member in source:
            if (name := Path(member.name).name) in (*FILES, "pyproject.toml"):
                (tmp_path / name).write_bytes(source.extractfile(member).read())

    options = ["-p", "sb3_substitute", "-q", "-rxsf", "-m", "not expensive"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *FILES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert int(re.search(r"(\d+) passed with our buffer", result.stdout)[1]) > 100
