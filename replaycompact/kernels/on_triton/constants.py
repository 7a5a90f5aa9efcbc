"""The shared constants, in the only form that a kernel may read a global."""

import triton.language as tl

from .. import state

UNMEASURED = tl.constexpr(state.UNMEASURED)
MAGNITUDE = tl.constexpr(state.MAGNITUDE)
INFINITY = tl.constexpr(state.INFINITY)
ONE = tl.constexpr(state.ONE)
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
