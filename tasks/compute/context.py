"""What a task can learn about its tile, and how it yields to a suspension."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.checkpoint.partials import PartialResults
from tilewright.tasks.compute.arrays import Array, to_host
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.padding import Indices
from tilewright.tasks.compute.prediction_cache import PredictionCache

State = TypeVar("State")

SAVE_SECONDS = 10.0  # How often `Context.iterate` saves its state.


class Interrupted(BaseException):
    """Unwinds a tile that will not be committed. Not an Exception, so that a task does not swallow it."""


class StopSignal:
    """A worker's request that its task return early. Python code sees it as `requested`, and a kernel as `flag`."""

    def __init__(self, device: Device) -> None:
        self._host_flag, self.flag = device.shared_flag()
        self._lock = threading.Lock()
        self.requested = False
        self.exposed = False  # A task has seen the flag, so from now on its kernels may be cut short.

    def request(self) -> None:
        """Asks the task to stop, and sets the flag."""
        with self._lock:
            if not self.requested:
                self.requested = True  # First, so that a kernel never sees a flag that `cut_short` does not.
                self._host_flag[0] = 1

    def close(self) -> None:
        """Clears the flag for good. A task that kept it would otherwise skip the work of a later run."""
        with self._lock:
            self.requested = True
            self._host_flag[0] = 0

    def raise_if_requested(self) -> None:
        """Raises Interrupted if a stop has been requested."""
        if self.requested:
            raise Interrupted

    @property
    def cut_short(self) -> bool:
        """Whether work that has finished by now may have been skipped in part."""
        return self.exposed and self.requested


@dataclass
class TileRun:
    """The state that all the steps of one tile share while it is computed."""

    device: Device
    stop: StopSignal
    partials: Callable[[], PartialResults | None] = lambda: None  # Gives the place where iterations are saved, if any.
    predictions: PredictionCache = field(default_factory=PredictionCache)
    # Called before each step. It raises if the tile is no longer needed.
    check_cancelled: Callable[[], None] = lambda: None
    # Called before a state is saved. It raises if a dependency of the task has changed.
    check_dependencies: Callable[[], None] = lambda: None
    has_partials: bool = False  # A state of this tile was saved or loaded, and is to be discarded with its commit.

    def raise_if_cut_short(self) -> None:
        """Raises Interrupted if a kernel may have returned early.

        Called after each step, so that no later one builds on, or saves, what was cut short.
        """
        if self.stop.exposed:
            self.device.sync()
            if self.stop.cut_short:
                raise Interrupted


@dataclass
class Context:
    """Where a tile lies in its array, and the means to survive a suspension.

    It is given to a task that has a parameter named `context`.

    `origin` is where the tile's first pixel, halo included, lies in the array, and is negative where the tile is
    padded. `shape` and `axes` are the shape of the array that the task is given, and its axes' names or None. `nodata`
    is the value of the tile's missing pixels, or None.
    """

    origin: Index  # Where the tile's first element, halo included, lies in the array.
    shape: Shape  # The whole array's shape.
    axes: tuple[str | None, ...]  # The name of each axis, if it has one.
    nodata: float | None  # The value that marks the tile's missing pixels.
    _run: TileRun = field(repr=False)
    _state_key: str = field(repr=False)  # Names this step and tile among the saved iterations.
    _result_box: Box = field(repr=False)  # The part of the result that this call is for.
    _pad_indices: Indices | None = field(default=None, repr=False)  # Set if the operation must pad the tile itself.
    _loops: int = field(default=0, repr=False)  # The outermost calls of `iterate` so far.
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

        `step` must depend on nothing that changes but its state. A saved state is used only for the same tile and
        unchanged sources. Of nested loops, only the outermost is saved.
        """
        if self._iterating:  # To the outer loop, an inner one is just part of a step.
            for _ in range(count):
                state = step(state)
            return state
        self._iterating = True
        try:
            return self._iterate_resumably(step, state, count)
        finally:
            self._iterating = False

    def _iterate_resumably(self, step: Callable[[State], State], state: State, count: int) -> State:
        run, stop = self._run, self._run.stop
        self._loops += 1
        name = f"{self._state_key} loop {self._loops} of {count}"
        partials = run.partials()
        done = saved = 0  # The iterations behind `state`, and behind the state that was last saved.
        last_save_time = time.monotonic()
        if partials and (loaded := partials.load(name)):
            saved, host_arrays = loaded
            done = saved
            state = _state_like(state, [run.device.xp.asarray(array) for array in host_arrays])
            run.has_partials = True

        def save(state: State) -> None:
            nonlocal saved
            if partials and done > saved:
                run.check_dependencies()
                partials.save(name, done, [to_host(array) for array in _arrays_of(state)])
                saved = done
                run.has_partials = True

        while done < count:
            # A step may work in place, and one that is cut short then corrupts its input.
            needs_backup = stop.exposed or done == saved
            backup = _state_like(state, [array.copy() for array in _arrays_of(state)]) if needs_backup else None
            state = step(state)
            run.device.sync()
            if stop.cut_short:
                if backup is not None:
                    save(backup)
                raise Interrupted
            done += 1
            save_is_due = time.monotonic() - last_save_time > SAVE_SECONDS
            # The end is saved too, since a later step of the tile may yet be interrupted.
            if stop.requested or save_is_due or (saved and done == count):
                save(state)
                last_save_time = time.monotonic()
            if stop.requested and done < count:
                raise Interrupted
        return state


class _ContextWithoutNodata(Context):
    """The context of a task that was planned as one that does not read `nodata`."""

    refusal: str

    def __getattribute__(self, name: str) -> Any:
        if name == "nodata":
            raise FailedError(self.refusal)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Context(origin={self.origin}, shape={self.shape}, axes={self.axes})"


def without_nodata(context: Context, refusal: str) -> Context:
    """A copy of a context, in which reading `nodata` raises an error with this text."""
    guarded = _ContextWithoutNodata(**vars(context))
    guarded.refusal = refusal
    return guarded


def _arrays_of(state: Any) -> tuple[Array, ...]:
    return state if isinstance(state, tuple) else (state,)


def _state_like(state: Any, arrays: list[Array]) -> Any:
    """These arrays in the form that `state` has: one array, a tuple or a named tuple."""
    if not isinstance(state, tuple):
        return arrays[0]
    return state._make(arrays) if hasattr(state, "_make") else tuple(arrays)
