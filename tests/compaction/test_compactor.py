import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.integrations import CleanRLReplayBufferInplaceHook
from tests.compaction.model import assert_bytes, expected


def five(device="cpu", lead=(3, 12)):
    torch.manual_seed(0)
    arrays = [torch.randn(*lead, *row) for row in [(4,), (2,), (), (4,)]]
    arrays += [torch.rand(*lead, 1) < 0.5, torch.randn(lead)]
    *fields, errors = (array.to(device) for array in arrays)
    return fields, errors


def by_compactor(backend, fields, errors, **options):
    compactor = rc.InplacePERCompactor(state_dim=4, action_dim=2, backend=backend.name, **options)
    return compactor.compact(*fields, td_errors=errors, capacity=5)


def by_hook(backend, fields, errors, **options):
    return CleanRLReplayBufferInplaceHook(4, 2, 5, backend=backend.name, **options)(*fields, errors)


@pytest.mark.parametrize("run", [by_compactor, by_hook])
def test_ranks_by_magnitude_moves_the_errors_and_loses_nothing(backend, run):
    fields, errors = five(backend.device)
    errors[0, :3] = torch.tensor([np.nan, -np.inf, -0.0])
    wanted = expected(fields, errors, 5, magnitude=True)
    kept = run(backend, fields, errors)
    assert_bytes([*fields, errors], wanted)
    assert_bytes(kept, [data[:, :5] for data in wanted[:5]])


@pytest.mark.parametrize("run", [by_compactor, by_hook])
def test_time_major_arrays(backend, run):
    fields, errors = five(backend.device, lead=(12, 3))
    if backend.device == "cpu":
        fields, errors = [field.numpy() for field in fields], errors.double().numpy()
    lanes = [array.swapaxes(0, 1) for array in (*fields, errors)]
    wanted = expected(lanes[:5], lanes[5], 5, magnitude=True)
    kept = run(backend, fields, errors, time_major=True)
    assert_bytes(lanes, wanted)
    assert_bytes([array.swapaxes(0, 1) for array in kept], [data[:, :5] for data in wanted[:5]])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_the_most_negative_integer_has_the_largest_magnitude(backend, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    errors = torch.tensor([[0, 3, -4, high, low]], dtype=dtype, device=backend.device)
    fields = [torch.zeros(1, 5, device=backend.device) for _ in range(5)]
    compactor = rc.InplacePERCompactor(1, 1, backend=backend.name)
    compactor.compact(*fields, errors, 3)
    assert errors.tolist() == [[high, low, -4, 0, 3]]
    compactor.compact(*fields, errors, 1)
    assert errors[0, 0] == low


@pytest.mark.parametrize("time_major", [False, True])
def test_contiguous_results_can_be_viewed_flat(time_major):
    fields, errors = five(lead=(12, 12))
    lanes = [array.swapaxes(0, int(time_major)) for array in (*fields, errors)]
    wanted = expected(lanes[:5], lanes[5], 5, magnitude=True)
    compactor = rc.InplacePERCompactor(4, 2)
    kept = compactor.compact(*fields, errors, 5, contiguous=True, time_major=time_major)
    assert kept[0].view(-1, 4).shape == (60, 4)
    assert_bytes([a.swapaxes(0, int(time_major)) for a in kept], [d[:, :5] for d in wanted[:5]])


@pytest.mark.parametrize(
    ("dims", "capacity", "slots", "message"),
    [
        ((5, 2), 5, 12, r"states has shape \[3, 12, 4\].*5 value.*state_dim"),
        ((4, 1), 5, 12, r"actions has shape \[3, 12, 2\].*action_dim"),
        ((4, 2), 13, 12, "capacity is 13. Pass a number from 0 to 12"),
        ((4, 2), 5, 11, r"td_errors has shape \[3, 11\], but states has \[3, 12, 4\]"),
    ],
)
def test_errors_use_the_callers_names(dims, capacity, slots, message):
    fields, errors = five()
    with pytest.raises(ValueError, match=message):
        CleanRLReplayBufferInplaceHook(*dims, capacity)(*fields, errors[:, :slots])
    assert all(map(torch.equal, fields, five()[0]))
