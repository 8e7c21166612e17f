"""Cellpose on each plane of an image of any size, with all its channels. Needs the package cellpose.

tilewright run image.ome.zarr cells.ome.zarr examples/cellpose_task.py:Cellpose weights=~/.cellpose/models/cpsam

For an image with no axis of channels, add `channels=false`.
"""

from pathlib import Path

from cellpose.models import CellposeModel

import tilewright as tw


@tw.task(
    halo=lambda diameter: {"y": diameter, "x": diameter},
    drop_axes=lambda channels: "c" if channels else (),
    instances=True,
)
class Cellpose:
    def __init__(self, weights: Path, diameter: int = 30, channels: bool = True):
        self.model = CellposeModel(gpu=True, pretrained_model=str(weights))  # It takes the CPU if there is no GPU.
        self.diameter, self.channels = diameter, channels

    def __call__(self, tile):
        image = (tile.get() if hasattr(tile, "get") else tile).reshape(-1, *tile.shape[-2:])
        masks = self.model.eval(image, channel_axis=0, diameter=self.diameter)[0]
        return masks.reshape((1,) * (tile.ndim - 2 - self.channels) + image.shape[1:])
