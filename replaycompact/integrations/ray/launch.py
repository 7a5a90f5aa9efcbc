"""Checking the settings, and asking Ray for the shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from ... import disk
from ...base import checks, devices
from ...core import transitions
from ...retention import run_of
from ...store import RowStore
from .ledger import ERA, Ledger, Tally, claim_era, eras
from .links import Links
from .messages import Settings
from .saving import Saved
from .shard import Shard

ShardOptions = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
# A retried write could land twice, and threads would reorder a handle's calls.
_FIXED = ("max_task_retries", "max_concurrency")


def checked(settings: Settings) -> Settings:
    # A store of one row refuses bad policies and seeds here, rather than in an actor.
    store = RowStore(1, 1, "cpu", settings.priority, settings.retention, settings.seed, None)
    if store.keeps_all:
        raise ValueError(
            f"retention is {settings.retention}, but a shard takes its rows after add has "
            "returned, so a full one would lose them. Pass another policy, or use a ReplayBuffer."
        )
    if run_of(settings.retention) not in (None, 1):
        raise ValueError(
            f"retention is {settings.retention}, but an env's consecutive rows are spread over "
            "the shards, so no run could be kept together. Leave run out."
        )
    return dataclasses.replace(
        settings,
        num_envs=checks.integer("num_envs", settings.num_envs, 1),
        device=str(devices.parse("device", settings.device)),
        sample_device=str(devices.parse("sample_device", settings.sample_device)),
        n_step=checks.integer("n_step", settings.n_step, 1),
        gamma=checks.real("gamma", settings.gamma, 0, 1),
        storage_dtypes=transitions.check_storage_dtypes(settings.storage_dtypes),
        write_batch=checks.integer("write_batch", settings.write_batch, 1),
        max_in_flight=checks.integer("max_in_flight", settings.max_in_flight, 1, 32),
        prefetch=checks.integer("prefetch", settings.prefetch, 0),
        timeout=checks.real("timeout", settings.timeout, 0.1),
        folder=None if settings.folder is None else disk.checked_name(settings.folder),
        seed=int(settings.seed) % 2**63,
    )


def start(
    settings: Settings, options: ShardOptions, saved: Saved | None
) -> tuple[Ledger, list[Any]]:
    """Running shards, empty or with the saved rows."""
    each = _options(settings, options)
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init(), or enter local_cluster(), first.")
    ledger = Ledger()
    actors: list[Any] = []
    try:
        tallies = [Tally() for _ in each] if saved is None else _resume(saved, ledger)
        for index, tally in enumerate(tallies):
            ledger.record(index, tally)
            actors.append(spawn(each[index], index, settings, ledger))
        links = Links(actors, ledger, settings.timeout)
        links.ask("Starting the shards", "prepare", dict.fromkeys(links.all, ()))
        links.until("Starting the shards", lambda: len(links.up()) == len(actors))
    except BaseException:
        stop(ledger, actors)
        raise
    return ledger, actors


def spawn(options: dict[str, Any], index: int, settings: Settings, ledger: Ledger) -> Any:
    return ray.remote(Shard).options(**options).remote(index, settings, ledger)


def stop(ledger: Ledger, actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)
    ledger.clear()


def _resume(saved: Saved, ledger: Ledger) -> list[Tally]:
    count = saved.settings.num_shards
    era = max(part.tally.serial for part in saved.parts) // ERA + 1
    if (era := claim_era(saved.settings.lineage, era)) >= eras(count):
        raise OverflowError(
            f"This buffer has been loaded {eras(count) - 1:,} times, which uses up the keys of "
            f"{count} shards. Open each shard's file with ReplayBuffer.load, and add its rows to "
            "a new buffer."
        )
    if saved.layout:
        ledger.agree(saved.layout)
    ledger.set_checkpoint(saved.parts)
    return [dataclasses.replace(part.tally, serial=era * ERA) for part in saved.parts]


def _options(settings: Settings, given: ShardOptions) -> list[dict[str, Any]]:
    count = settings.num_shards
    each = [given or {}] * count if isinstance(given, Mapping | None) else given
    if not (
        isinstance(each, Sequence)
        and len(each) == count
        and all(isinstance(options, Mapping) for options in each)
    ):
        raise ValueError(
            f"shard_options is {given!r}. Pass a dict of Ray's actor options, or a list of {count}."
        )
    for name in _FIXED:
        if any(name in options for options in each):
            raise ValueError(
                f"shard_options sets {name}, which would disorder writes. Leave it out."
            )
    defaults: dict[str, Any] = {"max_restarts": -1, "scheduling_strategy": "SPREAD"}
    defaults["enable_task_events"] = False  # or Ray reports every call to its head
    if settings.device.startswith("cuda"):
        defaults["num_gpus"] = 1
    return [defaults | dict(options) for options in each]
