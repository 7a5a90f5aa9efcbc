"""Paths, atomic replacement, progress, and what a save costs in bytes."""

import multiprocessing
import os
import random
import stat
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import replaycompact as rc
from benchmarks.harness import peak_bytes
from replaycompact.checkpoint import archive
from tests.checkpoint.runs import assert_same, look, used

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, links and file limits")


def wide(rows, width, *, capacity=None, ragged=False):
    buffer = rc.ReplayBuffer(capacity or rows, num_envs=4)
    obs, flat = torch.ones(1, 1, width).expand(4, rows // 4, -1), torch.zeros(4, rows // 4)
    mask = torch.tensor([[True], [True], [True], [not ragged]]).expand_as(flat)
    buffer.extend(obs, flat, flat, obs, flat, mask=mask)
    return buffer


def test_paths_as_users_type_them(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    buffer = used()
    for path in ("plain", "~/home.zip", Path("runs/é [1]/buffer.zip")):
        buffer.save(path)
        assert len(rc.ReplayBuffer.load(path)) == len(buffer)
    files = {p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*") if p.is_file()}
    assert files == {"plain", "home.zip", "runs/é [1]/buffer.zip"}
    for folder in ("runs", "new/"):
        with pytest.raises(IsADirectoryError, match="A checkpoint is one file"):
            buffer.save(folder)
    with pytest.raises(FileNotFoundError, match="absent"):
        rc.ReplayBuffer.load("absent.zip")
    with pytest.raises(TypeError, match="path is a NoneType"):
        buffer.save(None)


@posix
def test_links_modes_and_pipes_survive_a_save(tmp_path):
    real, link, pipe = tmp_path / "real.zip", tmp_path / "latest.zip", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    used().save(link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert len(rc.ReplayBuffer.load(real)) == len(used())
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="a pipe or a device"):
        used().save(pipe)


@posix
def test_the_file_is_on_disk_before_it_is_renamed(tmp_path, monkeypatch):
    path, synced, fsync = tmp_path / "buffer.zip", [], os.fsync

    def watched(descriptor):
        found = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(found.st_mode) else found.st_size, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    used().save(path)
    assert synced == [(path.stat().st_size, False), ("folder", True)]


@posix
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9999])
def test_running_out_of_room_keeps_the_previous_checkpoint(tmp_path, share):
    import resource

    path, buffer = tmp_path / "buffer.zip", wide(1000, 100)
    buffer.save(path)
    size = path.stat().st_size
    used().save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"buffer.zip' was not saved, and is as it was: File too"):
        # The kernel then refuses writes part-way, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * size), limits[1]))
        try:
            buffer.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(look(rc.ReplayBuffer.load(path)), look(used()))


def save_for_ever(buffer, path, finished):
    torch.set_num_threads(1)
    while True:
        buffer.beta = (finished.value + 1) / 1000
        buffer.save(path)
        finished.value += 1


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path, kills):
    path, buffer, chance = tmp_path / "buffer.zip", wide(4000, 256), random.Random(0)
    buffer.beta = 0
    start = time.perf_counter()
    buffer.save(path)
    duration = time.perf_counter() - start
    context, interrupted = multiprocessing.get_context("fork"), 0
    finished = context.RawValue("i", 0)
    while interrupted < kills:
        child = context.Process(target=save_for_ever, args=(buffer, path, finished))
        child.start()
        while child.is_alive() and not any(tmp_path.glob(f".*.{child.pid}-*.partial")):
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 1.5 * duration))
        child.kill()
        child.join()
        assert child.exitcode == -9
        loaded = rc.ReplayBuffer.load(path)
        assert round(loaded.beta * 1000) - finished.value in (0, 1)
        assert_same(loaded.contents(), buffer.contents())
        partials = list(tmp_path.glob(".*.partial"))
        assert len(partials) <= 1
        interrupted += len(partials)
    buffer.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_progress_bars_lock_that_is_never_released_does_not_hang_a_checkpoint(tmp_path):
    path, buffer = tmp_path / "buffer.zip", used()
    with ThreadPoolExecutor(1) as pool, tqdm.get_lock():
        pool.submit(buffer.save, path).result(60)
        assert len(pool.submit(rc.ReplayBuffer.load, path).result(60)) == len(buffer)


def test_only_live_rows_are_written(tmp_path):
    wide(400, 100, capacity=100_000, ragged=True).save(tmp_path / "buffer.zip")
    assert 300 * 800 < (tmp_path / "buffer.zip").stat().st_size < 300 * 850 + 10_000


@pytest.mark.parametrize("ragged", [False, True])
def test_memory_grows_by_a_chunk_and_not_by_a_copy(tmp_path, ragged):
    path, cpu = tmp_path / "buffer.zip", torch.device("cpu")
    wide(8, 2, ragged=ragged).save(path)
    rc.ReplayBuffer.load(path)
    buffer = wide(100_000, 256, ragged=ragged)
    saving = peak_bytes(lambda: buffer.save(path), cpu)
    if saving is None:
        pytest.skip("this system has no high-water mark that can be reset")
    loading = peak_bytes(lambda: rc.ReplayBuffer.load(path), cpu)
    assert buffer.nbytes > 200e6
    assert saving < 30e6 and 0.7 * buffer.nbytes < loading < buffer.nbytes + 60e6
    with zipfile.ZipFile(path) as file:
        assert max(member.file_size for member in file.infolist()) <= 64e6
    path.unlink()


def test_progress_shows_only_when_long(tmp_path, capsys, monkeypatch):
    for seconds, shown in ((3600, False), (0, True)):
        monkeypatch.setattr(archive, "QUIET_SECONDS", seconds)
        used().save(tmp_path / "buffer.zip")
        rc.ReplayBuffer.load(tmp_path / "buffer.zip")
        text = capsys.readouterr().err
        assert ("Saving" in text and "Loading" in text) if shown else not text
