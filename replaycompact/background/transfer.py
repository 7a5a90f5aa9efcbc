"""Memory that carries one call's arrays from one thread and device to another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..base.devices import zeros

Forms = tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # each array's dtype and shape

_KEPT_FORMS = 8  # for which the views of the blocks are remembered


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    # A new thread starts on GPU 0, and restoring its stream there would make a context on it.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Streams:
    """For each GPU, the *home* stream that the buffer's work is on, and a *side* one for copies."""

    def __init__(self, *used: torch.device) -> None:
        self._home = {d: torch.cuda.current_stream(d) for d in used if d.type == "cuda"}
        self._side: dict[torch.device, torch.cuda.Stream] = {}

    def home(self, device: torch.device) -> AbstractContextManager[Any]:
        # The buffer's lock orders launches only, so its kernels must all share one stream.
        return _on(self._home[device]) if device in self._home else nullcontext()

    def side(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._side:
            self._side[device] = torch.cuda.Stream(device)
        return self._side[device]


class Transfer:
    """A block of memory on the source device and one on the target, or one if they are the same.

    Call `begin`, fill its arrays and call `filled`. Any thread can then read them in `delivered`.
    The blocks grow to fit the largest call.
    """

    def __init__(self, source: torch.device, target: torch.device, streams: Streams) -> None:
        self._source, self._target, self._streams = source, target, streams
        gpus = [device for device in (source, target) if device.type == "cuda"]
        self._gpu = gpus[0] if gpus else None
        self._blocks: list[Tensor] = []
        self._views: dict[Forms, tuple[list[Tensor], list[Tensor], int]] = {}
        self._filled: torch.cuda.Event | None = None  # the source's arrays are written
        self._used: torch.cuda.Event | None = None  # the target's may be written again

    def begin(self, forms: Forms) -> list[Tensor]:
        """Arrays on the source device, to fill on the current stream before calling `filled`."""
        if (views := self._views.get(forms)) is None:
            views = self._lay_out(forms)
        self._at_source, self._at_target, self._size = views
        if self._used is not None and self._source == self._target:
            torch.cuda.current_stream(self._source).wait_event(self._used)
        return self._at_source

    def filled(self) -> None:
        if self._source.type == "cuda":
            self._filled = torch.cuda.current_stream(self._source).record_event()

    @contextmanager
    def delivered(self) -> Iterator[list[Tensor]]:
        """The arrays on the target device, with its home stream current. This waits for a copy."""
        if self._source != self._target:
            self._carry()
        with self._streams.home(self._target):
            if self._target.type != "cuda":
                yield self._at_target
                return
            home = torch.cuda.current_stream(self._target)
            if self._filled is not None:
                home.wait_event(self._filled)
            # Should the transfer be dropped, the allocator must not reuse what is still being read.
            self._blocks[-1].record_stream(home)
            yield self._at_target
            self._used = home.record_event()

    def _carry(self) -> None:
        at_source, at_target = (block[: self._size] for block in self._blocks)
        if self._gpu is None:
            at_target.copy_(at_source)
            return
        side = self._streams.side(self._gpu)
        for event in (self._filled, self._used):
            if event is not None:
                side.wait_event(event)
        with _on(side):
            at_target.copy_(at_source, non_blocking=True)
        # This thread waits, so that no stream of the caller's has to.
        side.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _lay_out(self, forms: Forms) -> tuple[list[Tensor], list[Tensor], int]:
        places, end = [], 0
        for dtype, shape in forms:
            size = math.prod(shape) * dtype.itemsize
            places.append(slice(end, end + size))
            end += size + -size % 64
        if not self._blocks or end > len(self._blocks[0]):
            self._views.clear()
            self._blocks = [
                self._block(end, d) for d in dict.fromkeys((self._source, self._target))
            ]
        if len(self._views) == _KEPT_FORMS:
            self._views.clear()
        with torch.inference_mode(False):
            at_source, at_target = (
                [
                    block[at].view(form[0]).view(form[1])
                    for at, form in zip(places, forms, strict=True)
                ]
                for block in (self._blocks[0], self._blocks[-1])
            )
        self._views[forms] = at_source, at_target, end
        return at_source, at_target, end

    def _block(self, size: int, device: torch.device) -> Tensor:
        if self._gpu is None:
            return zeros(size, torch.uint8, device)
        with torch.inference_mode(False):
            block = torch.empty(
                size, dtype=torch.uint8, device=device, pin_memory=device.type == "cpu"
            )
        if device.type == "cuda" and device != self._source:
            # Work that is queued on this stream may still use this memory, as a freed tensor.
            stream = torch.cuda.current_stream(device)
            if self._used is not None:
                stream.wait_event(self._used)
            self._used = stream.record_event()
        return block

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)
