"""Work that is large enough for the CPU kernels to share among threads, or to take in parts."""

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.nstep.test_runs import POLICIES, add_each, bits, random_steps

pytestmark = pytest.mark.filterwarnings("ignore:td_error held NaN")


@pytest.fixture(autouse=True)
def three_threads():
    """So that a thread's share ends in the middle of a lane."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_back_ends_agree(write, capacity, **options):
    buffers = [
        rc.ReplayBuffer(capacity, seed=0, backend=backend, **options)
        for backend in ("numba", "torch")
    ]
    for buffer in buffers:
        write(buffer)
    assert bits(buffers[0]) == bits(buffers[1])
    ours, plain = (buffer._store.summary() for buffer in buffers)
    assert (ours.size, ours.peak) == (plain.size, plain.peak)
    assert ours.mass == pytest.approx(plain.mass, rel=1e-7)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("envs", "masked"), [(1, False), (2, True), (5, False)])
def test_threads_that_share_a_lane_count_all_of_its_rows(policy, envs, masked):
    steps = random_steps(np.random.default_rng(0), envs, 80_000 // envs, masked=masked, errors=True)
    if masked:
        steps["mask"] = steps["action"] > -1
        steps["reward"].nan_to_num_()

    def write(buffer):
        buffer.extend(**steps)
        buffer.extend(**steps)

    assert_back_ends_agree(write, 120_000, num_envs=envs, retention=POLICIES[policy])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("masked", [False, True])
def test_n_step_adds_of_thousands_of_envs(policy, masked):
    steps = random_steps(np.random.default_rng(1), 6001, 24, masked=masked, errors=masked)
    options = {"num_envs": 6001, "n_step": 7, "retention": POLICIES[policy]}
    assert_back_ends_agree(lambda buffer: add_each(buffer, steps), 6001 * 20, **options)


@pytest.mark.parametrize("evicted", ["tail", "discard"])
@pytest.mark.parametrize("width", [5, 67])
def test_every_pair_moves_once_however_the_parts_divide(evicted, width):
    """Each lane has one more pair than the lane before."""
    pairs, slots = torch.arange(510, 518)[:, None], torch.arange(4000)
    scores = ((slots >= pairs) & (slots < 2000 + pairs)).float()
    rows = torch.rand(8, 4000, width, generator=torch.Generator().manual_seed(0))
    ours, plain = rows.clone(), rows.clone()
    rc.compact_(ours, scores.clone(), 2000, evicted=evicted, backend="numba")
    rc.compact_(plain, scores.clone(), 2000, evicted=evicted, backend="torch")
    assert torch.equal(ours, plain)
    assert torch.equal((ours != rows)[:, :2000].any(2).sum(1, keepdim=True), pairs)
