"""Saving and loading, in two layers and two containers that meet in a `Snapshot`.

`stores` captures and restores a row store of any layout, and `buffers` adds what a
`ReplayBuffer` holds besides. `archive` keeps a snapshot in a file, and `dicts` in a state dict.
The names below are for adapters that hold a bare row store.
"""

from .stores import load_store, load_store_state, save_store, store_from_state, store_state

__all__ = ["load_store", "load_store_state", "save_store", "store_from_state", "store_state"]
