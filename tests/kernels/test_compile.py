import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import triton_or_skip

triton_or_skip()

ROOT = Path(__file__).parents[2]
SOURCES = "".join(
    p.read_text()
    for p in ROOT.glob("replaycompact/**/*.py")
    if "on_triton" in str(p.relative_to(ROOT))
)


RARER = [pytest.param(target, marks=pytest.mark.slow) for target in ("sm_80", "sm_120")]


@pytest.mark.parametrize("target", ["sm_90", "gfx942", *RARER])
def test_every_kernel_compiles_once_and_moves_rows_in_128_bits(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", target]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)

    built = report["kernels"]
    assert {kernel["name"] for kernel in built} == set(re.findall(r"@Kernel\ndef (\w+)", SOURCES))
    assert report["recompiled"] == []
    # A tile of 32 rows, over the threads of four warps, 16 bytes at a time.
    threads = 4 * (64 if target == "gfx942" else 32)
    state, action = (32 * size // threads // 16 for size in (256, 64))
    usual = built[: report["usual"]]

    def copies(name):
        return [min(kernel["wide_in_rows"]) for kernel in usual if kernel["name"] == name]

    # Each column counts: those that an exchange moves, those of a copy, and a store's whole rows.
    assert copies("_move") == [2 * (state + action), state + action, state]
    assert set(copies("_write")) == set(copies("_gather")) == {2 * state + action}
    assert set(copies("_sample")) == {state}  # twice the threads, which leaves no action 16 bytes
    for kernel in usual:
        name = kernel["name"]
        if name in ("_keep", "_stack"):
            assert min(kernel["wide"]) >= state, kernel
        if name == "_compare":
            assert kernel["wide"][0] >= 2 * state, kernel
        # ptxas may spill a word or two by choice, so that more programs fit on a multiprocessor.
        copies_only = name in ("_move", "_compare", "_keep", "_stack")
        assert kernel["spilled"] <= (0 if copies_only else 16), kernel
