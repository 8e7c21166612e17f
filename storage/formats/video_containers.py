"""Notices a video that is cut short or has a hole, which FFmpeg would take for a shorter video."""

from collections.abc import Callable

from tilewright.storage.stores.folder import FileReader

_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_SIMPLE_BLOCK = 0xA3
# The IDs of all the elements that Matroska allows at the top, in a segment and in a cluster.
_MATROSKA_IDS = {
    0x1A45DFA3,  # EBML
    0xEC,  # Void
    0xBF,  # CRC-32
    _SEGMENT,
    0x114D9B74,  # SeekHead
    0x1549A966,  # Info
    0x1654AE6B,  # Tracks
    0x1C53BB6B,  # Cues
    0x1941A469,  # Attachments
    0x1043A770,  # Chapters
    0x1254C367,  # Tags
    _CLUSTER,
    0xE7,  # Timestamp
    0x5854,  # SilentTracks
    0xA7,  # Position
    0xAB,  # PrevSize
    _SIMPLE_BLOCK,
    0xA0,  # BlockGroup
    0xAF,  # EncryptedBlock
}
_RIFF_UNKNOWN_LENGTH = 0xFFFFFFFF


def require_intact(path: str, container_format: str) -> None:
    """Raises ValueError if the lengths that the file's parts state add up to more than the file has.

    `container_format` is FFmpeg's name for the file's format.
    """
    with FileReader(path) as file:
        if "matroska" in container_format:
            end = _matroska_end(file)
        elif container_format == "avi":
            end = _end_of_parts(file, _riff_chunk_length)
        else:
            end = _end_of_parts(file, _mp4_box_length)
        if end > file.version.size:
            raise ValueError(f"it has {file.version.size:,} bytes of {end:,}")


def _end_of_parts(file: FileReader, part_length: Callable[[bytes], int]) -> int:
    """The offset at which the file's top-level parts say that they end.

    `part_length` takes a part's first 16 bytes. It gives 0 for a part of unstated length, or for what is no part, such
    as a camera's trailer.
    """
    offset = 0
    while offset < file.version.size:
        length = part_length(file.read(offset, 16).ljust(16, b"\0"))
        if not length:
            break
        offset += length
    return offset


def _mp4_box_length(header: bytes) -> int:
    if not header[4:8].isalnum():  # It has no box type there.
        return 0
    length = int.from_bytes(header[:4])
    if length == 1:  # The length has 64 bits, and follows the type.
        return int.from_bytes(header[8:])
    return length


def _riff_chunk_length(header: bytes) -> int:
    length = int.from_bytes(header[4:8], "little")
    if header[:4] != b"RIFF" or length == _RIFF_UNKNOWN_LENGTH:
        return 0
    return 8 + length


def _matroska_end(file: FileReader) -> int:
    """The offset at which a Matroska file's elements say that they end. Raises ValueError at a damaged one.

    It steps through every cluster, since FFmpeg skips the rest of a damaged one.
    """
    offset = 0
    end = file.version.size
    while offset < end <= file.version.size:
        # An element begins with its ID and its length. Both are EBML's integers of variable width.
        header = file.read(offset, 24).ljust(24, b"\0")
        id_width = _ebml_width(header[0])
        element_id = int.from_bytes(header[:id_width])
        length_width = _ebml_width(header[id_width])
        header_bytes = id_width + length_width
        # A block's data begins with its track's number, whose first byte is never 0.
        is_zeroed_block = element_id == _SIMPLE_BLOCK and not header[header_bytes]
        if element_id not in _MATROSKA_IDS or length_width > 8 or is_zeroed_block:
            raise ValueError(f"it is damaged at byte {offset:,}")
        all_ones = (1 << (7 * length_width)) - 1  # The mask of the length's bits. As a length, it means unknown.
        length = int.from_bytes(header[id_width:header_bytes]) & all_ones
        offset += header_bytes
        if element_id == _SEGMENT and length != all_ones:
            end = offset + length
        elif element_id not in (_SEGMENT, _CLUSTER):  # Those two are entered, and the others skipped.
            offset += length
    return max(offset, end)


def _ebml_width(first_byte: int) -> int:
    """The bytes in an EBML integer: one more than the zero bits that it begins with."""
    return 9 - first_byte.bit_length()
