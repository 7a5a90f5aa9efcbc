"""`make test` builds the site strictly, which shows that each `:::` entry can be rendered."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "replaycompact"


def public_modules():
    adapters = [*PACKAGE.glob("integrations/[!_]*.py"), *PACKAGE.glob("integrations/*/__init__.py")]
    return [PACKAGE / "__init__.py", PACKAGE / "integrations/__init__.py", *sorted(adapters)]


def public_names(path):
    """Read, not imported, so that no framework is needed."""
    module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return [f"{module}.{name}" for name in ast.literal_eval(node.value)]
    pytest.fail(f"{module} has no __all__")


def all_public_names():
    names = {name for path in public_modules() for name in public_names(path)}
    # It has its entry under `integrations.hook`, which exports it too.
    return sorted(names - {"replaycompact.integrations.CleanRLReplayBufferInplaceHook"})


def test_the_reference_has_every_public_name_and_no_other():
    text = "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    entries = re.findall(r"^::: (\S+)$", text, re.MULTILINE)
    assert sorted(entries) == all_public_names()


def build(config, site):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "-f", config, "-d", site]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def build_small(folder, files):
    """A site of one page, with the real one's hooks and strictness."""
    config = f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\nplugins: []\nextra_css: []\n"
    config += f"hooks: [{ROOT / 'scripts/site_links.py'}, {ROOT / 'scripts/site_lists.py'}]\n"
    for name, text in {"mkdocs.yml": config, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return build(folder / "mkdocs.yml", folder / "site")


def linked_files(page):
    urls = map(urlsplit, re.findall(r'<(?:a|img) [^>]*(?:href|src)="([^"]*)"', page.read_text()))
    return {(page.parent / url.path).resolve() for url in urls if url.path and not url.scheme}


def test_files_outside_docs_become_pages_that_link_on(tmp_path):
    files = {
        "docs/index.md": "[Limits](../README.md#limits), and `code[0](../README.md)`.",
        "README.md": "# Limits\n\n[Program](programs/dqn.py), [manual](docs/index.md)",
        "programs/dqn.py": "learning_rate = layers[0](README.md)",
    }
    done = build_small(tmp_path, files)
    assert done.returncode == 0, done.stderr
    index, carried = tmp_path / "site/index.html", tmp_path / "site/repository"
    readme, program = carried / "README.md.html", carried / "programs/dqn.py.html"
    assert readme in linked_files(index) and {program, index} <= linked_files(readme)
    assert "code[0](../README.md)" in index.read_text()
    assert "learning_rate" in program.read_text()


def test_lists_come_out_as_on_github(tmp_path):
    page = "Text:\n- one\n\n  | a |\n  |---|\n  | b |\n\n  more\n- two\n\n```\nx\n- y\n  z\n```\n"
    done = build_small(tmp_path, {"docs/index.md": page})
    assert done.returncode == 0, done.stderr
    html = (tmp_path / "site/index.html").read_text()
    first, second = re.findall(r"<li>(.*?)</li>", html, re.DOTALL)
    assert "<td>b</td>" in first and "more" in first and "two" in second
    assert "x\n- y\n  z" in html


def test_a_page_outside_the_navigation_and_broken_links_fail_the_build(tmp_path):
    files = {"docs/index.md": "[a](../gone.py) [b](stray.md#nowhere)", "docs/stray.md": "# Stray"}
    done = build_small(tmp_path, files)
    assert done.returncode != 0
    warnings = [line for line in done.stderr.splitlines() if line.startswith("WARNING")]
    for cause in ('"nav"', "gone.py", "#nowhere"):
        assert any(cause in line for line in warnings), done.stderr


@pytest.mark.slow
def test_the_built_site_shows_every_public_name_and_holds_all_that_it_links_to(tmp_path):
    done = build(ROOT / "mkdocs.yml", tmp_path)
    assert done.returncode == 0, done.stderr
    text = "".join(page.read_text() for page in tmp_path.glob("reference/*.html"))
    shown = set(re.findall(r'<h\d id="([^"]+)"', text))
    assert set(all_public_names()) - shown == set()
    assert "replaycompact.ReplayBuffer.sample" in shown  # which it inherits
    pages = set(tmp_path.rglob("*.html")) - {tmp_path / "404.html"}
    linked = {path for page in pages for path in linked_files(page)}
    assert [path for path in linked if not (path.is_relative_to(tmp_path) and path.exists())] == []
