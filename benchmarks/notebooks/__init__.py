"""What the notebooks measure and draw. `python -m benchmarks.notebooks` executes them in place."""

from __future__ import annotations

import logging
import os
import warnings

import torch

from ..harness import Report
from ..harness.machine import describe, in_words

SMALL = "REPLAYCOMPACT_SMALL"


def start(name: str) -> Report:
    """Choose the device and the sizes, and say what the notebook's figures come from."""
    # The peers import tqdm and Ray, which ask for widgets that nothing here would show.
    warnings.filterwarnings("ignore", "IProgress not found")
    logging.getLogger("ray.widgets.util").addFilter(lambda _: False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    report = Report(name, device, small=os.environ.get(SMALL) == "1")
    print(in_words(describe(report.device)))
    if report.small:
        print(f"{SMALL} is 1: these sizes check the notebook, and their figures mean nothing.")
    return report
