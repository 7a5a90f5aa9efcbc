"""Fill the cache of CPU kernels beforehand: `python -m replaycompact.precompile`.

The kernels serve all sizes and fields. The command fails if it cannot cache them.

They go to `$NUMBA_CACHE_DIR/replaycompact` if that variable is set. Otherwise they go to
`kernels/on_numba/__pycache__`, or if that cannot be written, to `~/.cache/replaycompact`, which
`XDG_CACHE_HOME` moves. A file is named by a hash of the kernels' sources and constants, the
processor, and the versions of Python, Numba, llvmlite and NumPy.
"""

from __future__ import annotations

import argparse
import sys

from .frames import on_numba as frames
from .frames.compressed import on_numba as compression
from .kernels.on_numba import bundles, cache, native
from .nstep import on_numba as nstep
from .samplers import on_numba as samplers
from .sequences import on_numba as sequences
from .simulation import on_numba as simulation

_FEATURES = nstep, frames, compression, sequences, simulation, samplers
ALL = bundles.ROWS, bundles.COMPACTION, bundles.RUNS, *[feature.BUNDLE for feature in _FEATURES]


def main() -> None:
    argparse.ArgumentParser(
        "python -m replaycompact.precompile",
        description="Compile all the CPU kernels into the cache, so that no later program waits.",
        epilog="NUMBA_CACHE_DIR chooses the folder, and NUMBA_CPU_NAME the processor.",
    ).parse_args()
    bundles.load(*ALL)
    found = [cache.find(bundle.name, bundle.key()) for bundle in ALL]
    if None in found:
        sys.exit("The kernels were compiled, but are not cached.")
    folders = sorted({str(path.parent) for path, _ in filter(None, found)})
    print(f"The kernels for {native.target()[1]} processors are cached in {' and '.join(folders)}.")


if __name__ == "__main__":
    main()
