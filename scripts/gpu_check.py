"""Check the library on this machine's GPU and measure it, most valuable stages first."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

if not __package__:  # run as a file, perhaps in a clone that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.gpu import report
from scripts.gpu.running import LATE, NOT_RUN, Outcome, run
from scripts.gpu.stages import Stage, plan

SMALL = (
    "This is a rehearsal of the check itself, with few tests and tiny benchmarks. "
    "Its figures are not results."
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STAGE", help="all by default")
    parser.add_argument("--list", action="store_true", help="name the stages, and run none")
    parser.add_argument("--small", action="store_true", help=SMALL)
    parser.add_argument("--report", type=Path, help="gpu-report.md, or gpu-report-small.md")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time allowed in all")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the benchmarks' results")
    options = parser.parse_intermixed_args(arguments)
    if options.small and options.save:
        parser.error("--small gives no results to keep. Leave out --save.")
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes is {options.minutes}. Pass a number above 0.")
    known = {stage.name: stage for stage in plan(small=options.small, save=options.save)}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no stage {unknown[0]!r}. Choose from {', '.join(known)}.")
    options.stages = [known[name] for name in dict.fromkeys(options.names or known)]
    options.report = options.report or Path(f"gpu-report{'-small' * options.small}.md")
    return options


def run_all(
    stages: Sequence[Stage], seconds: float, record: Callable[[list[Outcome]], None]
) -> list[Outcome]:
    """Run the stages in turn. `record` hears of each start, in case the machine goes away."""
    deadline = time.monotonic() + seconds
    outcomes = [
        Outcome(stage, NOT_RUN, f"it needs {stage.lacks}" if stage.lacks else "it was not reached")
        for stage in stages
    ]
    runnable = [stage for stage in stages if not stage.lacks]
    for number, stage in enumerate(stages):
        left = deadline - time.monotonic()
        if stage in runnable and left > 0:
            outcomes[number] = Outcome(stage, "UNFINISHED", "the check was in this stage")
            record(outcomes)
            # One that hangs must leave time for those after it.
            outcomes[number] = run(stage, left if stage is runnable[-1] else min(left, seconds / 2))
        print(f"{stage.name}: {outcomes[number].verdict} ({outcomes[number].detail})", flush=True)
    return outcomes


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if options.list:
        for stage in options.stages:
            lacks = f" (needs {stage.lacks})" if stage.lacks else ""
            print(f"{stage.name:<14} {stage.purpose}{lacks}")
        return
    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.")

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    title, notes = (f"Small run on {machine}", [SMALL]) if options.small else (machine, [])
    print(title, *notes, sep="\n", flush=True)

    def record(outcomes: list[Outcome]) -> None:
        report.write(options.report, title, notes, outcomes)

    outcomes = run_all(options.stages, 60 * options.minutes, record)
    possible = [outcome for outcome in outcomes if not outcome.stage.lacks]
    if rest := [
        outcome.stage.name
        for outcome in possible
        if outcome.verdict == LATE or (outcome.verdict == NOT_RUN and outcome.seconds is None)
    ]:
        notes.append(f"Time ran out. Run these stages next, with a new --report: {' '.join(rest)}")
        print(notes[-1])
    record(outcomes)
    good = sum(outcome.succeeded for outcome in outcomes)
    print(f"{good} of {len(outcomes)} stages succeeded. The report is {options.report}.")
    # A machine may lack a framework, unless its stage was asked for by name.
    due = outcomes if options.names else possible
    sys.exit(0 if good and all(outcome.succeeded for outcome in due) else 1)


if __name__ == "__main__":
    # A stage has its own process group, so only an exception here passes the stop on to it.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    main()
