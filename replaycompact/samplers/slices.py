"""`Slices`: consecutive steps from any offset, out of rows that are each stored once."""

from __future__ import annotations

from collections.abc import Iterable

from ..base import checks
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..core import serving, transitions
from .base import StretchSampler


class Slices(StretchSampler):
    """Batches whose every field is `[batch, length, ...]`: consecutive steps of one env.

    A row is drawn by priority, and then one of the whole slices that contain it, uniformly, so a
    terminal reward's priority counts as any other's does. Rows near a stretch's ends lie in fewer
    slices, so even with equal priorities the first and last slices are likelier than the rest.
    Every valid step has the drawn row's weight.

    Where the stretch is shorter than `length`, the slice is all of it. The steps after it are
    zeros, with weight 0 and key -1, and are not `valid`.

    Each step is stored once, however many slices contain it. With `SharedFrames(stack=1)`, so is
    the observation that two steps share.

    Args:
        across_episodes: Let a slice go on past an episode's end, though never past an evicted row.
        pad: Start each slice at the drawn row, however few steps follow it.
        fields: The fields to gather, as for `buffer.get`. The rest are None.
    """

    _ARGUMENTS = "length", "across_episodes", "pad", "fields"

    def __init__(
        self,
        buffer: ReplayBuffer,
        length: int,
        across_episodes: bool = False,
        pad: bool = False,
        fields: Iterable[str] | None = None,
    ) -> None:
        self._length = checks.integer("length", length, 1, 2**30)
        for name, value in (("across_episodes", across_episodes), ("pad", pad)):
            if value not in (False, True):
                raise TypeError(f"{name} is {value!r}. Pass True or False.")
        self._across_episodes, self._pad = bool(across_episodes), bool(pad)
        self._fields = serving.chosen(transitions.UNKNOWN, fields)
        super().__init__(buffer, self._length)
        why = ", which is what each env holds"
        checks.integer("length", length, 1, buffer.capacity // buffer.num_envs, why)

    @property
    def length(self) -> int:
        return self._length

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw `batch_size` slices. `beta` takes the place of the buffer's for this call."""
        store, length = self._store, self._length
        with store.lock:
            form = self._prepare(batch_size, length, self._fields, length)
            arrays, (columns, weight, key) = form.empty(), form.keys_only()
            store.sample(columns, weight, key, beta)
            self._kernels.fill_slices(store, weight, key, self._across_episodes, self._pad, arrays)
        return form.batch(form.served(arrays, self._buffer.sample_device))
