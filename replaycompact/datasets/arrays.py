"""Reading some steps of an array that may be in memory or in a file."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base.inputs import as_tensor
from . import source
from .source import Indices

# Reading through a gap of this many bytes costs no more than asking a file twice.
_GAP_BYTES = 1 << 16


def checked(name: str, value: Any) -> Any:
    """`value` as something with `shape`, `dtype` and slices. Nothing is read from a file."""
    sliceable = hasattr(value, "shape") and hasattr(value, "dtype")
    # `as_tensor` refuses an array that hides entries behind a mask.
    hides = isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
    array = value if sliceable and not hides else as_tensor(name, value)
    if getattr(array.dtype, "kind", "f") not in "biufc":
        raise TypeError(
            f"The dataset's {name} has dtype {array.dtype}. Pass an array of numbers, and give "
            f"each entry of a dict its own array, under a name such as '{name}/position'."
        )
    if not array.shape:
        raise ValueError(f"The dataset's {name} is a single value. Pass one for each step.")
    return array


def step_bytes(array: Any) -> int:
    return max(int(math.prod(array.shape[1:]) * array.dtype.itemsize), 1)


def take(name: str, array: Any, steps: Indices) -> Tensor:
    """`array[steps]` on the CPU, for `[envs, steps]` indices that never fall."""
    flat = steps.reshape(-1)
    if flat[-1] - flat[0] == len(flat) - 1 and (flat[1:] != flat[:-1]).all():
        taken = _slice(name, array, flat[0], flat[-1] + 1)
    elif isinstance(array, Tensor):
        taken = as_tensor(name, array)[torch.from_numpy(flat)].cpu()
    elif isinstance(array, np.ndarray):
        # `take` is the faster, but would first copy the whole of a strided array.
        found = array.take(flat, 0) if array.flags.c_contiguous else array[flat]
        taken = as_tensor(name, np.asarray(found))
    else:
        size = step_bytes(array)
        blocks = flat // max(source.PIECE_BYTES // size, 1)
        apart = (np.diff(flat) > 1 + _GAP_BYTES // size) | (np.diff(blocks) > 0)
        runs = [flat[a:b] for a, b in pairwise([0, *np.flatnonzero(apart) + 1, len(flat)])]
        parts = [_slice(name, array, run[0], run[-1] + 1).numpy()[run - run[0]] for run in runs]
        taken = torch.from_numpy(np.concatenate(parts))
    return taken.unflatten(0, steps.shape)


def _slice(name: str, array: Any, start: int, stop: int) -> Tensor:
    try:
        return as_tensor(name, array[int(start) : int(stop)]).cpu()
    except OSError as error:
        raise OSError(
            f"The dataset's {name} cannot be read between steps {start:,} and {stop:,}, so its "
            f"file may be damaged: {error}"
        ) from error


def flags(name: str, array: Any) -> NDArray[np.bool_]:
    """A copy of `[steps]` or `[steps, 1]` flags of any dtype, as bool `[steps]`."""
    require_scalars(name, array)
    result, size = np.empty(array.shape[0], bool), max(source.PIECE_BYTES // 8, 1)
    for start in range(0, len(result), size):
        part = _slice(name, array, start, min(start + size, len(result))).reshape(-1)
        values = (part.float() if part.dtype == torch.bfloat16 else part).numpy()
        result[start : start + size] = found = values != 0
        if len(wrong := np.flatnonzero(values != found)):
            raise ValueError(
                f"The dataset's {name} holds {values[wrong[0]]} at step {start + wrong[0]:,}. "
                "Pass only 0 and 1."
            )
    return result


def require_scalars(name: str, array: Any) -> None:
    if isinstance(array, dict | tuple):
        raise TypeError(f"The dataset's {name} is nested. Pass one number for each step.")
    if tuple(array.shape[1:]) not in ((), (1,)):
        raise ValueError(
            f"The dataset's {name} has shape {list(array.shape)}. Pass [steps] or [steps, 1], "
            "with the episodes of all envs end to end."
        )
