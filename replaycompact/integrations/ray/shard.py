"""The actor: an ordinary `ReplayBuffer` with one lane, which takes rows that are already folded."""

from __future__ import annotations

import pickle
import warnings

import numpy as np
import torch

from ...buffer import ReplayBuffer
from ...core.buffer import intake_of
from ...store import NO_ERROR, Write
from .keys import Keys
from .ledger import Ledger
from .messages import Answer, Block, Mark, Request, Settings, Updates


class Shard:
    """Ray runs the constructor again, with the same arguments, each time the process dies."""

    def __init__(self, index: int, settings: Settings, ledger: Ledger) -> None:
        # Rows lie in Ray's read-only memory, and are only read. The handle warns of NaN itself.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        warnings.filterwarnings("ignore", "td_error held NaN")
        self._index, self._settings, self._ledger = index, settings, ledger
        self._trouble: str | None = None
        self._failure: Exception | None = None
        self._journal = ledger.journal(index)
        try:
            self._start()
        except Exception as error:
            if self._journal.started:
                raise
            # Raised here, it would reach the caller as the text of an ActorDiedError.
            self._failure = error

    def _start(self) -> None:
        settings, index, journal = self._settings, self._index, self._journal
        mark = self._restore()
        if mark is None:
            seeds = np.random.SeedSequence([settings.seed, index, journal.restarts])
            self._buffer = ReplayBuffer(
                settings.slots,
                device=settings.device,
                priority=settings.priority,
                retention=settings.retention,
                gamma=settings.gamma,
                storage_dtypes=settings.storage_dtypes,
                seed=int(seeds.generate_state(1, np.uint64)[0]),
            )
        self._store, self._applied = intake_of(self._buffer).store, mark.applied if mark else 0
        self._go_on_from(mark.runs if mark else [])
        journal.restarts, journal.started = journal.restarts + journal.started, True
        self._ledger.bury(index, journal)
        self._ledger.record(index, journal)

    def _restore(self) -> Mark | None:
        while mark := self._ledger.mark(self._index):
            try:
                self._buffer = ReplayBuffer.load(
                    mark.file, device=self._settings.device, retention=self._settings.retention
                )
                return mark
            except (OSError, ValueError) as error:
                if not self._journal.started:
                    raise
                # Otherwise a newer save has just replaced it.
                if self._ledger.mark(self._index) == mark:
                    self._trouble = str(error)
                    self._journal.unreadable += 1
                    break
        return None

    def _go_on_from(self, runs: list[tuple[int, int]]) -> None:
        """Give the store's next row the first serial that no row has had."""
        run = self._added(), self._journal.serial
        self._keys = Keys(self._index, self._settings.num_shards, [*runs, run])

    def _added(self) -> int:
        return int(self._store.state.counts[0])

    def _answer(self, value: object) -> Answer:
        return (*self._store.summary(), self._trouble), value

    def prepare(self) -> Answer:
        """Raise what kept the shard from starting, and allocate its rows if their form is known."""
        self._prepare()
        return self._answer(None)

    def _prepare(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._store.layout is None and (layout := self._ledger.layout()):
            intake_of(self._buffer).define(layout, fixed=True)

    def serve(self, pickled: bytes, packed: np.ndarray | None) -> Answer:
        self._prepare()
        request: Request = pickle.loads(pickled)
        block = None if packed is None or request.errors is None else Block(packed, request.errors)
        updates, journal = request.updates, self._journal
        if request.changes:
            rows = len(block.rows) if block else 0
            journal.rows, journal.serial = journal.rows + rows, journal.serial + rows
            journal.updates += request.undelivered + (len(updates.keys) if updates else 0)
            journal.recent.append(request.number)
            self._ledger.record(self._index, journal)
        if request.nonfinite:
            self._store.nonfinite += request.nonfinite
        if block:
            try:
                self._write(block, request.elsewhere)
            except Exception:
                self._go_on_from(self._keys.runs)  # the rows that failed have used up serials
                raise
        if updates:
            self._update(updates)
        return self._answer(self._draw(request.draw) if request.draw and len(self._store) else None)

    def _write(self, block: Block, elsewhere: int) -> None:
        store, count = self._store, len(block.rows)
        assert store.layout is not None
        rows = torch.from_numpy(block.rows).to(store.device)[None]
        sources = [rows[..., offset : offset + size] for offset, size in store.layout.places]
        errors = peaks = None
        if block.errors.max() >= 0:
            bits = np.where(block.errors < 0, np.int32(NO_ERROR), block.errors)
            errors = torch.from_numpy(bits).view(torch.float32).to(store.device)[None]
        if elsewhere >= 0:
            peaks = torch.full((count,), elsewhere, dtype=torch.int32, device=store.device)
        store.extend(Write(sources, count, errors, None, peaks), inherits=block.errors.min() < 0)

    def _update(self, updates: Updates) -> None:
        """All the calls as one, in which an error that a later call replaces counts as 0."""
        keys, errors, calls = updates
        _, same = np.unique(keys, return_inverse=True)
        last = np.zeros(len(keys), np.int64)
        np.maximum.at(last, same, calls)
        self._store.update(self._keys.inner(keys), errors * (calls == last[same]))
        self._applied += len(keys)

    def _draw(self, count: int) -> tuple[np.ndarray, list[int]]:
        """A stratified draw in random order, as `split` takes it."""
        store, layout = self._store, self._store.require_rows()
        widths = [8, 4, *(width for _, width in layout.places)]
        draw = torch.empty(count * sum(widths), dtype=torch.uint8, device=store.device)
        raw_keys, raw_masses, *columns = draw.split([count * width for width in widths])
        key, masses = raw_keys.view(torch.int64), raw_masses.view(torch.float32)
        # A GPU's kernels count on aligned columns.
        targets = columns if draw.is_cpu else layout.empty(count, store.device)
        store.sample(targets, masses, key, 0)
        for column, target in zip(columns, targets, strict=True):
            if target is not column:
                column.copy_(target.view(-1).view(torch.uint8))
        torch.index_select(store.state.masses, 0, store.find(key), out=masses)
        result = draw.cpu().numpy()
        keys = result[: 8 * count].view(np.int64)
        keys[:] = self._keys.outer(keys)
        return result, widths

    def priorities(self, keys: np.ndarray) -> Answer:
        self._prepare()
        return self._answer(self._store.errors(self._keys.inner(keys)).cpu().numpy())

    def stats(self) -> Answer:
        self._prepare()
        journal, mark, added = self._journal, self._ledger.mark(self._index), self._added()
        own = {
            "restarts": journal.restarts,
            "unreadable_checkpoints": journal.unreadable,
            "lost_rows": journal.rows - added,
            "lost_updates": journal.updates - self._applied,
            "unsaved_rows": self._keys.since(mark.journal.serial if mark else 0, added),
        }
        return self._answer(self._buffer.stats() | own)

    def save(self, file: str) -> Answer:
        self._prepare()
        self._buffer.save(file)
        return self._answer(
            Mark(file, self._added(), self._applied, self._keys.runs, self._journal)
        )
