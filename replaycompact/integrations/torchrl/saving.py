"""A table as a checkpoint: the row store's own, with what it takes to rebuild TensorDicts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchrl.data.replay_buffers.checkpointers import StorageCheckpointerBase

from ...checkpoint import archive, stores
from ...checkpoint.settings import Choices
from ...checkpoint.snapshot import Snapshot, parsing, whole
from .structure import Node, Structure
from .table import FIRST_INDEX, Table

_FILE = "rows.zip"


def capture(table: Table) -> Snapshot:
    """Hold the store's lock from now until the snapshot has been read."""
    snapshot, structure = stores.capture(table.store), table.structure
    described = {"base": table.base, "nodes": structure.nodes, "words": structure.words}
    snapshot.settings["torchrl"] = described
    return snapshot


def restore(snapshot: Snapshot, choices: Choices) -> Table:
    with parsing(snapshot.origin):
        saved = snapshot.settings["torchrl"]
        nodes = {
            name: Node(kind, tuple(keys), tuple(shape), detail)
            for name, (kind, keys, shape, detail) in saved["nodes"].items()
        }
        structure = Structure(nodes, list(saved["words"]))
        base = whole("base", saved["base"], FIRST_INDEX)
    store = stores.restore(snapshot, choices)
    columns = {name for name, node in nodes.items() if node.kind in ("tensor", "text")}
    stored = set(store.layout.fields if store.layout else ())
    snapshot.require(store.envs == 1 and columns == stored, "its entries do not match its rows")
    return Table(store, structure, base)


def load_into(storage: Any, snapshot: Snapshot) -> None:
    storage.table = restore(snapshot, stores.choices_of(storage.table.store))
    storage.max_size = storage.table.store.state.capacity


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
        with archive.read(Path(path) / _FILE) as snapshot:
            load_into(storage, snapshot)
