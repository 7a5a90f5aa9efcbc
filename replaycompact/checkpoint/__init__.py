"""Saving and loading. `stores` turns a row store into a `Snapshot`, and `archive` that into a file.

A buffer adds its own settings and arrays to the snapshot in between.
"""
