"""Installing as a user would: real environments outside the checkout, filled by pip.

torch is installed once. Every other environment is a hard-linked copy of that one. They have the
Python that `INSTALL_PYTHON` names, or else the one that runs the tests.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.base.test_optional import NEEDS, PROJECT

ROOT = Path(__file__).parents[1]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="copies a POSIX virtual environment"),
]


def readme(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


# What each extra is for. It runs after the README's examples, in a namespace of its own.
USES = {
    "gymnasium": """
import gymnasium, replaycompact as rc
from replaycompact.integrations.gymnasium import RecordTransitions
envs = gymnasium.make_vec("CartPole-v1", 2)
envs = RecordTransitions(envs, rc.ReplayBuffer.from_env(envs, 100))
envs.reset(seed=0)
envs.step(envs.action_space.sample())
assert len(envs.buffer) == 2
""",
    "sb3": "\n".join(
        [
            "from stable_baselines3 import SAC",
            *(block for block in readme("py") if "integrations.sb3" in block),
            "model.learn(110)",
            "assert isinstance(model.replay_buffer, PrioritizedReplayBuffer)",
            "assert model.replay_buffer.size() == 110",
        ]
    ),
    "cleanrl": """
import gymnasium, numpy as np, torch.utils.tensorboard, tyro
from replaycompact.integrations.cleanrl import ReplayBuffer
box, x = gymnasium.spaces.Box(0, 1, (3,)), np.ones((1, 3), np.float32)
buffer = ReplayBuffer(100, box, box, "cpu", handle_timeout_termination=False)
buffer.add(x, x, x, np.ones(1), np.zeros(1), {})
assert buffer.sample(4).observations.tolist() == [[1, 1, 1]] * 4
""",
    "torchrl": """
import torch
from tensordict import TensorDict
from replaycompact.integrations.torchrl import make_replay_buffer
buffer = make_replay_buffer(100)
buffer.extend(TensorDict({"x": torch.ones(5)}, [5]))
assert buffer.sample(4)["x"].tolist() == [1] * 4
""",
    "ray": "import replaycompact.integrations.ray",
    "plot": """
import torch, replaycompact as rc
buffer = rc.ReplayBuffer(10)
buffer.add(*[torch.zeros(1)] * 5)
buffer.plot().figure.savefig("plot.png")
assert open("plot.png", "rb").read(4) == b"\\x89PNG"
""",
    "atari": """
import ale_py, replaycompact.integrations.sb3
from stable_baselines3.common.env_util import make_atari_env
assert make_atari_env("PongNoFrameskip-v4").reset().shape == (1, 84, 84, 1)
""",
}


def call(*command, cwd):
    ours = ("PYTHON", "VIRTUAL_ENV", "TRITON_INTERPRET", "GIT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def python(home, *arguments, cwd=None):
    return call(home / "bin/python", "-I", *arguments, cwd=cwd or home)


def install(home, *arguments, cwd=None):
    python(home, "-m", "pip", "install", "--no-compile", *arguments, cwd=cwd)


@contextmanager
def removed_after(folder):
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def copy_of(home):
    """pip replaces files and never writes into them, so links leave the original as it was."""
    with removed_after(home.with_name(home.name + "-copy")) as copy:
        yield shutil.copytree(home, copy, symlinks=True, copy_function=os.link)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes count."""
    with removed_after(tmp_path_factory.mktemp("clone")) as folder:
        listed = call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
        for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            call(*git, *arguments, cwd=folder)
        yield folder


@pytest.fixture(scope="module")
def wheel(clone):
    pytest.importorskip("build")
    call(sys.executable, "-m", "build", cwd=clone)  # by way of the source archive
    [wheel] = (clone / "dist").glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def dependencies(wheel, tmp_path_factory):
    """An environment with what the wheel asks for, and nothing else."""
    with removed_after(tmp_path_factory.mktemp("environments")) as folder:
        home = folder / "venv"
        call(os.environ.get("INSTALL_PYTHON", sys.executable), "-m", "venv", home, cwd=folder)
        install(home, wheel)
        python(home, "-c", "import torch, numba")  # so that the copies share the bytecode
        python(home, "-m", "pip", "uninstall", "--yes", "replaycompact")
        yield home


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, dependencies, wheel, clone):
    """An environment without extras, whose kernels are compiled, and the URL it came from."""
    # Older versions of pip refuse `name[extra] @ git+file://...` without a host.
    url = wheel.as_uri() if request.param == "wheel" else f"git+file://localhost{clone}"
    with copy_of(dependencies) as home:
        install(home, url)
        run_examples(home)
        yield home, url


def run_examples(home, then=""):
    examples = readme("python")
    assert examples
    where = "import replaycompact; print(replaycompact.__file__)"
    printed = python(home, "-c", "\n".join([*examples, f"exec({then!r}, {{}})", where]))
    assert Path(printed.splitlines()[-1]).is_relative_to(home)


def test_every_extra_for_users_has_a_use():
    for_a_clone = {"bench", "study", "docs", "notebooks", "gpu-check", "dev", "dev-slow"}
    assert set(PROJECT["optional-dependencies"]) - for_a_clone == set(USES)


def test_every_file_of_the_package_is_installed_and_no_other(installed, clone):
    home, _ = installed
    listing = "from importlib.metadata import files; print(*files('replaycompact'), sep='\\n')"
    found = {name for name in python(home, "-c", listing).split() if ".dist-info/" not in name}
    assert found == set(call("git", "ls-files", "replaycompact", cwd=clone).split())


def advice(home, *modules):
    """For each module, the command that its import error names, or "" if it imports."""
    attempt = "try: import {}; print()\nexcept ModuleNotFoundError as error: print(error)\n"
    printed = python(home, "-c", "".join(map(attempt.format, modules)))
    return [line.rpartition("run: ")[2] for line in printed.splitlines()]


def test_without_extras_each_adapter_names_its_install_command(installed):
    wanted = [f'pip install ".[{extra}]"' for _, extra in NEEDS.values()]
    assert advice(installed[0], *NEEDS) == wanted


def test_the_named_command_cures_the_error(installed, clone):
    with copy_of(installed[0]) as home:
        [command] = advice(home, "replaycompact.integrations.gymnasium")
        python(home, "-m", *shlex.split(command), cwd=clone)
        assert advice(home, "replaycompact.integrations.gymnasium") == [""]


@pytest.mark.parametrize("extra", USES)
def test_an_extra_is_enough_for_its_use(installed, extra):
    with copy_of(installed[0]) as home:
        install(home, f"replaycompact[{extra}] @ {installed[1]}")
        run_examples(home, then=USES[extra])
