"""A row store, of any layout, to a snapshot and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..base import checks, nest
from ..base.devices import CPU, Stopwatch
from ..kernels.choice import BACKENDS, backend_name
from ..store import RowStore, memory
from ..store.layout import Layout
from ..store.protocols import Allocator, Codec
from . import live, settings
from .settings import Choices
from .snapshot import Array, Snapshot, parsing, to_dict, whole

# The arrays that are saved whole, by their names in a checkpoint and in `State`.
_SMALL = {"counts": "counts", "lengths": "lengths", "counters": "counters", "law": "params"}


def capture(store: RowStore) -> Snapshot:
    """Hold the store's lock from now until the snapshot has been read."""
    store.recover()
    state, count = store.state, len(store)
    described = {
        "capacity": state.capacity,
        "num_envs": store.envs,
        "device": str(store.device),
        "backend": settings.chosen_backend(store.backend, store.device),
        "priority": settings.describe_priority(store.priority),
        "retention": settings.describe_retention(store.retention),
        "ring": state.ring,
        "layout": store.layout and settings.describe_layout(store.layout),
        "compactions": store.compactions,
        "compaction_seconds": store.stopwatch.seconds(),
    }
    arrays = {name: Array.of(getattr(state, own)) for name, own in _SMALL.items()}
    arrays |= {name: live.gathered(state, t, count) for name, t in live.tables(state).items()}
    named = store.layout and any(nest.has_named_tuple(f.spec) for f in store.layout.fields.values())
    return Snapshot({"store": described}, arrays, version=3 if named else 1)


def state_dict(store: RowStore, snapshot: Snapshot) -> dict[str, Any]:
    """`to_dict` for what `capture` began. Rows in files may be far more than memory can hold."""
    if store.allocator is not memory:
        needed = sum(array.nbytes for array in snapshot.arrays.values())
        if needed > (free := memory.free_bytes(CPU)):
            raise MemoryError(
                "A state dict or a pickle copies the rows from their folder into memory, which "
                f"takes {needed:,} bytes, but {free:,} are free. Call save, which needs no copy."
            )
    return to_dict(snapshot)


def restore(
    snapshot: Snapshot,
    choices: Choices,
    allocator: Allocator = memory,
    *,
    rows_held: int = 0,
    codec: Codec | None = None,
    layout: Layout | None = None,
) -> RowStore:
    """A new store with the snapshot's rows. With a codec, pass the `layout` that it stores."""
    store = _empty(snapshot, choices, allocator, rows_held, codec, layout)
    state = store.state
    for name, own in _SMALL.items():
        snapshot.fill(name, getattr(state, own))
    live.check_lanes(snapshot, state)
    count = int(state.lengths.sum())
    snapshot.require(store.layout is not None or not state.counts.any(), "its rows have no layout")
    for name, table in live.tables(state).items():
        live.scatter(state, table, snapshot.stream(name, table.dtype, (count, *table.shape[1:])))
    live.check_rows(snapshot, state)
    store.kernels.rebuild_index_and_tree(state)
    live.check_keys(snapshot, state, store.kernels)
    store.loaded()
    return store


def _empty(
    snapshot: Snapshot,
    choices: Choices,
    allocator: Allocator,
    rows_held: int,
    codec: Codec | None,
    layout: Layout | None,
) -> RowStore:
    """A store with the saved settings and no rows."""
    origin = snapshot.origin
    with parsing(origin):
        saved = snapshot.settings["store"]
        envs = whole("num_envs", saved["num_envs"], 1)
        capacity = whole("capacity", saved["capacity"], envs)
        if capacity % envs or capacity > 2**31 - 2:
            raise ValueError(f"capacity is {capacity}, for {envs} envs")
        priority = settings.priority_from(saved["priority"])
        policy, ring = settings.retention_from(saved["retention"]), bool(saved["ring"])
        if layout is None and saved["layout"] is not None:
            layout = settings.layout_from(saved["layout"])
        compactions = whole("compactions", saved["compactions"], 0)
        seconds = checks.real("compaction_seconds", saved["compaction_seconds"], 0)
        saved_device, saved_backend = str(saved["device"]), saved["backend"]
        if saved_backend not in (None, *BACKENDS):
            raise ValueError(f"backend is {saved_backend!r}")

    device, _, backend, retention = choices
    if retention is None:
        if isinstance(policy, str):
            raise settings.retention_needed(origin, policy)
        retention = policy
    if device is None:
        device = settings.saved_device(origin, "device", saved_device)
        if backend is None:
            try:
                backend = backend_name(saved_backend, device)
            except ValueError as error:
                raise ValueError(
                    f"{origin} was saved with backend={saved_backend!r} on '{device}', which "
                    "cannot run here. Pass device='cpu', which brings its own back end."
                ) from error
    # Any seed but None, which would draw from the caller's global generator.
    store = RowStore(
        capacity,
        envs,
        device,
        priority,
        retention,
        0,
        backend,
        rows_held=rows_held,
        codec=codec,
        allocator=allocator,
    )
    if store.state.ring != ring:
        snapshot.require(retention is not policy, f"ring is {ring}, with {policy}")
        raise ValueError(
            f"retention is {retention}, but {origin} was saved with {policy}, and a ring's rows "
            f"lie in an order of their own. Pass {'' if ring else 'any policy but '}KeepNewest()."
        )
    if layout is not None:
        store.define(layout)
    store.compactions, store.stopwatch = compactions, Stopwatch(store.device, seconds)
    return store


def choices_of(store: RowStore) -> Choices:
    """What a store keeps when it takes a state dict: its device, back end and custom retention."""
    own = None if settings.is_built_in(store.retention) else store.retention
    return Choices(store.device, None, store.backend, own)


def check_alike(store: RowStore, saved: RowStore, *, ignore: Collection[str] = ()) -> None:
    """Refuse a state that the writes meant for `store` would not fit."""
    remedy = "Load it into a buffer that was made as the saved one was."
    if saved.envs != store.envs:
        raise ValueError(f"The state dict has num_envs={saved.envs}, not {store.envs}. {remedy}")
    if store.layout and saved.layout:
        ours, theirs = _forms(store.layout, ignore), _forms(saved.layout, ignore)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"{name} is {theirs.get(name, 'absent')} in the state dict, but "
                    f"{ours.get(name, 'absent')} in this buffer. {remedy}"
                )


def _forms(layout: Layout, ignore: Collection[str]) -> dict[str, str]:
    fields = [field for name, field in layout.served.fields.items() if name not in ignore]
    return {c.name: f"{c.dtype} {list(c.shape)}" for field in fields for c in field.columns}
