"""Sizes at which several programs share the work, which the other tests' frames never reach."""

import pytest

import replaycompact as rc
from tests.conftest import BACKENDS, triton_or_skip
from tests.frames.streams import Stream, assert_same

triton_or_skip()
pytestmark = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.name == "triton"], ids="-".join
)


def reverse_programs(backend, monkeypatch):
    """Have the interpreter run each grid backwards. A GPU chooses its own order."""
    if backend.interpreted:
        from triton.runtime.interpreter import interpreter_builder as builder

        forward = builder.set_grid_idx

        def backward(*index):
            forward(*[size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)])

        monkeypatch.setattr(builder, "set_grid_idx", backward)


@pytest.mark.parametrize(
    ("envs", "frame", "stack", "dim"),
    [(1, (1, 1040), 2, 0), (1, (515, 1), 2, -1), (130, (3,), 1, 0)],
    ids=["wide", "wide-interleaved", "many-lanes"],
)
def test_programs_share_a_frame_or_the_lanes(backend, monkeypatch, envs, frame, stack, dim):
    reverse_programs(backend, monkeypatch)
    options = {"num_envs": envs, "frames": rc.SharedFrames(stack, dim=dim)}
    ours, twin = backend.buffer(2 * envs, **options), rc.ReplayBuffer(2 * envs, **options)
    plain, stream = rc.ReplayBuffer(2 * envs, num_envs=envs), Stream(envs, frame, stack, dim)
    stream.feed(1, ours, twin, plain)
    step = stream.step()
    # Only the last program to look at a frame can see these.
    step["obs"].reshape(envs, -1)[::2, -1] ^= 1
    for buffer in (ours, twin, plain):
        buffer.add(**step)
    assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frames"] == twin.stats()["frames"]
