"""Saved files with shared frames and with sequences. Like `version1.zip`, never rewrite them."""

from pathlib import Path

import torch

import replaycompact as rc

HERE = Path(__file__).parent
VIDEO = torch.arange(24, dtype=torch.uint8)[None, :, None].repeat(1, 1, 3)


def test_shared_frames_open_whole_with_their_waiting_step():
    buffer = rc.ReplayBuffer.load(HERE / "version2_frames.zip")
    buffer.add(VIDEO[:, 12:14], [12], [1.0], VIDEO[:, 13:15], [False])
    rows = buffer.contents()
    steps = rows.action.tolist()
    assert steps[-4:] == [8, 9, 10, 11]
    assert rows.obs[..., 0].tolist() == [[t, t + 1] for t in steps]
    assert rows.next_obs[..., 0].tolist() == [[t + 2, t + 3] for t in steps]
    assert set(rows.reward.tolist()) == {1.5}


def test_sequences_open_whole_with_their_unfinished_window():
    buffer = rc.SequenceBuffer.load(HERE / "version1_sequences.zip")
    buffer.add(VIDEO[:, 6], [6], [1.0], VIDEO[:, 7], [False])
    assert buffer.contents().obs[..., 0].tolist() == [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7]]
