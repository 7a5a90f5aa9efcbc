"""Compiling a store's kernels by rehearsing its calls.

They are specialized on its sizes and fields. So the real launchers are called on a twin of the
store on the meta device, which has no memory. There a `Kernel` compiles instead of launching.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from ...base import devices
from .. import Row
from ..spans import Scores, Span
from ..state import BY_ERROR, BY_RANDOM, State
from . import launch
from .move import move
from .rank import rank, rebuild_index_and_tree
from .sample import gather, sample
from .select import select
from .update import find, update

_META = torch.device("meta")


def warm_up(state: State, row: Row, packages: Collection[str], runs: bool) -> None:
    """The kernels that write are left out: they depend on the arguments of each `add`."""
    if state.device.type == "cuda" and not devices.capturing(state.device):
        launch.announced = False
        with torch.cuda.device(state.device):
            rehearse(state, row)


def rehearse(real: State, row: Row) -> None:
    state = State(real.envs, real.slots, real.fans, _META, ring=real.ring, by_buffer=real.by_buffer)
    state.set_rows(*row, _empty((state.capacity + 1) * row[1], torch.uint8))
    # Small and large updates refresh the tree differently.
    for size in (1, 2**30):
        update(state, _empty(size, torch.int64), _empty(size, torch.float32))
    find(state, _empty(1, torch.int64))
    columns = [_empty(width, torch.uint8) for _, width in state.columns]
    sample(state, columns, _empty(1, torch.float32), _empty(1, torch.int64), -1.0)
    gather(state, _empty(1, torch.int64), columns, _empty(1, torch.float32), _empty(1, torch.int64))
    if not state.ring and state.slots > 1:
        _evict(state)
    rebuild_index_and_tree(state)


def _evict(state: State) -> None:
    envs, slots = state.envs, state.slots
    ranks = state.index.view(envs, slots)
    for by in (BY_ERROR, BY_RANDOM, _empty(state.capacity, torch.int32)):
        rank(state, by, 0, ranks)
    scores = Scores(Span.of(ranks), envs, slots, _META, signed=True, infinity=0)
    plan = select(scores, 1, state.lengths, state.workspace)
    spans = [
        Span(0, size, size * envs, size, (), array) for array, size in state.per_row().values()
    ]
    move(plan, spans, [False] * len(spans))


def _empty(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device=_META)
