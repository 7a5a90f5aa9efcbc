"""A pytest plugin for `gpu_check.py --small`: one case of each test, and no long loops."""

from __future__ import annotations

import pytest

# Thousands of operations or draws to a test.
LONG = ("tests/store/test_model.py", "tests/store/test_sampling.py")


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    firsts: dict[str, pytest.Item] = {}
    # Triton's cases go first, since a test of the GPU may skip itself on the other back ends.
    for item in sorted(items, key=lambda item: "triton-cuda" not in item.nodeid):
        if not item.nodeid.startswith(LONG):
            firsts.setdefault(item.nodeid.partition("[")[0], item)
    kept = [item for item in items if item in firsts.values()]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept
