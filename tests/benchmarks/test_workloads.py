"""Contenders must do the work that they are timed for."""

import numpy as np
import pytest
import torch

from benchmarks.workloads import peers
from benchmarks.workloads.lanes import Lanes, memcpy
from benchmarks.workloads.steps import Workload

CPU = torch.device("cpu")
WORK = Workload(rows=260, envs=8, batch=32, state=5, action=2, device=CPU)


@pytest.mark.parametrize("name", ["discard", "tail", "topk", "topk, preallocated"])
def test_every_turn_of_a_compaction_gathers_the_best_rows_anew(name):
    lanes = Lanes(3, 40, CPU, state=5, action=2)
    contender = lanes.baselines().get(name) or lanes.ours(name)
    for _ in range(2):
        contender.setup()
        for field in lanes.fields:
            field.view(3, 40, -1).copy_(lanes.scores[..., None])
        best = lanes.scores.sort().values[:, 20:]
        assert not torch.equal(lanes.scores[:, :20].sort().values, best)

        contender.run()

        assert torch.equal(lanes.scores[:, :20].sort().values, best)
        for field in lanes.fields:
            assert (field.view(3, 40, -1) == lanes.scores[..., None])[:, :20].all()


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


def test_the_plain_torch_buffer_draws_and_weighs_by_priority():
    peer = peers.PlainTorch(WORK)
    errors = torch.ones(256)
    errors[7] = -(255 ** (1 / peers.ALPHA))
    peer.update(torch.arange(256), errors)

    batch, weights, rows = peer.sample(10_000)

    assert (rows == 7).float().mean() == pytest.approx(0.5, abs=0.03)
    torch.testing.assert_close(weights, torch.where(rows == 7, 255**-peers.BETA, 1.0))
    assert torch.equal(batch[0], peer.fields.obs[rows])
