"""What a buffer with shared frames adds to a checkpoint: its options, and the frames in use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..frames.cells import free_all_but, in_use
from ..frames.layout import SharedLayout
from ..frames.moving import chunks
from ..frames.options import SharedFrames
from ..frames.store import FrameStore
from . import live, settings, stores
from .snapshot import FRAMES_VERSION, Array, Snapshot, parsing, whole


def capture(store: FrameStore, snapshot: Snapshot) -> None:
    layout = store.layout and settings.describe_layout(store.layout.served)
    snapshot.version = max(snapshot.version, FRAMES_VERSION)
    snapshot.settings["frames"] = {
        "options": dataclasses.asdict(store.frames),
        "layout": layout,
        "evictions": store.frame_evictions,
    }
    if store.layout is None:
        return
    pool = store.pool
    used = in_use(pool, store.users())

    def parts() -> Iterator[Tensor]:
        stage = None
        for cells in chunks(pool, used):
            if stage is None or len(stage) < len(cells):
                stage = pool.frames.new_empty(len(cells), pool.frame_bytes)
            yield torch.index_select(pool.frames, 0, cells, out=stage[: len(cells)]).view(-1)

    snapshot.arrays |= {
        "frames.latest": Array.of(pool.latest),
        "frames.room": Array.of(pool.room),
        "frames": Array(torch.uint8, (int(used.sum()), pool.frame_bytes), parts()),
    }


def restore_rows(snapshot: Snapshot, choices: settings.Choices, n_step: int) -> FrameStore:
    """The store, whose cells `restore_pool` must check and fill before it is used."""
    with parsing(snapshot.origin):
        saved = snapshot.settings["frames"]
        options, evictions = SharedFrames(**saved["options"]), saved["evictions"]
        evictions, layout = whole("frame_evictions", evictions, 0), None
        if saved["layout"] is not None:
            layout = SharedLayout(settings.layout_from(saved["layout"]), options)
        rows = snapshot.settings["store"]["layout"]
        if (rows and [*settings.layout_from(rows).fields.items()]) != (
            layout and [*layout.fields.items()]
        ):
            raise ValueError("its rows' layout does not match that of its frames")
    make = partial(FrameStore, frames=options, n_step=n_step)
    store = stores.restore(snapshot, choices, make=make, layout=layout)
    assert isinstance(store, FrameStore)
    store.frame_evictions = evictions
    return store


def restore_pool(snapshot: Snapshot, store: FrameStore) -> None:
    """Once the steps that wait for their return are back, since they hold cells too."""
    if store.layout is None:
        return
    pool = store.pool
    snapshot.fill("frames.latest", pool.latest)
    _audit(snapshot, store)
    used = in_use(pool, store.users())
    stream = snapshot.stream("frames", torch.uint8, (int(used.sum()), pool.frame_bytes))
    for cells in chunks(pool, used):
        pool.frames.index_copy_(
            0, cells, stream.fill(pool.frames.new_empty(len(cells), pool.frame_bytes))
        )
    free_all_but(pool, used)
    # Cells that awaited a sweep go on waiting, so that the next one comes when it would have.
    room = snapshot.fill("frames.room", torch.empty_like(pool.room))
    snapshot.require((room >= 0) & (room <= pool.room), "a lane has more free cells than there are")
    pool.room.copy_(room)


def _audit(snapshot: Snapshot, store: FrameStore) -> None:
    state, layout, pinned = store.users()
    every = torch.arange(store.envs, device=store.device)

    def require_own(cells: Tensor, env: Tensor) -> None:
        """`cells` is `[..., envs, some]`."""
        lowest = env[:, None] * store.pool.cells + 1
        own = (cells == 0) | ((cells >= lowest) & (cells < lowest + store.pool.cells))
        snapshot.require(own, "a frame's cell is not of its lane")

    for cells in pinned:
        require_own(cells.reshape(store.envs, -1), every)
    sides = [side for shared in layout.shared for side in layout.cells(state, shared)]
    for block in live.blocks(state):
        env = every if isinstance(block, slice) else block % store.envs
        for side in sides:
            require_own(side[block].reshape(-1, len(env), side.shape[1]), env)
