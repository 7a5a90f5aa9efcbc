"""Running one stage, so that its crash, hang or lack of memory costs no other."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from .stages import Stage

ROOT = Path(__file__).parents[2]
FAILED, LATE, NOT_RUN = "FAILED", "OUT OF TIME", "not run"


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    detail: str = ""
    seconds: float | None = None  # None if it never started
    output: str = ""

    @property
    def succeeded(self) -> bool:
        return self.verdict == self.stage.success


def run(stage: Stage, limit: float) -> Outcome:
    """A stage that takes over `limit` seconds is stopped, and keeps its output."""
    began = time.monotonic()
    with tempfile.TemporaryFile() as log:
        try:
            status = _status(stage, log, limit)
        except OSError as error:
            return Outcome(stage, FAILED, f"it could not start: {error}")
        log.seek(0)
        output = log.read().decode(errors="replace")
    return Outcome(stage, *_judged(stage, status, output), time.monotonic() - began, output)


def _status(stage: Stage, log: IO[bytes], limit: float) -> int | None:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **dict(stage.environment)}
    environment.pop("TRITON_INTERPRET", None)
    process = subprocess.Popen(
        stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
    )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # After a crash too: workers that are left would hold the GPU while the next stage is timed.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _judged(stage: Stage, status: int | None, output: str) -> tuple[str, str]:
    """The verdict, and the line that best explains it."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if status is None:
        return LATE, "it was stopped"
    if status < 0:
        return FAILED, f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    if status:
        return FAILED, lines[-1] if lines else f"its exit status was {status}"
    if evidence := [line for line in lines if re.search(stage.evidence, line)]:
        return stage.success, evidence[-1]
    return NOT_RUN, "it skipped all of its work"
