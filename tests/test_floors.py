"""The versions that pyproject.toml asks for are tested, and are those that our users have."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.base.test_optional import PROJECT, ROOT

# Python's version, the extras that suit the environment, and its pins of what they and we need.
ENVIRONMENTS = {
    # From requirements/requirements.txt, at CleanRL's commit fe8d8a0.
    "CleanRL": (
        "3.10",
        ["cleanrl", "gymnasium"],
        "torch==2.4.1 numpy==1.24.4 gymnasium==0.29.1 psutil==5.9.5 tqdm==4.65.0 tyro==0.5.10 "
        "tensorboard==2.11.2 typing-extensions==4.14.1",
    ),
    "Isaac Sim 5": ("3.11", ["gymnasium", "sb3"], "torch==2.7.0 numba==0.59.1"),
}


def requirements(*extras):
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return [Requirement(line) for line in PROJECT["dependencies"] + optional]


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_no_requirement_excludes_a_users_pin(name):
    python, extras, listed = ENVIRONMENTS[name]
    pins = dict(pin.split("==") for pin in listed.split())
    assert python in Requirement("python" + PROJECT["requires-python"]).specifier
    wanted = [each for each in requirements(*extras) if each.name in pins]
    assert {each.name for each in wanted} == set(pins)
    assert [str(each) for each in wanted if pins[each.name] not in each.specifier] == []


def test_the_oldest_environment_pins_each_floor():
    lines = (ROOT / "tests/requirements-oldest.txt").read_text().splitlines()
    pins = dict(line.removesuffix(".*").split("==") for line in lines if line.count("==") == 1)
    floors = {
        each.name: Version(bound.version)
        for each in requirements("gymnasium", "sb3")
        for bound in each.specifier
        if bound.operator == ">=" and each.name != "typing-extensions"  # torch's floor is higher
    }
    assert {name: Version(pins[name]) for name in floors} == floors
