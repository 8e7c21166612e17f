"""`tilewright demo`: runs a job on a synthetic volume, kills it part-way, and resumes it."""

import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilewright._inspect import status, verify
from tilewright._report.png import encode_png
from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.locations import store_at

_SHAPE = (96, 512, 512)
_CHUNKS = (32, 64, 64)
_STEPS = ["median", "size=3", "gaussian", "sigma=1,1.5,1.5", "--tile", "32,64,64"]
_DEMO_ATTRIBUTE = "tilewright_demo"  # Marks the arrays that a later demo may delete.


def run_demo(folder: Path) -> None:
    """Makes a volume in a folder, smooths it with a job that is killed and resumed, and draws before and after."""
    import zarr

    source = folder / "raw.zarr"
    output = folder / "smooth.zarr"
    picture = folder / "before-after.png"
    _delete_earlier_demo(source, output)
    print(f"1. Making a noisy volume of nuclei: {source}", flush=True)
    write_volume(source)

    words = ["run", str(source), str(output), *_STEPS]
    command = [sys.executable, "-m", "tilewright", *words]
    print(f"\n2. Starting a job, and killing it with SIGKILL part-way:\n   tilewright {shlex.join(words)}", flush=True)
    with subprocess.Popen(command) as process:
        while process.poll() is None and not _is_a_quarter_done(output):
            time.sleep(0.02)
        process.kill()
    if process.returncode > 0:  # It is negative if the process was killed.
        raise FailedError("The demo's job did not run; its message is above.")
    counts = status(output).objects
    print(f"\n   Killed, with {counts.done} of {counts.total} chunks recorded.", flush=True)

    print("\n3. Running the same command again:", flush=True)
    if subprocess.run(command, check=False).returncode:
        raise FailedError("The demo's job did not complete; its message is above.")

    verify(output)
    before, after = (np.asarray(zarr.open_array(path, mode="r")[_SHAPE[0] // 2]) for path in (source, output))
    picture.write_bytes(_side_by_side_png(before, after))
    print(f"\n4. Every checksum is right. Before and after: {picture}")


def write_volume(path: Path) -> None:
    """Stores the demo's volume of nuclei."""
    import zarr

    zarr.create_array(
        path, data=_synthetic_nuclei(), chunks=_CHUNKS, dimension_names=list("zyx"), attributes={_DEMO_ATTRIBUTE: True}
    )


def _delete_earlier_demo(*paths: Path) -> None:
    """Deletes the arrays at these paths. If any is not an earlier demo's, it refuses and deletes nothing."""
    existing = [path for path in paths if path.exists()]
    for path in existing:
        if not _is_demo_array(path):
            raise RefusedError(f"{path} exists, and the demo did not make it. Give the demo another folder.")
    for path in existing:
        shutil.rmtree(path)


def _is_demo_array(path: Path) -> bool:
    try:
        return bool(read_metadata(store_at(path)).attributes.get(_DEMO_ATTRIBUTE))
    except RefusedError:
        return False


def _is_a_quarter_done(output: Path) -> bool:
    try:
        counts = status(output).objects
    except RefusedError:  # The job has not created its output yet.
        return False
    return counts.done > counts.total // 4


def _side_by_side_png(before: NDArray[np.uint16], after: NDArray[np.uint16]) -> bytes:
    """A PNG of two images with a white gap between them, both in the contrast of the first."""
    gap = np.full((len(before), 8), before.max())
    contrast = np.percentile(before, (1, 99.8))
    return encode_png(np.interp(np.hstack([before, gap, after]), contrast, (0, 255)).astype(np.uint8))


def _synthetic_nuclei() -> NDArray[np.uint16]:
    """A volume of textured ellipsoids on a dim background, with the shot noise of a short exposure."""
    from scipy import ndimage

    random = np.random.default_rng(0)
    light = np.full(_SHAPE, 4, np.float32)  # The photons that each voxel can expect.
    texture = ndimage.gaussian_filter(random.standard_normal((64, 64, 64), np.float32), 2)
    texture = 1 + 0.25 * texture / texture.std()
    offsets = np.ogrid[-32:32, -32:32, -32:32]  # Each nucleus is drawn in a cube of 64 voxels a side.
    for _ in range(150):
        corner = [random.integers(0, length - 63) for length in _SHAPE]
        radii = random.uniform((8, 12, 12), (12, 24, 24))
        squared_distance = sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True))
        ellipsoid = np.clip(4 * (1 - squared_distance), 0, 1)  # It has a soft edge.
        nucleus = random.uniform(10, 26) * ellipsoid * np.roll(texture, corner, (0, 1, 2))
        cube = light[tuple(slice(start, start + 64) for start in corner)]
        np.maximum(cube, nucleus, out=cube)
    return (100 + 20 * random.poisson(light)).astype(np.uint16)
