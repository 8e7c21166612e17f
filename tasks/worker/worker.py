"""A worker: owns a device, and takes stages and units by message."""

import gc
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.errors import FailedError
from tilewright.storage.stores.folder import FolderStore
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import StopSignal, TileRun
from tilewright.tasks.compute.device import USABLE_SHARE, Device, default_memory
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.file_log import FILE_LISTENER
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.usercode.payloads import Inbox, Piece
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.budget import least_memory
from tilewright.tasks.worker.halo_check import check_halos
from tilewright.tasks.worker.input_guards import DependencyGuard, InputChanged, PassiveFileListener
from tilewright.tasks.worker.pipeline import Pipeline
from tilewright.tasks.worker.session import Session
from tilewright.tasks.worker.source_comparison import ComparisonPipeline


def open_device(*, gpu: bool, share: float = 1.0) -> Device:
    """The first visible GPU, or else the CPU. `share` is the part of it that may be used."""
    if not gpu:
        return Device(share)
    # With CUDA's default of 8 hardware queues, a copy can wait behind another stream's long kernel.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        from tilewright.tasks.gpu.device import GpuDevice
    except ImportError as error:
        raise FailedError(
            f"A worker cannot import CuPy ({error}). Install Tilewright's cuda12 or cuda13 extra on "
            "every GPU node, or use --device cpu."
        ) from None
    return GpuDevice(share)


class _SetUpStage(NamedTuple):
    """The stage whose tasks are set up on the device. It is kept, so that the next session need not do that again."""

    packed: PackedStage
    stage: Stage
    evaluate: Evaluate


class Worker:
    """Carries out a driver's commands on one device. Each Begin or CheckHalos starts a session on a new thread."""

    def __init__(self, *, gpu: bool, share: float = 1.0) -> None:
        """`share` is its part of the device. This is quick and cannot fail: the first stage opens the device."""
        self._gpu = gpu
        self._share = share
        self._device: Device | None = None
        self._set_up_stage: _SetUpStage | None = None
        self._inbox = Inbox()
        self._session = Session(0, tracing=False)
        self._thread: threading.Thread | None = None  # Runs the latest session.
        self._file_listener: PassiveFileListener | None = None
        # Only built-in steps have run, on Zarr in folders. A task may leave anything behind in its process, and so may
        # the libraries that read other formats or hold a bucket's credentials.
        self.leaves_no_trace = True

    def exchange(self, commands: Sequence[m.Command], wait: float) -> m.Reply:
        """Handles the commands, then waits up to `wait` seconds for something to report."""
        for command in commands:
            if isinstance(command, m.Begin | m.CheckHalos):
                self._session.handle(m.Finish())
                tracing = isinstance(command, m.Begin) and command.tracing
                self._session = Session(self._session.number + 1, tracing=tracing)
                arguments = (self._thread, self._session, command)
                self._thread = threading.Thread(target=self._run_session, args=arguments, name="compute", daemon=True)
                self._thread.start()
            elif isinstance(command, Piece):
                self.leaves_no_trace = False
                self._inbox.receive(command)
                wait = 0  # The next one may be waiting for this reply.
            else:
                self._session.handle(command)
        session = self._session
        reports = session.take_reports(wait)
        memory_held = self._device.memory_held() if self._device and session.announced else {}
        totals, spans = session.meter.take()
        return m.Reply(session.number, reports, totals, spans, memory_held)

    def close(self) -> bool:
        """Frees its threads, device and files, once its tile returns. For a worker whose process lives on.

        Returns whether that has happened by now.
        """
        if self._file_listener:
            self._file_listener.abandoned = True
        self._session.handle(m.Finish())

        def close_when_idle() -> None:
            if self._thread:
                self._thread.join()
            self._set_up_stage = None
            self._inbox.close()
            if self._device:
                self._device.close()

        closer = threading.Thread(target=close_when_idle, daemon=True)
        closer.start()
        closer.join(0.5)
        return not closer.is_alive()

    def _run_session(
        self, previous: threading.Thread | None, session: Session, command: m.Begin | m.CheckHalos
    ) -> None:
        """Does a session's work, once the `previous` session's thread has ended. Any error becomes a report."""
        if previous:
            previous.join()
        try:
            if isinstance(command, m.Begin) and command.comparing:
                self._compare(session, command)
                return
            self._device = device = self._device or open_device(gpu=self._gpu, share=self._share)
            with device.lane("compute"):
                if isinstance(command, m.CheckHalos):
                    self._check_halos(session, command, device)
                else:
                    self._run_stage(session, command, device)
        except InputChanged as change:
            session.report(m.Halted(change.conflicts))
        except BaseException as error:
            self.leaves_no_trace = False
            session.report(m.Broken(m.Fault.of(error)))

    def _unpack(self, packed: PackedStage) -> Stage:
        """Unpacks a stage, unless it is the one that is set up."""
        if self._set_up_stage and self._set_up_stage.packed == packed:
            return self._set_up_stage.stage
        stage = packed.unpack(self._inbox)
        if not all(isinstance(source.store, FolderStore) for source in stage.inputs.values()):
            self.leaves_no_trace = False
        return stage

    def _set_up(self, packed: PackedStage, stage: Stage, device: Device) -> Evaluate:
        """Sets up the stage's tasks on the device, unless that is done already."""
        if self._set_up_stage is None or self._set_up_stage.packed != packed:
            device.limit_memory(None)
            self._set_up_stage = _SetUpStage(packed, stage, stage.computation.start(device))
            device.sync()
        return self._set_up_stage.evaluate

    def _compare(self, session: Session, begin: m.Begin) -> None:
        """Compares the content of the sources with the records, until Finish. It needs no device."""
        stage = self._unpack(begin.stage)
        session.require_visible(begin, stage)
        session.run_pipeline(ComparisonPipeline(stage, begin.tiling, begin.ledger, begin.staging, session.report))
        session.report(m.Stopped())

    def _check_halos(self, session: Session, check: m.CheckHalos, device: Device) -> None:
        """Checks the halos of the stage's tasks. A task that fails gives a remark, and does not stop the job."""
        stage = self._unpack(check.stage)
        self._file_listener = PassiveFileListener(stage, check.output)
        FILE_LISTENER.set(self._file_listener)
        self._set_up(check.stage, stage, device)
        session.report(m.HaloCheckStarted())
        stop = StopSignal(device)
        try:
            with session.stop_on_finish(stop):
                checked = check_halos(
                    stage, check.candidates, TileRun(device, stop, check_cancelled=stop.raise_if_requested)
                )
        except (Exception, SystemExit) as error:
            if device.is_unusable():
                raise
            device.sync()
            checked = m.HaloCheckResult(remark=f"The halo was not checked, as that failed: {m.Fault.of(error).mention}")
        session.report(checked)

    def _run_stage(self, session: Session, begin: m.Begin, device: Device) -> None:
        """Computes units until Finish, starting again with a quarter of the budget whenever memory runs out."""
        stage = self._unpack(begin.stage)
        self.leaves_no_trace &= not begin.staging.store.remote
        session.require_visible(begin, stage)
        self._file_listener = guard = DependencyGuard(stage, begin.record, begin.staging, gpu=device.gpu)
        FILE_LISTENER.set(guard)
        evaluate = self._set_up(begin.stage, stage, device)
        device.limit_memory(begin.memory)
        memory = int(USABLE_SHARE * device.free_memory())
        if begin.memory or not device.gpu:
            memory = min(begin.memory or default_memory(gpu=device.gpu), memory)
        full_budget = memory
        least = least_memory(stage, stage.target.layout.chunks)
        while True:
            try:
                # No variable holds the pipeline, so that its buffers are free before the next one is made.
                ending = session.run_pipeline(
                    Pipeline(begin, stage, evaluate, device, memory, session.meter, guard.check, session.report)
                )
            except MemoryError:
                if memory <= least:
                    raise
                ending = "shrink"
            if ending == "finished":
                session.report(m.Stopped())
                return
            memory = memory // 4 if ending == "shrink" else full_budget
            gc.collect()
            device.release_memory()
            if memory == full_budget // 4:
                session.report(m.Notice("A worker ran out of memory, and shrank its buffers."))
