"""The errors that end a run after a storage fault or failed tiles, each with its remedy."""

from collections.abc import Sequence

from tilewright.cluster.engine.run_stats import Failure
from tilewright.core.errors import FailedError
from tilewright.storage.stores.retry import fatal_write_message
from tilewright.tasks.compute.job import Job


def storage_failure(job: Job, error: OSError) -> FailedError:
    """The error for a fault of the source's or the output's store."""
    general = f"A storage error stopped the run: {error}. Run the same command again; finished chunks are kept."
    source_stores = (source.store for stage in job.stages for source in stage.inputs.values())
    if error.filename and any(store.contains_path(str(error.filename)) for store in source_stores):
        return FailedError(general)
    return FailedError(fatal_write_message(error, job.output.store.root) or general)


def comparison_failure(first: Failure) -> FailedError:
    """The error for a pass that could not read the sources which it was to compare."""
    cause = first.fault.summary.rstrip(".")
    return FailedError(f"Cannot read the source: {cause}. Run the same command again; finished chunks are kept.")


def tiles_failure(failures: Sequence[Failure], tiles: int, *, gave_up: bool, any_done: bool) -> FailedError:
    """The error for a pass in which some of a stage's `tiles` were set aside. It shows the first one's traceback."""
    if gave_up:
        summary = "Every tile tried has failed, so the run stopped early"
    else:
        summary = f"{len(failures):,} of {tiles:,} tiles failed"
        if any_done:
            summary += ", and the rest are done"
    first = failures[0]
    return FailedError(
        f"{summary}. Mend the cause and run again to compute only what is missing. "
        "After a change of the code, --accept new-code keeps the finished chunks. "
        "Other parameters or declarations need --overwrite.\n"
        f"Tile {first.box}: {first.fault.summary}\n{first.fault.traceback}".strip()
    )
