"""The `tilewright` command."""

import contextlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tilewright import _inspect, _run, _submit, _summarise
from tilewright._cli import receive as _receive
from tilewright._cli import step_parser
from tilewright._cli.command import as_command, detaching, exiting_on_error, note_command, printed, stdout_to_stderr
from tilewright._terminal import chunk_map
from tilewright._terminal import text as _text
from tilewright.cluster.doctor import doctor as _doctor
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.ray.connection import keeping_exit_status
from tilewright.cluster.submit import submission
from tilewright.cluster.submit.job_server import SERVER_VARIABLE, JobServer
from tilewright.core.errors import SuspendedError
from tilewright.core.formatting import format_shape
from tilewright.core.redaction import printable
from tilewright.core.result import Result
from tilewright.core.version import installed_version
from tilewright.tasks.steps.builtin import BUILTINS

app = typer.Typer(
    help="Run a function over Zarr arrays too large for one machine.\n\n"
    "Exit status: 0 complete; 1 failed or damaged; 2 refused; 75 unfinished or held by another run, so try again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Command = Callable[..., None]
Source = Annotated[str, typer.Argument(help="The array to read. Or many, or a glob, if OUTPUT has {name} in it.")]
Steps = Annotated[
    list[str] | None,
    typer.Argument(help="Steps, each followed by its name=value parameters. FILE.py:NAME is your own."),
]
Output = Annotated[str, typer.Argument(help="The Zarr array that a job writes.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on stdout.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help=f"Ray's job server, such as http://HEAD:8265. By default ${SERVER_VARIABLE}."),
]
Job = Annotated[str, typer.Argument(help="The name that `submit` printed.")]


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


Overwrite = Annotated[bool, _flag("--overwrite", "Replace an output that is not this job's.")]
Quiet = Annotated[bool, _flag("--quiet", "Print no progress or summary.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {installed_version()}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


class _WithSteps(TyperCommand):
    """Typer cannot express that the number after --pyramid may be left out, and knows no step's parameters."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        owners = {name: word for word in args if word in BUILTINS for name in BUILTINS[word].parameters}
        for option in (word.partition("=")[0] for word in args if word.startswith("--")):
            if (name := option[2:].replace("-", "_")) in owners:
                ctx.fail(f"{option} is not an option, but a parameter of {owners[name]}. Write {name}=VALUE after it.")
        bare = (word == "--pyramid" and not re.match(r"-?\d+$", after) for word, after in pairwise([*args, ""]))
        return super().parse_args(ctx, [word + "=auto" * is_bare for word, is_bare in zip(args, bare, strict=True)])


@app.command(cls=_WithSteps)
def run(
    source: Source,
    output: Output,
    steps: Steps = None,
    inputs: Annotated[
        list[str] | None, _option("NAME=PATH", "A further array, for a task's parameter NAME.", "--input")
    ] = None,
    region: Annotated[str | None, _option("A:B,C:D", "Compute only the chunks that touch this box.")] = None,
    mask: Annotated[str | None, _option("PATH", "Compute only the chunks under this array's non-zero cells.")] = None,
    nodata: Annotated[str | None, _option("VALUE|none", "The value of missing cells, if not the metadata's.")] = None,
    pyramid: Annotated[
        str | None, _option("[N]", "Write an OME-Zarr image with N lower resolutions, or enough to fit a chunk.")
    ] = None,
    pyramid_method: Annotated[
        str | None, _option("mean|max|mode", "By default the mode of labels, and otherwise the mean.")
    ] = None,
    device: Annotated[str, _option("auto|gpu|cpu", "Where to compute. By default on GPUs if there are any.")] = "auto",
    workers: Annotated[int | None, _option("N", "By default one for each GPU, or each CPU core.")] = None,
    gpu_fraction: Annotated[
        float | None, _option("FRACTION", "Each worker's part of a GPU and of its memory, such as 0.5.")
    ] = None,
    address: Annotated[
        str | None, _option("HOST:PORT", "A Ray cluster to use. By default a private one starts.")
    ] = None,
    preemption: Annotated[
        str | None, _option("aws|gcp|azure", "Watch for this cloud's notice, and leave a node in time.")
    ] = None,
    inline: Annotated[bool, _flag("--inline", "Run in this process, without Ray, so that a debugger works.")] = False,
    tile: Annotated[
        str | None, _option("SHAPE", "What is computed at once: a multiple of the output's chunks.")
    ] = None,
    chunks: Annotated[str | None, _option("SHAPE", "The output's chunks, such as 64,256,256.")] = None,
    shards: Annotated[str | None, _option("SHAPE|none", "The output's shards.")] = None,
    compressor: Annotated[str | None, _option("zstd|blosc|gzip|none", "The output's compressor.")] = None,
    codec_device: Annotated[str, _option("auto|gpu|cpu", "Where chunks are decoded and encoded.")] = "auto",
    zarr_format: Annotated[int | None, _option("2|3", "The output's Zarr format.")] = None,
    emit: Annotated[
        str | None, _option("URL", "Send each chunk to tcp://HOST:PORT, udp://HOST:PORT or eth://INTERFACE/MAC too.")
    ] = None,
    emit_rate: Annotated[str | None, _option("SIZE", "The most that each worker sends in a second.")] = None,
    emit_mtu: Annotated[int | None, _option("BYTES", "Of datagrams, if less than the interface's.")] = None,
    memory: Annotated[str | None, _option("SIZE", "Each worker's budget for buffers, such as 4GiB.")] = None,
    tile_timeout: Annotated[
        float | None, _option("SECONDS", "Replace a worker that finishes no tile for so long.")
    ] = None,
    grace: Annotated[float, _option("SECONDS", "How long a suspension may take. By default 5.")] = 5.0,
    check: Annotated[
        bool | None,
        typer.Option(
            "--check/--no-check",
            help="Whether to test on a sample that a task's halo is large enough. By default, for a new job.",
            show_default=False,
        ),
    ] = None,
    accept: Annotated[
        list[str] | None, _option("KIND", "Go on despite missing-source, lost-edits or new-code. It may be repeated.")
    ] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Print the plan, and write nothing.")] = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Apply steps to SOURCE and write OUTPUT. The same command resumes.

    For example: tilewright run raw.zarr mask.zarr gaussian sigma=1,2,2 threshold level=400

    The output takes the source's format, chunks, shards and compressor unless told otherwise.
    """
    options = {name: value for name, value in locals().items() if name in _run.DEFAULTS}

    def action() -> Result:
        with suspending() as control:
            arguments, keywords = step_parser.parse_call([source, output, *(steps or [])], options)
            note_command()
            control.check()  # A user's file may take long to import.
            return _run.run(*arguments, **keywords)

    printed(as_command(action), as_json, lambda result: _text.plan_lines(result) if dry_run else [])


def _with_options_of_run(names: Collection[str]) -> Callable[[Command], Command]:
    """Declares these to Typer in place of a command's `**options`, which then receives them."""

    def declare(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        shared = [p for p in inspect.signature(run).parameters.values() if p.name in names]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return declare


@app.command()
@_with_options_of_run(_summarise.OPTIONS)
def measure(
    labels: Annotated[str, typer.Argument(help="An array of integers, with 0 for background.")],
    image: Annotated[str | None, typer.Argument(help="An array to average over each object.")] = None,
    to: Annotated[str | None, _option("FILE", "A .csv or .parquet file. By default NAME-objects.csv.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write a table of labelled objects.

    It gives each one's size, box, centroid and mean intensity. The same command resumes.
    """
    action = as_command(lambda: _summarise.measure(labels, image, to=to, **options))
    printed(action, as_json, lambda result: [] if options["quiet"] else _text.table_lines(result))


@app.command()
@_with_options_of_run(_summarise.OPTIONS)
def stats(
    source: Annotated[str, typer.Argument(help="The array to read.")],
    to: Annotated[str | None, _option("FILE", "Write them as JSON too, and keep the checkpoint beside it.")] = None,
    percentiles: Annotated[str, _option("A,B,C", "By default 1,5,25,50,75,95,99.")] = format_shape(
        _summarise.PERCENTILES
    ),
    bins: Annotated[int, _option("N", f"Of the histogram. By default {_summarise.BINS}.")] = _summarise.BINS,
    channel_axis: Annotated[str | None, _option("AXIS|none", "By number or name, if not the metadata's.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Print each channel's statistics.

    They are its count, range, mean, deviation, percentiles and histogram. The same command resumes.
    """
    options |= {"to": to, "percentiles": percentiles, "bins": bins, "channel_axis": channel_axis}
    printed(as_command(lambda: _summarise.stats(source, **options)), as_json, _text.statistics_lines)


@app.command()
def receive(
    url: Annotated[
        str, typer.Argument(help="tcp://:PORT or udp://:PORT on loopback, or with a HOST; or eth://INTERFACE.")
    ],
    output: Annotated[str, typer.Argument(help="The Zarr array to write.")],
    timeout: Annotated[float | None, _option("SECONDS", "Give up once nothing has arrived for so long.")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Make a Zarr array of what `run --emit` sends. It reports what is missing. The same command resumes."""
    action = as_command(lambda: _receive.receive(url, output, timeout, overwrite, quiet, _run.COMMAND.get()))
    printed(action, as_json, lambda r: [] if quiet else [f"All {r.objects.total:,} stored objects are the sender's."])


@app.command(cls=_WithSteps)
@_with_options_of_run(_submit.OPTIONS)
def submit(
    source: Source,
    output: Output,
    steps: Steps = None,
    server: Server = None,
    wait: Annotated[bool, _flag("--wait", "Follow the job, and exit with its status.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Have a Ray cluster do a `run`, and print the job's name. The same command resumes.

    Your tasks travel with the job. The cluster's token goes in RAY_AUTH_TOKEN.
    """

    def action() -> Result:
        with detaching(), stdout_to_stderr():
            arguments, keywords = step_parser.parse_call([source, output, *(steps or [])], options)
            note_command()
            return _submit.submit(*arguments, server=server, wait=wait, **keywords)

    printed(
        as_command(action),
        as_json,
        lambda result: _text.plan_lines(result) if result.plan else [str(result.submission)],
    )


@app.command()
def jobs(server: Server = None, as_json: Json = False) -> None:
    """List the jobs that were submitted to a cluster."""
    with exiting_on_error(as_json):
        found = submission.listing(JobServer(server))
    print(json.dumps({"jobs": found}) if as_json else printable("\n".join(_text.job_lines(found))))


@app.command()
def logs(
    job: Job,
    server: Server = None,
    follow: Annotated[bool, _flag("--follow", "Go on to the job's end, and exit with its status.")] = False,
) -> None:
    """Print a submitted job's log."""
    with exiting_on_error(False), detaching():
        found = submission.Submission.find(JobServer(server), job)
        if follow:
            _submit.outcome(found, lambda line: print(printable(line), flush=True))
        else:
            found.refresh()
            print(printable("\n".join(found.lines)))


@app.command()
def cancel(job: Job, server: Server = None, as_json: Json = False) -> None:
    """Suspend a submitted job, and wait for that. Submitting it again resumes it.

    `pause` suspends any run, by its output.
    """
    with exiting_on_error(as_json):
        found = submission.Submission.find(JobServer(server), job)
        found.stop()
    described = submission.describe(found.details)
    print(json.dumps(described) if as_json else f"{found.name}: {described['state']}")


@app.command()
def doctor(
    sources: Annotated[list[str] | None, typer.Argument(help="Zarr arrays that jobs will read.")] = None,
    output: Annotated[str | None, _option("PATH", "A place that a job will write.")] = None,
    server: Annotated[
        str | None, _option("URL", f"Check every node of this job server's cluster. By default ${SERVER_VARIABLE}.")
    ] = None,
    address: Annotated[str | None, _option("HOST:PORT", "The same, from a node of the cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Check the GPU's software, a cluster and stores. It says how to mend each."""
    with exiting_on_error(as_json), stdout_to_stderr():
        findings = _doctor.examine(sources or [], output, server=server, address=address)
    failed = any(finding.state == "failed" for finding in findings)
    described = {"state": "failed" if failed else "ok", "checks": [asdict(finding) for finding in findings]}
    print(json.dumps(described) if as_json else "\n".join(_doctor.lines(findings)))
    raise typer.Exit(int(failed))


@app.command()
def status(output: Output, as_json: Json = False) -> None:
    """Show how far a job has got, and the command that resumes it."""
    result = printed(
        lambda: _inspect.status(output), as_json, lambda r: _text.status_lines(r, chunk_map.terminal_maps(r))
    )
    raise typer.Exit({"complete": 0, "failed": 1}.get(result.state, SuspendedError.exit_status))


@app.command()
def report(
    output: Output,
    to: Annotated[Path | None, _option("FILE", "By default NAME-report.html in the current folder.")] = None,
) -> None:
    """Write one HTML page about a job, finished or not.

    It has slices, a map of the chunks, the throughput and the bottleneck.
    """
    from tilewright._report.page import write_report

    with exiting_on_error(False):
        print(write_report(output, to))


@app.command()
def pause(output: Output, as_json: Json = False) -> None:
    """Suspend the run that is writing OUTPUT. It works from any machine that sees the output.

    `cancel` suspends a submitted job by its name.
    """
    printed(lambda: _inspect.pause(output), as_json, _text.status_lines)


@app.command()
def verify(output: Output, as_json: Json = False) -> None:
    """Check every chunk's checksum. The next run recomputes bad ones."""
    printed(lambda: _inspect.verify(output), as_json, lambda r: [f"All {r.objects.total:,} stored objects are intact."])


@app.command()
def ops(
    step: Annotated[str | None, typer.Argument(help="One step, or FILE.py:NAME, to describe in full.")] = None,
    as_json: Json = False,
) -> None:
    """List the built-in steps and their parameters."""
    with exiting_on_error(as_json), stdout_to_stderr():
        kinds = [step_parser.step_type(step)] if step else list(BUILTINS.values())
    if as_json:
        print(json.dumps({"steps": [step_parser.usage(kind) for kind in kinds]}, default=str))
    else:
        print("\n".join(line for kind in kinds for line in step_parser.usage_lines(kind, detailed=bool(step))))


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the volumes and the picture.")] = Path("tilewright-demo"),
) -> None:
    """Kill a job half-way, and resume it.

    It makes a microscopy-like volume for that, and draws it before and after.
    """
    from tilewright._cli.demo import run_demo

    with exiting_on_error(False):
        run_demo(folder)


def main() -> None:
    computes = sys.argv[1:2] in (["run"], ["measure"], ["stats"], ["receive"])
    with keeping_exit_status(), suspending(exiting=True) if computes else contextlib.nullcontext():
        app(prog_name="tilewright")
