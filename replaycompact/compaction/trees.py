"""Finding the arrays in a nested structure, and putting views of them in their places."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..base.nest import is_tensordict
from ..kernels.spans import Array

_ARRAYS = Tensor, np.ndarray


def arrays_in(tree: Any, name: str) -> dict[str, Array]:
    """Every array in a nested structure, under the expression that reaches it."""
    if isinstance(tree, _ARRAYS):
        return {name: tree}
    if isinstance(tree, (tuple, list)):
        items: Any = enumerate(tree)
    elif is_tensordict(tree):
        if not isinstance(tree, sys.modules["tensordict"].TensorDict):
            raise TypeError(
                f"{name} is a {type(tree).__name__}, which may hand out copies of its entries, so "
                f"it cannot be changed in place. Compact and keep {name}.to_tensordict() instead."
            )
        items = tree.items()
    elif isinstance(tree, Mapping):
        items = tree.items()
    else:
        raise TypeError(
            f"{name} is a {type(tree).__name__}. Pass torch tensors or NumPy arrays, alone or in "
            "tuples, lists, dicts and TensorDicts."
        )
    found: dict[str, Array] = {}
    for key, value in items:
        found.update(arrays_in(value, f"{name}[{key!r}]"))
    return found


def map_arrays(tree: Any, change: Callable[[Any], Any], keep: int) -> Any:
    """The same structure around changed arrays, which have `keep` slots."""
    if isinstance(tree, _ARRAYS):
        return change(tree)
    if isinstance(tree, (tuple, list)):
        values = [map_arrays(value, change, keep) for value in tree]
        return getattr(type(tree), "_make", type(tree))(values)
    entries = {key: map_arrays(value, change, keep) for key, value in tree.items()}
    if not is_tensordict(tree):
        return entries
    shape = [keep if axis == 1 else size for axis, size in enumerate(tree.batch_size)]
    names = tree.names if any(tree.names) else None
    return type(tree)(entries, batch_size=shape, device=tree.device, names=names)
