"""A task's code and parameters, packed once and opened once on each worker, however many arrays they serve."""

import functools
import secrets
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.code_survey import CodeUses, survey
from tilewright.tasks.usercode.file_log import FileLog
from tilewright.tasks.usercode.parameters import Secret, conceal_secrets
from tilewright.tasks.usercode.shipped_files import ShippedPath, swapped
from tilewright.tasks.usercode.shipping import pack, unpack


class PackedTask:
    def __init__(
        self,
        target: Callable[..., Any],
        values: dict[str, Any],
        *,
        unused_paths: Collection[str] = (),
        libraries: Collection[str] = (),
    ) -> None:
        """`unused_paths` are named by the code but never opened. `libraries` are used, though it does not say so."""
        self.token = secrets.token_hex(8)
        self._content, self._unused_paths, self._libraries = (target, values), unused_paths, libraries

    @functools.cached_property
    def _packed(self) -> bytes:
        return pack(self._content)

    @functools.cached_property
    def uses(self) -> CodeUses:
        """The files that the task names, and the libraries that it refers to."""
        _ = self._packed  # It refuses, in words, what cannot travel.
        (target, values), hidden, texts = self._content, list[str](), list[str]()
        values = swapped(swapped(values, ShippedPath, lambda _: None), Secret, hidden.append)
        swapped(values, str, texts.append)
        found = survey((target, values), texts, self._unused_paths, hidden)
        return replace(found, libraries=found.libraries.union(self._libraries))

    def __getstate__(self) -> dict[str, Any]:
        return {"token": self.token, "_packed": self._packed, "uses": self.uses}

    def opened(self, built: MutableMapping[str, Any]) -> Callable[..., Any]:
        """`built` holds what the worker's last stage set up."""
        if (function := built.get(self.token)) is None:
            function = built[self.token] = self._open()
        return function

    def _open(self) -> Callable[..., Any]:
        """A class is built here. The files that it and each call use are logged."""
        target, values = unpack(self._packed)
        conceal_secrets(values)
        log = FileLog(self.uses)
        with log.watching():
            values = swapped(swapped(values, ShippedPath, ShippedPath.unpack), Secret, str)
            function = target(**values) if isinstance(target, type) else functools.partial(target, **values)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            with log.watching():
                return function(*arguments, **keywords)

        return watched


def uses_of(stages: Sequence[Stage]) -> list[CodeUses]:
    """What each task and model of these stages names."""
    operations = (operation for stage in stages for operation in getattr(stage.computation, "operations", ()))
    return [operation.packed_task.uses for operation in operations if hasattr(operation, "packed_task")]
