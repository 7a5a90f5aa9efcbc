"""What a buffer with shared frames adds to a checkpoint: its options, and the frames in use."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ..checkpoint import live, settings
from ..checkpoint.snapshot import (
    COMPRESSED_VERSION,
    FRAMES_VERSION,
    Array,
    Snapshot,
    parsing,
    whole,
)
from ..store import RowStore
from .cells import Users, free_all_but, in_use
from .codec import FrameCodec
from .layout import SharedLayout
from .options import SharedFrames
from .pool import Pool


def capture(snapshot: Snapshot, store: RowStore, codec: FrameCodec) -> None:
    layout = store.layout and settings.describe_layout(store.layout.served)
    options, compressed = dataclasses.asdict(codec.frames), codec.frames.compress
    if not compressed:  # the releases that read raw frames know neither
        del options["compress"], options["max_bytes"]
    snapshot.version = max(snapshot.version, COMPRESSED_VERSION if compressed else FRAMES_VERSION)
    snapshot.settings["frames"] = {
        "options": options,
        "layout": layout,
        "evictions": codec.evictions,
    }
    if store.layout is None:
        return
    pool = codec.pool
    snapshot.arrays |= {"frames.latest": Array.of(pool.latest), "frames.room": Array.of(pool.room)}
    codec.contents.capture(snapshot, in_use(pool, codec.users(store)))


def saved_codec(snapshot: Snapshot, n_step: int) -> tuple[FrameCodec, SharedLayout | None]:
    """A codec and the rows' layout. `restore_pool` must follow before the store is used."""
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
        codec = FrameCodec(options, n_step)
        if layout is not None:
            codec.check_max_bytes(snapshot.settings["store"]["num_envs"], layout)
    codec.evictions = evictions
    return codec, layout


def restore_pool(snapshot: Snapshot, store: RowStore, codec: FrameCodec) -> None:
    """Call it once the steps that wait for their return are back, since they hold cells too."""
    if store.layout is None:
        return
    pool = codec.pool
    snapshot.fill("frames.latest", pool.latest)
    _check_cells(snapshot, pool, codec.users(store))
    used = in_use(pool, codec.users(store))
    codec.contents.restore(snapshot, used)
    free_all_but(pool, used)
    # Unused cells that no sweep had freed stay so, or a resumed run would sweep at other steps.
    room = snapshot.fill("frames.room", torch.empty_like(pool.room))
    snapshot.require(
        (room >= 0) & (room <= pool.room), "an env has room for more frames than its pool holds"
    )
    pool.room.copy_(room)


def _check_cells(snapshot: Snapshot, pool: Pool, users: Users) -> None:
    """Refuse cell numbers that would lead a kernel outside its lane's part of the pool."""
    state, layout, pinned = users
    every = torch.arange(pool.envs, device=pool.device)

    def require_own(cells: Tensor, env: Tensor) -> None:
        """`cells` is `[..., envs, some]`."""
        lowest = env[:, None] * pool.cells + 1
        own = (cells == 0) | ((cells >= lowest) & (cells < lowest + pool.cells))
        snapshot.require(own, "a row refers to another env's frame")

    for cells in pinned:
        require_own(cells.reshape(pool.envs, -1), every)
    sides = [side for shared in layout.shared for side in layout.cells(state, shared)]
    for block in live.blocks(state):
        env = every if isinstance(block, slice) else block % pool.envs
        for side in sides:
            require_own(side[block].reshape(-1, len(env), side.shape[1]), env)
