"""`tilewright demo`."""

import contextlib
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilewright._inspect import status, verify
from tilewright._report.png import png
from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.locations import store_at

_SHAPE, _CHUNKS = (96, 512, 512), (32, 64, 64)
_STEPS = ["median", "size=3", "gaussian", "sigma=1,1.5,1.5", "--tile", "32,64,64"]
_MARK = "tilewright_demo"


def run_demo(folder: Path) -> None:
    import zarr

    source, output, picture = folder / "raw.zarr", folder / "smooth.zarr", folder / "before-after.png"
    _clear(source, output)
    print(f"1. Making a noisy volume of nuclei: {source}", flush=True)
    zarr.create_array(source, data=_nuclei(), chunks=_CHUNKS, dimension_names=list("zyx"), attributes={_MARK: True})
    words = ["run", str(source), str(output), *_STEPS]
    command = [sys.executable, "-m", "tilewright", *words]
    print(f"\n2. Starting a job, and killing it with SIGKILL part-way:\n   tilewright {shlex.join(words)}", flush=True)
    with subprocess.Popen(command) as process:
        while process.poll() is None and not _under_way(output):
            time.sleep(0.02)
        process.kill()
    if process.returncode > 0:
        raise FailedError("The demo's job did not run; its message is above.")
    counts = status(output).objects
    print(f"\n   Killed, with {counts.done} of {counts.total} chunks recorded.", flush=True)

    print("\n3. Running the same command again:", flush=True)
    if subprocess.run(command, check=False).returncode:
        raise FailedError("The demo's job did not complete; its message is above.")
    verify(output)
    before, after = (np.asarray(zarr.open_array(path, mode="r")[_SHAPE[0] // 2]) for path in (source, output))
    both = np.hstack([before, np.full((len(before), 8), before.max()), after])
    picture.write_bytes(png(np.interp(both, np.percentile(before, (1, 99.8)), (0, 255)).astype(np.uint8)))
    print(f"\n4. Every checksum is right. Before and after: {picture}")


def _clear(*paths: Path) -> None:
    """Deletes an earlier demo's arrays, and nothing else."""
    present = [path for path in paths if path.exists()]
    for path in present:
        with contextlib.suppress(RefusedError):
            if read_metadata(store_at(path)).attributes.get(_MARK):
                continue
        raise RefusedError(f"{path} exists, and the demo did not make it. Give the demo another folder.")
    for path in present:
        shutil.rmtree(path)


def _under_way(output: Path) -> bool:
    try:
        counts = status(output).objects
    except RefusedError:
        return False
    return counts.done > counts.total // 4


def _nuclei() -> NDArray[np.uint16]:
    """Textured ellipsoids on a dim background, with the shot noise of a short exposure."""
    from scipy import ndimage

    random = np.random.default_rng(0)
    light = np.full(_SHAPE, 4, np.float32)
    texture = ndimage.gaussian_filter(random.standard_normal((64, 64, 64), np.float32), 2)
    texture = 1 + 0.25 * texture / texture.std()
    offsets = np.ogrid[-32:32, -32:32, -32:32]
    for _ in range(150):
        corner = [random.integers(0, n - 63) for n in _SHAPE]
        radii = random.uniform((8, 12, 12), (12, 24, 24))
        distance = sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True))
        nucleus = random.uniform(10, 26) * np.clip(4 * (1 - distance), 0, 1) * np.roll(texture, corner, (0, 1, 2))
        region = light[tuple(slice(at, at + 64) for at in corner)]
        np.maximum(region, nucleus, out=region)
    return (100 + 20 * random.poisson(light)).astype(np.uint16)
