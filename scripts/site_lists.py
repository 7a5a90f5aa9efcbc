"""An MkDocs hook that lets the pages keep their lists as GitHub reads them.

Python-Markdown wants a blank line before a list, and four spaces before the rest of an item.
"""

from __future__ import annotations


def on_page_markdown(markdown: str, **_: object) -> str:
    lines, fenced, in_item, follows_item = [], False, False, False
    for line in markdown.split("\n"):
        fenced ^= line.startswith("```")
        if line.startswith("- ") and not fenced:
            if not follows_item:
                lines.append("")
            in_item = follows_item = True
        elif line.startswith("  ") and in_item:
            line = "  " + line
        else:
            in_item, follows_item = in_item and not line, False
        lines.append(line)
    return "\n".join(lines)
