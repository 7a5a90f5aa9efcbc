"""Run TorchRL's own storage tests with our storage, sampler and writer in place of its own.

    python tests/integrations/torchrl/upstream.py PATH_TO_A_CHECKOUT_OF_PYTORCH_RL

The cases that have a `LazyTensorStorage` as a parameter, and those in `BY_NAME`, get ours, under
`KeepNewest`, since they expect a ring. A test in `REASONS` must fail, and any other must pass.
"""

import sys
from collections import Counter
from pathlib import Path

import pytest
from torchrl import data as trl

import replaycompact as rc
from replaycompact.integrations.torchrl import (
    CompactingSampler,
    CompactingStorage,
    CompactingWriter,
)

FILES = ("test_composable.py", "test_storages.py", "test_prioritized.py")
# Tests that build the parts in their bodies, and not from their parameters.
BY_NAME = {
    "test_add_list_of_tds",
    "test_ptdrb",
    "test_prb",
    "test_replay_buffer_trajectories",
}
_PRIVATE = "reads LazyTensorStorage's private _storage"
_GRID = "indexes by [env, time], which compaction does not keep"
_ALIASED = "ends by checking that ListStorage aliases the caller's tensors"
# Each test, why it cannot apply, and the parts of its cases' names if only some cannot.
REASONS = {
    "test_init": (_PRIVATE,),
    "test_init_tensorclass": (_PRIVATE,),
    "test_set": (_PRIVATE,),
    "test_set_tensorclass": (_PRIVATE,),
    "test_extend_lazystack_2d_storage": (_GRID,),
    "test_storage_inplace_writing_ndim": (_GRID,),
    "test_prb": (_ALIASED,),
    "test_ptdrb": (_ALIASED, "[0.7"),
    "test_extend_lazystack": ("stores a ragged stack",),
    "test_extend_lazystack_direct_write": ("spies on a call inside LazyTensorStorage",),
    "test_extend_list_pytree": ("needs SamplerWithoutReplacement",),
    "test_shared_storage_multiprocess": ("needs a shared storage",),
    "test_storage_dumps_loads": ("expects loading to fail", "False-tensor-", "False-pytree-"),
}


class Substitute:
    def __init__(self):
        self.outcomes, self.built = Counter(), 0

    def storage(self, max_size, compilable=False, **options):
        self.built += 1
        return CompactingStorage(max_size, retention=rc.KeepNewest(), **options)

    def pytest_collection_modifyitems(self, items):
        chosen = []
        for item in items:
            given = getattr(getattr(item, "callspec", None), "params", {})
            lazy = [name for name, value in given.items() if value is trl.LazyTensorStorage]
            named = given.get("storage_in") == given.get("storage_out") == "tensor"
            if not (lazy or named or item.originalname in BY_NAME):
                continue
            # Ours is the one sampler and writer, so the other pairs would repeat these cases.
            if given.get("sampler", trl.PrioritizedSampler) is not trl.PrioritizedSampler:
                continue
            if given.get("writer", trl.RoundRobinWriter) is not trl.RoundRobinWriter:
                continue
            given.update(dict.fromkeys(lazy, self.storage))
            if "writer" in given:
                given["writer"] = lambda compilable=False: CompactingWriter()
            if item.originalname in REASONS:
                reason, *where = REASONS[item.originalname]
                if not where or any(part in item.name for part in where):
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
            chosen.append(item)
        items[:] = chosen

    @pytest.fixture(autouse=True)
    def ours(self, monkeypatch, request):
        compose = trl.ReplayBuffer._init

        def compose_ours(rb):
            stock, storage = rb._init_sampler, rb._init_storage
            reduction = getattr(stock, "reduction", "max")
            if isinstance(stock, trl.PrioritizedSampler):
                law = rc.Proportional(stock.alpha, stock.beta, stock._eps, "buffer")
                size = stock.max_size if storage is None else storage.max_size
                rb._init_storage = self.storage(size, priority=law)
            rb._init_sampler = CompactingSampler(reduction=reduction)
            rb._init_writer = CompactingWriter()
            compose(rb)

        monkeypatch.setattr(trl.ReplayBuffer, "_init", compose_ours)
        monkeypatch.setattr(request.module, "LazyTensorStorage", self.storage)

    def pytest_runtest_setup(self):
        self.built = 0

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.outcome != "passed":
            name = report.nodeid.partition("[")[0].rpartition("::")[2]
            outcome = report.outcome
            if hasattr(report, "wasxfail"):
                outcome = f"cannot apply: {report.wasxfail}"
            elif report.skipped:
                outcome = "skipped by TorchRL"
            elif report.passed and not self.built:
                outcome = "built no storage of ours"
            self.outcomes[outcome, name] += 1

    def pytest_terminal_summary(self, terminalreporter):
        for (outcome, name), count in sorted(self.outcomes.items()):
            terminalreporter.write_line(f"{count:4} {name}: {outcome}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not (folder := Path(sys.argv[1]) / "test/rb").is_dir():
        sys.exit(__doc__)
    sys.path.insert(0, str(folder))
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "--disable-warnings", *sys.argv[2:]]
    sys.exit(pytest.main([*options, *[str(folder / name) for name in FILES]], [Substitute()]))
