import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_torchrls_own_storage_tests_pass_on_ours():
    pytest.importorskip("torchrl")
    if "TORCHRL_CHECKOUT" not in os.environ:
        pytest.skip("set TORCHRL_CHECKOUT to a clone of pytorch/rl")
    script = Path(__file__).with_name("upstream.py")
    command = [sys.executable, script, os.environ["TORCHRL_CHECKOUT"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 221
    assert "built no storage of ours" not in done.stdout
