"""`tilewright report`: writes one HTML page that needs no other file. It changes nothing in the output.

The page has no script. For an array it shows slices of the source and the result, a map of the chunks with the first
1,000 failed tiles, the throughput of all runs end to end, each phase's time in the last run that computed, each error
once, and the job. The slices pass through a finished chunk, within what the run's region or mask selects. Labels are
drawn over the source, or on black if that holds labels too or the job has `affine` or `deskew`.
"""

import os
import time
from pathlib import Path

from tilewright._inspect import status
from tilewright._report.array_section import array_section
from tilewright._report.markup import Html, document, note, state_badge, tag, truncate
from tilewright._report.times import format_timestamp
from tilewright._report.zoom import asked_box
from tilewright.core.errors import RefusedError, refusing_unreadable
from tilewright.core.grid import Box
from tilewright.core.result import OutputResult, Result, total_counts
from tilewright.storage.locations import store_at
from tilewright.storage.outputs.overwriting.provenance import image_of_level
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.patterns import NAME

_TITLE = "Tilewright report"
_MAX_SECTIONS = 48  # Further arrays have just their row in the table.
# Sections are sorted by the state of their array, with those that need attention first.
_STATE_ORDER = {"failed": 0, "running": 1, "complete": 3}
_OTHER_STATES_ORDER = 2


def write_report(output: str, to: Path | None, region: str | None = None) -> Path:
    """Writes the report on an output, and returns its path. The only file that it replaces is an earlier report.

    Its slices keep to `region`, which is in the output's own pixels.
    """
    result = status(output)
    store = store_at(output)
    while NAME in store.root:  # A pattern goes by the folder that holds its arrays.
        store = store.split()[0]
    with refusing_unreadable():
        image = _image_or_self(store)
        outputs = [store_at(output), *(store_at(array.path) for array in result.outputs)]
        path = _destination(image, outputs if image is store else [image, *outputs], to)
        content = _render(image, result, region)
    try:
        if _holds_other_content(path):
            raise RefusedError(f"{path} already exists, and is not a report. Choose another file with --to.")
        path.write_bytes(content)
    except OSError as error:
        raise RefusedError(f"Cannot write {path}: {error.strerror}. Choose another place with --to.") from None
    return path


def _holds_other_content(path: Path) -> bool:
    """Whether a file holds anything but an earlier report."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        head = file.read(8192)
    return not (head.startswith(b"<!doctype html>") and f"{_TITLE}</title>".encode() in head)


def _destination(store: Store, outputs: list[Store], to: Path | None) -> Path:
    """The path of the report. It is never inside an output, where a stray file would stop --overwrite."""

    def is_inside_output(path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return not store.remote and any(real_path.is_relative_to(os.path.realpath(output.root)) for output in outputs)

    if to is None:
        name = Path(f"{_store_name(store).replace('.zarr/', '/').removesuffix('.zarr').replace('/', '-')}-report.html")
        return Path(store.root).parent / name if is_inside_output(name) else name.absolute()
    to = Path(os.path.expanduser(to))
    if is_inside_output(to):
        raise RefusedError(f"{to} is inside the output {store}. Give --to a file outside it.")
    return to.absolute()


def _render(store: Store, result: Result, region: str | None) -> bytes:
    """The page: a table of the arrays unless there is only one, then a section for each that has been begun."""
    only_array = len(result.outputs) == 1 and result.state == result.outputs[0].state
    begun = (output for output in result.outputs if output.stages or only_array)
    detailed = sorted(begun, key=lambda output: _STATE_ORDER.get(output.state, _OTHER_STATES_ORDER))[:_MAX_SECTIONS]
    anchors = {output.path: f"array-{number}" for number, output in enumerate(detailed)}
    zooms = {} if region is None else _zooms(detailed, region)
    body = [tag("header", tag("h1", _TITLE), note(f"{store} as of {format_timestamp(time.time())}"))]
    if not only_array:
        body.append(_overview(store, result, anchors))
    for output in detailed:
        section = array_section(output, _array_name(store, output), zooms.get(output.path), only_array=only_array)
        body.append(tag("section", section, id=anchors[output.path]))
    body.append(note("Progress is as the ledger tells it. “tilewright verify” checks that against the chunks."))
    return document(f"{_store_name(store)}: {_TITLE}", *body)


def _zooms(outputs: list[OutputResult], region: str) -> dict[str, Box | RefusedError]:
    """The box that a region names in each output, by its path. Refuses a region that suits none."""
    zooms = {output.path: asked_box(store_at(output.path), region) for output in outputs}
    errors = [zoom for zoom in zooms.values() if isinstance(zoom, RefusedError)]
    if errors and len(errors) == len(zooms):
        raise errors[0]
    return zooms


def _image_or_self(store: Store) -> Store:
    """The OME-Zarr image that an array is a level of, or else the store itself."""
    image = image_of_level(store)
    return image.group if image else store


def _store_name(store: Store) -> str:
    """A store's name. One that is only a number, as a well's field is, comes after those of the folders above it."""
    parent, name = store.split()
    return f"{_store_name(parent)}/{name}" if name.isdigit() else name


def _array_name(store: Store, output: OutputResult) -> str:
    """The store's name, and an array's path within it. An image's level goes by the image."""
    return _store_name(store) + _image_or_self(store_at(output.path)).root.removeprefix(store.root)


def _overview(store: Store, result: Result, anchors: dict[str, str]) -> Html:
    """The table of all the arrays. `anchors` has the id of each array's section, by its path, if it has one."""
    rows = [tag("tr", *(tag("th", title) for title in ("Array", "State", "Done", "Error")))]
    for output in result.outputs:
        name = _array_name(store, output)
        counts = total_counts(output.stages)
        columns = [
            tag("a", name, href=f"#{anchors[output.path]}") if output.path in anchors else name,
            state_badge(output.state),
            f"{counts.done:,} of {counts.total:,}" if output.stages else "not begun",
            truncate(output.error or "", 300),
        ]
        rows.append(tag("tr", *(tag("td", column) for column in columns)))
    complete = sum(output.state == "complete" for output in result.outputs)
    heading = tag("span", f"{complete:,} of {len(result.outputs):,} arrays complete")
    parts = [tag("h2", heading, state_badge(result.state))]
    if result.error:
        parts.append(tag("p", result.error, class_="error"))
    if len(anchors) < len(result.outputs):
        parts.append(
            note(f"{len(anchors)} are shown below, the unfinished first. For another, report on its own path.")
        )
    return tag("section", *parts, tag("div", tag("table", *rows), class_="arrays"))
