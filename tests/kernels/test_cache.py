from __future__ import annotations

import errno
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import replaycompact as rc
from replaycompact import precompile
from replaycompact.kernels.on_numba import bundles, cache, native, tree
from replaycompact.kernels.on_numba.machine import at

PACKAGE = Path(rc.__file__).parent


def double(address: int) -> None:
    at(address, np.int64)[0] *= 2


def new_bundle():
    bundle = bundles.Bundle("test")
    return bundle, bundle.kernel(double)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "cache"])
    monkeypatch.setattr(cache, "_warned", False)
    return tmp_path / "cache"


@pytest.fixture
def start(folder, caplog):
    """Run a kernel as a new process would, and return what was said."""

    def start():
        caplog.clear()
        number = np.array([21])
        new_bundle()[1].run(number.ctypes.data)
        assert number[0] == 42
        return ["compiling" if "is compiling" in line else line for line in caplog.messages]

    return start


@pytest.fixture
def copy(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, tmp_path / "site/replaycompact", ignore=skipped)


def test_only_the_first_start_compiles_and_says_so(start):
    assert [start(), start()] == [["compiling"], []]
    assert gc.isenabled()


def test_the_key_covers_every_file_that_a_kernel_is_made_from(copy, monkeypatch):
    """Follow the names in each kernel's code, and edit each file that they lead to."""
    reached = set()
    functions = [f for bundle in precompile.ALL for f in bundle.functions.values()]
    for function in functions:
        reached.add(Path(function.__code__.co_filename))
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if hasattr(inner, "co_names")]
            for value in map(function.__globals__.get, code.co_names):
                value = getattr(value, "__wrapped__", value)
                ours = hasattr(value, "__code__") and value.__module__.startswith("replaycompact")
                if ours and value not in functions:
                    functions.append(value)
    files = {path.relative_to(PACKAGE).as_posix() for path in reached}
    assert {"kernels/on_numba/machine.py", "kernels/on_numba/maths.py"} < files
    files |= {"kernels/state.py", "kernels/on_numba/translate.py", "base/versions.py"}

    features = {name for name in files if name.endswith("/on_numba.py")}
    assert len(features) == len(precompile.ALL) - 3
    for name in features:
        module = sys.modules[f"replaycompact.{name.removesuffix('.py').replace('/', '.')}"]
        (copy / name).write_text((copy / name).read_text() + "\n")
        assert bundles.Bundle("same", module.__name__).key() == module.BUNDLE.key()
        monkeypatch.setattr(module, "__file__", str(copy / name))
        assert bundles.Bundle("edited", module.__name__).key() != module.BUNDLE.key()
    files -= features

    monkeypatch.setattr(cache.resources, "files", lambda _: copy)
    keys = [cache.fingerprint()]
    for name in [None, *files]:
        if name:
            (copy / name).write_text((copy / name).read_text() + "\n")
        monkeypatch.setattr(cache, "SOURCES", cache._read_sources())
        keys.append(cache.fingerprint())
    assert keys[0] == keys[1], "where a package lies must not matter"
    assert len(set(keys)) == 1 + len(files)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (tree, "HUGE", 1.0),
        (numba, "__version__", "0.0.1"),
        (cache.llvmlite, "__version__", "0.0.1"),
        (native, "target", lambda real=native.target: (*real()[:2], "")),
    ],
    ids=["constant", "numba", "llvmlite", "processor"],
)
def test_a_change_compiles_again_and_leaves_the_other_version(start, owner, name, value):
    start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        assert start() == ["compiling"]
    assert start() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:200] + bytes([content[200] ^ 1]) + content[201:],
        lambda content: bytes(len(content)),
    ],
    ids=["empty", "cut short", "one bit", "zeros"],
)
def test_a_damaged_file_is_replaced(start, folder, damage):
    start()
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [["compiling"], []]


def test_a_file_under_another_key_is_not_trusted(folder):
    cache.write("test", "old", b"code")
    (folder / "test-old.kernels").rename(folder / "test-new.kernels")
    assert cache.find("test", "new") is None


@pytest.mark.parametrize("fault", ["file as folder", "folder as file", errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_named_once(start, folder, monkeypatch, fault):
    def fail(path, content):
        path.touch()
        raise OSError(fault, os.strerror(fault))

    if fault == "file as folder":
        folder.touch()
    elif fault == "folder as file":
        (folder / f"test-{cache.fingerprint()}.kernels").mkdir(parents=True)
    else:
        monkeypatch.setattr(Path, "write_bytes", fail)
    first, warning = start()
    assert first == "compiling"
    assert str(folder) in warning
    assert "NUMBA_CACHE_DIR" in warning
    assert start() == ["compiling"]
    assert not [path for path in folder.glob("*") if path.is_file()]


def test_a_second_folder_serves_where_the_first_cannot(start, folder, tmp_path, monkeypatch):
    folder.touch()
    monkeypatch.setattr(cache, "folders", lambda: [folder, tmp_path / "home"])
    assert [start(), start()] == [["compiling"], []]


def test_where_the_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folders() == [PACKAGE / "kernels/on_numba/__pycache__", tmp_path / "replaycompact"]
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "chosen"))
    assert cache.folders() == [tmp_path / "chosen/replaycompact"]


def test_other_users_can_read_the_files(folder):
    before = os.umask(0o022)
    try:
        cache.write("test", "key", b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o644]


def test_writers_side_by_side_never_show_half_a_file(folder, caplog):
    versions = [bytes([i]) * 200_000 for i in range(4)]

    def write_and_read(code):
        cache.write("test", "key", code)
        return cache.find("test", "key")[1]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 25)) <= set(versions)
    assert (len(list(folder.iterdir())), caplog.messages) == (1, [])


def test_only_the_newest_versions_are_kept(folder, monkeypatch):
    monkeypatch.setattr(cache, "_VERSIONS_KEPT", 2)
    cache.write("other", "0", b"code")
    for number in range(4):
        cache.write("test", str(number), b"code")
        os.utime(folder / f"test-{number}.kernels", (number, number))
    assert sorted(path.stem for path in folder.iterdir()) == ["other-0", "test-2", "test-3"]


def test_the_draft_of_a_killed_process_goes_once_it_is_old(start, folder):
    start()
    [code] = folder.iterdir()
    with pytest.MonkeyPatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_: None)
        for _ in range(2):
            cache.write("other", "key", b"code")
    old, young = set(folder.iterdir()) - {code}
    for path in (old, code):
        os.utime(path, (0, 0))
    assert start() == []
    assert set(folder.iterdir()) == {code, young}


def test_the_command_names_the_folder_or_fails(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["precompile"])
    folder.touch()
    monkeypatch.setattr(precompile, "ALL", new_bundle()[:1])
    with pytest.raises(SystemExit, match="not cached"):
        precompile.main()
    folder.unlink()
    monkeypatch.setattr(precompile, "ALL", new_bundle()[:1])
    precompile.main()
    assert str(folder) in capsys.readouterr().out


PROGRAM = """
import random, numpy as np, torch, replaycompact as rc

def states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

before, buffer = states(), rc.ReplayBuffer(8, n_step=2, seed=0)
for _ in range(20):
    buffer.add([0.0], [0], [0.0], [0.0], [False])
assert states() == before
print(buffer.stats()["priority_max"])
"""


def launch(copy, *arguments, **variables):
    variables = os.environ | {"PYTHONPATH": str(copy.parent), "NUMBA_CACHE_DIR": ""} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=variables, cwd=copy.parent, **pipes)


def outcome(process):
    """What it printed, and how often it said that it compiles."""
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.strip(), errors.count("is compiling")


@pytest.mark.slow
def test_an_upgrade_never_runs_the_old_code(copy):
    def edit(name, old, new):
        path = copy / "kernels" / name
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new) + "\n")

    together = [launch(copy, "-c", PROGRAM) for _ in range(2)]
    assert [outcome(process)[0] for process in together] == ["1.0", "1.0"]
    assert outcome(launch(copy, "-c", PROGRAM)) == ("1.0", 0)
    edit("state.py", "ONE = 0x3F800000", "ONE = 0x40000000")
    assert outcome(launch(copy, "-c", PROGRAM)) == ("2.0", 1)
    edit("on_numba/tree.py", "return max_of_16(at(children, np.int32))", "return 0x40400000")
    assert outcome(launch(copy, "-c", PROGRAM)) == ("3.0", 1)


@pytest.mark.slow
def test_a_cache_filled_for_any_processor_spares_later_programs_the_wait(copy):
    printed, waits = outcome(
        launch(copy, "-m", "replaycompact.precompile", NUMBA_CPU_NAME="generic")
    )
    assert "generic" in printed
    assert waits == 1
    assert outcome(launch(copy, "-c", PROGRAM, NUMBA_CPU_NAME="generic")) == ("1.0", 0)
