"""`Prefetcher`: batches drawn, and carried to their device, ahead of need."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..base import checks
from ..base.checks import FixedSettings
from ..base.versions import Self
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..core import serving
from ..core.buffer import intake_of
from ..samplers.mix import buffers_of, check_source, require_rows
from .transfer import Streams, Transfer
from .worker import Worker


class Prefetcher(FixedSettings):
    """An endless iterator of `buffer.sample(batch_size)`, drawn on its own thread.

    Drawing starts with the first batch that you ask for. Each batch is yours to keep. Use it in a
    `with` block, or `close` it.

    Args:
        buffer: A buffer, or any sampler.
        depth: The batches drawn ahead, and so the most updates by which a batch's draw is stale.
    """

    _ARGUMENTS = "buffer", "batch_size", "depth"

    def __init__(self, buffer: Any, batch_size: int, *, depth: int = 2) -> None:
        check_source("buffer", buffer)
        size = checks.integer("batch_size", batch_size, 1, 2**30)
        depth = checks.integer("depth", depth, 1, 2**20)
        self._draws = _Draws(buffer, size)
        # One more than `depth`, for the batch that is being handed over.
        self._worker, self._taken = Worker(self, depth + 1), 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        worker, draws = self._worker, self._draws
        with worker.lock:
            worker.check()
            if not worker.sent:
                # Refuse an empty buffer here, since an error on the thread would end it.
                require_rows(draws.source)
            while worker.sent < self._taken + worker.depth:
                worker.submit(partial(draws.draw, worker.sent))
            worker.wait(self._taken + 1)
            batch = draws.ready[self._taken]
            self._taken += 1
            del draws.ready[self._taken - 1]
            return batch

    def flush(self) -> None:
        """Finish the draws under way and discard them, so that the next batch is drawn afresh."""
        with self._worker.lock:
            self._worker.wait(self._worker.sent)
            self._taken = self._worker.sent
            self._draws.ready.clear()

    def close(self) -> None:
        """Finish the draws under way and end the thread. It can be called again."""
        self._worker.close()
        self._draws.ready.clear()
        self._draws.transfers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Prefetcher cannot be copied. Pickle its buffer, and make a new one.")


class _Draws:
    """The thread's side. It holds no `Prefetcher`, so that a forgotten one can be collected."""

    def __init__(self, source: Any, size: int) -> None:
        self.source, self._size = source, size
        used = [d for buffer in buffers_of(source) for d in (buffer.device, buffer.sample_device)]
        if not used and torch.cuda.is_initialized():  # a sampler of the user's own
            used = [torch.device("cuda", torch.cuda.current_device())]
        self._devices, self._streams = list(dict.fromkeys(used)), Streams(*used)
        self.transfers: dict[torch.device, Transfer] = {}
        self.ready: dict[int, Batch] = {}

    def draw(self, number: int) -> None:
        source = self.source
        if isinstance(source, ReplayBuffer) and (served := source.sample_device) != source.device:
            with self._streams.home(source.device):
                self.ready[number] = self._carried(served)
            return
        with ExitStack() as stack:
            for device in self._devices:
                stack.enter_context(self._streams.home(device))
            self.ready[number] = source.sample(self._size)

    def _carried(self, served: torch.device) -> Batch:
        """A batch that is drawn into one block, and crosses to its device in one copy."""
        store, size = intake_of(self.source).store, self._size
        if served not in self.transfers:
            self.transfers[served] = Transfer(store.device, served, self._streams)
        transfer = self.transfers[served]
        with store.lock:  # or another thread could load rows of another layout meanwhile
            layout = store.require_rows().served
            forms = [(column.stored, (size, *column.shape)) for column in layout.columns]
            *columns, weight, key = transfer.begin(
                (*forms, (torch.float32, (size,)), (torch.int64, (size,)))
            )
            store.sample(columns, weight, key, None)
        transfer.filled()
        with transfer.delivered() as arrays:
            return serving.batch_of(Batch, layout, [array.clone() for array in arrays], served)
