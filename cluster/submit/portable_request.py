"""A request in the form in which it travels to the machine that will run it."""

import os
import pickle
from dataclasses import dataclass, replace

from tilewright.cluster.pools.preemption import URL_VARIABLE
from tilewright.cluster.submit.absolute_paths import absolute_location
from tilewright.cluster.submit.step_transport import PortableStep, to_portable
from tilewright.core.errors import RefusedError
from tilewright.tasks.planning.patterns import anchored_glob
from tilewright.tasks.planning.request import Request
from tilewright.tasks.usercode.parameters import conceal_secrets
from tilewright.tasks.usercode.shipping import pack, unpack


@dataclass(frozen=True)
class PortableRequest:
    """What a submitted job brings to the cluster."""

    request: Request  # With absolute paths, and without its steps.
    steps: list[PortableStep]
    command: str | None  # The command line that submitted the job.
    environment: dict[str, str]  # Variables for the cluster to set, unless it has its own.

    @classmethod
    def of(cls, request: Request, command: str | None) -> "PortableRequest":
        """The portable form of a request, with the files that its Path parameters name as they are now."""
        request = request.with_inputs_at(absolute_location)
        sources = [absolute_location(anchored_glob(source)) for source in request.sources]
        output = absolute_location(request.output or "")
        steps = to_portable(request.steps, request.options["inputs"] or {})
        environment = {URL_VARIABLE: os.environ[URL_VARIABLE]} if URL_VARIABLE in os.environ else {}
        return cls(replace(request, sources=sources, output=output, steps=()), steps, command, environment)

    @property
    def has_code(self) -> bool:
        """Whether it carries the user's code, and so needs this version of Python."""
        return any(step.has_code for step in self.steps)

    def encode(self) -> bytes:
        """The request as a pickle. Without code it is a plain one, which suits any Python."""
        return pickle.dumps(pack(self) if self.has_code else self, protocol=5)

    @classmethod
    def decode(cls, pickled: bytes) -> "PortableRequest":
        """The inverse of `encode`. Refuses a task whose libraries are not installed here."""
        try:
            payload = pickle.loads(pickled)
            return payload if isinstance(payload, PortableRequest) else unpack(payload)
        except (ImportError, AttributeError) as error:
            raise RefusedError(
                f"The cluster's head cannot load the task: {error}. Your own files travel with a job, but libraries "
                "do not. Install the same ones on every node, or import GPU libraries inside the task."
            ) from None

    def restore(self) -> Request:
        """Makes the request again in this process, with its files and its variables."""
        for variable, value in self.environment.items():
            os.environ.setdefault(variable, value)
        steps = [step.to_step() for step in self.steps]
        for step in steps:
            conceal_secrets(step.values)
        return replace(self.request, steps=steps)
