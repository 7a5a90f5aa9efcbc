"""Frames into records, and out again. On a GPU, these wait to learn which slabs they touch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...base import devices
from ...kernels.on_torch.rows import as_bytes
from ..pool import Part, Pool
from . import records
from .heap import BASE, DELTA, QUEUED, Heap
from .records import ALIGN
from .slabs import OFFSET_MASK, SLAB_SHIFT, Slabs
from .staging import Staging

_CHUNK_BYTES = 1 << 22  # of frames at a time, since indices take several times as much


def compress(pool: Pool, staging: Staging, heap: Heap, mask: Tensor | None) -> None:
    """Store the frames that `share` has just put in `staging`, and set `pool.latest` to the step's.

    They take the cells that they would in a pool of raw frames. Every lane of the bool `mask` must
    have `2 * stack` free, and the heap room for as many bases. `staging` is left ready for more.
    """
    stack, form, span = pool.stack, heap.form, heap.extent.span
    active = torch.ones_like(pool.room, dtype=torch.bool) if mask is None else mask
    top = torch.full_like(pool.room, 2 * stack, dtype=torch.int64)
    for i in range(2 * stack):
        # A frame is new if it has the next cell of those that were free.
        fresh = active & (staging.latest[:, i] == staging.free.gather(1, top[:, None] - 1)[:, 0])
        top -= fresh.long()
        if not len(env := fresh.nonzero().view(-1)):
            continue
        frames = staging.frames[staging.latest[env, i]]
        bases = _read(heap.slabs, heap.next_bases[env], form.size)
        deltas, sizes = records.encode(form, frames, bases)
        drift = heap.drift[env]
        if i >= stack:
            before = staging.frames[staging.latest[env, i - stack]]
            further = (records.changed_words(frames, other).sum(1) for other in (bases, before))
            drift = (drift + torch.sub(*further)).clamp(min=0)
        rebased = (sizes > form.largest) | (drift > form.patience)
        taken = torch.where(rebased, form.size, sizes)

        starts = heap.room[QUEUED] - taken.cumsum(0)
        heap.room -= taken.sum()
        slab = heap.queue[(starts // span).clamp(max=len(heap.queue) - 1)]
        places = ((slab << SLAB_SHIFT) + starts % span) * (taken > 0)
        _write(heap.slabs, places, torch.where(rebased[:, None], frames, deltas), taken)
        heap.next_bases[env] = base = torch.where(rebased, places, heap.next_bases[env])
        heap.drift[env] = drift * ~rebased
        pool.room[env] -= 1
        staging.real[staging.latest[env, i]] = cells = pool.free[env, pool.room[env]]
        heap.places[cells] = torch.stack([base, places * ~rebased], 1)
        heap.sizes[cells] = (sizes * ~rebased).int()
    pool.latest.copy_(torch.where(active[:, None], staging.real[staging.latest], pool.latest))
    staging.list_free()


def assemble(pool: Pool, heap: Heap, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    """As for raw frames."""
    if devices.capturing(pool.device):
        raise RuntimeError(
            "Without Triton, compressed frames are looked up on the host, which a CUDA graph "
            "cannot hold. Sample outside the graph, or leave compress out."
        )
    size, stack = heap.form.size, pool.stack
    rows = max(1, _CHUNK_BYTES // (stack * size))
    for side, out in zip(cells, outs, strict=True):
        for own, to in zip(side.split(rows), as_bytes(out, len(side)).split(rows), strict=True):
            places = heap.places[own.reshape(-1)]
            pair = (_read(heap.slabs, places[:, column], size) for column in (BASE, DELTA))
            frames = records.decode(heap.form, *pair)[:, part.offset : part.offset + part.size]
            stacks = frames.view(len(own), stack, -1, part.run).transpose(1, 2)
            to.view(len(own), -1, stack, part.run).copy_(stacks)


def copy(source: Slabs, places: Tensor, to: Slabs, targets: Tensor, sizes: Tensor) -> None:
    """Copy records, which do not overlap their copies."""
    if not len(sizes) or not (widest := int(sizes.max())):
        return
    count = max(1, _CHUNK_BYTES // widest)
    for own, target, size in zip(*(t.split(count) for t in (places, targets, sizes)), strict=True):
        _write(to, target, _read(source, own, widest), size)


def _by_slab(slabs: Slabs, places: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each slab that is hit as `[units, ALIGN]`, which records are there, and their units."""
    numbers = places >> SLAB_SHIFT
    units = ((places & OFFSET_MASK) // ALIGN)[:, None]
    units = units + torch.arange(width // ALIGN, device=places.device)
    for number in numbers.unique().tolist():
        slab, there = slabs.tensors[number].view(-1, ALIGN), (numbers == number).nonzero().view(-1)
        yield slab, there, units[there].clamp(max=len(slab) - 1)


def _read(slabs: Slabs, places: Tensor, width: int) -> Tensor:
    """uint8 `[n, width]`: each record, and whatever follows it."""
    out = torch.empty(len(places), width, dtype=torch.uint8, device=places.device)
    for slab, there, units in _by_slab(slabs, places, width):
        out[there] = slab.index_select(0, units.view(-1)).view(len(there), width)
    return out


def _write(slabs: Slabs, places: Tensor, data: Tensor, sizes: Tensor) -> None:
    inside = torch.arange(0, data.shape[1], ALIGN, device=data.device) < sizes[:, None]
    for slab, there, units in _by_slab(slabs, places, data.shape[1]):
        slab[units[inside[there]]] = data[there].unflatten(1, (-1, ALIGN))[inside[there]]
