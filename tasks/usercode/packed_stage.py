"""A stage as it goes to a worker. Its tasks travel apart from it, since many stages may have the same."""

import functools
import pickle
from dataclasses import dataclass
from typing import Any

from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.packed_task import PackedTask
from tilewright.tasks.usercode.payloads import Inbox, Payload
from tilewright.tasks.usercode.shipping import Pickler, pack, unpack


@dataclass(frozen=True)
class PackedStage:
    """A pickled stage, which refers to its tasks' payloads by their keys."""

    data: bytes
    payloads: tuple[Payload, ...] = ()  # Those of its tasks. They are taken off before it is sent.

    @classmethod
    def of(cls, stage: Stage) -> "PackedStage":
        """Packs a stage."""
        payloads: dict[str, Payload] = {}

        class TaskSeparator(Pickler):
            """Pickles a reference in place of each task."""

            def persistent_id(self, obj: object) -> object:
                if not isinstance(obj, PackedTask):
                    return None
                payloads[obj.payload.key] = obj.payload
                return obj.token, obj.uses, obj.payload.key

        data = pack(stage, TaskSeparator)
        return cls(data, tuple(payloads.values()))

    def unpack(self, inbox: Inbox) -> Stage:
        """Rebuilds the stage on a worker, whose inbox has the payloads."""

        class TaskJoiner(pickle.Unpickler):
            """Makes a task from each reference."""

            def persistent_load(self, reference: Any) -> PackedTask:
                token, uses, key = reference
                return PackedTask.received(token, uses, functools.partial(inbox.delivery, key))

        stage: Stage = unpack(self.data, TaskJoiner)
        return stage
