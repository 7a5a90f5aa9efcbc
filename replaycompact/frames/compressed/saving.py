"""A heap's live records in a checkpoint. They stay compressed, and are checked on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...checkpoint.snapshot import PART_BYTES, Array, Snapshot, parsing, whole
from . import records
from .heap import ALLOWED, Heap, Records
from .slabs import Slabs


def capture(snapshot: Snapshot, heap: Heap, used: Tensor) -> None:
    found, size = heap.records(heap.entries(used)), heap.form.size

    def parts(places: Tensor, sizes: Tensor) -> Iterator[Tensor]:
        for piece, offsets, total in _pieces(sizes):
            flat = torch.empty(total, dtype=torch.uint8, device=heap.device)
            heap.copy(heap.slabs, places[piece], Slabs([flat]), offsets, sizes[piece])
            yield flat

    bases = parts(found.bases, torch.full_like(found.bases, size))
    deltas = parts(found.deltas, found.sizes)
    limited = heap.extent.limit is not None
    snapshot.settings["frames"] |= {
        "bases": len(found.bases),
        "allowed_bytes": int(heap.room[ALLOWED]) if limited else None,
    }
    snapshot.arrays |= {
        "frames.drift": Array.of(heap.drift),
        "frames.base_of": Array.of(found.base_of.int()),
        "frames.sizes": Array.of(found.sizes[: -heap.envs].int()),
        "frames.bases": Array(torch.uint8, (len(found.bases), size), bases),
        "frames.deltas": Array(torch.uint8, (int(found.sizes.sum()),), deltas),
    }


def restore(
    snapshot: Snapshot, heap: Heap, used: Tensor, allocate: Callable[[int], Tensor]
) -> None:
    form, limit, require = heap.form, heap.extent.limit, snapshot.require
    entries = heap.entries(used)
    with parsing(snapshot.origin):
        saved = snapshot.settings["frames"]
        count = whole("the number of base frames", saved["bases"], 0)
        allowed = 0 if limit is None else whole("allowed_bytes", saved["allowed_bytes"], 0)
    drift = snapshot.fill("frames.drift", heap.drift)
    require((drift >= 0) & (drift <= form.patience), "an env's drift from its base is out of range")
    base_of = snapshot.fill("frames.base_of", torch.empty_like(entries, dtype=torch.int32)).long()
    require(count <= len(entries), "it has more base frames than frames")
    require((base_of >= 0) & (base_of <= count), "a frame refers to a base that is not there")
    sizes = torch.zeros_like(entries, dtype=torch.int32)
    snapshot.fill("frames.sizes", sizes[: -heap.envs])
    require(records.are_sizes(form, sizes), "a compressed frame has an impossible size")
    sizes = sizes.long()
    in_deltas = int(sizes.sum())
    if limit is not None:
        require(count * form.size + in_deltas + allowed <= limit, "its frames exceed max_bytes")

    def read(name: str, shape: tuple[int, ...], sizes: Tensor, *, check: bool) -> Tensor:
        stream, places = snapshot.stream(name, torch.uint8, shape), torch.zeros_like(sizes)
        for piece, offsets, total in _pieces(sizes):
            flat = stream.fill(torch.empty(total, dtype=torch.uint8, device="cpu"))
            sound = not check or records.are_sound(form, flat.numpy(), sizes[piece].cpu().numpy())
            require(sound, "a compressed frame does not agree with its own counts")
            source = Slabs([flat.to(heap.device)])
            places[piece] = heap.append(source, offsets, sizes[piece], allocate)
        return places

    # Any bytes at all are a valid base.
    bases = read(
        "frames.bases", (count, form.size), sizes.new_full((count,), form.size), check=False
    )
    deltas = read("frames.deltas", (in_deltas,), sizes, check=True)
    heap.assign(entries[: -heap.envs], Records(bases, base_of, deltas, sizes))
    if limit is not None:
        heap.room[ALLOWED].fill_(allowed)


def _pieces(sizes: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
    """Records that make a few megabytes when laid end to end, their offsets, and their bytes."""
    ends = sizes.cumsum(0)
    starts, done = ends - sizes, 0
    for count in (starts // PART_BYTES).unique_consecutive(return_counts=True)[1].tolist():
        piece, done = slice(done, done + count), done + count
        if total := int(ends[done - 1] - starts[piece.start]):
            yield piece, starts[piece] - starts[piece.start], total
