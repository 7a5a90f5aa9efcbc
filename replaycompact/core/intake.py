"""`TransitionIntake`: the way from the arguments of `add` to rows in a store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..base import checks, inputs
from ..base.devices import zeros
from ..checkpoint import settings as plain
from ..checkpoint.snapshot import Snapshot, dtype_name, dtype_named, whole
from ..store import RowStore, Write
from ..store.layout import Layout, StepChecker
from ..store.protocols import RowSink
from . import by_key, transitions
from . import collector as collectors
from .collector import Collector, write_whole

# Columns are counted from the end, and `add` is given no discount, so this is one place later.
_TERMINATED = transitions.TERMINATED + 1


class Settings(NamedTuple):
    n_step: int
    gamma: float
    storage_dtypes: dict[str, torch.dtype]


class StepCollector(Collector, Protocol):
    """A collector whose rows are transitions too."""

    @property
    def held(self) -> Sequence[Tensor]:
        """The steps that wait, as bytes `[envs, steps, ...]` for each column."""

    @property
    def counts(self) -> Tensor:
        """How many steps wait in each lane."""


@runtime_checkable
class RunCodec(Protocol):
    """A codec that can also take several steps at once."""

    def encode_run(self, store: RowStore, steps: Write, start: int, stop: int) -> Write | None:
        """The first few of these steps as they are stored, or None to have one `encode`d."""


class TransitionIntake:
    """Checks steps, and passes them through the store's codec and a collector, if there are any.

    Hold the store's lock during each call.

    Args:
        make_collector: Makes what sums n-step returns, once the layout is known.
        sink: Takes the rows in place of the store.
        agree: May give another layout in place of the first step's, as another writer has fixed.
    """

    def __init__(
        self,
        store: RowStore,
        settings: Settings,
        make_collector: Callable[[RowStore, Layout, int, float], StepCollector],
        *,
        sink: RowSink | None = None,
        agree: Callable[[Layout], Layout] = lambda layout: layout,
    ) -> None:
        self.store, self.settings = store, settings
        self.collector: StepCollector | None = None
        self.fixed = False  # whether a step has settled the fields, `extras` included
        self._make_collector, self._agree = make_collector, agree
        self._other_sink = sink
        self._untruncated = zeros(store.envs, torch.bool, store.device)
        self._check_step: StepChecker | None = None  # once the fields are fixed
        self._plain = settings.n_step == 1 and store.codec is None and sink is None
        self._largest_reward = _largest_reward(settings.n_step, settings.gamma)

    @property
    def _sink(self) -> RowSink:
        # Not chosen once, since a load gives this intake another store.
        return self.store if self._other_sink is None else self._other_sink

    def add(self, values: Sequence[Any], td_error: Any, mask: Any) -> None:
        """Take one step. `values` are in the order of `transitions.ARGUMENTS`."""
        store, check = self.store, self._check_step
        if check is None or store.journal.owed:
            step = self.checked(values, td_error, mask, None)
            return write_whole(store, self.collector, 1, self._add, step)
        sources, contiguous = check(values)
        if td_error is not None or mask is not None:
            td_error, mask = inputs.errors_and_mask(td_error, mask, (store.envs,), store.device)
        if self._plain:
            return store.write(self._as_write(sources, None, td_error, mask, contiguous))
        self.check_rewards(sources[-1], mask)
        step = self._as_write(sources, None, td_error, mask, contiguous and store.codec is None)
        if store.keeps_all:
            return write_whole(store, self.collector, 1, self._add, step)
        self._add(step)

    def _add(self, step: Write) -> None:
        store, sink = self.store, self._sink
        if store.codec is not None:
            step = store.codec.encode(store, step)
        if self.collector is None:
            sink.write(step)
        else:
            self.collector.add(sink, step)

    def extend(self, values: Sequence[Any], td_error: Any, mask: Any) -> None:
        steps = self.checked(values, td_error, mask, inputs.steps_in(values[-1]))
        if self._plain:
            return self.store.extend(steps)
        write_whole(self.store, self.collector, steps.steps or 0, self._extend, steps)

    def _extend(self, steps: Write) -> None:
        store, done, total = self.store, 0, steps.steps or 0
        if store.codec is None:
            return self._extend_encoded(steps)
        codec = store.codec if isinstance(store.codec, RunCodec) else None
        while done < total:
            # A run stops short of a compaction, which would free what its rows refer to.
            stop = min(total, done + self._sink.longest_run())
            if codec and (run := codec.encode_run(store, steps, done, stop)):
                self._extend_encoded(run)
                done += run.steps or 0
            else:
                self._add(next(steps.part(done, done + 1).one_by_one()))
                done += 1

    def _extend_encoded(self, steps: Write) -> None:
        if self.collector is None:
            self._sink.extend(steps)
        else:
            self.collector.extend(self._sink, steps)

    def end_episodes(self, mask: Any) -> None:
        store = self.store
        if mask is not None:
            mask = inputs.numbers("mask", mask, (store.envs,), torch.bool, store.device)
        store.recover()
        if self.collector is not None:
            write_whole(store, self.collector, 0, self.collector.end_episodes, self._sink, mask)
        elif self._other_sink is None:
            by_key.mark_truncated(store, mask)

    def checked(self, values: Sequence[Any], td_error: Any, mask: Any, steps: int | None) -> Write:
        """The arguments as the kernels take them. The first that pass fix the fields."""
        store, device = self.store, self.store.device
        if store.journal.owed:
            store.recover()
        lead = (store.envs,) if steps is None else (store.envs, steps)
        named = dict(zip(transitions.ARGUMENTS, values, strict=True))
        if named["truncated"] is None:
            never = self._untruncated
            named["truncated"] = never if steps is None else never[:, None].expand(-1, steps)
        layout = store.layout.served if self.fixed and store.layout else self._layout(named, lead)
        sources = layout.sources(named, lead, device)
        td_error, mask = inputs.errors_and_mask(td_error, mask, lead, device)
        self.check_rewards(sources[-1], mask)
        if not self.fixed:
            store.refuse_capture("The first add allocates the rows", "Add a step")
            self.define(agreed := self._agree(layout), fixed=True)
            if agreed.fields != layout.fields:
                return self.checked(values, td_error, mask, steps)
        return self._as_write(sources, steps, td_error, mask)

    def check_rewards(self, reward: Tensor, mask: Tensor | None) -> None:
        """Refuse float32 rewards whose n-step return could overflow, before any of them waits.

        They are checked on the host only, since reading them from a GPU would wait for it.
        """
        limit = self._largest_reward
        if limit is None or not reward.is_cpu or inputs.far_from_overflow(reward):
            return
        too_large = (reward.double().abs() > limit) & reward.isfinite()
        if (too_large := too_large if mask is None else too_large & mask).any():
            raise ValueError(
                f"reward holds {reward[too_large][0].item():.3g}, so a sum of n_step="
                f"{self.settings.n_step} rewards could overflow torch.float32. Scale or clip it."
            )

    def _as_write(
        self,
        sources: list[Tensor],
        steps: int | None,
        td_error: Tensor | None,
        mask: Tensor | None,
        contiguous: bool = False,
    ) -> Write:
        if self.collector is not None:
            return Write(sources, steps, td_error, mask, contiguous=contiguous)
        # The kernel makes the last column, the discount, from the terminated flag.
        sources.append(sources[_TERMINATED])
        gamma = self.settings.gamma
        return Write(sources, steps, td_error, mask, None, len(sources) - 1, gamma, contiguous)

    def _layout(self, values: dict[str, Any], lead: tuple[int, ...]) -> Layout:
        """The layout that a first step calls for. Declared fields stay as they are."""
        if (declared := self.store.layout) is not None:
            values = transitions.examples(declared.served, len(lead)) | {"extras": values["extras"]}
        return transitions.layout_of(values, len(lead), self.settings.storage_dtypes)

    def declare(self, obs: Any, action: Any) -> None:
        """Fix all the fields but `extras` before any step, from a batch of one of each."""
        dtypes = self.settings.storage_dtypes
        self.define(transitions.without_extras(obs, action, dtypes), fixed=False)

    def define(self, served: Layout, *, fixed: bool) -> None:
        """Allocate for rows of this layout, unless the store already has."""
        store, (n_step, gamma, _) = self.store, self.settings
        known = store.layout is not None and store.layout.served.fields == served.fields
        layout = (
            store.layout if known else store.codec.stored_layout(served) if store.codec else served
        )
        assert layout is not None
        collector = self.collector if known else None
        if n_step > 1 and collector is None:
            collector = self._make_collector(store, layout, n_step, gamma)
        elif not known:
            store.warm_up(layout)  # outside the journal, so that a signal's handler can still save
        defaults = {"truncated": self._untruncated}
        check = StepChecker(
            layout.served, transitions.ARGUMENTS, store.envs, store.device, defaults
        )

        def install() -> None:
            if store.layout is layout:
                self.collector, self.fixed = collector, fixed
                self._check_step = check if fixed else None
                if store.codec and collector:
                    store.codec.pin(collector.held)

        store.journal.attempt(None if known else lambda: store.define(layout), install)

    def unknown_layout(self) -> Layout:
        return transitions.UNKNOWN

    def describe(self) -> dict[str, Any]:
        n_step, gamma, dtypes = self.settings
        return {
            "n_step": n_step,
            "gamma": gamma,
            "storage_dtypes": {path: dtype_name(dtype) for path, dtype in dtypes.items()},
            "fixed": self.fixed,
            "fill_bound": [self.store.fill.most, self.store.fill.exact],
        }

    def restore(self, snapshot: Snapshot, saved: Saved) -> None:
        """Go on from a checkpoint whose rows the store has loaded."""
        store = self.store
        snapshot.require(
            saved.fixed or not store.state.counts.any(), "it has rows, but no fixed fields"
        )
        if store.layout is not None:
            self.define(store.layout.served, fixed=saved.fixed)
        if self.collector is not None:
            collectors.restore(snapshot, store, self.collector)
            most = int((store.state.lengths + self.collector.counts).max())
            store.resume_fill(max(saved.most, most), exact=saved.exact)


def _largest_reward(n_step: int, gamma: float) -> float | None:
    """The size up to which no rewards can overflow their return. None if nothing is summed."""
    if n_step == 1:
        return None
    total = n_step if gamma == 1 else (1 - gamma**n_step) / (1 - gamma)
    return torch.finfo(torch.float32).max / total


class Saved(NamedTuple):
    """What `TransitionIntake.describe` gave, read back and checked."""

    settings: Settings
    fixed: bool
    most: int  # this and `exact` are `Fill`'s
    exact: bool

    @classmethod
    def parse(cls, entry: dict[str, Any], served_layout: Any) -> Saved:
        n_step, gamma = whole("n_step", entry["n_step"], 1), entry["gamma"]
        dtypes = transitions.check_storage_dtypes(
            {path: dtype_named(name) for path, name in entry["storage_dtypes"].items()}
        )
        fixed, (most, exact) = bool(entry["fixed"]), entry.get("fill_bound", (0, False))
        if served_layout is not None:
            transitions.check_layout(plain.layout_from(served_layout), dtypes, fixed=fixed)
        elif fixed:
            raise ValueError("its fields are fixed, but it has no layout")
        settings = Settings(n_step, checks.real("gamma", gamma, 0, 1), dtypes)
        return cls(settings, fixed, whole("fill_bound", most, 0), bool(exact))
