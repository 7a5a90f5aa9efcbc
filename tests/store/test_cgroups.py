"""A container's limit, read from imitations of the files that Linux has."""

import pytest
import torch

import replaycompact as rc
from replaycompact.store import cgroups, memory

UNLIMITED = 2**63 - 4096


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)

    def make(member, mounts, groups):
        (tmp_path / "cgroup").write_text(member)
        lines = [
            f"40 36 0:36 {root} {tmp_path / at} rw shared:9 - {kind}\n" for root, at, kind in mounts
        ]
        (tmp_path / "mountinfo").write_text("".join(lines))
        for group, entries in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, value in entries.items():
                (tmp_path / group / f"memory.{name}").write_text(f"{value}\n")

    return make


def v2(limit, usage=900):
    stat = "anon 200\nfile 650\nshmem 150\nactive_file 300\ninactive_file 200\nslab_reclaimable 50"
    return {"max": limit, "current": usage, "stat": stat}


def v1(limit, above=UNLIMITED):
    stat = "total_cache 650\ntotal_active_file 300\ntotal_inactive_file 200\nactive_file 1"
    stat += f"\nhierarchical_memory_limit {min(limit, above)}"
    return {"limit_in_bytes": limit, "usage_in_bytes": 900, "stat": stat}


V2 = [("/", "top", "cgroup2 cgroup2 rw")]


@pytest.mark.parametrize(
    ("groups", "left"),
    [
        ({"top/job/step": v2(1000)}, 650),
        ({"top/job/step": v2("max"), "top/job": v2(1000)}, 650),
        ({"top/job/step": v2(1000), "top/job": v2(2000, 2400)}, 150),
        ({"top/job/step": v2(100)}, 0),
        ({"top/job/step": {"max": 1000, "current": 900}}, 1000),
        ({"top/job/step": v2("max"), "top/other": v2(1000)}, None),
    ],
)
def test_version_2_counts_the_page_cache_as_free_but_not_shared_memory(system, groups, left):
    system("0::/job/step\n", V2, groups)
    assert cgroups.free_bytes() == left


@pytest.mark.parametrize("group", [v1(1000), v1(UNLIMITED, above=1000)])
def test_version_1_in_a_container_that_sees_only_its_own_group(system, group):
    mounts = [("/docker/a", name, f"cgroup cgroup rw,{name}") for name in ("cpu", "memory")]
    member = "5:cpu:/docker/a\n4:memory:/docker/a\n0::/\n"
    system(member, [*mounts, *V2], {"memory": group, "cpu": v1(1)})
    assert cgroups.free_bytes() == 600


def test_no_limit_is_seen_where_the_files_are_missing_or_strange(system):
    assert cgroups.free_bytes() is None
    for member in ("nonsense\n", "0::/../outside\n"):
        system(member, V2, {"top": v2(1000)})
        assert cgroups.free_bytes() is None


def test_a_buffer_is_held_to_the_lower_of_the_container_and_the_machine(system):
    system("0::/\n", V2, {"top": v2(10**6)})
    buffer, obs = rc.ReplayBuffer(1000), torch.zeros(1, 1000)
    with pytest.raises(MemoryError, match=r"999,650 are free.*pass folder="):
        buffer.add(obs, [0], [0.0], obs, [False])
    system("0::/\n", V2, {"top": v2(UNLIMITED)})
    assert memory.free_bytes(torch.device("cpu")) < 2**50
