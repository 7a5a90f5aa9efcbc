"""`torch.compile(fullgraph=True)` gives what the plain calls give, from one graph."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree as pytree

import replaycompact as rc
from replaycompact.base import versions
from tests.conftest import BACKENDS, compiles_calls, triton_or_skip

pytestmark = compiles_calls


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


# Inductor generates code, which takes long on a CPU. `aot_eager` is every stage before that.
INDUCTOR = slow("inductor")
# Each back end is behind the same operators, so one is enough for each device.
on_each_device = pytest.mark.parametrize(
    "backend",
    [b for b in BACKENDS if b.name != "torch" and not b.interpreted],
    ids="-".join,
)


@pytest.fixture(params=["aot_eager", INDUCTOR])
def compiler(request):
    torch.compiler.reset()
    return CompileCounterWithBackend(request.param)


def compiled(function, compiler, **options):
    return torch.compile(function, fullgraph=True, backend=compiler, **options)


def assert_same(ours, theirs):
    torch.testing.assert_close(pytree.tree_leaves(ours), pytree.tree_leaves(theirs), rtol=0, atol=0)


def step_of(envs, device):
    obs, next_obs = torch.randint(9, (2, envs, 3), device=device).float()
    return obs, obs[:, 0].long(), obs[:, 1], next_obs, obs[:, 2] == 0


def learn(buffer, weights):
    batch = buffer.sample(8)
    target = batch.reward + batch.discount * (batch.next_obs @ weights).detach()
    error = batch.obs @ weights - target
    buffer.update_priorities(batch.key, error)
    return (batch.weight * error**2).mean(), batch


@pytest.mark.parametrize(
    "backend", [b if b.name == "numba" else slow(b) for b in BACKENDS], ids="-".join
)
def test_a_learning_step_compiles_once_while_the_buffer_fills_and_compacts(backend, compiler):
    if backend.name == "triton":
        triton_or_skip()
    steps = 5 if backend.interpreted else 30
    ours, plain = (backend.buffer(8, num_envs=2, gamma=0.5) for _ in range(2))
    weights = torch.tensor([1.0, -2, 0.5], device=backend.device, requires_grad=True)
    step = compiled(learn, compiler)
    for i in range(steps):
        rows = step_of(2, backend.device)
        for buffer in (ours, plain):
            buffer.add(*rows)
            buffer.beta = i / steps
        (loss, batch), (expected, same) = step(ours, weights), learn(plain, weights)
        assert_same(batch, same)
        torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (loss, expected)))
    keys = plain.contents().key
    assert_same(ours.priorities(keys), plain.priorities(keys))
    assert ours.stats()["compactions"] > 0
    assert compiler.frame_count == 1


@on_each_device
def test_calls_keep_their_order_though_no_tensor_links_them(backend, compiler):
    def program(buffer, rows, mask, keys, out, beta):
        obs, action, reward, next_obs, done = rows
        nested = {"near": obs, "pair": (obs, action)}, {"near": next_obs, "pair": (obs, action)}
        buffer.add(nested[0], action, reward, nested[1], done, mask=mask, extras={"x": reward})
        buffer.end_episodes()
        first = buffer.sample(4, beta=beta)
        buffer.update_priorities(keys, keys * 100.0)
        buffer.sample(4)
        return first, buffer.sample(4, out=out)

    device, step = backend.device, compiled(program, compiler)
    buffers = [backend.buffer(12, num_envs=2, n_step=2) for _ in range(2)]
    keys, mask = torch.arange(20, device=device), torch.tensor([True, False], device=device)
    rows = step_of(2, device)
    outs = [program(buffer, rows, mask, keys, None, 0.5)[0] for buffer in buffers]
    for i in range(12):
        arguments = step_of(2, device), mask.roll(i), keys
        got = step(buffers[0], *arguments, outs[0], 1 / (i + 2))
        assert_same(got, program(buffers[1], *arguments, outs[1], 1 / (i + 2)))
        assert_same(*outs)
    assert_same(*(buffer.contents() for buffer in buffers))
    assert compiler.frame_count <= 2  # once more, when it sees that beta changes


@pytest.mark.parametrize("compiler", [INDUCTOR], indirect=True)
def test_a_clone_of_a_refilled_batch_is_kept_as_it_was(compiler):
    buffer = rc.ReplayBuffer(64, num_envs=64, seed=0)
    buffer.add(*step_of(64, "cpu"))
    out = buffer.sample(8)
    draw = compiled(lambda: buffer.sample(8, out=out).key.clone(), compiler)
    first, seen = draw(), out.key.tolist()
    assert first.tolist() == seen != draw().tolist()
    assert first.tolist() == seen


def test_one_graph_serves_other_buffers_and_follows_a_resize(compiler):
    first = rc.ReplayBuffer(8, num_envs=2, seed=0, storage_dtypes={"obs": torch.float16})
    rows = [value[:, None].expand(2, 3, *value.shape[1:]) for value in step_of(2, "cpu")]
    compiled(lambda: first.extend(*rows), compiler)()
    assert len(first) == 6
    draw = compiled(lambda buffer: buffer.sample(5), compiler)
    second, third = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = second.sample(5)
    assert_same(draw(first), expected)
    assert_same(draw(third), expected)
    for buffer in (first, second):
        buffer.resize(4)
    assert_same(draw(first), second.sample(5))
    assert compiler.frame_count == 2


@pytest.mark.slow
def test_tensordicts_go_in_and_come_out(compiler):
    make = pytest.importorskip("tensordict").TensorDict
    obs, action, reward, _, done = step_of(2, "cpu")
    state = make({"x": obs}, [2])

    def program(buffer):
        buffer.add(state, action, reward, state, done)
        return buffer.sample(3).obs

    buffers = [rc.ReplayBuffer(8, num_envs=2, seed=0) for _ in range(2)]
    for buffer in buffers:
        program(buffer)
    got, expected = compiled(program, compiler)(buffers[0]), program(buffers[1])
    assert (got.batch_size, got["x"].tolist()) == ((3,), expected["x"].tolist())


@pytest.mark.parametrize("compiler", ["aot_eager"], indirect=True)
def test_shared_frames_go_in_and_come_out_as_stacks(compiler):
    film = torch.arange(40, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)

    def program(buffer, stacks, t):
        buffer.add(stacks[:, :4], t, t, stacks[:, 1:], t < 0)
        return buffer.sample(3)

    buffers = [rc.ReplayBuffer(16, frames=rc.SharedFrames(4), seed=0) for _ in range(2)]
    step = compiled(program, compiler)
    for t in range(30):
        arguments = film[:, t : t + 5].clone(), torch.tensor([t])
        got = (step if t else program)(buffers[0], *arguments)
        assert_same(got, program(buffers[1], *arguments))
    assert compiler.frame_count == 1


def test_bad_input_gets_the_usual_error(compiler):
    # With fullgraph=True, older versions report only that tracing raised.
    hidden = "" if versions.TORCH >= (2, 10) else "|Observed exception"
    buffer = rc.ReplayBuffer(8, num_envs=2)
    with pytest.raises(Exception, match="Add rows before the first call" + hidden):
        compiled(lambda: buffer.sample(2), compiler)()
    obs, *rest = step_of(2, "cpu")
    buffer.add(obs, *rest)
    with pytest.raises(ValueError, match=r"obs has shape \[2, 2\]"):
        compiled(lambda: buffer.add(obs[:, :2], *rest), compiler)()
    with pytest.raises(ValueError, match="overlap in memory"):
        compiled(lambda x: rc.compact_((x[:, :-1], x[:, 1:]), x[:, 1:] + 1, 1), compiler)(obs)
    out = buffer.sample(3)
    with pytest.raises(Exception, match="out does not fit" + hidden):
        compiled(lambda: buffer.sample(1, out=out), compiler)()
    assert len(buffer) == 2


@on_each_device
@pytest.mark.parametrize(
    "options", [{}, slow({"evicted": "discard"}), slow({"contiguous": True})], ids=str
)
def test_compact_changes_the_callers_tensors(backend, compiler, options):
    workspace = rc.Workspace()

    def program(rows, scores, keep, lengths):
        kept = rc.compact_(
            {"rows": rows, "scores": scores},
            scores,
            keep,
            lengths=lengths,
            workspace=workspace,
            backend=backend.name,
            **options,
        )
        return kept["rows"] + 1, kept["scores"] + 1

    step = compiled(program, compiler, dynamic=True)
    for keep in (5, 7, 3):
        ours = [torch.randn(4, 12, *row, device=backend.device) for row in [(6,), ()]]
        plain, lengths = copy.deepcopy(ours), torch.randint(13, (4,), device=backend.device)
        assert_same(step(*ours, keep, lengths), program(*plain, keep, lengths))
        assert_same(ours, plain)
    assert compiler.frame_count == 1


def test_a_compiled_compaction_takes_views_and_uses_its_workspace(compiler):
    compactor = rc.InplacePERCompactor(3, 1, time_major=True)

    def program(packed, errors):
        return compactor.compact(*packed.split([3, 1, 1, 3, 1], -1), errors, 4)

    ours = [torch.randn(10, 2, 9), torch.randn(10, 2)]
    plain, got = copy.deepcopy(ours), compiled(program, compiler)(*ours)
    assert compactor.workspace.nbytes > 0
    assert_same((got, ours), (program(*plain), plain))
    assert got[0].data_ptr() == ours[0].data_ptr()


@pytest.mark.parametrize("compiler", [INDUCTOR], indirect=True)
def test_inductor_compacts_without_a_copy(compiler, monkeypatch):
    from replaycompact.compaction import compact

    seen, checked = [], compact.checked

    def spy(arrays):
        seen.extend(array.data_ptr() for array in arrays.values())
        return checked(arrays)

    monkeypatch.setattr(compact, "checked", spy)
    scores, rows = torch.randn(2, 10), torch.randn(10, 2, 4)
    compiled(lambda: rc.compact_([rows.transpose(0, 1)], scores, 4), compiler)()
    assert seen == [scores.data_ptr(), rows.data_ptr()]
