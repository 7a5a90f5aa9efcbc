"""An MkDocs hook that makes a page of each file outside docs/ that a page links to.

Pages link to programs and notebooks by their paths in the repository. The site has no repository
to point at, so it carries those files, and whatever they link to in turn, under `repository/`.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from nbconvert import MarkdownExporter
from traitlets.config import Config

# Code is matched first, so that `table[i](x)` in it is not taken for a link.
_CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?P<path>[^)#:\s]+)(?=[)#])", re.DOTALL)
_IMAGES = {".png", ".jpg", ".gif", ".svg"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs, root = Path(config.docs_dir).resolve(), Path(config.config_file_path).resolve().parent
    pages = [(page, docs / page.src_uri) for page in files.documentation_pages()]

    def carry(source: Path) -> str:
        """Where the site has `source`, which is added if it is new."""
        if source.is_relative_to(docs):
            return source.relative_to(docs).as_posix()
        name, image = source.relative_to(root).as_posix(), source.suffix in _IMAGES
        # The suffix is doubled for README.md too, which MkDocs would rename index.html.
        uri = f"repository/{name}{'' if image else '.md'}"
        if uri not in files.src_uris:
            content = source.read_bytes() if image else _as_markdown(source, name)
            file = File.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(file)
            if not image:
                pages.append((file, source))
        return uri

    def relink(page: File, source: Path) -> None:
        def in_site(match: re.Match[str]) -> str:
            if match["path"] is None:
                return match[0]
            target = (source.parent / match["path"]).resolve()
            if not (target.is_file() and target.is_relative_to(root)):
                return match[0]  # for MkDocs to report
            return "](" + Path(os.path.relpath(carry(target), Path(page.src_uri).parent)).as_posix()

        page.content_string = _CODE_OR_LINK.sub(in_site, page.content_string)

    while pages:
        relink(*pages.pop())
    return files


def _as_markdown(source: Path, name: str) -> str:
    if source.suffix == ".md":
        return source.read_text("utf-8")
    if source.suffix == ".ipynb":
        # Without the step that extracts them, figures stay in the page.
        exporter = MarkdownExporter(Config(ExtractOutputPreprocessor={"enabled": False}))
        return exporter.from_filename(str(source))[0]
    language = {".yml": "yaml", "": "text"}.get(source.suffix, source.suffix[1:])
    header = "---\nsearch: {exclude: true}\nhide: [navigation, toc]\n---"
    return f"{header}\n# `{name}`\n\n`````{language}\n{source.read_text('utf-8')}\n`````\n"
