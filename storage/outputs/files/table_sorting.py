"""An external merge sort, for tables that do not fit in memory.

Rows are gathered into sorted runs, which are written to the checkpoint as pages. The pages of all runs are then read in
the order of their first keys, so that the rows below the next page's first key are complete, and can be passed on.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import FailedError, FencedError
from tilewright.storage.arrays.tables import (
    Table,
    concatenated,
    decode_table,
    encode_table,
    in_pieces,
    row_count,
    rows_of,
    table_bytes,
)
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.staging import CHECKPOINT, Staging

_FOLDER = f"{CHECKPOINT}/sorting"
_RUN_BYTES = 32 << 20  # The rows that are sorted at once.
_MAX_OPEN_PAGES = 128  # Together they are the size of a run. If more overlap, runs are first merged into longer ones.
_COLUMN_BYTES = 200  # What an array takes besides its values.


class _Page(NamedTuple):
    """Consecutive rows of a run, and where they are stored."""

    first: int  # The key of its first row.
    last: int
    run: str  # The run's key in the store.
    offset: int
    size: int


@contextlib.contextmanager
def sorting_folder(staging: Staging) -> Iterator[None]:
    """A block after which the runs of any sort are deleted, those of a killed one too."""
    try:
        yield
    finally:
        with contextlib.suppress(FencedError, OSError):  # The next run deletes them.
            staging.remove_folder(_FOLDER)


@dataclass(frozen=True)
class TableSorter:
    """Sorts rows by a column of integers, in memory that does not grow with their number. See `sorting_folder`."""

    key: str
    # Puts rows that are laid end to end in their final order. It may combine those with one key.
    arrange: Callable[[Table], Table]
    staging: Staging
    interrupt: InterruptCheck
    _run_numbers: Iterator[int] = field(default_factory=itertools.count)

    def parts(self, tables: Iterable[Table]) -> Iterator[Table]:
        """The arranged rows of tables with the same columns, in rising parts. Each has all the rows of its keys."""
        runs, rest = self._gather(tables)
        if runs:
            runs.append(self._write_run([rest]))
            del rest
            yield from self._merge(self._few_enough(runs))
        elif rest:
            yield rest

    def _gather(self, tables: Iterable[Table]) -> tuple[list[list[_Page]], Table]:
        """The runs that were written, and the remaining rows."""
        runs, waiting, size = [], [], 0
        for table in tables:
            self.interrupt()
            for piece in in_pieces(table, _RUN_BYTES):
                waiting.append(piece)
                size += table_bytes(piece) + _COLUMN_BYTES * len(piece)
                if size >= _RUN_BYTES:
                    waiting = [self.arrange(concatenated(waiting))]
                    if (size := table_bytes(waiting[0])) > _RUN_BYTES // 2:
                        runs.append(self._write_run([waiting.pop()]))
                        size = 0
        return runs, self.arrange(concatenated(waiting)) if waiting else {}

    def _few_enough(self, runs: list[list[_Page]]) -> list[list[_Page]]:
        """Runs with the same rows, which can be merged at once."""
        while len(runs) > _MAX_OPEN_PAGES and _most_open_pages(runs) > _MAX_OPEN_PAGES:
            groups = [runs[start : start + _MAX_OPEN_PAGES] for start in range(0, len(runs), _MAX_OPEN_PAGES)]
            runs = []
            for group in groups:
                runs.append(self._write_run(self._merge(group)))
                self.staging.remove_all([run[0].run for run in group if run])
        return runs

    def _merge(self, runs: Sequence[list[_Page]]) -> Iterator[Table]:
        """The arranged rows of these runs, in rising parts."""
        pages = sorted(itertools.chain(*runs), key=lambda page: page.first)
        waiting, size = [], 0
        for page, following in itertools.zip_longest(pages, pages[1:]):
            self.interrupt()
            waiting.append(self._read(page))
            size += table_bytes(waiting[-1])
            if following is None or size >= _RUN_BYTES:
                rows, waiting, size = concatenated(waiting), [], 0
                if following:
                    is_complete = rows[self.key] < following.first
                    waiting, rows = [rows_of(rows, ~is_complete)], rows_of(rows, is_complete)
                if row_count(rows):
                    yield self.arrange(rows)

    def _write_run(self, parts: Iterable[Table]) -> list[_Page]:
        """Stores rising parts as one run."""
        pages, run = [], f"{_FOLDER}/{next(self._run_numbers)}"
        with contextlib.closing(self.staging.draft(run)) as draft:
            for part in filter(None, parts):
                keys = part[self.key]
                rising = part if (keys[1:] >= keys[:-1]).all() else rows_of(part, np.argsort(keys, kind="stable"))
                for rows in in_pieces(rising, _RUN_BYTES // _MAX_OPEN_PAGES):
                    data = encode_table(rows)
                    pages.append(_Page(int(rows[self.key][0]), int(rows[self.key][-1]), run, draft.size, len(data)))
                    draft.append(data)
            draft.commit()
        return pages

    def _read(self, page: _Page) -> Table:
        store = self.staging.store

        def attempt() -> bytes:
            if (reader := store.open(page.run, (page.offset, page.size))) is None:
                return b""
            with reader:
                return bytes(reader.read(page.offset, page.size))

        try:
            return decode_table(retrying(attempt))
        except (ValueError, RuntimeError):
            self.staging.check()
            raise FailedError(f"Something changed {store.path(page.run)}. Run the same command again.") from None


def _most_open_pages(runs: Sequence[list[_Page]]) -> int:
    """The most pages whose ranges of keys have one key in common."""
    edges = sorted(edge for page in itertools.chain(*runs) for edge in ((page.first, 1), (page.last + 1, -1)))
    return max(itertools.accumulate(change for _, change in edges))
