import pytest
import torch

import replaycompact as rc
from tests.conftest import BACKENDS
from tests.kernels.test_triton import watched
from tests.sequences.model import make


@pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.name == "triton"], ids="-".join, indirect=True
)
@pytest.mark.parametrize(("slots", "retention"), [(8, rc.KeepTop()), (2, rc.KeepNewest())])
def test_an_add_is_four_launches_with_no_wait_and_no_allocation(backend, slots, retention):
    buffer = make(backend, 2 * slots, 2, 1, num_envs=2, retention=retention)
    obs = torch.rand(2, device=backend.device)
    step, flag = (obs, obs, obs, obs, obs > 2), obs < 2
    buffer.add(*step, state=obs)
    buffer._intake.collector._host = None  # as on a GPU, where even the first step launches a write
    buffer.add(*step, state=obs, mask=~flag)
    with watched(backend) as watch:
        for _ in range(2):
            buffer.add(*step, state=obs, mask=flag)
    assert watch.launches == ["_advance", "_copy_step", "_write", "_refresh"] * 2
    assert (watch.faults, len(buffer)) == ([], 4)
