"""Run or resume the study of which rows to keep, and print and plot what has run."""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic

import torch

from . import own, phases, plots, report, results
from .cohort import Cohort
from .processes import cores
from .schedule import Schedule, pace
from .tasks import TASKS

OWN_RESULTS = Path("runs", "study")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        help="save here, and skip the runs that are here already (default: "
        f"benchmarks/results/study, or {OWN_RESULTS} with --task)",
    )
    add("--phase", action="append", choices=phases.STUDY, help="only this one; may be repeated")
    add("--seeds", type=int, help="for each arm, in place of the phase's own number")
    add("--minutes", type=float, help="start no cohort that is predicted to end after this")
    add(
        "--device", choices=["cuda", "cpu"], help="for the networks (default: cuda if there is one)"
    )
    add("--at-once", type=int, help="cohorts (default: 4 on cuda, and one a core on the CPU)")
    add("--no-graphs", action="store_true", help="do without CUDA graphs")
    add("--held", action="store_true", help="also print what each arm's buffers held")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--small", action="store_true", help="rehearse both agents, in seconds")
    add("--plan", action="store_true", help="only print what is left, with predicted times")
    add("--report", action="store_true", help="only print and plot")
    add = parser.add_argument_group("your own comparison with the rings").add_argument
    add("--task", help="a Gymnasium id, my_module:MyEnv-v0, or MinAtar/breakout")
    add("--rows", type=int, help="the buffer's capacity")
    add("--steps", type=int, help="in a run (default: 20 times the rows, and at least 50,000)")
    add(
        "--policy",
        action="append",
        metavar="MODULE:NAME",
        help="an rc.Retention, or what makes one; may be repeated. Saved runs go by this name, so "
        "use a new folder after changing its code (default: the library's own)",
    )
    return parser


def _check(options: argparse.Namespace) -> None:
    for name in "seeds", "minutes", "at_once":
        if (value := getattr(options, name)) is not None and not value > 0:
            raise ValueError(f"--{name.replace('_', '-')} is {value}. Pass a number above 0.")
    if (options.seeds or 0) > phases.MAX_SEEDS:
        raise ValueError(f"--seeds is {options.seeds}. Pass at most {phases.MAX_SEEDS}.")
    if options.task is None:
        if given := [
            name for name in ("rows", "steps", "policy") if vars(options)[name] is not None
        ]:
            raise ValueError(f"--{given[0]} is for a task of your own. Pass --task too.")
    elif options.rows is None:
        raise ValueError("--task needs the buffer's capacity. Pass --rows too.")
    elif options.phase or options.small:
        raise ValueError("--task has no phases and no rehearsal. Leave out --phase and --small.")
    if options.device == "cuda" and not (options.plan or torch.cuda.is_available()):
        raise ValueError("--device is cuda, but torch finds no GPU. Pass --device cpu.")


def _own(options: argparse.Namespace) -> Cohort:
    policies = {spec: own.policy(spec) for spec in options.policy or ()} or own.library_default()
    task = own.task(options.task, options.rows, options.steps)
    return phases.own(task, options.rows, policies, options.seeds)


def _run(options: argparse.Namespace, folder: Path) -> bool:
    """Whether all that was asked for is done."""
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    tasks = phases.rehearsal() if options.small else TASKS
    names = options.phase or (("sizing", "choosing") if options.small else phases.STUDY)
    schedule = Schedule(
        folder,
        device,
        at_once=options.at_once or (4 if device == "cuda" else cores()),
        graphs=not options.no_graphs,
        deadline=monotonic() + 60 * (options.minutes or math.inf),
    )
    with closing(schedule):
        for phase in ["own"] if options.task else [each for each in phases.STUDY if each in names]:
            whole = True
            if not options.report:
                seeds = options.seeds or (1 if options.small else None)
                planned = (
                    [_own(options)] if options.task else phases.plan(phase, folder, seeds, tasks)
                )
                left = [phases.remaining(cohort, folder, phase) for cohort in planned]
                runs = sum(len(cohort.runs) for cohort in left)
                seconds = sum(cohort.work for cohort in left) / pace(folder, device)
                print(f"{phase}: {runs} runs left, about {seconds:,.0f} s on {device}.", flush=True)
                if options.plan:
                    continue
                whole = schedule.run(phase, left)
            print(f"\n{report.summary(folder, phase, tasks, held=options.held)}\n", flush=True)
            if trials := results.load(folder, phase):
                plots.curves(trials).savefig(folder / f"{phase}.png", dpi=80)
                tables = report.summary(folder, phase, tasks, held=True)
                (folder / f"{phase}.md").write_text(f"{tables}\n\n![Curves]({phase}.png)\n")
            if not whole:
                return False
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        usual = Path(scratch) if options.small else OWN_RESULTS if options.task else results.RESULTS
        try:
            _check(options)
            whole = _run(options, options.folder or usual)
        except (ValueError, phases.NotReady) as error:
            parser.exit(2, f"{error}\n")
    if not whole:
        sys.exit("Some runs are missing. The same command resumes them.")


if __name__ == "__main__":
    main()
