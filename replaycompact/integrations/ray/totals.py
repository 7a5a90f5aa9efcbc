"""The shards' statistics as one buffer's."""

from __future__ import annotations

from .ledger import Ledger
from .links import Link, Links

_LOSSES = ("restarts", "unreadable_checkpoints", "lost_rows", "lost_updates")
_SUMS = (
    *("size", "added", "evictions", "compactions", "compaction_seconds", "scratch_bytes"),
    *("dropped_updates", "nonfinite_updates", "unmeasured", "unsaved_rows", *_LOSSES),
)


def stats(links: Links, ledger: Ledger, capacity: int) -> dict[str, float]:
    calls = links.ask("stats", "stats", dict.fromkeys(links.up(), ()))
    answers = {link: (call.status, call.value) for link, call in calls.items() if call.status}
    shards = [answers[link][1] if link in answers else _of_dead(link, ledger) for link in links.all]
    numbers = {name: sum(shard.get(name, 0) for shard in shards) for name in _SUMS}
    numbers |= {"capacity": capacity, "fill": numbers["size"] / capacity}
    numbers["shards_down"] = len(links.all) - len(answers)

    filled = [(status.mass, own) for status, own in answers.values() if status.size]
    squares = sum(mass**2 / own["effective_sample_size"] for mass, own in filled)
    numbers["effective_sample_size"] = sum(m for m, _ in filled) ** 2 / squares if filled else 0
    for name, pick in (("priority_min", min), ("priority_max", max)):
        numbers[name] = pick((own[name] for _, own in filled), default=0)
    # Quantiles and ages do not add up, so they are given for each shard alone.
    for index, shard in enumerate(shards):
        numbers |= {f"shard{index}/{name}": n for name, n in shard.items() if name != "beta"}
    return numbers


def _of_dead(link: Link, ledger: Ledger) -> dict[str, float]:
    """What a shard will have lost when it is back."""
    tally, saved = ledger.tally(link.index), ledger.saved(link.index)
    rows = tally.rows - (saved.added if saved else 0)
    updates = tally.updates - (saved.applied if saved else 0)
    return dict(zip(_LOSSES, (tally.restarts, tally.unreadable, rows, updates), strict=True))
