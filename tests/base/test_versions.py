"""What `versions.py` evens out. `make test-oldest` takes the other branch of each."""

import dataclasses
import traceback

import pytest
import torch
from torch.utils import _pytree as pytree

import replaycompact as rc
from replaycompact.base import versions


def filled():
    buffer, x = rc.ReplayBuffer(8, num_envs=2, backend="torch"), torch.ones(2)
    buffer.add(x, x, x, x, x < 0)
    return buffer


@pytest.mark.parametrize(
    ("version", "numbers"), [("2.4.1+cu121", (2, 4)), ("2.10.0a0+b558c98.nv25.11", (2, 10))]
)
def test_a_release_is_read_from_any_build(version, numbers):
    assert versions.release(version) == numbers


@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("k"), OSError(28, "disk full")])
def test_a_note_reaches_the_user(error, caplog):
    before = str(error)
    versions.add_note(error, "Do not add it again.")
    assert error.__notes__ == ["Do not add it again."] and str(error).startswith(before)
    assert "Do not add it again." in "".join(traceback.format_exception(error)) + caplog.text


def test_autograd_hears_of_each_tensor_that_has_a_version():
    with torch.inference_mode():
        versionless = torch.ones(1)
    first, last = torch.ones(1), torch.ones(1)
    versions.increment_versions([first, versionless, last])
    assert (first._version, last._version) == (1, 1)


def test_a_batch_is_a_pytree_of_its_fields_that_are_not_none():
    batch = dataclasses.replace(filled().sample(3), action=None)
    named, spec = pytree.tree_flatten_with_path(batch)
    assert [pytree.keystr(path) for path, _ in named][:2] == [".obs", ".reward"]
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    doubled = pytree.tree_unflatten([leaf * 2 for _, leaf in named], spec)
    assert (doubled.obs.tolist(), doubled.action, doubled.extras) == ([2, 2, 2], None, {})


CALLS = {
    "add": lambda buffer, x: buffer.add(x, x, x, x, x < 0),
    "end_episodes": lambda buffer, x: buffer.end_episodes(x < 0),
    "sample": lambda buffer, x: buffer.sample(2).obs + x,
    "update_priorities": lambda buffer, x: buffer.update_priorities(x.long(), x),
    "compact_": lambda buffer, x: rc.compact_([x[None]], x[None] * 2, 1),
}


@pytest.mark.skipif(versions.COMPILES_CALLS, reason="this torch compiles them")
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_names_the_torch_that_it_needs(name, fullgraph):
    torch.compiler.reset()
    call, buffer = torch.compile(CALLS[name], fullgraph=fullgraph, backend="eager"), filled()
    with pytest.raises(RuntimeError, match=rf"{name}.* needs torch 2\.7 or later, and this is 2\."):
        call(buffer, torch.ones(2))
    assert len(buffer) == 2
