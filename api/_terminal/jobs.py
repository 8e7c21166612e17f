"""What `tilewright jobs` prints."""

from datetime import timedelta
from typing import Any


def job_lines(jobs: list[dict[str, Any]]) -> list[str]:
    """A table of submitted jobs."""
    rows = [["JOB", "STATE", "STARTED (UTC)", "TIME", "STEPS", "OUTPUT"]]
    for job in jobs:
        started = job["started"][:16].replace("T", " ")  # To the minute.
        duration = str(timedelta(seconds=round(job["seconds"])))
        rows.append([job["submission"], job["state"], started, duration, job["steps"], job["output"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
