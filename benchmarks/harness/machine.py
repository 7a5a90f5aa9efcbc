"""The hardware and versions that a result was measured on."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

_PEERS = ("cpprb", "torchrl", "stable_baselines3", "tianshou", "flashbax", "jax")
_PACKAGES = ("torch", "triton", "numba", "numpy", *_PEERS)


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": _cpu_name(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def in_words(machine: dict[str, Any]) -> str:
    """What `describe` gave, as a line for the hardware and one for the versions."""
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    return f"{hardware(machine)}\n{versions}"


def hardware(machine: dict[str, Any]) -> str:
    cpu = f"{machine['cpu']}, {machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    return f"{machine['gpu']}, with {cpu}" if machine["gpu"] else cpu


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
