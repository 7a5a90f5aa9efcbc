"""TensorDicts, tensorclasses and pytrees as named columns, and back.

`base.nest` will not do here, since TorchRL's rows have nested batch sizes, strings and
lists, and may gain entries.
"""

from __future__ import annotations

import json
import sys
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from ...base.inputs import as_tensor

# Classes defined inside a function cannot be found by name.
_CLASSES: dict[str, Any] = {}


class Node(NamedTuple):
    """One entry of a row, as plain data. Only a "tensor" or a "text" has a column."""

    # Those two, or "empty", "tensordict", "tensorclass", "namedtuple", "dict", "list" or "tuple".
    kind: str
    keys: tuple[Any, ...] = ()
    shape: tuple[int, ...] = ()  # a TensorDict's own batch axes, or an empty tensor's shape
    detail: str = ""  # a class's name, an empty tensor's dtype, or the names of those batch axes


_TENSOR, _TEXT = Node("tensor"), Node("text")
ROOT = "data"
_PLAIN_KEYS = frozenset((str, int, bool))


def plain_key(key: Any) -> Any:
    """A key as a checkpoint gives it back, so that its entry has one name before and after."""
    if isinstance(key, str):  # NumPy's, or an enum's
        return str.__str__(key)
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    return tuple(map(plain_key, key)) if isinstance(key, tuple | list) else key


def column_name(key: Any) -> str:
    """The name of the column that holds a TensorDict's entry, whose key may be nested."""
    parts = (key,) if isinstance(key, str) else key
    return ROOT + "".join([f"[{plain_key(part)!r}]" for part in parts])


@dataclass
class Structure:
    """Each entry under the expression that reaches it, such as `data['next']['reward']`."""

    nodes: dict[str, Node] = field(default_factory=dict)
    # Rows are bytes, so a string is stored as its place in this list.
    words: list[str | None] = field(default_factory=lambda: [None])

    def __post_init__(self) -> None:
        self._codes = {word: code for code, word in enumerate(self.words)}

    def split(
        self, data: Any, axes: int, without: tuple[str, ...]
    ) -> tuple[dict[str, Node], dict[str, Tensor]]:
        """The nodes and columns of rows with that many leading axes, less the keys in `without`."""
        nodes: dict[str, Node] = {}
        columns: dict[str, Tensor] = {}

        def walk(name: str, value: Any, without: tuple[str, ...] = ()) -> None:
            if not isinstance(value, Tensor):
                if type(value) is not TensorDict and is_non_tensor(value):
                    nodes[name], columns[name] = _TEXT, self._encode(name, value)
                    return
                if (branch := _branch(name, value, axes)) is not None:
                    kind, entries, shape, detail = branch
                    if not _PLAIN_KEYS.issuperset(map(type, entries)):
                        entries = {plain_key(key): entry for key, entry in entries.items()}
                    keys = tuple([key for key in entries if key not in without])
                    nodes[name] = Node(kind, keys, shape, detail)
                    for key in keys:
                        walk(f"{name}[{key!r}]", entries[key])
                    return
            tensor = value if isinstance(value, Tensor) else as_tensor(name, value)
            if tensor.is_nested or tensor.layout is not torch.strided:
                raise TypeError(f"{name} is ragged or sparse. Pad it, so that rows have one size.")
            if not tensor.numel() and 0 in tensor.shape[axes:]:
                dtype = str(tensor.dtype).removeprefix("torch.")
                nodes[name] = Node("empty", (), tuple(tensor.shape[axes:]), dtype)
            else:
                nodes[name], columns[name] = _TENSOR, tensor

        walk(ROOT, data, without)
        return nodes, columns

    def _encode(self, name: str, value: Any) -> Tensor:
        items = np.array(value.tolist(), dtype=object)
        if items.shape != value.batch_size or not all(
            isinstance(item, str | None) for item in items.flat
        ):
            raise TypeError(
                f"{name} holds Python objects other than strings, and rows are stored as bytes. "
                "Make it a tensor, or exclude it before you extend."
            )
        for word in items.flat:
            if self._codes.setdefault(word, len(self.words)) == len(self.words):
                self.words.append(None if word is None else str(word))
        codes = [self._codes[word] for word in items.flat]
        return torch.tensor(codes, dtype=torch.int64).view(items.shape)

    def merged(self, nodes: Mapping[str, Node]) -> dict[str, Node]:
        """The known entries, and any new ones among `nodes`."""
        merged = dict(self.nodes)
        for name, node in nodes.items():
            known = merged.get(name, node)
            if known.kind == node.kind == "tensordict":
                # As in TorchRL, the first batch names the axes.
                node = node._replace(detail=known.detail)
            if known._replace(keys=()) != node._replace(keys=()):
                raise ValueError(
                    f"{name} is a {node.kind} with the further batch axes {list(node.shape)}, but "
                    f"the stored rows have a {known.kind} with {list(known.shape)}. Pass rows "
                    "like the first; for [envs, time] batches, make the storage with ndim=2."
                )
            merged[name] = known._replace(keys=tuple(dict.fromkeys(known.keys + node.keys)))
        return merged

    def join(
        self,
        columns: Mapping[str, Tensor],
        lead: torch.Size,
        device: torch.device,
        name: str = ROOT,
    ) -> Any:
        """Columns whose shapes begin with `lead`, in the form that they came in."""
        kind, keys, shape, detail = self.nodes[name]
        if kind == "tensor":
            return columns[name]
        if kind == "empty":
            return torch.empty(lead + shape, dtype=getattr(torch, detail), device=device)
        if kind == "text":
            return self._decode(columns[name])
        entries = {key: self.join(columns, lead, device, f"{name}[{key!r}]") for key in keys}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(entries.values())
        if kind == "dict":
            return entries
        if kind == "namedtuple":
            return _namedtuple(detail, keys)(**entries)
        # The columns are known to agree, and TensorDict's checks would cost more than the draw.
        unchecked = TensorDict._new_unsafe  # noqa: SLF001
        rows = unchecked(entries, batch_size=lead + shape, device=device, nested=False)
        if kind == "tensorclass":
            return _tensorclass(detail).from_tensordict(rows)
        if detail:
            rows.names = [None] * len(lead) + json.loads(detail)
        return rows

    def _decode(self, codes: Tensor) -> Any:
        if not codes.numel():
            return NonTensorData(None, batch_size=codes.shape)
        if not codes.ndim:
            return NonTensorData(self.words[int(codes)], batch_size=())
        return NonTensorStack(*map(self._decode, codes.cpu()))


def _branch(name: str, value: Any, axes: int) -> tuple[str, Any, tuple[int, ...], str] | None:
    """A container's kind, entries, further batch axes and class."""
    if type(value) is TensorDict:
        entries = value._tensordict  # noqa: SLF001
        return "tensordict", entries, tuple(value.batch_size[axes:]), _names(value, axes)
    if is_tensorclass(value):
        entries = _entries(name, value._tensordict)  # noqa: SLF001
        return "tensorclass", entries, tuple(value.batch_size[axes:]), _registered(type(value))
    if isinstance(value, TensorDictBase):
        entries = _entries(name, value)
        return "tensordict", entries, tuple(value.batch_size[axes:]), _names(value, axes)
    if isinstance(value, Mapping):
        return "dict", value, (), ""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return "namedtuple", value._asdict(), (), _registered(type(value))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value)), (), ""
    return None


def _names(rows: Any, axes: int) -> str:
    """Value estimators find the axis named "time", and without one they take the last."""
    names = rows.names[axes:] if len(rows.batch_size) > axes else ()
    return json.dumps(list(names)) if any(names) else ""


def _entries(name: str, rows: Any) -> dict[str, Any]:
    # A lazy stack lists only the keys that all of its parts have, which would drop the others.
    keys = {frozenset(part.keys()) for part in getattr(rows, "tensordicts", [rows])}
    try:
        if len(keys) > 1:
            raise RuntimeError("their keys differ")
        return {key: rows.get(key) for key in rows.keys()}  # noqa: SIM118
    except RuntimeError as error:
        raise ValueError(
            f"{name} is a stack of unlike TensorDicts, and all rows need one size. Pad them to "
            "the same keys and shapes."
        ) from error


def _registered(cls: type) -> str:
    detail = f"{cls.__module__}:{cls.__qualname__}"
    _CLASSES[detail] = cls
    return detail


def _class(detail: str) -> Any:
    module, _, path = detail.partition(":")
    return _CLASSES.get(detail) or getattr(sys.modules.get(module), path, None)


def _namedtuple(detail: str, keys: tuple[str, ...]) -> Any:
    """The class, or one with its fields if this process has none like it."""
    if getattr(found := _class(detail), "_fields", None) != keys:
        found = _CLASSES[detail] = namedtuple("Row", keys)
    return found


def _tensorclass(detail: str) -> Any:
    found = _class(detail)
    if found is None or not is_tensorclass(found):
        raise TypeError(
            f"The rows are of the tensorclass {detail}. Import it before you read them."
        )
    return found
