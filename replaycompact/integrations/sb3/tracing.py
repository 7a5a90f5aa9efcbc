"""TD errors and importance weights for an agent whose `train()` knows of neither.

Every agent builds its target from the batch's rewards, and then compares it with a prediction.
So the rewards go out as a tensor subclass, which torch consults about each operation on them:

1. Rewards combined with another tensor, the value of the next state, become a *target*.
2. An operation that leaves each row in its place passes the trace on. Any other drops it, so an
   error is never credited to the wrong row.
3. A target that meets a prediction, in a loss or a subtraction, gives the TD error. The result is
   an ordinary tensor with its usual value.
4. The gradient that flows back from it is scaled, row by row, by the weights. Nothing else is: not
   the actor's loss, nor another use of the same prediction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor


def _functions(names: str) -> frozenset[Any]:
    """Every spelling of these operations: function, method, in-place method and operator."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    spellings = [form.format(name) for name in names.split() for form in forms]
    return frozenset(getattr(o, s) for o in (torch, Tensor) for s in spellings if hasattr(o, s))


_LOSSES = {F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.l1_loss}
_COMPARE = _LOSSES | {torch.sub, Tensor.sub, Tensor.__sub__, Tensor.__rsub__}
# Rewards that meet another tensor in one of these become a target.
_BOOTSTRAP = _functions("add addcmul where")
_ARITHMETIC = _BOOTSTRAP | _functions("sub mul div truediv neg clamp clip minimum maximum")
# These take their values from the first argument alone, and at most a shape or dtype
# from the others.
_EXPAND = _functions("expand expand_as repeat")
_RECAST = _EXPAND | _functions(
    "detach clone contiguous to float double type_as view view_as reshape flatten squeeze unsqueeze"
)
_JOIN = _functions("cat concat concatenate")
# In place, these leave a traced tensor with rows that are no longer the batch's.
_OVERWRITE = _functions("copy index_copy index_put scatter t transpose")


class Feedback:
    """A batch's `[batch, 1]` weights, and where its errors go: to `report`, unless that is None."""

    def __init__(
        self, keys: Tensor, weights: Tensor, report: Callable[[Tensor, Tensor], None] | None
    ) -> None:
        self.rows, self.report, self._keys, self._weights = keys.shape[0], report, keys, weights
        self._errors: list[Tensor] = []

    def compare(
        self, prediction: Tensor, target: Tensor, axis: int, in_loss: bool
    ) -> tuple[Tensor, Tensor]:
        """Note their error, and return them weighted. The prediction's rows lie along `axis`."""
        value = prediction.detach()
        errors = _errors(value, target.detach() if target.requires_grad else target, axis)
        prediction = self._weighted(prediction, value, axis)
        if target.requires_grad:
            target = self._weighted(target, target.detach(), 0)
        if in_loss:
            self._record(errors)
        else:
            # A subtraction may be only a step towards the target, so it counts once it is trained.
            prediction.register_hook(lambda _: self._record(errors))
        return prediction, target

    def _weighted(self, tensor: Tensor, value: Tensor, axis: int) -> Tensor:
        """value + weight * (tensor - value): the same numbers, with a scaled gradient."""
        weights = self._weights
        if (axes := tensor.ndim - axis) != 2:
            weights = weights.view(-1, *[1] * (axes - 1))
        if weights.dtype is not tensor.dtype:
            weights = weights.to(tensor.dtype)
        return torch.lerp(value, tensor, weights)

    def _record(self, errors: Tensor) -> None:
        """Nothing says which critic is the last, so each one reports the mean of those so far."""
        self._errors.append(errors)
        if len(self._errors) > 1 or errors.shape[1] > 1:
            errors = torch.cat(self._errors, 1).abs_().mean(1)
        if self.report is not None:
            self.report(self._keys, errors.view(-1))


class _Joined(Feedback):
    """For batches that were put end to end. Rows from elsewhere have a weight of 1."""

    def __init__(self, parts: list[tuple[Feedback | None, int]], like: Tensor) -> None:
        self.rows, self._parts = like.shape[0], parts
        self._weights = torch.cat(
            [
                torch.ones(rows, 1, device=like.device) if part is None else part._weights  # noqa: SLF001
                for part, rows in parts
            ]
        )

    def _record(self, errors: Tensor) -> None:
        pieces = errors.split([rows for _, rows in self._parts])
        for (part, _), piece in zip(self._parts, pieces, strict=True):
            if part is not None:
                part._record(piece)  # noqa: SLF001

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Joined) and self._parts == other._parts


def _errors(prediction: Tensor, target: Tensor, axis: int) -> Tensor:
    """TD errors as `[batch, critics]`."""
    # A quantile loss pairs each predicted quantile with each of the target's, on the last two axes.
    if target.ndim > 2 and any(prediction.shape[i] == 1 < target.shape[i] for i in (-1, -2)):
        prediction, target = prediction.mean((-1, -2)), target.mean((-1, -2))
    errors = target - prediction
    if axis or errors.ndim != 2:
        errors = errors.movedim(axis, 0).reshape(target.shape[0], -1)
    return errors


class Traced(Tensor):
    """A batch's rewards, or something computed from them row by row."""

    feedback: Feedback | None = None
    is_target = False
    is_field = False  # of the samples, and so in the batch's order whatever is copied into it

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            if func in _COMPARE and (pair := _compared(func, *args[:2])) is not None:
                return func(*pair, *args[2:], **(kwargs or {}))
            result = func(*args, **(kwargs or {}))
            if func in _ARITHMETIC:
                return _passed_on(result, args, adds=func in _BOOTSTRAP, broadcasts=True)
            if func in _RECAST or (func is Tensor.__getitem__ and _takes_all_rows(*args)):
                return _passed_on(result, args[:1], adds=False, broadcasts=func in _EXPAND)
            if func in _JOIN and args:
                return _joined(result, args[0])
            overwritten = func in _OVERWRITE and type(result) is Traced
            if overwritten and not (func is Tensor.copy_ and result.is_field):
                result.feedback = None
            return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def trace(tensor: Tensor, feedback: Feedback) -> Traced:
    """Mark the tensor itself, which is quicker than the new one that `as_subclass` makes."""
    tensor.__class__ = Traced
    traced = cast(Traced, tensor)
    traced.feedback = feedback
    return traced


def in_place_of(old: Any, new: Any) -> Any:
    """`new`, with the trace of the samples' field that it replaces, if it has as many rows."""
    feedback = old.feedback if type(old) is Traced else None
    if feedback is None or type(new) not in (Tensor, Traced):
        return new
    if getattr(new, "feedback", None) is feedback or new.shape[:1] != (feedback.rows,):
        return new
    # A new tensor on the same memory, since the caller may use this one again.
    return trace(new.as_subclass(Tensor), feedback)


def _compared(func: Any, first: Any = None, second: Any = None) -> tuple[Tensor, Tensor] | None:
    """If the operands are a target and a prediction for the same rows, their weighted forms."""
    swapped = type(first) is Traced
    prediction, target = (second, first) if swapped else (first, second)
    if not (type(target) is Traced and target.is_target and target.feedback is not None):
        return None
    if not (type(prediction) is Tensor and prediction.requires_grad and torch.is_grad_enabled()):
        return None
    # An ensemble may put its critics in front, as [critics, batch, 1].
    axis, rows = prediction.ndim - target.ndim, target.feedback.rows
    if axis < 0 or not prediction.shape[axis] == target.shape[0] == rows:
        return None
    prediction, target = target.feedback.compare(prediction, target, axis, func in _LOSSES)
    return (target, prediction) if swapped else (prediction, target)


def _passed_on(result: Any, args: tuple[Any, ...], *, adds: bool, broadcasts: bool) -> Any:
    """`result`, traced if its traced `args` are all of one batch and it still has their rows."""
    sources = [arg for arg in args if type(arg) is Traced]
    if not sources or type(result) not in (Tensor, Traced):
        return result
    feedback = sources[0].feedback
    is_target = adds and len(args) > 1 and isinstance(args[1], Tensor)
    for source in sources:
        is_target |= source.is_target
        # Broadcasting puts new axes in front of the rows, and one may be as long as the batch.
        if source.feedback != feedback or (broadcasts and source.ndim != result.ndim):
            feedback = None
    if feedback is not None and result.ndim and result.shape[0] == feedback.rows:
        trace(result, feedback).is_target = is_target
    elif type(result) is Traced:
        result.feedback = None
    return result


def _joined(result: Tensor, tensors: Sequence[Any]) -> Tensor:
    if all(tensor.shape[0] == result.shape[0] for tensor in tensors):  # side by side
        return _passed_on(result, tuple(tensors), adds=False, broadcasts=True)
    parts = [(getattr(tensor, "feedback", None), tensor.shape[0]) for tensor in tensors]
    traced = [tensor for tensor, (part, _) in zip(tensors, parts, strict=True) if part is not None]
    if traced and all(part is None or part.rows == rows for part, rows in parts):
        trace(result, _Joined(parts, result)).is_target = all(t.is_target for t in traced)
    return result


def _takes_all_rows(tensor: Tensor, index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if first is Ellipsis:
        # It may stand for no axis at all, and then the next index picks rows.
        return sum(part is not None for part in rest) < tensor.ndim
    return isinstance(first, slice) and first == slice(None)
