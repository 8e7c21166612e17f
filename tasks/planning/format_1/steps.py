"""Lets a job recognise itself in a checkpoint of format 1, whose identity included the files that tasks name."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.storage.arrays.documents import Document
from tilewright.storage.checkpoint.job_identity import hash_urls
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.format_1.output import with_format_1_record, with_stored_metadata
from tilewright.tasks.planning.inputs.sources import OpenedArray
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.usercode.identity import format_1
from tilewright.tasks.usercode.packed_task import code_uses_of


class Format1Steps:
    """Works out the steps' earlier identities only when such a checkpoint is met, and once for like arrays."""

    def __init__(self, resolve: Callable[[StepInput], Mapping[str, ResolvedStep]]) -> None:
        self._resolve = resolve
        self._found: dict[str, tuple[Document, list[str]]] = {}

    def recognising(self, job: Job, step_input: StepInput, source: OpenedArray) -> Job:
        """The job, made to fit the output that it began in format 1. Any other job is returned as it is."""
        if not step_input.format_1:
            return job
        return with_stored_metadata(self._with_earlier_identity(with_format_1_record(job, source), step_input), source)

    def _with_earlier_identity(self, job: Job, step_input: StepInput) -> Job:
        """The job, made able to give its record as format 1 had it. That differs only with a task or a model."""
        record = job.output.record

        def in_format_1() -> JobRecord:
            steps, files = self._identities(step_input)
            return replace(record, identity=record.identity | hash_urls({"steps": steps}), named_files=files)

        return replace(job, output=replace(job.output, in_format_1=in_format_1)) if code_uses_of(job.stages) else job

    def _identities(self, step_input: StepInput) -> tuple[Document, list[str]]:
        """Each step's identity in format 1, and the files whose content those include."""
        if (key := repr(step_input)) not in self._found:
            with format_1.activated() as contents:
                resolved = self._resolve(replace(step_input, shared={}))
            files = [os.path.normpath(os.path.expanduser(name)) for name, content in contents.items() if content]
            self._found[key] = {name: step.identity for name, step in resolved.items()}, files
        return self._found[key]
