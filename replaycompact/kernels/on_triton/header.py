"""A store's memory as one kernel argument, and the shared constants as kernels may read them."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from .. import state
from ..state import State
from .launch import cdiv, encode_unspecialized

UNMEASURED = tl.constexpr(state.UNMEASURED)
MAGNITUDE = tl.constexpr(state.MAGNITUDE)
INFINITY = tl.constexpr(state.INFINITY)
ONE = tl.constexpr(state.ONE)
POISONED = tl.constexpr(state.POISONED)
EMPTY = tl.constexpr(state.EMPTY)
NO_ERROR = tl.constexpr(state.NO_ERROR)
TINY = tl.constexpr(state.TINY)
HUGE = tl.constexpr(state.HUGE)

SEED = tl.constexpr(state.SEED)
SALT = tl.constexpr(state.SALT)
DRAWS = tl.constexpr(state.DRAWS)
DROPPED = tl.constexpr(state.DROPPED)
NONFINITE = tl.constexpr(state.NONFINITE)
OVERFLOWS = tl.constexpr(state.OVERFLOWS)
ALPHA = tl.constexpr(state.ALPHA)
EPS = tl.constexpr(state.EPS)
FLOOR = tl.constexpr(state.FLOOR)
BETA = tl.constexpr(state.BETA)
BY_ERROR = tl.constexpr(state.BY_ERROR)
BY_RANDOM = tl.constexpr(state.BY_RANDOM)

GOLDEN = tl.constexpr(state.GOLDEN % 2**64)
MIX_A = tl.constexpr(state.MIX_A % 2**64)
MIX_B = tl.constexpr(state.MIX_B % 2**64)
SHUFFLE_ROUNDS = tl.constexpr(state.SHUFFLE_ROUNDS)
LAP_TURN = tl.constexpr(state.LAP_TURN)


class Store(NamedTuple):
    """`State` inside a kernel, and the scratch that passes from one launch to the next."""

    envs: Any
    slots: Any
    keys: Any
    errors: Any
    masses: Any
    sums: Any
    peaks: Any
    lows: Any
    middle: Any  # where the tree's middle level begins in the three above
    top: Any  # and its top level
    index: Any
    counts: Any
    lengths: Any
    settled: Any
    counters: Any
    params: Any
    # The rest is int32, and all but `queue` is zero between calls.
    taken: Any  # for each env, the rows that a write has stored and not yet counted
    new_errors: Any  # for each row, the error that an update has not yet put in place
    queued: Any  # for each bottom node, whether it is in `queue`
    queue: Any  # for each top node, the bottom nodes beneath it whose leaves have changed
    queue_lengths: Any
    finished: Any  # the programs of a draw that have their rows


class Header(NamedTuple):
    """What a `Kernel` takes for a first parameter that is a `Store`."""

    tensors: Store  # to compile for
    addresses: tuple[int, ...]  # to launch with: about a tensor, Triton would query the driver


def header(state: State) -> Header:
    if state.prepared is None:
        s, (_, middle, top) = state, state.levels
        # A ring has no index, and a kernel cannot take a null pointer.
        index = s.errors if s.ring else s.index.view(torch.int32)
        beneath = s.fans[1] * s.fans[2]
        sizes = {
            "new_errors": len(s.errors),
            "queued": middle,
            "queue": cdiv(middle, beneath) * beneath,
            "queue_lengths": s.fans[3],
            "finished": 1,
        }
        store = Store._make([
            *encode_unspecialized(s.envs, s.slots),
            s.keys, s.errors, s.masses, s.sums, s.peaks, s.lows,
            *encode_unspecialized(middle, top),
            index, s.counts, s.lengths, s.settled, s.counters, s.params, s.taken,
            *[s.workspace.take(n, size, torch.int32, s.device, 0) for n, size in sizes.items()],
        ])  # fmt: skip
        addresses = [each if isinstance(each, int) else each.data_ptr() for each in store]
        state.prepared = Header(store, tuple(addresses))
    return state.prepared
