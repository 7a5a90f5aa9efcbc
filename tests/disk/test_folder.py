"""A buffer with `folder=` does what one in memory does, and its rows really are in files there."""

import copy
import errno
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import replaycompact as rc
from benchmarks.disk import descriptors
from replaycompact.disk import FileAllocator, files
from replaycompact.store import memory
from tests.checkpoint.runs import ENVS, KeepRewarding, assert_same, look, play, used
from tests.interrupting import interrupted

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="finds the nameless files in /proc"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "scratch" / "replay"


def reserved(folder):
    """The bytes of disk that each of this process's files there takes."""
    gc.collect()
    return sorted(os.fstat(number).st_blocks * 512 for number in descriptors(folder))


def steps(count, width=1000):
    obs = torch.arange(count * width, dtype=torch.float32).view(1, count, width)
    return obs, obs[..., 0], obs[..., 1], obs + width, torch.zeros(1, count, dtype=torch.bool)


def filled(folder, capacity=100, **options):
    """It has 50 rows of 8 kB."""
    buffer = rc.ReplayBuffer(capacity, folder=folder, seed=0, **options)
    buffer.extend(*steps(50))
    return buffer


@contextmanager
def files_of_at_most(nbytes):
    """The system then refuses to reserve more, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {"n_step": 1},
        {"retention": rc.KeepNewest()},
        {"retention": KeepRewarding()},
        {"n_step": 1, "frames": rc.SharedFrames(stack=1, frames_per_row=2)},
    ],
    ids=["plain", "ring", "own policy", "frames"],
)
def test_a_run_is_the_same_as_in_memory(backend, options, folder, tmp_path):
    def run(folder):
        buffer = used(folder=folder, backend=backend, **options)
        seen = look(buffer)
        for capacity in (60, 18):
            buffer.resize(capacity)
            seen += play(buffer, range(capacity, capacity + 20))
        buffer.save(tmp_path / "saved.zip")
        buffer = rc.ReplayBuffer.load(
            tmp_path / "saved.zip", folder=folder, retention=buffer.retention
        )
        return buffer, seen + play(buffer, range(100, 120))

    buffer, seen = run(folder)
    assert_same(seen, run(None)[1])
    assert len(reserved(folder)) == (2 if "frames" in options else 1)
    assert f"folder='{folder}'" in repr(buffer)


def test_sequences_are_the_same_as_in_memory(folder, tmp_path):
    def run(folder):
        buffer = rc.SequenceBuffer(10, 4, 1, folder=folder, seed=0)
        buffer.extend(*steps(60, 5))
        buffer.save(tmp_path / "saved.zip")
        return buffer, rc.SequenceBuffer.load(tmp_path / "saved.zip", folder=folder)

    on_disk = run(folder)
    assert_same(*([buffer.sample(8) for buffer in pair] for pair in (on_disk, run(None))))
    assert len(reserved(folder)) == 2
    assert f"folder='{folder}'" in repr(on_disk[1])


def test_a_dataset_goes_to_the_folder(folder):
    names = "obs", "action", "reward", "next_obs", "terminated"
    data = {name: array[0].numpy() for name, array in zip(names, steps(50), strict=True)}
    buffer = rc.ReplayBuffer.from_dataset(data, like=filled(None), folder=folder)
    assert_same(look(buffer), look(rc.ReplayBuffer.from_dataset(data)))
    assert sum(reserved(folder)) >= 50 * 8000


def test_all_the_space_is_taken_at_once_and_goes_with_the_buffer(folder):
    buffer = filled(folder, 1000)
    [size] = reserved(folder)
    assert size >= 1000 * 8000
    buffer.resize(100)
    [size] = reserved(folder)
    assert 100 * 8000 <= size < 200 * 8000
    batch = buffer.sample(4)
    del buffer
    assert descriptors(folder) == [] == list(folder.iterdir())
    assert torch.equal(batch.obs[:, 0], batch.action)


def test_space_is_taken_by_writing_where_it_cannot_be_reserved(folder, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    buffer = filled(folder, 1000)
    assert sum(reserved(folder)) >= 1000 * 8000
    assert_same(look(buffer), look(filled(None, 1000)))


def test_a_killed_process_leaves_nothing(folder):
    program = (
        "import os, sys, torch, replaycompact as rc\n"
        "buffer = rc.ReplayBuffer(100, folder=sys.argv[1], backend='torch')\n"
        "buffer.add(*torch.zeros(5, 1))\n"
        "assert sys.argv[1] in open('/proc/self/maps').read()\n"
        "os.kill(os.getpid(), 9)"
    )
    root = Path(rc.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", program, folder], cwd=root).returncode == -9
    assert list(folder.iterdir()) == []


def test_a_folder_that_was_cleared_away_or_left_behind_still_serves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = filled("relative")
    (tmp_path / "relative").rmdir()
    monkeypatch.chdir("/")
    buffer.resize(200)
    assert len(buffer) == 50
    assert len(reserved(tmp_path / "relative")) == 1


def test_one_made_in_inference_mode_can_be_used_outside_it(folder):
    with torch.inference_mode():
        buffer = filled(folder)
    buffer.update(buffer.newest_keys(), reward=torch.tensor([7.0]))
    assert buffer.contents().reward[-1] == 7


def test_bad_folders_are_refused_when_the_buffer_is_made(tmp_path):
    for bad in (3, "", True):
        with pytest.raises(TypeError, match=f"folder is {bad!r}. Pass a folder's name"):
            rc.ReplayBuffer(10, folder=bad)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"folder is '.*file', but it cannot be used.*another folder"):
        rc.ReplayBuffer(10, folder=tmp_path / "file")


def test_a_gpu_is_refused_with_the_remedy(folder):
    with pytest.raises(ValueError, match="Pass device='cpu' with sample_device='cuda:0'"):
        FileAllocator(folder).attach(SimpleNamespace(device=torch.device("cuda:0")))
    assert not folder.exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_served_but_holds_no_rows(folder, tmp_path):
    with pytest.raises(ValueError, match="sample_device='cuda:0'"):
        rc.ReplayBuffer(10, device="cuda", folder=folder)
    (like := filled(None, device="cuda", backend="torch")).save(tmp_path / "saved.zip")
    with pytest.raises(ValueError, match="sample_device='cuda:0'"):
        rc.ReplayBuffer.load(tmp_path / "saved.zip", folder=folder)
    options = {"folder": folder, "device": "cpu", "sample_device": "cuda"}
    assert rc.ReplayBuffer.load(tmp_path / "saved.zip", **options).sample(2).obs.is_cuda
    names = "obs", "action", "reward", "next_obs", "terminated"
    data = {name: array[0] for name, array in zip(names, steps(5), strict=True)}
    assert rc.ReplayBuffer.from_dataset(data, like=like, folder=folder).sample(2).obs.is_cuda


# A full disk


@pytest.mark.parametrize("frames", [None, rc.SharedFrames(stack=1)])
def test_a_full_disk_refuses_the_first_add_which_works_once_there_is_room(frames, folder):
    buffer = rc.ReplayBuffer(1000, folder=folder, seed=0, frames=frames)
    with files_of_at_most(2_000_000), pytest.raises(OSError, match=r"reserved.*Free some space"):
        buffer.extend(*steps(50))
    assert (len(buffer), reserved(folder)) == (0, [])
    buffer.extend(*steps(50))
    assert_same(look(buffer), look(filled(None, 1000, frames=frames)))


@pytest.mark.parametrize("frames", [None, rc.SharedFrames(stack=1)])
def test_a_full_disk_costs_a_resize_or_a_load_nothing(frames, folder, tmp_path):
    buffer, large = filled(folder, frames=frames), filled(None, 1000, frames=frames)
    large.save(tmp_path / "large.zip")
    before, space = look(buffer), reserved(folder)
    for call in (
        lambda: buffer.resize(1000),
        lambda: buffer.load_state_dict(large.state_dict()),
        lambda: rc.ReplayBuffer.load(tmp_path / "large.zip", folder=folder),
    ):
        with files_of_at_most(2_000_000), pytest.raises(OSError, match=f"folder is '{folder}'"):
            call()
        assert_same(look(buffer), before)
        assert reserved(folder) == space


def test_more_than_the_disk_has_is_refused_before_any_is_taken(folder, monkeypatch):
    buffer = rc.ReplayBuffer(2 * shutil.disk_usage(folder.parents[1]).total // 10**7, folder=folder)
    monkeypatch.setattr(files, "mapped", lambda *_: pytest.fail("it tried to take the space"))
    obs = np.zeros((1, 5 * 10**6), np.uint8)
    with pytest.raises(OSError, match=r"bytes in folder .* a capacity under \d") as caught:
        buffer.add(obs, [0], [0.0], obs, [False])
    assert caught.value.errno == errno.ENOSPC
    with pytest.raises(OSError, match=r"only [\d,]+ are free"):
        FileAllocator(folder).allocate(2**60, torch.device("cpu"))


def test_an_interrupted_resize_keeps_the_rows_and_leaks_no_file(folder):
    buffer = filled(folder, 60)
    before = buffer.contents()
    for point in range(1, 200, 3):
        assert interrupted(lambda: buffer.resize(70), point)
        assert_same(buffer.contents(), before)
    assert len(reserved(folder)) == 1


# Too little memory


def test_rows_that_outgrow_memory_are_sent_to_a_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100_000)
    monkeypatch.setattr(files, "is_in_memory", lambda folder: False)
    with pytest.raises(MemoryError, match="on disk instead, pass folder="):
        filled(None)
    buffer = filled(folder)
    for copied in (buffer.state_dict, lambda: pickle.dumps(buffer)):
        with pytest.raises(MemoryError, match="Call save"):
            copied()
    buffer.save(tmp_path / "saved.zip")
    with pytest.raises(MemoryError, match="folder="):
        rc.ReplayBuffer.load(tmp_path / "saved.zip")
    assert len(copy.deepcopy(buffer)) == 50
    with pytest.raises(MemoryError, match=r"keys and priorities need .* even with folder="):
        buffer.resize(10_000)


def test_a_folder_that_is_itself_in_memory_is_held_to_that(folder, monkeypatch):
    def mount(*kinds):
        mounts = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in kinds]
        monkeypatch.setattr(files.psutil, "disk_partitions", lambda all: mounts)

    monkeypatch.setattr(memory, "free_bytes", lambda device: 100_000)
    mount(("/", "ext4"), (folder.parent, "tmpfs"))
    with pytest.raises(OSError, match="100,000 are free"):
        filled(folder)
    mount(("/", "tmpfs"), (folder, "xfs"))
    assert len(filled(folder)) == 50


# Copies and other processes


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, copy.copy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_a_copy_has_files_of_its_own(copied, folder):
    buffer = used(folder=folder)
    twin, before = copied(buffer), look(buffer)
    assert len(reserved(folder)) == 2
    seen = play(twin, range(30, 50))
    assert_same(look(buffer), before)
    assert_same(play(buffer, range(30, 50)), seen)


def test_a_pickle_opens_in_memory_where_its_folder_is_missing(folder):
    torch.save(buffer := used(folder=folder), file := io.BytesIO())
    folder.rmdir()
    with pytest.warns(RuntimeWarning, match="now in memory"):
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(look(twin), look(buffer))
    assert not folder.exists()


def test_a_state_dict_leaves_each_buffer_where_it_is(folder):
    on_disk, in_memory = rc.ReplayBuffer(6, num_envs=ENVS, folder=folder), used()
    on_disk.load_state_dict(in_memory.state_dict())
    in_memory.load_state_dict(on_disk.state_dict())
    assert len(reserved(folder)) == 1
    assert ("folder" in repr(on_disk), "folder" in repr(in_memory)) == (True, False)
    assert_same(play(on_disk, range(9)), play(in_memory, range(9)))


def test_a_forked_child_is_refused_and_can_make_its_own(folder, tmp_path):
    buffer, in_memory = filled(folder), filled(None)
    before, keys = look(buffer), buffer.newest_keys()
    ring = filled(folder, retention=rc.KeepNewest())
    ring.load_state_dict(ring.state_dict())
    slices = rc.Slices(ring, 2)

    def child():
        torch.set_num_threads(1)
        for call in (
            lambda: buffer.add(*(array[:, 0] for array in steps(1))),
            lambda: buffer.extend(*steps(100)),
            lambda: buffer.sample(2),
            lambda: buffer.get(keys),
            lambda: buffer.update(keys, reward=[1.0]),
            lambda: buffer.update_priorities(keys, [1.0]),
            lambda: buffer.compact(10),
            lambda: buffer.resize(10),
            lambda: buffer.save(tmp_path / "child.zip"),
            lambda: pickle.dumps(buffer),
            lambda: len(buffer),
            lambda: slices.sample(2),
            buffer.end_episodes,
            buffer.contents,
        ):
            with pytest.raises(RuntimeError, match="was forked"):
                call()
        assert len(in_memory) == len(filled(folder)) == 50

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    assert_same(look(buffer), before)


def test_a_forked_child_neither_holds_the_space_nor_frees_it(folder):
    held, context = [filled(folder), filled(folder)], multiprocessing.get_context("fork")
    dropped, done = context.Event(), context.Event()
    process = context.Process(target=lambda: (held.pop(), dropped.set(), done.wait(60)))
    process.start()
    try:
        assert dropped.wait(60)
        assert_same(look(held[1]), look(filled(None)))
        numbers = descriptors(folder)
        del held[0]
        [gone] = set(numbers) - set(descriptors(folder))
        assert os.stat(f"/proc/{process.pid}/fd/{gone}").st_size == 0
    finally:
        done.set()
        process.join()


def compressed(folder):
    frames = rc.SharedFrames(stack=1, compress=True)
    buffer = rc.ReplayBuffer(1000, folder=folder, frames=frames, seed=0)
    buffer.extend(*steps(1000))
    return buffer


def test_compressed_frames_leave_the_program_files_to_open(folder):
    expected = compressed(None).contents()
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 10, before[1]))
    try:
        buffer = compressed(folder)
        with ExitStack() as opened:
            for _ in range(100):
                opened.enter_context(open(os.devnull))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert len(reserved(folder)) > 10
    assert torch.equal(buffer.contents().next_obs, expected.next_obs)


def test_too_many_open_files_names_the_limit(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(files, "mapped", refuse)
    with pytest.raises(OSError, match="ulimit -n"):
        rc.ReplayBuffer(10, folder=folder)


def test_a_folder_cannot_be_assigned(folder):
    for buffer in (rc.ReplayBuffer(10), rc.SequenceBuffer(10, 4, 2), filled(folder)):
        with pytest.raises(AttributeError, match=r"folder of a \w+ cannot be assigned"):
            buffer.folder = folder / "other"


# Advice to the system


@pytest.fixture
def advice(monkeypatch):
    given = []

    class Spy(mmap.mmap):
        def madvise(self, *arguments):
            given.append(arguments)
            super().madvise(*arguments)

    monkeypatch.setattr(mmap, "mmap", Spy)
    return given


@pytest.mark.parametrize(("width", "narrow"), [(100, True), (10_000, False)])
def test_reading_ahead_stops_only_while_narrow_rows_are_drawn(width, narrow, folder, advice):
    buffer = rc.ReplayBuffer(10, folder=folder)
    buffer.extend(*steps(20, width))
    advice.clear()
    buffer.sample(4)
    assert advice == [(mmap.MADV_RANDOM,), (mmap.MADV_NORMAL,)] * narrow


def test_many_files_are_advised_only_after_a_read_from_the_disk(folder, advice, monkeypatch):
    buffer, reads = compressed(folder), iter([5, 5, 6])
    monkeypatch.setattr("replaycompact.disk.advice._disk_reads", lambda: next(reads))
    for missed in (True, False, True):
        advice.clear()
        buffer.sample(4)
        assert set(advice) == ({(mmap.MADV_RANDOM,), (mmap.MADV_NORMAL,)} if missed else set())


def test_each_block_is_unmapped_once_a_lap_and_keeps_its_rows(folder, advice):
    options = {"retention": rc.KeepNewest(), "seed": 0}
    buffers = [rc.ReplayBuffer(25, folder=place, **options) for place in (folder, None)]
    data = steps(50, 40_000)  # 25 rows of 320 kB lie in four blocks
    for step in range(50):
        for buffer in buffers:
            buffer.add(*(array[:, step] for array in data))
        assert_same(*(buffer.contents() for buffer in buffers))
    assert advice == [(mmap.MADV_DONTNEED, block * 2**21, 2**21) for block in range(4)] * 2


def test_a_compaction_unmaps_the_slots_that_rows_move_to(folder, advice):
    buffer = rc.ReplayBuffer(25, folder=folder)
    buffer.extend(*steps(25, 40_000))
    advice.clear()
    buffer.compact(10)
    assert advice == [(mmap.MADV_DONTNEED, 0, 2 * 2**21)]
