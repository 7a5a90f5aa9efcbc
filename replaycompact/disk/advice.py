"""Telling Linux how the files are about to be used. It changes speed, and never what is read."""

from __future__ import annotations

import mmap
import sys
import weakref

from ..kernels.state import State

if sys.platform == "linux":
    import resource

# Where a page is not cached, the system reads hundreds of kilobytes around it. That suits wide
# rows, and whatever goes through a file in order, but is wasted on a draw of rows up to this size.
NARROW_ROW_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 21  # the most that the page cache holds as one piece
# Compressed frames have hundreds of mappings, and advising each takes longer than a cached draw.
_FEW_MAPPINGS = 8


class PageAdvice:
    """An `Advice` for the mappings of one allocator."""

    def __init__(self) -> None:
        self._mappings: dict[int, weakref.ref[mmap.mmap]] = {}  # by address
        self._reads_ahead = True
        self._steps_prepared = 0
        self._disk_reads = 0  # the process's, when the last draw began

    def watch(self, address: int, mapping: mmap.mmap) -> None:
        alive = {at: ref for at, ref in self._mappings.items() if ref() is not None}
        self._mappings = alive | {address: weakref.ref(mapping)}

    def before_draw(self, row_bytes: int) -> None:
        if row_bytes <= NARROW_ROW_BYTES and (
            len(self._mappings) <= _FEW_MAPPINGS or self._has_missed_the_cache()
        ):
            self._reads_ahead = False
            self._advise_all(mmap.MADV_RANDOM)

    def _has_missed_the_cache(self) -> bool:
        before, self._disk_reads = self._disk_reads, _disk_reads()
        return self._disk_reads != before

    def after_draw(self) -> None:
        if not self._reads_ahead:
            self._advise_all(mmap.MADV_NORMAL)
            self._reads_ahead = True

    def _advise_all(self, advice: int) -> None:
        for ref in self._mappings.values():
            if (mapping := ref()) is not None:
                mapping.madvise(advice)

    def before_write(self, state: State, steps: int) -> None:
        self._steps_prepared -= steps
        if self._steps_prepared >= 0:
            return
        slot = int(state.counts.max()) % state.slots if state.ring else int(state.lengths.max())
        ahead = max(steps, _BLOCK_BYTES // (state.envs * state.row_bytes))
        ahead = min(ahead, state.slots - slot)
        self._steps_prepared = ahead - steps
        self._unmap(state, slot, slot + ahead)

    def before_compaction(self, state: State, keep: int) -> None:
        self._steps_prepared = 0
        self._unmap(state, 0, keep)

    def _unmap(self, state: State, first: int, last: int) -> None:
        """Unmap the blocks that begin in these slots. Their contents stay in the page cache.

        A page that has been written back to disk is mapped read-only, so writing over old rows
        would fault every 4 kB. Where nothing is mapped, one fault maps a whole cached piece.
        """
        offsets = (slot * state.envs * state.row_bytes for slot in (first, last))
        start, end = (offset + -offset % _BLOCK_BYTES for offset in offsets)
        if start < end and (mapping := self._mappings[state.rows.data_ptr()]()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def _disk_reads() -> int:
    """How often this process has had to wait for a page to be read."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
