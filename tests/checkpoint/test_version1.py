"""`version1.zip` was written by release 0.1, and every later one must read it. Never rewrite it.

It holds steps t = 0 to 6 of two envs, with obs t and t + 100 and rewards t and 1. The second
env terminates at t = 2. One compaction has run, and step 6 still waits for its return.
"""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import replaycompact as rc

PATH = Path(__file__).with_name("version1.zip")


def test_it_loads_and_goes_on(backend):
    buffer = rc.ReplayBuffer.load(PATH, device=backend.device, backend=backend.name)
    assert (buffer.capacity, buffer.num_envs, buffer.n_step, buffer.gamma) == (8, 2, 2, 0.5)
    assert (buffer.priority, buffer.beta) == (rc.Proportional(1.0, 0.5, 0.0), 0.75)
    assert repr(buffer.retention) == "KeepTop(fraction=0.5, recent=0.25)"
    stats = buffer.stats()
    assert [stats[name] for name in ("added", "compactions", "dropped_updates")] == [12, 1, 1]

    rows = buffer.contents()
    assert rows.key.tolist() == [0, 6, 8, 10, 5, 7, 9, 11]
    assert rows.obs["x"].dtype == torch.float32
    assert rows.obs["x"].tolist() == [[x, 0.5] for x in (0, 3, 4, 5, 102, 103, 104, 105)]
    assert rows.next_obs["id"][0].tolist() == [2, 5, 6, 7, 3, 5, 6, 7]
    assert rows.action.tolist() == [0, 3, 4, 5, -2, -3, -4, -5]
    assert rows.reward.tolist() == [0.5, 5, 6.5, 8, 1, 1.5, 1.5, 1.5]
    assert rows.discount.tolist() == [0.25, 0.25, 0.25, 0.25, 0, 0.25, 0.25, 0.25]
    assert rows.terminated.tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
    assert rows.extras["task"].tolist() == [3, 3, 3, 3, 4, 4, 4, 4]
    assert buffer.priorities(rows.key).tolist() == [8, 1, 4, 2, 3, 4, 5, 6]

    batch = buffer.sample(6)
    assert batch.key.tolist() == [9, 11, 9, 7, 0, 0]
    assert batch.weight.tolist() == pytest.approx([(4 / e) ** 0.75 for e in (5, 6, 5, 4, 8, 8)])

    buffer.end_episodes()
    rows = buffer.contents()
    assert rows.key.tolist() == [0, 10, 12, 9, 11, 13]
    assert rows.reward.tolist() == [0.5, 8, 6, 1.5, 1.5, 1]
    assert buffer.priorities([12, 13]).tolist() == [16, 7]


def test_the_documented_format_reads_without_the_library(tmp_path):
    rc.ReplayBuffer.load(PATH).save(tmp_path / "today.zip")
    for path in (PATH, tmp_path / "today.zip"):
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            names = sorted(name for name in archive.namelist() if name.startswith("rows/"))
            rows = torch.cat([safetensors.torch.load(archive.read(n))["rows"] for n in names])
        rows = rows.view(manifest["arrays"]["rows"]["shape"])
        fields = {f["name"]: f for f in manifest["settings"]["store"]["layout"]["fields"]}
        at = fields["reward"]["columns"][0]["offset"]
        rewards = rows[:, at : at + 4].view(torch.float32)
        assert sorted(rewards.view(-1).tolist()) == [0.5, 1, 1.5, 1.5, 1.5, 5, 6.5, 8]
