"""`Source`: a dataset as numbered transitions, whatever holds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..base import nest

# About this much of a dataset is read at a time.
PIECE_BYTES = 1 << 24

Indices = NDArray[np.int64]


class Source(Protocol):
    """Transitions from 0 on, with their episodes end to end.

    Attributes:
        ends: The number of transitions up to the end of each episode. The last is their total.
    """

    ends: Indices

    def read(self, rows: Indices) -> dict[str, Any]:
        """The arguments of `extend` for `[envs, steps]` transitions, whose numbers never fall.

        They are CPU tensors, which may be views of the dataset. The flags are bool.
        """


def map_arrays(function: Callable[..., Any], name: str, *values: Any) -> Any:
    """`function(path, *arrays)` for each array of nested values that have one structure."""
    spec = nest.spec_of(name, values[0])
    leaves = [nest.flatten(spec, name, value) for value in values]
    return nest.unflatten(spec, map(function, nest.paths(spec, name), *leaves), ())
