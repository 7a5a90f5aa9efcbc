"""Each of these starts a cluster of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ray = pytest.importorskip("ray")
from ray.cluster_utils import Cluster  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

import replaycompact as rc  # noqa: E402
from benchmarks.harness import Report  # noqa: E402
from replaycompact.integrations.ray import ShardedReplayBuffer  # noqa: E402
from replaycompact.integrations.ray.local import loopback_only  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
PROGRAM = Path(__file__).parents[3] / "integrations/ray/apex.py"


@pytest.fixture
def two_nodes():
    with loopback_only():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(include_dashboard=False, resources={"TPU": 0})
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def train(folder, *options):
    """The first number of each line of the summary, by the line's label."""
    pytest.importorskip("gymnasium")
    pytest.importorskip("tyro")
    command = [sys.executable, PROGRAM, "--checkpoint-dir", folder, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    found = re.findall(r"^(\w+): +([\d,.]+)", done.stdout, re.MULTILINE)
    return {label: float(number.replace(",", "")) for label, number in found}


def test_a_shard_whose_node_dies_comes_back_on_the_other(two_nodes, tmp_path):
    two_nodes.connect()
    [worker], head = two_nodes.worker_nodes, two_nodes.head_node
    places = [NodeAffinitySchedulingStrategy(node.node_id, soft=True) for node in (head, worker)]
    buffer = ShardedReplayBuffer(
        20_000,
        2,
        priority=rc.Proportional(alpha=1, beta=1, eps=0),
        write_batch=1000,
        timeout=400,
        shard_options=[{"scheduling_strategy": place} for place in places],
    )

    def nodes():
        where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
        return ray.get([actor.__ray_call__.remote(where) for actor in buffer._actors])

    def write(start):
        # Large enough to cross between the nodes' object stores.
        ids = torch.arange(start, start + 2000)[None]
        obs = ids[..., None].float().expand(1, -1, 64)
        buffer.extend(obs, ids, ids, obs, ids < 0, td_error=1 + 2 * (ids % 2000 // 1000))
        buffer.flush()

    def check(shares):
        batch = buffer.sample(4000)
        assert (batch.obs == batch.action[:, None]).all()
        assert sorted(torch.bincount(batch.key % 2, minlength=2).tolist()) == shares
        return batch

    assert nodes() == [head.node_id, worker.node_id]
    write(0)
    buffer.save(tmp_path)
    saved = check([1000, 3000])
    torch.testing.assert_close(saved.weight, torch.where(saved.action < 1000, 1, 1 / 3))
    write(2000)
    with pytest.warns(RuntimeWarning, match="Shard 1 is down"):
        two_nodes.remove_node(worker, allow_graceful=False)
        check([0, 4000])
    buffer.save(tmp_path)  # waits for the restart
    stats = buffer.stats()
    assert (stats["restarts"], stats["lost_rows"], stats["size"]) == (1, 1000, 3000)
    assert nodes() == [head.node_id] * 2
    assert (buffer.priorities(saved.key) == 1 + 2 * (saved.action // 1000)).all()


def test_the_program_solves_cartpole_through_a_kill(tmp_path):
    summary = train(tmp_path)
    assert summary["Return"] >= 475
    assert summary["Restarts"] == 1 and summary["Lost"] > 0 and summary["Compactions"] > 2


def test_the_program_joins_a_cluster(two_nodes, tmp_path):
    options = ["--max-rounds", 4, "--num-actors", 1, "--no-kill"]
    summary = train(tmp_path, "--address", two_nodes.address, *options)
    assert 600 < summary["Rows"] <= 5 * 10 * 16 and summary["Lost"] == 0
    assert len(two_nodes.global_state.job_table()) == 1


def test_the_benchmark_compares_rates():
    pytest.importorskip("torchrl")
    from benchmarks import ray_shards

    ray_shards.run(report := Report("test", small=True))
    assert len(report.timings) == 6 and not ray.is_initialized()
    for case in report.timings:
        figures = {name: figure.value for name, figure in report.figures[case].items()}
        assert figures["speed-up"] == pytest.approx(
            figures["ours: rate"] / figures["TorchRL: rate"]
        )
