import copy

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.conftest import BACKENDS


def history_on(backend, length, envs):
    return rc.HistoryBuffer(length, envs, backend.device, backend=backend.name)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)


def test_the_first_frame_fills_and_later_ones_push_out_the_oldest(backend):
    history = history_on(backend, 3, 2)
    history.append(column(1, 10))
    assert history.window().tolist() == [[1, 1, 1], [10, 10, 10]]
    for step in (2, 3, 4):
        history.append(column(step, 10 * step))
    assert history.window().tolist() == [[2, 3, 4], [20, 30, 40]]
    assert history.at([0, 2]).tolist() == [4, 20]
    assert history.at(1).tolist() == [3, 30]

    history.reset([1])
    assert history.window().tolist() == [[2, 3, 4], [0, 0, 0]]
    assert history.lengths.tolist() == [3, 0]
    history.append(column(5, 50))
    history.append(column(6, 60), mask=[False, True])
    assert history.window().tolist() == [[3, 4, 5], [50, 50, 60]]
    assert history.lengths.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("length", "envs", "row", "dtype"),
    [
        (12, 70, (6,), torch.float32),
        (1, 3, (5,), torch.bfloat16),
        (4, 5, (), torch.bool),
        (2, 1, (), torch.float64),
        (3, 2, (19, 19, 3), torch.uint8),
        (5, 4, (3,), torch.uint16),
    ],
)
def test_random_calls_match_lists_bit_for_bit(backend, length, envs, row, dtype):
    rng, history = np.random.default_rng(0), history_on(backend, length, envs)
    size, model = int(np.prod(row)) * dtype.itemsize, [[] for _ in range(envs)]

    def raw(tensor, *lead):
        return tensor.cpu().view(-1).view(torch.uint8).view(*lead, size).numpy()

    for step in range(8 if backend.interpreted else 40):
        if step % 3 == 2:
            ended = rng.random(envs) < 0.3
            history.reset(ended if step % 2 else np.flatnonzero(ended))
            model = [[] if end else frames for end, frames in zip(ended, model, strict=True)]
        data = rng.integers(2 if dtype is torch.bool else 256, size=(envs, size), dtype="u1")
        mask = rng.random(envs) < 0.7 if step % 2 else None
        history.append(torch.from_numpy(data).view(dtype).view(envs, *row), mask=mask)
        for env in range(envs) if mask is None else np.flatnonzero(mask):
            model[env].append(data[env])

        padded = [(f[:1] or [np.zeros(size, "u1")]) * length + f for f in model]
        window, lags = np.array([f[-length:] for f in padded]), rng.integers(length, size=envs)
        assert np.array_equal(raw(history.window(), envs, length), window)
        assert np.array_equal(raw(history.at(lags), envs), window[np.arange(envs), -1 - lags])
        assert history.lengths.tolist() == [min(len(frames), length) for frames in model]


def test_threads_do_not_spill_into_each_others_envs():
    before, frames = torch.get_num_threads(), torch.randn(14, 4099, 7)
    torch.set_num_threads(2)
    try:
        history = rc.HistoryBuffer(12, 4099)
        for frame in frames:
            history.append(frame)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(history.window(), frames[2:].transpose(0, 1))


@pytest.mark.parametrize(
    "chosen",
    [
        [1, 3],
        slice(1, None, 2),
        np.array([3, 1], "i4"),
        torch.tensor([[1], [3]]),
        [False, True, False, True],
        torch.tensor([[0.0], [1.0], [0.0], [1.0]]),
        torch.tensor([0, 1, 0, 1], dtype=torch.uint8),
        torch.tensor([0, 1, 1, 1, 0, 1, 1, 1]).bool()[::2],
    ],
    ids=str,
)
def test_every_way_to_name_envs(chosen):
    history, delay = rc.HistoryBuffer(2, 4), rc.DelayBuffer(3, 4)
    history.append(torch.ones(4))
    history.reset([])
    history.reset(chosen)
    assert history.window()[:, 0].tolist() == [1, 0, 1, 0]
    delay.set_delays(2, mask_or_ids=chosen)
    assert delay.delays.tolist() == [0, 2, 0, 2]


def test_an_integer_mask_is_refused_where_its_values_cannot_be_read():
    """A compiled call takes the branch that a GPU does."""
    torch.compiler.reset()
    history = rc.HistoryBuffer(1, 4)
    history.append(torch.ones(4))
    reset = torch.compile(history.reset, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"Pass mask_or_ids\.bool\(\)"):
        reset(torch.tensor([0, 0, 0, 1]))
    assert history.lengths.tolist() == [1] * 4
    reset(torch.tensor([3, 0, 2, 1]))
    assert history.lengths.tolist() == [0] * 4


def test_frames_as_users_have_them(backend):
    wide, history = torch.randn(3, 8, device=backend.device), history_on(backend, 6, 3)
    given = [
        wide[:, 1:3],
        wide[:, ::4],
        wide[:1, :2].expand(3, 2),
        wide[:, :2].double().cpu().numpy(),
        wide[:, 2:4].clone().requires_grad_(),
    ]
    with torch.inference_mode():
        history.append(given[0])
    for data in given[1:]:
        history.append(data)
    history.append(history.window()[:, 2])
    wanted = [torch.as_tensor(data).detach().to(wide) for data in (*given, given[1])]
    assert torch.equal(history.window(), torch.stack(wanted, 1))
    assert not history.window().requires_grad


def test_only_the_window_and_lengths_alias():
    history, frame = rc.HistoryBuffer(2, 1), column(1)
    history.append(frame)
    window, lengths, newest, out = history.window(), history.lengths, history.at(0), column(0)
    history.append(frame.add_(1))
    frame.zero_()
    assert (window.tolist(), lengths.tolist(), newest.tolist()) == ([[1, 2]], [2], [1])
    assert window.is_contiguous()
    assert (history.at(0) - history.at(1)).tolist() == [1]
    assert history.at(0, out=out) is out
    assert out.tolist() == [2]

    twin = copy.deepcopy(history)
    twin.append(column(3))
    assert (twin.window().tolist(), window.tolist()) == ([[2, 3]], [[1, 2]])


def test_a_backward_pass_through_an_outdated_window_fails():
    history, weight = rc.HistoryBuffer(2, 1), torch.ones(2, requires_grad=True)
    history.append(column(1))
    loss = (weight * history.window()).sum()
    history.append(column(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_env_gets_its_own_delay_and_nothing_from_before_its_reset(backend):
    delay = rc.DelayBuffer(2, 3, backend.device, backend=backend.name)
    assert delay.step(column(1, 1, 1)).tolist() == [1, 1, 1]
    delay.set_delays([0, 1, 2])
    seen = [delay.step(column(step, step, step)).tolist() for step in (2, 3, 4)]
    assert seen == [[2, 1, 1], [3, 2, 1], [4, 3, 2]]
    delay.reset([2])
    delay.set_delays([0, 2], mask_or_ids=[1, 0])
    assert delay.step(column(5, 5, 5)).tolist() == [3, 5, 5]
    delay.set_delays([1, 1, 1], mask_or_ids=[True, False, False])
    data = column(6, 6, 6).to(backend.device)
    assert delay.step(data, out=data).tolist() == [5, 6, 5]
    assert delay.delays.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, d: rc.HistoryBuffer(0, 4), "length is 0"),
        (lambda h, d: rc.DelayBuffer(-1, 4), "max_delay is -1"),
        (lambda h, d: rc.HistoryBuffer(2, 4).window(), "Append a frame first"),
        (lambda h, d: rc.HistoryBuffer(2, 4).append(torch.ones(3, 2)), r"Pass \[4, 2\]"),
        (lambda h, d: h.append(torch.ones(4, 3).long()), r"data has shape \[4, 3\]"),
        (lambda h, d: h.append(torch.ones(4, 2)), "data has dtype torch.float32"),
        (lambda h, d: h.append({"policy": 1}), "data is a dict"),
        (lambda h, d: h.append(torch.ones(4, 2).long(), mask=[0, 2, 0, 0]), "mask holds 2"),
        (lambda h, d: h.reset([4]), "mask_or_ids holds 4"),
        (lambda h, d: h.reset([True]), r"mask_or_ids has shape \[1\]"),
        (lambda h, d: h.reset(torch.tensor([0, 0, 1, 0])), r"Pass mask_or_ids.bool\(\)"),
        (lambda h, d: h.at(3), "lags is 3"),
        (lambda h, d: h.at([0, -1, 0, 0]), "lags holds -1"),
        (lambda h, d: h.at([0, 1]), r"lags has shape \[2\]"),
        (lambda h, d: h.at(torch.ones(4)), "Pass integers"),
        (lambda h, d: h.at(0, out=torch.ones(4, 2)), "out is torch.float32"),
        (lambda h, d: d.set_delays([0, 0, 0, 3]), "delays holds 3. Pass numbers from 0 to 2"),
        (lambda h, d: d.set_delays([1, 2], mask_or_ids=[0]), r"Pass \[1\]"),
        (lambda h, d: d.step(column(9, 9, 9, 9), out=torch.ones(5)), r"out is .* \[5\]"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    history, delay = rc.HistoryBuffer(3, 4), rc.DelayBuffer(2, 4)
    history.append(torch.full((4, 2), 7))
    delay.set_delays(1)
    delay.step(column(1, 1, 1, 1))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(history, delay)
    assert (history.window() == 7).all()
    assert history.lengths.tolist() == [1] * 4
    assert delay.step(column(2, 2, 2, 2)).tolist() == [1] * 4


class Loop:
    """Every call that belongs in a simulator's step, on inputs at fixed addresses."""

    def __init__(self, backend):
        self.history = history_on(backend, 3, 4)
        self.delay = rc.DelayBuffer(2, 4, backend.device, backend=backend.name)
        self.data, self.late, self.old = (torch.zeros(4, 2, device=backend.device) for _ in "123")
        self.ended = torch.zeros(4, dtype=torch.bool, device=backend.device)
        self.lags = torch.zeros(4, dtype=torch.int32, device=backend.device)

    def feed(self, seed):
        generator = torch.Generator().manual_seed(seed)
        self.data.copy_(torch.randn(4, 2, generator=generator))
        self.ended.copy_(torch.rand(4, generator=generator) < 0.3)
        self.lags.copy_(torch.randint(3, (4,), generator=generator))

    def step(self):
        self.history.append(self.delay.step(self.data, out=self.late))
        self.history.at(self.lags, out=self.old)
        self.history.reset(self.ended)
        self.history.append(self.data, mask=self.ended)
        self.delay.reset(self.ended)
        self.delay.set_delays(self.lags, mask_or_ids=self.ended)
        return self.history.window()

    def assert_same_as_eager(self, step, backend):
        eager = Loop(backend)
        eager.step()
        for seed in range(8):
            self.feed(seed)
            eager.feed(seed)
            assert torch.equal(step(), eager.step())
            assert torch.equal(self.old, eager.old)


def test_a_warm_step_neither_allocates_nor_reads(backend, monkeypatch):
    if backend.name != "triton":
        pytest.skip("the watch is for Triton's path")
    from tests.kernels.test_triton import watched

    monkeypatch.setattr("replaycompact.simulation.history.on_host", lambda tensor: False)
    loop, ids = Loop(backend), torch.arange(4, device=backend.device)
    loop.step()
    with watched(backend) as watch:
        loop.step()
        for chosen in (ids[2:], ids, slice(None)):
            loop.history.reset(chosen)
    assert (watch.launches, watch.faults) == (["_shift"] * 8, [])


def test_a_step_changes_nothing_on_the_host(backend):
    """A replayed graph runs no Python, so it is right only if all that changes is in tensors."""

    def host_state(loop):
        owners = loop.history, loop.delay
        values = [value for owner in owners for value in vars(owner).values()]
        return [value.data_ptr() if torch.is_tensor(value) else value for value in values]

    loop = Loop(backend)
    loop.step()
    before = host_state(loop)
    loop.feed(0)
    loop.step()
    assert host_state(loop) == before


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_step_compiles_whole_and_once(fast_backend, compiler):
    if fast_backend.name == "torch":
        pytest.skip("every back end compiles from the same plain kernel")
    torch.compiler.reset()
    loop = Loop(fast_backend)
    step = torch.compile(loop.step, fullgraph=True, backend=compiler)
    step()  # allocates the frames, and so is a graph of its own
    with torch._dynamo.config.patch(cache_size_limit=2):
        loop.assert_same_as_eager(step, fast_backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [b for b in BACKENDS if b.name == "torch"], ids="-".join)
def test_a_window_cloned_in_compiled_code_keeps_the_final_observation(backend):
    def step(history, last, ended):
        history.append(last)
        final = history.window().clone()
        history.reset(ended)
        history.append(-last, mask=ended)
        return final, history.window().clone()

    torch.compiler.reset()
    results, ended = [], torch.tensor([True, False], device=backend.device)
    frames = torch.randn(5, 2, 3, device=backend.device)
    for call in (torch.compile(step, fullgraph=True), step):
        history = rc.HistoryBuffer(3, 2, backend.device)
        history.append(frames[0])
        results.append([call(history, frame, ended) for frame in frames[1:]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_step_replays_from_a_cuda_graph(backend):
    if backend.device != "cuda":
        pytest.skip("needs a GPU")
    loop, graph = Loop(backend), torch.cuda.CUDAGraph()
    loop.step()
    with torch.cuda.graph(graph):
        window = loop.step()
    loop.assert_same_as_eager(lambda: graph.replay() or window, backend)
