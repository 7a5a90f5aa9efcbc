"""The store's work before and after a compaction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import fading
from ..fading import Faded, Ranking
from ..state import BY_GIVEN, State
from .header import BY_ERROR, BY_RANDOM, EMPTY, MAGNITUDE, POISONED, SALT, UNMEASURED, Store, header
from .launch import Kernel, cdiv, decode_unspecialized
from .sample import random_word
from .tree import enqueue, refresh
from .update import bucket_of

_BLOCK = tl.constexpr(1024)
_POINT, _RATE_POINT = tl.constexpr(fading.POINT), tl.constexpr(fading.RATE_POINT)
_BY_GIVEN = tl.constexpr(BY_GIVEN)
_UNIT = tl.constexpr(2**fading.POINT)
_DOUBLE_SHIFT, _DOUBLE_BIAS = tl.constexpr(fading.DOUBLE_SHIFT), tl.constexpr(fading.DOUBLE_BIAS)
_LOG4, _LOG3, _LOG2, _LOG1, _LOG0 = map(tl.constexpr, fading.LOG_TERMS)


def rank(state: State, by: Ranking, recent: int, ranks: Tensor) -> None:
    mode, given = (BY_GIVEN, by) if isinstance(by, Tensor) else (by, None)
    mode, rate, oldest = mode if isinstance(mode, Faded) else (mode, 0, 0)
    lanes = 32 if state.envs >= 32 else 1
    grid = (cdiv(state.envs, lanes) * cdiv(state.slots, _BLOCK.value // lanes),)
    _rank(grid, state.device, header(state), given, recent, rate, oldest, ranks, mode, lanes)


def rebuild_index_and_tree(state: State) -> None:
    state.index.view(torch.int32)[: state.capacity].fill_(-1)
    grid = (cdiv(state.capacity, _BLOCK.value),)
    _rebuild(grid, state.device, header(state), state.index.data_ptr(), state.ring, state.fans)
    state.settled.copy_(state.counts)
    refresh(state, updated=state.capacity)


@triton.jit
def _log2(bits: tl.tensor) -> tl.tensor:
    mantissa = bits & (_UNIT - 1)
    series = (mantissa * _LOG4 >> _POINT) + _LOG3
    series = (series * mantissa >> _POINT) + _LOG2
    series = (series * mantissa >> _POINT) + _LOG1
    series = (series * mantissa >> _POINT) + _LOG0
    return bits + ((mantissa * (_UNIT - mantissa) >> _POINT) * series >> _POINT)


@Kernel
def _rank(
    s: Store,
    given: tl.tensor,
    recent: tl.int64,
    rate: tl.int64,
    oldest: tl.int64,
    ranks: tl.tensor,
    BY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # Rows are time-major and ranks are by lane, so this is a transpose, done in tiles.
    envs, slots, tile = (
        decode_unspecialized(s.envs),
        decode_unspecialized(s.slots),
        tl.program_id(0).to(tl.int64),
    )
    across = tl.cdiv(envs, LANES)
    env = (tile % across * LANES + tl.arange(0, LANES))[None, :]
    slot = (tile // across * (_BLOCK // LANES) + tl.arange(0, _BLOCK // LANES))[:, None]
    real, position, cell = (env < envs) & (slot < slots), slot * envs + env, env * slots + slot
    key = tl.load(s.keys + position, real, other=0)
    age = tl.load(s.counts + env, env < envs, other=0) - 1 - key // envs
    error = tl.load(s.errors + position, real, other=0)
    if BY == BY_ERROR:
        score = (error & MAGNITUDE).to(tl.int64)
    elif BY == BY_RANDOM:
        score = (random_word(tl.load(s.counters + SALT), key) >> 32).to(tl.int64) - 2**31
    else:
        score = tl.load(given + cell, real, other=0).to(tl.int64)
    # A branch at run time, so that a half-life needs no kernel of its own.
    if BY != _BY_GIVEN:  # noqa: SIM102, since only this one is decided as the kernel is compiled
        if rate != 0:
            if BY == BY_ERROR:
                score = _log2(score)
            else:
                bits = (2**31 - score).to(tl.float64).to(tl.int64, bitcast=True)
                score = MAGNITUDE - _log2((bits >> _DOUBLE_SHIFT) - _DOUBLE_BIAS)
            lost = tl.minimum(age, oldest) * rate >> _RATE_POINT
            score = tl.maximum(score - lost, -MAGNITUDE)
    score = tl.where(error == POISONED, UNMEASURED, score)  # the least int32
    score = tl.where(age < recent, MAGNITUDE, score)
    tl.store(ranks + cell, score << 32 | tl.maximum(2**32 - 1 - age, 0), real)


@Kernel
def _rebuild(s: Store, heads: tl.int64, RING: tl.constexpr, FANS: tl.constexpr) -> None:
    envs = decode_unspecialized(s.envs)
    capacity = envs * decode_unspecialized(s.slots)
    position = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    real, env = position < capacity, position % envs
    key, length = tl.load(s.keys + position, real, other=EMPTY), tl.load(s.lengths + env)
    if RING:
        live = key >= (tl.load(s.counts + env) - length) * envs
    else:
        live = real & (position // envs < length)
        # The order of a chain depends on timing, but what a search of it finds does not.
        # The heads come as an address: through a tensor, ROCm fails to compile the exchange.
        head = (heads + 4 * bucket_of(key, capacity)).to(tl.pointer_type(tl.int32))
        link = tl.atomic_xchg(head, position.to(tl.int32), live, sem="relaxed")
        tl.store(s.index + capacity + position, link, live)
    tl.debug_barrier()
    tl.store(s.keys + position, EMPTY, real & ~live)
    tl.store(s.errors + position, EMPTY, real & ~live)
    tl.store(s.masses + position, 0.0, real & ~live)
    first = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK // FANS[0]) * FANS[0]
    enqueue(s, first, first < capacity, FANS)
