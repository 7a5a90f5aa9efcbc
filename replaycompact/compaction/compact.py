"""`compact_`: keep each lane's best rows, in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..base import checks, inputs, operators
from ..base.devices import may_not_wait
from ..base.operators import operator
from ..base.versions import increment_versions
from ..kernels import load_backend
from ..kernels.spans import Array, Scores, Span
from ..kernels.workspace import Workspace
from .targets import arrays_in, checked, map_arrays

Tensors = TypeVar("Tensors")
STAGING_BYTES = 1 << 21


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

    Among equal scores the lower slot stays, NaN ranks last, and -0.0 equals 0.0. A kept row that
    is already below `keep` does not move, and the i-th hole takes the i-th kept row from above.
    Every back end gives the same bytes, and a second call with the same `scores` changes nothing.

    These are refused before a byte moves: arrays that overlap (`obs[:, :-1]` with `obs[:, 1:]`, or
    an `expand`), read-only arrays, tensors that require grad, lazily stacked TensorDicts, and
    mismatched shapes or devices. The same tensor passed twice is fine, and moves once. A call on
    arrays with the addresses, shapes, strides and dtypes of an earlier one skips their checks.

    Args:
        tensors: Tensors or NumPy arrays of shape `[envs, slots, ...]`, with any dtypes and
            strides, nested in tuples, lists, dicts or TensorDicts.
        scores: `[envs, slots]`, integer or float of 16 to 64 bits. They are exchanged along with
            the rows, whatever `evicted` is.
        keep: Rows to keep for each env, from 0 to `slots`.
        lengths: Each env's filled prefix. Only `min(lengths, keep)` rows of a result are valid.
            Lengths on a GPU are clamped to `[0, slots]`, since checking them would wait for it.
        evicted: `"tail"` exchanges rows, so the evicted ones lie beyond `keep`. `"discard"`
            overwrites them, for half the traffic.
        contiguous: Also slide the envs' kept rows together, so that each result is contiguous. It
            needs contiguous `tensors`, voids their old layout and implies discarding. `scores`
            slides only if it is among them; otherwise `scores[:, :keep]` lines up with the result.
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
        workspace=workspace,
        backend=backend,
    )
    return map_arrays(tensors, lambda array: kept_view(array, keep, contiguous), keep)


def kept_view(array: Any, keep: int, contiguous: bool) -> Any:
    return _slid_view(array, keep) if contiguous else array[:, :keep]


def compact_named_(
    arrays: Mapping[str, Array],
    named_scores: tuple[str, Array],
    named_keep: tuple[str, int],
    *,
    magnitude: bool,
    lengths: Any,
    exchange: bool,
    contiguous: bool,
    workspace: Workspace | None,
    backend: str | None,
) -> int:
    """`compact_`, with the caller's own names in its errors. Returns `keep` as an int."""
    name, scores = named_scores
    if torch.compiler.is_dynamo_compiling():
        if not all(isinstance(array, Tensor) for array in (scores, *arrays.values())):
            raise TypeError("Compiled code cannot compact NumPy arrays in place. Pass tensors.")
        lengths = None if lengths is None else torch.as_tensor(lengths)
        names = "\n".join([name, named_keep[0], *arrays])
        handle = None if workspace is None else workspace.handle
        options = magnitude, lengths, exchange, contiguous, handle, backend
        _compact(names, [scores, *arrays.values()], named_keep[1], *options)
        return named_keep[1]
    envs, slots, device, form, places = checked({name: scores, **arrays})
    kernels = load_backend(backend, device)
    keep = checks.integer(*named_keep, 0, slots, ", the slots of each env")
    if workspace is None:
        workspace = Workspace.for_one_call()
    elif not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is {workspace!r}. Pass an rc.Workspace() or None.")
    for label, array in arrays.items() if contiguous else ():
        if not is_contiguous(array):
            raise ValueError(
                f"contiguous is True, but {label} is a strided view. Pass contiguous=False; if "
                "it is time-major, its first `keep` slots are contiguous already."
            )
    lengths = None if lengths is None else _lengths(lengths, envs, slots, device, workspace)
    if not (envs and 0 < keep < slots):
        return keep

    owners = [scores, *arrays.values()]
    spans = [Span._make((*place, owners[number])) for number, place in places]
    ranking = Scores(spans[0], envs, slots, device, *form, magnitude)
    both_ways = [True] + [exchange and not contiguous] * (len(spans) - 1)
    increment_versions([array for array in owners if isinstance(array, Tensor)])
    kernels.move(kernels.select(ranking, keep, lengths, workspace), spans, both_ways)
    if contiguous:
        for array in {Span.of(a)[:5]: a for a in arrays.values() if a.nbytes}.values():
            _slide_(array, keep, workspace)
    return keep


@operator(
    "compact_(str names, Tensor(a!)[] tensors, SymInt keep, bool magnitude, Tensor? lengths, "
    "bool exchange, bool contiguous, Tensor? workspace, str? backend) -> ()"
)
def _compact(names: str, tensors: list[Tensor], keep: int, *options: Any) -> None:
    """`compact_named_` as an operator, which `torch.compile` calls without tracing it."""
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
        workspace=None if handle is None else operators.owner_of(handle),
        backend=backend,
    )


def _lengths(
    value: Any, envs: int, slots: int, device: torch.device, workspace: Workspace
) -> Tensor:
    """`lengths` as int64 on the device. Those on a GPU are not read here; kernels clamp them."""
    given = inputs.as_tensor("lengths", value)
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"lengths has dtype {given.dtype}. Pass integers.")
    if given.shape not in ((), (envs,), (envs, 1)):
        raise ValueError(f"lengths has shape {list(given.shape)}. Pass one for each env: [{envs}].")
    if given.is_cpu and envs:
        for extreme in (given.numpy().min(), given.numpy().max()):
            checks.integer("an entry of lengths", extreme, 0, slots, ", the slots of each env")
    if given.dtype == torch.int64 and given.device == device and given.stride() == (1,):
        return given
    staged = workspace.take("lengths", envs, torch.int64, device)[:envs]
    return staged.copy_(given.reshape(-1), non_blocking=may_not_wait(given, device))


def is_contiguous(array: Array) -> bool:
    return array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous


def _slid_view(array: Any, keep: int) -> Any:
    """Where `_slide_` leaves a contiguous array's kept rows."""
    envs, slots, *row = array.shape
    return array.reshape(envs * slots, *row)[: envs * keep].reshape(envs, keep, *row)


def _slide_(array: Array, keep: int, workspace: Workspace) -> None:
    """Slide each lane's first `keep` rows together, to the front of a contiguous array."""
    if isinstance(array, Tensor):
        flat = array.new_empty(0, dtype=torch.uint8).set_(
            array.untyped_storage(), array.storage_offset() * array.itemsize, (array.nbytes,), (1,)
        )
    else:
        flat = torch.from_numpy(np.asarray(array).reshape(-1).view(np.uint8))
    envs, slots = array.shape[:2]
    lanes = flat.view(envs, -1)
    block = lanes.shape[1] // slots * keep
    gap = lanes.shape[1] - block
    staging = workspace.take("staging", min(STAGING_BYTES, len(flat)), torch.uint8, flat.device)

    def shift(start: int, source: Tensor, direct: bool) -> None:
        if not direct:
            source = staging[: source.numel()].view(source.shape).copy_(source)
        flat[start : start + source.numel()].view(source.shape).copy_(source)

    # Lane e moves down by e gaps. A piece no longer than that does not overlap its own source, and
    # is copied directly. While the distance is shorter than `staging`, pieces go through that.
    env = 1
    while env < envs:
        distance = env * gap
        reach = max(distance, len(staging))
        if count := min(reach // block, envs - env):
            shift(env * block, lanes[env : env + count, :block], count * block <= distance)
        else:
            for done in range(0, block, reach):
                piece = lanes[env, done : min(done + reach, block)]
                shift(env * block + done, piece, len(piece) <= distance)
        env += count or 1
