"""`compact_`: keep each lane's best rows, in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import checks, handles
from ..devices import may_not_wait
from ..kernels import load_backend
from ..kernels.spans import Array, Scores, Span
from ..kernels.workspace import Workspace
from ..operators import operator
from ..versions import increment_versions
from .slide import is_contiguous, slid_view, slide_
from .targets import arrays_in, check_target, device_of, distinct_spans, map_arrays

Tensors = TypeVar("Tensors")

# Whether each dtype of score is signed, and the bits of its infinity.
_FORMATS = {
    **{f"int{bits}": (True, 0) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (False, 0) for bits in (8, 16, 32, 64)},
    "bool": (False, 0),
    "float16": (True, 0x7C00),
    "bfloat16": (True, 0x7F80),
    "float32": (True, 0x7F800000),
    "float64": (True, 0x7FF0000000000000),
}


def compact_(
    tensors: Tensors,
    scores: Array,
    keep: int,
    *,
    lengths: Any = None,
    evicted: Literal["tail", "discard"] = "tail",
    contiguous: bool = False,
    workspace: Workspace | None = None,
    backend: str | None = None,
) -> Tensors:
    """Move each env's `keep` highest-scoring rows into slots `[0, keep)`, in place.

    Among equal scores the lower slot stays, and NaN ranks last. A kept row that is already below
    `keep` does not move, and the i-th hole takes the i-th kept row from above.

    Args:
        tensors: Tensors or NumPy arrays of shape `[envs, slots, ...]`, with any dtypes and
            strides, nested in tuples, lists, dicts or TensorDicts.
        scores: `[envs, slots]`, float or integer. They are exchanged along with the rows.
        keep: Rows to keep in each lane, from 0 to `slots`.
        lengths: Each env's filled prefix. Only `min(lengths, keep)` rows of a result are valid.
        evicted: `"tail"` exchanges rows, so the evicted ones lie beyond `keep`. `"discard"`
            overwrites them, for half the traffic.
        contiguous: Also slide the lanes together, which voids the old layout of `tensors` and
            implies discarding. `scores` slides only if it is among them.
        workspace: Scratch to reuse, so that a warm call allocates nothing.
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses.

    Returns:
        The same structure of `[envs, keep, ...]` views.
    """
    checks.one_of("evicted", evicted, ("tail", "discard"))
    keep = compact_named_(
        arrays_in(tensors, "tensors"),
        ("scores", scores),
        ("keep", keep),
        magnitude=False,
        lengths=lengths,
        exchange=evicted == "tail",
        contiguous=contiguous,
        workspace=Workspace() if workspace is None else workspace,
        backend=backend,
    )
    return map_arrays(tensors, lambda array: kept_view(array, keep, contiguous), keep)


def kept_view(array: Any, keep: int, contiguous: bool) -> Any:
    return slid_view(array, keep) if contiguous else array[:, :keep]


def compact_named_(
    arrays: Mapping[str, Array],
    named_scores: tuple[str, Array],
    named_keep: tuple[str, int],
    *,
    magnitude: bool,
    lengths: Any,
    exchange: bool,
    contiguous: bool,
    workspace: Workspace,
    backend: str | None,
) -> int:
    """`compact_`, with the caller's own names in its errors. Returns `keep` as an int."""
    name, scores = named_scores
    if torch.compiler.is_dynamo_compiling():
        if not all(isinstance(array, Tensor) for array in (scores, *arrays.values())):
            raise TypeError("Compiled code cannot compact NumPy arrays in place. Pass tensors.")
        lengths = None if lengths is None else torch.as_tensor(lengths)
        names = "\n".join([name, named_keep[0], *arrays])
        options = magnitude, lengths, exchange, contiguous, workspace._handle, backend
        _compact(names, [scores, *arrays.values()], named_keep[1], *options)
        return named_keep[1]
    signed, infinity = score_format(name, scores)
    (envs, slots), device = scores.shape[:2], device_of(scores)
    kernels = load_backend(backend, device)
    keep = checks.integer(*named_keep, 0, slots, ", the slots in a lane")
    checks.integer(f"{name}.shape[1]", slots, 0, 2**31 - 1, ", or split the lane")
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is {workspace!r}. Pass an rc.Workspace() or None.")
    targets = {name: scores, **arrays}
    for label, array in targets.items():
        check_target(label, array, envs, slots, device)
    spans = distinct_spans(targets, envs, slots)
    for label, array in arrays.items():
        if contiguous and not is_contiguous(array):
            raise ValueError(
                f"contiguous is True, but {label} is a strided view. Pass contiguous=False; if "
                "it is time-major, its first `keep` slots are contiguous already."
            )
    lengths = None if lengths is None else _lengths(lengths, envs, slots, device, workspace)
    if not (envs and 0 < keep < slots):
        return keep

    ranking = Scores(spans[name], envs, slots, device, signed, infinity, magnitude)
    both_ways = [label == name or (exchange and not contiguous) for label in spans]
    increment_versions([t for t in targets.values() if isinstance(t, Tensor)])
    kernels.move(kernels.select(ranking, keep, lengths, workspace), [*spans.values()], both_ways)
    if contiguous:
        for array in {Span.of(a)[:5]: a for a in arrays.values() if a.nbytes}.values():
            slide_(array, keep, workspace)
    return keep


@operator(
    "compact_(str names, Tensor(a!)[] tensors, SymInt keep, bool magnitude, Tensor? lengths, "
    "bool exchange, bool contiguous, Tensor? workspace, str? backend) -> ()"
)
def _compact(names: str, tensors: list[Tensor], keep: int, *options: Any) -> None:
    scores_name, keep_name, *labels = names.split("\n")
    magnitude, lengths, exchange, contiguous, handle, backend = options
    compact_named_(
        dict(zip(labels, tensors[1:], strict=True)),
        (scores_name, tensors[0]),
        (keep_name, keep),
        magnitude=magnitude,
        lengths=lengths,
        exchange=exchange,
        contiguous=contiguous,
        workspace=Workspace() if handle is None else handles.owner(handle),
        backend=backend,
    )


def score_format(name: str, scores: Any) -> tuple[bool, int]:
    if not isinstance(scores, Tensor | np.ndarray):
        raise TypeError(
            f"{name} is a {type(scores).__name__}. Pass a tensor or NumPy array: it is reordered "
            "in place along with the rows."
        )
    if scores.ndim < 2 or scores.shape[2:] not in ((), (1,)):
        raise ValueError(
            f"{name} has shape {list(scores.shape)}. Pass one number for each row, as "
            "[envs, slots]; for a single env, index every array with [None]."
        )
    found = _FORMATS.get(str(scores.dtype).removeprefix("torch."))
    if found is None or (isinstance(scores, Tensor) and scores.is_neg()):
        raise TypeError(
            f"{name} has dtype {scores.dtype}. Pass plain integers or floats of 16 to 64 bits, "
            "in the machine's byte order."
        )
    return found


def _lengths(
    value: Any, envs: int, slots: int, device: torch.device, workspace: Workspace
) -> Tensor:
    """`lengths` as int64 on the device. Those on a GPU are not read here; kernels clamp them."""
    given = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"lengths has dtype {given.dtype}. Pass integers.")
    if given.shape not in ((), (envs,), (envs, 1)):
        raise ValueError(f"lengths has shape {list(given.shape)}. Pass one for each env: [{envs}].")
    if given.is_cpu and envs:
        for extreme in (given.numpy().min(), given.numpy().max()):
            checks.integer("an entry of lengths", extreme, 0, slots, ", the slots in a lane")
    if given.dtype == torch.int64 and given.device == device and given.stride() == (1,):
        return given
    staged = workspace._take("lengths", envs, torch.int64, device)[:envs]
    return staged.copy_(given.reshape(-1), non_blocking=may_not_wait(given, device))
