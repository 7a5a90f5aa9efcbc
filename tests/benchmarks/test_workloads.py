"""Contenders must do the work that they are timed for."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.workloads import peers
from benchmarks.workloads.lanes import Lanes, memcpy
from benchmarks.workloads.steps import Workload

CPU = torch.device("cpu")
WORK = Workload(rows=260, envs=8, batch=32, state=5, action=2, device=CPU)


def slow(*values):
    """Tianshou and flashbax compile for seconds."""
    return pytest.param(*values, marks=pytest.mark.slow)


def leaves(flashbax):
    tree = flashbax.state.sum_tree_state
    return np.array(tree.nodes)[2**tree.tree_depth - 1 :]


@pytest.mark.parametrize("keep", [10, 20])
@pytest.mark.parametrize("name", ["discard", "tail", "topk", "topk, preallocated", "topk, gather"])
def test_every_turn_of_a_compaction_gathers_the_best_rows_anew(name, keep):
    lanes = Lanes(3, 40, CPU, state=5, action=2, share=keep / 40)
    contender = lanes.baselines().get(name) or lanes.ours(name)
    for _ in range(2):
        contender.setup()
        for field in lanes.fields:
            field.view(3, 40, -1).copy_(lanes.scores[..., None])
        best = lanes.scores.sort().values[:, -keep:]
        assert not torch.equal(lanes.scores[:, :keep].sort().values, best)

        contender.run()

        assert torch.equal(lanes.scores[:, :keep].sort().values, best)
        for field in lanes.fields:
            assert (field.view(3, 40, -1) == lanes.scores[..., None])[:, :keep].all()


def test_the_floor_copies_as_many_bytes_as_a_compaction_moves():
    lanes = Lanes(16, 4096, CPU, state=2, action=1)
    before = lanes.scores.clone()
    lanes.compact("discard")
    moved = int((before != lanes.scores)[:, : lanes.keep].sum())
    assert lanes.moved_bytes == pytest.approx(moved * 4 * (2 + 1 + 1 + 2 + 1 + 1), rel=0.03)

    source, target = torch.rand(1001), torch.zeros(1001)
    memcpy(target, source)
    assert torch.equal(target, source)


@pytest.mark.parametrize(
    ("kind", "size", "obs"),
    [
        (peers.Cpprb, lambda peer: peer.buffer.get_stored_size(), lambda batch: batch["obs"]),
        (peers.TorchRL, lambda peer: len(peer.buffer), lambda batch: batch["obs"]),
        (peers.SB3, lambda peer: peer.buffer.size() * 8, lambda batch: batch.observations),
        (peers.PlainTorch, lambda peer: len(peer.masses), lambda batch: batch[0]),
        slow(peers.Tianshou, lambda peer: len(peer.buffer), lambda batch: batch.obs),
        slow(
            peers.Flashbax,
            lambda peer: np.count_nonzero(leaves(peer)),
            lambda batch: batch.experience.obs,
        ),
    ],
)
def test_a_peer_starts_full_and_serves_what_its_steps_add(kind, size, obs):
    pytest.importorskip(kind.module)
    peer = kind(WORK)
    assert size(peer) == 256
    drawn = np.concatenate([obs(peer.step()) for _ in range(64)])
    assert drawn.shape == (64 * 32, 5)
    # After one lap, only the four steps that are taken in turn are left.
    assert len(np.unique(drawn[32 * 32 :], axis=0)) == 4 * 8


@pytest.mark.parametrize("envs", [1, 8])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (peers.Cpprb, lambda batch: batch["obs"]),
        (peers.TorchRL, lambda batch: batch["obs"]),
        (peers.PlainTorch, lambda batch: batch[0]),
        slow(peers.Tianshou, lambda batch: batch.obs),
        slow(peers.Flashbax, lambda batch: batch.indices[:, None]),
    ],
)
def test_the_errors_of_a_peers_step_steer_its_next_draw(kind, name, envs, monkeypatch):
    pytest.importorskip(kind.module)
    monkeypatch.setattr(Workload, "errors", lambda _, count: torch.ones(count))
    monkeypatch.setattr(Workload, "updates", lambda _: [torch.full((2048,), 1e-5)])
    peer = kind(replace(WORK, rows=4096, envs=envs, batch=2048))
    first, second = ([tuple(row) for row in name(peer.step()).tolist()] for _ in range(2))
    # Without the update, over a third would be drawn again.
    assert sum(map(set(first).__contains__, second)) < 0.05 * 2048


@pytest.mark.slow
def test_flashbax_changes_its_state_in_place_and_has_finished_when_a_step_returns():
    jax = pytest.importorskip("jax")
    pytest.importorskip("flashbax")
    peer = peers.Flashbax(WORK)
    before = peer.state
    address = before.experience.obs.unsafe_buffer_pointer()
    batch = peer.step()
    assert all(array.is_ready() for array in jax.tree.leaves((peer.state, batch)))
    assert before.experience.obs.is_deleted()
    assert peer.state.experience.obs.unsafe_buffer_pointer() == address


def test_the_plain_torch_buffer_draws_and_weighs_by_priority():
    peer = peers.PlainTorch(WORK)
    errors = torch.ones(256)
    errors[7] = -(255 ** (1 / peers.ALPHA))
    peer.update(torch.arange(256), errors)

    batch, weights, rows = peer.sample(10_000)

    assert (rows == 7).float().mean() == pytest.approx(0.5, abs=0.03)
    torch.testing.assert_close(weights, torch.where(rows == 7, 255**-peers.BETA, 1.0))
    assert torch.equal(batch[0], peer.fields.obs[rows])
