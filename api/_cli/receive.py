"""`tilewright receive`."""

import contextlib
import logging
import resource
import time
from dataclasses import replace

import numpy as np

from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.signals import suspending
from tilewright.core.control import Control
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError, refusing_unreadable
from tilewright.core.formatting import format_some
from tilewright.core.result import Counts, OutputResult, Result, StageResult
from tilewright.core.values import positive
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores.retry import unwritable
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.listener import Listener
from tilewright.storage.stream.receiver import Receiver
from tilewright.storage.stream.replica import STAGE, Replica, require_usable
from tilewright.tasks.planning.option_values import require_zarr_name

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0  # For datagrams that END has overtaken.
_LISTED = 10_000
_REMEDY = "To fill them in, receive into the same output over tcp://, and run the job again with that --emit."


def receive(url: str, output: str, timeout: float | None, overwrite: bool, quiet: bool, command: str | None) -> Result:
    """Returns only if the output is all that its sender holds."""
    began = time.monotonic()
    address, store = Address.parse(url, listening=True), store_at(output)
    positive("--timeout", timeout)
    if store.remote:
        raise RefusedError(f"`receive` writes to a folder, and {store} is none.")
    with refusing_unreadable():
        require_usable(store, overwrite)
    require_zarr_name(store)
    with contextlib.suppress(ValueError, OSError):  # Each unfinished shard has a file open.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with suspending() as control, showing_messages(ProgressDisplay(quiet=quiet)) as display:
        receiver = Receiver(
            store, overwrite, lambda: Lease(store, RunStatus(command=command), control.check), control.check
        )
        try:
            listener = Listener(address, receiver)
        except OSError as error:
            raise RefusedError(f"Cannot listen at {address}: {address.explain(error)}.") from None
        log.info(f"Listening at {listener.address}")
        problem: TilewrightError | None = None
        try:
            with contextlib.closing(listener):
                _follow(listener, receiver, timeout, control, display)
        except TilewrightError as error:
            problem = error
        except OSError as error:
            problem = FailedError(unwritable(error, store.root) or f"A storage error stopped the receiver: {error}.")
        display.end()
        for reason, count in receiver.ignored.items():
            log.info(f"Ignored {count:,} times: {reason}.")
        result = Result(state=problem.state if problem else "complete", seconds=round(time.monotonic() - began, 3))
        if replica := receiver.replica:
            result, problem = _ended(replica, store, result, problem)
    if problem:
        problem.result = replace(result, error=str(problem))
        raise problem
    return result


def _follow(
    listener: Listener, receiver: Receiver, timeout: float | None, control: Control, display: ProgressDisplay
) -> None:
    shown, recorded = None, time.monotonic()
    while not ((replica := receiver.replica) and replica.complete):
        time.sleep(0.1)
        if listener.failure:
            raise listener.failure
        control.check()
        silence = time.monotonic() - receiver.heard
        if replica and receiver.end and not listener.address.reliable and silence > _LINGER_SECONDS:
            if not replica.conclude(receiver.end, control.check):
                raise FailedError("The stream has ended, but not all of it arrived.")
        elif timeout and silence > timeout:
            raise SuspendedError(f"Nothing arrived for {timeout:g} s.")
        if replica and replica.layout.total and time.monotonic() - recorded > 0.5:
            replica.record()
            recorded, arrived = time.monotonic(), int(replica.arrived.sum())
            if shown is None:
                display.begin(STAGE, shown := arrived, replica.layout.total, replica.object_bytes, replica.layout.noun)
            display.advance(arrived - shown)
            shown = arrived
            if replica.lease.pause_requested:
                control.suspend("`tilewright pause`")


def _ended(
    replica: Replica, store: Store, result: Result, problem: TilewrightError | None
) -> tuple[Result, TilewrightError | None]:
    missing, total, noun = np.flatnonzero(replica.missing), replica.layout.total, replica.layout.noun
    keys = [replica.key(number) for number in missing[:_LISTED].tolist()]
    if problem and keys:
        named = format_some(keys, len(missing))
        remedy = f" {_REMEDY}" * isinstance(problem, FailedError)
        problem = type(problem)(f"{problem} Missing {len(missing):,} of {total:,} {noun}s: {named}.{remedy}")
    replica.close(result.state, str(problem) if problem else None)
    done, arrived = total - len(missing), int((replica.arrived & ~replica.missing).sum())
    stage = StageResult(STAGE, Counts(total, done, arrived, done - arrived))
    return replace(result, outputs=[OutputResult(store.root, result.state, [stage], missing=keys)]), problem
