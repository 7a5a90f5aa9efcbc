import importlib
import re
import sys
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest installs there

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Each optional module, the package that it needs, and the extra that installs it.
NEEDS = {
    "replaycompact.core.plot": ("matplotlib", "plot"),
    "replaycompact.core.spaces": ("gymnasium", "gymnasium"),
    "replaycompact.integrations.gymnasium": ("gymnasium", "gymnasium"),
    "replaycompact.integrations.cleanrl": ("gymnasium", "cleanrl"),
    "replaycompact.integrations.sb3": ("stable_baselines3", "sb3"),
    "replaycompact.integrations.torchrl": ("torchrl", "torchrl"),
    "replaycompact.integrations.ray": ("ray", "ray"),
}


@pytest.mark.parametrize("module", NEEDS)
def test_a_missing_extra_names_the_command_that_installs_it(module, monkeypatch):
    package, extra = NEEDS[module]
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install ".[{extra}]"')) as caught:
        importlib.import_module(module)
    assert caught.value.name == package
    assert extra in PROJECT["optional-dependencies"]


@pytest.mark.parametrize(("extra", "old"), [("sb3", "2.6.0"), ("torchrl", "0.9.2")])
def test_a_framework_that_is_too_old_names_the_version_needed(extra, old, tmp_path, monkeypatch):
    module = f"replaycompact.integrations.{extra}"
    package = NEEDS[module][0]
    (tmp_path / f"{package}.py").touch()
    (record := tmp_path / f"{package}-{old}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {old}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, module, raising=False)
    floor = PROJECT["optional-dependencies"][extra][0].partition(">=")[2]
    with pytest.raises(ImportError, match=f"needs {package} {floor} or later, and this is {old}"):
        importlib.import_module(module)


def test_nothing_advises_installing_by_name():
    """The project is not on PyPI, where its name could be anyone's."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    sources = [*ROOT.glob("replaycompact/**/*.py"), *ROOT.glob("integrations/**/*.py")]
    by_name = re.compile(r"""pip install (-\S+ )*[\\'"]*replaycompact(?!(\[.*?\])? @)""")
    assert [path.name for path in pages + sources if by_name.search(path.read_text())] == []
