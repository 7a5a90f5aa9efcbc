"""What handles and shards tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    calls: np.ndarray  # within a call a key's largest error wins, and between calls the later


@dataclass(eq=False)
class Request:
    """Work for a shard, which does it in this order."""

    errors: np.ndarray | None = None  # a block's, whose rows travel beside the request
    elsewhere: int = EMPTY  # the other shards' largest measured error, as in `State.errors`
    updates: Updates | None = None
    draw: int = 0
    # Handles come and go, so shards keep their counts for them.
    undelivered: int = 0
    nonfinite: int = 0
    number: int = 0

    @property
    def changes(self) -> bool:
        return self.errors is not None or bool(self.updates or self.undelivered or self.nonfinite)


def split(draw: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    """The columns that lie end to end in a draw's bytes: keys, masses, and then the fields.

    Ray's cost is by the array, so a draw travels as one. Each element here is a whole row's part.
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
    peak: int
    trouble: str | None  # why it could not restart from its checkpoint


Answer = tuple[tuple[Any, ...], Any]  # a `Status` as a plain tuple, which pickles faster


@dataclass
class Journal:
    """What a shard has taken in all its lives. It is written before the work is done."""

    rows: int = 0
    updates: int = 0
    serial: int = 0  # the first that no row has had
    restarts: int = 0
    unreadable: int = 0
    started: bool = False
    recent: list[int] = field(default_factory=list)  # the numbers of its last requests


class Mark(NamedTuple):
    """A shard's part of a checkpoint."""

    file: str
    added: int  # rows and updates whose effect the file holds
    applied: int
    runs: list[tuple[int, int]]  # as `Keys` takes them
    journal: Journal
