"""The `tilewright` command."""

import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright import _export, _inspect, _public  # noqa: F401  `_public` registers the steps.
from tilewright._cli import step_parser, submitted
from tilewright._cli.command import (
    command_line,
    detaching_on_interrupt,
    exiting_on_error,
    run_and_print,
    stdout_to_stderr,
)
from tilewright._cli.help import CommandGroup
from tilewright._cli.options import PreviewCommand, RunCommand, SubmitCommand, SummaryCommand
from tilewright._cli.receive import run_receiver as receive_stream
from tilewright._launch import run_here, run_summary, submit_arrays
from tilewright._terminal.jobs import job_lines
from tilewright._terminal.plan import plan_lines
from tilewright._terminal.status import status_lines, total_in_words
from tilewright._terminal.status_map import map_drawer
from tilewright._terminal.summaries import statistics_lines, table_lines
from tilewright._terminal.wrapping import fitted, terminal_width
from tilewright.cluster.doctor.doctor import finding_lines as doctor_lines
from tilewright.cluster.doctor.doctor import run_checks
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.ray.connection import keeping_exit_status
from tilewright.cluster.submit.job_server import SERVER_VARIABLE
from tilewright.core.errors import SuspendedError
from tilewright.core.formatting import format_shape
from tilewright.core.redaction import escape_controls
from tilewright.core.result import Result
from tilewright.core.version import installed_version
from tilewright.tasks.analysis.statistics import DEFAULT_BINS, DEFAULT_PERCENTILES
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import CommonOptions, declared, with_defaults
from tilewright.tasks.planning.patterns import is_many, is_pattern
from tilewright.tasks.planning.request import Request
from tilewright.tasks.planning.tables.summary_request import MeasureRequest, StatsRequest
from tilewright.tasks.steps.builtin import BUILTINS

app = typer.Typer(
    cls=CommandGroup,
    help="Run a function over Zarr arrays too large for one machine.\n\n"
    "Exit status: 0 complete; 1 failed or damaged; 2 refused; 75 unfinished or held by another run, so try again.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(help="The array to read. Or many, or a glob, if OUTPUT has {name} in it.")]
Steps = Annotated[
    list[str] | None,
    typer.Argument(help="Steps, each followed by its name=value parameters. FILE.py:NAME is your own."),
]
Output = Annotated[str, typer.Argument(help="The Zarr array that a job writes, or its .csv or .parquet table.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on stdout.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help=f"Ray's job server, such as http://HEAD:8265. By default ${SERVER_VARIABLE}."),
]
Job = Annotated[str, typer.Argument(help="The name that `submit` printed.")]


def _option(metavar: str, text: str, *names: str) -> Any:
    """An option that takes a value."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def _flag(name: str, text: str) -> Any:
    """An option that takes no value."""
    return typer.Option(name, help=text)


Overwrite = Annotated[bool, _flag("--overwrite", declared(CommonOptions)["overwrite"].help)]
Quiet = Annotated[bool, _flag("--quiet", declared(CommonOptions)["quiet"].help)]
Submit = Annotated[bool, _flag("--submit", "Have a Ray cluster do it, as `submit` does. --server implies this.")]
Wait = Annotated[bool, _flag("--wait", "Follow the submitted job, and exit with its status.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {installed_version()}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def _array_request(words: list[str], given: dict[str, Any]) -> ArrayRequest:
    """What the words and options of `run` or `submit` ask for. It imports the user's tasks."""
    sources, output, steps = step_parser.parse_run_arguments(words)
    options = with_defaults(given | {"inputs": step_parser.parse_inputs(given.get("inputs", ()))})
    return ArrayRequest(sources=sources, output=output, steps=steps, options=options)


@app.command(cls=RunCommand)
def run(context: typer.Context, source: Source, output: Output, steps: Steps = None, as_json: Json = False) -> None:
    """Apply steps to SOURCE and write OUTPUT. The same command resumes.

    For example: tilewright run raw.zarr mask.zarr gaussian sigma=1,2,2 threshold level=400

    The output takes the source's format, chunks, shards and compressor unless told otherwise. One number in a
    shape stands for every axis.
    """

    def action() -> Result:
        with suspending() as control:
            request = _array_request([source, output, *(steps or [])], context.obj)
            control.check()  # A user's file may take long to import.
            return run_here(request, command_line())

    def lines(result: Result) -> list[str]:
        if result.plan:
            return plan_lines(result)
        return [] if context.obj.get("quiet") else table_lines(result, "row")

    run_and_print(action, as_json, lines)


@app.command(cls=PreviewCommand)
def preview(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="The array to read.")],
    steps: Steps = None,
    to: Annotated[Path, _option("FILE.png", "By default preview.png in the current folder.")] = Path("preview.png"),
) -> None:
    """Draw a box of SOURCE before and after the steps. It writes only that picture.

    For example: tilewright preview raw.zarr gaussian sigma=2 threshold level=400 --region z=10:11,y=0:256,x=0:256

    It draws the box's middle plane. The default box is up to 512 pixels a side, or 256 a side and 64 deep for steps
    that find objects or holes in 3-D.
    """
    from tilewright._cli.preview import write_preview

    with exiting_on_error(False), stdout_to_stderr():
        options = with_defaults(context.obj | {"inputs": step_parser.parse_inputs(context.obj.get("inputs", ()))})
        lines = write_preview(source, step_parser.parse_steps(steps or []), to, options)
    print(escape_controls("\n".join(lines)))


def _summarise(
    request: Request, server: str | None, submit: bool, wait: bool, as_json: bool, lines: Callable[[Result], list[str]]
) -> None:
    """Runs or submits `measure` or `stats`, and prints the `lines` of its result, or else the job's name."""

    def action() -> Result:
        with detaching_on_interrupt() if submit or server else contextlib.nullcontext():
            return run_summary(request, server, submit=submit, wait=wait, command=command_line())

    run_and_print(
        action, as_json, lambda result: [str(result.submission)] if result.state == "submitted" else lines(result)
    )


@app.command(cls=SummaryCommand)
def measure(
    context: typer.Context,
    labels: Annotated[str, typer.Argument(help="An array of integers, with 0 for background. Or a glob in quotes.")],
    image: Annotated[
        str | None, typer.Argument(help="An array to measure under each object. For a glob it may have {name} in it.")
    ] = None,
    to: Annotated[str | None, _option("FILE", "A .csv or .parquet file. By default {name}-objects.csv.")] = None,
    statistics: Annotated[
        str | None, _option("A,B,C", "Of IMAGE: mean, min, max, sum or std, with a count of valid pixels.", "--stats")
    ] = None,
    units: Annotated[str, _option("pixel|physical", "Physical centroids, and a column of area or volume.")] = "pixel",
    pixel_size: Annotated[str | None, _option("SIZES", "For those, if the arrays lack them, such as 0.5um.")] = None,
    background: Annotated[str, _option("VALUE|none", "The label that is no object. By default 0.")] = "0",
    submit: Submit = False,
    server: Server = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Write a table of labelled objects.

    It gives each one's size, box, centroid and mean intensity. The same command resumes.
    """
    if is_pattern(to) and image and not (is_many([labels]) or is_pattern(image)):
        context.fail(f"{image} would be the image of {labels}. If both are labels, put their glob in quotes.")
    request = MeasureRequest(
        sources=[labels],
        image=image,
        output=to,
        stats=statistics,
        units=units,
        pixel_size=pixel_size,
        background=background,
        options=with_defaults(context.obj),
    )
    quiet = request.options["quiet"]
    _summarise(request, server, submit, wait, as_json, lambda result: [] if quiet else table_lines(result))


@app.command(cls=SummaryCommand)
def stats(
    context: typer.Context,
    source: Annotated[list[str], typer.Argument(help="The array to read. Or many, or a glob.")],
    to: Annotated[
        str | None, _option("FILE", "Write them as JSON too, with the checkpoint beside it. For many, use {name}.")
    ] = None,
    percentiles: Annotated[str, _option("A,B,C", "By default 1,5,25,50,75,95,99.")] = format_shape(DEFAULT_PERCENTILES),
    bins: Annotated[int, _option("N", f"Of the histogram. By default {DEFAULT_BINS}.")] = DEFAULT_BINS,
    channel_axis: Annotated[str | None, _option("AXIS|none", "By number or name, if not the metadata's.")] = None,
    submit: Submit = False,
    server: Server = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Print each channel's statistics.

    They are its count, range, mean, deviation, percentiles and histogram. The same command resumes.
    """
    options = with_defaults(context.obj)
    request = StatsRequest(
        sources=source, output=to, percentiles=percentiles, bins=bins, channel_axis=channel_axis, options=options
    )
    _summarise(request, server, submit, wait, as_json, statistics_lines)


@app.command()
def export(
    source: Annotated[str, typer.Argument(help="The array, image or variable to read.")],
    file: Annotated[str, typer.Argument(help="The file to write, named .ome.tif or .tif.")],
    region: Annotated[str | None, _option("A:B,C:D", "Write only this box. Axes may be named, as in z=10:40.")] = None,
    file_format: Annotated[
        str | None, _option("ome-tiff|cog", "By default cog for a georeferenced source and a .tif name.", "--format")
    ] = None,
    pyramid_method: Annotated[
        str | None, _option("mean|max|mode", "For lower resolutions. By default the mode of labels, else the mean.")
    ] = None,
    nodata: Annotated[str | None, _option("VALUE|none", "The value of missing pixels, if not the metadata's.")] = None,
    crs: Annotated[str | None, _option("CODE|WKT", "A GeoTIFF's CRS, if not the metadata's.", "--crs")] = None,
    overwrite: Annotated[bool, _flag("--overwrite", "Replace FILE if it exists.")] = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Write an array as an OME-TIFF or a GeoTIFF.

    The first is pyramidal, and the second Cloud-Optimized. The file appears only once it is whole.
    """
    options: dict[str, Any] = {"format": file_format, "pyramid_method": pyramid_method, "nodata": nodata, "crs": crs}
    run_and_print(
        lambda: _export.export(source, file, region=region, overwrite=overwrite, quiet=quiet, **options),
        as_json,
        lambda result: [],
    )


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
    run_and_print(
        lambda: receive_stream(url, output, timeout, overwrite, quiet, command_line()),
        as_json,
        lambda r: [] if quiet else [f"All {total_in_words(r)} are the sender's."],
    )


@app.command(cls=SubmitCommand)
def submit(
    context: typer.Context,
    source: Source,
    output: Output,
    steps: Steps = None,
    server: Server = None,
    slurm: Annotated[int | None, _option("N", "Instead queue N single-GPU jobs in Slurm, which join.")] = None,
    sbatch: Annotated[str | None, _option("OPTIONS", "For each of those, in quotes, such as '--time=60 -c 8'.")] = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Have a Ray cluster or Slurm do a `run`, and print the job's name. The same command resumes.

    Your tasks travel with the job. A Ray cluster's token goes in RAY_AUTH_TOKEN, the file at RAY_AUTH_TOKEN_PATH or
    ~/.ray/auth_token. With RAY_AUTH_MODE=disabled none is sent. Unless it waits, exit status 0 means accepted.
    """

    def action() -> Result:
        with detaching_on_interrupt(), stdout_to_stderr():
            request = _array_request([source, output, *(steps or [])], context.obj)
            return submit_arrays(request, server, slurm, sbatch, wait=wait, command=command_line())

    run_and_print(
        action,
        as_json,
        lambda result: plan_lines(result) if result.plan else [str(result.submission)],
    )


@app.command()
def jobs(server: Server = None, as_json: Json = False) -> None:
    """List the jobs that were submitted to Slurm or to a Ray cluster.

    Each has its state, or how it ended, while `status` tells the output's state now. --json prints `jobs`, each with
    `submission`, `state`, `started`, `seconds`, `steps` and `output`.
    """
    with exiting_on_error(as_json):
        found = submitted.list_jobs(server)
    print(json.dumps({"jobs": found}) if as_json else escape_controls("\n".join(job_lines(found))))


@app.command()
def logs(
    job: Job,
    server: Server = None,
    follow: Annotated[bool, _flag("--follow", "Go on to the job's end, and exit with its status.")] = False,
) -> None:
    """Print a submitted job's log."""
    with exiting_on_error(False), detaching_on_interrupt():
        submitted.show_log(job, server, lambda line: print(escape_controls(line), flush=True), follow=follow)


@app.command()
def cancel(job: Job, server: Server = None, as_json: Json = False) -> None:
    """Suspend a submitted job, and wait for that. Submitting it again resumes it.

    `pause` suspends any run, by its output. --json prints the job as `jobs` does.
    """
    with exiting_on_error(as_json):
        described = submitted.cancel_job(job, server)
    print(json.dumps(described) if as_json else f"{described['submission']}: {described['state']}")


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
    """Check the GPU's software, a cluster and stores. It says how to mend each.

    It checks NVIDIA's driver, compiles a kernel, loads nvCOMP, reads from each source and tries out the output. --json
    prints `state` and `checks`, each with `check`, `state`, `detail`, `remedy` and `where`.
    """
    with exiting_on_error(as_json), stdout_to_stderr():
        findings = run_checks(sources or [], output, server=server, address=address)
    failed = any(finding.state == "failed" for finding in findings)
    described = {"state": "failed" if failed else "ok", "checks": [asdict(finding) for finding in findings]}
    print(json.dumps(described) if as_json else fitted("\n".join(doctor_lines(findings)), sys.stdout))
    raise typer.Exit(int(failed))


@app.command()
def status(output: Output, as_json: Json = False) -> None:
    """Show how far a job has got, and the command that resumes it.

    It reads the checkpoint and lists the chunks, but reads no chunk and no source. It exits 0 only for a complete
    output. A pattern is complete only if the last run of many has been through all its outputs.
    """
    result = run_and_print(lambda: _inspect.status(output), as_json, lambda r: status_lines(r, map_drawer(r)))
    raise typer.Exit({"complete": 0, "failed": 1}.get(result.state, SuspendedError.exit_status))


@app.command()
def report(
    output: Output,
    to: Annotated[Path | None, _option("FILE", "By default NAME-report.html in the current folder.")] = None,
    region: Annotated[
        str | None, _option("A:B,C:D", "Zoom to this box of the output, such as z=10:11,y=0:200.")
    ] = None,
) -> None:
    """Write one HTML page about a job, finished or not.

    It has slices, a map of the chunks, the throughput, and the bottleneck with what to do about it.
    The page replaces an earlier report and no other file, and may not lie inside the output.
    """
    from tilewright._report.page import write_report

    with exiting_on_error(False):
        print(write_report(output, to, region))


@app.command()
def pause(output: Output, as_json: Json = False) -> None:
    """Suspend the run that is writing OUTPUT. It works from any machine that sees the output.

    `cancel` suspends a submitted job by its name. Both exit 0 once no run is live.
    """
    run_and_print(lambda: _inspect.pause(output), as_json, status_lines)


@app.command()
def verify(output: Output, as_json: Json = False) -> None:
    """Check every chunk's checksum. The next run recomputes bad ones."""
    run_and_print(lambda: _inspect.verify(output), as_json, lambda r: [f"All {total_in_words(r)} are intact."])


@app.command()
def ops(
    step: Annotated[str | None, typer.Argument(help="One step, or FILE.py:NAME, to describe in full.")] = None,
    as_json: Json = False,
) -> None:
    """List the built-in steps and their parameters.

    --json prints `steps`, each with `name`, `summary` and `parameters`. A parameter has `name`, `takes`, `meaning`,
    `required` and `default`.
    """
    with exiting_on_error(as_json), stdout_to_stderr():
        kinds = [step_parser.find_step_type(step)] if step else [BUILTINS[name] for name in sorted(BUILTINS)]
    if as_json:
        print(json.dumps({"steps": [step_parser.describe_step_type(kind) for kind in kinds]}, default=str))
    else:
        width = terminal_width(sys.stdout)
        lines = (line for kind in kinds for line in step_parser.usage_lines(kind, width, detailed=bool(step)))
        print(escape_controls("\n".join(lines)))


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
    """Runs the command that the process's arguments name."""
    submits = any(word.partition("=")[0] in ("--submit", "--server") for word in sys.argv)
    # From the very start a signal suspends a command that computes. One that submits only stops watching.
    computes = sys.argv[1:2] in (["run"], ["measure"], ["stats"], ["receive"], ["export"]) and not submits
    with keeping_exit_status(), suspending(exiting=True) if computes else contextlib.nullcontext():
        app(prog_name="tilewright")
