"""Refusing the writes to `storage[:]` by TorchRL's own buffer classes that would be lost.

Ours is put together for each read, so only what is written into its tensors lasts. TorchRL tells a
storage nothing of why it is read, so the call is looked for on the stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from tensordict import TensorDictBase, unravel_key
from torchrl.data import ReplayBuffer

from .structure import Structure, column_name

_WRITES = {
    inspect.unwrap(getattr(ReplayBuffer, name)).__code__
    for name in ("__setitem__", "set_", "set_at_", "update_")
}
_DEPTH = 10  # frames from such a call to here, with room for a subclass's wrappers


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(unravel_key(index)))


def refuse(structure: Structure) -> None:
    """Call it when the storage is read with a slice."""
    frame: FrameType | None = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            return
        if frame.f_code in _WRITES:
            call, arguments = frame.f_code.co_name, frame.f_locals
            for key in _keys(call, arguments):
                node = structure.nodes.get(column_name(unravel_key(key)))
                is_text = node is not None and node.kind == "text"
                if call == "__setitem__" or is_text:
                    raise _lost(call, key)
            return


def _keys(call: str, arguments: Mapping[str, Any]) -> list[Any]:
    """The entries that a call writes."""
    if call == "__setitem__":
        return [arguments["index"]] if is_key(arguments["index"]) else []
    if call != "update_":
        entries = {arguments["key"]: arguments["value"]}
    elif chosen := arguments["keys_to_update"]:
        return list(chosen)
    else:
        entries = arguments["input_dict_or_td"]
    return [key for key, _ in entries_in(entries)]


def entries_in(entries: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Each key and value of a dict or TensorDict, and of those inside it."""
    for key, value in entries.items():
        path = unravel_key((*above, key))
        yield path, value
        if isinstance(value, dict | TensorDictBase):
            yield from entries_in(value, (path,))


def _lost(call: str, key: Any) -> TypeError:
    written = f"rb[{key!r}] = value" if call == "__setitem__" else f"rb.{call} of {key!r}"
    return TypeError(
        f"{written} would be lost, since TorchRL writes it to a temporary view of a "
        f"CompactingStorage. Call rb[:] = TensorDict({{{key!r}: value}}, [len(rb)]), or use "
        "make_replay_buffer, whose buffer takes such writes."
    )
