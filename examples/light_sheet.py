"""Takes a stage-scanned light sheet through flat field, deskew, deconvolution and a projection, to OME-Zarr.

python examples/light_sheet.py FOLDER

It makes its own scan of three beads, and needs tifffile.
"""

import sys
from pathlib import Path

import numpy as np
import tifffile

import tilewright as tw

ANGLE, STEP, PIXEL = 60, 0.4, 0.1  # Degrees and micrometres. So each plane lies two pixels further along y.
BEADS = [(10, 60, 20), (16, 75, 48), (22, 90, 70)]  # As z, y and x, once upright.
BLUR = (1.2, 2.0, 2.0)  # The microscope's, in voxels.


@tw.task(halo=0, dtype="float32")
def flat_field(tile, flat, *, dark: float = 100):
    """`flat` is one plane. It comes with a length of 1 along z, so it divides every plane of the tile."""
    return (tile.astype("float32") - dark) / flat


def spot(z, y, x):
    return np.exp(-sum((distance / sigma) ** 2 for distance, sigma in zip((z, y, x), BLUR, strict=True)) / 2)


def make_scan(folder):
    z, y, x = np.ogrid[:32, :96, :96]
    light = sum(5000 * spot(z - a, y + 2 * z - b, x - c) for a, b, c in BEADS)
    flat = (1 - ((x[0] - 48) ** 2 + (y[0] - 48) ** 2) / 8000).astype("float32")
    scan = np.random.default_rng(0).poisson(100 + flat * (light + 5)).astype("uint16")
    tifffile.imwrite(folder / "scan.tif", scan, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(folder / "flat.tif", flat)
    tifffile.imwrite(folder / "psf.tif", spot(*np.ogrid[-4:5, -7:8, -7:8]).astype("float32"))


def main(folder):
    folder = Path(folder)
    if not (folder / "psf.tif").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make_scan(folder)
    tw.run(
        folder / "scan.tif",
        folder / "projection.ome.zarr",
        flat_field,
        tw.ops.deskew(angle=ANGLE, step=STEP),
        tw.ops.deconvolve(psf=folder / "psf.tif", iterations=10),
        tw.ops.reduce(axis="z", method="max"),
        inputs={"flat": folder / "flat.tif"},
        pixel_size=f"y:{PIXEL}um,x:{PIXEL}um",
        pyramid=1,
        inline=True,  # Without it, every GPU or core gets a worker.
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
