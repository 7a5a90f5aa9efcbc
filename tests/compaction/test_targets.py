import numpy as np
import pytest
import torch

import replaycompact as rc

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
