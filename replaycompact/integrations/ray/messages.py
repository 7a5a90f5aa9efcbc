"""What handles and shards tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...priority import Priority
from ...retention import Retention
from ...store import EMPTY


@dataclass(frozen=True)
class Settings:
    """The constructor's arguments, checked."""

    slots: int  # one shard's capacity
    num_shards: int
    num_envs: int
    device: str
    sample_device: str
    priority: Priority
    retention: Retention
    n_step: int
    gamma: float
    storage_dtypes: dict[str, torch.dtype]
    write_batch: int
    max_in_flight: int
    prefetch: int
    timeout: float
    seed: int
    lineage: str  # shared by a buffer and all that are loaded from its checkpoints
    folder: str | None = None  # on each shard's own machine


class Block(NamedTuple):
    """Finished rows, packed as a store keeps them."""

    rows: np.ndarray  # uint8 [count, row_bytes]
    errors: np.ndarray  # int32 [count], as in `State.errors`

    def part(self, start: int, stop: int | None) -> Block:
        return Block(self.rows[start:stop], self.errors[start:stop])


class Updates(NamedTuple):
    """Calls of `update_priorities`, end to end."""

    keys: np.ndarray
    errors: np.ndarray
    # The call that each came in. Within a call a key's largest error wins, and then the last call.
    calls: np.ndarray


@dataclass(eq=False)
class Request:
    """Work for a shard, which does it in this order."""

    errors: np.ndarray | None = None  # a block's, whose rows travel beside the request
    others_peak: int = EMPTY  # the other shards' largest measured error, as in `State.errors`
    updates: Updates | None = None
    draw: int = 0  # rows to sample
    # Handles come and go, so shards keep their counts for them.
    undelivered: int = 0  # updates whose own shard was down
    nonfinite: int = 0  # errors that were refused as NaN or infinite
    number: int = 0  # by which a handle asks the ledger whether a dead shard had taken it

    @property
    def changes(self) -> bool:
        return self.errors is not None or bool(self.updates or self.undelivered or self.nonfinite)


def split(draw: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    """The columns that lie end to end in a draw's bytes: keys, masses, and then the fields.

    Ray's cost is by the array, so a draw travels as one. Each column is returned with one opaque
    element for each row.
    """
    count, start, columns = len(draw) // sum(widths), 0, []
    for width in widths:
        columns.append(draw[start : start + count * width].view(f"V{width}"))
        start += count * width
    return columns


class Status(NamedTuple):
    """A shard, as it was when it answered."""

    size: int
    mass: float
    low: float  # the least positive mass
    peak: int  # the largest measured error, as in `State.errors`
    trouble: str | None  # why it could not restart from its checkpoint


Answer = tuple[tuple[Any, ...], Any]  # a `Status` as a plain tuple, which pickles faster
