"""Sliding-window inference on a whole array, in plain NumPy and PyTorch, and small networks to try it with."""

import itertools

import numpy as np
import torch

from support import GPU

TOLERANCE = 3e-3 if GPU else 1e-5  # Of the result's range. A GPU convolves in TF32.


def assert_close(actual, expected, tolerance=TOLERANCE):
    spread = np.nanmax(expected) - np.nanmin(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * spread, strict=True)


def predict(model, data):
    """A model's answer for one whole array, with its channels first."""
    with torch.no_grad():
        return model(torch.from_numpy(np.array(data, "f4"))[None])[0].numpy()


def mirrored(data, crop):
    return np.pad(data, [(0, 0), *((n, n) for n in crop)], mode="reflect")


def slide(function, data, window, overlap=0.25, crop=0):
    """The plain average of a function's results on windows of `data`, which has its channels first."""
    window, crop = (np.broadcast_to(each, data.ndim - 1) for each in (window, crop))
    padded, sizes = mirrored(data, crop), window - 2 * crop
    corners = [
        [*range(0, length - size, max(int(size * (1 - overlap)), 1)), length - size]
        for length, size in zip(data.shape[1:], sizes, strict=True)
    ]
    sums, counts = None, np.zeros(data.shape[1:])
    for corner in itertools.product(*corners):
        result = function(padded[(..., *map(slice, corner, corner + window))])
        sums = np.zeros((len(result), *counts.shape)) if sums is None else sums
        sums[(..., *map(slice, corner, corner + sizes))] += result
        counts[tuple(map(slice, corner, corner + sizes))] += 1
    return (sums / counts).astype("f4")


def padded_network(takes=1, makes=2, seed=0):
    """Its result depends on where a window lies, and on which way it faces."""
    torch.manual_seed(seed)
    first, last = torch.nn.Conv2d(takes, 4, 3, padding=1), torch.nn.Conv2d(4, makes, 3, padding=1)
    return torch.nn.Sequential(first, torch.nn.Tanh(), last).eval()


class ValidUNet(torch.nn.Module):
    """A U-Net without padding, as the first was. It takes even windows, and loses 4 pixels on each side."""

    def __init__(self, norm=torch.nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.down = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), norm(4), torch.nn.ReLU())
        self.bottom = torch.nn.Sequential(
            torch.nn.MaxPool2d(2), torch.nn.Conv2d(4, 8, 3), torch.nn.ReLU(), torch.nn.ConvTranspose2d(8, 4, 2, 2)
        )
        self.up = torch.nn.Conv2d(8, 2, 3)
        self.eval()

    def forward(self, batch):
        skip = self.down(batch)
        return self.up(torch.cat([skip[..., 2:-2, 2:-2], self.bottom(skip)], 1))


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.flows = padded_network(makes=2), padded_network(makes=3, seed=1)
        self.eval()

    def forward(self, batch):
        return self.mask(batch), self.flows(batch)
