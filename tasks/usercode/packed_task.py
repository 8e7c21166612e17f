"""A task's code and parameters, packed once and loaded once on each worker, however many arrays they serve."""

import functools
import itertools
import os
import secrets
import weakref
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.code_survey import CodeUses, survey_code
from tilewright.tasks.usercode.file_log import FileLog
from tilewright.tasks.usercode.parameters import Secret, conceal_secrets, map_instances
from tilewright.tasks.usercode.payloads import Delivery, Inbox, Payload
from tilewright.tasks.usercode.shipped_files import ShippedPath, scratch_folder
from tilewright.tasks.usercode.shipping import pack, unpack


@dataclass(frozen=True)
class _ShippedCopy:
    """Stands for a Path parameter in the packed code, while its files travel beside that."""

    path: str  # Within the payload's folder.
    is_folder: bool
    digest: str  # It makes the payload's key depend on the content.

    def within(self, folder: Path) -> Path:
        """The path that the task is given."""
        if self.is_folder:  # An empty one has no files to make it.
            (folder / self.path).mkdir(parents=True, exist_ok=True)
        return folder / self.path


class PackedTask:
    """A task's function or class with its parameters, on its way from the driver to the workers.

    `unused_paths` are named by the code but never opened. `uses` is given if the values hide code from a survey.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        values: dict[str, Any],
        *,
        unused_paths: Collection[str] = (),
        uses: CodeUses | None = None,
    ) -> None:
        self.token = secrets.token_hex(8)  # Identifies the task and its copies within a run.
        self._target = target
        self._values = values
        self._unused_paths = unused_paths
        if uses:
            self.uses = uses

    @classmethod
    def received(cls, token: str, uses: CodeUses, delivery: Callable[[], Delivery]) -> "PackedTask":
        """A worker's copy of a task. It has these in place of the live objects."""
        task = cls.__new__(cls)
        vars(task).update(token=token, uses=uses, _delivery=delivery)
        return task

    @functools.cached_property
    def payload(self) -> Payload:
        """The packed code and parameters, and the files of the Path parameters."""
        files: dict[str, bytes] = {}
        numbers = itertools.count()

        def set_aside(shipped: ShippedPath) -> _ShippedCopy:
            path = f"{next(numbers)}/{shipped.name}"
            files.update((os.path.normpath(f"{path}/{inner}"), content) for inner, content in shipped.files.items())
            return _ShippedCopy(path, "." not in shipped.files, shipped.describe()["content"])

        return Payload.of(pack((self._target, map_instances(self._values, ShippedPath, set_aside))), files)

    @functools.cached_property
    def uses(self) -> CodeUses:
        """The files that the task names, and the libraries that it refers to."""
        _ = self.payload  # Packing comes first, since it refuses with a clear message what cannot be shipped.
        secret_texts: list[str] = []
        texts: list[str] = []
        # Shipped files and secrets are replaced by None, which `append` returns, so that the survey skips them.
        values = map_instances(self._values, ShippedPath, lambda _: None)
        values = map_instances(values, Secret, secret_texts.append)
        map_instances(values, str, texts.append)
        return survey_code((self._target, values), texts, self._unused_paths, secret_texts)

    def load(self, cache: MutableMapping[str, Any]) -> Callable[..., Any]:
        """The task as a function of a tile. It is set up unless `cache` has it from the worker's last stage."""
        function = cache.get(self.token)
        if function is None:
            function = cache[self.token] = self._set_up()
        return function

    def _set_up(self) -> Callable[..., Any]:
        """Unpacks the task, and instantiates it if it is a class. The files that this and each call use are logged."""
        code, folder = self._delivery()
        target, values = unpack(code)
        conceal_secrets(values)
        log = FileLog(self.uses, folder)
        with log.watching():
            values = map_instances(values, _ShippedCopy, lambda copy: copy.within(folder or scratch_folder()))
            values = map_instances(values, Secret, str)
            function = target(**values) if isinstance(target, type) else functools.partial(target, **values)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            with log.watching():
                return function(*arguments, **keywords)

        return watched

    def _delivery(self) -> Delivery:
        """The payload for use in the process that made it."""
        payload = self.payload
        if not payload.files:
            return Delivery(payload.code, None)
        inbox = Inbox()
        weakref.finalize(self, inbox.close)  # Or each preview in a notebook would leave a copy until its end.
        for piece in payload.pieces:
            inbox.receive(piece)
        return inbox.delivery(payload.key)


def code_uses_of(stages: Sequence[Stage]) -> list[CodeUses]:
    """The files and libraries that each task and model of these stages names."""
    operations = (operation for stage in stages for operation in getattr(stage.computation, "operations", ()))
    return [operation.packed_task.uses for operation in operations if hasattr(operation, "packed_task")]
