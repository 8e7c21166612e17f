"""Puts a limit on each compressor in a chain of codecs that zarr-python runs."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

import numcodecs
from numcodecs.compat import ensure_bytes
from zarr.abc.codec import BytesBytesCodec
from zarr.registry import register_codec

from tilewright.storage.arrays.decompress import BOUNDED, inflate
from tilewright.storage.arrays.metadata import Document

_NAME = "tilewright.bounded"


def bounded(document: Document, size: int, limit: int) -> Document:
    """An array's metadata, for decoding only."""

    def limits(name: str, settings: Document) -> Document:
        return {"name": name, "settings": settings, "size": size, "limit": limit}

    def in_zarr2(codec: Document | None) -> Document | None:
        return {"id": _NAME, **limits(codec["id"], codec)} if codec and codec["id"] in BOUNDED else codec

    def in_zarr3(entry: str | Document) -> Document:
        codec: Document = {"name": entry} if isinstance(entry, str) else entry
        name, settings = codec["name"].removeprefix("numcodecs."), codec.get("configuration") or {}
        if name == "sharding_indexed":
            return {**codec, "configuration": {**settings, "codecs": list(map(in_zarr3, settings["codecs"]))}}
        return {"name": _NAME, "configuration": limits(name, settings)} if name in BOUNDED else codec

    if document["zarr_format"] == 3:
        return {**document, "codecs": list(map(in_zarr3, document["codecs"]))}
    filters = list(map(in_zarr2, document.get("filters") or ())) or None
    return {**document, "compressor": in_zarr2(document.get("compressor")), "filters": filters}


class _Zarr2Codec(numcodecs.abc.Codec):  # type: ignore[misc]
    codec_id = _NAME

    def __init__(self, **limits: Any) -> None:
        self.limits = limits

    def decode(self, buf: Any, out: Any = None) -> Any:
        return inflate(data=ensure_bytes(buf), **self.limits)

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Zarr3Codec(BytesBytesCodec):
    limits: Document
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: Document) -> Self:
        return cls(data["configuration"])

    def to_dict(self) -> Document:
        return {"name": _NAME, "configuration": self.limits}

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        plain = await asyncio.to_thread(inflate, data=chunk_data.to_bytes(), **self.limits)
        return chunk_spec.prototype.buffer.from_bytes(plain)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


numcodecs.register_codec(_Zarr2Codec)
register_codec(_NAME, _Zarr3Codec)
