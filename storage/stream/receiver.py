"""Makes an array of one job's frames, whatever else arrives among them."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from tilewright.core.errors import RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.store import Store
from tilewright.storage.stream import description
from tilewright.storage.stream.reassembly import OVERHEAD, Assembler
from tilewright.storage.stream.replica import Replica
from tilewright.storage.stream.wire import NUMBERS, Frame, Kind

log = job_logger(__name__)

_EARLY_BYTES = 32 << 20  # Of frames that come before their array's description.


class _Text(bytearray):
    def append(self, data: Data) -> None:  # type: ignore[override]
        self.extend(data)

    def close(self) -> None:
        self.clear()


class Receiver:
    """For any threads. The first job that describes an array which the store can take is its job."""

    def __init__(
        self,
        store: Store,
        overwrite: bool,
        lease: Callable[[], Lease],
        interrupt: Callable[[], None],
    ) -> None:
        self._store, self._overwrite, self._lease, self._interrupt = store, overwrite, lease, interrupt
        self._lock = threading.RLock()
        self._descriptions = Assembler(lambda frame: _Text(), 16, 16 * description.MOST_BYTES)
        self._early: deque[Frame] = deque()
        self._early_bytes = 0
        self.replica: Replica | None = None
        self.heard = time.monotonic()  # From its job.
        self.end: bytes | None = None  # What the last END said.
        self.ignored: Counter[str] = Counter()

    def take(self, frame: Frame, *, reliable: bool) -> Frame:
        """Returns the answer."""
        try:
            with self._lock:
                if self.replica is None:
                    self._introduce(frame, reliable)
                    return frame._replace(kind=Kind.ACK, payload=b"", last=True)
            return frame._replace(kind=Kind.ACK, payload=self._apply(frame, self.replica), last=True)
        except ValueError as error:
            self.ignore(error)
            return frame._replace(kind=Kind.REFUSAL, payload=str(error).encode(errors="replace"), last=True)

    def ignore(self, cause: ValueError) -> None:
        reason = "another job than the output's" if isinstance(cause, RefusedError) else str(cause)
        with self._lock:
            if isinstance(cause, RefusedError) and not self.ignored[reason]:
                log.warning(f"Ignoring a stream. {cause}")
            self.ignored[reason] += 1

    def _introduce(self, frame: Frame, reliable: bool) -> None:
        if frame.kind != Kind.ARRAY:
            if reliable:
                raise ValueError("a frame of an array that was not described")
            self._early.append(frame._replace(payload=bytes(frame.payload)))
            self._early_bytes += len(frame.payload) + OVERHEAD
            while self._early_bytes > _EARLY_BYTES:
                self._early_bytes -= len(self._early.popleft().payload) + OVERHEAD
            return
        if frame.offset + len(frame.payload) > description.MOST_BYTES:
            raise ValueError("a description that is too long")
        if (text := self._descriptions.add(frame)[1]) is not None:
            metadata = description.described(bytes(text))
            self.replica = Replica(self._store, frame.job, metadata, self._overwrite, self._claim)
            self.replica.open(self._interrupt)
            self.heard = time.monotonic()
            while self._early:
                self.take(self._early.popleft(), reliable=False)

    def _claim(self, output: Output) -> Lease:
        output.prepare(self._interrupt)
        return self._lease()

    def _apply(self, frame: Frame, replica: Replica) -> bytes:
        """Returns the numbers of the objects to ask for."""
        if frame.job != replica.job:
            raise RefusedError(f"{self._store} is taking another job's stream. Start a receiver for each job.")
        self.heard = time.monotonic()
        if frame.kind == Kind.CHUNK:
            return b"" if replica.add(frame) else frame.chunk.to_bytes(8, "little")
        if frame.kind == Kind.LIST:
            return replica.compare(frame.chunk, frame.numbers).astype(NUMBERS).tobytes()
        if frame.kind == Kind.END and len(frame.payload) == 8:
            self.end = bytes(frame.payload)
            return b"" if replica.conclude(self.end, self._interrupt) else bytes(8)
        if frame.kind != Kind.ARRAY:
            raise ValueError("a frame that is not for a receiver")
        return b""
