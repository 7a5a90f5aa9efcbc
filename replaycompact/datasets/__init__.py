"""Offline data into rows: mappings of flat arrays, as in `.npz` and HDF5 files, and Minari."""

from .loading import load, options_like

__all__ = ["load", "options_like"]
