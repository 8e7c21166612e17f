"""A user's tasks, as the released checkpoints have identified them. An edit of their code would be another job."""

import os
import signal

import numpy as np

import tilewright as tw
from tilewright import backend

GAIN = "gain.npy"


@tw.task(halo=1, dtype="float32")
def brighten(tile, *, offset: str, api_key: str, url: str):
    xp, ndi = backend(tile)
    if "DENIED" in os.environ and tile.max() > 250:
        raise OSError(f"{url} denied {api_key}")
    return ndi.maximum_filter(tile, 3).astype(xp.float32) * int(np.load(GAIN)) + int(np.load(offset))


@tw.task(halo=0)
def count_up(tile, context):
    def step(values):
        with open("iterations.log", "a") as log:
            log.write("x")
            if "SUSPEND" in os.environ and log.tell() == 4:
                os.kill(os.getpid(), signal.SIGTERM)
                while not context._run.stop.requested:
                    pass
        return values + 1

    return context.iterate(step, tile, 10)
