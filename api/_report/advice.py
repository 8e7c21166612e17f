"""What to do about a run's bottleneck, given where it ran and how its arrays are stored."""

from collections.abc import Iterator, Sequence

from tilewright.core.formatting import format_bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.device import Device

_SMALL_CHUNK_BYTES = 1 << 20  # Below this, a chunk's file or request costs more than its bytes.
_MORE_CPUS = "Run it on a GPU, or on more cores with --workers."
_MORE_GPUS = "Add GPUs, on this machine or with --join on others."
_BANDWIDTH = "More workers help only if they bring more bandwidth."


def remedies(phase: str, record: JobRecord, output: Store, devices: Sequence[str]) -> list[str]:
    """What would speed up a job whose slowest phase is this one. The most promising comes first."""
    on_gpu = any(device != Device.name for device in devices)
    more_workers = _MORE_GPUS if on_gpu else _MORE_CPUS
    if phase == "compute":
        if not record.main_stage:  # `measure` and `stats` have no tiles to choose, and no selection.
            return [more_workers]
        return [
            more_workers,
            "If a step has a halo, a larger --tile computes less of it twice.",
            "If much of the array is background, --mask or --region leaves that out.",
        ]
    if phase in ("read", "decode"):
        described = record.identity.get("inputs", {}).get(SOURCE)
        source = Layout.from_description(described) if described else None
        if phase == "decode":
            return [*_decoding_remedies(source), more_workers]
        return [*_reading_remedies(source, record.sources.get(SOURCE, {}).get("path", "")), _BANDWIDTH]
    result = Layout.from_description(record.main_stage["layout"]) if record.main_stage else None
    if phase == "encode":
        return [*_encoding_remedies(result), more_workers]
    return [*_writing_remedies(phase, result, output), _BANDWIDTH]


def _reading_remedies(source: Layout | None, path: str) -> Iterator[str]:
    if "://" in path:
        yield "Run the job near the source, in its bucket's region, or copy the source to a local disk."
    else:
        yield "Put the source on a faster disk."
    if source and source.compressor.name == "none":
        yield "If you will read the source again, store it once as compressed Zarr: use copy with --compressor zstd."
    yield from _larger_source_chunks(source)


def _decoding_remedies(source: Layout | None) -> Iterator[str]:
    if source and source.compressor.name not in ("none", "blosc"):
        yield "If you will read the source again, store it once in a quicker codec: use copy with --compressor blosc."
    yield from _larger_source_chunks(source)


def _larger_source_chunks(source: Layout | None) -> Iterator[str]:
    if source and source.chunk_bytes < _SMALL_CHUNK_BYTES:
        size = format_bytes(source.chunk_bytes)
        yield f"The source's chunks hold only {size} each. For later jobs, use copy with --chunks of a few MiB."


def _encoding_remedies(result: Layout | None) -> Iterator[str]:
    if result and result.compressor.name == "blosc":
        yield "If there is room for it, write the next output with --compressor none."
    elif result and result.compressor.name != "none":
        yield "Write the next output with --compressor blosc, which is quicker but takes more room."


def _writing_remedies(phase: str, result: Layout | None, output: Store) -> Iterator[str]:
    if result and (phase == "record" or (not result.shards and result.chunk_bytes < _SMALL_CHUNK_BYTES)):
        yield "Give the next output fewer, larger files, with --shards or --chunks."
    if result and phase == "write" and result.compressor.name == "none":
        yield "Write the next output with --compressor zstd, so that there is less to store."
    yield (
        "Run the job near the output, in its bucket's region." if output.remote else "Put the output on a faster disk."
    )
