import pytest

from replaycompact.frames.compressed import slabs


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that these small buffers span many slabs, and collect them, as large ones do."""
    monkeypatch.setattr(slabs, "_LEAST_SPAN", 0)
