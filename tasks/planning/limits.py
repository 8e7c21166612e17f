"""Refuses, before it starts, a job that is beyond what one process, a stream or the GPU's codecs can do."""

import math

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes
from tilewright.core.memory import available_memory
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stream.wire import MAX_STORED_OBJECTS
from tilewright.tasks.chunkio.device_codecs import gpu_handles
from tilewright.tasks.compute.job import Job

# What an audit holds for each possible object of an array, and for each index along its longest axis.
_BYTES_PER_OBJECT, _BYTES_PER_ROW = 80, 48
_ALWAYS_AT_HAND = 64 << 20  # Less than this is not worth asking the system about.


def require_limits(layout: Layout, array: str = "The output") -> None:
    """Refuses a layout whose chunks are too large, or too many, for one process to hold and keep count of.

    Keeping count takes 80 bytes for each chunk or shard, and 48 for each along the longest axis. Each that is stored
    takes about 250 more, which cannot be known beforehand.
    """
    sizes = {
        "bytes in a chunk": (layout.chunk_bytes, (1 << 31) - 1, "smaller chunks"),
        "chunks in a shard": (math.prod(layout.chunks_per_object), 1 << 24, "smaller shards"),
        f"{layout.noun}s": (layout.total, 1 << 28, "larger chunks, or shards"),
    }
    for what, (size, limit, remedy) in sizes.items():
        if size > limit:
            raise RefusedError(f"{array} has {size:,} {what}, and the limit is {limit:,}. Use {remedy}.")
    needed = _BYTES_PER_OBJECT * layout.total + _BYTES_PER_ROW * max(layout.grid)
    if needed > _ALWAYS_AT_HAND and needed > (available := available_memory()):
        raise RefusedError(
            f"{array} has {layout.total:,} {layout.noun}s. Keeping count of them takes about {format_bytes(needed)}, "
            f"and this process has {format_bytes(available)}. Give it more memory, or use larger chunks, or shards."
        )


def require_streamable(job: Job, arrays: int) -> None:
    """Refuses a job that --emit cannot send. `arrays` is the number of outputs in the run."""
    if arrays > 1:
        raise RefusedError(f"--emit sends one array, and this run has {arrays:,}. Run it for each in turn.")
    if (layout := job.output.metadata.layout).total > MAX_STORED_OBJECTS:
        raise RefusedError(
            f"The output has {layout.total:,} {layout.noun}s, and the limit for --emit is {MAX_STORED_OBJECTS:,}. "
            "Use larger chunks, or shards."
        )


def require_gpu_codecs(job: Job, *, gpu: bool) -> None:
    """Refuses --codec-device gpu for a job whose chunks the GPU cannot decode or encode."""
    if not gpu:
        raise RefusedError("--codec-device gpu needs workers on a GPU. Use --codec-device auto.")
    for stage in job.stages:
        unable = [f"decode {source.store}" for source in stage.input_arrays.values() if not gpu_handles(source.layout)]
        if not stage.target.folder and not gpu_handles(stage.target.layout):
            unable.append("encode the output")
        if unable:
            raise RefusedError(
                f"The GPU cannot {unable[0]}: it handles uncompressed, zstd, gzip, zlib and Blosc chunks with no "
                "other codec. Use --codec-device auto, or choose the output's --compressor."
            )
