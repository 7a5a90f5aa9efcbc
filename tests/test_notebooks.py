"""Every notebook: as committed, and executed afresh at its small size."""

import base64
import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest

for needed in ("nbclient", "ipykernel", "matplotlib"):
    pytest.importorskip(needed)

import nbformat  # noqa: E402
from nbformat.v4 import new_code_cell, new_notebook  # noqa: E402
from PIL import Image  # noqa: E402

from benchmarks.harness import Report  # noqa: E402
from benchmarks.notebooks import __main__ as runner  # noqa: E402
from benchmarks.notebooks import memory  # noqa: E402

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text(notebook):
    found = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs(notebook))
    return "\n".join(each for each in found if not each.startswith("<Figure"))


def plots(notebook):
    pngs = [o.data["image/png"] for o in outputs(notebook) if "image/png" in o.get("data", {})]
    return [Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB") for png in pngs]


def assert_shows_results(notebook):
    warned = "".join(o.text for o in outputs(notebook) if o.get("name") == "stderr")
    # A notebook may be the first to need a kernel.
    assert [line for line in warned.splitlines() if "is compiling its" not in line] == []
    assert re.search(r"\d", text(notebook)) and not re.search(r"\b(nan|inf)\b", text(notebook))
    assert plots(notebook)
    for plot in plots(notebook):
        # Axes and labels are grey, so colour is data.
        assert (np.ptp(np.asarray(plot), axis=2) > 40).mean() > 0.003


def executed(path, monkeypatch, hidden=()):
    monkeypatch.setenv("REPLAYCOMPACT_SMALL", "1")
    notebook = nbformat.read(path, as_version=4)
    count = len(plots(notebook))
    for cell in notebook.cells:
        cell.get("outputs", []).clear()
    notebook.cells.insert(0, new_code_cell(f"import sys; sys.modules |= dict.fromkeys({hidden})"))
    watched = path, ROOT / "docs/images" / f"{path.stem}.png"
    before = [file.read_bytes() for file in watched if file.exists()]

    runner.execute(notebook, path.parent)

    assert [file.read_bytes() for file in watched if file.exists()] == before
    assert_shows_results(notebook)
    assert len(plots(notebook)) == count
    return text(notebook)


@each_notebook
def test_it_is_committed_with_its_full_size_results(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert_shows_results(notebook)
    assert not re.search(r"REPLAYCOMPACT_SMALL|Skipped|Warning|(?<![\w.])/\w+/\w+", text(notebook))
    assert path.stat().st_size < 600_000


@each_notebook
def test_it_runs_at_its_small_size(path, monkeypatch):
    # The first two compile for most of a minute, and TorchRL takes seconds to import.
    hidden = "tianshou", "flashbax", *["torchrl"] * (path.stem == "memory")
    printed = executed(path, monkeypatch, hidden)
    if path.stem == "memory":
        assert "Skipped torchrl: it is not installed" in printed
        assert re.search(r"^  Qbert +sb3-extra-buffers +[\d,]+ B +ring", printed, re.MULTILINE)
    if path.stem == "throughput":
        assert re.search(r"^replaycompact( +[\d.]+ [µm]?s){5}$", printed, re.MULTILINE)
        for peer in ("tianshou", "flashbax"):
            assert f"Skipped {peer}: it is not installed" in printed


@pytest.mark.slow
def test_throughput_measures_every_peer(monkeypatch):
    for module in ("cpprb", "torchrl", "tianshou", "flashbax", "stable_baselines3"):
        pytest.importorskip(module)
    printed = executed(ROOT / "notebooks/throughput.ipynb", monkeypatch)
    for peer in ("cpprb", "TorchRL", "Tianshou", "flashbax", "SB3"):
        assert re.search(rf"^{peer}.*?( +[\d.]+ [µm]?s){{5}}$", printed, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
def test_memory_charges_every_library_for_its_fields_and_little_more():
    for module in ("cpprb", "torchrl", "stable_baselines3"):
        pytest.importorskip(module)
    play = memory.Episodes.made_up(envs=8, steps=500, floats=2048, actions=1)

    found = memory.vectors(Report("memory"), play, slots=1000)

    for sizes, fields in zip(found.values(), (16384, 8192, 8192, 4096), strict=True):
        assert {memory.SB3, memory.CPPRB, memory.TORCHRL, memory.RING} < set(sizes)
        assert all(0.9 < size / fields < 1.5 for size in sizes.values()), sizes
        assert sizes[memory.DEFAULT] / sizes[memory.RING] == pytest.approx(8 / 7, rel=0.05)


def test_a_rerun_writes_the_notebook_and_its_readme_plot_and_hands_on_warnings(tmp_path, capsys):
    source = """
import sys
from PIL import Image
print("careful", file=sys.stderr)
Image.new("RGB", (8, 4), "red")
"""
    cells = [new_code_cell(source, metadata={"tags": ["readme"]})]
    cells += [new_code_cell('Image.new("RGB", (8, 4), "blue")')]
    nbformat.write(new_notebook(cells=cells), path := tmp_path / "example.ipynb")

    runner.rerun(path, tmp_path / "images")

    notebook = nbformat.read(path, as_version=4)
    assert [plot.getpixel((0, 0)) for plot in plots(notebook)] == [(255, 0, 0), (0, 0, 255)]
    assert Image.open(tmp_path / "images/example.png").convert("RGB").getpixel((0, 0))[0] == 255
    assert "careful" in capsys.readouterr().err and "careful" not in text(notebook)


@pytest.mark.parametrize(("name", "message"), [("tuor", "Choose from"), ("tour", "overwrite")])
def test_the_command_refuses_a_wrong_name_and_small_sizes(name, message, monkeypatch, capsys):
    monkeypatch.setenv("REPLAYCOMPACT_SMALL", "1")
    with pytest.raises(SystemExit):
        runner.main([name])
    assert message in capsys.readouterr().err
