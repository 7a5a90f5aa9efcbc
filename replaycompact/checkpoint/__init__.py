"""Saving and loading, in two layers and two containers that meet in a `Snapshot`.

`stores` captures and restores a row store of any layout, and `buffers` adds what a
`ReplayBuffer` holds besides. `archive` keeps a snapshot in a file, and `dicts` in a state dict.
"""
