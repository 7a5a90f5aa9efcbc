import collections
import itertools

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.compaction.model import assert_bytes, expected, raw

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PAYLOADS = [*INTEGERS, *FLOATS, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.bool]


def noise(rng, shape, dtype, device="cpu"):
    """Random bits, so floats include NaNs of every payload."""
    size = int(np.prod(shape)) * dtype.itemsize
    data = rng.integers(0, 2 if dtype == torch.bool else 256, size + 16, dtype=np.uint8)
    return torch.from_numpy(data)[:size].view(dtype).view(shape).to(device)


def hard_scores(rng, shape, dtype):
    """Random bits, with many ties among the dtype's extremes."""
    if dtype.is_floating_point:
        tiny = torch.finfo(dtype).smallest_normal / 2
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.0, -1.0, tiny, -tiny]
    else:
        special = [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max - 1]
    word = INTEGERS[dtype.itemsize.bit_length() - 1]
    tied = torch.tensor(special, dtype=dtype).view(word)[rng.integers(0, len(special), shape)]
    share = torch.from_numpy(rng.random(shape) < rng.choice([0.0, 0.5, 1.0]))
    return torch.where(share, tied, noise(rng, shape, word)).view(dtype)


def disguised(rng, tensor):
    """The same values, in one of the layouts that users have."""
    kind = rng.integers(4)
    if kind == 0:
        return tensor
    if kind == 1:
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    if kind == 2:
        order = [*range(tensor.ndim)][::-1]
        return tensor.permute(order).contiguous().permute(order)
    wide = tensor.new_empty([2 * size + 1 for size in tensor.shape])
    return wide[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def check(backend, fields, scores, keep, **options):
    wanted = expected(fields, scores, keep, **options)
    kept = rc.compact_(fields, scores, keep, backend=backend.name, **options)
    assert_bytes([*fields, scores], wanted)
    assert_bytes(kept, [data[:, :keep] for data in wanted[:-1]])
    return wanted


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_agrees_with_the_model_and_a_second_call_changes_nothing(backend, dtype):
    rng = np.random.default_rng(PAYLOADS.index(dtype))
    # Triton compiles for each new layout, which on a GPU takes as long as interpreting does here.
    for _ in range(2 if backend.name == "triton" else 40):
        envs, slots = int(rng.integers(1, 4)), int(rng.choice([2, 3, 7, 33, 100, 257]))
        rows = [(), (1,), (3,), (16,), (67,), (2, 5), (3, 2, 4), (0,)]
        fields = [
            disguised(rng, noise(rng, (envs, slots, *rows[row]), PAYLOADS[kind], backend.device))
            for row, kind in rng.integers((len(rows), len(PAYLOADS)), size=(3, 2))
        ]
        scores = disguised(rng, hard_scores(rng, (envs, slots), dtype).to(backend.device))
        keep = int(rng.integers(1, slots))
        lengths = rng.integers(0, slots + 1, envs) if rng.random() < 0.3 else None
        options = {"lengths": lengths, "evicted": str(rng.choice(["tail", "discard"]))}
        wanted = check(backend, fields, scores, keep, **options)
        rc.compact_(fields, scores, keep, backend=backend.name, **options)
        assert_bytes([*fields, scores], wanted)


@pytest.mark.parametrize("evicted", ["tail", "discard"])
def test_every_payload_dtype_moves_bit_for_bit(backend, evicted):
    rng = np.random.default_rng(0)
    fields = [noise(rng, (2, 9, 3), dtype, backend.device) for dtype in PAYLOADS]
    fields.append(noise(rng, (2, 9, 2500), torch.uint8, backend.device))
    check(backend, fields, noise(rng, (2, 9), torch.float32, backend.device), 4, evicted=evicted)


def test_the_manuals_rules_on_one_lane(backend):
    scores = torch.tensor([[np.nan, 5, -0.0, -np.inf, 0.0, 7, 0.0, 6]], device=backend.device)
    rows = torch.arange(8, device=backend.device)[None]
    assert rc.compact_(rows, scores, 5, backend=backend.name).tolist() == [[5, 1, 2, 7, 4]]
    assert rows.tolist() == [[5, 1, 2, 7, 4, 0, 6, 3]]


@pytest.mark.parametrize(("envs", "slots", "keep"), [(2, 5, 0), (2, 5, 5), (0, 5, 2), (2, 0, 0)])
@pytest.mark.parametrize("contiguous", [False, True])
def test_keeping_none_or_all_moves_nothing(backend, envs, slots, keep, contiguous):
    rows = torch.randn(envs, slots, 3, device=backend.device)
    before, scores = rows.clone(), torch.randn(envs, slots, device=backend.device)
    kept = rc.compact_(rows, scores, keep, contiguous=contiguous, backend=backend.name)
    assert torch.equal(rows, before)
    assert torch.equal(kept, before[:, :keep])


@pytest.mark.parametrize("kind", ["spread", "tied", "equal", "int64", "int8"])
def test_a_lane_of_many_blocks(backend, kind):
    rng, slots = np.random.default_rng(1), 16_500 if backend.interpreted else 70_001
    values = {
        "spread": rng.normal(size=(2, slots)).astype(np.float32),
        "tied": rng.integers(-1, 2, (2, slots)).astype(np.float32),
        "equal": np.ones((2, slots), np.float16),
        "int64": rng.integers(0, 3, (2, slots)) << 40 | rng.integers(0, 2, (2, slots)),
        "int8": rng.integers(-128, 128, (2, slots), dtype=np.int8),
    }[kind]
    envs, keeps = (1, [slots - 300]) if backend.interpreted else (2, [1, 8192, 40_000, slots - 1])
    for keep, lengths in zip(keeps, itertools.cycle([None, [slots - 5, 9000]])):
        scores = torch.tensor(values[:envs], device=backend.device)
        rows = torch.arange(envs * slots, device=backend.device).view(envs, slots)
        check(backend, [rows], scores, keep, lengths=lengths)


@pytest.mark.parametrize("seed", range(4))
def test_long_lanes_that_threads_share(seed):
    rng, slots = np.random.default_rng(seed), 200_003
    outliers = np.where(rng.random((2, slots)) < 1e-4, rng.normal(size=(2, slots)), 0)
    clustered = rng.integers(-2, 2, (2, slots)) << 62 | rng.integers(3000, size=(2, slots))
    for values in (outliers, clustered, rng.random((2, slots), "f"), np.indices((2, slots))[1]):
        keep = int(rng.choice([3, slots - 3, *rng.integers(1, slots, 2)]))
        results = [values.copy(), values.copy()]
        rows = [np.indices((2, slots))[1] for _ in results]
        for name, scores, row in zip(("numba", "torch"), results, rows, strict=True):
            rc.compact_(row, scores, keep, lengths=[slots, slots // 3], backend=name)
        np.testing.assert_array_equal(*rows)


def test_thousands_of_short_lanes(fast_backend):
    rng = np.random.default_rng(2)
    rows = noise(rng, (3000, 11, 40), torch.float32, fast_backend.device)
    scores = hard_scores(rng, (3000, 11), torch.float32).to(fast_backend.device)
    check(fast_backend, [rows], scores, 6, lengths=torch.from_numpy(rng.integers(0, 12, 3000)))


@pytest.mark.parametrize("shift", [0, 1, 16, 63])
def test_large_discards_at_every_alignment(shift):
    """On a CPU these write whole cache lines past the cache, and the rest of a row through it."""
    rng, fields = np.random.default_rng(shift), []
    for width in (64, 65, 127, 128, 200, 3000):
        memory = noise(rng, (shift + 3 * 1000 * width,), torch.uint8).clone()
        fields.append(memory[shift:].view(3, 1000, width))
    scores = torch.randn(3, 1000)
    wanted = expected(fields, scores, 500, evicted="discard")
    rc.compact_(fields, scores, 500, evicted="discard")
    assert_bytes([*fields, scores], wanted)


def test_numpy_arrays_of_any_layout(backend):
    if backend.device != "cpu":
        pytest.skip("NumPy arrays live on the host")
    rng = np.random.default_rng(3)
    records = np.zeros((3, 10), [("flag", "u1"), ("value", "<f8"), ("name", "S5")])
    records["value"], records["name"] = rng.random((3, 10)), rng.integers(999, size=(3, 10))
    fields = [
        rng.random((10, 3, 4)).swapaxes(0, 1),
        rng.random((3, 10, 4, 6))[::-1, ::-1, ::-1, ::-2],
        np.asfortranarray(rng.random((3, 10, 2))),
        rng.random((3, 10)).astype(">f4"),
        records["value"],
        records["name"],
        torch.randn(3, 10),
    ]
    check(backend, fields, rng.normal(size=(10, 3))[::-1].T, 4)


def test_the_result_has_the_same_structure_and_is_views():
    Pair = collections.namedtuple("Pair", "left right")
    a, b, c = torch.rand(2, 6, 3), np.zeros((2, 6)), torch.rand(2, 6)
    kept = rc.compact_({"x": [a], "y": Pair(b, (c,))}, torch.rand(2, 6, 1), 4)
    assert kept["x"][0].shape == (2, 4, 3)
    assert kept["x"][0].data_ptr() == a.data_ptr()
    assert np.shares_memory(kept["y"].left, b)
    assert type(kept["x"]) is list
    assert type(kept["y"].right) is tuple


@pytest.mark.parametrize("contiguous", [False, True])
def test_nested_tensordicts(contiguous):
    TensorDict = pytest.importorskip("tensordict").TensorDict
    scores = torch.tensor([[1.0, 3, 2], [6, 4, 5]])
    data = TensorDict({"next": {"obs": 10 * scores[..., None]}, "error": scores}, [2, 3])
    kept = rc.compact_(data, data["error"], 2, contiguous=contiguous)
    assert kept.batch_size == kept["next"].batch_size == (2, 2)
    assert kept["error"].tolist() == [[2, 3], [6, 5]]
    assert kept["next", "obs"].tolist() == [[[20], [30]], [[60], [50]]]


@pytest.mark.parametrize("evicted", ["tail", "discard"])
def test_what_is_passed_twice_moves_once(backend, evicted):
    rows, scores = torch.randn(2, 9, 3), torch.randn(2, 9)
    rows, scores = rows.to(backend.device), scores.to(backend.device)
    wanted = expected([rows], scores, 4, evicted=evicted)
    again = [rows, rows.view(2, 9, 1, 3), scores, scores[..., None]]
    rc.compact_(again, scores, 4, evicted=evicted, backend=backend.name)
    assert_bytes([rows, scores], wanted)


def test_columns_of_one_packed_tensor(backend):
    packed = torch.randn(2, 9, 8, device=backend.device)
    untouched = packed[..., 6].clone()
    check(backend, [packed[..., :4], packed[..., 4:6]], packed[..., 7], 4)
    assert torch.equal(packed[..., 6], untouched)


def test_lengths_in_any_form_are_left_alone(backend):
    on_device = torch.tensor([7, 3], device=backend.device)
    forms = [on_device, on_device.int(), on_device.repeat_interleave(2)[::2], np.array([[7], [3]])]
    for lengths in forms:
        scores = torch.arange(18.0, device=backend.device).view(2, 9)
        rc.compact_((), scores, 2, lengths=lengths, backend=backend.name)
        assert scores[:, :2].tolist() == [[5, 6], [11, 10]]
        assert lengths.reshape(-1).tolist() == [7, 3]


@pytest.mark.parametrize("staging", [16, 200, 1 << 21])
@pytest.mark.parametrize("keep", [1, 9, 19])
def test_contiguous_slides_the_lanes_together(fast_backend, monkeypatch, staging, keep):
    monkeypatch.setattr("replaycompact.compaction.compact.STAGING_BYTES", staging)
    rng, device = np.random.default_rng(keep), fast_backend.device
    fields = [
        noise(rng, (24, 20, 3), torch.float32, device)[1:],
        torch.rand(23, 20).to(device) > 0.5,
    ]
    fields += [rng.random((23, 20, 2))] * (device == "cpu")
    scores = torch.randn(23, 20, device=device)
    wanted = expected(fields, scores, keep)
    kept = rc.compact_(fields * 2, scores, keep, contiguous=True, backend=fast_backend.name)
    assert_bytes(kept, [data[:, :keep] for data in wanted[:-1]] * 2)
    assert_bytes([scores], wanted[-1:])
    assert kept[0].view(-1, 3).data_ptr() == fields[0].data_ptr()
    assert kept[1].is_contiguous()


@pytest.mark.parametrize(("envs", "slots"), [(1, 17_000), (3, 2), (2, 301)])
def test_a_workspace_is_small_reused_and_never_read_stale(backend, envs, slots):
    workspace, held = rc.Workspace(), set()
    for keep in (slots - 1, max(slots // 200, 1)):
        rows = torch.randn(envs, slots, 2, device=backend.device)
        scores = torch.randn(envs, slots, device=backend.device)
        wanted = expected([rows], scores, keep)
        rc.compact_(rows, scores, keep, workspace=workspace, backend=backend.name)
        assert_bytes([rows, scores], wanted)
        held.add(tuple(buffer.fill_(-12345).data_ptr() for buffer in workspace._buffers.values()))
    assert len(held) == 1
    assert 0 < workspace.nbytes <= 8 * envs * slots


def test_a_graph_that_saved_a_target_notices_the_move():
    rows, weight = torch.randn(1, 4), torch.ones(1, 4, requires_grad=True)
    loss = (rows * weight).sum()
    rc.compact_(rows, torch.arange(4.0)[None], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_beyond_two_gigabytes(backend):
    rows = torch.empty(2**31 + 64, dtype=torch.uint8, device=backend.device)
    rows = rows.as_strided((1, 3, 16), (0, 2**30 + 16, 1))
    rows.copy_(torch.arange(48).view(1, 3, 16))
    scores = torch.tensor([[0, 1, 2]], device=backend.device)
    rc.compact_(rows, scores, 1, backend=backend.name)
    assert raw(rows)[0, :, 0].tolist() == [32, 16, 0]


@pytest.mark.slow
def test_one_lane_of_forty_million_rows(fast_backend):
    slots, keep = 40_000_000, 30_000_000
    scores = torch.randperm(slots, dtype=torch.int32, device=fast_backend.device)[None]
    rows = scores.long() * 3
    rc.compact_(rows, scores, keep, backend=fast_backend.name)
    assert scores[:, :keep].min() == slots - keep == scores[:, keep:].max() + 1
    assert scores.sum() == slots * (slots - 1) // 2
    assert torch.equal(rows, scores.long() * 3)
