"""The actor: an ordinary `ReplayBuffer` with one lane, which takes rows that are already folded."""

from __future__ import annotations

import warnings

import numpy as np
import torch

from ...buffer import ReplayBuffer
from ...kernels.state import NO_ERROR, NONFINITE, Write
from .keys import Keys
from .ledger import Ledger
from .messages import Answer, Block, Drawn, Mark, Request, Settings, Status, Updates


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
        self._store, self._applied = self._buffer._store, mark.applied if mark else 0
        runs = [*(mark.runs if mark else ()), (self._added(), journal.serial)]
        self._keys = Keys(index, settings.num_shards, runs)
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

    def _added(self) -> int:
        return int(self._store.state.counts[0])

    def _answer(self, value: object) -> Answer:
        state = self._store.state
        top = slice(state.levels[-1], None)
        mass, low = float(state.sums[top].sum()), float(state.lows[top].amin())
        return Status(int(state.lengths[0]), mass, low, int(state.peak()), self._trouble), value

    def prepare(self) -> Answer:
        """Raise what kept the shard from starting, and allocate its rows if their form is known."""
        self._prepare()
        return self._answer(None)

    def _prepare(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._store.layout is None and (layout := self._ledger.layout()):
            self._buffer._define(layout)
            self._buffer._fixed = True

    def serve(self, request: Request) -> Answer:
        self._prepare()
        block, updates, journal = request.block, request.updates, self._journal
        if request.changes:
            rows = len(block.rows) if block else 0
            journal.rows, journal.serial = journal.rows + rows, journal.serial + rows
            journal.updates += request.undelivered + (len(updates.keys) if updates else 0)
            journal.recent.append(request.number)
            self._ledger.record(self._index, journal)
        if request.nonfinite:
            self._store.state.counters[NONFINITE] += request.nonfinite
        if block:
            self._write(block, request.elsewhere)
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
        store.extend(Write(sources, count, errors, None, peaks))

    def _update(self, updates: Updates) -> None:
        cuts = np.flatnonzero(np.diff(updates.calls)) + 1
        keys = np.split(self._keys.inner(updates.keys), cuts)
        for inner, errors in zip(keys, np.split(updates.errors.copy(), cuts), strict=True):
            self._store.update(inner, errors)
            self._applied += len(inner)

    def _draw(self, count: int) -> Drawn:
        store = self._store
        columns = store.require_rows().empty(count, store.device)
        weight = torch.empty(count, dtype=torch.float32, device=store.device)
        key = torch.empty(count, dtype=torch.int64, device=store.device)
        store.sample(columns, weight, key, 0)
        masses = store.state.masses[store.kernels.find(store.state, key)]
        raw = [column.view(count, -1).view(torch.uint8).cpu().numpy() for column in columns]
        return Drawn(raw, self._keys.outer(key.cpu().numpy()), masses.cpu().numpy())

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
