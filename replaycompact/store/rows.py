"""`RowStore`: when to write, compact and read back. The kernels do the work."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks, devices
from ..kernels import backend_name, load_backend
from ..kernels.finish import finish
from ..kernels.on_torch.chance import random_word
from ..kernels.on_torch.evict import by_lane
from ..kernels.state import BETA, MAGNITUDE, NONFINITE, OVERFLOWS, SALT, SEED, State, Write
from ..priority import Priority
from ..retention import KeepNewest, Retention
from . import evict, inputs, memory
from .layout import Layout
from .steps import stretch
from .stopwatch import Stopwatch


class RowStore:
    """Rows of any named fields, in one lane for each env. Safe to call from several threads."""

    def __init__(
        self,
        capacity: int,
        envs: int,
        device: torch.device | str,
        priority: Priority,
        retention: Retention,
        seed: int | None,
        backend: str | None,
    ) -> None:
        if not isinstance(priority, Priority):
            raise TypeError(
                f"priority is {priority!r}. Pass rc.Proportional(), rc.LossAdjusted() or "
                "rc.Uniform()."
            )
        if not isinstance(retention, Retention):
            raise TypeError(
                f"retention is {retention!r}. Pass rc.KeepTop(), rc.KeepRandom(), "
                "rc.KeepNewest() or an instance of your own subclass of rc.Retention."
            )
        self.envs = checks.integer("num_envs", envs, 1)
        self.backend = backend_name(backend, devices.parse("device", device))
        self.device = devices.resolve("device", device)
        self.kernels = load_backend(backend, self.device)
        self.priority, self.retention, self.law = priority, retention, priority._law()
        self.layout: Layout | None = None
        self.state = state = self.allocate(capacity)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        state.counters[SEED] = checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**63
        state.counters[SALT] = random_word(state.counters[SEED], -1)
        state.law.copy_(torch.tensor(self.law[: BETA + 1], dtype=torch.float64, device="cpu"))
        self.beta = self.law.beta

        self.lock = threading.RLock()
        self.compactions, self.stopwatch = 0, Stopwatch(self.device)
        self.slack = 0  # rows that a stage in front may hold back from a lane, and release at once
        self._warned = self._changing = False
        self._owed: Write | None = None
        self.adopt(state, 0)

    def allocate(self, capacity: int) -> State:
        """Empty memory for this store's rows at some capacity."""
        why = ": it counts the rows of all envs, and each of num_envs needs a slot"
        capacity = checks.integer("capacity", capacity, self.envs, why=why)
        capacity -= capacity % self.envs
        memory.require(capacity, self.layout.row_bytes if self.layout else 0, self.device)
        checks.integer("capacity", capacity, 1, 2**31 - 2, ", or use several buffers")
        state = State(
            self.envs,
            capacity // self.envs,
            self.kernels.fans(capacity + 1),
            self.device,
            ring=type(self.retention).score is KeepNewest.score,
            by_buffer=self.law.by_buffer,
        )
        if self.layout:
            state.add_rows(self.layout.places, self.layout.row_bytes)
        return state

    def adopt(self, state: State, bound: int, *, exact: bool = True) -> None:
        """Take settled memory, with a bound on its fill."""
        self.state = state
        # No lane's rows, those held back included, number more than `bound`. If `exact`, no mask
        # has come since it was last known, so some lane has that many, give or take `slack`.
        self.bound, self.exact, self._has_rows = bound, exact, False
        # Steps that replays of a CUDA graph may yet add, unseen by the host. `bound` counts them.
        self.reserved, self._captured = 0, False
        self._counters = state.counters.numpy() if self.device.type == "cpu" else None

    def move_in(self, state: State, bound: int) -> None:
        """Take the settled memory that `resize` has filled."""
        self.adopt(state, bound, exact=self.exact)

    def packed(self, layout: Layout) -> Layout:
        """What to `define`, for rows that are written and served as `layout`."""
        return layout

    def define(self, layout: Layout) -> None:
        memory.require(self.state.capacity, layout.row_bytes, self.device)
        self.state.add_rows(layout.places, layout.row_bytes)
        self.layout = layout

    def set_beta(self, beta: float) -> None:
        beta = checks.real("beta", beta, 0, 1)
        if self.law.weighted:
            with self.lock:
                self.state.law[BETA].fill_(beta)
                self.beta = beta

    def __len__(self) -> int:
        with self.lock:
            if self._changing:
                raise RuntimeError(
                    "The buffer is in the middle of a change, which a signal has interrupted. "
                    "Have the handler set a flag or raise, and read or save the buffer outside it."
                )
            self.check_counters()
            return int(self.state.lengths.sum())

    def write(self, write: Write) -> None:
        """Add at most one row to each lane, compacting first if a lane has no room for its own."""
        with self.lock:
            self._make_room(write)
            self._write(write)

    def extend(self, write: Write) -> None:
        """Add `[envs, steps]` rows, with a mask as their order, as if step by step."""
        with self.lock:
            state, done, steps = self.state, 0, write.steps or 0
            while done < steps:
                captured = self._capturing()
                room = 0 if captured else state.slots - self.bound
                count = min(steps - done, state.slots if state.ring or captured else max(room, 1))
                part = stretch(state, write, done, done + count, wraps=state.ring and count > room)
                self._make_room(part, count)
                self._write(part)
                done += count

    def release(self, write: Write, steps: int, *, masked: bool) -> None:
        """Add the rows, up to `slack + 1` a lane, that the stage in front gives up for `steps`."""
        with self.lock:
            self._owed, slots = write, self.state.slots
            fits = self.slack < slots and self._book(write, steps, masked)
            if not fits and not self.state.ring and self._keep() + self.slack < slots:
                self.compact(self._keep())
                fits = self._book(write, steps, masked)
            if fits:
                self._owed = None
                self._write(write)
            self.pay()

    def pay(self) -> None:
        """Add, one by one, released rows that did not fit at once or whose compaction raised."""
        if (write := self._owed) is not None:
            assert write.order is not None
            for place in range(1, self.slack + 2):
                turn = write.order == place
                part = write._replace(order=turn.int())
                self._make_room(part)
                write.order.masked_fill_(turn, 0)
                self._write(part)
            self._owed = None

    def _keep(self) -> int:
        return evict.slots_for(self.retention.fraction, self.state.slots)

    def _make_room(self, write: Write, steps: int = 1) -> None:
        if not self._book(write, steps, write.order is not None):
            self.compact(self._keep())
            self._book(write, steps, write.order is not None)

    def _book(self, write: Write, steps: int, masked: bool) -> bool:
        """Whether the rows fit. If so, the bound on fill now counts them."""
        state = self.state
        if self._capturing():
            if state.ring:
                self.reserve(0)
            return True
        if state.ring:
            self.bound += steps
        elif self.bound + steps <= state.slots:
            self.bound, self.reserved = self.bound + steps, max(self.reserved - steps, 0)
        elif self.exact and not masked:
            return False
        else:
            taken = steps if write.order is None else (write.order.view(self.envs, -1) > 0).sum(1)
            if (longest := int((state.lengths + taken).max())) > state.slots:
                return False
            self.reserved = max(self.reserved - steps, 0)
            self.bound, self.exact = longest + self.slack + self.reserved, not self.reserved
            return True
        self.exact &= not masked
        return True

    def reserve(self, steps: int) -> None:
        """Make room for `steps`, and count them, in place of any that were reserved before."""
        with self.lock:
            state, room = self.state, self.state.slots - self.slack
            if state.ring:
                # Nothing overflows, so it is enough to take the ring for full from now on.
                checks.integer("steps", steps, 0)
                self.bound, self.reserved, self.exact = state.slots, state.slots, False
                return
            steps = checks.integer("steps", steps, 0, max(room, 0), ", which is what a lane holds")
            self.refuse_capture("reserve may compact", "Call it")
            self.pay()
            self.reserved = 0
            if self.bound + steps > state.slots and not self.exact:
                self.check_counters()
                self.bound = int(state.lengths.max()) + self.slack
            if self.bound + steps > state.slots:
                self.compact(max(min(self._keep(), room - steps), 0))
            self.bound, self.reserved, self.exact = self.bound + steps, steps, False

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

    def _write(self, write: Write) -> None:
        self._change(self.kernels.write, self.state, write)
        self._has_rows |= write.order is None
        if write.errors is not None and self._counters is not None:
            self.check_counters()

    def _change(self, function: Callable[..., None], *args: Any) -> None:
        # The lock is reentrant, so it does not keep a signal's handler from saving half a change.
        self._changing = True
        try:
            function(*args)
        finally:
            self._changing = False

    def compact(self, keep: int) -> None:
        """Cut each lane to its best `keep` rows."""
        with self.lock:
            state = self.state
            self.refuse_capture("compact keeps its count on the host", "Call it, or reserve,")
            if self.layout is None or keep >= min(self.bound, state.slots):
                return
            with self.stopwatch.running():
                moves = keep > 0 and not state.ring
                by = self.scores(state) if moves else 0
                recent = evict.slots_for(self.retention.recent, state.slots)
                known = self.exact, self._has_rows and keep > 0
                self.exact = self._has_rows = False  # if it raises, it may or may not have happened
                self._change(evict.compact, self.kernels, state, by, keep, recent)
            self.bound = min(self.bound, keep + self.slack + self.reserved)
            self.exact, self._has_rows = known
            self.compactions += 1

    def scores(self, state: State) -> int | Tensor:
        """What a compaction ranks these rows by, in the form that `Backend.rank` takes."""
        assert self.layout is not None
        return evict.scores_of(state, self.layout, self.retention)

    def require_rows(self) -> Layout:
        if not self._has_rows:
            self.refuse_capture("The first sample checks that there are rows", "Sample once")
            if not len(self):
                raise ValueError(
                    "The buffer is empty, so there is nothing to sample. Add rows first; masked "
                    "steps store none, and with n_step > 1 a row waits for its later steps."
                )
            self._has_rows = True
        assert self.layout is not None
        return self.layout

    def sample(self, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: Any) -> None:
        """Fill contiguous tensors on the store's device with a draw of `len(key)` rows."""
        beta = -1.0 if beta is None else checks.real("beta", beta, 0, 1) * self.law.weighted
        with self.lock:
            self.require_rows()
            self._capturing()
            self.kernels.sample(self.state, columns, weight, key, beta)

    def update(self, keys: Any, td_error: Any) -> None:
        keys = inputs.keys_of(keys, self.device)
        errors = inputs.errors_of(td_error, keys.shape[0], self.device)
        if keys.shape[0]:
            with self.lock:
                self._capturing()
                self._change(finish, lambda: self.kernels.update(self.state, keys, errors))
                if self._counters is not None:
                    self.check_counters()

    def errors(self, keys: Any) -> Tensor:
        """Each row's |TD error|, and NaN where the row is gone."""
        keys = inputs.keys_of(keys, self.device)
        with self.lock:
            positions = self.kernels.find(self.state, keys) if len(keys) else keys
            errors = (self.state.errors[positions] & MAGNITUDE).view(torch.float32)
        return errors.masked_fill_(positions < 0, torch.nan)

    def read(self, size: int | None) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Copies of the rows stored now and their keys, by env and oldest first, `size` at a time.

        Rows that are evicted before their turn are left out.
        """
        with self.lock:
            keys = by_lane(self.state, self.state.keys).sort().values
        keys = keys[keys >= 0]
        for part in keys.split(size or len(keys)) if len(keys) else ():
            with self.lock:
                positions = self.kernels.find(self.state, part)
                found = positions >= 0
                columns = self.rows_at(positions[found])
            if len(left := part[found]):
                yield columns, left

    def rows_at(self, positions: Tensor) -> list[Tensor]:
        assert self.layout is not None
        rows = self.state.rows.view(-1, self.state.row_bytes)
        columns = self.layout.empty(len(positions), self.device)
        for column, (offset, width) in zip(columns, self.layout.places, strict=True):
            raw = column.view(-1).view(torch.uint8).view(-1, width)
            torch.index_select(rows[:, offset : offset + width], 0, positions, out=raw)
        return columns

    def more_stats(self) -> dict[str, float]:
        """What a subclass adds to `stats`."""
        return {}

    def check_counters(self) -> None:
        """Report what the kernels could only count. On a GPU, this waits."""
        counters = self.state.counters.tolist() if self._counters is None else self._counters
        if lost := int(counters[OVERFLOWS]):
            self.state.counters[OVERFLOWS].zero_()
            self.bound, self.exact = self.state.slots + self.slack, False
            raise RuntimeError(
                f"{lost} rows were not stored, because their lanes were full. "
                "A CUDA graph added more steps than buffer.reserve(steps) had made room for."
            )
        if counters[NONFINITE] and not self._warned:
            self._warned = True
            warnings.warn(
                "td_error held NaN or inf, so the learner may have diverged. Those rows keep the "
                "priority that they had. stats()['nonfinite_updates'] counts any more.",
                RuntimeWarning,
                stacklevel=4,
            )
