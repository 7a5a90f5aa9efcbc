"""Checkpoints of buffers with shared frames. `tests/frames` resumes them in random runs."""

import json
import zipfile

import pytest
import torch

import replaycompact as rc
from benchmarks.harness import peak_bytes
from tests.frames.streams import Stream, assert_same

FRAMES = rc.SharedFrames(4, frames_per_row=1.5)


def used(steps=12, frames=FRAMES, **options):
    buffer = rc.ReplayBuffer(64, num_envs=2, n_step=2, frames=frames, seed=0, **options)
    Stream(2).feed(steps, buffer)
    return buffer


def test_only_frames_in_use_are_saved_and_any_back_end_loads_them(backend, tmp_path):
    buffer = used(40)
    buffer.compact(8)
    buffer.save(path := tmp_path / "buffer.zip")
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert manifest["arrays"]["frames"]["shape"] == [buffer.stats()["frames"], 5]
    loaded = rc.ReplayBuffer.load(path, device=backend.device, backend=backend.name)
    assert loaded.frames == FRAMES
    assert_same(loaded.contents(), buffer.contents())


def test_memory_grows_by_a_chunk_and_not_by_a_copy(tmp_path):
    path, cpu = tmp_path / "buffer.zip", torch.device("cpu")
    used().save(path)
    rc.ReplayBuffer.load(path)
    buffer, flat = rc.ReplayBuffer(400, frames=rc.SharedFrames(1)), torch.zeros(1, 400)
    frames = torch.arange(1.0, 402)[None, :, None].expand(-1, -1, 100_000)
    buffer.extend(frames[:, :-1], flat, flat, frames[:, 1:], flat)
    saving = peak_bytes(lambda: buffer.save(path), cpu)
    if saving is None:
        pytest.skip("this system has no high-water mark that can be reset")
    loading = peak_bytes(lambda: rc.ReplayBuffer.load(path), cpu)
    assert saving < 30e6 and path.stat().st_size > 160e6 and loading < 160e6 + 60e6
    path.unlink()


def test_only_shared_frames_need_the_second_version():
    buffers = [used(frames=frames, retention=rc.KeepTop()) for frames in (FRAMES, None)]
    assert [buffer.state_dict()["version"] for buffer in buffers] == [2, 1]


def test_the_documented_format_gives_the_stacks():
    state = (buffer := used()).state_dict()
    arrays, fields = state["arrays"], state["settings"]["store"]["layout"]["fields"]
    at = {field["name"]: field["columns"][0]["offset"] for field in fields if field["columns"]}
    cells = [arrays["rows"][:, at[name] :][:, :16].contiguous() for name in ("obs", "next_obs")]
    held = [arrays[f"pending.column{i}"] for i in (0, 2)]
    every = [x.view(torch.int32).view(-1) for x in (*cells, *held, arrays["frames.latest"])]
    listed = torch.cat([*every, torch.zeros(1, dtype=torch.int32)]).unique()
    frames = torch.cat([torch.zeros(1, 5, dtype=torch.uint8), arrays["frames"]])
    obs, rows = frames[torch.searchsorted(listed, every[0])].view(-1, 4, 5), buffer.contents()
    assert torch.equal(obs[arrays["keys"].argsort()], rows.obs[rows.key.argsort()])


def test_a_buffer_with_no_rows_yet():
    buffer = used(frames=rc.SharedFrames(2))
    buffer.load_state_dict(used(0).state_dict())
    assert (buffer.frames, len(buffer), buffer.stats()["frames"]) == (FRAMES, 0, 0)
    Stream(2).feed(12, buffer)
    assert_same(buffer.contents(), used().contents())


def test_shared_and_unshared_states_do_not_mix():
    with pytest.raises(ValueError, match=r"saved with shared frames.*made without"):
        used(frames=None).load_state_dict(used().state_dict())
    with pytest.raises(ValueError, match=r"saved without shared frames.*made with them"):
        used().load_state_dict(used(frames=None).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, a: a["rows"][0, :4].fill_(255), "another env's frame"),
        (lambda s, a: a["frames.latest"][0].fill_(10**9), "another env's frame"),
        (lambda s, a: a["frames.latest"][1].fill_(1), "another env's frame"),
        (lambda s, a: a["pending.column0"].fill_(127), "another env's frame"),
        (lambda s, a: a["frames.room"].add_(1), "room for more frames"),
        (lambda s, a: a["frames.room"].fill_(-1), "room for more frames"),
        (lambda s, a: a.update(frames=a["frames"][1:]), "the array 'frames' is"),
        (lambda s, a: s["frames"]["options"].update(stack=2), "does not match"),
        (lambda s, a: s["frames"]["options"].update(dim=5), "along dim=5"),
        (lambda s, a: s["frames"].update(evictions=-1), "frame_evictions is -1"),
        (lambda s, a: s["store"].update(layout=None), "does not match"),
    ],
)
def test_an_unsound_state_changes_nothing(change, message):
    state, buffer = used().state_dict(), used(5)
    change(state["settings"], state["arrays"])
    with pytest.raises(ValueError, match=f"The state dict is damaged: .*{message}"):
        buffer.load_state_dict(state)
    assert_same(buffer.contents(), used(5).contents())
