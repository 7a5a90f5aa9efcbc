"""Execute notebooks in place, and write the plot of a cell tagged "readme" to docs/images/."""

from __future__ import annotations

import argparse
import base64
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from nbclient import NotebookClient
from PIL import Image

from . import SMALL

_ROOT = Path(__file__).parents[2]


def execute(notebook: Any, folder: Path) -> None:
    """Run every cell in a new kernel. An error in one is raised."""
    resources = {"metadata": {"path": folder}}
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        resources=resources,
        record_timing=False,
        coalesce_streams=True,
    )
    with TemporaryDirectory() as private:
        if os.name == "posix":  # elsewhere the kernel listens on loopback
            manager = client.create_kernel_manager()
            manager.transport, manager.ip = "ipc", f"{private}/kernel"
        client.execute()


def rerun(path: Path, images: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    execute(notebook, path.parent)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("name") == "stderr":
                # Warnings hold this machine's paths, so they go to whoever ran this instead.
                print(output.text, file=sys.stderr)
                cell.outputs.remove(output)
            elif "image/png" in output.get("data", {}):
                png = _with_palette(base64.b64decode(output.data["image/png"]))
                output.data["image/png"] = base64.b64encode(png).decode()
                if "readme" in cell.metadata.get("tags", []):
                    images.mkdir(parents=True, exist_ok=True)
                    (images / f"{path.stem}.png").write_bytes(png)
    nbformat.write(notebook, path)


def _with_palette(png: bytes) -> bytes:
    """A plot has few colours, and takes a third of the bytes with a palette."""
    image, packed = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(packed, "png", optimize=True)
    return packed.getvalue()


def main(arguments: Sequence[str] | None = None) -> None:
    known = {path.stem: path for path in sorted(_ROOT.glob("notebooks/*.ipynb"))}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.notebooks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    names = parser.parse_args(arguments).names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no notebook {unknown[0]!r}. Choose from {', '.join(known)}.")
    if os.environ.get(SMALL) == "1":
        parser.error(f"{SMALL} is 1, which would overwrite the full-size results. Unset it.")
    for name in names:
        print(f"Executing notebooks/{name}.ipynb", flush=True)
        rerun(known[name], _ROOT / "docs" / "images")


if __name__ == "__main__":
    main()
