import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SOURCES = "".join(p.read_text() for p in (ROOT / "replaycompact/kernels/on_triton").glob("*.py"))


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
    # A tile of 32 states of 256 bytes, over the threads of four warps, 16 bytes at a time.
    least = 32 * 256 // (4 * (64 if target == "gfx942" else 32)) // 16
    for kernel in built[: report["usual"]]:
        if kernel["name"] in ("_move", "_write", "_gather", "_keep", "_stack"):
            assert min(kernel["wide_loads"], kernel["wide_stores"]) >= least, kernel
        if kernel["name"] == "_compare":
            assert kernel["wide_loads"] >= 2 * least, kernel
        if kernel["name"] in ("_move", "_compare", "_keep", "_stack"):
            assert kernel["spilled"] == 0
