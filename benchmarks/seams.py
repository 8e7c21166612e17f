"""Counts the objects that an instance task splits or merges when its model's borders move from tile to tile.

usage: python benchmarks/seams.py [--axes 2|3] [--halos N ...] [--moves N ...] [--seeds N] [--drops]

The source holds packed objects of about 16 pixels across. The model returns them with their borders moved, in each
tile anew, and in each of four ways. Tiles are small, so that a seam cuts two in five objects, or most in 3-D.
"""

import argparse
import itertools

import numpy as np
from scipy import ndimage, spatial

import tilewright as tw

DIAMETER = 16
TILES = {2: (64, 7), 3: (32, 3)}  # By the number of axes: a tile's length, and the tiles along each axis.
WAYS = ("shifted", "warped", "ragged", "grown")


def packed_objects(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Objects around scattered points, away from the array's edge. An odd seed leaves gaps between some."""
    random = np.random.default_rng(seed)
    points = random.integers(0, shape, (3 * np.prod(shape) // DIAMETER ** len(shape), len(shape)))
    is_kept = np.ones(len(points), bool)
    for first, second in sorted(spatial.KDTree(points).query_pairs(0.72 * DIAMETER)):
        is_kept[second] &= not is_kept[first]
    labels = np.zeros(shape, np.int32)
    labels[tuple(points[is_kept].T)] = np.arange(1, is_kept.sum() + 1)
    distance, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    labels = labels[tuple(nearest)]
    if seed % 2:
        labels *= distance <= DIAMETER * random.uniform(0.35, 0.6, labels.max() + 1)[labels]
    return without_edge_objects(labels, 4)


def without_edge_objects(labels: np.ndarray, depth: int) -> np.ndarray:
    at_edge = np.ones(labels.shape, bool)
    at_edge[(slice(depth, -depth),) * labels.ndim] = False
    return labels * ~np.isin(labels, labels[at_edge])


def moved(labels: np.ndarray, way: str, move: int, random: np.random.Generator) -> np.ndarray:
    """The labels, with borders that have moved by up to so many pixels along each axis."""
    axes = labels.ndim
    if way == "grown":  # Of any two neighbours, one grows into the other.
        ranks = random.permutation(labels.max() + 1)
        labels = ranks[labels]
        for _ in range(move):
            labels = ndimage.grey_dilation(labels, footprint=ndimage.generate_binary_structure(axes, 1))
        return np.argsort(ranks)[labels]
    grain = {"shifted": max(labels.shape), "warped": DIAMETER // 2, "ragged": 1}[way]  # So many pixels move as one.
    positions = np.indices(labels.shape)
    moves = random.integers(-move, move + 1, (axes, *(length // grain + 1 for length in labels.shape)))
    return ndimage.map_coordinates(labels, positions + moves[:, *(positions // grain)], order=0, mode="nearest")


def trial(truth: np.ndarray, halo: int, way: str, move: int, seed: int, drops: bool) -> np.ndarray:
    """The objects that the model found, the extra ones in the result, and those that the result lacks."""
    length = TILES[truth.ndim][0]
    is_found = np.zeros(truth.max() + 1, bool)
    tables = {}
    for index in np.ndindex(*(size // length for size in truth.shape)):
        core = [slice(n * length, (n + 1) * length) for n in index]
        extent = tuple(slice(max(span.start - halo, 0), span.stop + halo) for span in core)
        origin = tuple(span.start for span in extent)
        labels = moved(truth[extent], way, move, np.random.default_rng([seed, *index]))
        tables[origin] = labels = without_edge_objects(labels, 1) if drops else labels
        within = tuple(slice(span.start - start, span.stop - start) for span, start in zip(core, origin, strict=True))
        is_found[labels[within]] = True
    is_found[0] = False

    model = tw.task(halo=halo, instances=True, version=1)(lambda tile, context: tables[tuple(context.origin)])
    result = tw.preview(truth, model, tile=length)
    shared = np.zeros((result.max() + 1, len(is_found)), int)
    np.add.at(shared, (result[truth > 0], truth[truth > 0]), 1)
    surplus = np.bincount(shared.argmax(axis=1)[1:], minlength=len(is_found)) - is_found
    return np.array([is_found.sum(), surplus.clip(0).sum(), (-surplus).clip(0).sum()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axes", type=int, choices=(2, 3), default=2)
    parser.add_argument("--halos", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--moves", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--drops", action="store_true", help="the model drops the objects at its tile's edge")
    arguments = parser.parse_args()
    length, count = TILES[arguments.axes]
    truths = [packed_objects((length * count,) * arguments.axes, seed) for seed in range(arguments.seeds)]
    for halo, move in itertools.product(arguments.halos, arguments.moves):
        cases = itertools.product(enumerate(truths), WAYS)
        found, extra, lost = sum(trial(truth, halo, way, move, seed, arguments.drops) for (seed, truth), way in cases)
        print(
            f"halo {halo}, borders moved by {move}: of {found:,} objects, {extra} split and {lost} merged", flush=True
        )


if __name__ == "__main__":
    main()
