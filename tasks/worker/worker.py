"""A worker: owns a device, and takes stages and units by message."""

import gc
import os
import threading
from collections.abc import Sequence

from tilewright.core.errors import FailedError
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import Stop, TileRun
from tilewright.tasks.compute.device import DEFAULT_MEMORY, USABLE_SHARE, Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.file_log import WITNESS
from tilewright.tasks.usercode.shipping import unpack
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.budget import least_memory
from tilewright.tasks.worker.halo_check import check_halos
from tilewright.tasks.worker.input_guards import Bystander, DependencyGuard, Halt
from tilewright.tasks.worker.pipeline import Pipeline
from tilewright.tasks.worker.session import Session
from tilewright.tasks.worker.source_comparison import Comparison


class Worker:
    def __init__(self, *, gpu: bool, share: float = 1.0) -> None:
        """Quick, and cannot fail: the device is opened with the first stage."""
        self._gpu, self._share = gpu, share
        self._device: Device | None = None
        self._started: tuple[bytes, Stage, Evaluate] | None = None
        self._session = Session(0, tracing=False)
        self._thread: threading.Thread | None = None
        self._witness: Bystander | None = None

    def exchange(self, commands: Sequence[m.Command], wait: float) -> m.Reply:
        """Obeys the commands, then waits up to `wait` seconds for something to report."""
        for command in commands:
            if isinstance(command, m.Begin | m.Check):
                self._session.obey(m.Finish())
                tracing = isinstance(command, m.Begin) and command.tracing
                self._session = Session(self._session.number + 1, tracing=tracing)
                arguments = (self._thread, self._session, command)
                self._thread = threading.Thread(target=self._serve, args=arguments, name="compute", daemon=True)
                self._thread.start()
            else:
                self._session.obey(command)
        session = self._session
        reports = session.take(wait)
        held = self._device.memory_held() if self._device and session.announced else {}
        return m.Reply(session.number, reports, *session.meter.take(), held)

    def close(self) -> None:
        """For a worker whose process lives on: ends its threads and frees its device, once its tile returns."""
        if self._witness:
            self._witness.abandoned = True
        self._session.obey(m.Finish())

        def close() -> None:
            if self._thread:
                self._thread.join()
            self._started = None
            if self._device:
                self._device.close()

        closer = threading.Thread(target=close, daemon=True)
        closer.start()
        closer.join(0.5)

    def _serve(self, previous: threading.Thread | None, session: Session, command: m.Begin | m.Check) -> None:
        if previous:
            previous.join()
        try:
            if isinstance(command, m.Begin) and command.comparing:
                self._compare(session, command)
                return
            self._device = device = self._device or self._open_device()
            with device.lane("compute"):
                if isinstance(command, m.Check):
                    self._check(session, command, device)
                else:
                    self._run(session, command, device)
        except Halt as halt:
            session.report(m.Halted(halt.conflicts))
        except BaseException as error:
            session.report(m.Broken(m.Fault.of(error)))

    def _open_device(self) -> Device:
        if not self._gpu:
            return Device(self._share)
        # With CUDA's default of 8 hardware queues, a copy can wait behind another stream's long kernel.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        try:
            from tilewright.tasks.gpu.device import GpuDevice
        except ImportError as error:
            raise FailedError(
                f"A worker cannot import CuPy ({error}). Install Tilewright's cuda12 or cuda13 extra on "
                "every GPU node, or use --device cpu."
            ) from None
        return GpuDevice(self._share)

    def _unpack(self, packed: bytes) -> Stage:
        return self._started[1] if self._started and self._started[0] == packed else unpack(packed)

    def _start(self, packed: bytes, stage: Stage, device: Device) -> Evaluate:
        """Sets up the stage's tasks, unless they are."""
        if self._started is None or self._started[0] != packed:
            device.limit_memory(None)
            self._started = packed, stage, stage.computation.start(device)
            device.sync()
        return self._started[2]

    def _compare(self, session: Session, begin: m.Begin) -> None:
        stage = self._unpack(begin.stage)
        session.require_visible(begin, stage)
        session.serve(Comparison(stage, begin.tiling, begin.ledger, begin.staging, session.report))
        session.report(m.Stopped())

    def _check(self, session: Session, check: m.Check, device: Device) -> None:
        stage = self._unpack(check.stage)
        self._witness = Bystander(stage, check.output)
        WITNESS.set(self._witness)
        self._start(check.stage, stage, device)
        session.report(m.CheckBegun())
        stop = Stop(device)
        try:
            with session.stopping(stop):
                checked = check_halos(stage, check.candidates, TileRun(device, stop, proceed=stop.raise_if_requested))
        except (Exception, SystemExit) as error:
            if device.poisoned():
                raise
            device.sync()
            checked = m.Checked(remark=f"The halo was not checked, as that failed: {m.Fault.of(error).summary}")
        session.report(checked)

    def _run(self, session: Session, begin: m.Begin, device: Device) -> None:
        stage = self._unpack(begin.stage)
        session.require_visible(begin, stage)
        self._witness = guard = DependencyGuard(stage, begin.record, begin.staging, gpu=device.gpu)
        WITNESS.set(guard)
        evaluate = self._start(begin.stage, stage, device)
        device.limit_memory(begin.memory)
        memory = int(USABLE_SHARE * device.free_memory())
        if begin.memory or not device.gpu:
            memory = min(begin.memory or DEFAULT_MEMORY[device.gpu], memory)
        budgeted, floor = memory, least_memory(stage, stage.target.layout.chunks)
        while True:
            try:
                ending = session.serve(
                    Pipeline(begin, stage, evaluate, device, memory, session.meter, guard.vouch, session.report)
                )
            except MemoryError:
                if memory <= floor:
                    raise
                ending = "shrink"
            if ending == "finished":
                session.report(m.Stopped())
                return
            memory = memory // 4 if ending == "shrink" else budgeted
            gc.collect()
            device.release_memory()
            if memory == budgeted // 4:
                session.report(m.Notice("A worker ran out of memory, and shrank its buffers."))
