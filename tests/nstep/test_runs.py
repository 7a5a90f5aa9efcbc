"""`extend` takes runs of steps at once, and must leave exactly what `add` would."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.nstep import collector
from tests.conftest import BACKENDS
from tests.interrupting import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:td_error held NaN")

POLICIES = {"compacting": rc.KeepTop(0.5, 0.25), "ring": rc.KeepNewest()}


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Makes even two steps a run, and lists the length of each run that is taken."""
    lengths, fold_run = [], collector.fold_run

    def counted(kernels, pending, steps):
        lengths.append(steps.steps)
        return fold_run(kernels, pending, steps)

    monkeypatch.setattr(collector, "SHORTEST_RUN", 2)
    monkeypatch.setattr(collector, "fold_run", counted)
    return lengths


def random_steps(rng, envs, count, *, masked, errors):
    """Arguments of `extend`, as the strided views that a time-major rollout gives."""

    def normal(*shape, dtype=np.float32):
        return torch.from_numpy(rng.normal(size=(count, envs, *shape)).astype(dtype)).swapaxes(0, 1)

    steps = {
        "obs": normal(3),
        "action": normal(dtype=np.float16),
        "reward": normal(),
        "next_obs": normal(3),
        "terminated": normal() > 1.5,
        "truncated": normal() > 1.5,
    }
    if masked:
        steps["mask"] = normal() > torch.from_numpy(rng.choice([-1, -1, 1, 9], (envs, 1)))
        steps["reward"][~steps["mask"]] = torch.nan
    if errors:
        # They drift up or down, so that what a row with a NaN inherits keeps changing.
        drift = torch.linspace(0, rng.choice([-4, 4]), count).exp()
        steps["td_error"] = (normal() * drift).masked_fill(normal() > 0.3, torch.nan)
    return steps


def add_each(buffer, steps, start=0, stop=None):
    for t in range(steps["reward"].shape[1])[start:stop]:
        buffer.add(**{name: values[:, t] for name, values in steps.items()})


def bits(buffer):
    """All that a user can see of the stored rows, and the count that times compactions."""
    rows, stats, fill = buffer.contents(), buffer.stats(), buffer._store.fill
    fields = vars(rows) | {"error": buffer.priorities(rows.key)}
    seen = {k: v.cpu().numpy().tobytes() for k, v in fields.items() if torch.is_tensor(v)}
    counted = ("added", "compactions", "evictions", "unmeasured", "nonfinite_updates")
    return seen | {name: stats[name] for name in counted} | vars(fill)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("envs", "n", "slots"), [(1, 3, 24), (3, 2, 9), (4, 5, 30), (40, 3, 16)])
def test_extend_equals_add_for_each_step(backend, runs, policy, envs, n, slots):
    if backend.interpreted and envs != 3:
        pytest.skip("the interpreter runs a few of these")
    rng = np.random.default_rng(envs)
    options = {"num_envs": envs, "n_step": n, "gamma": 0.9, "retention": POLICIES[policy]}
    whole, stepwise = (backend.buffer(envs * slots, **options) for _ in range(2))
    kinds = [(True, True), (False, True), (False, False), (True, False)]
    for masked, errors in kinds * (3 if backend.name == "numba" else 1):
        count = int(rng.integers(2, slots if backend.interpreted else 2 * slots))
        steps = random_steps(rng, envs, count, masked=masked, errors=errors)
        whole.extend(**steps)
        add_each(stepwise, steps)
        assert bits(whole) == bits(stepwise)
        if rng.random() < 0.5:
            ending = rng.random(envs) < 0.5
            whole.end_episodes(ending)
            stepwise.end_episodes(ending)
    whole.end_episodes()
    stepwise.end_episodes()
    assert bits(whole) == bits(stepwise)
    assert max(runs) > n


def test_a_run_that_threads_share(runs):
    steps = random_steps(np.random.default_rng(0), 70, 600, masked=True, errors=True)
    whole, stepwise = (rc.ReplayBuffer(70_000, num_envs=70, n_step=4, seed=0) for _ in range(2))
    whole.extend(**steps)
    add_each(stepwise, steps)
    assert runs == [600]
    assert bits(whole) == bits(stepwise)


def test_a_return_that_cancels_rounds_alike(backend, runs):
    # 0.1 * 10 rounds to 1, unless the product is fused with the sum that follows.
    zeros = torch.zeros(1, 2)
    steps = {"obs": zeros, "action": zeros, "next_obs": zeros, "terminated": zeros}
    steps["reward"] = torch.tensor([[-1.0, 10.0]])
    whole, stepwise = (backend.buffer(8, n_step=2, gamma=0.1) for _ in range(2))
    whole.extend(**steps)
    add_each(stepwise, steps)
    assert runs == [2]
    assert whole.contents().reward.tolist() == stepwise.contents().reward.tolist() == [0]


def test_runs_are_cut_to_bound_their_memory(runs, monkeypatch):
    monkeypatch.setattr(collector, "RUN_BYTES", 360)  # ten rows
    buffer = rc.ReplayBuffer(64, n_step=3)
    buffer.extend(**random_steps(np.random.default_rng(0), 1, 25, masked=False, errors=False))
    assert runs == [10, 10, 5]


def test_rays_packer_makes_the_same_blocks(runs):
    pytest.importorskip("ray")
    from replaycompact.integrations.ray.packer import Packer

    settings = SimpleNamespace(
        num_envs=3, n_step=3, gamma=0.9, storage_dtypes=None, slots=1000, write_batch=30
    )
    steps = random_steps(np.random.default_rng(1), 3, 70, masked=True, errors=True)
    names = ("obs", "action", "extras", "next_obs", "terminated", "truncated", "reward")

    def arguments(steps):
        return [steps.get(name) for name in names], steps["td_error"], steps["mask"]

    whole, stepwise = (Packer(settings, SimpleNamespace(agree=lambda x: x)) for _ in range(2))
    whole.intake().extend(*arguments(steps))
    intake = stepwise.intake()
    for t in range(70):
        intake.add(*arguments({name: values[:, t] for name, values in steps.items()}))
    whole.drain()
    stepwise.drain()
    assert len(whole.blocks) > 3 and max(runs) >= 10
    for ours, theirs in zip(whole.blocks, stepwise.blocks, strict=True):
        np.testing.assert_array_equal(ours.rows, theirs.rows)
        np.testing.assert_array_equal(ours.errors, theirs.errors)


def check_interrupts(backend, policy, stride):
    """An interrupted run is taken whole or not at all, so it can be added again if it was not."""
    steps = random_steps(np.random.default_rng(3), 2, 24, masked=False, errors=True)
    start = backend.buffer(24, num_envs=2, n_step=3, retention=POLICIES[policy])
    add_each(start, steps, 0, first := 4 if policy == "compacting" else 16)
    run = {name: values[:, first : first + 6] for name, values in steps.items()}

    def finish(buffer):
        buffer.end_episodes()
        return {name: value for name, value in bits(buffer).items() if isinstance(value, bytes)}

    (whole := copy.deepcopy(start)).extend(**run)
    outcomes, seen = [finish(copy.deepcopy(start)), finish(whole)], set()
    for trial, point in enumerate(itertools.count(1, stride)):
        buffer = copy.deepcopy(start)
        if not interrupted(lambda b=buffer: b.extend(**run), point, again=trial % 2 == 1):
            break
        seen.add(outcomes.index(finish(buffer)))
    assert seen == {0, 1}


@pytest.mark.parametrize("policy", POLICIES)
def test_an_interrupt_at_some_points_of_a_run(policy):
    check_interrupts(BACKENDS[0], policy, 11)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_an_interrupt_at_every_point_of_a_run(backend, policy):
    check_interrupts(backend, policy, 13 if backend.interpreted else 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("policy", POLICIES)
def test_a_run_on_cuda_never_waits(runs, policy):
    steps = random_steps(np.random.default_rng(0), 2, 8, masked=True, errors=True)
    steps = {name: values.cuda() for name, values in steps.items()}
    slots = 12 if policy == "ring" else 32
    buffer = rc.ReplayBuffer(
        2 * slots, num_envs=2, n_step=3, retention=POLICIES[policy], device="cuda"
    )
    buffer.extend(**steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        buffer.extend(**steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runs == [8, 8]
