"""The start of the `tilewright` command, and of `python -m tilewright`."""

import gc
import sys

from tilewright._cli.head_start import start_ray_if_needed


def main() -> None:
    """Runs the command that the process's arguments name. Ray starts while the rest of the package is imported."""
    start_ray_if_needed(sys.argv[1:])
    gc.disable()  # Imports make many objects and little garbage.
    from tilewright._cli import app

    gc.freeze()
    gc.enable()
    app.main()


if __name__ == "__main__":
    main()
