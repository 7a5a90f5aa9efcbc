"""The tree of sums, peaks and lows. Whoever changes a leaf marks its parent dirty."""

import triton
import triton.language as tl

from ..state import State
from .constants import ALPHA, EPS, FLOOR, HUGE, MAGNITUDE, TINY
from .header import Store, header
from .launch import Kernel, reveal

_TILE = 4096  # leaves that a program reduces at once


def refresh(state: State, *, advance: bool) -> None:
    """Recompute the dirty nodes and their parents. With `advance`, count the rows just taken."""
    leaf, middle, _ = state.fans
    grid = (state.levels[1] // middle,)
    step = min(middle, _TILE // leaf)
    _refresh(grid, state.device, header(state), leaf, middle, step, advance)


@triton.jit
def mass_of(s: Store, bits: tl.tensor) -> tl.tensor:
    error = (bits & MAGNITUDE).to(tl.float32, bitcast=True).to(tl.float64)
    base = tl.maximum(error, tl.load(s.law + FLOOR)) + tl.load(s.law + EPS)
    alpha = tl.load(s.law + ALPHA)
    mass = tl.exp(alpha * tl.log(tl.where(base > 0, base, 1.0)))
    mass = tl.where(base > 0, mass, tl.where(alpha == 0, 1.0, 0.0))
    return tl.minimum(tl.maximum(mass, TINY), HUGE).to(tl.float32)


@Kernel
def _refresh(
    s: Store,
    LEAF: tl.constexpr,
    MIDDLE: tl.constexpr,
    STEP: tl.constexpr,
    ADVANCE: tl.constexpr,
) -> None:
    # A program owns one top node and all beneath it, so both levels fit in one launch.
    owner = tl.program_id(0).to(tl.int64)
    children = owner * MIDDLE + tl.arange(0, MIDDLE)
    if tl.max(tl.load(s.dirty + children).to(tl.int32)) > 0:
        for start in range(0, MIDDLE, STEP):
            node = owner * MIDDLE + start + tl.arange(0, STEP)
            stale = tl.load(s.dirty + node) != 0
            leaves = node[:, None] * LEAF + tl.arange(0, LEAF)[None, :]
            masses = tl.load(s.masses + leaves, stale[:, None], other=0.0)
            errors = tl.load(s.errors + leaves, stale[:, None], other=0)
            tl.store(s.sums + node, tl.sum(masses.to(tl.float64), 1), stale)
            tl.store(s.peaks + node, tl.max(errors, 1), stale)
            tl.store(s.lows + node, tl.min(tl.where(masses > TINY, masses, HUGE), 1), stale)
        tl.debug_barrier()
        tl.store(s.dirty + children, 0)
        top = reveal(s.top) + owner
        tl.store(s.sums + top, tl.sum(tl.load(s.sums + children)))
        tl.store(s.peaks + top, tl.max(tl.load(s.peaks + children)))
        tl.store(s.lows + top, tl.min(tl.load(s.lows + children)))
    if ADVANCE:
        envs, first = reveal(s.envs), owner * 256
        while first < envs:
            env = first + tl.arange(0, 256)
            real = env < envs
            taken = tl.load(s.taken + env, real, other=0)
            counts = tl.load(s.counts + env, real, other=0) + taken
            lengths = tl.minimum(tl.load(s.lengths + env, real, other=0) + taken, reveal(s.slots))
            tl.debug_barrier()
            tl.store(s.counts + env, counts, real)
            tl.store(s.lengths + env, lengths, real)
            tl.store(s.taken + env, 0, real)
            first += tl.num_programs(0).to(tl.int64) * 256
