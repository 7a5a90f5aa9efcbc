"""The default `Allocator`. It refuses what cannot fit, before the system kills the process."""

from __future__ import annotations

import psutil
import torch

from ..base.devices import zeros
from ..kernels import backend_name
from . import cgroups

# A key, an error, a mass, the key index, the tree, and a compaction's plan. A GPU's updates need a
# few bytes more, which are left out so that nothing that would fit is refused.
BOOKKEEPING_BYTES = 8 + 4 + 4 + 8 + 2 + 4

advice = None


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        machine, container = psutil.virtual_memory().available, cgroups.free_bytes()
        return machine if container is None else min(machine, container)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def attach(store: object) -> None:
    """Memory suits every store."""


def require(capacity: int, row_bytes: int, device: torch.device) -> None:
    each = row_bytes + BOOKKEEPING_BYTES
    if capacity * each > (free := free_bytes(device)):
        place = "folder=" if device.type == "cpu" else "device='cpu' and folder="
        raise MemoryError(
            f"capacity is {capacity:,}, which needs {capacity * each:,} bytes on '{device}' "
            f"({each:,} a row), but {free:,} are free. Pass a capacity under {free // each:,}, "
            "share or compress observations with frames=, or narrow any floats with storage_dtypes."
            + (f" To keep the rows on disk instead, pass {place}." if row_bytes else "")
        )


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    return zeros(nbytes, torch.uint8, device)


def has_fast_kernels(device: torch.device) -> bool:
    """Whether a store there would have compiled kernels, and not hundreds of torch calls a step."""
    return backend_name(None, device) != "torch"
