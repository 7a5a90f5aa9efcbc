"""The shared memory through which a cohort's workers and its learner pass every run's arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from multiprocessing.sharedctypes import RawArray

import torch
from torch import Tensor

from .envs import Spaces
from .tasks import Training

ALIGNMENT = 256


class Block:
    """Named arrays in one stretch of bytes, so that all of them reach a device in one copy."""

    def __init__(self, fields: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> None:
        self._places, size = {}, 0
        for name, (dtype, shape) in fields.items():
            length = math.prod(shape) * dtype.itemsize
            self._places[name] = slice(size, size + length), dtype, shape
            size += math.ceil(length / ALIGNMENT) * ALIGNMENT
        self._memory = RawArray("B", size)

    def shared(self) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def views(self, data: Tensor) -> dict[str, Tensor]:
        """The arrays in `data`, which is `shared()` or a copy of it."""
        return {
            name: data[span].view(dtype).view(shape)
            for name, (span, dtype, shape) in self._places.items()
        }


class Exchange:
    def __init__(self, runs: int, spaces: Spaces, training: Training) -> None:
        drawn, acting = (runs, training.draw), (runs, training.envs)
        obs_type = torch.uint8 if spaces.channels else torch.float32
        action_type = torch.int64 if spaces.discrete else torch.float32
        action = () if spaces.discrete else (spaces.actions,)
        self.to_learner = Block(
            {
                "current_obs": (obs_type, (*acting, spaces.width)),
                "obs": (obs_type, (*drawn, spaces.width)),
                "next_obs": (obs_type, (*drawn, spaces.width)),
                "action": (action_type, (*drawn, *action)),
                **dict.fromkeys(("reward", "discount", "weight"), (torch.float32, drawn)),
                **({} if spaces.discrete else {"noise": (torch.float32, (*drawn, *action))}),
            }
        )
        self.to_workers = Block(
            {"greedy": (action_type, (*acting, *action)), "error": (torch.float32, drawn)}
        )
