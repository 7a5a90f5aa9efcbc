"""One launch that moves the raw bytes of every field."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import triton.language as tl

from ..spans import Plan, Span
from .launch import Kernel, cdiv, decode_unspecialized, encode_unspecialized
from .rows import ROWS, copy_rows, stripes_for


def move(plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
    widest, fields = _describe(tuple([span[:5] for span in spans]), tuple(exchange))
    tiles = cdiv(plan.envs * plan.most, ROWS)
    pairs = plan.pairs, plan.counts, plan.envs, plan.pitch, plan.most
    _move((tiles, stripes_for(tiles, widest)), plan.pairs.device, *pairs, *fields, ROWS)


@lru_cache(maxsize=64)
def _describe(
    unowned: tuple[tuple[Any, ...], ...], exchange: tuple[bool, ...]
) -> tuple[int, tuple[Any, ...]]:
    """The bytes in the widest row, and the kernel's arguments for these spans."""
    spans = [Span._make((*span, None)) for span in unowned]
    places = tuple([encode_unspecialized(*span[:3]) for span in spans])
    shapes = tuple([(s.row_bytes, s.alignment, e) for s, e in zip(spans, exchange, strict=True)])
    # Triton 3.6 can index no deeper tuple, and can pass none of these on but the whole.
    runs = tuple([(span.run, *chain(*span.inner)) for span in spans])
    return max(shapes)[0], (places, shapes, runs)


@Kernel
def _move(
    pairs: tl.tensor,
    counts: tl.tensor,
    envs: tl.int64,
    pitch: tl.int64,
    most: tl.int64,
    places: tl.tuple,
    SHAPES: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Tiles run across lanes, so lanes of a few slots fill them as well as long ones do.
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    env, pair = number // most, number % most
    live = pair < tl.load(counts + env, env < envs, other=0)
    if tl.max(live.to(tl.int32)) > 0:
        hole = tl.load(pairs + 2 * env * pitch + pair, live, other=0).to(tl.int64)
        mover = tl.load(pairs + (2 * env + 1) * pitch + pair, live, other=0).to(tl.int64)
        for f in tl.static_range(len(SHAPES)):
            lane = decode_unspecialized(places[f][0]) + env * decode_unspecialized(places[f][1])
            stride = decode_unspecialized(places[f][2])
            to, source = lane + hole * stride, lane + mover * stride
            copy_rows(to, source, live, SHAPES[f][0], SHAPES[f][1], SHAPES[f][2], RUNS, f)
