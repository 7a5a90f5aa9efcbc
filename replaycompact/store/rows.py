"""`RowStore`: rows, their keys and priorities, and when to compact. The kernels do the work."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, final

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..base import checks, devices, inputs
from ..kernels import backend_name, load_backend, warm_up
from ..kernels.fading import Ranking
from ..kernels.journal import Journal
from ..kernels.on_torch.compact import by_lane
from ..kernels.on_torch.rows import put, random_word
from ..kernels.state import (
    BETA,
    DRAWS,
    MAGNITUDE,
    NONFINITE,
    ONE,
    OVERFLOWS,
    POISONED,
    SALT,
    SEED,
    Columns,
    State,
    Write,
)
from ..priority import Priority, check_priority
from ..retention import KeepAll, Retention, check_retention, is_ring, run_of
from . import evict, keep_all, memory, resize, runs, scores, when_full
from .fill import Fill
from .layout import Layout
from .protocols import Allocator, Codec, Run
from .steps import next_places, renumbered, run_as_write, split, stretch

_GENERATIONS = itertools.count()


class Summary(NamedTuple):
    size: int
    mass: float  # of all rows
    least_mass: float
    peak: int  # the bits of the largest measured error, or negative if none is measured


@final
class RowStore:
    """Rows of any named fields, in one lane for each env. Safe to call from several threads.

    Args:
        rows_held: The most rows that a collector in front of the store holds back from a lane.
            They are given room in advance, since an episode's end releases them all at once.

    Attributes:
        generation: Changes when rows are evicted, moved, loaded or given other episode ends, so
            that what is derived from them can be kept until then. It stays as it is when a ring
            overwrites a row, and when a lane's newest row is marked as truncated.
        keeps_all: Whether a call that would evict raises instead. Only emptying is allowed.
        steps_written: No lane has ever taken more rows, unless a CUDA graph added them.
    """

    def __init__(
        self,
        capacity: int,
        envs: int,
        device: torch.device | str,
        priority: Priority,
        retention: Retention,
        seed: int | None,
        backend: str | None,
        *,
        rows_held: int = 0,
        codec: Codec | None = None,
        allocator: Allocator = memory,
    ) -> None:
        self.priority, self.retention = check_priority(priority), check_retention(retention)
        self.keeps_all = isinstance(retention, KeepAll)
        self._when_full = when_full.Refuse() if self.keeps_all else when_full.Evict()
        self.envs = checks.integer("num_envs", envs, 1)
        self.backend = backend_name(backend, devices.parse("device", device))
        self.device = devices.resolve("device", device)
        self.kernels, self._on_gpu = load_backend(backend, self.device), self.device.type != "cpu"
        self.codec, self.allocator, self.params = codec, allocator, priority.params()
        self.lock, self.journal = threading.RLock(), Journal()
        allocator.attach(self)
        self.layout: Layout | None = None
        self.compactions, self.stopwatch = 0, devices.Stopwatch(self.device)
        # For the error that sampling an empty store raises.
        self.when_stored = (
            "masked steps store none, and with n_step > 1 a row waits for its later steps"
        )
        # A collector's finished rows, while the compaction that must come first is under way or
        # has raised. They are stored before the collector's next step.
        self.deferred: Write | None = None
        self.steps_written, self._warned_of_nan = 0, False
        self._writing = False  # stays set if a write raises, since `fill` may then be wrong

        state = self._new_state(capacity)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        state.counters[SEED] = checked_seed(seed)
        state.counters[SALT] = random_word(state.counters[SEED], -1)
        state.params.copy_(torch.tensor(self.params[: BETA + 1], dtype=torch.float64, device="cpu"))
        self.beta = self.params.beta
        self._worker: Any = get_worker_info()  # the DataLoader worker that the seed is meant for
        self.fill = Fill(state.slots, ring=state.ring, rows_held=rows_held)
        self._adopt(state, 0, exact=True)

    # Memory

    def _new_state(self, capacity: int) -> State:
        why = ": it counts the rows of all envs, and each of num_envs needs a slot"
        capacity = checks.integer("capacity", capacity, self.envs, why=why)
        capacity -= capacity % self.envs
        self.allocator.require(capacity, self.layout.row_bytes if self.layout else 0, self.device)
        checks.integer("capacity", capacity, 1, 2**31 - 2, ", or use several buffers")
        state = State(
            self.envs,
            capacity // self.envs,
            self.kernels.fans(capacity + 1),
            self.device,
            ring=is_ring(self.retention),
            by_buffer=self.params.by_buffer,
            journal=self.journal,
        )
        if self.layout:
            self.warm_up(self.layout, state=state)  # a GPU's kernels depend on the capacity
            state.set_rows(
                self.layout.places, self.layout.row_bytes, self._new_rows(state, self.layout)
            )
        return state

    def _new_rows(self, state: State, layout: Layout) -> Tensor:
        return self.allocator.allocate((state.capacity + 1) * layout.row_bytes, self.device)

    def _adopt(self, state: State, most: int, *, exact: bool) -> None:
        """Use this memory, whose lanes have at most `most` rows. It is safe to repeat."""
        self.state, self._has_rows, self._captured = state, False, False
        self.generation = next(_GENERATIONS)
        self.fill.restart(state.slots, most, exact=exact)
        # On a CPU the counters are free to read, so they are checked after each call.
        self._counters = state.counters.numpy().data if state.counters.is_cpu else None

    def warm_up(self, layout: Layout, *packages: str, state: State | None = None) -> None:
        """Compile what such rows will need, and the kernels of the features in `packages`."""
        packages += (self.codec.package,) if self.codec else ()
        in_runs = self.codec is not None or scores.run_length(self.retention) > 1
        row = layout.places, layout.row_bytes
        warm_up(self.backend, state or self.state, row, packages, runs=in_runs)

    def define(self, layout: Layout) -> None:
        """Allocate zeroed rows of this layout. Keys and priorities are left as they are."""
        state, old = self.state, self.layout
        if run_of(self.retention) == "episode":
            runs.end_flags(layout)
        self.warm_up(layout)
        if self.codec:
            self.codec.define(self, layout)
        new: list[Tensor] = []

        def allocate() -> None:
            if old and not state.counts.any():  # both sets of rows may not fit at once
                state.set_rows((), 0, state.rows.new_empty(0))
            self.allocator.require(state.capacity, layout.row_bytes, self.device)
            new.append(self._new_rows(state, layout))

        def install_or_undo() -> None:
            if new:
                state.set_rows(layout.places, layout.row_bytes, new[0])
                self.layout = layout
            elif old and not state.row_bytes:
                state.set_rows(old.places, old.row_bytes, self._new_rows(state, old))

        self.journal.attempt(allocate, install_or_undo)

    def resize(self, capacity: int) -> None:
        """The old rows are only read, so a failure at any point leaves the store as it was."""
        with self.lock:
            self.recover()
            new = self._new_state(capacity)
            self._when_full.cuts(self, new.slots, "capacity", int(capacity))
            recent = evict.slots_for(self.retention.recent, new.slots)
            longest = resize.copy_rows(self.kernels, self.state, new, self._scores, recent)
            most, exact = min(self.fill.most, longest + self.fill.rows_held), self.fill.exact
            steps = []
            if self.codec and self.layout:
                switch, lost = self.codec.resize(self, new)
                steps, exact = [switch], exact and not lost
            self.journal.finish(*steps, lambda: self._adopt(new, most, exact=exact))
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def loaded(self) -> None:
        """Catch up with a `state` that a checkpoint has filled."""
        self._adopt(self.state, int(self.state.lengths.max()), exact=True)
        self.steps_written, self._worker = int(self.state.counts.max()), None
        self.beta, self._warned_of_nan = float(self.state.params[BETA]), bool(self.nonfinite)

    def resume_fill(self, most: int, *, exact: bool) -> None:
        """Take a checkpoint's `Fill`, which counts the steps that its collector holds too."""
        self.fill.restart(self.state.slots, most, exact=exact)
        if self.deferred is not None:
            self.fill.forget()

    def become(self, other: RowStore) -> None:
        """Take all that `other` has. This object and its lock stay, as other threads hold them."""
        vars(self).update(vars(other), lock=self.lock)

    def recover(self) -> None:
        """Finish whatever an earlier call left undone when it raised. Hold the lock."""
        if self.journal.owed:
            self.journal.resume()
        if self._writing:
            self.fill.forget()
            self._writing = False

    # Writing. The public methods here are `RowSink`'s and `defer`, and need the lock to be held.

    def write(self, write: Write) -> None:
        self.begin_write()
        self._make_room_and_append(write, 1)
        self._writing = False

    def extend(self, write: Write, *, inherits: bool = True) -> None:
        """`inherits=False` is faster, but a row with no error then ignores this write's errors."""
        self.begin_write()
        state, done, steps = self.state, 0, write.steps or 0
        never_compacts = self._when_full.admit(self, write)
        if not inherits and write.order is None and 0 < steps <= self.fill.room:
            self._make_room_and_append(write, done := steps)
        while done < steps:
            captured = self._capturing()
            room = 0 if captured else self.fill.room
            count = min(steps - done, state.slots if never_compacts or captured else max(room, 1))
            part = stretch(state, write, done, done + count, wraps=state.ring and count > room)
            self._make_room_and_append(part, count)
            done += count
        self._writing = False

    def begin_write(self) -> None:
        if self._writing or self.journal.owed:
            self.recover()
        self._writing = True
        if self.deferred is not None:
            self._flush_deferred()

    def release(self, rows: Write | None, steps: int, *, masked: bool) -> None:
        if rows is None:
            self.fill.count_held(steps)
        else:
            self.deferred, slots, held = rows, self.state.slots, self.fill.rows_held
            fits = held < slots and self._claim_room(rows, steps, masked)
            if (
                not (fits or self.state.ring)
                and (keep := self._when_full.keep(self)) + held < slots
            ):
                self._compact(keep)
                fits = self._claim_room(rows, steps, masked)
            if fits:
                self.deferred = None
                self._append(rows)
            else:
                self._flush_deferred()
        self._writing = False

    def longest_run(self) -> int:
        self.begin_write()
        self._writing = False
        if self._capturing():
            return 0
        # A run never compacts, and never replaces its own rows in a ring.
        slots, held = self.state.slots, self.fill.rows_held
        return 0 if held >= slots else slots - held if self.state.ring else max(self.fill.room, 0)

    def release_run(self, run: Run) -> None:
        self.begin_write()
        write = run_as_write(self.state, run, wraps=self.state.ring and run.steps > self.fill.room)
        self._claim_room(write, run.steps, run.masked)
        self._store_then(write, run.commit)
        self._writing = False

    def defer(self, rows: Write) -> None:
        """Take back the `deferred` rows of a checkpoint."""
        assert rows.order is not None
        rows.order.copy_(renumbered(rows.order))
        self.deferred = rows
        self.fill.forget()

    def _flush_deferred(self) -> None:
        """Store the deferred rows, which may not fit at once. Compact whenever a lane is full."""
        rows, state, most = self.deferred, self.state, self.fill.rows_held + 1
        assert rows is not None and rows.order is not None
        if state.ring or self._capturing():
            # One row of each lane at a time is always right, and needs no word from the device.
            for _ in range(most):
                self._claim_room(rows, 1, True)
                self._store_first(rows, 1)
            self.deferred = None
            return
        while True:
            places, last, longest = next_places(state, rows)
            if last and not places:
                self._free_room()
                continue
            self.fill.book(most, True, lambda: longest)  # noqa: B023
            if places == last:
                self.deferred = None
                return self._append(rows)
            self._store_first(rows, places)

    def _store_first(self, rows: Write, places: int) -> None:
        """Store each lane's first `places` rows, and take them out of `rows`."""
        order = rows.order
        assert order is not None
        first, rest = split(order, places)
        self._store_then(rows._replace(order=first), lambda: order.copy_(rest))

    def _store_then(self, write: Write, step: Callable[[], object]) -> None:
        """Store rows and run `step`. After an interrupt, either both have happened or neither."""
        counts, stored = self.state.counts, False
        before = counts.clone()

        def store() -> None:
            nonlocal stored
            self._append(write)
            stored = True

        def follow() -> None:
            if stored or not torch.equal(counts, before):
                step()

        self.journal.attempt(store, follow)

    def _make_room_and_append(self, write: Write, steps: int) -> None:
        if not self._claim_room(write, steps, write.order is not None):
            self._free_room()
            self._claim_room(write, steps, write.order is not None)
        self._append(write)

    def _claim_room(self, write: Write, steps: int, masked: bool) -> bool:
        """Whether the rows fit. If so, `fill` now counts them."""
        if self._on_gpu and self._capturing():
            if self.state.ring:
                self.fill.reserve(0, self.longest)
            return True

        def longest_after() -> int:
            taken = steps if write.order is None else (write.order.view(self.envs, -1) > 0).sum(1)
            return int((self.state.lengths + taken).max())

        return self.fill.book(steps, masked, longest_after)

    def _append(self, write: Write) -> None:
        self.steps_written += write.steps or 1
        if advice := self.allocator.advice:
            advice.before_write(self.state, write.steps or 1)
        self.kernels.write(self.state, write)
        self._has_rows |= write.order is None
        if write.errors is not None and self._counters is not None:
            self._check_counters()

    # Evicting

    def evict(self, keep: int, asked: int = 0) -> None:
        """Cut each lane to its best `keep` rows. `asked` is the user's number, for all lanes."""
        with self.lock:
            self.recover()
            if self._when_full.cuts(self, keep, "keep", asked or keep * self.envs):
                self._writing = True
                self._compact(keep)
                self._writing = False

    def clear(self) -> None:
        """Drop every row. Unlike `evict`, this can be a step in the journal."""
        self._compact(0)

    def take_back(self) -> None:
        """Forget the rows of a refused write, once the lanes' counts are as they were before it."""
        self.deferred, self._has_rows, self.generation = None, False, next(_GENERATIONS)
        self.fill.forget()
        self.kernels.rebuild_index_and_tree(self.state)

    def trim(self, rows_that_fit: Callable[[Tensor], Tensor], new: State | None = None) -> int:
        """Cut each lane to a length of its own, and return how many rows went. Hold the lock.

        Args:
            rows_that_fit: From each row's place in its lane's ranking, `[envs, slots]` with 0 for
                the best, to the rows that each lane may keep.
            new: During a resize, the memory to trim in place of the present one.
        """
        state = new or self.state
        if new is None:
            self._has_rows, self.generation = False, next(_GENERATIONS)
            self.fill.doubt()
        by = 0 if state.ring else self._scores(state)
        recent = evict.slots_for(self.retention.recent, state.slots)
        lost = evict.trim(self.kernels, state, by, recent, rows_that_fit)
        self.compactions += new is None
        return lost

    def _free_room(self) -> None:
        if (keep := self._when_full.keep(self)) == self.state.slots:
            raise keep_all.full(self.state)
        self._compact(keep)

    def _compact(self, keep: int) -> None:
        state = self.state
        self.refuse_capture("compact keeps its count on the host", "Call it, or reserve,")
        if self.layout is None:
            return
        with self.stopwatch.running():
            # `fill` misses any rows that a CUDA graph has added without a `reserve`.
            if keep < (state.slots if self._captured else min(self.fill.most, state.slots)):
                by = self._scores(state) if keep and not state.ring else 0
                recent = evict.slots_for(self.retention.recent, state.slots)
                self._has_rows &= keep > 0
                self.generation = next(_GENERATIONS)
                if (advice := self.allocator.advice) and not state.ring:
                    advice.before_compaction(state, keep)
                evict.compact(self.kernels, state, by, keep, recent)
                self.fill.cut_to(keep)
                self.compactions += 1
            if self.codec:
                self.codec.sweep(self)

    def _scores(self, state: State) -> Ranking:
        assert self.layout is not None
        codec, held = self.codec, self.fill.rows_held > 0
        layout, run = (
            (codec.policy_layout(self), codec.run_length(self)) if codec else (self.layout, 1)
        )
        return scores.ranking(self.kernels, state, layout, self.retention, run, held=held)

    # CUDA graphs. A replay runs the kernels alone, with none of the host's counting.

    def reserve(self, steps: int) -> None:
        """Make room for `steps`, and count them, in place of any that were reserved before."""
        with self.lock:
            if self.codec:
                self.codec.refuse_reserve()
            room = self.state.slots - self.fill.rows_held
            if self.state.ring:
                steps = checks.integer("steps", steps, 0)
            else:
                why = ", which is what each env holds"
                steps = checks.integer("steps", steps, 0, self._when_full.most_reserved(room), why)
                self.refuse_capture("reserve may compact", "Call it")
            self.begin_write()
            keep = self._when_full.keep_to_reserve(self, steps, room)
            if not self.fill.reserve(steps, self.longest) and keep is not None:
                self._compact(keep)
                self.fill.reserve(steps, self.longest)
            self._writing = False

    def longest(self) -> int:
        """The rows in the fullest lane. On a GPU, this waits."""
        self._check_counters()
        return int(self.state.lengths.max())

    def _capturing(self) -> bool:
        if capturing := devices.capturing(self.device):
            self._captured = True
        return capturing

    def refuse_capture(self, why: str, remedy: str) -> None:
        if devices.capturing(self.device):
            raise RuntimeError(
                f"{why}, which a CUDA graph cannot hold. {remedy} outside the graph."
            )

    def warn_of_graphs(self, call: str) -> None:
        if self._captured:
            warnings.warn(
                f"{call} moves the buffer to new memory, and a CUDA graph holds the old addresses. "
                "Capture the graph again before you replay it.",
                RuntimeWarning,
                stacklevel=3,
            )

    # Sampling and priorities

    def require_rows(self) -> Layout:
        """The layout of the rows, which holds for as long as the caller has the lock."""
        if self.journal.owed:
            with self.lock:
                self.journal.resume()
        if not self._has_rows:
            self.refuse_capture("The first sample checks that there are rows", "Sample once")
            with self.lock:
                if not len(self):
                    raise ValueError(
                        "The buffer is empty, so there is nothing to sample. Add rows first; "
                        f"{self.when_stored}."
                    )
                self._has_rows = True
        assert self.layout is not None
        return self.layout

    def sample(self, columns: Columns, weight: Tensor, key: Tensor, beta: Any) -> None:
        """Fill contiguous tensors on the store's device with a draw of `len(key)` rows."""
        beta = -1.0 if beta is None else checks.real("beta", beta, 0, 1) * self.params.weighted
        with self.lock:
            if self.journal.owed or not self._has_rows:
                self.require_rows()
            if (worker := get_worker_info()) is not self._worker and worker is not None:
                # Each DataLoader worker, in each epoch, begins with a copy of the same generator.
                self.reseed(self.seed ^ worker.seed % 2**63)
            if self._on_gpu:
                self._capturing()
            draw, state = self.kernels.sample, self.state
            if advice := self.allocator.advice:
                advice.before_draw(self.require_rows().served.row_bytes)
            if self.codec is None:
                draw(state, columns, weight, key, beta)
            else:
                self.codec.decode(
                    self,
                    columns,
                    key.shape[0],
                    lambda out: draw(state, out, weight, key, beta),
                    often=True,
                )
            if advice:
                advice.after_draw()

    def update(self, keys: Any, td_error: Any) -> None:
        keys, errors, count = inputs.updates_of(keys, td_error, self.device)
        if count:
            with self.lock:
                if self.journal.owed:
                    self.journal.resume()
                if self._on_gpu:
                    self._capturing()
                self.kernels.update(self.state, keys, errors)
                if self._counters is not None:
                    self._check_counters()

    def set_beta(self, beta: float) -> None:
        beta = checks.real("beta", beta, 0, 1)
        if self.params.weighted:
            with self.lock:
                self.journal.finish(
                    lambda: self.state.params[BETA].fill_(beta), lambda: setattr(self, "beta", beta)
                )

    def reseed(self, seed: int | Tensor) -> None:
        """Start the draws afresh. Each row keeps its `Rows.random`.

        Args:
            seed: From 0 to 2**63 - 1, as `checked_seed` makes a user's.
        """
        with self.lock:
            counters = self.state.counters
            self.journal.finish(lambda: counters.__setitem__(SEED, seed), counters[DRAWS].zero_)
            self._worker = get_worker_info()

    def _check_counters(self) -> None:
        """Report what the kernels could only count. On a GPU, this waits."""
        counters = self.state.counters.tolist() if self._counters is None else self._counters
        if lost := counters[OVERFLOWS]:
            self.state.counters[OVERFLOWS].zero_()
            self.fill.forget()
            raise RuntimeError(
                f"{lost} rows were not stored, because their envs had no room. "
                "A CUDA graph added more steps than buffer.reserve(steps) had made room for."
            )
        if counters[NONFINITE] and not self._warned_of_nan:
            self._warned_of_nan = True
            warnings.warn(
                "td_error held NaN or inf, so the learner may have diverged. Those transitions are "
                "drawn as often as before, and are evicted first unless a finite error follows. "
                "stats()['nonfinite_updates'] counts any more.",
                RuntimeWarning,
                stacklevel=4,
            )

    # Reading

    def __len__(self) -> int:
        with self.lock:
            if self.journal.owed:
                self.journal.resume()
            self._check_counters()
            return int(self.state.lengths.sum())

    def find(self, keys: Tensor) -> Tensor:
        """The position of each key's row, or -1 where it is gone. Hold the lock."""
        if self.journal.owed:
            self.journal.resume()
        if self._on_gpu:
            self._capturing()
        return self.kernels.find(self.state, keys) if keys.shape[0] else keys

    def errors(self, keys: Any) -> Tensor:
        """Each row's |TD error|, and NaN where the row is gone."""
        keys = inputs.shaped_keys(keys, self.device)
        keys = keys.view(-1) if keys.shape[1:] in ((), (1,)) else keys
        with self.lock:
            positions = self.find(keys.view(-1)).view(keys.shape)
            bits = self.state.errors[positions]
        errors = (bits & MAGNITUDE).masked_fill_(bits == POISONED, 0).view(torch.float32)
        return errors.masked_fill_(positions < 0, torch.nan)

    def get(self, keys: Tensor, columns: Columns, weight: Tensor, key: Tensor) -> None:
        """Fill the tensors as `Backend.gather` does, for flat `keys`. Hold the lock."""
        if not (count := keys.shape[0]):
            return
        positions, state, gather = self.find(keys), self.state, self.kernels.gather
        if self.codec is None:
            return gather(state, positions, columns, weight, key)
        self.codec.decode(
            self,
            columns,
            count,
            lambda out: gather(state, positions, out, weight, key),
            often=False,
        )

    def put(self, keys: Tensor, columns: Columns, *, flags: bool = False) -> None:
        """Overwrite stored columns of the rows of flat `keys`. Hold the lock.

        Args:
            flags: Whether this may move the ends of episodes, and so begins a new `generation`.
        """
        if keys.shape[0]:
            positions = self.find(keys)
            if flags:
                self.generation = next(_GENERATIONS)
            put(self.state, keys, positions, columns)

    def stored_keys(self) -> Tensor:
        """By env, and oldest first. On a GPU, this waits."""
        with self.lock:
            if self.journal.owed:
                self.journal.resume()
            keys = self.by_lane(self.state.keys).sort().values
        return keys[keys >= 0]

    def newest_keys(self) -> Tensor:
        """The key of each lane's last row, stored or not, or -1 if it has had none."""
        with self.lock:
            if self.journal.owed:
                self.journal.resume()
            lanes = torch.arange(-self.envs, 0, device=self.device)
            return lanes.add_(self.state.counts, alpha=self.envs).clamp_(min=-1)

    @property
    def packed_rows(self) -> Tensor:
        """The stored rows by position, as a uint8 `[capacity + 1, row_bytes]` view."""
        return self.state.rows.view(-1, self.state.row_bytes)

    def by_lane(self, values: Tensor) -> Tensor:
        """One number for each position, as an `[envs, slots]` view."""
        return by_lane(self.state, values)

    def summary(self) -> Summary:
        """The top of the sum tree. On a GPU, this waits."""
        state, top = self.state, self.state.levels[-1]
        sums, lows, peaks = (t[top:].cpu().numpy() for t in (state.sums, state.lows, state.peaks))
        size = sum(state.lengths.tolist())
        return Summary(size, float(sums.sum()), float(lows.min()), int(peaks.max()))

    def default_error(self) -> Tensor:
        """What a new row inherits: the largest measured error, or 1. It stays on the device."""
        peak = self.state.peak()
        return peak.masked_fill(peak < 0, ONE).view(torch.float32)

    @property
    def seed(self) -> int:
        return int(self.state.counters[SEED])

    @property
    def nonfinite(self) -> int:
        """How many NaN or infinite errors were refused. Add to it any refused on its behalf."""
        return int((self._counters or self.state.counters)[NONFINITE])

    @nonfinite.setter
    def nonfinite(self, count: int) -> None:
        self.state.counters[NONFINITE] = count

    @property
    def nbytes(self) -> int:
        return self.state.nbytes + (self.codec.nbytes if self.codec else 0)


def checked_seed(seed: int) -> int:
    return checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**63
