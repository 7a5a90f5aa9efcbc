"""After Ctrl-C at any point of an `extend`, the indices that later ones return name their rows."""

import itertools

import pytest
import torch

from tests.interrupting import interrupted

TensorDict = pytest.importorskip("tensordict").TensorDict
make_replay_buffer = pytest.importorskip("replaycompact.integrations.torchrl").make_replay_buffer


@pytest.mark.filterwarnings("ignore:The rows have the new entries")
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_an_extend_that_brings_a_new_entry(stride):
    def rows(name, **more):
        return TensorDict({"name": torch.tensor([name]), **more}, [1])

    for point in itertools.count(1, stride):
        buffer, wider = make_replay_buffer(8), rows(2, extra=torch.ones(1))
        first = buffer.extend(rows(1))
        if not interrupted(lambda buffer=buffer, wider=wider: buffer.extend(wider), point):
            break
        last = buffer.extend(rows(3, extra=torch.ones(1)))
        assert buffer[torch.cat([first, last])]["name"].tolist() == [1, 3], point
    assert point > 100
