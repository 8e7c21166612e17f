"""Makes a process's CUDA context while CuPy is imported. Neither needs the other, and the first mostly waits."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def making_context() -> Iterator[None]:
    """Makes the first visible GPU's primary context, which is the one that CuPy uses, while the block runs."""
    if "cupy" in sys.modules:
        yield
        return
    thread = threading.Thread(target=_retain_primary_context, name="cuda", daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _retain_primary_context() -> None:
    """Ignores any failure: CuPy will meet it too, and name it."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        device, context = ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), 0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
