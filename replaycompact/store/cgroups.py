"""The memory that a container, or a batch job, has left under Linux's control groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS = Path("/proc/self")


class _Names(NamedTuple):
    limit: str
    usage: str
    # Entries of `memory.stat` that count as used, but are given up on demand. The entry for the
    # whole page cache will not do, since it includes shared memory, which is never dropped.
    reclaimable: tuple[str, ...]


_VERSIONS = {  # by the type of their file system
    "cgroup": _Names(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Names(
        "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def free_bytes() -> int | None:
    """The least that this process's group or one above it has left. None if no limit is seen."""
    left = []
    with suppress(OSError, ValueError):  # not Linux, or a sandbox that imitates only some of it
        for group, names in _groups():
            with suppress(OSError, ValueError):  # no limit, which version 2 writes as "max"
                left.append(_left(group, names))
    return min(left, default=None)


def _left(group: Path, names: _Names) -> int:
    limit = int((group / names.limit).read_text())
    try:
        usage = int((group / names.usage).read_text())
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return limit  # all of the usage may be reclaimable
    # Version 1 also tells the limits of groups above those that a container can see.
    limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
    held = usage - sum(int(stat.get(name, 0)) for name in names.reclaimable)
    return max(limit - max(held, 0), 0)


def _groups() -> Iterator[tuple[Path, _Names]]:
    """The folders of this process's memory group and of those above it, in either version."""
    own = {}
    for line in (_PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        kind, options = system[0], system[-1].split(",")
        if kind in own and (kind == "cgroup2" or "memory" in options):
            # A container often has only its own group mounted, as if that were the top.
            root, top = mount[3:5]
            if own[kind].is_relative_to(root) and ".." not in own[kind].parts:
                inner = own[kind].relative_to(root)
                yield from ((top / Path(part), _VERSIONS[kind]) for part in (inner, *inner.parents))
