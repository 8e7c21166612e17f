"""Decodes and encodes chunks on the CPU: one of any layout, or a batch if the native library has the codec."""

import warnings
import zlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.storage.arrays.codecs.decompress import decompress
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import open_in_memory
from tilewright.storage.native import codecs
from tilewright.storage.native.chunks import Chunks
from tilewright.storage.stores.disk import BytesLike

Bytes = NDArray[np.uint8]


def max_chunk_bytes(layout: Layout) -> int:
    """The most bytes that a chunk may take at any stage of decoding. A filter may widen values, or add an index."""
    return (16 if layout.fallback_metadata else 2) * layout.chunk_bytes + (16 << 20)


class CpuCodec:
    """The codec of one array's chunks. Safe to share between threads."""

    def __init__(self, layout: Layout) -> None:
        import numcodecs

        # Blosc's own threads share one global context behind a lock.
        numcodecs.blosc.use_threads = False
        self._layout = layout
        self._name = layout.compressor.name
        if layout.fallback_metadata:
            from tilewright.storage.arrays.codecs.bounded import with_bounded_codecs

            self._bounded_metadata = with_bounded_codecs(
                layout.fallback_metadata, layout.chunk_bytes, max_chunk_bytes(layout)
            )
            warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
        elif self._name != "none":
            known_settings = ("level", "checksum", "cname", "clevel", "shuffle", "blocksize")
            settings = {key: value for key, value in layout.compressor.settings.items() if key in known_settings}
            self._codec = numcodecs.get_codec({"id": self._name, **settings})

    def decode(self, data: BytesLike) -> Bytes:
        """The bytes of a chunk's values, in C order. Raises if the data is not exactly one chunk."""
        size = self._layout.chunk_bytes
        plain = np.frombuffer(self._decompress(data, size), np.uint8)
        if plain.size != size:
            raise ValueError(f"it holds {plain.size} bytes where the metadata implies {size}")
        return plain

    def decode_batch(self, chunks: Chunks, buffer: Bytes, addresses: Integers) -> NDArray[np.bool_]:
        """Decodes chunks of a buffer to addresses on the host, and says which it did. The rest need `decode`."""
        if self._batch_decoder is None:
            return np.zeros(len(chunks), bool)
        return codecs.decode_chunks(self._batch_decoder, chunks, buffer, addresses)

    @cached_property
    def _batch_decoder(self) -> codecs.BatchCodec | None:
        layout = self._layout
        if layout.fallback_metadata and not layout.only_adds_crc32c:
            return None
        return codecs.BatchCodec.for_decoding(self._name, layout.chunk_bytes, has_crc32c=layout.only_adds_crc32c)

    def accepts(self, data: BytesLike) -> bool:
        """Whether these bytes decode to one chunk."""
        try:
            self.decode(data)
        except MemoryError:
            raise
        except Exception:  # Each codec has its own kinds of error.
            return False
        return True

    def values(self, data: BytesLike) -> NDArray[Any]:
        """Decodes a chunk to an array of its shape and type."""
        return self.decode(data).view(self._layout.dtype).reshape(self._layout.chunks)

    def _decompress(self, data: BytesLike, size: int) -> Any:
        if self._layout.fallback_metadata:  # zarr-python reads it as the only chunk of an array.
            key = ".".join("0" * len(self._bounded_metadata["shape"])) or "0"
            values = open_in_memory(self._bounded_metadata, {key: bytes(data)})[...]
            return np.ascontiguousarray(values, self._layout.dtype).reshape(-1).view(np.uint8)
        if self._name == "none":
            return data
        return decompress(self._name, {}, data, size, size)

    def encode(self, plain: Bytes) -> BytesLike:
        """Compresses the bytes of a chunk's values."""
        if self._name == "none":
            return plain.data
        if self._name == "gzip":  # The gzip module would stamp the time into each chunk.
            return zlib.compress(plain.data, self._codec.level, wbits=31)
        encoded: bytes = self._codec.encode(plain.view(self._layout.dtype))
        return encoded

    def encode_batch(self, addresses: Integers) -> tuple[Bytes, Integers] | None:
        """Encodes the chunks at these addresses on the host, end to end, and gives their lengths too.

        It returns None if they need `encode`.
        """
        if self._batch_encoder is None or (self._name == "none" and len(addresses) == 1):  # `encode` needs no copy.
            return None
        return codecs.encode_chunks(self._batch_encoder, addresses)

    @cached_property
    def _batch_encoder(self) -> codecs.BatchCodec | None:
        layout = self._layout
        settings = {} if self._name == "none" else self._codec.get_config()
        return codecs.BatchCodec.for_encoding(self._name, layout.chunk_bytes, layout.dtype.itemsize, settings)
