"""`tilewright report`: one HTML page that needs nothing else. It changes nothing in the output."""

import os
import time
from pathlib import Path

from tilewright._inspect import status
from tilewright._report.array_section import badge, section, spell_time
from tilewright._report.markup import Html, clipped, note, page, tag
from tilewright.core.errors import RefusedError, refusing_unreadable
from tilewright.core.result import OutputResult, Result, summed
from tilewright.storage.locations import store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.patterns import NAME

_TITLE = "Tilewright report"
_SECTIONS = 48  # Further arrays have just their row in the table.
_URGENCY = {"failed": 0, "running": 1, "complete": 3}


def write_report(output: str, to: Path | None) -> Path:
    result = status(output)
    store = store_at(output)
    while NAME in store.root:  # A pattern goes by the folder that holds its arrays.
        store = store.split()[0]
    path = _destination(store, [store_at(output), *(store_at(each.path) for each in result.outputs)], to)
    with refusing_unreadable():
        content = _page(store, result)
    try:
        if _is_foreign(path):
            raise RefusedError(f"{path} already exists, and is not a report. Choose another file with --to.")
        path.write_bytes(content)
    except OSError as error:
        raise RefusedError(f"Cannot write {path}: {error.strerror}. Choose another place with --to.") from None
    return path


def _is_foreign(path: Path) -> bool:
    """Whether it holds anything but an earlier report."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        head = file.read(8192)
    return not (head.startswith(b"<!doctype html>") and f"{_TITLE}</title>".encode() in head)


def _destination(store: Store, outputs: list[Store], to: Path | None) -> Path:
    """Never inside an output, where a stray file would stop --overwrite."""

    def inside(path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not store.remote and any(real.is_relative_to(os.path.realpath(each.root)) for each in outputs)

    if to is None:
        name = f"{store.split()[1].removesuffix('.zarr')}-report.html"
        return Path(store.root).parent / name if inside(Path(name)) else Path(name).absolute()
    if inside(to := Path(os.path.expanduser(to))):
        raise RefusedError(f"{to} is inside the output {store}. Give --to a file outside it.")
    return to.absolute()


def _page(store: Store, result: Result) -> bytes:
    alone = len(result.outputs) == 1 and result.state == result.outputs[0].state
    begun = (output for output in result.outputs if output.stages or alone)
    detailed = sorted(begun, key=lambda output: _URGENCY.get(output.state, 2))[:_SECTIONS]
    anchors = {output.path: f"array-{number}" for number, output in enumerate(detailed)}
    body = [tag("header", tag("h1", _TITLE), note(f"{store} as of {spell_time(time.time())}"))]
    if not alone:
        body.append(_table(store, result, anchors))
    for output in detailed:
        body.append(tag("section", section(output, _name(store, output), alone=alone), id=anchors[output.path]))
    body.append(note("Progress is as the ledger tells it. “tilewright verify” checks that against the chunks."))
    return page(f"{store.split()[1]}: {_TITLE}", *body)


def _name(store: Store, output: OutputResult) -> str:
    return store.split()[1] if output.path == store.root else output.path.removeprefix(store.root + "/")


def _table(store: Store, result: Result, anchors: dict[str, str]) -> Html:
    rows = [tag("tr", *(tag("th", title) for title in ("Array", "State", "Done", "Error")))]
    for output in result.outputs:
        name, counts = _name(store, output), summed(output.stages)
        cells = [
            tag("a", name, href=f"#{anchors[output.path]}") if output.path in anchors else name,
            badge(output.state),
            f"{counts.done:,} of {counts.total:,}" if output.stages else "not begun",
            clipped(output.error or "", 300),
        ]
        rows.append(tag("tr", *(tag("td", cell) for cell in cells)))
    complete = sum(output.state == "complete" for output in result.outputs)
    parts = [tag("h2", tag("span", f"{complete:,} of {len(result.outputs):,} arrays complete"), badge(result.state))]
    if result.error:
        parts.append(tag("p", result.error, class_="error"))
    if len(anchors) < len(result.outputs):
        parts.append(
            note(f"{len(anchors)} are shown below, the unfinished first. For another, report on its own path.")
        )
    return tag("section", *parts, tag("div", tag("table", *rows), class_="arrays"))
