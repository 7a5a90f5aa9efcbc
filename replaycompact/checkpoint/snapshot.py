"""A checkpoint apart from any file: plain settings, and arrays that flow in parts.

As a state dict it is plain data and CPU tensors, which `torch.load(weights_only=True)` accepts.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.devices import zeros

# A file gets the lowest version that describes it, so that older releases read it if they can.
# They would misread shared frames, and would lose a store's `deferred` rows and a policy's `run`
# and `half_life`. They would take `KeepAll` and compressed frames for damage.
RETENTION_VERSION, COMPRESSED_VERSION = 3, 4
FORMAT, FRAMES_VERSION, DEFERRED_VERSION, VERSION = "replaycompact", 2, 3, 4
# Small enough to stay in cache from one pass over a part to the next.
PART_BYTES = 1 << 22


class Array(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Iterator[Tensor]  # flat and in order, each valid only until the next is taken

    @classmethod
    def of(cls, tensor: Tensor) -> Array:
        return cls(tensor.dtype, tuple(tensor.shape), iter([tensor.reshape(-1)]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stream:
    """Hands out an array's elements in whatever amounts the reader wants."""

    def __init__(self, array: Array) -> None:
        self._parts, self._rest = array.parts, torch.empty(0, device="cpu")

    def fill(self, out: Tensor) -> Tensor:
        left = out.view(-1)
        while len(left):
            if not len(self._rest):
                self._rest = next(self._parts)
            count = min(len(left), len(self._rest))
            if left.is_cpu and self._rest.is_cpu:
                # torch's copy spins its whole pool, and starves the thread that reads ahead.
                left.numpy()[:count] = self._rest.numpy()[:count]
            else:
                left[:count].copy_(self._rest[:count])
            left, self._rest = left[count:], self._rest[count:]
        return out


@dataclass
class Snapshot:
    """Settings, and arrays by name. Each array can be read only once."""

    settings: dict[str, Any]
    arrays: dict[str, Array]
    origin: str = "The copy"  # what errors call it, such as its file's name
    version: int = 1  # to write it as

    def header(self) -> dict[str, Any]:
        needed = version_for(self.settings.get("store", {}).get("retention", {}))
        return {"format": FORMAT, "version": max(self.version, needed)}

    def stream(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Stream:
        self.require(name in self.arrays, f"the array {name!r} is missing")
        array = self.arrays[name]
        self.require(
            (array.dtype, array.shape) == (dtype, shape),
            f"the array {name!r} is {array.dtype} {list(array.shape)}, where its settings call "
            f"for {dtype} {list(shape)}",
        )
        return Stream(array)

    def fill(self, name: str, out: Tensor) -> Tensor:
        return self.stream(name, out.dtype, tuple(out.shape)).fill(out)

    def require(self, holds: Tensor | bool, cause: str) -> None:
        if not (holds.all() if isinstance(holds, Tensor) else holds):
            raise damaged(self.origin, cause)


def version_for(retention: Mapping[str, Any]) -> int:
    """The lowest format version that can hold a policy with this description."""
    newer = retention.get("kind") == "KeepAll" or "run" in retention or "half_life" in retention
    return RETENTION_VERSION if newer else 1


def check_header(origin: str, found: Any, remedy: str) -> None:
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f"{origin} is not a replaycompact checkpoint. {remedy}")
    version = found.get("version")
    if type(version) is not int or version < 1:
        raise damaged(origin, f"its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{origin} has format version {version}, which is newer than this replaycompact "
            f"reads ({VERSION}). Upgrade replaycompact."
        )


def damaged(origin: str, cause: str) -> ValueError:
    return ValueError(f"{origin} is damaged: {cause}. Load an earlier checkpoint.")


@contextmanager
def parsing(origin: str) -> Iterator[None]:
    """Report what goes wrong while reading plain data as damage to it."""
    try:
        yield
    except KeyError as error:
        raise damaged(origin, f"the entry {error} is missing or unknown") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        # The remedy that a check gives is for the writer of an argument, not the reader of a file.
        raise damaged(origin, str(error).split(". Pass")[0].rstrip(".")) from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    # Not getattr, with which torch imports submodules by name.
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def whole(name: str, value: Any, low: int) -> int:
    """A saved integer of at least `low`. Call it inside `parsing`."""
    if type(value) is not int or not low <= value < 2**63:
        raise ValueError(f"{name} is {value!r}")
    return value


def to_dict(snapshot: Snapshot) -> dict[str, Any]:
    # JSON turns subclasses of str and int, such as NumPy's among a field's keys, into plain ones.
    settings = json.loads(json.dumps(snapshot.settings))
    arrays = {name: _gathered(array) for name, array in snapshot.arrays.items()}
    return snapshot.header() | {"settings": settings, "arrays": arrays}


def _gathered(array: Array) -> Tensor:
    flat = zeros(array.nbytes // array.dtype.itemsize, array.dtype, torch.device("cpu"))
    return Stream(array).fill(flat).view(array.shape)


def from_dict(state: Mapping[str, Any]) -> Snapshot:
    origin = "The state dict"
    found = dict(state) if isinstance(state, Mapping) else state
    check_header(origin, found, "Pass what state_dict() returned, or give a file's path to load.")
    with parsing(origin):
        arrays = {}
        for name, tensor in state["arrays"].items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"the array {name!r} is a {type(tensor).__name__}")
            arrays[name] = Array.of(tensor.detach())
        return Snapshot(dict(state["settings"]), arrays, origin)
