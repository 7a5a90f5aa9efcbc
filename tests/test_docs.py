import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


# The page on Stable-Baselines3 trains agents.
EXAMPLES = [
    pytest.param(page, marks=[pytest.mark.slow] * (name_of(page) == "sb3.md"))
    for page in PAGES
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", EXAMPLES, ids=name_of)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if name_of(page) == "torchrl.md":
        pytest.importorskip("torchrl")
    exec("\n".join(blocks), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
