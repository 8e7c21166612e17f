"""The options of `run`, `submit`, `measure` and `stats`.

The Python keywords, their defaults, and the command line's options with their help all come from these classes. An
option `a_b` is `--a-b` on the command line. What only `measure` or `stats` takes is a field of its request.

To add an option, declare it in one of the classes, and use it in the planner or the driver. If it changes a result's
values, it must become part of the job's identity, or a resumed job could mix two results.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, cast, get_type_hints

from tilewright.core.errors import RefusedError, suggest_name
from tilewright.core.validation import ShapeLike
from tilewright.storage.locations import Location

DeviceChoice = Literal["auto", "gpu", "cpu"]
Region = str | slice | Sequence[slice] | Mapping[str, slice | int | str]


@dataclass(frozen=True)
class Option:
    """An option's default, and how the command line takes it."""

    help: str
    metavar: str | None = None  # None makes it a flag.
    default: Any = None
    word: type = str  # The type of the word that follows it.
    repeats: bool = False
    spelling: str | None = None  # On the command line, if that does not follow from its name.


class CommonOptions(TypedDict, total=False):
    """The options of every job."""

    nodata: Annotated[
        float | Literal["none"] | None, Option("The value of missing data, if not the metadata's.", "VALUE|none")
    ]
    stored_values: Annotated[
        bool, Option("Take the numbers as they are stored, without their scale, offset or mask.", default=False)
    ]
    device: Annotated[
        DeviceChoice, Option("Where to compute. By default on GPUs if there are any.", "auto|gpu|cpu", "auto")
    ]
    workers: Annotated[
        int | None,
        Option("By default one for each GPU, or each CPU core. Extra ones share the GPUs.", "N", word=int),
    ]
    memory: Annotated[int | str | None, Option("Each worker's budget for buffers, such as 4GiB.", "SIZE")]
    priority: Annotated[
        int, Option("On a shared Ray cluster, a higher one takes workers from a lower. By default 0.", "N", 0, word=int)
    ]
    accept: Annotated[
        str | Sequence[str] | None,
        Option("Go on despite missing-source, lost-edits or new-code. It may be repeated.", "KIND", repeats=True),
    ]
    overwrite: Annotated[bool, Option("Replace an output that is not this job's.", default=False)]
    quiet: Annotated[bool, Option("Print no progress or summary.", default=False)]


class LocalOptions(TypedDict, total=False):
    """The options that say where a job runs. A submitted job runs on its server's cluster, so it has none of them."""

    address: Annotated[str | None, Option("A Ray cluster to use. By default a private one starts.", "HOST:PORT")]
    inline: Annotated[bool, Option("Run in this process, without Ray, so that a debugger works.", default=False)]


class ArrayOptions(TypedDict, total=False):
    """The options of a job that applies steps and writes an array."""

    inputs: Annotated[
        Mapping[str, Location] | None,
        Option("A further array, for a task's parameter NAME.", "NAME=PATH", repeats=True, spelling="--input"),
    ]
    region: Annotated[Region | None, Option("Compute only the chunks that touch this box, such as z=10:40.", "A:B,C:D")]
    mask: Annotated[Location | None, Option("Compute only the chunks where this array is not zero.", "PATH")]
    name: Annotated[str | None, Option("The name of the result's variable in the output.", "NAME")]
    pixel_size: Annotated[
        str | Mapping[str, float | str] | None,
        Option("The pixel sizes that the source lacks, such as z:2um,y:0.5um,x:0.5um.", "SIZES"),
    ]
    pyramid: Annotated[
        bool | int, Option("Write an OME-Zarr image with N lower resolutions, or enough to fit a chunk.", "[N]", False)
    ]
    pyramid_method: Annotated[
        Literal["mean", "max", "mode"] | None,
        Option("By default the mode of labels, and otherwise the mean.", "mean|max|mode"),
    ]
    tile: Annotated[ShapeLike | None, Option("What is computed at once: a multiple of the output's chunks.", "SHAPE")]
    chunks: Annotated[ShapeLike | None, Option("The output's chunks, such as 64,256,256 or time:-1,lat:32.", "SHAPE")]
    shards: Annotated[ShapeLike | None, Option("The output's shards.", "SHAPE|none")]
    compressor: Annotated[
        Literal["zstd", "blosc", "gzip", "none"] | None,
        Option(
            "The output's compressor. blosc is LZ4 with byte shuffle, unless the source is Blosc.",
            "zstd|blosc|gzip|none",
        ),
    ]
    zarr_format: Annotated[Literal[2, 3] | None, Option("The output's Zarr format.", "2|3", word=int)]
    codec_device: Annotated[
        DeviceChoice,
        Option("Where chunks are decoded and encoded. gpu refuses codecs that the GPU lacks.", "auto|gpu|cpu", "auto"),
    ]
    emit: Annotated[
        str | None, Option("Send each chunk to tcp://HOST:PORT, udp://HOST:PORT or eth://INTERFACE/MAC too.", "URL")
    ]
    emit_rate: Annotated[int | str | None, Option("The most that each worker sends in a second.", "SIZE")]
    emit_mtu: Annotated[int | None, Option("Of datagrams, if less than the interface's.", "BYTES", word=int)]
    gpu_fraction: Annotated[
        float | None, Option("Each worker's part of a GPU and of its memory, such as 0.5.", "FRACTION", word=float)
    ]
    preemption: Annotated[
        Literal["aws", "gcp", "azure"] | None,
        Option("Watch for this cloud's notice, and leave a node in time.", "aws|gcp|azure"),
    ]
    tile_timeout: Annotated[
        float | None,
        Option(
            "Replace a worker that finishes no tile for so long. Allow for compiling kernels.", "SECONDS", word=float
        ),
    ]
    grace: Annotated[float, Option("How long a suspension may take. By default 5.", "SECONDS", 5.0, word=float)]
    check: Annotated[
        bool | None,
        Option(
            "Whether to test on a sample that a task's halo is large enough. By default, for a new job.",
            spelling="--check/--no-check",
        ),
    ]
    dry_run: Annotated[
        bool,
        Option("Print the plan, and write nothing. It refuses what a run would, but checks no halo.", default=False),
    ]


class RunOptions(ArrayOptions, LocalOptions, CommonOptions, total=False):
    """The options of `run`. Those of the other commands are among them."""

    join: Annotated[bool, Option("Work together with other copies of this command, on any machines.", default=False)]


class SubmitOptions(ArrayOptions, CommonOptions, total=False):
    """The options of `submit`."""


class SummaryOptions(LocalOptions, CommonOptions, total=False):
    """The options of `measure` and `stats`."""


@functools.cache
def declared(options: type) -> Mapping[str, Option]:
    """The options of one of the classes above, by name."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}


class PreviewOptions(TypedDict, total=False):
    """The options of the command `preview`."""

    region: Annotated[Region | None, Option("The box of the result. By default one in its middle.", "A:B,C:D")]
    inputs: Annotated[Mapping[str, Location] | None, declared(RunOptions)["inputs"]]
    nodata: Annotated[float | Literal["none"] | None, declared(RunOptions)["nodata"]]
    stored_values: Annotated[bool, declared(RunOptions)["stored_values"]]
    pixel_size: Annotated[str | Mapping[str, float | str] | None, declared(RunOptions)["pixel_size"]]
    tile: Annotated[ShapeLike | None, declared(RunOptions)["tile"]]
    chunks: Annotated[ShapeLike | None, declared(RunOptions)["chunks"]]
    device: Annotated[DeviceChoice, declared(RunOptions)["device"]]
    overwrite: Annotated[bool, Option("Replace a file that is not an earlier preview.", default=False)]
    quiet: Annotated[bool, Option("Print no remarks.", default=False)]


def with_defaults(given: Mapping[str, Any], allowed: type = RunOptions) -> RunOptions:
    """Every option, with the value given for it or else its default. Refuses a name that `allowed` lacks."""
    names = declared(allowed)
    for name in given:
        if name not in names:
            raise RefusedError(f"There is no option '{name}'. {suggest_name(name, names)}")
    return cast(RunOptions, {name: given.get(name, option.default) for name, option in declared(RunOptions).items()})
