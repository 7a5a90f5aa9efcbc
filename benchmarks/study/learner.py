"""The learner's half of a turn: from shared memory to the device, through the agent, and back."""

from __future__ import annotations

import torch

from .agents import DQN, TD3
from .exchange import Exchange

EAGER_TURNS = 3  # before a capture, so that cuBLAS and Adam have made what they keep


class Learner:
    def __init__(
        self, agent: DQN | TD3, exchange: Exchange, device: torch.device, *, graphs: bool
    ) -> None:
        self._agent, self._on_cuda, self._graphs = agent, device.type == "cuda", graphs
        self._shared_in = self._in = exchange.to_learner.shared()
        self._shared_out = self._out = exchange.to_workers.shared()
        if self._on_cuda:
            self._pinned_in, self._pinned_out = (
                torch.empty(len(each), dtype=torch.uint8, pin_memory=True)
                for each in (self._in, self._out)
            )
            self._in, self._out = self._in.to(device), self._out.to(device)
            self._stream = torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            self._done = torch.cuda.Event(blocking=True)  # sleeps, leaving the core to a worker
            self._graph: torch.cuda.CUDAGraph | None = None
            self._turns = 0
        self._rows = exchange.to_learner.views(self._in)
        self._answers = exchange.to_workers.views(self._out)

    def turn(self) -> None:
        if not self._on_cuda:
            return self._compute()
        if self._graphs and self._turns == EAGER_TURNS:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._compute()
        self._turns += 1
        self._pinned_in.copy_(self._shared_in)
        with torch.cuda.stream(self._stream):
            self._in.copy_(self._pinned_in, non_blocking=True)
            if self._graph is None:
                self._compute()
            else:
                self._graph.replay()
            self._pinned_out.copy_(self._out, non_blocking=True)
            self._done.record()
        self._done.synchronize()
        self._shared_out.copy_(self._pinned_out)

    def _compute(self) -> None:
        self._answers["error"].copy_(self._agent.learn(self._rows))
        self._answers["greedy"].copy_(self._agent.act(self._rows["current_obs"]))
