"""The report: a table of verdicts, and then each stage's command and output."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from .running import Outcome


def write(path: Path, title: str, notes: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    lines = [f"# {title}", ""]
    for note in notes:
        lines += [note, ""]
    lines += ["| stage | verdict | seconds | detail |", "|---|---|---|---|"]
    for stage, verdict, detail, seconds, _ in outcomes:
        took = "" if seconds is None else f"{seconds:.0f}"
        cell = detail[:200].replace("|", r"\|")
        lines.append(f"| {stage.name} | {verdict} | {took} | {cell} |")
    for stage, _, _, seconds, output in outcomes:
        if seconds is not None:
            settings = [f"{name}={value}" for name, value in stage.environment]
            command = shlex.join([*settings, *stage.command])
            lines += ["", f"## {stage.name}", "", "```", f"$ {command}", output.rstrip(), "```"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
