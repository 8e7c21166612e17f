"""`deconvolve` against scikit-image on the whole array."""

import numpy as np
import pytest
import tifffile
from scipy import signal
from skimage.restoration import richardson_lucy
from support import assert_same, read, run, write
from support.commands import invoke
from support.cubes import computed, random_layout, random_shape, write_randomly

import tilewright as tw
from tilewright.ops import deconvolve, reduce
from tilewright.tasks.compute import context


def blurred_beads(random, shape, radii):
    """A noisy image, and its PSF, which is not symmetric."""
    psf = np.exp(
        -sum(
            (2.5 * (x - 0.3) / r) ** 2 / 2
            for x, r in zip(np.ogrid[tuple(slice(-r, r + 1) for r in radii)], radii, strict=True)
        )
    )
    beads = 20 + 5000 * (random.random(shape) < 0.01)
    return random.poisson(signal.fftconvolve(beads, psf / psf.sum(), "same")).astype("uint16"), psf


@pytest.mark.parametrize("seed", range(6))
def test_it_is_close_to_the_whole_arrays_and_no_layout_changes_a_bit(seed, source, output, fresh):
    random, rank = np.random.default_rng(seed), 2 + seed % 2
    shape = random_shape(random, rank, *[(50, 80), (20, 30)][rank - 2])
    data, psf = blurred_beads(random, shape, random_shape(random, rank, 1, 6 - rank))
    write_randomly(random, source, data)
    step = deconvolve(psf, count := int(random.integers(3, 15)), block=16)
    run(source, output, step, **random_layout(random, shape))
    expected = richardson_lucy(data.astype(float), psf, count, clip=False)
    assert np.abs(read(output) - expected).max() < 0.005 * expected.max()
    run(source, other := fresh(), step, chunks=32, shards="none")
    assert_same(read(other), read(output))


@pytest.mark.parametrize("name", ["psf.tif", "psf.npy"])
def test_channels_are_kept_apart_and_the_psf_is_part_of_the_job(name, source, output, tmp_path):
    data, psf = blurred_beads(np.random.default_rng(0), (40, 40), (3, 3))
    write(source, stack := np.stack([data, data[::-1] // 2]), (1, 16, 16), dimension_names="cyx")
    save = tifffile.imwrite if name.endswith("tif") else np.save
    save(tmp_path / name, psf)
    words = "run", source, output, "deconvolve", f"psf={tmp_path / name}", "iterations=5", "--inline"
    invoke(*words)
    expected = [richardson_lucy(channel.astype(float), psf, 5, clip=False) for channel in stack]
    np.testing.assert_allclose(read(output), expected, rtol=1e-3)
    save(tmp_path / name, psf**2)
    assert "different job" in invoke(*words, status=2).output


def test_missing_pixels_make_no_edge(source, output):
    data = np.full((60, 60), 100, "int16")
    data[28:32, 25:35] = -1
    write(source, data, 30, attributes={"_FillValue": -1})
    run(source, output, deconvolve(np.ones((3, 3)), 5))
    np.testing.assert_allclose(read(output)[15:45, 15:45], np.where(data < 0, np.nan, 100)[15:45, 15:45], rtol=1e-5)


def test_a_chain_equals_separate_jobs_and_an_edit_stays_local(source, output, fresh):
    data, psf = blurred_beads(np.random.default_rng(0), (4, 64, 64), (1, 2, 2))
    array = write(source, data, (2, 16, 16))
    steps = deconvolve(psf, 3, block=16), reduce(0, "max")
    run(source, output, *steps)
    array[1, 2, 2] = 9000
    assert 1 <= computed(run(source, output, *steps)) <= 4
    run(source, sharp := fresh(), steps[0])
    run(sharp, projected := fresh(), steps[1])
    assert_same(read(output), read(projected))


def test_it_resumes_within_a_tile(source, output, fresh, monkeypatch):
    data, psf = blurred_beads(np.random.default_rng(0), (24, 24), (2, 2))
    write(source, data, 24)
    run(source, clean := fresh(), deconvolve(psf, 10))
    iterations, limit = [], 6

    def iterate(self, step, state, count, original=context.Context.iterate):
        def counted(estimate):
            if len(iterations) == limit:
                raise RuntimeError("The worker is lost.")
            iterations.append(None)
            return step(estimate)

        return original(self, counted, state, count)

    monkeypatch.setattr(context, "SAVE_SECONDS", -1)
    monkeypatch.setattr(context.Context, "iterate", iterate)
    with pytest.raises(tw.FailedError, match="worker is lost"):
        run(source, output, deconvolve(psf, 10))
    limit = None
    run(source, output, deconvolve(psf, 10))
    assert len(iterations) == 10
    assert_same(read(output), read(clean))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (deconvolve("absent.npy"), "cannot read the PSF absent.npy"),
        (deconvolve("psf.png"), "must be a TIFF or a .npy file"),
        (deconvolve([1, -1, 1]), "none below"),
        (deconvolve([1, np.nan, 1]), "finite real numbers"),
        (deconvolve(np.ones((3, 3, 3))), "the PSF has 3 axes, but the array has 2"),
        (deconvolve([1, 2, 1], 0), "iterations must be a whole number, 1 or more"),
    ],
)
def test_bad_parameters_are_refused(step, message, source, output):
    write(source, np.ones((4, 4)), 2)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)
