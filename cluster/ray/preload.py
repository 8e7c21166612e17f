"""What a worker's process imports as it starts on a node of Tilewright's own, while it waits to become an actor.

Ray has yet to give it a GPU, so nothing here may start CUDA. zarr imports CuPy, but that alone does not start it.
"""

import contextlib
import gc

from tilewright.cluster.ray import compat

_for_life = contextlib.ExitStack()
_for_life.enter_context(compat.without_serializer_addons())

gc.disable()  # Imports make many objects and little garbage.
try:
    import zarr  # noqa: F401  Every stage reads metadata with it.

    import tilewright.cluster.ray.actor  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
