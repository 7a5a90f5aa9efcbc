import io
import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import replaycompact as rc
from tests.sequences.model import add, assert_identical, make


def advance(buffer, start, stop):
    """Some steps, draws and updates that depend only on the step's number. Returns the draws."""
    batches = []
    for t in range(start, stop):
        names = np.array([t, 1000 + t])
        add(buffer, names, names + 1, names % 7 == 3, td_error=names % 5)
        if t > 4:
            batches.append(batch := buffer.sample(3))
            buffer.update_priorities(batch.key, batch.reward % 3)
    return batches


def through_a_file(buffer, path, **options):
    buffer.save(path)
    return rc.SequenceBuffer.load(path, **options)


def through_a_state_dict(buffer, path):
    torch.save(buffer.state_dict(), path)
    other = rc.SequenceBuffer(2, 9, 0, num_envs=2, device=buffer.device, backend=buffer.backend)
    other.load_state_dict(torch.load(path, weights_only=True))
    return other


def through_torch_save(buffer, path):
    buffer.note, file = "kept", io.BytesIO()
    torch.save(buffer, file)
    other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert other.note == "kept"
    return other


@pytest.mark.parametrize("reload", [through_a_file, through_a_state_dict, through_torch_save])
@pytest.mark.parametrize("stop", [0, 15, 16])
def test_a_reloaded_buffer_goes_on_as_the_first(fast_backend, reload, stop, tmp_path):
    buffer = make(fast_backend, 8, 4, 2, num_envs=2, eta=0.5, retention=rc.KeepRandom())
    advance(buffer, 0, stop)
    other = reload(buffer, tmp_path / "buffer")
    # The size counts scratch, which a load may have made sooner.
    loaded, saved = (re.sub(r"[\d.]+ MB", "", repr(each)) for each in (other, buffer))
    assert loaded == saved
    tree_map(assert_identical, advance(other, stop, stop + 9), advance(buffer, stop, stop + 9))
    tree_map(assert_identical, other.contents(), buffer.contents())


def test_half_built_windows_pass_between_back_ends(backend, tmp_path):
    buffer = rc.SequenceBuffer(8, 4, 3, num_envs=2)
    advance(buffer, 0, 7)
    other = through_a_file(buffer, tmp_path / "b", device=backend.device, backend=backend.name)
    for each in (buffer, other):
        for names in np.array([[7, 1007], [8, 1008]]):
            add(each, names, names + 1, [False, False])
        each.end_episodes()
    tree_map(assert_identical, other.contents(), buffer.contents())


def test_the_wrong_kind_of_checkpoint_is_refused(tmp_path):
    rc.ReplayBuffer(4).save(tmp_path / "steps")
    with pytest.raises(ValueError, match="does not hold a SequenceBuffer"):
        rc.SequenceBuffer.load(tmp_path / "steps")
    rc.SequenceBuffer(4, 2, 0).save(tmp_path / "windows")
    with pytest.raises(ValueError, match="not a ReplayBuffer"):
        rc.ReplayBuffer.load(tmp_path / "windows")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state["arrays"]["open.fills"].fill_(5), "cursor lies outside"),
        (lambda state: state["arrays"]["open.sides"].fill_(-1), "cursor lies outside"),
        (lambda state: state["arrays"].pop("open.windows"), "'open.windows' is missing"),
        (lambda state: state["settings"]["sequences"].update(length=5), "windows of length 5"),
        (lambda state: state["settings"]["sequences"].update(overlap=3), "'open.states' is"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, cause):
    buffer = rc.SequenceBuffer(8, 4, 2, num_envs=2)
    advance(buffer, 0, 9)
    state, before = buffer.state_dict(), buffer.contents()
    damage(state)
    with pytest.raises(ValueError, match=f"is damaged.*{cause}"):
        buffer.load_state_dict(state)
    tree_map(assert_identical, buffer.contents(), before)
