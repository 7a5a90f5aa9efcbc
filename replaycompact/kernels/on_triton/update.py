"""From keys to rows, and new errors for them: clear, take the largest, refresh the tree."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import State
from .constants import DROPPED, EMPTY, INFINITY, LAP_TURN, MAGNITUDE, NONFINITE
from .header import Store, header
from .launch import Kernel, cdiv, reveal
from .tree import mass_of, refresh
from .write import count

_BLOCK = tl.constexpr(128)


def find(state: State, keys: Tensor) -> Tensor:
    size, positions = keys.shape[0], torch.empty_like(keys)
    grid = (cdiv(size, _BLOCK.value),)
    _find(grid, state.device, header(state), keys, None, positions, size, state.ring)
    return positions


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    s, size = header(state), keys.shape[0]
    positions, grid = state.scratch("positions", size, torch.int64), (cdiv(size, _BLOCK.value),)
    _find(grid, state.device, s, keys, errors, positions, size, state.ring)
    _raise(grid, state.device, s, errors, positions, size, state.fans[0])
    refresh(state, advance=False)


@triton.jit
def bucket_of(key: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return (key + (key // capacity & 0xFFFFFF) * LAP_TURN) % capacity


@Kernel
def _find(
    s: Store,
    keys: tl.tensor,
    errors: tl.tensor,
    positions: tl.tensor,
    size: tl.int64,
    RING: tl.constexpr,
) -> None:
    """Find each key's row. With `errors`, clear the rows that will get one and count the rest."""
    envs = reveal(s.envs)
    capacity = envs * reveal(s.slots)
    number = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = number < size
    key = tl.load(keys + number, live, other=-1)
    if RING:
        position = key % capacity
        position = tl.where(tl.load(s.keys + position, key >= 0, other=0) == key, position, -1)
    else:
        env, serial = key % envs, key // envs
        written = tl.load(s.counts + env, key >= 0, other=0)
        issued = (key >= 0) & (serial < written)
        indexed = issued & (serial < tl.load(s.settled + env, issued, other=0))
        slot = tl.load(s.lengths + env, issued, other=0) - written + serial
        position = tl.where(issued & ~indexed, slot * envs + env, -1)
        at = tl.load(s.index + bucket_of(key, capacity), indexed, other=-1).to(tl.int64)
        while tl.max(at) >= 0:
            hit = (at >= 0) & (tl.load(s.keys + at, at >= 0, other=0) == key)
            position = tl.where(hit, at, position)
            at = tl.load(s.index + capacity + at, (at >= 0) & ~hit, other=-1).to(tl.int64)
    if errors is not None:
        bits = tl.load(errors + number, live, other=0.0).to(tl.int32, bitcast=True)
        finite = (bits & MAGNITUDE) < INFINITY
        count(s.counters + NONFINITE, live & ~finite)
        count(s.counters + DROPPED, live & finite & (position < 0))
        position = tl.where(finite, position, -1)
        tl.store(s.errors + position, EMPTY, position >= 0)
        tl.store(s.masses + position, 0.0, position >= 0)
    tl.store(positions + number, position, live)


@Kernel
def _raise(
    s: Store, errors: tl.tensor, positions: tl.tensor, size: tl.int64, LEAF: tl.constexpr
) -> None:
    number = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    position = tl.load(positions + number, number < size, other=-1)
    live = position >= 0
    bits = tl.load(errors + number, live, other=0.0).to(tl.int32, bitcast=True) & MAGNITUDE
    # Mass rises with error, and positive floats order as their bits do, so both maxima agree.
    mass = mass_of(s, bits).to(tl.int32, bitcast=True)
    tl.atomic_max(s.errors + position, bits, live, sem="relaxed")
    tl.atomic_max(s.masses.to(tl.pointer_type(tl.int32)) + position, mass, live, sem="relaxed")
    tl.store(s.dirty + position // LEAF, 1, live)
