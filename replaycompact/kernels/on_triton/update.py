"""From keys to rows, and new errors for them, which the tree's refresh puts in place."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..state import State
from .header import DROPPED, INFINITY, LAP_TURN, MAGNITUDE, NONFINITE, POISONED, Store, header
from .launch import Kernel, cdiv, decode_unspecialized
from .tree import enqueue, mass_of, refresh
from .write import count

_BLOCK = tl.constexpr(128)


def find(state: State, keys: Tensor) -> Tensor:
    size, positions = keys.shape[0], keys.new_empty(keys.shape)
    grid = (cdiv(size, _BLOCK.value),)
    _find(grid, state.device, header(state), keys, positions, size, state.ring)
    return positions


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    size = keys.shape[0]
    grid = (cdiv(size, _BLOCK.value),)
    args = header(state), keys, errors, size, state.ring, state.fans
    launch = partial(_update, grid, state.device, *args)
    state.journal.attempt(launch, lambda: refresh(state, updated=size))


@triton.jit
def bucket_of(key: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return (key + (key // capacity & 0xFFFFFF) * LAP_TURN) % capacity


@triton.jit
def _position_of(s: Store, key: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """Where each key's row lies, or -1."""
    envs = decode_unspecialized(s.envs)
    capacity = envs * decode_unspecialized(s.slots)
    if RING:
        position = key % capacity
        position = tl.where(tl.load(s.keys + position, key >= 0, other=0) == key, position, -1)
    else:
        env, serial = key % envs, key // envs
        written = tl.load(s.counts + env, key >= 0, other=0)
        length = tl.load(s.lengths + env, key >= 0, other=0)
        indexed = (key >= 0) & (serial < tl.load(s.settled + env, key >= 0, other=0))
        recent = (key >= 0) & (serial < written) & ~indexed
        position = tl.where(recent, (length - written + serial) * envs + env, -1)
        at = tl.load(s.index + bucket_of(key, capacity), indexed, other=-1).to(tl.int64)
        while tl.max(at) >= 0:
            hit = (at >= 0) & (tl.load(s.keys + at, at >= 0, other=0) == key)
            link = tl.load(s.index + capacity + at, at >= 0, other=-1).to(tl.int64)
            position, at = tl.where(hit, at, position), tl.where(hit, -1, link)
    return position


@Kernel
def _find(
    s: Store, keys: tl.tensor, positions: tl.tensor, size: tl.int64, RING: tl.constexpr
) -> None:
    number = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    key = tl.load(keys + number, number < size, other=-1)
    tl.store(positions + number, _position_of(s, key, RING), number < size)


@Kernel
def _update(
    s: Store,
    keys: tl.tensor,
    errors: tl.tensor,
    size: tl.int64,
    RING: tl.constexpr,
    FANS: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = number < size
    bits = tl.load(errors + number, live, other=0.0).to(tl.int32, bitcast=True) & MAGNITUDE
    key = tl.load(keys + number, live, other=-1)
    mass, finite = mass_of(s, bits), bits < INFINITY
    position = _position_of(s, key, RING)
    found = position >= 0
    lands = finite & found
    # If the key is repeated with a finite error, the tree's refresh puts that over this.
    tl.store(s.errors + position, POISONED, found & ~finite)
    # As unsigned bits, a negated mass is above any old one, and larger masses are higher still.
    # Mass rises with error, so a repeated key is left with its largest of both.
    negated = (-mass).to(tl.uint32, bitcast=True)
    masses = s.masses.to(tl.pointer_type(tl.uint32))
    tl.atomic_max(masses + position, negated, lands, sem="relaxed")
    tl.atomic_max(s.new_errors + position, bits, lands, sem="relaxed")
    enqueue(s, position, found, FANS)
    count(s.counters + NONFINITE, (key != -1) & ~finite)
    count(s.counters + DROPPED, (key != -1) & finite & ~lands)
