"""`Fill` against every short history of two tiny lanes."""

import copy
import itertools

import pytest

from replaycompact.store.fill import Fill

SLOTS = 3


def successors(fill, lanes, replays):
    """Each thing that can happen next. `replays` are the reserved steps that may still come."""
    for taken in itertools.product((0, 1), repeat=2):
        for masked in {True, taken != (1, 1)}:
            new, after = copy.copy(fill), tuple(map(sum, zip(lanes, taken, strict=True)))
            fits = new.book(1, masked, lambda after=after: max(after))
            assert fits == (max(after) <= SLOTS), "it evicts only when a lane is really full"
            if fits:
                yield new, after, max(replays - 1, 0)
    for keep in range(SLOTS):
        (new := copy.copy(fill)).cut_to(keep)
        yield new, tuple(min(rows, keep) for rows in lanes), replays
    for steps in range(SLOTS + 1):
        fits = (new := copy.copy(fill)).reserve(steps, lambda: max(lanes))
        assert fits == (max(lanes) + steps <= SLOTS)
        yield new, lanes, steps * fits
    if replays and max(lanes) < SLOTS:
        yield fill, (lanes[0] + 1, lanes[1] + 1), replays - 1
    (new := copy.copy(fill)).doubt()
    yield new, (0, lanes[1]), replays
    (new := copy.copy(fill)).forget()
    yield new, (SLOTS, lanes[1]), 0


def test_every_reachable_count_bounds_the_lanes_and_refuses_only_what_does_not_fit():
    waiting, seen = [(Fill(SLOTS, ring=False), (0, 0), 0)], set()
    while waiting:
        fill, lanes, replays = state = waiting.pop()
        if (name := (*vars(fill).values(), lanes, replays)) not in seen:
            seen.add(name)
            assert max(lanes) <= fill.most
            assert not fill.exact or max(lanes) == fill.most
            waiting += successors(*state)
    assert len(seen) > 100


@pytest.mark.parametrize("ring", [False, True])
def test_the_device_is_not_asked_while_there_is_room(ring):
    fill = Fill(SLOTS, ring=ring)
    assert all(fill.book(1, True, pytest.fail) for _ in range(SLOTS + ring))


def test_rows_that_are_held_back_keep_their_room_through_a_compaction():
    fill = Fill(8, ring=False, rows_held=2)
    fill.count_held(8)
    fill.cut_to(4)
    assert fill.room == 2
