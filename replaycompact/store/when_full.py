"""What a store does about rows that do not fit. Its retention policy picks one of two answers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..base import devices
from ..kernels.state import Write
from . import evict, keep_all

if TYPE_CHECKING:
    from .rows import RowStore


class Evict:
    """Compact, or in a ring overwrite."""

    def keep(self, store: RowStore) -> int:
        """The rows that a full lane keeps. If that is all of them, a write to it is refused."""
        return evict.slots_for(store.retention.fraction, store.state.slots)

    def admit(self, store: RowStore, steps: Write) -> bool:
        """Called before any of the steps is stored. Whether they will surely need no compaction."""
        return store.state.ring

    def cuts(self, store: RowStore, slots: int, argument: str, value: int) -> bool:
        """Whether lanes are to be cut to `slots`, which the user's `argument=value` asks for."""
        return True

    def most_reserved(self, room: int) -> float:
        """The most steps that `reserve` can be asked for, where an empty lane has this room."""
        return max(room, 0)

    def keep_to_reserve(self, store: RowStore, steps: int, room: int) -> int | None:
        """The rows that a lane keeps if reserved steps do not fit. None leaves it whole."""
        # In lanes that are shorter than n_step, room for even no steps would cost every row.
        return max(min(self.keep(store), room - steps), 0) if room > 0 else None


class Refuse(Evict):
    """`KeepAll`: raise `keep_all.FullError`, before anything has changed."""

    def keep(self, store: RowStore) -> int:
        return store.state.slots

    def admit(self, store: RowStore, steps: Write) -> bool:
        if (steps.steps or 0) > store.fill.room and not devices.capturing(store.device):
            keep_all.require_room(store.state, steps)
        return True

    def cuts(self, store: RowStore, slots: int, argument: str, value: int) -> bool:
        if value:  # 0 empties the buffer on purpose
            store.refuse_capture("KeepAll() counts an env's rows on the host", "Call this")
            keep_all.refuse_cut(store.state, slots, argument, value)
        return not value

    def most_reserved(self, room: int) -> float:
        return math.inf  # so that the error is the one that names `resize`

    def keep_to_reserve(self, store: RowStore, steps: int, room: int) -> int | None:
        if steps > max(store.fill.room, 0) and store.longest() + steps > room:
            raise keep_all.full(store.state)
        return None
