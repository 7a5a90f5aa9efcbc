"""Where the records of a pool's cells lie, and how the room of dead ones is won back.

Records are laid end to end, as they come, into a queue of slabs that all lanes share. When that
runs out, a *collection* queues the slabs that hold nothing alive. If the rest hold much garbage, it
moves the live records out of the emptiest, so holes never add up.

A record is copied before the one assignment that points its cells at the copy, and the queue counts
as empty while it is rebuilt. So Ctrl-C can leave garbage, but nothing worse.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.devices import zeros
from .records import Format
from .slabs import OVERREAD, SLAB_SHIFT, Extent, Slabs

BASE, DELTA = 0, 1  # the columns of `Heap.places`
QUEUED, ALLOWED = 0, 1  # the entries of `Heap.room`
_UNLIMITED = 1 << 62
# As shares of the live bytes: the garbage that is not worth moving records for, and the room that a
# collection leaves, so that collections stay rare.
_GARBAGE, _HEADROOM = 1 / 50, 1 / 64

# From slabs and places, to slabs and places, records of these sizes. All three are int64.
Copy = Callable[[Slabs, Tensor, Slabs, Tensor, Tensor], None]


class Records(NamedTuple):
    """The records of some entries, in an order that does not depend on where they lie."""

    bases: Tensor  # places, in the order of their first use
    base_of: Tensor  # for each entry, one more than its index in `bases`, or 0 for all zeros
    deltas: Tensor  # for each entry, its place
    sizes: Tensor


class Heap:
    """An *entry* is a base and a delta. Each cell has one, and then each lane, for its next base.

    Slab 0 is zeros for good. So place 0 is both the base of zeros and a delta that changes nothing.

    Attributes:
        queue: Slabs' numbers. Think of their spans as joined: a record of `size` bytes takes `size`
            off `room[QUEUED]`, and starts at the byte that this then gives.
        room: A record also comes off `room[ALLOWED]`, which counts down to the next check of the
            limit. Collections leave that alone, so what is evicted never depends on them.
    """

    def __init__(
        self, form: Format, envs: int, cells: int, extent: Extent, device: torch.device, copy: Copy
    ) -> None:
        self.form, self.envs, self.extent, self.device, self.copy = form, envs, extent, device, copy
        entries = 1 + envs * cells + envs
        with torch.inference_mode(False):
            self.places = zeros(2 * entries, torch.int64, device).view(entries, 2)
            self.next_bases = self.places[-envs:, BASE]
        self.sizes = zeros(entries, torch.int32, device)  # of the deltas
        self.drift = zeros(envs, torch.int64, device)
        self.slabs = Slabs([zeros(form.size + OVERREAD, torch.uint8, device)], 1 + extent.most)
        self.queue = zeros(extent.most, torch.int64, device)
        self.room = zeros(2, torch.int64, device)
        self.room[ALLOWED].fill_(_UNLIMITED if extent.limit is None else extent.limit)
        self._queue: list[int] = []
        self._room = 0  # `room[QUEUED]`, while the host has the queue to itself

    @property
    def slab_bytes(self) -> int:
        return self._count * self.extent.slab_bytes

    @property
    def nbytes(self) -> int:
        tables = self.places, self.sizes, self.drift, self.queue, self.slabs.addresses
        return self.slabs.nbytes + sum(table.nbytes for table in tables)

    @property
    def _count(self) -> int:
        return len(self.slabs.tensors) - 1

    def entries(self, used: Tensor) -> Tensor:
        """Those of the cells in bool `used[envs, cells]`, roughly oldest first, then the lanes'."""
        cell, env = used.T.nonzero().unbind(1)
        return torch.cat([1 + env * used.shape[1] + cell, self._of_lanes()])

    def _of_lanes(self) -> Tensor:
        return torch.arange(len(self.sizes) - self.envs, len(self.sizes), device=self.device)

    def live_bytes(self, used: Tensor) -> int:
        alive = self._alive(used)
        bases = _distinct(self.places[:, BASE] * alive)
        return int((self.sizes * alive).sum()) + len(bases) * self.form.size

    def rows_that_fit(self, first: Tensor, slots: int, budget: int) -> Tensor:
        """The most rows that every lane can keep, for records of `budget` bytes in all.

        `first` has each cell's place in the ranking of the best row that needs it, or else `slots`.
        """
        first = torch.cat([first.long(), first.new_zeros(self.envs)])
        bases, base_of = self.places[:, BASE].unique(return_inverse=True)
        earliest = torch.full_like(bases, slots).scatter_reduce_(0, base_of, first, "amin")
        needed = first.new_zeros(slots + 1).index_add_(0, first, self.sizes.long())
        needed.index_add_(0, earliest, (bases > 0) * self.form.size)
        return (needed[:slots].cumsum(0) <= budget).sum()

    def records(self, entries: Tensor) -> Records:
        places = self.places[entries]
        # With a zero in front, so that the base of zeros is number 0.
        every = torch.nn.functional.pad(places[:, BASE], (1, 0))
        bases, base_of = every.unique(return_inverse=True)
        uses = torch.arange(len(every), device=self.device)
        order = (
            torch.full_like(bases, len(every)).scatter_reduce_(0, base_of, uses, "amin").argsort()
        )
        deltas, sizes = places[:, DELTA].contiguous(), self.sizes[entries].long()
        return Records(bases[order][1:], order.argsort()[base_of][1:], deltas, sizes)

    def append(
        self, source: Slabs, places: Tensor, sizes: Tensor, allocate: Callable[[int], Tensor]
    ) -> Tensor:
        """Copy records in, and give their places. Only for a new heap, or within a collection."""
        total, span = int(sizes.sum()), self.extent.span
        if not total:
            return torch.zeros_like(places)
        while self._room < total:
            self._grow(allocate)
        starts = self._room - sizes.cumsum(0)
        self._room -= total
        self.room[ALLOWED].sub_(0 if source is self.slabs else total)
        queue = torch.tensor([*self._queue, 0], device=self.device)
        targets = ((queue[starts // span] << SLAB_SHIFT) + starts % span) * (sizes > 0)
        self.copy(source, places, self.slabs, targets, sizes)
        return targets

    def assign(self, cells: Tensor, records: Records) -> None:
        """Finish a new heap, once `append` has placed the records of these cells and the lanes."""
        entries = torch.cat([cells, self._of_lanes()])
        bases = torch.nn.functional.pad(records.bases, (1, 0))[records.base_of]
        self.places[entries] = torch.stack([bases, records.deltas], 1)
        self.sizes[entries] = records.sizes.int()
        self._publish()

    def collect(
        self, used: Tensor, needed: int, ahead: int, allocate: Callable[[int], Tensor]
    ) -> None:
        """Keep the records of the `used` cells, and queue `needed` bytes, with `ahead` to spare."""
        span, _, usual, _, limit = self.extent
        room, before = int(self.room[QUEUED]), self._count
        self.room[QUEUED].zero_()
        dead = ~self._alive(used)
        # A policy's `rows` have stacks for empty slots too, so even a dead cell may be read.
        self.places.masked_fill_(dead[:, None], 0)
        self.sizes.masked_fill_(dead, 0)

        live = self._live_by_slab()
        filling = [self._queue[room // span]] if room % span else []
        others = sorted(live.keys() - filling, key=lambda number: (live[number], number))
        self._queue = [number for number in others if not live[number]] + filling
        self._room = (len(self._queue) - len(filling)) * span + room % span

        total = sum(live.values())
        sparse = [number for number in others if 0 < live[number] < span - self.form.size]
        garbage, chosen = sum(span - live[number] for number in sparse), []
        # A ring's oldest slab is always part garbage, and will empty by itself.
        tolerated = min(
            span + _GARBAGE * total, garbage + self._room + (usual - self._count) * span - needed
        )
        for number in sparse:
            if garbage > tolerated:
                garbage -= span - live[number]
                chosen.append(number)
        if chosen:
            self._evacuate(chosen, allocate)

        wanted = needed + max(ahead, int(_HEADROOM * total))
        # A slab that was added only to move records into goes again, or each collection would
        # leave one more. Others go only if most of the pool is empty.
        while self._room - span >= wanted + total * (self._count <= before):
            self._shrink()
        while self._count > usual and self._room - span >= needed:
            self._shrink()
        while self._room < needed:
            assert limit is None or self._count < usual
            self._grow(allocate)
        self._publish()
        while self._room < wanted and self._count < usual:
            self.room[QUEUED].zero_()
            try:
                self._grow(allocate)
            except (MemoryError, OSError, torch.cuda.OutOfMemoryError):
                wanted = 0  # this step fits, and rows may go before more is needed
            self._publish()

    def _alive(self, used: Tensor) -> Tensor:
        return torch.cat([used.new_ones(1), used.reshape(-1), used.new_ones(self.envs)])

    def _live_by_slab(self) -> dict[int, int]:
        live = torch.zeros_like(self.slabs.addresses)
        live.index_add_(0, self.places[:, DELTA] >> SLAB_SHIFT, self.sizes.long())
        bases = _distinct(self.places[:, BASE])
        live.index_add_(0, bases >> SLAB_SHIFT, torch.full_like(bases, self.form.size))
        listed = live.tolist()
        return {number: listed[number] for number in self.slabs.tensors if number}

    def _evacuate(self, numbers: list[int], allocate: Callable[[int], Tensor]) -> None:
        """Empty these slabs one by one, each of which then takes the records of the next."""
        flat, chosen = (
            self.places.view(-1),
            torch.zeros_like(self.slabs.addresses, dtype=torch.bool),
        )
        chosen[numbers] = True
        users = chosen[flat >> SLAB_SHIFT].nonzero().view(-1)
        places, order = flat[users].sort()
        users = users[order]
        bounds = torch.tensor([[n, n + 1] for n in numbers], device=self.device) << SLAB_SHIFT
        for number, (start, stop) in zip(
            numbers, torch.searchsorted(places, bounds).tolist(), strict=True
        ):
            own = users[start:stop]
            records, record_of = places[start:stop].unique_consecutive(return_inverse=True)
            each = torch.where(own % 2 == DELTA, self.sizes[own // 2].long(), self.form.size)
            sizes = torch.zeros_like(records).scatter_(0, record_of, each)
            flat[own] = self.append(self.slabs, records, sizes, allocate)[record_of]
            self._queue.insert(0, number)
            self._room += self.extent.span

    def _grow(self, allocate: Callable[[int], Tensor]) -> None:
        self._queue.insert(0, self.slabs.add(allocate(self.extent.slab_bytes)))
        self._room += self.extent.span

    def _shrink(self) -> None:
        self._room -= self.extent.span
        del self.slabs.tensors[self._queue.pop(0)]

    def _publish(self) -> None:
        """Hand the queue to the kernels."""
        self._queue = self._queue[: -(-self._room // self.extent.span)]
        self.queue[: len(self._queue)].copy_(torch.tensor(self._queue, device="cpu"))
        self.room[QUEUED].fill_(self._room)


def _distinct(bases: Tensor) -> Tensor:
    """The places other than 0. Neighbouring cells mostly have one base, which spares the sort."""
    bases = bases.unique_consecutive().unique()
    return bases[bases > 0]
