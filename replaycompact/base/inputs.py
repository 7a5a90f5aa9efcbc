"""Turning what users pass into tensors that the kernels can read, or refusing it."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .devices import moved

_TOP_BYTE = 3 if sys.byteorder == "little" else 0
_SMALL_TOP_BYTES = bytes(byte for byte in range(256) if byte & 0x7F < (127 + 63) >> 1)


def is_memory(tensor: Tensor, *, as_bytes: bool = False, real: bool = False) -> bool:
    """Whether a kernel may read or write the values at `data_ptr()`. All tensors pass this gate.

    Many have no such memory: sparse and quantized ones, autograd's zero gradients, and wrappers
    such as DTensor, MaskedTensor or those inside `vmap`. A negated or conjugated view has other
    values than its memory.

    Args:
        as_bytes: It is only moved about, so such a view will do.
        real: The caller checks that its dtype is neither complex nor quantized, which saves time.
    """
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    # Without storage, that is just the offset from address 0. Most real ones are above a terabyte.
    if address < 2**40 and address == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        return False
    if tensor.is_nested or (tensor.is_neg() and not as_bytes):
        return False
    return real or not (tensor.is_quantized or (tensor.is_conj() and not as_bytes))


def not_memory(name: str, tensor: Tensor) -> TypeError:
    if tensor.is_quantized:
        kind, remedy = "a quantized tensor", f"{name}.dequantize()"
    elif tensor.is_nested:
        kind, remedy = "a nested tensor", f"{name}.to_padded_tensor(0)"
    elif tensor.layout != torch.strided:
        kind, remedy = f"a {tensor.layout} tensor", f"{name}.to_dense()"
    else:
        kind, remedy = f"a {type(tensor).__name__}", "a plain torch.Tensor with memory of its own"
    return TypeError(f"{name} is {kind}, whose values do not lie in plain memory. Pass {remedy}.")


def _plain(name: str, tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():  # noqa: SLF001
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_meta:  # it stands for a shape, and torch refuses to copy from it
        return tensor
    with suppress(RuntimeError, TypeError):
        plain = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
        if type(plain := plain.detach().resolve_conj().resolve_neg()) is Tensor and is_memory(
            plain
        ):
            return plain
    raise not_memory(name, tensor)


def hides_entries(value: Any) -> bool:
    if isinstance(value, list):
        # Checking the types first spares a long list of numbers a call for each.
        nested = not {float, int, bool}.issuperset(map(type, value))
        return nested and any(map(hides_entries, value))
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def hidden_entries(name: str) -> ValueError:
    return ValueError(
        f"{name} is a masked array with hidden entries, which would be stored as if they were "
        f"real. Pass {name}.filled(0), and keep its mask as a field of its own."
    )


def as_tensor(name: str, value: Any) -> Tensor:
    """A plain tensor with no graph, on the device where `value` is, shared with it if it can be."""
    if type(value) is Tensor and not value.requires_grad and is_memory(value):
        return value
    if type(value) is np.ndarray:
        flags = value.flags
        if flags.writeable and flags.aligned:
            try:
                return torch.from_numpy(value)
            except (ValueError, TypeError):
                pass  # a reversed axis or foreign byte order, which the copy below mends
    elif isinstance(value, Tensor):
        return _plain(name, value)
    elif hides_entries(value):
        raise hidden_entries(name)
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return torch.from_dlpack(value)
    elif isinstance(value, list) and value and all(isinstance(v, Tensor) for v in value):
        with suppress(RuntimeError):
            return torch.stack([as_tensor(name, entry) for entry in value])
    try:
        array = np.asarray(value)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (ValueError, TypeError, RuntimeError) as error:
        found = "None" if value is None else f"a {type(value).__name__}"
        dtype = f" of dtype {value.dtype}" if isinstance(value, np.ndarray) else ""
        raise TypeError(
            f"{name} is {found}{dtype}, which is not an array of numbers. Pass a tensor or an "
            "array, and give nested fields the structure that they had in the first rows."
        ) from error


def cast(name: str, tensor: Tensor, dtype: torch.dtype, *, may_overflow: bool = False) -> Tensor:
    """`tensor` as `dtype`, unless that would change a value by more than rounding.

    Values are checked on the host only, since reading them from a GPU would wait for it.

    Args:
        may_overflow: A float that is too large becomes infinite, which the caller deals with.
    """
    source = tensor.dtype
    if source == dtype:
        return tensor
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if (source.is_complex and not dtype.is_complex) or (
        whole and source.is_floating_point and dtype != torch.bool
    ):
        raise TypeError(
            f"{name} has dtype {source}, but is stored as {dtype}, which would lose part of each "
            f"value. Pass {dtype}, or give the buffer's first rows the dtype that you need."
        )
    result = tensor.to(dtype)
    if whole and not _holds(dtype, source):
        if not tensor.is_cpu and dtype != torch.bool:
            raise TypeError(
                f"{name} has dtype {source}, but is stored as {dtype}, and values on a GPU are "
                f"not checked to fit. Pass {name}.to({dtype})."
            )
        if tensor.is_cpu:
            given = (tensor.float() if source == torch.bfloat16 else tensor).numpy()
            if (lost := given != result.numpy()).any():
                fits = "0 and 1" if dtype == torch.bool else f"values that fit {dtype}"
                raise ValueError(f"{name} holds {given[lost][0]}. Pass only {fits}.")
    elif not whole and tensor.is_cpu and not may_overflow:
        _refuse_overflow(name, tensor, result)
    return result


def _refuse_overflow(name: str, given: Tensor, result: Tensor) -> None:
    dtype = result.dtype
    if not _has_larger_values(given.dtype, dtype):
        return
    if dtype in (torch.float32, torch.float16):
        if not np.count_nonzero(np.isinf(result.numpy())):
            return
    elif dtype == torch.bfloat16 and result.sum().isfinite():
        return
    # Some 8-bit floats have no infinity, and give NaN or their largest value in its place.
    wide = torch.complex128 if dtype.is_complex else torch.float64
    given, stored, limits = given.to(wide), result.to(wide), torch.finfo(dtype)
    near = (stored == given) | (given.isfinite() & ((stored / given - 1).abs() <= limits.eps))
    if (lost := (given.abs() > limits.max) & ~near).any():
        wider = "torch.bfloat16 or wider" if limits.max < 1e38 else "a wider dtype, or clip it"
        remedy = "Scale or clip it" if name == "reward" else f"Store it as {wider}"
        raise ValueError(
            f"{name} holds {given[lost][0].item()}, which overflows {dtype}. {remedy}."
        )


def far_from_overflow(values: Tensor) -> bool:
    """Whether some float32 values in the host's memory are all below 2^63 in size.

    It reads the byte with each one's sign and exponent, since a call of torch's or NumPy's would
    add a fifth to the time of an `add`.
    """
    values = values.contiguous()
    data = ctypes.string_at(values.data_ptr(), values.nbytes)
    return not data[_TOP_BYTE::4].translate(None, _SMALL_TOP_BYTES)


@cache
def _has_larger_values(source: torch.dtype, dtype: torch.dtype) -> bool:
    if source == torch.bool:
        return False
    limits = torch.finfo if source.is_floating_point or source.is_complex else torch.iinfo
    return limits(source).max > torch.finfo(dtype).max


def _holds(dtype: torch.dtype, source: torch.dtype) -> bool:
    if source == torch.bool or dtype == torch.bool:
        return source == torch.bool
    wide, narrow = torch.iinfo(dtype), torch.iinfo(source)
    return wide.min <= narrow.min and narrow.max <= wide.max


def shaped(
    name: str, tensor: Tensor, lead: tuple[int, ...], row: tuple[int, ...] | None, like: str = ""
) -> Tensor:
    """`tensor` as `[*lead, *row]`. A `row` of None is one number, with or without an axis."""
    wanted = lead + (row or ())
    if tensor.shape == wanted:
        return tensor
    if row is None and tensor.shape == (*lead, 1):
        return tensor.squeeze(-1)
    if wanted == (1,) and tensor.ndim == 0:
        return tensor[None]
    if like:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}. Pass {list(wanted)}, which begins with the "
            f"shape of {like}."
        )
    axes = "num_envs, steps" if len(lead) > 1 else "num_envs"
    hint = f". If that axis is missing, pass {name}[None]" if lead[0] == 1 else ""
    if name == "reward" and tensor.shape[: len(lead)] == lead:
        hint = ". Keep a reward for each objective or agent in extras, and pass their sum here"
    raise ValueError(
        f"{name} has shape {list(tensor.shape)}. Pass {list(wanted)}, which begins with "
        f"[{axes}]{hint}."
    )


def numbers(
    name: str, value: Any, lead: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One number for each row, contiguous and on `device`."""
    tensor = cast(name, shaped(name, as_tensor(name, value), lead, None), dtype)
    return (tensor if tensor.device == device else moved(tensor, device)).contiguous()


def td_errors(value: Any, lead: tuple[int, ...], device: torch.device) -> Tensor:
    """As `numbers`. An error that overflows is not refused, since the store counts it."""
    errors = shaped("td_error", as_tensor("td_error", value), lead, None)
    errors = cast("td_error", errors, torch.float32, may_overflow=True)
    return (errors if errors.device == device else moved(errors, device)).contiguous()


def errors_and_mask(
    td_error: Any, mask: Any, lead: tuple[int, ...], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Those two arguments of an `add` or `extend`, either of which may be None."""
    return (
        None if td_error is None else td_errors(td_error, lead, device),
        None if mask is None else numbers("mask", mask, lead, torch.bool, device),
    )


def shaped_keys(value: Any, device: torch.device) -> Tensor:
    """Keys of any shape, as contiguous int64 on `device`."""
    keys = as_tensor("keys", value)
    if keys.dtype != torch.int64:
        if keys.numel() and (
            keys.is_floating_point() or keys.is_complex() or keys.dtype == torch.bool
        ):
            raise TypeError(f"keys has dtype {keys.dtype}. Pass the integers of batch.key.")
        keys = keys.long()
    return (keys if keys.device == device else moved(keys, device)).contiguous()


def keys_of(value: Any, device: torch.device) -> Tensor:
    """Keys as contiguous int64 `[batch]` on `device`."""
    keys = shaped_keys(value, device)
    if keys.shape[1:] not in ((), (1,)):
        raise ValueError(f"keys has shape {list(keys.shape)}. Pass them flat, as batch.key is.")
    return keys if keys.ndim == 1 else keys.view(-1)


def errors_of(value: Any, count: int, device: torch.device) -> Tensor:
    """The TD errors of `count` keys, as contiguous float32 on `device`."""
    errors = as_tensor("td_error", value)
    if errors.shape not in ((count,), (count, 1)) and (count, errors.ndim) != (1, 0):
        raise ValueError(
            f"td_error has shape {list(errors.shape)}, for {count} keys. Pass [{count}] or "
            f"[{count}, 1]: one error for each row, not reduced over the batch. For several "
            "critics, take the mean of their magnitudes."
        )
    return td_errors(errors, (count,), device)


def updates_of(keys: Any, errors: Any, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Flat keys, their errors, and their number. Tensors that need no change pass quickly."""
    if (
        type(keys) is type(errors) is Tensor
        and is_memory(keys, real=True)
        and is_memory(errors, real=True)
        and keys.dtype is torch.int64
        and errors.dtype is torch.float32
        and len(shape := keys.shape) == 1
        and errors.shape == shape
        and keys.device == errors.device == device
        and keys.is_contiguous()
        and errors.is_contiguous()
        and not errors.requires_grad
    ):
        return keys, errors, shape[0]
    keys = shaped_keys(keys, device)
    if (shape := keys.shape)[1:] not in ((), (1,)):
        errors = as_tensor("td_error", errors)
        if errors.shape in (shape[:1], (shape[0], 1)):
            errors = errors.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
        elif errors.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"td_error has shape {list(errors.shape)}, for keys of shape {list(shape)}. Pass "
                f"{list(shape)}, or [{shape[0]}] to give all the steps of a slice one error."
            )
        errors = errors.reshape(-1)
    return keys.view(-1), errors_of(errors, count := keys.numel(), device), count


def steps_in(reward: Any) -> int:
    """How many steps the arguments of an `extend` hold, going by its reward."""
    if len(shape := as_tensor("reward", reward).shape) < 2:
        raise ValueError(
            f"reward has shape {list(shape)}. Pass [num_envs, steps] to extend, with "
            "[None] in front for a single env, or one step to add."
        )
    return shape[1]
