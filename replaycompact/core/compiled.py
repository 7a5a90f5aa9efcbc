"""A buffer's calls as `torch.library` operators, which `torch.compile` keeps whole.

When the graph runs, each operator makes the ordinary call, so nothing about the buffer's fill is
traced. Each is declared to change the buffer's handle, which keeps them in the program's order.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import nest, operators
from ..base.operators import operator
from ..base.traceable import as_tensor
from ..store.layout import Layout
from .serving import Kind, empty_served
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
    device: torch.device,
) -> Kind:
    if layout is None:
        raise ValueError(
            "The buffer is empty, so a compiled sample cannot know its batch's shapes. "
            "Add rows before the first call."
        )
    *columns, weight, key = empty_served(layout, size, device)
    fields = {**layout.nested(columns, (size,)), "weight": weight, "key": key}
    spec = nest.spec_of("out", fields)
    drawn = nest.flatten(spec, "out", fields)
    if beta is not None:
        # As a factor, a float that changes stays symbolic. Any other use compiles for each value.
        beta = torch.ones((), dtype=torch.float64, device="cpu") * beta
    _sample(handle, size, beta, repr(spec), drawn)
    if out is None:
        return kind(**fields)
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
    batch = owner.batch_type(**nest.unflatten(ast.literal_eval(spec), iter(out), (size,)))
    owner.sample(size, beta=beta, out=batch)


def update(handle: Tensor, keys: Any, td_error: Any) -> None:
    _update(handle, as_tensor("keys", keys), as_tensor("td_error", td_error))


@operator("update_priorities(Tensor(a!) buffer, Tensor keys, Tensor td_error) -> ()")
def _update(buffer: Tensor, keys: Tensor, td_error: Tensor) -> None:
    operators.owner_of(buffer).update_priorities(keys, td_error)
