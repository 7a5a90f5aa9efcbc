"""The actor: an ordinary `ReplayBuffer` with one lane, which takes finished rows from handles."""

from __future__ import annotations

import pickle
import warnings

import numpy as np
import torch

from ...buffer import ReplayBuffer
from ...core.buffer import intake_of
from ...store import NO_ERROR, Write
from .ledger import Ledger, SavedShard
from .messages import Answer, Block, Request, Settings, Updates


class Keys:
    """Translates between a shard's keys and its store's, which count the rows of one lane.

    A restart takes the store back to its checkpoint, where it would give out the same keys again.
    So the key that users see is `serial * num_shards + shard`, and a shard's serials only rise:
    a restart goes on after the last one that was given out.

    Args:
        runs: For each start of the shard, the first store key and the first serial after it.
    """

    def __init__(self, shard: int, num_shards: int, runs: list[tuple[int, int]]) -> None:
        self._shard, self._count, self.runs = shard, num_shards, runs
        self._starts, self._serials = np.array(runs, np.int64).T
        self._stops = np.append(self._starts[1:], np.iinfo(np.int64).max)

    def public(self, inner: np.ndarray) -> np.ndarray:
        run = self._starts.searchsorted(inner, "right") - 1
        return (inner + (self._serials - self._starts)[run]) * self._count + self._shard

    def in_store(self, public: np.ndarray) -> np.ndarray:
        """The store's keys. A row that a restart lost gets -2, since updates to -1 go uncounted."""
        serial = public // self._count
        run = self._serials.searchsorted(serial, "right") - 1
        inner = serial - (self._serials - self._starts)[run]
        return np.where((run >= 0) & (inner < self._stops[run]), inner, -2)

    def since(self, serial: int, added: int) -> int:
        """How many of the store's `added` rows have this serial or a later one."""
        lengths = np.minimum(self._stops, added) - self._starts
        return int((self._serials + lengths - serial).clip(0, lengths).sum())


class Shard:
    """Ray runs the constructor again, with the same arguments, each time the process dies."""

    def __init__(self, index: int, settings: Settings, ledger: Ledger) -> None:
        # Rows lie in Ray's read-only memory, and are only read. The handle warns of NaN itself.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        warnings.filterwarnings("ignore", "td_error held NaN")
        self._index, self._settings, self._ledger = index, settings, ledger
        self._trouble: str | None = None
        self._failure: Exception | None = None
        self._tally = ledger.tally(index)
        try:
            self._start()
        except Exception as error:
            if self._tally.started:
                raise
            # Raised here, it would reach the caller as the text of an ActorDiedError.
            self._failure = error

    def _start(self) -> None:
        settings, index, tally = self._settings, self._index, self._tally
        saved = self._restore()
        if saved is None:
            seeds = np.random.SeedSequence([settings.seed, index, tally.restarts])
            self._buffer = ReplayBuffer(
                settings.slots,
                device=settings.device,
                priority=settings.priority,
                retention=settings.retention,
                gamma=settings.gamma,
                storage_dtypes=settings.storage_dtypes,
                folder=settings.folder,
                seed=int(seeds.generate_state(1, np.uint64)[0]),
            )
        self._store, self._applied = intake_of(self._buffer).store, saved.applied if saved else 0
        self._go_on_from(saved.runs if saved else [])
        tally.restarts, tally.started = tally.restarts + tally.started, True
        self._ledger.keep_orphans(index, tally)
        self._ledger.record(index, tally)

    def _restore(self) -> SavedShard | None:
        while saved := self._ledger.saved(self._index):
            try:
                self._buffer = ReplayBuffer.load(
                    saved.file,
                    device=self._settings.device,
                    retention=self._settings.retention,
                    folder=self._settings.folder,
                )
                return saved
            except (OSError, ValueError) as error:
                if not self._tally.started:
                    raise
                # If the ledger names another file by now, a newer save deleted this one: try again.
                if self._ledger.saved(self._index) == saved:
                    self._trouble = str(error)
                    self._tally.unreadable += 1
                    break
        return None

    def _go_on_from(self, runs: list[tuple[int, int]]) -> None:
        """Give the store's next row the first serial that no row has had."""
        run = self._added(), self._tally.serial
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
        """Do a `Request`, whose rows are `packed`, and answer with its draw."""
        self._prepare()
        request: Request = pickle.loads(pickled)
        block = None if packed is None or request.errors is None else Block(packed, request.errors)
        updates, tally = request.updates, self._tally
        if request.changes:
            rows = len(block.rows) if block else 0
            tally.rows, tally.serial = tally.rows + rows, tally.serial + rows
            tally.updates += request.undelivered + (len(updates.keys) if updates else 0)
            tally.recent.append(request.number)
            self._ledger.record(self._index, tally)
        if request.nonfinite:
            self._store.nonfinite += request.nonfinite
        if block:
            try:
                self._write(block, request.others_peak)
            except Exception:
                self._go_on_from(self._keys.runs)  # the rows that failed have used up serials
                raise
        if updates:
            self._update(updates)
        return self._answer(self._draw(request.draw) if request.draw and len(self._store) else None)

    def _write(self, block: Block, others_peak: int) -> None:
        store, count = self._store, len(block.rows)
        assert store.layout is not None
        rows = torch.from_numpy(block.rows).to(store.device)[None]
        sources = [rows[..., offset : offset + size] for offset, size in store.layout.places]
        errors = peaks = None
        if block.errors.max() >= 0:
            bits = np.where(block.errors < 0, np.int32(NO_ERROR), block.errors)
            errors = torch.from_numpy(bits).view(torch.float32).to(store.device)[None]
        if others_peak >= 0:
            peaks = torch.full((count,), others_peak, dtype=torch.int32, device=store.device)
        store.extend(Write(sources, count, errors, None, peaks), inherits=block.errors.min() < 0)

    def _update(self, updates: Updates) -> None:
        """Apply many calls at once. A key's largest error wins, so superseded ones become 0."""
        keys, errors, calls = updates
        _, same = np.unique(keys, return_inverse=True)
        last = np.zeros(len(keys), np.int64)
        finite = np.isfinite(errors)
        np.maximum.at(last, same, calls * finite)
        superseded = finite & (calls != last[same])
        self._store.update(self._keys.in_store(keys), np.where(superseded, np.float32(0), errors))
        if not finite.all():
            self._store.nonfinite -= int((~finite).sum())  # the handle has reported them too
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
        keys[:] = self._keys.public(keys)
        return result, widths

    def priorities(self, keys: np.ndarray) -> Answer:
        self._prepare()
        return self._answer(self._store.errors(self._keys.in_store(keys)).cpu().numpy())

    def stats(self) -> Answer:
        self._prepare()
        tally, saved, added = self._tally, self._ledger.saved(self._index), self._added()
        own = {
            "restarts": tally.restarts,
            "unreadable_checkpoints": tally.unreadable,
            "lost_rows": tally.rows - added,
            "lost_updates": tally.updates - self._applied,
            "unsaved_rows": self._keys.since(saved.tally.serial if saved else 0, added),
        }
        return self._answer(self._buffer.stats() | own)

    def save(self, file: str) -> Answer:
        self._prepare()
        self._buffer.save(file)
        return self._answer(
            SavedShard(file, self._added(), self._applied, self._keys.runs, self._tally)
        )
