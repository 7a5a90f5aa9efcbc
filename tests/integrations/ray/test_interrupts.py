"""After Ctrl-C at any point of a write, a handle's waiting rows are whole and there once."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.interrupting import interrupted

Packer = pytest.importorskip("replaycompact.integrations.ray.packer").Packer
SETTINGS = SimpleNamespace(
    num_envs=1, n_step=1, gamma=1, storage_dtypes=None, slots=64, write_batch=4
)


def extend(intake, start):
    names = torch.arange(start, start + 2)[None]
    intake.extend((names, names, None, names, names < 0, None, names), None, None)


def test_an_extend_that_fills_a_block():
    for point in itertools.count(1, 3):
        packer = Packer(SETTINGS, SimpleNamespace(agree=lambda layout: layout))
        extend(intake := packer.intake(), 0)
        if not interrupted(lambda intake=intake: extend(intake, 2), point):
            break
        extend(intake, 4)
        packer.drain()
        rows = torch.cat([torch.from_numpy(block.rows) for block in packer.blocks])
        assert packer.store.layout.views(rows)[0].tolist() in ([0, 1, 4, 5], [0, 1, 2, 3, 4, 5]), (
            point
        )
    assert point > 100
