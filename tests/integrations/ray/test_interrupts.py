"""After Ctrl-C at any point of a write, a handle's waiting rows are whole and there once."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import replaycompact as rc
from tests.interrupting import interrupted

Stage = pytest.importorskip("replaycompact.integrations.ray.stage").Stage
SETTINGS = SimpleNamespace(
    num_envs=1, n_step=1, gamma=1, storage_dtypes=None, slots=64, write_batch=4
)


def extend(stage, start):
    names = torch.arange(start, start + 2)[None]
    stage.take(rc.ReplayBuffer.extend, stage.front, names, names, names, names, names < 0)


def test_an_extend_that_fills_a_block():
    for point in itertools.count(1, 3):
        stage = Stage(SETTINGS, SimpleNamespace(agree=lambda layout: layout))
        extend(stage, 0)
        if not interrupted(lambda stage=stage: extend(stage, 2), point):
            break
        extend(stage, 4)
        stage.compact(0)
        rows = torch.cat([torch.from_numpy(block.rows) for block in stage.blocks])
        assert stage.layout.views(rows)[0].tolist() in ([0, 1, 4, 5], [0, 1, 2, 3, 4, 5]), point
    assert point > 100
