"""Scratch memory that outlives a call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base import operators


class Workspace:
    """Index scratch for `compact_`. Reuse one, and a warm call allocates nothing.

    It grows to fit the largest `[envs, slots]` that it has served, and never holds payload.
    One call may use it at a time, so give each thread or CUDA stream its own.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.device], Tensor] = {}
        # Compiled code names a workspace by its handle. One that is made inside such code would be
        # new at every call, so it needs none.
        self.handle = None if torch.compiler.is_dynamo_compiling() else operators.issue_handle(self)

    @classmethod
    def for_one_call(cls) -> Workspace:
        """One without a handle, which takes longer to issue than a warm call takes to check."""
        workspace: Workspace = cls.__new__(cls)
        workspace._buffers, workspace.handle = {}, None
        return workspace

    @property
    def nbytes(self) -> int:
        """The bytes held now."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def holds(self, name: str, device: torch.device) -> bool:
        return (name, device) in self._buffers

    def take(
        self,
        name: str,
        count: int,
        dtype: torch.dtype,
        device: torch.device,
        fill: int | None = None,
    ) -> Tensor:
        """A flat tensor of at least `count` elements: as its last user left it, or else `fill`."""
        buffer = self._buffers.get((name, device))
        if buffer is None or buffer.numel() < count:
            with torch.inference_mode(False):
                buffer = torch.empty(count, dtype=dtype, device=device)
            if fill is not None:
                buffer.fill_(fill)
            self._buffers[name, device] = buffer
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __repr__(self) -> str:
        return f"Workspace(nbytes={self.nbytes})"
