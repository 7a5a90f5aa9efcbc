"""A Ray cluster on this machine that talks to nothing else."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keep the Ray nodes that are started inside to 127.0.0.1 and to a folder of their own."""
    # Short, because the paths of Ray's sockets must fit 107 bytes.
    with tempfile.TemporaryDirectory(prefix="rc", ignore_cleanup_errors=True) as folder:
        settings = {
            # On any system, this stops Ray from finding its address by a route to 8.8.8.8.
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
            # At Ray's 15, any busy process on this machine starves the shards.
            "RAY_worker_niceness": "0",
        }
        with (
            mock.patch.dict(os.environ, settings),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and reporting off, this server asks the metadata addresses
            # of three clouds where it is. Ray has no option to leave it out.
            mock.patch.object(Node, "start_api_server"),
        ):
            yield


@contextmanager
def local_cluster(**options: Any) -> Iterator[None]:
    """Run Ray on loopback, with no dashboard and no usage reports, and stop it at the end.

    Use it as `with local_cluster():`. It contacts no other address. Ray's API server is off too,
    since it would ask cloud metadata addresses where it runs, so `ray.util.state` does not work.

    Args:
        options: For `ray.init`. The object store has 256 MB unless they say otherwise.
    """
    if ray.is_initialized():
        raise RuntimeError("Ray is already running. Use that cluster, or call ray.shutdown().")
    # Where it finds a TPU, Ray asks a metadata address about it.
    resources = {"TPU": 0} | options.pop("resources", {})
    options = {"object_store_memory": 2**28} | options
    with loopback_only():
        try:
            ray.init("local", include_dashboard=False, resources=resources, **options)
            yield
        finally:
            ray.shutdown()
