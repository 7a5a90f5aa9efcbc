"""Fill the cache of CPU kernels beforehand: `python -m replaycompact.precompile`."""

from __future__ import annotations

import argparse
import sys

from .kernels.on_numba import bundles, cache, native
from .kernels.on_numba.fingerprint import fingerprint


def main() -> None:
    argparse.ArgumentParser(
        "python -m replaycompact.precompile",
        description="Compile all the CPU kernels into the cache, so that no later program waits.",
        epilog="NUMBA_CACHE_DIR chooses the folder, and NUMBA_CPU_NAME the processor.",
    ).parse_args()
    bundles.load(*bundles.ALL)
    key = fingerprint()
    found = [cache.find(bundle.name, key) for bundle in bundles.ALL]
    if None in found:
        sys.exit("The kernels were compiled, but are not cached.")
    folders = sorted({str(path.parent) for path, _ in filter(None, found)})
    print(f"The kernels for {native.target()[1]} processors are cached in {' and '.join(folders)}.")


if __name__ == "__main__":
    main()
