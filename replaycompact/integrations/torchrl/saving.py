"""A table as a checkpoint: the row store's own, with what it takes to rebuild TensorDicts."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl.data.replay_buffers.checkpointers import StorageCheckpointerBase

from ...checkpoint import archive, stores
from ...checkpoint.settings import Choices
from ...checkpoint.snapshot import Snapshot, from_dict, parsing, whole
from ...store.protocols import Allocator
from .structure import Node, Structure, plain_key
from .table import FIRST_INDEX, Table
from .trajectories import END_FIELDS

_FILE = "rows.zip"
_STOCK = (
    "comes from one of TorchRL's own storages. Load it into a TorchRL buffer that is made as the "
    "saved one was, and pass its rows on with rb.extend(that[:])."
)


def capture(table: Table) -> Snapshot:
    """Hold the store's lock from now until the snapshot has been read."""
    snapshot, structure = stores.capture(table.store), table.structure
    described = {"base": table.base, "nodes": structure.nodes, "words": structure.words}
    if table.restarts is not None:
        described["restarts"] = [table.base + key for key in table.restarts.tolist()]
    snapshot.settings["torchrl"] = described | ({"by_env": True} if table.by_env else {})
    return snapshot


def restore(snapshot: Snapshot, choices: Choices, allocator: Allocator) -> Table:
    with parsing(snapshot.origin):
        saved = snapshot.settings["torchrl"]
        nodes = {
            _plain_name(name): Node(kind, plain_key(keys), tuple(shape), detail)
            for name, (kind, keys, shape, detail) in saved["nodes"].items()
        }
        if nodes.keys() != saved["nodes"].keys():
            snapshot.settings = copy.deepcopy(snapshot.settings)  # which may be the caller's
            for field in snapshot.settings["store"]["layout"]["fields"]:
                field["name"] = _plain_name(field["name"])
        structure = Structure(nodes, list(saved["words"]))
        base = whole("base", saved["base"], FIRST_INDEX)
        by_env = bool(saved.get("by_env"))
        restarts = sorted(whole("restarts", index, 0) - base for index in saved.get("restarts", ()))
    store = stores.restore(snapshot, choices, allocator)
    columns = {name for name, node in nodes.items() if node.kind in ("tensor", "text")}
    stored = set(store.layout.fields if store.layout else ()) - {*END_FIELDS}
    fits = (store.envs == 1 or by_env) and columns == stored
    snapshot.require(fits, "its entries do not match its rows")
    counts = store.state.counts, store.state.lengths
    snapshot.require(
        all((n == n[0]).all() for n in counts), "its envs have unequal numbers of rows"
    )
    table = Table(store, structure, base, by_env)
    table.loaded = table.written
    table.restarts = torch.tensor(restarts, device=store.device) if restarts else None
    return table


def _plain_name(name: str) -> str:
    """Older files name an entry by the repr of its key, which may be NumPy's or an enum's."""
    return re.sub(r"\[(?:np\.str_\((.+?)\)|<[\w.]+: (.+?)>)\]", r"[\1\2]", name)


def load_into(storage: Any, snapshot: Snapshot) -> None:
    old = storage.table.store
    table = restore(snapshot, stores.choices_of(old), old.allocator)
    storage.check_table(table, storage.slice_len, "The saved retention")
    saved, envs = table.store.state.capacity, table.store.envs
    if saved > storage.max_size:
        warnings.warn(
            f"The saved buffer has capacity {saved:,}, so this one grows to that from "
            f"{storage.max_size:,}. Make it with the saved capacity or more.",
            stacklevel=2,
        )
    elif saved + envs <= storage.max_size:
        table.grow(storage.max_size)
    storage.use_table(table)


def from_state(state_dict: Mapping[str, Any]) -> Snapshot:
    if isinstance(state_dict, Mapping) and "_storage" in state_dict:
        raise ValueError(f"The state dict {_STOCK}")
    return from_dict(state_dict)


class Checkpointer(StorageCheckpointerBase):
    def register_save_hook(self, hook: Any) -> None:
        raise TypeError(
            f"hook is {hook!r}, but a CompactingStorage saves packed rows, which a hook on "
            "TensorDicts cannot change. Leave it out."
        )

    register_load_hook = register_save_hook

    def dumps(self, storage: Any, path: str | Path) -> None:
        with archive.replacing(Path(path) / _FILE) as file, storage.table.store.lock:
            archive.write(file, capture(storage.table))

    def loads(self, storage: Any, path: str | Path) -> None:
        if not (Path(path) / _FILE).exists() and any(Path(path).glob("*meta*.json")):
            raise ValueError(f"{path} has no {_FILE}, so it {_STOCK}")
        with archive.read(Path(path) / _FILE) as snapshot:
            load_into(storage, snapshot)
