"""The threads of a torch before 2.10, which has no `torch_parallel_for`."""

import pytest
import torch

import replaycompact as rc
from replaycompact.kernels.on_numba import threads


def kept(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        generator = torch.Generator().manual_seed(0)
        scores = torch.randperm(7 * 40_000, generator=generator).view(7, -1)
        least = scores.sort().values[:, 30_000:]
        rows = rc.compact_(scores[..., None].repeat(1, 1, 8), scores, 10_000)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(rows[..., 7].sort().values, least)
    return rows


@pytest.mark.skipif(threads._openmp_parallel is None, reason="this torch has no OpenMP")
def test_torchs_openmp_team_gives_what_one_thread_gives(monkeypatch):
    teams = []

    def run(member, team, size, flags, real=threads._openmp_parallel):
        teams.append(size)
        real(member, team, size, flags)

    monkeypatch.setattr(threads, "_parallel_for", None)
    monkeypatch.setattr(threads, "_openmp_parallel", run)
    assert torch.equal(kept(3), kept(1))
    assert set(teams) == {3}


def test_with_neither_one_thread_does_it_and_says_once_what_more_would_need(monkeypatch, caplog):
    monkeypatch.setattr(threads, "_parallel_for", None)
    monkeypatch.setattr(threads, "_openmp_parallel", None)
    threads._say_what_threads_need.cache_clear()
    kept(2)
    assert sum("torch 2.10" in line for line in caplog.messages) == 1
