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

# The files, and the fewest of their tests that must have built one of our buffers.
SUITES = {
    "plain": ("test_buffers test_n_step_replay test_save_load test_vec_normalize", 130),
    "hindsight": ("test_her", 35),
}


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_sb3s_own_tests_pass(suite, tmp_path):
    files = [f"{name}.py" for name in SUITES[suite][0].split()]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", tmp_path]
    wanted = ["--no-binary", "stable-baselines3", f"stable-baselines3=={sb3.__version__}"]
    subprocess.run([*pip, *wanted], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as source:
        for member in source:
            if (name := Path(member.name).name) in (*files, "pyproject.toml"):
                (tmp_path / name).write_bytes(source.extractfile(member).read())

    options = ["-p", "sb3_substitute", "-q", "-rxsf", "-m", "not expensive"]
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert int(re.search(r"(\d+) passed with our buffer", result.stdout)[1]) >= SUITES[suite][1]
