"""The format of a compressed frame, which is the same on every back end and in checkpoints.

A frame is padded with zeros to whole *groups* of eight 4-byte words. It is stored as a *base*,
which is all of some frame, and a *delta*, which has the words that differ from that base:

    uint32    the number of such words
    uint32[]  a bit for each group, set if it has any
    uint32[]  the words
    uint8[]   for each group that has any, a bit for each of its words

Numbers are little-endian, and bits count from the lowest. Bases and deltas are both *records*, and
are padded with zeros to 16 bytes. A frame that equals its base needs no delta. Since no delta
refers to another, any frame is read in one pass.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

ALIGN, GROUP_BYTES = 16, 32
_BITS_SET = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).sum(1, dtype=np.uint8)


class Format(NamedTuple):
    """The sizes that follow from a frame's, and when a frame becomes its lane's new base.

    That is when its delta would pass `largest`, or the lane's *drift* passes `patience`. Drift adds
    up the words by which frames were further from the base than from the frame before them, which
    is what a fresh base might have saved.
    """

    size: int  # bytes of a padded frame, and so of a base
    header: int  # bytes of a delta before its words
    largest: int
    patience: int

    @classmethod
    def of(cls, frame_bytes: int) -> Format:
        groups = max(1, -(-frame_bytes // GROUP_BYTES))
        size = groups * GROUP_BYTES
        return cls(size, 4 + 4 * -(-groups // 32), size * 3 // 4, 12 * groups)

    @property
    def groups(self) -> int:
        return self.size // GROUP_BYTES


def changed_words(frames: Tensor, others: Tensor) -> Tensor:
    """bool `[n, words]`, from two uint8 `[n, size]`."""
    return frames.view(torch.int32) != others.view(torch.int32)


def encode(form: Format, frames: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Deltas as uint8 `[n, size]`, cut off if they are longer, and their sizes."""
    changed = changed_words(frames, bases)
    masks = _packed(changed)
    marked, count = masks != 0, changed.sum(1, keepdim=True)
    words = pad(torch.zeros_like(changed, dtype=torch.int32), (0, 1))
    words.scatter_(1, _ranks(changed, changed.shape[1]), frames.view(torch.int32))
    head = count.int().view(torch.uint8), _packed(pad(marked, (0, -form.groups % 32)))
    deltas = pad(torch.cat([*head, words[:, :-1].contiguous().view(torch.uint8)], 1), (0, 1))
    at = torch.where(marked, form.header + 4 * count + marked.cumsum(1) - 1, form.size)
    deltas.scatter_(1, at.clamp(max=form.size), masks)
    sizes = (form.header + 4 * count[:, 0] + marked.sum(1) + ALIGN - 1) // ALIGN * ALIGN
    return deltas[:, : form.size], sizes * (count[:, 0] > 0)


def decode(form: Format, bases: Tensor, deltas: Tensor) -> Tensor:
    """The frames, from two contiguous uint8 `[n, size]`. What follows a delta is ignored."""
    words = deltas.view(torch.int32)
    marked = _unpacked(deltas[:, 4 : form.header])[:, : form.groups]
    masks = deltas.gather(1, (form.header + 4 * words[:, :1] + marked.cumsum(1) - 1) * marked)
    changed = _unpacked(masks * marked)
    values = words.gather(1, form.header // 4 + _ranks(changed, 0))
    return torch.where(changed, values, bases.view(torch.int32)).view(torch.uint8)


def are_sizes(form: Format, sizes: Tensor) -> Tensor:
    """Whether deltas could have these sizes."""
    return (sizes == 0) | ((sizes % ALIGN == 0) & (sizes > form.header) & (sizes <= form.largest))


def are_sound(form: Format, deltas: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether a kernel stays within each of these deltas, and within its frame.

    They lie end to end in uint8 `deltas`, and their int64 `sizes` have passed `are_sizes`.
    """
    sizes = sizes[sizes > 0]
    starts = sizes.cumsum() - sizes
    heads = deltas[starts[:, None] + np.arange(form.header)]
    counts = np.ascontiguousarray(heads[:, :4]).view("<u4")[:, 0].astype(np.int64)
    marked = np.unpackbits(heads[:, 4:], 1, bitorder="little")
    groups, masks_at = marked.sum(1, dtype=np.int64), form.header + 4 * counts
    if marked[:, form.groups :].any() or not groups.all():
        return False
    if not np.array_equal(-(-(masks_at + groups) // ALIGN) * ALIGN, sizes):
        return False
    before = groups.cumsum() - groups
    masks = deltas[np.repeat(starts + masks_at - before, groups) + np.arange(groups.sum())]
    return np.array_equal(np.add.reduceat(_BITS_SET[masks], before, dtype=np.int64), counts)


def _ranks(bits: Tensor, other: int) -> Tensor:
    """For each set bit, how many come before it in its row. The rest get `other`."""
    return torch.where(bits, bits.cumsum(1) - 1, other)


def _packed(bits: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(1, (-1, 8)).to(torch.uint8) << shifts).sum(2, dtype=torch.uint8)


def _unpacked(masks: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks[:, :, None] >> shifts & 1).flatten(1).bool()
