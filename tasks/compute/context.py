"""What a task can learn about its tile, and how it yields to a suspension."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.checkpoint.partials import Partials
from tilewright.tasks.compute.arrays import Array, to_host
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.padding import Indices
from tilewright.tasks.compute.prediction_cache import PredictionCache

State = TypeVar("State")

SAVE_SECONDS = 10.0


class Interrupted(BaseException):
    """Unwinds a tile that will not be committed. Not an Exception, so that a task does not swallow it."""


class Stop:
    """A worker's request that its task return early."""

    def __init__(self, device: Device) -> None:
        self._host, self.flag = device.shared_flag()
        self._lock = threading.Lock()
        self.requested = False
        self.exposed = False  # A task has seen the flag, so from now on its kernels may be cut short.

    def request(self) -> None:
        with self._lock:
            if not self.requested:
                self.requested = True  # First, so that a kernel never sees a flag that `cut_short` does not.
                self._host[0] = 1

    def retire(self) -> None:
        """Lowers the flag for good. A task that kept it would otherwise skip the work of a later run."""
        with self._lock:
            self.requested = True
            self._host[0] = 0

    def raise_if_requested(self) -> None:
        if self.requested:
            raise Interrupted

    @property
    def cut_short(self) -> bool:
        """Whether work that has finished by now may have been skipped in part."""
        return self.exposed and self.requested


@dataclass
class TileRun:
    """What the steps of one tile share."""

    device: Device
    stop: Stop
    partials: Callable[[], Partials | None] = lambda: None
    predictions: PredictionCache = field(default_factory=PredictionCache)
    proceed: Callable[[], None] = lambda: None  # Called before each step. It raises if the tile is no longer needed.
    vouch: Callable[[], None] = lambda: None  # Called before a state is saved. It raises if a dependency has changed.
    has_partials: bool = False

    def check(self) -> None:
        """Called after each step, so that no later one builds on, or saves, what was cut short."""
        if self.stop.exposed:
            self.device.sync()
            if self.stop.cut_short:
                raise Interrupted


@dataclass
class Context:
    """Given to a task that has a parameter named `context`."""

    origin: Index  # Where the tile's first cell, halo included, lies in the array.
    shape: Shape  # Of the whole array.
    axes: tuple[str | None, ...]
    nodata: float | None
    _run: TileRun = field(repr=False)
    _place: str = field(repr=False)
    _wanted: Box = field(repr=False)  # Of the result.
    _indices: Indices | None = field(default=None, repr=False)  # Set if the operation must pad the tile itself.
    _loops: int = field(default=0, repr=False)
    _iterating: bool = field(default=False, repr=False)

    @property
    def stop(self) -> Array:
        """One int32, on the tile's device, that turns nonzero when the run is suspended.

        A kernel may then return at once: whatever the task returns is thrown away.
        """
        self._run.stop.exposed = True
        return self._run.stop.flag

    def iterate(self, step: Callable[[State], State], state: State, count: int) -> State:
        """Applies `step` to `state`, an array or a tuple of arrays, `count` times.

        The state is saved every few seconds and on suspension, and any worker continues from there.
        """
        if self._iterating:  # To the outer loop, an inner one is just part of a step.
            return functools.reduce(lambda state, _: step(state), range(count), state)
        self._iterating = True
        try:
            return self._iterate(step, state, count)
        finally:
            self._iterating = False

    def _iterate(self, step: Callable[[State], State], state: State, count: int) -> State:
        run, stop = self._run, self._run.stop
        self._loops += 1
        name, partials = f"{self._place} loop {self._loops} of {count}", run.partials()
        done, began, saved = 0, time.monotonic(), 0
        if partials and (found := partials.load(name)):
            arrays = [run.device.xp.asarray(array) for array in found[1]]
            done = saved = found[0]
            state = _like(state, arrays)
            run.has_partials = True

        def save(state: State) -> None:
            nonlocal saved
            if partials and done > saved:
                run.vouch()
                partials.save(name, done, [to_host(part) for part in _parts(state)])
                saved, run.has_partials = done, True

        while done < count:
            # A step may work in place, and one that is cut short then spoils its input.
            guarded = stop.exposed or done == saved
            before = _like(state, [part.copy() for part in _parts(state)]) if guarded else None
            state = step(state)
            run.device.sync()
            if stop.cut_short:
                if before is not None:
                    save(before)
                raise Interrupted
            done += 1
            due = time.monotonic() - began > SAVE_SECONDS
            # The end is saved too, since a later step of the tile may yet be interrupted.
            if stop.requested or due or (saved and done == count):
                save(state)
                began = time.monotonic()
            if stop.requested and done < count:
                raise Interrupted
        return state


def _parts(state: Any) -> tuple[Array, ...]:
    return state if isinstance(state, tuple) else (state,)


def _like(state: Any, parts: list[Array]) -> Any:
    if not isinstance(state, tuple):
        return parts[0]
    return state._make(parts) if hasattr(state, "_make") else tuple(parts)
