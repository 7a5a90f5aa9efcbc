import contextlib
from importlib.metadata import version

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.integrations.simulator import Recorder
from tests.conftest import compiles_calls
from tests.integrations.main_job import without_waiting

GAMMA = 0.5


class Counters:
    """Each observation is (env, episode, clock). Every result is a tensor that it writes over."""

    def __init__(self, envs, device="cpu"):
        self.rng = np.random.default_rng(0)
        self.obs = torch.zeros(envs, 3, device=device)
        self.obs[:, 0] = torch.arange(envs)
        self.final, self.reward = self.obs.clone(), torch.zeros(envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, envs, dtype=torch.bool, device=device)
        self.steps = [[] for _ in range(envs)]

    def step(self):
        envs, before = len(self.obs), self.obs.tolist()
        self.obs[:, 2] += 1
        self.reward.copy_(torch.from_numpy(self.rng.integers(9, size=envs)))
        for flags in (self.terminated, self.truncated):
            flags.copy_(torch.from_numpy(self.rng.random(envs) < 0.2))
        columns = (t.tolist() for t in (self.reward, self.obs, self.terminated, self.truncated))
        for steps, step in zip(self.steps, zip(before, *columns, strict=True), strict=True):
            steps.append(step)
        ended = self.terminated | self.truncated
        self.final.copy_(torch.where(ended[:, None], self.obs, torch.nan))
        self.obs[ended, 1] += 1
        self.obs[ended, 2] = 0

    def rows(self, n, finals):
        """What should be stored, once the open episodes are closed."""
        for steps in self.steps:
            for number in sorted({step[0][1] for step in steps}):
                episode = [step for step in steps if step[0][1] == number]
                obs, reward, _, terminated, truncated = episode[-1]
                if not finals and terminated:
                    episode[-1] = obs, reward, obs, terminated, truncated
                elif not finals and truncated:
                    del episode[-1]
                for i, step in enumerate(episode):
                    span = episode[i : i + n]
                    total = sum(GAMMA**k * later[1] for k, later in enumerate(span))
                    yield step[0], total, span[-1][2], 0 if span[-1][3] else GAMMA ** len(span)


def rows_of(buffer):
    rows = buffer.contents()
    columns = rows.obs, rows.reward, rows.next_obs, rows.discount
    return list(zip(*(column.tolist() for column in columns), strict=True))


def assert_breaks_are_marked(buffer):
    """No return skips a step, and a single step has a flag just if no stored step follows it."""
    rows = buffer.contents()
    spans = (rows.next_obs - rows.obs)[~rows.terminated]
    assert not spans[:, :2].any()
    assert torch.allclose(rows.discount[~rows.terminated], buffer.gamma ** spans[:, 2])
    if buffer.n_step > 1:
        return
    starts = {tuple(obs) for obs in rows.obs.tolist()}
    goes_on = [tuple(obs) in starts for obs in rows.next_obs.tolist()]
    assert (~rows.terminated & ~rows.truncated).tolist() == [
        on and not ended for on, ended in zip(goes_on, rows.terminated.tolist(), strict=True)
    ]


def record(recorder, sim, finals, mask=None):
    flags = {"mask": mask, "terminated": sim.terminated, "truncated": sim.truncated}
    final = sim.final if finals else None
    recorder.record(sim.reward, sim.reward, sim.obs, **flags, final_obs=final)


@pytest.mark.parametrize("finals", [True, False])
@pytest.mark.parametrize("n", [1, 3])
def test_rows_are_the_simulators_true_transitions(backend, n, finals):
    if backend.interpreted and (n, finals) != (3, False):
        pytest.skip("the interpreter is slow, and that case launches every kernel")
    buffer = backend.buffer(400, num_envs=4, n_step=n, gamma=GAMMA)
    sim, recorder = Counters(4, backend.device), Recorder(buffer)
    recorder.reset(sim.obs)
    for _ in range(4 if backend.interpreted else 60):
        sim.step()
        record(recorder, sim, finals)
    recorder.reset(sim.obs)
    assert rows_of(buffer) == list(sim.rows(n, finals))
    assert_breaks_are_marked(buffer)


@pytest.mark.parametrize("finals", [True, False])
@pytest.mark.parametrize("n", [1, 3])
def test_through_a_background_writer(n, finals):
    buffer, sim = rc.ReplayBuffer(400, num_envs=4, n_step=n, gamma=GAMMA), Counters(4)
    with rc.BackgroundWriter(buffer) as writer:
        recorder = Recorder(writer)
        recorder.reset(sim.obs)
        for _ in range(60):
            sim.step()
            record(recorder, sim, finals)
        recorder.reset(sim.obs)
    assert rows_of(buffer) == list(sim.rows(n, finals))
    assert_breaks_are_marked(buffer)


@pytest.mark.parametrize("finals", [True, False])
@pytest.mark.parametrize("n", [1, 3])
def test_steps_that_the_mask_drops_end_their_episodes(fast_backend, n, finals):
    buffer = fast_backend.buffer(400, num_envs=4, n_step=n)
    sim, recorder = Counters(4, fast_backend.device), Recorder(buffer)
    recorder.reset(sim.obs)
    for _ in range(40):
        sim.step()
        record(recorder, sim, finals, mask=sim.reward > 1)
    recorder.reset(sim.obs)
    assert_breaks_are_marked(buffer)


@pytest.mark.parametrize(
    ("call", "marks"),
    [
        (lambda r: r.reset([1.0, 1.0]), [True, True]),
        (lambda r: r.reset([1.0, 1.0], mask=[0, 1]), [False, True]),
        (lambda r: r.reset([9.0, 1.0], mask=[0, 0]), [True, False]),
        (lambda r: Recorder(r.buffer).reset([1.0, 1.0], mask=[0, 1]), [True, True]),
        (lambda r: masked_step(r, [1.0, 2.0], [0, 0]), [False, True]),
        (lambda r: masked_step(r, [1.0, 1.0], [1, 0]), [True, False]),
    ],
)
def test_an_env_that_was_reset_or_moved_unrecorded_is_marked_and_a_paused_one_is_not(call, marks):
    recorder = Recorder(rc.ReplayBuffer(8, num_envs=2))
    recorder.reset([0.0, 0.0])
    recorder.record([0, 0], [0, 0], [1.0, 1.0], terminated=[0, 0], truncated=None)
    call(recorder)
    assert recorder.buffer.contents().truncated.tolist() == marks


def masked_step(recorder, obs, terminated):
    recorder.record([0, 0], [0, 0], obs, terminated=terminated, truncated=None, mask=[0, 0])


def test_a_timeout_without_a_final_observation_closes_returns_on_its_obs():
    buffer = rc.ReplayBuffer(10, n_step=3, gamma=GAMMA)
    recorder = Recorder(buffer)
    recorder.reset([0.0])
    for reward, obs, timeout in [(1, 1.0, 0), (2, 2.0, 0), (4, 100.0, 1)]:
        recorder.record([0], [reward], [obs], done=[timeout], truncated=[timeout])
    assert rows_of(buffer) == [(0, 2, 2, 0.25), (1, 2, 2, 0.5)]
    assert buffer.contents().truncated.all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_done_includes_timeouts_and_a_stale_timeout_is_ignored(dtype):
    buffer, obs = rc.ReplayBuffer(8, num_envs=4, gamma=GAMMA), torch.zeros(4)
    done, timeouts = torch.tensor([[0, 1, 1, 0], [0, 0, 1, 1]], dtype=dtype)[..., None]
    recorder = Recorder(buffer)
    recorder.reset(obs)
    reward = np.ones((4, 1))
    recorder.record(obs, reward, obs + 1, done=done, truncated=timeouts, final_obs=obs + 2)
    rows = buffer.contents()
    assert rows.terminated.tolist() == [False, True, False, False]
    assert rows.truncated.tolist() == [False, False, True, False]
    assert (rows.discount.tolist(), rows.next_obs.tolist()) == ([0.5, 0, 0.5, 0.5], [1, 2, 2, 1])


def test_dict_observations_keep_their_entries_and_dtypes():
    def observe(value):
        pixels = torch.full((2, 4, 4), value, dtype=torch.uint8)
        return {"policy": np.full((2, 3), value, "f4"), "critic": {"camera": pixels}}

    buffer, zeros = rc.ReplayBuffer(8, num_envs=2), torch.zeros(2)
    recorder = Recorder(buffer)
    recorder.reset(observe(1))
    options = {"terminated": zeros, "truncated": [0, 1], "final_obs": observe(3)}
    recorder.record(zeros, zeros, observe(2), **options, td_error=[5, 6], extras={"cost": [7, 8]})
    rows = buffer.contents()
    assert rows.obs["critic"]["camera"].dtype == torch.uint8
    assert rows.next_obs["critic"]["camera"][:, 0, 0].tolist() == [2, 3]
    assert rows.next_obs["policy"].tolist() == [[2] * 3, [3] * 3]
    assert (rows.extras["cost"].tolist(), buffer.priorities(rows.key).tolist()) == ([7, 8], [5, 6])


def test_masks_and_partial_resets_leave_other_envs_returns_open():
    buffer, ones = rc.ReplayBuffer(30, num_envs=3, n_step=2, gamma=GAMMA), torch.ones(3)
    recorder = Recorder(buffer)
    recorder.reset(0 * ones)
    recorder.record(ones, ones, ones, terminated=0 * ones, truncated=None)
    recorder.reset([50.0, 1.0, 1.0], mask=[True, False, False])
    recorder.record(ones, ones, [51.0, 1, 2], done=[0, 0, 0], truncated=[0, 1, 0], mask=[1, 0, 1])
    assert rows_of(buffer) == [(0, 1, 1, 0.5), (0, 1.5, 2, 0.25)]
    recorder.record(ones, ones, [52.0, 2, 3], terminated=0 * ones, truncated=None)
    assert rows_of(buffer)[1:3] == [(50, 1.5, 52, 0.25), (0, 1.5, 2, 0.25)]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"done": [0, 0]}, "both given"),
        ({"terminated": None}, "both missing"),
        ({"obs": torch.ones(2, 4)}, r"obs has shape \[2, 4\]"),
        ({"final_obs": torch.ones(1, 3)}, r"final_obs has shape \[1, 3\]"),
        ({"truncated": [0, 0.5]}, "truncated holds 0.5"),
        ({"reward": torch.ones(3)}, r"reward has shape \[3\]"),
    ],
)
def test_a_refused_step_can_be_recorded_again(wrong, message):
    buffer = rc.ReplayBuffer(8, num_envs=2)
    recorder, obs = Recorder(buffer), torch.zeros(2, 3)
    step = {"action": obs, "reward": [1, 1], "obs": obs + 1, "terminated": [0, 0]}
    step["truncated"] = [0, 0]
    with pytest.raises(RuntimeError, match=r"Call reset\(obs\)"):
        recorder.record(**step)
    with pytest.raises(ValueError, match=r"obs has shape \[3, 2\]"):
        recorder.reset(obs.T)
    recorder.reset(obs)
    with pytest.raises((TypeError, ValueError), match=message):
        recorder.record(**step | wrong)
    recorder.record(**step)
    assert torch.equal(buffer.contents().obs, obs)


def test_a_refused_first_reset_leaves_the_observation_unknown():
    recorder, zeros = Recorder(rc.ReplayBuffer(8, num_envs=2)), torch.zeros(2)
    with pytest.raises(ValueError, match=r"mask has shape \[1\]"):
        recorder.reset(zeros, mask=[1])
    with pytest.raises(RuntimeError, match=r"Call reset\(obs\)"):
        recorder.record(zeros, zeros, zeros, terminated=zeros, truncated=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remedy", "waits"), [("none", True), ("ring", False), ("compact on schedule", False)]
)
def test_where_a_wait_remains_without_final_observations(backend, remedy, waits):
    if backend.name != "triton":
        pytest.skip("the watch is for Triton's path")
    from tests.kernels.test_triton import watched

    retention = rc.KeepNewest() if remedy == "ring" else rc.KeepTop(0.5, 0)
    buffer = backend.buffer(12, num_envs=2, n_step=2, retention=retention)
    sim, recorder = Counters(2, backend.device), Recorder(buffer)
    recorder.reset(sim.obs)

    def steps():
        for _ in range(2):
            record(recorder, sim, finals=False)
        if remedy == "compact on schedule":
            buffer.compact(6)

    steps()
    steps()
    with watched(backend._replace(device="cpu") if waits else backend) as watch:
        steps()
        steps()
    assert ("aten._local_scalar_dense.default" in watch.faults) if waits else not watch.faults
    assert remedy == "ring" or "_move" in watch.launches


@compiles_calls
@pytest.mark.parametrize(
    ("n", "finals", "masks", "compiler"),
    [
        (3, False, False, "aot_eager"),
        (1, False, True, "aot_eager"),
        pytest.param(3, True, False, "inductor", marks=pytest.mark.slow),
        pytest.param(1, False, True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_recording_compiles_whole(n, finals, masks, compiler):
    torch.compiler.reset()
    buffer, sim = rc.ReplayBuffer(400, num_envs=4, n_step=n, gamma=GAMMA), Counters(4)
    recorder = Recorder(buffer)
    recorder.reset(sim.obs)
    compiled = torch.compile(record, fullgraph=True, backend=compiler)
    with torch._dynamo.config.patch(cache_size_limit=1):
        for _ in range(20):
            sim.step()
            compiled(recorder, sim, finals, sim.reward >= 0 if masks else None)
    recorder.reset(sim.obs)
    assert rows_of(buffer) == list(sim.rows(n, finals))
    assert_breaks_are_marked(buffer)


@pytest.mark.parametrize("n", [1, 3])
def test_marking_breaks_never_waits_for_the_gpu(backend, n):
    if backend != ("triton", "cuda"):
        pytest.skip("needs a GPU")
    buffer = backend.buffer(400, num_envs=4, n_step=n)
    sim, recorder = Counters(4, "cuda"), Recorder(buffer)
    recorder.reset(sim.obs)
    for step in range(12):
        sim.step()
        with without_waiting() if step > 1 else contextlib.nullcontext():
            record(recorder, sim, False, mask=sim.reward > 1 if step % 2 else None)
            recorder.reset(sim.obs, mask=sim.terminated)
    recorder.reset(sim.obs)
    assert_breaks_are_marked(buffer)


@pytest.mark.parametrize(("n", "masks"), [(1, False), (1, True), (3, False)])
def test_recording_replays_from_a_cuda_graph(backend, n, masks):
    if backend != ("triton", "cuda"):
        pytest.skip("needs a GPU")
    buffer, sim = backend.buffer(400, num_envs=4, n_step=n, gamma=GAMMA), Counters(4, "cuda")
    mask = torch.ones_like(sim.terminated) if masks else None
    recorder, graph = Recorder(buffer), torch.cuda.CUDAGraph()
    recorder.reset(sim.obs)
    sim.step()
    record(recorder, sim, False, mask)
    with torch.cuda.graph(graph):
        record(recorder, sim, False, mask)
    buffer.reserve(20)
    for _ in range(20):
        sim.step()
        graph.replay()
    recorder.reset(sim.obs)
    assert rows_of(buffer) == list(sim.rows(n, finals=False))
    assert_breaks_are_marked(buffer)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_brax_rows_follow_its_physics_when_its_arrays_are_donated(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    jax, brax = pytest.importorskip("jax"), pytest.importorskip("brax.envs")
    if not version("mujoco").startswith("3."):
        # Brax 0.14 checks model files by fields that MuJoCo 4 lacks. The physics does not use them.
        monkeypatch.setattr("brax.io.mjcf.validate_model", lambda model: None)
    envs, steps, gamma = 16, 45, 0.9
    env = brax.create("inverted_pendulum", episode_length=13, batch_size=envs, backend="spring")
    step = jax.jit(env.step, donate_argnums=0)
    state = jax.tree.map(jax.numpy.array, jax.jit(env.reset)(jax.random.key(0)))

    buffers = [rc.ReplayBuffer(1000, num_envs=envs, n_step=n, gamma=gamma) for n in (1, 3)]
    recorders, trace = [Recorder(buffer) for buffer in buffers], []
    for recorder in recorders:
        recorder.reset(state.obs)
    for key in jax.random.split(jax.random.key(1), steps):
        action = jax.random.uniform(key, (envs, 1), minval=-1, maxval=1)
        before, state = np.array(state.obs), step(state, action)
        timeout = state.info["truncation"]
        for recorder in recorders:
            recorder.record(action, state.reward, state.obs, done=state.done, truncated=timeout)
        trace.append([np.array(a) for a in (before, action, state.obs, state.done, timeout)])
    obs, action, after, done, timeout = (np.stack(a, 1) for a in zip(*trace, strict=True))
    done, timeout = done > 0, timeout > 0
    assert min(timeout.sum(), (done & ~timeout).sum()) >= 5

    for recorder, buffer in zip(recorders, buffers, strict=True):
        recorder.reset(state.obs)
        rows, ends, spans = buffer.contents(), [], []
        assert np.array_equal(rows.obs, obs[~timeout])
        assert np.array_equal(rows.action, action[~timeout])
        for e, first in np.argwhere(~timeout):
            last, limit = first, min(first + buffer.n_step, steps) - 1
            while last < limit and not done[e, last] and not timeout[e, last + 1]:
                last += 1
            ends.append((e, last))
            spans.append(last - first + 1)
        ends, spans = tuple(np.transpose(ends)), np.array(spans)
        fell = done[ends]
        assert np.array_equal(rows.terminated, fell)
        assert np.array_equal(rows.next_obs[~fell], after[ends][~fell])
        assert np.allclose(rows.discount, np.where(fell, 0, gamma**spans))
        assert np.allclose(rows.reward, (1 - gamma**spans) / (1 - gamma))  # 1 for each step
