"""A buffer's calls as `torch.library` operators, which `torch.compile` keeps whole.

When the graph runs, each operator makes the ordinary call, so nothing about the buffer's fill is
traced. Each is declared to change the buffer's handle, which keeps them in the program's order.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import nest, operators
from ..base.operators import operator
from ..base.traceable import as_tensor
from ..store.layout import Layout
from .serving import ADDED_FIELDS, Kind, chosen, copy_into
from .transitions import ARGUMENTS


def write_steps(
    handle: Tensor, method: str, values: Sequence[Any], td_error: Any, mask: Any
) -> None:
    named = dict(zip(ARGUMENTS, values, strict=True))
    write(handle, method, {**named, "td_error": td_error, "mask": mask})


def write(handle: Tensor, method: str, arguments: Mapping[str, Any]) -> None:
    given = {name: value for name, value in arguments.items() if value is not None}
    spec = nest.spec_of("arguments", given)
    tensors = [as_tensor("", leaf) for leaf in nest.flatten(spec, "arguments", given)]
    _write(handle, method, repr(spec), tensors)


@operator("write(Tensor(a!) buffer, str method, str spec, Tensor[] tensors) -> ()")
def _write(buffer: Tensor, method: str, spec: str, tensors: list[Tensor]) -> None:
    arguments = nest.unflatten(ast.literal_eval(spec), iter(tensors), ())
    getattr(operators.owner_of(buffer), method)(**arguments)


def sample(
    handle: Tensor,
    kind: Callable[..., Kind],
    layout: Layout | None,
    size: int,
    beta: Any,
    out: Any,
    wanted: Any,
    device: torch.device,
) -> Kind:
    fields, absent = _room("sample", layout, (size,), wanted, device)
    spec = nest.spec_of("out", fields)
    drawn = nest.flatten(spec, "out", fields)
    if beta is not None:
        # As a factor, a float that changes stays symbolic. Any other use compiles for each value.
        beta = torch.ones((), dtype=torch.float64, device="cpu") * beta
    _sample(handle, size, beta, repr(spec), drawn)
    if out is None:
        return kind(**fields, **absent)
    # If the operator filled `out` itself, Inductor would return `out` for a clone of it.
    targets = nest.flatten(spec, "out", {name: getattr(out, name) for name in fields})
    for target, tensor in zip(targets, drawn, strict=True):
        if (target.shape, target.dtype, target.device) != (tensor.shape, tensor.dtype, device):
            raise ValueError("out does not fit. Pass a batch of this size that sample returned.")
        target.copy_(tensor)
    return out


@operator("sample(Tensor(a!) buffer, SymInt size, Tensor? beta, str spec, Tensor(b!)[] out) -> ()")
def _sample(buffer: Tensor, size: int, beta: Tensor | None, spec: str, out: list[Tensor]) -> None:
    owner = operators.owner_of(buffer)
    fields = nest.unflatten(ast.literal_eval(spec), iter(out), (size,))
    if len(fields) == len(dataclasses.fields(owner.batch_type)):
        owner.sample(size, beta=beta, out=owner.batch_type(**fields))
    else:
        _fill(spec, out, owner.sample(size, beta=beta, fields=fields))


def get(
    handle: Tensor,
    kind: Callable[..., Kind],
    layout: Layout | None,
    keys: Any,
    wanted: Any,
    device: torch.device,
) -> Kind:
    keys = as_tensor("keys", keys)
    fields, absent = _room("get", layout, tuple(keys.shape), wanted, device)
    spec = nest.spec_of("out", fields)
    _get(handle, keys, repr(spec), nest.flatten(spec, "out", fields))
    return kind(**fields, **absent)


@operator("get(Tensor(a!) buffer, Tensor keys, str spec, Tensor(b!)[] out) -> ()")
def _get(buffer: Tensor, keys: Tensor, spec: str, out: list[Tensor]) -> None:
    _fill(spec, out, operators.owner_of(buffer).get(keys, ast.literal_eval(spec)[1]))


def _room(
    call: str, layout: Layout | None, lead: tuple[int, ...], wanted: Any, device: torch.device
) -> tuple[dict[str, Any], dict[str, None]]:
    """Empty tensors for the wanted fields of a batch, as they are served, and None for the rest."""
    if layout is None:
        raise ValueError(
            f"The buffer is empty, so a compiled {call} cannot know its batch's shapes. "
            "Add rows before the first call."
        )
    names, fields = chosen(layout, wanted), {}
    for name, (spec, columns) in [*layout.fields.items(), *ADDED_FIELDS.items()]:
        if name in names or name in ADDED_FIELDS:
            leaves = [torch.empty(lead + c.shape, dtype=c.dtype, device=device) for c in columns]
            fields[name] = nest.unflatten(spec, iter(leaves), lead)
    return fields, {name: None for name in layout.fields if name not in fields}


def _fill(spec: str, out: list[Tensor], batch: Any) -> None:
    parsed = ast.literal_eval(spec)
    copy_into(
        out, nest.flatten(parsed, "batch", {name: getattr(batch, name) for name in parsed[1]})
    )


def follow(handle: Tensor, keys: Any, length: int, across: bool, device: torch.device) -> Tensor:
    keys = as_tensor("keys", keys)
    _follow(
        handle,
        keys,
        across,
        out := torch.empty(*keys.shape, length, dtype=torch.int64, device=device),
    )
    return out


@operator("follow(Tensor(a!) buffer, Tensor keys, bool across, Tensor(b!) out) -> ()")
def _follow(buffer: Tensor, keys: Tensor, across: bool, out: Tensor) -> None:
    out.copy_(operators.owner_of(buffer).follow(keys, out.shape[-1], across))


def newest_keys(handle: Tensor, envs: int, device: torch.device) -> Tensor:
    _newest_keys(handle, out := torch.empty(envs, dtype=torch.int64, device=device))
    return out


@operator("newest_keys(Tensor(a!) buffer, Tensor(b!) out) -> ()")
def _newest_keys(buffer: Tensor, out: Tensor) -> None:
    out.copy_(operators.owner_of(buffer).newest_keys())


def update(handle: Tensor, keys: Any, td_error: Any) -> None:
    _update(handle, as_tensor("keys", keys), as_tensor("td_error", td_error))


@operator("update_priorities(Tensor(a!) buffer, Tensor keys, Tensor td_error) -> ()")
def _update(buffer: Tensor, keys: Tensor, td_error: Tensor) -> None:
    operators.owner_of(buffer).update_priorities(keys, td_error)
