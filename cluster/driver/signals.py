"""Turns the signals that schedulers and terminals send into a suspension.

A second SIGINT skips the wait for workers. A private Ray outlasts a signal to the whole process group. If one kills a
cluster's workers, only their tiles in flight are lost.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from tilewright.core.control import SuspendControl

_LISTENING: ContextVar[SuspendControl | None] = ContextVar("listening", default=None)


@contextlib.contextmanager
def suspending(*, exiting: bool = False) -> Iterator[SuspendControl]:
    """Gives a control that SIGTERM, SIGINT and SIGUSR1 suspend. Nested uses share one.

    Only the main thread receives signals, so on another no handler is set. A signal that came too late to suspend
    anything goes to the caller's own handler. If the process is `exiting` afterwards, it is ignored instead, so that
    the exit status stays that of the run.
    """
    if outer := _LISTENING.get():
        yield outer
        return
    control = SuspendControl()

    def handle(number: int, frame: FrameType | None) -> None:
        control.urgent |= number == signal.SIGINT and control.reason == "SIGINT"
        control.suspend(signal.Signals(number).name)

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    token = _LISTENING.set(control)
    try:
        yield control
    finally:
        _LISTENING.reset(token)
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if exiting else signal.SIG_DFL if handler is None else handler)
    if not exiting and control.reason and control.reason in signal.Signals.__members__:
        signal.raise_signal(signal.Signals[control.reason])
