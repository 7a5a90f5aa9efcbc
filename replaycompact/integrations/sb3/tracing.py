"""TD errors and importance weights for an agent whose `train()` knows of neither.

Every agent builds its target from the batch's rewards, and then compares it with a prediction.
So the rewards go out as a tensor subclass, which torch consults about each operation on them:

1. Rewards combined with another tensor, the value of the next state, become a *target*.
2. An operation that leaves each row in its place passes the trace on. Any other drops it, so an
   error is never credited to the wrong row.
3. A target that meets a prediction, in a loss or a subtraction, gives the TD error. The result is
   an ordinary tensor with its usual value.
4. When that loss is backpropagated, the error is reported and each row's gradient is scaled by
   its weight. Nothing else is, not even another use of the same prediction.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _functions(names: str) -> frozenset[Any]:
    """Every spelling of these operations: function, method, in-place method and operator."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    spellings = [form.format(name) for name in names.split() for form in forms]
    return frozenset(getattr(o, s) for o in (torch, Tensor) for s in spellings if hasattr(o, s))


_COMPARE = {F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.l1_loss, torch.sub, torch.subtract}
_COMPARE |= {Tensor.sub, Tensor.subtract, Tensor.__sub__, Tensor.__rsub__}
_BOOTSTRAP = _functions("add addcmul where")
_KEEP_ROWS = _BOOTSTRAP | _functions(
    "sub mul div truediv neg clamp clip minimum maximum detach clone contiguous to float double "
    "type_as view view_as reshape flatten squeeze unsqueeze expand expand_as"
)


class Feedback:
    """What one batch's losses need, and where their errors go.

    Args:
        weights: `[batch]`, or None if all are 1.
        report: Takes `[batch]` errors, again after each critic, as the mean over those so far.
    """

    def __init__(self, rows: int, weights: Tensor | None, report: Callable[[Tensor], None]):
        self.rows, self._weights, self._report = rows, weights, report
        self._total: Tensor | None = None
        self._critics = 0

    def watch(self, prediction: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Stand-ins for both, whose gradients are weighted along `axis`, the prediction's rows."""
        # Computed now, since the optimizer may have run on another loss before this one's turn.
        errors = _magnitudes(prediction.detach(), target.detach(), axis)

        def on_backward(gradient: Tensor) -> Tensor:
            self._record(errors)
            return self._weighted(gradient, axis)

        prediction = prediction.view_as(prediction)
        prediction.register_hook(on_backward)
        if target.requires_grad:
            target = target.view_as(target)
            target.register_hook(lambda gradient: self._weighted(gradient, 0))
        return prediction, target

    def _weighted(self, gradient: Tensor, axis: int) -> Tensor:
        if self._weights is None:
            return gradient
        weighted = gradient * self._weights.view(-1, *[1] * (gradient.ndim - axis - 1))
        return weighted if weighted.dtype is gradient.dtype else weighted.to(gradient.dtype)

    def _record(self, errors: Tensor) -> None:
        critics = errors.shape[1]
        total = errors if critics == 1 else errors.sum(1, keepdim=True)
        self._total = total = total if self._total is None else self._total + total
        self._critics += critics
        self._report(total if self._critics == 1 else total / self._critics)


def _magnitudes(prediction: Tensor, target: Tensor, axis: int) -> Tensor:
    """|TD error| as `[batch, critics]`."""
    # A quantile loss pairs each predicted quantile with each of the target's, on the last two axes.
    if target.ndim > 2 and any(prediction.shape[i] == 1 < target.shape[i] for i in (-1, -2)):
        prediction, target = prediction.mean((-1, -2)), target.mean((-1, -2))
    errors = (target - prediction).abs_()
    if axis or errors.ndim != 2:
        errors = errors.movedim(axis, 0).reshape(target.shape[0], -1)
    return errors


class Traced(Tensor):
    """A batch's rewards, or something computed from them row by row."""

    _feedback: Feedback | None = None
    _is_target = False

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _COMPARE and (pair := _watched(*args[:2])) is not None:
                return func(*pair, *args[2:], **(kwargs or {}))
            result = func(*args, **(kwargs or {}))
            if func in _KEEP_ROWS or (func is Tensor.__getitem__ and _takes_all_rows(args[1])):
                return _passed_on(result, args, func in _BOOTSTRAP)
            return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def trace(rewards: Tensor, feedback: Feedback) -> Traced:
    traced = rewards.as_subclass(Traced)
    traced._feedback = feedback
    return traced


def _watched(first: Any = None, second: Any = None) -> tuple[Tensor, Tensor] | None:
    """The two operands' stand-ins, if they are a target and a prediction for the same rows."""
    swapped = type(first) is Traced
    prediction, target = (second, first) if swapped else (first, second)
    if not (type(target) is Traced and target._is_target and target._feedback is not None):
        return None
    if not (type(prediction) is Tensor and prediction.requires_grad and torch.is_grad_enabled()):
        return None
    # An ensemble may put its critics in front, as [critics, batch, 1].
    axis, rows = prediction.ndim - target.ndim, target._feedback.rows
    if axis < 0 or not prediction.shape[axis] == target.shape[0] == rows:
        return None
    prediction, target = target._feedback.watch(prediction, target, axis)
    return (target, prediction) if swapped else (prediction, target)


def _passed_on(result: Any, args: tuple[Any, ...], adds: bool) -> Any:
    sources = [arg for arg in args if type(arg) is Traced]
    if not sources or not isinstance(result, Tensor):
        return result
    feedback, is_target = sources[0]._feedback, False
    for source in sources:
        is_target |= source._is_target
        if source._feedback is not feedback:
            return result
    if feedback is None or not result.ndim or result.shape[0] != feedback.rows:
        return result
    traced = result if type(result) is Traced else trace(result, feedback)
    traced._is_target = is_target or (adds and len(args) > 1 and isinstance(args[1], Tensor))
    return traced


def _takes_all_rows(index: Any) -> bool:
    first = index[0] if isinstance(index, tuple) and index else index
    return first is Ellipsis or (isinstance(first, slice) and first == slice(None))
