"""Train agents on each kind of buffer and compare them, or print the committed comparison."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from . import statistics, study


def summary(results: study.Results) -> str:
    parts = []
    for title, names in [("Choosing", study.CHOOSING), ("Confirming", study.CONFIRMING)]:
        if trials := [name for name in names if name in results]:
            parts += [f"{title}: scores", statistics.table(results, trials)]
            parts += [f"{title}: less the {study.RING}'s"]
            parts += [statistics.table(results, trials, less=study.RING)]
    return "\n\n".join([*parts, f"The rule chooses {statistics.choose(results)}."])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="train, saving here and skipping what is here already; without it, only print",
    )
    parser.add_argument("--small", action="store_true", help="a check that takes seconds")
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    options = parser.parse_args(arguments)
    if options.folder is not None:
        study.rerun(options.folder, torch.device(options.device), small=options.small)
    elif options.small:
        parser.error("--small trains, so it needs a folder for its results.")
    print(summary(study.load(options.folder or study.RESULTS)))


if __name__ == "__main__":
    main()
