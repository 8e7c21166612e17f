"""Puts a limit on each compressor in a chain of codecs that zarr-python runs."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

import numcodecs
from numcodecs.compat import ensure_bytes
from zarr.abc.codec import BytesBytesCodec
from zarr.registry import register_codec

from tilewright.storage.arrays.codecs.decompress import BOUNDED_COMPRESSORS, decompress
from tilewright.storage.arrays.documents import Document

_NAME = "tilewright.bounded"


def with_bounded_codecs(document: Document, size: int, limit: int) -> Document:
    """A copy of an array's metadata whose compressors decode within a limit. It serves for decoding only.

    `size` is the number of bytes that a chunk should have, and `limit` the most that any compressor may give.
    """

    def limits(name: str, settings: Document) -> Document:
        return {"name": name, "settings": settings, "size": size, "limit": limit}

    def bound_zarr2(codec: Document | None) -> Document | None:
        if codec and codec["id"] in BOUNDED_COMPRESSORS:
            return {"id": _NAME, **limits(codec["id"], codec)}
        return codec

    def bound_zarr3(entry: str | Document) -> Document:
        codec: Document = {"name": entry} if isinstance(entry, str) else entry
        name = codec["name"].removeprefix("numcodecs.")
        settings = codec.get("configuration") or {}
        if name == "sharding_indexed":
            return {**codec, "configuration": {**settings, "codecs": list(map(bound_zarr3, settings["codecs"]))}}
        return {"name": _NAME, "configuration": limits(name, settings)} if name in BOUNDED_COMPRESSORS else codec

    if document["zarr_format"] == 3:
        return {**document, "codecs": list(map(bound_zarr3, document["codecs"]))}
    filters = list(map(bound_zarr2, document.get("filters") or ())) or None
    return {**document, "compressor": bound_zarr2(document.get("compressor")), "filters": filters}


class _Zarr2Codec(numcodecs.abc.Codec):  # type: ignore[misc]
    """Stands in for a compressor of a Zarr 2 array, and decodes it within a limit."""

    codec_id = _NAME

    def __init__(self, **limits: Any) -> None:
        self.limits = limits

    def decode(self, buf: Any, out: Any = None) -> Any:
        return decompress(data=ensure_bytes(buf), **self.limits)

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Zarr3Codec(BytesBytesCodec):
    """Stands in for a compressor of a Zarr 3 array, and decodes it within a limit."""

    limits: Document  # The arguments for `decompress`.
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: Document) -> Self:
        return cls(data["configuration"])

    def to_dict(self) -> Document:
        return {"name": _NAME, "configuration": self.limits}

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        plain = await asyncio.to_thread(decompress, data=chunk_data.to_bytes(), **self.limits)
        return chunk_spec.prototype.buffer.from_bytes(plain)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


numcodecs.register_codec(_Zarr2Codec)
register_codec(_NAME, _Zarr3Codec)
