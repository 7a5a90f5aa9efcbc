"""The tree of sums, peaks and lows: the leaves, then a bottom, a middle and a top level.

Whoever changes a leaf calls `enqueue`, and then launches `refresh`. There, one program owns each
top node and all beneath it, so every level is recomputed in one launch.
"""

import triton
import triton.language as tl

from ..state import State
from .header import ALPHA, EPS, FLOOR, HUGE, MAGNITUDE, TINY, Store, header
from .launch import Kernel, cdiv, decode_unspecialized

_FEW, _MANY = 512, 4096  # leaves that a program sums at once
_ENVS = tl.constexpr(256)  # whose counts one program advances


def fans(leaves: int) -> tuple[int, ...]:
    """A draw takes five steps down the tree, and with 16 children to each they reach 2^20 leaves.

    Each further bit of `leaves` doubles the children of one step, in turn. The top level
    serves two steps: a draw chooses a group of its nodes, and then a node in that group.
    """
    extra = max((leaves - 1).bit_length() - 20, 0)
    doublings = [(extra + turn) // 5 for turn in range(5)]  # these add up to `extra`
    group, bottom, middle, groups, leaf = (16 << count for count in doublings)
    return leaf, bottom, middle, groups * group


def refresh(state: State, *, written: int = 0, updated: int = 0) -> None:
    """Recompute the queued nodes after so many rows were changed, and count those `written`."""
    leaf, bottom, middle, _ = state.fans
    owners = cdiv(state.masses.shape[0], leaf * bottom * middle)
    # Written rows lie side by side, and updated ones anywhere. One warp needs no barriers, so it
    # finishes a few nodes sooner than many would.
    few = max(written, updated * leaf // owners) <= _FEW and bottom * middle <= _FEW
    warps, leaves = (1, _FEW) if few else (16, _MANY)
    grid = (owners + (cdiv(state.envs, _ENVS.value) if written else 0),)
    shape = leaf, bottom, middle, state.by_buffer, leaves // leaf
    _refresh(grid, state.device, header(state), owners, *shape, warps=warps)


@triton.jit
def mass_of(s: Store, bits: tl.tensor) -> tl.tensor:
    error = (bits & MAGNITUDE).to(tl.float32, bitcast=True).to(tl.float64)
    base = tl.maximum(error, tl.load(s.params + FLOOR)) + tl.load(s.params + EPS)
    alpha = tl.load(s.params + ALPHA)
    mass = tl.exp(alpha * tl.log(tl.where(base > 0, base, 1.0)))
    mass = tl.where(base > 0, mass, tl.where(alpha == 0, 1.0, 0.0))
    return tl.minimum(tl.maximum(mass, TINY), HUGE).to(tl.float32)


@triton.jit
def level_at(start: tl.tensor) -> tl.tensor:
    """`Store.middle` or `Store.top`, which is a whole number of nodes."""
    return tl.multiple_of(decode_unspecialized(start).to(tl.int32), 16)


@triton.jit
def children(node: tl.tensor, FAN: tl.constexpr) -> tl.tensor:
    return node[:, None] * FAN + tl.arange(0, FAN)[None, :]


@triton.jit
def enqueue(s: Store, position: tl.tensor, live: tl.tensor, FANS: tl.constexpr) -> None:
    """List the parents of changed leaves for `refresh`, each once."""
    BENEATH: tl.constexpr = FANS[1] * FANS[2]
    node = position.to(tl.int32) // FANS[0]
    owner = node // BENEATH
    first = live & (tl.atomic_max(s.queued + node, 1, live, sem="relaxed") == 0)
    place = tl.atomic_add(s.queue_lengths + owner, 1, first, sem="relaxed")
    tl.store(s.queue + owner * BENEATH + place, node, first)


@Kernel
def _refresh(
    s: Store,
    owners: tl.int32,
    LEAF: tl.constexpr,
    BOTTOM: tl.constexpr,
    MIDDLE: tl.constexpr,
    LOWS: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    owner = tl.program_id(0)
    # Draws on two streams at once can leave this count wrong, and the damage must not last.
    tl.store(s.finished, 0, owner == 0)
    if owner < owners:
        queue, place = s.queue + owner * (BOTTOM * MIDDLE), tl.arange(0, NODES)
        # The queue's head is fetched beside its length, so that neither waits for the other.
        count, node = tl.load(s.queue_lengths + owner), tl.load(queue + place)
        if count > 0:
            while count > 0:
                queue += NODES
                later = tl.load(queue + place, place + NODES < count, other=0)
                _sum_leaves(s, node, place < count, LEAF, LOWS)
                node, count = later, count - NODES
            _sum_nodes(s, owner, BOTTOM, MIDDLE, LOWS)
            tl.store(s.queue_lengths + owner, 0)
    else:
        _advance(s, (owner - owners).to(tl.int64) * _ENVS + tl.arange(0, _ENVS))


@triton.jit
def _sum_leaves(
    s: Store, node: tl.tensor, live: tl.tensor, LEAF: tl.constexpr, LOWS: tl.constexpr
) -> None:
    """Recompute bottom nodes. A leaf that `update` marked with a negative mass gets its error."""
    leaves, inside = children(node, LEAF), live[:, None]
    signed = tl.load(s.masses + leaves, inside, other=0.0)
    old = tl.load(s.errors + leaves, inside, other=0)
    new = tl.load(s.new_errors + leaves, inside, other=0)
    masses, errors = tl.abs(signed), tl.where(signed.to(tl.int32, bitcast=True) < 0, new, old)
    sums, peaks = tl.sum(masses.to(tl.float64), 1), tl.max(errors, 1)
    if LOWS:
        tl.store(s.lows + node, tl.min(tl.where(masses > TINY, masses, HUGE), 1), live)
    tl.store(s.sums + node, sums, live)
    tl.store(s.peaks + node, peaks, live)
    tl.store(s.queued + node, 0, live)
    tl.debug_barrier()
    tl.store(s.masses + leaves, masses, inside)
    tl.store(s.errors + leaves, errors, inside)
    tl.store(s.new_errors + leaves, 0, inside)


@triton.jit
def _sum_nodes(
    s: Store, owner: tl.tensor, BOTTOM: tl.constexpr, MIDDLE: tl.constexpr, LOWS: tl.constexpr
) -> None:
    """Recompute a top node and its children, once `_sum_leaves` has passed its barrier."""
    parent = owner * MIDDLE + tl.arange(0, MIDDLE)
    node = children(parent, BOTTOM)
    middle, top = level_at(s.middle) + parent, level_at(s.top) + owner
    real = node < level_at(s.middle)
    # The compiler moves no load past a store or a reduction, so for speed the loads come first.
    sums, peaks = tl.load(s.sums + node, real, 0.0), tl.load(s.peaks + node, real, -1)
    if LOWS:
        lows = tl.load(s.lows + node, real, HUGE)
        tl.store(s.lows + top, tl.min(lows))
        tl.store(s.lows + middle, tl.min(lows, 1))
    total, peak = tl.sum(sums), tl.max(peaks)
    sums, peaks = tl.sum(sums, 1), tl.max(peaks, 1)
    tl.store(s.sums + top, total)
    tl.store(s.peaks + top, peak)
    tl.store(s.sums + middle, sums)
    tl.store(s.peaks + middle, peaks)


@triton.jit
def _advance(s: Store, env: tl.tensor) -> None:
    """Add the rows that a write has stored to these lanes' counts and lengths."""
    real = env < decode_unspecialized(s.envs)
    taken = tl.load(s.taken + env, real, other=0)
    counts = tl.load(s.counts + env, real, other=0) + taken
    lengths = tl.minimum(
        tl.load(s.lengths + env, real, other=0) + taken, decode_unspecialized(s.slots)
    )
    tl.debug_barrier()
    tl.store(s.counts + env, counts, real)
    tl.store(s.lengths + env, lengths, real)
    tl.store(s.taken + env, 0, real)
