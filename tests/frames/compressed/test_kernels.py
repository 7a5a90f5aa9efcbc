"""The kernels and the format, against a plain reading of the format's description."""

import struct

import numpy as np
import pytest
import torch

from replaycompact.frames.compressed import records
from replaycompact.frames.compressed.heap import Heap
from replaycompact.frames.compressed.slabs import OFFSET_MASK, SLAB_SHIFT, Extent
from replaycompact.frames.compressed.staging import Staging
from replaycompact.frames.pool import Part, Pool, Stacks
from replaycompact.kernels import load_feature


def described(frame, base):
    """A delta, written out word by word."""
    groups = [np.frombuffer(f, "<u4").reshape(-1, 8).tolist() for f in (frame, base)]
    marked, words, masks = 0, [], []
    for number, (group, old) in enumerate(zip(*groups, strict=True)):
        if changed := [k for k in range(8) if group[k] != old[k]]:
            marked |= 1 << number
            words += [group[k] for k in changed]
            masks.append(sum(1 << k for k in changed))
    head = struct.pack("<I", len(words)) + marked.to_bytes(4 * -(-len(groups[0]) // 32), "little")
    delta = head + struct.pack(f"<{len(words)}I", *words) + bytes(masks) if words else b""
    return delta + bytes(-len(delta) % 16)


class Rig:
    """One lane's frames go in as a step's `obs` and `next_obs`, with `stack=1`."""

    def __init__(self, backend, size, envs):
        self.device, self.part = torch.device(backend.device), Part(0, size, size)
        self.raw = load_feature("replaycompact.frames", backend.name)
        self.kernels = load_feature("replaycompact.frames.compressed", backend.name)
        self.pool = Pool(envs, 32, 1, [self.part], self.allocate(0))
        self.pool.free.copy_(torch.arange(1, 1 + envs * 32).view(envs, 32))
        self.pool.room.fill_(32)
        form = records.Format.of(size)
        extent = Extent.of(form.size, envs * 32, 1 << 40)
        self.heap = Heap(form, envs, 32, extent, self.device, self.kernels.copy)
        nothing = torch.zeros_like(self.pool.free, dtype=torch.bool)
        self.heap.collect(nothing, envs * 16 * form.size, 0, self.allocate)
        self.staging = Staging(self.pool, form.size)

    def allocate(self, nbytes):
        return torch.full((nbytes,), 255, dtype=torch.uint8, device=self.device)

    def add(self, *pair):
        stacks = [Stacks(torch.from_numpy(f).to(self.device), self.part.run) for f in pair]
        self.raw.share(self.staging, [stacks], None)
        self.kernels.compress(self.pool, self.staging, self.heap, None)
        return self.pool.latest.T.clone()

    def record(self, place, size):
        slab = self.heap.slabs.tensors[place >> SLAB_SHIFT]
        return slab[place & OFFSET_MASK :][:size].cpu().numpy().tobytes()


@pytest.mark.parametrize("size", [1, 33, 1024, 1030, 7056, 8200])
def test_every_back_end_writes_the_described_format(backend, size):
    if backend.interpreted and size in (1, 1024, 7056):
        pytest.skip("the other sizes take the same paths")
    rng, rig = np.random.default_rng(size), Rig(backend, size, envs=2)
    frames, form = [rng.integers(1, 256, (2, size), np.uint8)], rig.heap.form
    for places in ([0], [-1], rng.integers(size, size=size // 12), [], slice(None), [size // 2]):
        frames.append(frames[-1].copy())
        frames[-1][:, places] ^= 0x80
    cells = torch.cat([rig.add(*frames[i : i + 2])[i > 0 :] for i in range(len(frames) - 1)])

    out = torch.zeros(cells.numel(), size, dtype=torch.uint8, device=rig.device)
    rig.kernels.assemble(rig.pool, rig.heap, rig.part, cells.view(1, -1, 1), [out])
    assert np.array_equal(out.cpu().numpy(), np.concatenate(frames))
    sizes = rig.heap.sizes[cells.view(-1)].tolist()
    for cell, frame, taken in zip(cells.view(-1), np.concatenate(frames), sizes, strict=True):
        base, delta = rig.heap.places[cell].tolist()
        padded = frame.tobytes().ljust(form.size, b"\0")
        assert rig.record(delta, taken) == described(padded, rig.record(base, form.size))
    if size > 1000:  # only the first frame, and the one that changed all over, are bases
        assert [taken == 0 for taken in sizes[::2]] == [1, 0, 0, 0, 0, 1, 0]


def test_the_check_passes_no_delta_that_would_lead_a_kernel_astray():
    rng, form = np.random.default_rng(0), records.Format.of(1100)
    frame = np.zeros(form.size, np.uint8)
    frame[rng.integers(form.size, size=20)] = 1
    delta = np.frombuffer(described(frame.tobytes(), bytes(form.size)), np.uint8)
    sizes, verdicts = np.array([len(delta), 0, len(delta)]), []
    assert records.are_sound(form, np.tile(delta, 2), sizes)
    for bit in range(8 * len(delta)):
        damaged = delta.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        verdicts.append(records.are_sound(form, np.concatenate([delta, damaged]), sizes))
        if verdicts[-1]:
            count = int(damaged[:4].view("<u4")[0])
            marked = int.from_bytes(damaged[4 : form.header].tobytes(), "little")
            masks = damaged[form.header + 4 * count :][: marked.bit_count()]
            assert (len(masks), np.unpackbits(masks).sum()) == (marked.bit_count(), count)
            assert marked < 1 << form.groups
    assert not any(verdicts[:32])
    assert all(verdicts[8 * form.header : 8 * form.header + 32])  # a word may hold anything
