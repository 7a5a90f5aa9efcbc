"""`BackgroundWriter`: a buffer's writes, queued for another thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import checks, devices, inputs, nest
from ..base.checks import FixedSettings
from ..base.versions import Self
from ..buffer import ReplayBuffer
from ..core.buffer import intake_of
from ..core.transitions import ARGUMENTS
from ..store.layout import Layout
from .transfer import Streams, Transfer
from .worker import Worker


class BackgroundWriter(FixedSettings):
    """Takes a buffer's writes, copies their arrays, and makes them in order on its own thread.

    Bad input is refused by the call itself. If a write fails later, no more are made, and the next
    call raises its error. Use it in a `with` block, or `close` it.

    The first write fixes the buffer's fields before it returns, so it takes the buffer's lock.

    Args:
        depth: The most calls that wait at once. One more blocks until there is room, so nothing is
            dropped. The staging memory is `depth` blocks on each device in use. They are reused,
            and each is as large as the largest call that it has carried.
    """

    _ARGUMENTS = "buffer", "depth"

    def __init__(self, buffer: ReplayBuffer, *, depth: int = 16) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"buffer is {buffer!r}. Pass an rc.ReplayBuffer.")
        depth = checks.integer("depth", depth, 1, 2**20)
        self._buffer, self._streams = buffer, Streams(buffer.device)
        # One for each place in the queue and each device that arrays come from.
        self._transfers: dict[tuple[int, torch.device], Transfer] = {}
        self._worker = Worker(self, depth)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Queue `ReplayBuffer.add`. The arrays are yours again on return."""
        step = obs, action, extras, next_obs, terminated, truncated, reward
        self._write(step, td_error, mask, None)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Queue `ReplayBuffer.extend`. The arrays are yours again on return."""
        steps = obs, action, extras, next_obs, terminated, truncated, reward
        self._write(steps, td_error, mask, inputs.steps_in(reward))

    def end_episodes(self, mask: Any = None) -> None:
        """Queue `ReplayBuffer.end_episodes`."""
        masks = []
        if mask is not None:
            mask, lead = inputs.as_tensor("mask", mask), (self._buffer.num_envs,)
            masks.append(inputs.numbers("mask", mask, lead, torch.bool, mask.device))
        self._send(self._buffer.end_episodes, masks)

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Queue `ReplayBuffer.update_priorities`, so that a learner on a GPU need not wait."""
        td_error = inputs.as_tensor("td_error", td_error)
        keys, errors, _ = inputs.updates_of(keys, td_error, td_error.device)
        self._send(self._buffer.update_priorities, [keys, errors])

    def _write(self, step: Sequence[Any], td_error: Any, mask: Any, steps: int | None) -> None:
        self._worker.check()
        buffer, values = self._buffer, dict(zip(ARGUMENTS, step, strict=True))
        lead = (buffer.num_envs,) if steps is None else (buffer.num_envs, steps)
        intake = intake_of(buffer)
        if not intake.fixed:
            # The first step fixes the fields now, so that the second can be checked against them.
            with intake.store.lock:
                intake_of(buffer).checked(step, td_error, mask, steps)
        assert intake.store.layout is not None
        layout = intake.store.layout.served
        if values["truncated"] is None:
            del values["truncated"]

        seen = nest.flatten(layout.fields["obs"].spec, "obs", values["obs"])
        device = inputs.as_tensor("obs", seen[0]).device if seen else buffer.device
        arrays, names = layout.sources(values, lead, device), list(values)
        td_error, mask = inputs.errors_and_mask(td_error, mask, lead, device)
        intake.check_rewards(arrays[-1], mask)
        for name, array in (("td_error", td_error), ("mask", mask)):
            if array is not None:
                arrays.append(array)
                names.append(name)
        method = buffer.add if steps is None else buffer.extend
        self._send(partial(_call_with_nested, method, layout, names, lead), arrays)

    def _send(self, call: Callable[..., None], arrays: list[Tensor]) -> None:
        """Queue `call` on copies of `arrays`, which it gets on the buffer's device."""
        worker, target = self._worker, self._buffer.device
        source = arrays[0].device if arrays else target
        if devices.capturing(source):
            raise RuntimeError(
                "A BackgroundWriter queues on the host, which a CUDA graph cannot hold. "
                "Call it outside the graph, or capture the buffer's own calls."
            )
        with worker.lock:
            worker.check()
            worker.wait(worker.sent - worker.depth + 1)
            place = worker.sent % worker.depth, source
            if (transfer := self._transfers.get(place)) is None:
                transfer = self._transfers[place] = Transfer(source, target, self._streams)
            copies = transfer.begin(tuple([(array.dtype, array.shape) for array in arrays]))
            for to, array in zip(copies, arrays, strict=True):
                to.copy_(array)
            transfer.filled()
            worker.submit(partial(_deliver, transfer, call))

    def flush(self) -> None:
        """Block until every queued call has been made. Call it before you save the buffer."""
        with self._worker.lock:
            self._worker.wait(self._worker.sent)

    def close(self) -> None:
        """`flush`, then end the thread and free the staging memory. It can be called again."""
        self._worker.close()
        self._transfers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A BackgroundWriter cannot be copied. Flush it, and pickle writer.buffer.")

    @property
    def buffer(self) -> ReplayBuffer:
        """The buffer that it writes to."""
        return self._buffer

    @property
    def pending(self) -> int:
        """The calls that are queued or under way."""
        return self._worker.sent - self._worker.done

    @property
    def nbytes(self) -> int:
        """The staging memory held, on all devices."""
        return sum(transfer.nbytes for transfer in list(self._transfers.values()))


def _deliver(transfer: Transfer, call: Callable[..., None]) -> None:
    with transfer.delivered() as arrays:
        call(*arrays)


def _call_with_nested(
    method: Callable[..., None],
    layout: Layout,
    names: list[str],
    lead: tuple[int, ...],
    *arrays: Tensor,
) -> None:
    """Call `add` or `extend` with the flat arrays put back into the structure that they came in."""
    leaves, fields = iter(arrays), layout.fields
    specs = [fields[name].spec if name in fields else None for name in names]
    method(**{n: nest.unflatten(spec, leaves, lead) for n, spec in zip(names, specs, strict=True)})
