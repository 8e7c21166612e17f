"""Starts a private Ray before the command line is parsed, if its words suggest that the command will need one.

A wrong guess changes no result. The run takes this Ray only if it would have started one like it, and one that no run
takes ends with the process. This module must stay quick to import: nothing here may import NumPy.
"""

import contextlib
from collections.abc import Sequence

from tilewright.cluster.pools import hardware
from tilewright.cluster.ray import idle_ray
from tilewright.core.cgroups import usable_cores

_COMPUTING_COMMANDS = ("run", "measure", "stats")
_WITHOUT_PRIVATE_RAY = {"--inline", "--address", "--join", "--submit", "--server", "--dry-run", "--help", "-h"}


def needs_private_ray(words: Sequence[str]) -> bool:
    """Whether a command with these arguments is likely to run on a private Ray."""
    names = {word.partition("=")[0] for word in words}
    return len(words) > 1 and words[0] in _COMPUTING_COMMANDS and not names & _WITHOUT_PRIVATE_RAY


def start_ray_if_needed(words: Sequence[str]) -> None:
    """Begins to start a private Ray for the command with these arguments, and returns at once."""
    if needs_private_ray(words):
        may_use_gpus = not {"cpu", "--device=cpu"} & set(words) and hardware.has_cupy()
        with contextlib.suppress(OSError):  # The run will meet it again, and report it.
            idle_ray.start_ahead(usable_cores(), hardware.gpu_count() if may_use_gpus else 0)
