"""Finding each lane's threshold, and pairing holes with movers.

A short lane is one program's work. It reads the scores once, and searches them in its registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..spans import Plan, Scores
from ..workspace import Workspace
from .launch import Kernel, encode_unspecialized, power_of_two
from .long_lanes import select_long
from .scores import block_of, list_moves, load_scores, marks, open_lane

SHORT_LANE = 16384  # slots
_ONES = tl.constexpr(2**32 - 1)


def select(scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace) -> Plan:
    plan, span = Plan.empty(scores, keep, workspace), scores.span
    form = span.run, scores.signed, scores.infinity, scores.magnitude, span.slot_stride == span.run
    lanes = encode_unspecialized(*span[:3], scores.slots), lengths, form
    if scores.slots > SHORT_LANE:
        select_long(scores, lanes, keep, plan, workspace)
    else:
        block = max(power_of_two(scores.slots), 256)
        pairing = keep, plan.pairs, plan.counts, plan.pitch
        warps = min(max(block // 512, 1), 16)
        _whole_lane((scores.envs,), scores.device, *lanes, *pairing, block, warps, warps=warps)
    return plan


@triton.jit
def _split(
    words: tl.tensor, running: tl.tensor, need: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bisect for the threshold of the `need` largest `running` words, with one sum to a step.

    Returns which words are above it, which are on it, and how many of those are needed.
    """
    words = tl.where(running, words, 0)
    low, high = tl.min(tl.where(running, words, _ONES)), tl.max(words)
    # The threshold lies in [low, high]. These count the words from `low` up, and those past `high`.
    from_low, past_high = tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    while (low < high) & (past_high < need):
        middle = high - (high - low) // 2
        count = tl.sum((words >= middle).to(tl.int32))
        empty_half = (count == from_low) | (count == past_high)
        if count > need:
            low, from_low = middle, count
        else:
            high, past_high = middle - 1, count
        if empty_half:
            # Skip to the words that are left. Among ties, halving would go on to the last bit.
            low = tl.min(tl.where(running & (words >= low), words, _ONES))
            high = tl.max(tl.where(words <= high, words, 0))
    return words > high, running & (words == high), need - past_high


@Kernel
def _whole_lane(
    place: tl.tuple,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    keep: tl.int32,
    pairs: tl.tensor,
    counts: tl.tensor,
    pitch: tl.int32,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64)
    lane, length = open_lane(place, lengths, env)
    moves = tl.zeros((), tl.int32)
    if length > keep:
        slot = block_of(BLOCK, WARPS)
        live = slot < length.to(tl.int32)
        value = load_scores(lane, slot, live, FORM)
        if FORM[0] == 8:
            # A GPU compares 32 bits at a time, and the lower half only ever breaks ties.
            surely, tied, ties = _split((value >> 32).to(tl.uint32), live, keep)
            above, tied, ties = _split(value.to(tl.uint32), tied, ties)
            above |= surely
        else:
            above, tied, ties = _split(value, live, keep)
        mark = marks(above, tied)
        front = tl.sum(tl.where(slot < keep, mark, 0))
        stay = (front & 0xFFFF) + tl.minimum(front >> 16, ties)
        list_moves(slot, live, mark, (0, 0), ties, stay, keep, pairs + 2 * env * pitch, pitch)
        moves = keep - stay
    tl.store(counts + env, moves)
