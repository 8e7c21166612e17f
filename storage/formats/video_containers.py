"""Notices a video that is cut short or has a hole, which FFmpeg would take for a shorter video."""

from collections.abc import Callable

from tilewright.storage.stores.folder import FileReader

_SEGMENT, _CLUSTER, _BLOCK = 0x18538067, 0x1F43B675, 0xA3
# All that Matroska allows at the top, in a segment and in a cluster.
_ELEMENTS = {0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
_ELEMENTS |= {_SEGMENT, _CLUSTER, _BLOCK, 0xEC, 0xBF, 0xE7, 0xA7, 0xAB, 0xA0, 0xAF, 0x5854}


def require_whole(path: str, container: str) -> None:
    """Adds up the lengths that the file's parts state. `container` is FFmpeg's name for its format."""
    with FileReader(path) as file:
        end = _matroska(file) if "matroska" in container else _parts(file, _riff if container == "avi" else _box)
        if end > file.version.size:
            raise ValueError(f"it has {file.version.size:,} bytes of {end:,}")


def _parts(file: FileReader, measure: Callable[[bytes], int]) -> int:
    """`measure` gives 0 for a part of unstated length, or for what is no part, such as a camera's trailer."""
    at = 0
    while at < file.version.size and (length := measure(file.read(at, 16).ljust(16, b"\0"))):
        at += length
    return at


def _box(header: bytes) -> int:
    length = int.from_bytes(header[:4])
    return 0 if not header[4:8].isalnum() else int.from_bytes(header[8:]) if length == 1 else length


def _riff(header: bytes) -> int:
    length = int.from_bytes(header[4:8], "little")
    return 8 + length if header[:4] == b"RIFF" and length != 0xFFFFFFFF else 0


def _matroska(file: FileReader) -> int:
    """Steps through every cluster, since FFmpeg skips the rest of a damaged one."""
    at, end = 0, file.version.size
    while at < end <= file.version.size:
        header = file.read(at, 24).ljust(24, b"\0")
        name = 9 - header[0].bit_length()
        element, width = int.from_bytes(header[:name]), 9 - header[name].bit_length()
        if element not in _ELEMENTS or width > 8 or (element == _BLOCK and not header[name + width]):
            raise ValueError(f"it is damaged at byte {at:,}")
        unstated = (1 << 7 * width) - 1
        length = int.from_bytes(header[name : name + width]) & unstated
        at += name + width
        if element == _SEGMENT and length != unstated:
            end = at + length
        elif element not in (_SEGMENT, _CLUSTER):
            at += length
    return max(at, end)
