"""Run the comparisons, and print each figure beside its target."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import torch

from .harness import Report
from .harness.machine import describe, in_words

_HERE = Path(__file__).parent
_LEGEND = "Times are medians, with the quartiles in brackets."


def comparisons() -> list[str]:
    modules = pkgutil.iter_modules([str(_HERE)])
    return sorted(m.name for m in modules if not m.ispkg and not m.name.startswith("_"))


def measure(name: str, device: torch.device, small: bool) -> Report:
    report = Report(name, device, small=small)
    print(f"\n{name}", flush=True)
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing in ("", "benchmarks", "replaycompact") or report.installed(missing):
            raise
    else:
        module.run(report)
    return report


def summarize(reports: Sequence[Report]) -> None:
    figures = [
        (f"{report.name}: {case}: {name}", figure)
        for report in reports
        for case, figures in report.figures.items()
        for name, figure in figures.items()
    ]
    if not figures:
        return
    judged = [(label, figure) for label, figure in figures if figure.target is not None]
    missed = [f"  {label}: {figure}" for label, figure in judged if not figure.met]
    met = f"{len(judged) - len(missed)} of {len(judged)} targets met" if judged else "no targets"
    print(f"\n{len(figures)} figure{'s' * (len(figures) > 1)}, {met}.", *missed, sep="\n")


def show(names: Sequence[str], results: Path) -> None:
    print(_LEGEND)
    for name in names:
        paths = sorted(results.glob(f"*/{name}.json"))
        for path in paths:
            Report.show(path)
        if not paths:
            print(f"\n{name} has no saved JSON.")


def main(arguments: Sequence[str] | None = None) -> None:
    known = comparisons()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--small", action="store_true", help="a quick check, with no targets")
    parser.add_argument("--device", help="the GPU by default, if there is one")
    parser.add_argument(
        "--save",
        nargs="?",
        type=Path,
        const=_HERE / "results",
        metavar="FOLDER",
        help="write FOLDER/<device>/<name>.json; FOLDER is benchmarks/results by default",
    )
    parser.add_argument(
        "--show", action="store_true", help="print what is in benchmarks/results, and run nothing"
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no comparison {unknown[0]!r}. Choose from {', '.join(known)}.")
    results = (_HERE / "results").resolve()
    if options.show:
        if options.small or options.save or options.device:
            parser.error("--show prints saved results. Leave out --small, --save and --device.")
        return show(options.names or known, results)
    if options.small and options.save and options.save.resolve().is_relative_to(results):
        parser.error("--small may not add to or overwrite the results. Give --save another folder.")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if options.device not in (devices := ["cpu", *(["cuda"] if gpus else []), *gpus]):
        parser.error(f"--device is {options.device!r}. This machine has {', '.join(devices)}.")

    device = torch.device(options.device)
    print(in_words(describe(device)), _LEGEND, sep="\n")
    reports = []
    for name in options.names or known:
        reports.append(report := measure(name, device, options.small))
        if options.save and (report.timings or report.figures):
            report.save(options.save)
    summarize(reports)


if __name__ == "__main__":
    main()
