"""Checkpoints of compressed frames: their size, their format, and damage to them."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.frames.compressed import saving
from tests.conftest import BACKENDS
from tests.frames.compressed.scenes import Scenes, compressed
from tests.frames.streams import assert_same

FRAMES = compressed(frames_per_row=1.5, max_bytes=50_000)


def used(steps=12, frames=FRAMES, backend=BACKENDS[0]):
    buffer = backend.buffer(256, num_envs=2, n_step=2, frames=frames, retention=rc.KeepTop())
    Scenes(2, (1, 200)).feed(steps, buffer)
    return buffer


def test_every_back_end_saves_the_same_bytes_and_loads_them(backend, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 500)
    steps = 3 if backend.interpreted else 30
    state, expected = used(steps, backend=backend).state_dict(), used(steps).state_dict()
    assert state["settings"]["frames"] == expected["settings"]["frames"]
    assert_same(
        *[{n: a for n, a in s["arrays"].items() if "frames" in n} for s in (state, expected)]
    )
    loaded = used(0, backend=backend)
    loaded.load_state_dict(expected)
    assert_same(loaded.contents(), used(steps).contents())


def test_files_and_pickles_stay_compressed(tmp_path):
    ours, raw = (rc.ReplayBuffer(500, frames=f) for f in (compressed(), rc.SharedFrames(4)))
    Scenes(1, (1, 4000), cuts=0).feed(500, ours, raw)
    ours.save(path := tmp_path / "buffer.zip")
    assert max(path.stat().st_size, len(pickle.dumps(ours))) < len(pickle.dumps(raw)) / 3
    assert rc.ReplayBuffer.load(path).frames == compressed()


def test_only_compressed_frames_need_the_fourth_version():
    states = [
        used(n, frames).state_dict() for n in (0, 3) for frames in (FRAMES, rc.SharedFrames(4))
    ]
    assert [state["version"] for state in states] == [4, 2, 4, 2]
    # An earlier release passes these to its own SharedFrames.
    assert list(states[3]["settings"]["frames"]["options"]) == [
        "stack",
        "dim",
        "keys",
        "frames_per_row",
    ]


def test_a_committed_file_opens_whole_with_its_waiting_step():
    """Like `version1.zip`, never rewrite it."""
    video = torch.arange(1, 101, dtype=torch.uint8).repeat(1, 24, 1)
    video[0, range(24), range(0, 96, 4)] = 0
    video[:, 11:] += 100
    buffer = rc.ReplayBuffer.load(Path(__file__).parents[2] / "checkpoint/version4_compressed.zip")
    buffer.add(video[:, 12:14], [12], [1.0], video[:, 13:15], [False])
    rows = buffer.contents()
    assert buffer.frames == compressed(2, max_bytes=20_000)
    assert rows.action.tolist() == list(range(12))
    assert torch.equal(rows.obs, torch.cat([video[:, t : t + 2] for t in range(12)]))
    assert torch.equal(rows.next_obs, torch.cat([video[:, t + 2 : t + 4] for t in range(12)]))


def test_the_documented_format_gives_the_frames():
    ours, raw = (
        used().state_dict(),
        used(frames=rc.SharedFrames(4, frames_per_row=1.5)).state_dict(),
    )
    arrays = {name: array.numpy() for name, array in ours["arrays"].items()}
    bases = np.concatenate([np.zeros((1, 224), np.uint8), arrays["frames.bases"]])
    deltas, frames = np.split(arrays["frames.deltas"], arrays["frames.sizes"].cumsum()[:-1]), []
    for base, delta in zip(arrays["frames.base_of"], deltas, strict=False):
        frames.append(frame := bases[base].copy())
        if len(delta):
            count, groups = delta[:4].view("<u4")[0], np.unpackbits(delta[4:8], bitorder="little")
            masks = np.zeros(7, np.uint8)
            masks[groups[:7] > 0] = delta[8 + 4 * count :][: groups.sum()]
            changed = np.unpackbits(masks, bitorder="little") > 0
            frame.view("<u4")[changed] = delta[8:][: 4 * count].view("<u4")
    found = sorted(frame[:200].tobytes() for frame in frames)
    assert found == sorted(frame.numpy().tobytes() for frame in raw["arrays"]["frames"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, a: a["frames.base_of"][0].fill_(-1), "base that is not there"),
        (lambda s, a: a["frames.base_of"][-1].fill_(10**6), "base that is not there"),
        (lambda s, a: a["frames.sizes"][0].fill_(-16), "impossible size"),
        (lambda s, a: a["frames.sizes"][0].fill_(17), "impossible size"),
        (lambda s, a: a["frames.sizes"][0].fill_(1024), "impossible size"),
        (lambda s, a: a["frames.sizes"].zero_(), "the array 'frames.deltas' is"),
        (lambda s, a: a["frames.deltas"][:4].fill_(255), "its own counts"),
        (lambda s, a: a["frames.deltas"][7].fill_(128), "its own counts"),
        (lambda s, a: a["frames.deltas"].zero_(), "its own counts"),
        (lambda s, a: a["frames.drift"].fill_(-1), "drift"),
        (lambda s, a: a["frames.latest"][0].fill_(10**9), "another env's frame"),
        (lambda s, a: a.pop("frames.bases"), "'frames.bases' is missing"),
        (lambda s, a: s.update(bases=10**12), "more base frames"),
        (lambda s, a: s.update(bases=None), "base frames is None"),
        (lambda s, a: s.update(allowed_bytes=10**6), "exceed max_bytes"),
        (lambda s, a: s["options"].update(max_bytes=100), "max_bytes is 100"),
        (lambda s, a: s["options"].update(compress=False, max_bytes=None), "'frames' is missing"),
    ],
)
def test_an_unsound_state_changes_nothing(change, message):
    state, buffer = used().state_dict(), used(5)
    change(state["settings"]["frames"], state["arrays"])
    with pytest.raises(ValueError, match=f"The state dict is damaged: .*{message}"):
        buffer.load_state_dict(state)
    assert_same(buffer.contents(), used(5).contents())


def test_a_flipped_bit_is_refused_or_changes_only_pixels():
    """The torch back end checks every index that it reads by."""
    rng, state, refused = np.random.default_rng(0), used().state_dict(), 0
    buffer = used(0, backend=BACKENDS[1])
    for name in ["frames.deltas"] * 20 + ["frames.sizes", "frames.base_of"] * 5:
        damaged = copy.deepcopy(state)
        raw = damaged["arrays"][name].view(torch.uint8)
        raw[rng.integers(len(raw))] ^= 1 << int(rng.integers(8))
        try:
            buffer.load_state_dict(damaged)
        except ValueError:
            refused += 1
        else:
            assert len(buffer.contents().obs) == len(state["arrays"]["keys"])
    assert 8 < refused < 30
