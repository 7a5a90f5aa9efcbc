"""`Mix`: batches that take a share of their rows from each of several sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields as fields_of
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..base import checks, inputs, nest
from ..base.checks import FixedSettings
from ..base.devices import moved
from ..batch import cat
from ..core.buffer import BaseBuffer, intake_of
from ..store import RowStore
from .base import StretchSampler, load_kernels
from .stretches import kernels_for

# A mixed key is its source's key, with the source's number from 1 in the bits above. A buffer's
# keys count its steps, so they never reach those bits. Those of a user's own sampler may, as when
# it wraps a Mix, and then their high bits move up to make room for the number.
_BUFFER_KEY_BITS = 48
_ROW = 2**24  # shares of a batch are counted in integers, with this many to a row


class Mix(FixedSettings):
    """Draw a share of each batch from each source, and shuffle them together.

    A share that is no whole number of rows is rounded at random, so that it is right on average.
    Rows keep their source's weights. Until a source has rows, the others fill in. A batch's keys
    lead `update_priorities`, `get` and `update` to the right source, and mean nothing elsewhere.

    Sharded buffers are refused. A sampler of your own may be a source, and may wrap another `Mix`.
    Its keys must leave a few of their 63 bits free for the source's number. A key that does not is
    refused, or on a GPU, where it cannot be checked, becomes -1.

    Args:
        sources: Buffers or samplers whose batches have the same fields, shapes and device.
        shares: One number for each, taken in proportion. By default they are equal.
    """

    def __init__(self, sources: Iterable[Any], shares: Iterable[float] | None = None) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise TypeError(f"sources is {sources!r}. Pass a list of buffers or samplers.")
        for i, source in enumerate(sources):
            check_source(f"sources[{i}]", source)
        self._sources = tuple(sources)
        self.shares = [1] * len(sources) if shares is None else shares
        inner = [source.key_bits for source in sources if isinstance(source, Mix)]
        self._shift: int = max(inner, default=_BUFFER_KEY_BITS)
        self._wide = tuple(map(_has_own_sampler, sources))
        if self.key_bits > 63:
            raise ValueError(
                f"sources are too many, or nested too deeply: keys would need {self.key_bits} "
                "bits. Pass them all to one Mix."
            )
        for buffer in buffers_of(self):
            load_kernels(intake_of(buffer).store)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Mix.__init__(self, state["_sources"], state["_shares"])
        vars(self).update(state)

    @property
    def sources(self) -> tuple[Any, ...]:
        return self._sources

    @property
    def key_bits(self) -> int:
        """How many low bits its keys use, unless a sampler of the user's own needs more."""
        return self._shift + len(self._sources).bit_length()

    @property
    def shares(self) -> tuple[float, ...]:
        """They sum to 1. Assign to it to anneal."""
        return self._shares

    @shares.setter
    def shares(self, value: Iterable[float]) -> None:
        count = len(self._sources)
        given = list(value) if isinstance(value, Iterable) else []
        shares = [checks.real(f"shares[{i}]", share, 0) for i, share in enumerate(given)]
        if len(shares) != count or not any(shares):
            raise ValueError(
                f"shares is {value!r}. Pass a number for each of the {count} sources, not all 0."
            )
        self._shares = tuple(share / sum(shares) for share in shares)

    def sample(self, batch_size: int, *, beta: float | None = None) -> Any:
        """Draw each source's share, shuffled together. The batch's keys are the mix's own."""
        size = checks.integer("batch_size", batch_size, 1, 2**30)
        live = live_shares(self)
        if not live:
            raise ValueError(_EMPTY)
        # The sources' shares lie end to end, and rows are taken at even steps from a random start.
        # Only the device knows that start, so each source draws the most that it could be asked.
        totals = [0.0, *accumulate(live.values())]
        edges = [round(total / totals[-1] * size * _ROW) for total in totals]
        parts, starts, first = [], [], None
        for number, (low, high) in zip(live, pairwise(edges), strict=True):
            if high > low:
                part = self._sources[number].sample(-((low - high) // _ROW), beta=beta)
                part.key = self._tagged(part.key, number)
                parts.append(part)
                starts.append(low)
                first = self._sources[number] if first is None else first
        joined = _cat(parts)

        words = self._random_words(first, size + 1)
        points = words[1:].argsort() * _ROW + (words[0] & (_ROW - 1))
        rows, offset = points // _ROW, 0
        for earlier, start in zip(parts, starts[1:], strict=False):
            offset += len(earlier)
            rows = torch.where(points >= start, offset + (points - start) // _ROW, rows)
        rows = moved(rows, joined.key.device)
        return _combine(lambda values: values.index_select(0, rows), joined)

    def _random_words(self, source: Any, count: int) -> Tensor:
        """From the counter of a buffer that `source` has just drawn from."""
        while isinstance(source, Mix):
            source = source.sources[next(iter(live_shares(source)), 0)]
        for buffer in buffers_of(source):
            store: RowStore = intake_of(buffer).store
            with store.lock:
                # A Mix inside this one has fewer key bits, and so other words.
                return kernels_for(store).random_words(store, count, self.key_bits)
        return torch.randint(
            2**62, (count,), device="cpu"
        )  # a sampler of the user's has no counter

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Pass each TD error to the source that its key came from."""
        for _, source, own in self._routed(keys):
            source.update_priorities(own, td_error)

    def get(self, keys: Any, fields: Any = None) -> Any:
        """The rows as their sources store them."""
        found = None
        for number, source, own in self._routed(keys):
            rows = source.get(own, fields=fields)
            rows.key = self._tagged(rows.key, number)
            found = rows if found is None else _overlay(found, rows)
        if found is None:
            raise ValueError("No source has been written to, so there is nothing to get.")
        return found

    def update(self, keys: Any, **values: Any) -> None:
        """Rewrite fields, as `ReplayBuffer.update` does, in the source of each key."""
        routed = self._routed(keys)
        # Let the later sources refuse these values before the first has changed anything.
        for _, source, own in routed[1:]:
            source.update(torch.full_like(own, -1), **values)
        for _, source, own in routed:
            source.update(own, **values)

    def _tagged(self, keys: Tensor, number: int) -> Tensor:
        tag, bits = (number + 1) << self._shift, self.key_bits
        if not self._wide[number]:
            return keys | tag  # -1 has every bit set already
        high = keys >> self._shift
        fits = (high >> (63 - bits)) == 0
        if keys.is_cpu and (lost := ~fits & (keys != -1)).any():
            raise ValueError(
                f"sources[{number}] gave the key {int(keys[lost][0])}, which leaves no room for "
                f"the source's number. Give it keys from 0 to 2**{63 - bits + self._shift} - 1, "
                "or if it wraps a Mix, pass all the sources to one Mix."
            )
        return torch.where(fits, (high << bits) | tag | (keys & ((1 << self._shift) - 1)), -1)

    def _routed(self, keys: Any) -> list[tuple[int, Any, Tensor]]:
        """Each source that has ever had rows, with its own keys, and -1 in place of the rest."""
        keys = inputs.as_tensor("keys", keys)
        if keys.dtype != torch.int64 and keys.numel():
            raise TypeError(f"keys has dtype {keys.dtype}. Pass the int64 of batch.key.")
        keys = keys.long()
        tags, own = keys >> self._shift, keys & ((1 << self._shift) - 1)
        if any(self._wide):
            high = keys >> self.key_bits
            bare = tags & ((1 << (self.key_bits - self._shift)) - 1)
            own |= high << self._shift
            for number, wide in enumerate(self._wide):
                if wide:
                    tags = torch.where(bare == number + 1, bare, tags)
        # Values are checked on the host only, since reading them from a GPU would wait for it.
        if keys.is_cpu and (foreign := (tags == 0) | (tags > len(self._sources))).any():
            raise ValueError(
                f"keys holds {int(keys[foreign][0])}, which is no key of this Mix. Pass the keys "
                "of its own batches, and give a source's keys to that source."
            )
        return [
            (number, source, torch.where(tags == number + 1, own, -1))
            for number, source in enumerate(self._sources)
            if _was_written(source)
        ]


_EMPTY = "Every source that has a share is empty, so there is nothing to sample. Add rows first."


def check_source(name: str, source: Any) -> None:
    if hasattr(type(source), "num_shards"):
        raise TypeError(
            f"{name} is a {type(source).__name__}, whose keys and draws belong to its shards. "
            "Sample it directly, or pass an rc.ReplayBuffer."
        )
    calls = [getattr(source, call, None) for call in ("sample", "update_priorities")]
    if isinstance(source, type) or not all(map(callable, calls)):
        raise TypeError(
            f"{name} is {source!r}. Pass an rc.ReplayBuffer, or a sampler such as rc.Slices."
        )


def buffers_of(source: Any) -> list[BaseBuffer[Any, Any]]:
    """The buffers that a source draws from, as far as is known: none for a user's own sampler."""
    if isinstance(source, Mix):
        return [buffer for inner in source.sources for buffer in buffers_of(inner)]
    if isinstance(source, StretchSampler):
        return [source.buffer]
    return [source] if isinstance(source, BaseBuffer) else []


def live_shares(mix: Mix) -> dict[int, float]:
    """By their numbers, the shares of the sources that can be drawn from."""
    pairs = enumerate(zip(mix.sources, mix.shares, strict=True))
    return {number: share for number, (source, share) in pairs if share and _has_rows(source)}


def require_rows(source: Any) -> None:
    """Raise what `source.sample` would if it is empty, without a draw."""
    if isinstance(source, Mix):
        if not live_shares(source):
            raise ValueError(_EMPTY)
    else:
        for buffer in buffers_of(source):
            intake_of(buffer).store.require_rows()


def _has_own_sampler(source: Any) -> bool:
    if isinstance(source, Mix):
        return any(map(_has_own_sampler, source.sources))
    return not buffers_of(source)


def _was_written(source: Any) -> bool:
    if isinstance(source, Mix):
        return any(map(_was_written, source.sources))
    return all(intake_of(buffer).store.steps_written for buffer in buffers_of(source))


def _has_rows(source: Any) -> bool:
    if not _was_written(source):  # which the host knows without asking a GPU
        return False
    try:
        require_rows(source)
    except ValueError:
        return False
    return True


def _cat(parts: Sequence[Any]) -> Any:
    try:
        return cat(parts)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The sources' batches cannot be mixed: {error}") from error


def _overlay(below: Any, above: Any) -> Any:
    """The valid rows of `above`, and elsewhere those of `below`."""
    valid = above.key >= 0

    def choose(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(valid.view(valid.shape + (1,) * (new.ndim - valid.ndim)), new, old)

    return _combine(choose, below, above)


def _combine(function: Callable[..., Tensor], *batches: Any) -> Any:
    """The batch that `function` makes from each array of these batches."""
    result: dict[str, Any] = {"key": function(*[batch.key for batch in batches])}
    for name in [field.name for field in fields_of(batches[0]) if field.name != "key"]:
        values = [getattr(batch, name) for batch in batches]
        if values[0] is None or isinstance(values[0], Tensor):
            result[name] = None if values[0] is None else function(*values)
        else:
            spec = nest.spec_of(name, values[0])
            leaves = map(function, *[nest.flatten(spec, name, value) for value in values])
            result[name] = nest.unflatten(spec, leaves, result["key"].shape)
    return type(batches[0])(**result)
