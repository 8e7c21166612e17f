"""Carries a task's code and files to a worker in pieces, so that their size is not limited by any one message."""

import functools
import io
import shutil
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.core.errors import FailedError
from tilewright.tasks.usercode.shipped_files import scratch_folder

PIECE_BYTES = 16 << 20
_BYTES_PER_FILE = 4096  # What a file counts for besides its content, since it takes time to make.


@dataclass(frozen=True, eq=False)
class Piece:
    """A part of a payload, as a command for a worker. Pieces must arrive in order."""

    key: str  # The payload's.
    parts: list[tuple[str | None, NDArray[np.uint8]]]  # Bytes to append to a file, or with None to the code.

    @property
    def size(self) -> int:
        """The bytes that it counts for."""
        return sum(data.size + _BYTES_PER_FILE for _, data in self.parts)


@dataclass(frozen=True, eq=False)
class Payload:
    """All that a worker needs of one task. Make one with `of`."""

    key: str  # A digest of the content.
    code: bytes  # The packed task and parameters.
    files: Mapping[str, bytes]  # By their paths within the worker's folder for this payload.

    @classmethod
    def of(cls, code: bytes, files: Mapping[str, bytes]) -> "Payload":
        """The one payload with this content. `code` must hold digests of the files.

        A task is planned anew for each kind of array in a run, and its weights should be in memory only once.
        """
        key = xxhash.xxh3_128_hexdigest(code)
        return _payloads.setdefault(key, cls(key, code, files))

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The pieces, of about PIECE_BYTES. They are views, not copies."""
        pieces: list[Piece] = []
        room = 0
        for path, data in self._parts():
            if data.size > room or room <= 0:
                pieces.append(Piece(self.key, []))
                room = PIECE_BYTES
            pieces[-1].parts.append((path, data))
            room -= data.size + _BYTES_PER_FILE
        return pieces

    def _parts(self) -> Iterator[tuple[str | None, NDArray[np.uint8]]]:
        for path, content in [(None, self.code), *self.files.items()]:
            data = np.frombuffer(content, np.uint8)
            for start in range(0, max(data.size, 1), PIECE_BYTES):  # An empty file has a part too.
                yield path, data[start : start + PIECE_BYTES]


_payloads: weakref.WeakValueDictionary[str, Payload] = weakref.WeakValueDictionary()


class Delivery(NamedTuple):
    """A payload that has arrived."""

    code: bytes
    folder: Path | None  # It holds the files, if the task has any.


class Inbox:
    """A worker's payloads. Files go straight to disk. The code stays in memory, as it may hold secrets."""

    def __init__(self) -> None:
        self._code: dict[str, io.BytesIO] = {}
        self._folders: dict[str, Path] = {}
        self._errors: dict[str, OSError] = {}

    def receive(self, piece: Piece) -> None:
        """Stores a piece. An error is kept for `delivery` to raise."""
        if piece.key in self._errors:
            return
        try:
            for path, data in piece.parts:
                if path is None:
                    self._code.setdefault(piece.key, io.BytesIO()).write(data.data)
                else:
                    self._append(piece.key, path, data)
        except OSError as error:
            self._errors[piece.key] = error

    def _append(self, key: str, path: str, data: NDArray[np.uint8]) -> None:
        if key not in self._folders:
            self._folders[key] = scratch_folder()
        file = self._folders[key] / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(data.data)

    def delivery(self, key: str) -> Delivery:
        """The payload with this key, all of whose pieces must have been received."""
        if error := self._errors.get(key):
            raise FailedError(
                f"A worker cannot store its copy of the task's files: {error}. "
                "Free some space, or point TMPDIR at a folder that has room on every node."
            )
        return Delivery(self._code[key].getvalue(), self._folders.get(key))

    def close(self) -> None:
        """Deletes the files."""
        for folder in self._folders.values():
            shutil.rmtree(folder, ignore_errors=True)
