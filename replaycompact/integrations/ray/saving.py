"""A checkpoint is a folder: a file for each shard, and a manifest that is replaced last."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ...base.versions import add_note
from ...checkpoint import settings as plain
from ...checkpoint.archive import PathLike, replacing
from ...checkpoint.snapshot import (
    FORMAT,
    check_header,
    damaged,
    dtype_name,
    dtype_named,
    parsing,
    version_for,
)
from ...retention import Retention
from ...store.layout import Layout
from .ledger import Ledger, SavedShard, Tally
from .links import Links
from .messages import Settings

MANIFEST = "shards.json"
# The partial files of shards that died saving are as large as the rest.
_OURS = re.compile(r"\.?shard\d+-([0-9a-f]{16})\.zip(\..+\.partial)?")


class Saved(NamedTuple):
    settings: Settings
    beta: float
    layout: Layout | None
    parts: list[SavedShard]


def save(path: PathLike, settings: Settings, beta: float, links: Links, ledger: Ledger) -> None:
    folder = _folder(path)
    folder.mkdir(parents=True, exist_ok=True)
    # Another handle's save to this folder would sweep away the files of ours.
    with FileLock(folder / ".lock", timeout=links.timeout):
        token = secrets.token_hex(8)
        try:
            parts = _save_shards(folder, token, links)
        except BaseException as error:
            _sweep(folder, token, own=True)
            add_note(error, f"'{folder}' was not saved, and is as it was.")
            raise
        entry = _describe(Saved(settings, beta, ledger.layout(), parts))
        with replacing(folder / MANIFEST) as file:
            header = {"format": FORMAT, "version": version_for(entry["settings"]["retention"])}
            manifest = header | {"crc": _checksum(entry), "sharded": entry}
            file.write(json.dumps(manifest, indent=1).encode())
        ledger.set_checkpoint(parts)
        _sweep(folder, token, own=False)


def _save_shards(folder: Path, token: str, links: Links) -> list[SavedShard]:
    links.until("save", lambda: len(links.up()) == len(links.all))
    files = {link: (str(folder / f"shard{link.index}-{token}.zip"),) for link in links.all}
    calls = links.ask("save", "save", files)
    for link, call in calls.items():
        if call.status is None:
            raise RuntimeError(
                f"Shard {link.index} died during the save. Save again, which waits for it to "
                f"restart. {link.down or ''}"
            )
        if not os.path.isfile(call.value.file):
            raise OSError(
                f"Shard {link.index} wrote '{call.value.file}', which this machine does not see. "
                "Pass a path on a file system that all nodes share."
            )
    return [call.value for call in calls.values()]


def _sweep(folder: Path, token: str, *, own: bool) -> None:
    for entry in folder.iterdir():
        if (match := _OURS.fullmatch(entry.name)) and (match[1] == token) == own:
            entry.unlink(missing_ok=True)


def read(path: PathLike, retention: Retention | None) -> Saved:
    folder = _folder(path)
    origin, remedy = f"'{folder}'", "Pass a folder that ShardedReplayBuffer.save wrote."
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{origin} has no {MANIFEST}. {remedy}")
    with parsing(origin):
        manifest = json.loads((folder / MANIFEST).read_bytes())
    check_header(origin, manifest, remedy)
    if _checksum(entry := manifest.get("sharded")) != manifest.get("crc"):
        raise damaged(origin, f"{MANIFEST} does not match its checksum")
    with parsing(origin):
        saved = entry["settings"]
        policy = retention or plain.retention_from(saved["retention"])
        objects = {
            "priority": plain.priority_from(saved["priority"]),
            "retention": policy,
            "storage_dtypes": {name: dtype_named(d) for name, d in saved["storage_dtypes"].items()},
        }
        parts = [
            SavedShard(str(folder / file), added, applied, runs, Tally(**tally))
            for file, added, applied, runs, tally in entry["shards"]
        ]
        layout = entry["layout"] and plain.layout_from(entry["layout"])
        result = Saved(Settings(**saved | objects), entry["beta"], layout, parts)
    if isinstance(policy, str):
        raise plain.retention_needed(origin, policy)
    return result


def _describe(saved: Saved) -> dict[str, Any]:
    settings = saved.settings
    described = {
        "priority": plain.describe_priority(settings.priority),
        "retention": plain.describe_retention(settings.retention),
        "storage_dtypes": {name: dtype_name(d) for name, d in settings.storage_dtypes.items()},
    }
    # A load starts new shards, which have no requests to account for.
    new = {"started": False, "recent": []}
    return {
        "settings": {k: v for k, v in vars(settings).items() if k != "folder"} | described,
        "beta": saved.beta,
        "layout": saved.layout and plain.describe_layout(saved.layout),
        "shards": [
            [Path(file).name, added, applied, runs, dataclasses.asdict(tally) | new]
            for file, added, applied, runs, tally in saved.parts
        ],
    }


def _checksum(entry: object) -> int:
    return zlib.crc32(json.dumps(entry, sort_keys=True).encode())


def _folder(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a folder, as a str or a Path.")
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(
            f"path is '{folder}', a file. A sharded checkpoint is a folder, so pass one."
        )
    return folder
