"""Each env's last few frames, read as a window (`HistoryBuffer`) or late (`DelayBuffer`).

All state is on the device and at fixed addresses, so a CUDA graph can replay any call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import kernels
from ..base import checks, devices
from ..base.devices import zeros
from ..base.inputs import cast, shaped
from ..base.traceable import as_tensor, copy_, flags_, on_host
from ..base.versions import increment_versions
from .on_torch import shift as plain_shift


class _Frames:
    """What both buffers are made of: each env's last `length` frames, oldest first."""

    def __init__(
        self,
        length: int,
        num_envs: int,
        device: torch.device | str = "cpu",
        *,
        backend: str | None = None,
    ) -> None:
        self._length = checks.integer("length", length, 1)
        self._envs = envs = checks.integer("num_envs", num_envs, 1)
        self._backend = kernels.backend_name(backend, devices.parse("device", device))
        self._device = device = devices.resolve("device", device)
        self._frames: Tensor | None = None
        self._form: tuple[torch.Size, torch.dtype, torch.device] | None = None
        self._lengths = zeros(envs, torch.int64, device)
        self._ids = torch.arange(envs, out=zeros(envs, torch.int64, device))
        # Where each env's newest frame lies, among the frames of all envs.
        self._newest = zeros(envs, torch.int64, device)
        torch.arange(self._length - 1, envs * self._length, self._length, out=self._newest)
        # Scratch, so that no call allocates.
        self._rows = zeros(envs, torch.int64, device)
        self._chosen, self._valid = zeros(envs, torch.bool, device), zeros(1, torch.bool, device)

    def _conform(self, data: Tensor) -> Tensor:
        """`data` in the frames' shape, dtype and device. The first that passes allocates them."""
        frames = self._allocate(data) if self._frames is None else self._frames
        data = cast("data", shaped("data", data, (self._envs,), frames.shape[2:]), frames.dtype)
        if data.device != self._device:
            data = devices.moved(data, self._device)
        if self._frames is None:
            self._frames, self._form = frames, (data.shape, data.dtype, data.device)
        return data

    def _allocate(self, data: Tensor) -> Tensor:
        if not data.numel():
            raise ValueError(f"data has shape {list(data.shape)}. Pass frames that are not empty.")
        shape = (self._envs, self._length, *data.shape[1:])
        if is_dynamo_compiling():
            return torch.zeros(shape, dtype=data.dtype, device=self._device)
        if devices.capturing(self._device):
            raise RuntimeError(
                "The first append allocates the frames, which a CUDA graph cannot hold. "
                "Append a frame outside the graph, and reset."
            )
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=data.dtype, device=self._device)

    def reset(self, mask_or_ids: Any = None) -> None:
        """Empty the history of some envs, or of all. They read as zeros until their next frame.

        Args:
            mask_or_ids: A bool or float mask `[envs]`, or integer ids, or a slice.
        """
        mask, ids = self._selection(mask_or_ids)
        if self._frames is not None:
            if ids is not None:
                mask = self._chosen.zero_().index_fill_(0, ids, True)
            self._shift(None, mask)

    def _pick(self, rows: Tensor, out: Tensor | None) -> Tensor:
        assert self._frames is not None
        frames = self._frames.flatten(0, 1)
        if out is None:
            return frames.index_select(0, rows)
        return torch.index_select(frames, 0, rows, out=out)

    def _check_out(self, out: Tensor | None, frames: Tensor) -> None:
        if out is None:
            return
        if not isinstance(out, Tensor):
            raise TypeError(f"out is a {type(out).__name__}. Pass a tensor.")
        shape = (self._envs, *frames.shape[2:])
        if out.shape != shape or out.dtype != frames.dtype or out.device != self._device:
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)} on '{out.device}'. "
                f"Pass {frames.dtype} {list(shape)} on '{self._device}'."
            )
        if out.requires_grad:
            raise ValueError("out requires grad, which the frames do not keep. Pass out.detach().")

    def _fill_lags(self, name: str, value: Any, to: Tensor) -> Tensor:
        """Fill `to` with lags, which on a GPU are clamped, since checking them would wait."""
        most = self._length - 1
        if isinstance(value, int):
            return to.fill_(checks.integer(name, value, 0, most))
        lags = _integers(name, as_tensor(name, value), most)
        if lags.ndim and lags.shape not in (to.shape, (*to.shape, 1)):
            raise ValueError(
                f"{name} has shape {list(lags.shape)}. Pass {list(to.shape)}, or one integer."
            )
        return copy_(to, lags.reshape(-1)).clamp_(0, most)

    def _selection(self, value: Any) -> tuple[Tensor | None, Tensor | None]:
        """`mask_or_ids` as a mask or as ids, on the device. Neither means every env."""
        name = "mask_or_ids"
        if value is None:
            return None, None
        if isinstance(value, slice):
            return None, self._ids[value]
        chosen = as_tensor(name, value)
        if not chosen.numel():
            return None, self._ids[:0]
        if chosen.dtype in (torch.bool, torch.uint8) or chosen.is_floating_point():
            return self._flags(name, chosen), None
        if chosen.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} has shape {list(chosen.shape)}. Pass a flat list of ids.")
        ids = _integers(name, chosen, self._envs - 1).reshape(-1)
        moved = devices.moved(ids, self._device).long()
        if len(ids) == self._envs > 2:
            message = f"{name} has a 0 or 1 for each env, but integers are ids. Pass {name}.bool()."
            if not on_host(ids):
                beyond = torch.gt(moved, 1, out=self._chosen)
                valid = torch.any(beyond, 0, keepdim=True, out=self._valid)
                torch._assert_async(valid, message)  # noqa: SLF001
            elif ids.numpy().max() <= 1:
                raise ValueError(message)
        return None, moved

    def _flags(self, name: str, mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool and mask.device == self._device and mask.shape == (self._envs,):
            return mask
        return flags_(self._chosen, name, mask)

    def _shift(self, data: Tensor | None, mask: Tensor | None) -> None:
        assert self._frames is not None
        if is_dynamo_compiling():
            # Plain torch, since after an in-place custom operator, Inductor would compile
            # `window().clone()` to return the frames themselves.
            plain_shift(self._frames, self._lengths, data, mask)
        else:
            _shift(self._frames, self._lengths, data, mask, self._backend)

    @property
    def num_envs(self) -> int:
        return self._envs

    @property
    def device(self) -> torch.device:
        return self._device


class HistoryBuffer(_Frames):
    """The last `length` frames of each env. The first `append` fixes their shape and dtype.

    For a dict observation, use one buffer for each entry.

    Args:
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses.
    """

    def append(self, data: Any, *, mask: Any = None) -> None:
        """Copy in one frame, `[envs, ...]`. An env's first since a reset fills its whole history.

        The gradient is not kept. Frames shift in place, so the time grows with `length`.

        Args:
            mask: False where an env takes no frame, and keeps its history as it is.
        """
        data = as_tensor("data", data)
        if mask is not None:
            mask = self._flags("mask", as_tensor("mask", mask))
        if (data.shape, data.dtype, data.device) != self._form:
            data = self._conform(data)
        self._shift(data, mask)

    def window(self) -> Tensor:
        """Contiguous `[envs, length, ...]`, oldest first.

        This is the buffer's own memory, which each `append` and `reset` changes.
        """
        if self._frames is None:
            raise RuntimeError("The history is empty, and its shape unknown. Append a frame first.")
        return self._frames

    def at(self, lags: Any, *, out: Tensor | None = None) -> Tensor:
        """`[envs, ...]`: each env's frame from `lags` appends ago, or its first if it has fewer.

        Args:
            lags: One integer, or one for each env, below `length`. 0 is the newest frame.
            out: A tensor to fill, instead of allocating a new one.
        """
        self._check_out(out, self.window())
        self._fill_lags("lags", lags, self._rows)
        return self._pick(torch.sub(self._newest, self._rows, out=self._rows), out)

    def __repr__(self) -> str:
        return f"HistoryBuffer({self._length}, {self._envs}, '{self._device}')"

    @property
    def lengths(self) -> Tensor:
        """int64 `[envs]`: the frames appended since each env's reset, up to `length`. No copy."""
        return self._lengths

    @property
    def length(self) -> int:
        return self._length


class DelayBuffer(_Frames):
    """Delays a signal by 0 to `max_delay` steps, chosen for each env. All delays start at 0.

    Args:
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses.
    """

    def __init__(
        self,
        max_delay: int,
        num_envs: int,
        device: torch.device | str = "cpu",
        *,
        backend: str | None = None,
    ) -> None:
        length = checks.integer("max_delay", max_delay, 0) + 1
        super().__init__(length, num_envs, device, backend=backend)
        self._delays = zeros(self._envs, torch.int64, self._device)
        # Where each env's delayed frame lies, as in `_newest`.
        self._delayed = zeros(self._envs, torch.int64, self._device).copy_(self._newest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_history" in state:  # older pickles keep the frames in a `HistoryBuffer`
            own = {"_delays": state["_delays"], "_delayed": state["_rows"]}
            state = vars(state["_history"]) | own
        vars(self).update(state)

    def step(self, data: Any, *, out: Tensor | None = None) -> Tensor:
        """Take `[envs, ...]`, and return what each env was given its delay ago.

        Until that many steps have passed since its reset, an env gets its first value.

        Args:
            out: A tensor to fill, instead of allocating a new one. It may be `data`.
        """
        if out is not None:
            frames = self._frames
            self._check_out(out, as_tensor("data", data)[:, None] if frames is None else frames)
        data = as_tensor("data", data)
        if (data.shape, data.dtype, data.device) != self._form:
            data = self._conform(data)
        self._shift(data, None)
        return self._pick(self._delayed, out)

    def set_delays(self, delays: Any, *, mask_or_ids: Any = None) -> None:
        """Change the delays of all envs or some, from the next `step` on.

        Args:
            delays: One integer, or one for each env. With ids, one for each id.
            mask_or_ids: As for `reset`.
        """
        mask, ids = self._selection(mask_or_ids)
        if ids is not None and len(ids) > self.num_envs:
            raise ValueError(f"mask_or_ids has {len(ids)} ids. Name each env at most once.")
        given = self._fill_lags("delays", delays, self._rows[: None if ids is None else len(ids)])
        if ids is not None:
            self._delays.index_copy_(0, ids, given)
        elif mask is not None:
            torch.where(mask, given, self._delays, out=self._delays)
        else:
            self._delays.copy_(given)
        torch.sub(self._newest, self._delays, out=self._delayed)

    def reset(self, mask_or_ids: Any = None) -> None:
        """Forget the values on their way to some envs, or to all. Their delays stay.

        Args:
            mask_or_ids: A bool or float mask `[envs]`, or integer ids, or a slice.
        """
        super().reset(mask_or_ids)

    def __repr__(self) -> str:
        return f"DelayBuffer({self.max_delay}, {self.num_envs}, '{self.device}')"

    @property
    def delays(self) -> Tensor:
        """int64 `[envs]`, as a copy. Change them with `set_delays`."""
        return self._delays.clone()

    @property
    def max_delay(self) -> int:
        return self._length - 1


def _integers(name: str, tensor: Tensor, most: int) -> Tensor:
    if not tensor.numel():
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {tensor.dtype}. Pass integers.")
    if on_host(tensor):
        values = tensor.numpy()
        for value in (values.min(), values.max()):
            if not 0 <= value <= most:
                raise ValueError(f"{name} holds {value}. Pass numbers from 0 to {most}.")
    return tensor


def _shift(
    frames: Tensor, lengths: Tensor, data: Tensor | None, mask: Tensor | None, backend: str
) -> None:
    if data is not None:
        inside = 0 <= data.data_ptr() - frames.data_ptr() < frames.nbytes
        # Kernels follow the stride from env to env, so only a scattered row needs a copy.
        if inside or not (data.is_contiguous() or data[0].is_contiguous()):
            data = data.clone(memory_format=torch.contiguous_format)
    shift = kernels.load_feature("replaycompact.simulation", backend).shift
    shift(frames, lengths, data, None if mask is None else mask.contiguous())
    # A backward pass through an earlier window then fails, instead of using the new frames.
    increment_versions((frames,))
