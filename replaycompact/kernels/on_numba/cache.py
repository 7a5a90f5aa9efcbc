"""Machine code on disk, in files that are named by everything that went into them.

A file is only ever replaced whole, by one with the same meaning, so processes need no lock. One
that is missing, unreadable or damaged is compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import sys
import time
import uuid
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from . import native

_PACKAGE = __name__.rpartition(".")[0]


def _read_sources() -> dict[str, bytes]:
    """This back end's files, the definitions that back ends share, and how LLVM is run."""
    root = resources.files(_PACKAGE.partition(".")[0])
    files = {"base/versions.py": root / "base" / "versions.py"}
    for folder in ("kernels", "kernels/on_numba"):
        files |= {f"{folder}/{file.name}": file for file in (root / folder).iterdir()}
    return {
        name: hashlib.sha256(file.read_bytes()).digest()
        for name, file in files.items()
        if name.endswith((".py", ".pyc")) and file.is_file()
    }


# Read while these files are being imported. By the time that a kernel is first called, an upgrade
# may have replaced them, and the old code must not be saved under the new one's key.
SOURCES = _read_sources()


def source_of(module: str) -> bytes:
    """A hash of a feature's module. Like `SOURCES`, it must be read during the import."""
    found: Any = sys.modules[module]
    return hashlib.sha256(found.__loader__.get_data(found.__file__)).digest()


def _constants(feature: str | None) -> list[tuple[str, str, object]]:
    """The numbers that kernels can name, as they are now, whichever file they came from."""
    return sorted(
        (module, name, value)
        for module in list(sys.modules)
        if module.startswith(f"{_PACKAGE}.") or module == feature
        for name, value in vars(sys.modules[module]).items()
        if name.isupper() and isinstance(value, int | float)
    )


def fingerprint(feature: str | None = None, source: bytes = b"") -> str:
    """The cache's key: a hash of everything that goes into the kernels' machine code."""
    versions = sys.version_info[:3], numba.__version__, llvmlite.__version__, np.__version__
    everything = sorted(SOURCES.items()), source, _constants(feature), versions, native.target()
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


_VERSIONS_KEPT = 32  # of each bundle: for other installs and processors that share a folder
_CHECKSUM_BYTES = 32
_DRAFT = re.compile(r".+-\w+\.[0-9a-f]{32}")  # as `_replace` names them
_DRAFT_SECONDS = 600  # a younger draft may belong to a process that is still writing it
_warned = False


def folders() -> list[Path]:
    """Where the files are looked for. They are written to the first that takes them."""
    if chosen := numba.config.CACHE_DIR:  # NUMBA_CACHE_DIR
        return [Path(chosen, "replaycompact")]
    found = [Path(__file__).with_name("__pycache__")]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # A user with no home gets the tilde back.
    return [*found, Path(home, "replaycompact")] if os.path.isabs(home) else found


def find(bundle: str, key: str) -> tuple[Path, bytes] | None:
    """The first sound file that holds this code, and the code."""
    name = _name(bundle, key)
    for folder in folders():
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, code):
                return folder / name, code
    return None


def write(bundle: str, key: str, code: bytes) -> None:
    """Keep the code if any folder can, and otherwise say why not, once."""
    global _warned
    name, failures = _name(bundle, key), []
    for folder in folders():
        try:
            _replace(folder / name, _checksum(name, code) + code)
        except OSError as error:
            failures.append(f"{folder} ({error.strerror or error})")
        else:
            return _prune(folder, bundle)
    if not _warned:
        _warned = True
        logging.getLogger("replaycompact").warning(
            "replaycompact cannot cache its kernels in %s, so each new process compiles them "
            "again. Set NUMBA_CACHE_DIR to a folder that can be written.",
            " or ".join(failures),
        )


def _name(bundle: str, key: str) -> str:
    return f"{bundle}-{key}.kernels"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read: root fills a container's cache.
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _prune(folder: Path, bundle: str) -> None:
    with contextlib.suppress(OSError):  # another process is at it too, or owns the files
        paths = sorted(folder.glob(_name(bundle, "*")), key=lambda path: path.stat().st_mtime)
        for path in paths[:-_VERSIONS_KEPT]:
            path.unlink()


def prune_drafts() -> None:
    """Delete the unfinished files that killed processes have left."""
    for folder in folders():
        with contextlib.suppress(OSError):  # as in `_prune`
            for path in folder.iterdir():
                if (
                    _DRAFT.fullmatch(path.name)
                    and time.time() - path.stat().st_mtime > _DRAFT_SECONDS
                ):
                    path.unlink()
