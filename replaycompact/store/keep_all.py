"""What `KeepAll` asks of a store: to refuse whatever would evict, and be left as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from torch import Tensor

from ..base import devices
from ..kernels.state import State, Write

if TYPE_CHECKING:
    from .rows import RowStore


class FullError(ValueError):
    """A call would have had to evict."""


def full(state: State) -> FullError:
    return FullError(
        f"This does not fit: capacity is {state.capacity:,}, which is {state.slots:,} rows for "
        "each env, and KeepAll() evicts none. Call resize with a larger capacity first."
    )


def require_room(state: State, write: Write) -> None:
    """Refuse steps, whose `order` is a mask, unless they all fit. On a GPU, this waits."""
    taken = (write.steps or 0) if write.order is None else write.order.sum(1)
    if int((state.lengths + taken).max()) > state.slots:
        raise full(state)


def refuse_cut(state: State, slots: int, argument: str, value: int) -> None:
    if (longest := int(state.lengths.max())) > slots:
        raise FullError(
            f"{argument} is {value:,}, but an env has {longest:,} rows, and KeepAll() evicts none. "
            f"Pass at least {longest * state.envs:,}, or empty the buffer with compact(0)."
        )


def all_or_nothing(
    store: RowStore, write: Callable[[], None], steps: int, held: Callable[[], Iterable[Tensor]]
) -> None:
    """Run a `write` of that many steps through a codec or a collector, or undo it if it overflows.

    How many rows and frames the steps make depends on what they hold, so it takes a trial to tell.
    No row moves meanwhile, so going back needs only the lanes' lengths. Hold the lock.

    Args:
        held: Gives all the memory of the collector, if there is one.
    """
    state, codec = store.state, store.codec
    store.longest_run()  # stores the rows that an earlier call left deferred
    if (steps <= store.fill.room and (codec is None or steps <= 1)) or devices.capturing(
        state.device
    ):
        return write()
    before = [(t, t.clone()) for t in (state.counts, state.lengths, state.counters, *held())]

    def undo() -> None:
        for tensor, saved in before:
            tensor.copy_(saved)
        if codec:
            codec.undo_trial()
        store.take_back()

    try:
        if codec:
            codec.begin_trial(store)
        write()
    except FullError as error:
        store.journal.finish(undo)
        # Anew, since a collector has noted on the first that its step was taken.
        raise FullError(str(error)) from None
    finally:
        if codec:
            codec.end_trial()
