"""What a release saved opens and goes on as it did there, and its programs' calls still bind."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released import names
from tests.released.stored import CASES, adapter, plain

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))
RESULTS = {release: json.loads((release / "results.json").read_text()) for release in RELEASES}
STORED = [
    pytest.param(
        release, name, id=f"{release.name}-{name}", marks=[pytest.mark.slow] * ("ray" in name)
    )
    for release in RELEASES
    for name in RESULTS[release]
]


def assert_same(got, wanted, where):
    """Exactly, but for a float's last bits. A dict may have gained entries."""
    if isinstance(wanted, dict):
        for name, entry in wanted.items():
            assert_same(got[name], entry, f"{where}[{name!r}]")
    elif isinstance(wanted, list):
        assert len(got) == len(wanted), where
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(wanted, float):
        assert got == pytest.approx(wanted, rel=1e-6, nan_ok=True), where
    else:
        assert got == wanted, where


@pytest.mark.parametrize(("release", "name"), STORED)
def test_what_a_release_stored_goes_on_as_it_did_there(release, name, tmp_path, request):
    case = CASES[name]
    pytest.importorskip(case.needs)
    if case.needs != "torch" and np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("the framework's own objects were pickled under NumPy 2")
    if case.needs == "ray":
        cluster = adapter("ray").local_cluster(num_cpus=1, object_store_memory=2**27)
        cluster.__enter__()
        request.addfinalizer(lambda: cluster.__exit__(None, None, None))
    # From a copy, since some readers write beside what they read.
    copy = shutil.copytree if (release / name).is_dir() else shutil.copy
    stored = case.read(Path(copy(release / name, tmp_path / name)))
    assert_same(plain(case.go_on(stored)), RESULTS[release][name], name)


def binds_as_before(now, then):
    """Whether every call that suited the parameters `then` means the same `now`."""
    if isinstance(then, str):
        return now == then or (then, now) == ("readable", "assignable")
    if isinstance(now, str):
        return False
    positional, was = ([p[0] for p in form if "POSITIONAL" in p[1]] for form in (now, then))
    added = [p for p in now if p[0] not in [old[0] for old in then]]
    return (
        positional[: len(was)] == was
        and all(p in now or (p[2] is None and p[:2] in [new[:2] for new in now]) for p in then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize(
    ("now", "binds"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(now, binds):
    then = names.parameters(lambda a, b=1, *, c=2: None)
    assert binds_as_before(names.parameters(now), then) == binds


@pytest.mark.parametrize("module", names.MODULES)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_releases_public_names_keep_their_signatures(release, module):
    pytest.importorskip(module, exc_type=ImportError)
    pinned = json.loads((release / "names.json").read_text())
    then = {key.split(":")[1]: form for key, form in pinned.items() if key.startswith(f"{module}:")}
    now = names.public_names(module)
    assert then
    assert [name for name in then if not binds_as_before(now.get(name, "gone"), then[name])] == []
