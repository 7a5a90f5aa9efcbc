import weakref

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.compaction import targets

LONG = torch.zeros(2, 7)
PACKED = torch.zeros(2, 6, 4)
BAD = {
    "slots": ({"extra": torch.zeros(2, 5)}, r"tensors\[1\] has shape \[2, 5\].*\[2, 6\]"),
    "time-major": ({"extra": torch.zeros(6, 2)}, "pass it transposed"),
    "one axis": ({"extra": torch.zeros(2)}, r"tensors\[1\] has shape \[2\]"),
    "device": ({"extra": torch.zeros(2, 6, device="meta")}, "is on 'meta'.*on 'cpu'"),
    "grad": ({"extra": torch.zeros(2, 6, requires_grad=True)}, r"requires grad.*detach"),
    "sparse": ({"extra": torch.zeros(2, 6).to_sparse()}, "sparse"),
    "read-only": ({"extra": np.broadcast_to(np.zeros((2, 6)), (2, 6))}, "read-only"),
    "objects": ({"extra": np.zeros((2, 6), object)}, "dtype object"),
    "masked": ({"extra": np.ma.zeros((2, 6))}, "MaskedArray"),
    "not an array": ({"extra": {"a": None}}, r"tensors\[1\]\['a'\] is a NoneType"),
    "expanded": ({"extra": torch.zeros(1, 6).expand(2, 6)}, "overlaps itself"),
    "expanded row": ({"extra": torch.zeros(2, 6, 1).expand(2, 6, 3)}, "overlaps itself"),
    "windows": ({"extra": LONG.unfold(1, 2, 1)}, "overlaps itself"),
    "shifted": ({"extra": (LONG[:, :-1], LONG[:, 1:])}, r"\[1\]\[0\] and .*\[1\]\[1\] overlap"),
    "across libraries": ({"extra": (LONG[:, :-1], LONG.numpy()[:, 1:])}, "overlap in memory"),
    "columns": ({"extra": (PACKED[..., :3], PACKED[..., 2:])}, "overlap in memory"),
    "scores inside": ({"extra": PACKED, "scores": PACKED[..., 1]}, "and scores overlap"),
    "keep high": ({"keep": 7}, "keep is 7. Pass a number from 0 to 6"),
    "keep low": ({"keep": -1}, "keep is -1"),
    "keep part": ({"keep": 0.5}, "keep is 0.5. Pass a whole number"),
    "keep nan": ({"keep": float("nan")}, "keep is nan"),
    "scores flat": ({"scores": torch.zeros(6)}, r"scores has shape \[6\]"),
    "scores list": ({"scores": [[0] * 6] * 2}, "scores is a list"),
    "scores complex": ({"scores": np.zeros((2, 6), complex)}, "scores has dtype complex128"),
    "scores order": ({"scores": np.zeros((2, 6), ">f4")}, "byte order"),
    "scores grad": ({"scores": torch.zeros(2, 6, requires_grad=True)}, "scores requires grad"),
    "lengths high": ({"lengths": [7, 1]}, "lengths is 7"),
    "lengths low": ({"lengths": [-1, 1]}, "lengths is -1"),
    "lengths shape": ({"lengths": [1, 1, 1]}, r"lengths has shape \[3\]"),
    "lengths float": ({"lengths": [1.5, 1]}, "lengths has dtype"),
    "evicted": ({"evicted": "drop"}, "evicted is 'drop'. Pass 'tail' or 'discard'"),
    "contiguous": ({"extra": torch.zeros(6, 2).T, "contiguous": True}, "strided view"),
    "workspace": ({"workspace": {}}, "workspace is {}"),
    "backend": ({"backend": "cuda"}, "backend is 'cuda'"),
}


@pytest.mark.parametrize(("change", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_refused_before_a_byte_moves(change, message):
    rows, scores = torch.arange(12).view(2, 6), torch.arange(12.0).view(2, 6)
    arguments = {"extra": (), "scores": scores, "keep": 3} | change
    with pytest.raises((ValueError, TypeError), match=message):
        rc.compact_([rows, arguments.pop("extra")], **arguments)
    assert rows.view(-1).tolist() == scores.view(-1).tolist() == list(range(12))


def test_a_lazy_stack_is_refused_since_its_entries_are_copies():
    tensordict = pytest.importorskip("tensordict")
    lanes = [tensordict.TensorDict({"obs": torch.zeros(6)}, [6]) for _ in range(2)]
    with pytest.raises(TypeError, match=r"LazyStackedTensorDict.*to_tensordict"):
        rc.compact_(tensordict.lazy_stack(lanes), torch.zeros(2, 6), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, array: rows.requires_grad_(), "requires grad"),
        (lambda rows, array: rows.as_strided_((2, 6), (0, 1)), "overlaps itself"),
        (lambda rows, array: rows.resize_(2, 5), r"has shape \[2, 5\]"),
        (lambda rows, array: rows.set_(torch.from_numpy(array[:, :, 1])), "overlap in memory"),
        (lambda rows, array: array.setflags(write=False), "read-only"),
    ],
    ids=["grad", "strides", "shape", "address", "read-only"],
)
def test_an_array_that_has_changed_since_it_passed_is_checked_again(change, message):
    rows, array, scores = torch.zeros(2, 6), np.zeros((2, 6, 2), np.float32), torch.zeros(2, 6)
    rc.compact_([rows, array], scores, 3)
    change(rows, array)
    with pytest.raises(ValueError, match=message):
        rc.compact_([rows, array], scores, 3)


def test_the_same_memory_under_another_dtype_is_ranked_by_that_dtype():
    scores = torch.empty(1, 2, dtype=torch.int8)
    for dtype, kept in [(torch.int8, 1), (torch.uint8, -1)]:
        scores.copy_(torch.tensor([[1, -1]]))
        rc.compact_([], scores.view(dtype), 1)
        assert scores[0, 0] == kept


def test_a_warm_call_does_not_check_again_and_keeps_no_array_alive(monkeypatch):
    rows, scores = np.zeros((2, 6)), torch.zeros(2, 6)
    rc.compact_(rows, scores, 3)
    monkeypatch.delattr(targets, "_check")
    rc.compact_(rows[:], scores.detach(), 2)
    alive = [weakref.ref(rows), weakref.ref(scores)]
    del rows, scores
    assert [array() for array in alive] == [None, None]
