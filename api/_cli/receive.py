"""`tilewright receive`: listens for the chunks that `run --emit` sends, and makes a Zarr array of them."""

import contextlib
import logging
import resource
import time
from dataclasses import replace

import numpy as np

from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.signals import suspending
from tilewright.core.control import PAUSE_REASON, SuspendControl
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError, refusing_unreadable
from tilewright.core.formatting import format_first_few
from tilewright.core.result import MAX_MISSING_KEYS, Counts, OutputResult, Result, StageResult
from tilewright.core.validation import require_positive
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores.retry import fatal_write_message
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.listener import Listener
from tilewright.storage.stream.receiver import Receiver
from tilewright.storage.stream.replica import RECEIVE_STAGE, Replica, require_receivable
from tilewright.tasks.planning.option_values import require_zarr_name

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0  # How long to wait after the END frame for datagrams that it has overtaken.
_POLL_SECONDS = 0.1
_RECORD_INTERVAL_SECONDS = 0.5  # Between updates of the ledger and of the progress display.
_REMEDY = "To fill them in, receive into the same output over tcp://, and run the job again with that --emit."


def run_receiver(
    url: str, output: str, timeout: float | None, overwrite: bool, quiet: bool, command: str | None
) -> Result:
    """Receives a stream into an output. It returns only if the output then has all that its sender holds.

    A signal or the timeout suspends it. The result names the missing chunks, and its JSON lists the first 10,000 under
    `missing`.
    """
    began = time.monotonic()
    address = Address.parse(url, listening=True)
    store = store_at(output)
    require_positive("--timeout", timeout)
    if store.remote:
        raise RefusedError(f"`receive` writes to a folder, and {store} is none.")
    with refusing_unreadable():
        require_receivable(store, overwrite)
    require_zarr_name(store)
    _raise_open_file_limit()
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
                _wait_until_complete(listener, receiver, timeout, control, display)
        except TilewrightError as error:
            problem = error
        except OSError as error:
            problem = FailedError(
                fatal_write_message(error, store.root) or f"A storage error stopped the receiver: {error}."
            )
        display.end()
        for reason, count in receiver.ignored.items():
            log.info(f"Ignored {count:,} times: {reason}.")
        result = Result(state=problem.state if problem else "complete", seconds=round(time.monotonic() - began, 3))
        if replica := receiver.replica:
            result, problem = _close_replica(replica, store, result, problem)
    if problem:
        problem.result = replace(result, error=str(problem))
        raise problem
    return result


def _raise_open_file_limit() -> None:
    """Lets this process open as many files as the system allows, since each unfinished shard has one open."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _wait_until_complete(
    listener: Listener, receiver: Receiver, timeout: float | None, control: SuspendControl, display: ProgressDisplay
) -> None:
    """Records and shows what the listener's threads receive, until the array is complete or the stream has failed."""
    shown = None  # The number of stored objects on the display, once it has begun.
    last_recorded = time.monotonic()
    while True:
        replica = receiver.replica  # None until a sender has described its array.
        if replica and replica.complete:
            return
        time.sleep(_POLL_SECONDS)
        if listener.failure:
            raise listener.failure
        control.check()
        silent_seconds = time.monotonic() - receiver.last_frame_time
        if replica and receiver.end_digest and not listener.address.reliable and silent_seconds > _LINGER_SECONDS:
            if not replica.try_complete(receiver.end_digest, control.check):
                raise FailedError("The stream has ended, but not all of it arrived.")
        elif timeout and silent_seconds > timeout:
            raise SuspendedError(f"Nothing arrived for {timeout:g} s.")
        if replica and replica.layout.total and time.monotonic() - last_recorded > _RECORD_INTERVAL_SECONDS:
            replica.flush_ledger()
            last_recorded = time.monotonic()
            arrived_count = int(replica.arrived.sum())
            if shown is None:
                shown = arrived_count
                display.begin(RECEIVE_STAGE, shown, replica.layout.total, replica.object_bytes, replica.layout.noun)
            display.advance(arrived_count - shown)
            shown = arrived_count
            if replica.lease.pause_requested:
                control.suspend(PAUSE_REASON)


def _close_replica(
    replica: Replica, store: Store, result: Result, problem: TilewrightError | None
) -> tuple[Result, TilewrightError | None]:
    """Closes the received array. Returns the result with its counts, and the problem with what is missing."""
    total = replica.layout.total
    missing_numbers = np.flatnonzero(replica.missing)
    missing_count = len(missing_numbers)
    keys = [replica.key(number) for number in missing_numbers[:MAX_MISSING_KEYS].tolist()]
    if problem and keys:
        listed = format_first_few(keys, missing_count)
        message = f"{problem} Missing {missing_count:,} of {total:,} {replica.layout.noun}s: {listed}."
        if isinstance(problem, FailedError):
            message += f" {_REMEDY}"
        problem = type(problem)(message)
    replica.close(result.state, str(problem) if problem else None)
    done = total - missing_count
    received = int((replica.arrived & ~replica.missing).sum())
    stage = StageResult(RECEIVE_STAGE, Counts(total=total, done=done, computed=received, reused=done - received))
    return replace(result, outputs=[OutputResult(store.root, result.state, [stage], missing=keys)]), problem
