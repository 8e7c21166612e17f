"""`tilewright preview`: computes a box of a result, and writes a picture of it."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from tilewright._preview import computing_on
from tilewright._report import preview_picture
from tilewright._report.png import has_title
from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.core.errors import FailedError, RefusedError, TilewrightError, refusing_unreadable
from tilewright.tasks.compute.arrays import to_host
from tilewright.tasks.planning.option_values import parse_region
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.preview.preview import Preview
from tilewright.tasks.steps.step import Step
from tilewright.tasks.worker.messages import Fault


def write_preview(source: str, steps: Sequence[Step], to: Path, options: RunOptions) -> list[str]:
    """Writes the picture, and returns the lines that describe it."""
    to = to.expanduser()
    with showing_messages(ProgressDisplay(quiet=options["quiet"])):
        with refusing_unreadable():
            _require_free(to, overwrite=options["overwrite"])
            preview = Preview(source, steps, options)
        if 0 in preview.result.shape:
            raise RefusedError("The result has no pixels, so there is nothing to draw.")
        box = parse_region(options["region"], preview.result) or preview_picture.middle_region(preview)
        try:
            with computing_on(options["device"]) as device:
                values = to_host(preview.compute(box, device))
        except TilewrightError:
            raise
        except Exception as error:
            fault = Fault.of(error)
            raise FailedError(f"The preview failed: {fault.summary}\n{fault.traceback}".rstrip()) from None
        picture = preview_picture.draw(preview, box, values)

    temporary = to.with_name(f".{secrets.token_hex(8)}.png")
    try:
        temporary.write_bytes(picture.png)
        os.replace(temporary, to)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise FailedError(f"Cannot write {to}: {error.strerror}.") from None
    return [str(to), *picture.captions]


def _require_free(to: Path, *, overwrite: bool) -> None:
    """Refuses a place for the picture where it cannot be written, or would replace anything but an earlier preview."""
    if to.suffix.lower() != ".png":
        raise RefusedError(f"The picture is a PNG, so --to must end in .png, but is {to}.")
    if not to.parent.is_dir():
        raise RefusedError(f"There is no folder {to.parent} for the picture. Make it, or choose another --to.")
    if to.exists() and not to.is_file():
        raise RefusedError(f"{to} is not a file. Choose another --to.")
    if to.exists() and not overwrite and not has_title(to, preview_picture.TITLE):
        raise RefusedError(f"{to} exists, and is not an earlier preview. Choose another --to, or add --overwrite.")
