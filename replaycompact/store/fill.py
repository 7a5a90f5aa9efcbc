"""The host's count of the room in a store's lanes, so that a write need not wait for the device."""

from __future__ import annotations

from collections.abc import Callable


class Fill:
    """An upper bound on the fullest lane's rows. Only its own methods change it.

    Attributes:
        most: No lane has more rows than this, counting those that are held back or reserved. In a
            ring, which never runs out of room, it goes on past `slots`.
        exact: Whether some lane really has that many, so that asking the device would not help.
        rows_held: The most rows that a collector, such as n-step returns, holds back from a lane.
        reserved: Steps that replays of a CUDA graph may still add, without the host seeing them.
    """

    def __init__(self, slots: int, *, ring: bool, rows_held: int = 0) -> None:
        self.slots, self._ring = slots, ring
        self.most, self.exact, self.rows_held, self.reserved = 0, True, rows_held, 0

    @property
    def room(self) -> int:
        """The steps that surely fit in every lane. It may be negative."""
        return self.slots - self.most

    def restart(self, slots: int, most: int, *, exact: bool) -> None:
        """Count lanes that were filled some other way, as by a load or a resize."""
        self.slots, self.most, self.exact, self.reserved = slots, most, exact, 0

    def book(self, steps: int, masked: bool, longest_after: Callable[[], int]) -> bool:
        """Whether `steps` more fit in every lane. If so, they are now counted.

        Args:
            masked: Whether some lanes may skip some of the steps.
            longest_after: Asks the device how long the longest lane would become.
        """
        if self._ring:
            self.most += steps
        elif self.most + steps <= self.slots:
            self.most += steps
            if self.reserved:
                self.reserved = max(self.reserved - steps, 0)
        elif (self.exact and not masked) or (longest := longest_after()) > self.slots:
            return False
        else:
            self.reserved = max(self.reserved - steps, 0)
            self.most, self.exact = longest + self.rows_held + self.reserved, not self.reserved
            return True
        if masked:
            self.exact = False
        return True

    def count_held(self, steps: int) -> None:
        """Count steps that a collector took without giving up a row."""
        self.most, self.exact = self.most + steps, False

    def reserve(self, steps: int, longest: Callable[[], int]) -> bool:
        """Whether `steps` fit. If so, they are counted in place of any reserved before."""
        if self._ring:
            # Nothing overflows, so it is enough to take the ring for full from now on.
            self.most, self.reserved, self.exact = self.slots, self.slots, False
            return True
        self.reserved = 0
        if steps > self.room and not self.exact:
            self.most = longest() + self.rows_held
        if steps > self.room:
            return False
        self.most, self.reserved, self.exact = self.most + steps, steps, False
        return True

    def cut_to(self, keep: int) -> None:
        """Count a compaction that left no lane more than `keep` rows."""
        self.most = min(self.most, keep + self.rows_held + self.reserved)

    def doubt(self) -> None:
        """Some lanes have lost rows, so the bound holds but may not be reached."""
        self.exact = False

    def forget(self) -> None:
        """Rows may have come uncounted. The next write asks the device."""
        self.most, self.exact = max(self.most, self.slots + self.rows_held), False
