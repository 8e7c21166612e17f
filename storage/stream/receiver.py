"""The receiving end's protocol. It makes an array of one job's frames, whatever else arrives among them."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from tilewright.core.errors import RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.description import MAX_DESCRIPTION_BYTES, decode_description
from tilewright.storage.stream.reassembly import FRAME_OVERHEAD_BYTES, Reassembler
from tilewright.storage.stream.replica import Replica
from tilewright.storage.stream.wire import UINT64, Frame, FrameKind

log = job_logger(__name__)

_MAX_EARLY_BYTES = 32 << 20  # The memory for frames that come before their array's description.
_MAX_PARTIAL_DESCRIPTIONS = 16
_END_PAYLOAD_BYTES = 8
_ASK_FOR_LIST_AGAIN = bytes(8)  # In answer to END, any number asks for that.


class _DescriptionBuffer:
    """The part of a description that has arrived."""

    def __init__(self) -> None:
        self.data = bytearray()

    def append(self, data: BytesLike) -> None:
        self.data.extend(data)

    def close(self) -> None:
        self.data.clear()


class Receiver:
    """Applies frames to a replica, and answers them. It has no socket, and is safe to share between threads.

    It keeps to the first job that describes an array which the store can take.
    """

    def __init__(
        self,
        store: Store,
        overwrite: bool,
        acquire_lease: Callable[[], Lease],
        check_cancelled: Callable[[], None],
    ) -> None:
        self._store = store
        self._overwrite = overwrite
        self._acquire_lease = acquire_lease
        self._check_cancelled = check_cancelled
        self._lock = threading.RLock()
        self._descriptions = Reassembler(
            lambda frame: _DescriptionBuffer(),
            max_transfers=_MAX_PARTIAL_DESCRIPTIONS,
            max_early_bytes=_MAX_PARTIAL_DESCRIPTIONS * MAX_DESCRIPTION_BYTES,
        )
        self._early_frames: deque[Frame] = deque()  # The datagrams that came before any description.
        self._early_bytes = 0

        self.replica: Replica | None = None  # The array that it writes, once a job has described one.
        self.last_frame_time = time.monotonic()  # When the latest frame of its job came, or until then, when it began.
        self.end_digest: bytes | None = None  # The digest in the latest END frame.
        self.ignored: Counter[str] = Counter()  # How many frames were dropped for each reason.

    def handle(self, frame: Frame, *, reliable: bool) -> Frame:
        """Applies a frame, and returns the answer: an ACK, or a REFUSAL. `reliable` says that it came over TCP."""
        try:
            with self._lock:
                if self.replica is None:
                    self._handle_before_description(frame, reliable)
                    return _answer(frame, FrameKind.ACK, b"")
            return _answer(frame, FrameKind.ACK, self._apply(frame, self.replica))
        except ValueError as error:  # A RefusedError is one too.
            self.count_ignored(error)
            return _answer(frame, FrameKind.REFUSAL, str(error).encode(errors="replace"))

    def count_ignored(self, cause: ValueError) -> None:
        """Counts a frame that was dropped. The first that is another job's also gets a warning."""
        is_other_job = isinstance(cause, RefusedError)
        reason = "another job than the output's" if is_other_job else str(cause)
        with self._lock:
            if is_other_job and not self.ignored[reason]:
                log.warning(f"Ignoring a stream. {cause}")
            self.ignored[reason] += 1

    def _handle_before_description(self, frame: Frame, reliable: bool) -> None:
        """Gathers a description and opens the replica for it. Other datagrams are kept, and applied then."""
        if frame.kind != FrameKind.ARRAY:
            if reliable:
                raise ValueError("a frame of an array that was not described")
            self._keep_for_later(frame)
            return
        if frame.offset + len(frame.payload) > MAX_DESCRIPTION_BYTES:
            raise ValueError("a description that is too long")
        _, description = self._descriptions.add(frame)
        if description is None:
            return
        metadata = decode_description(bytes(description.data))
        self.replica = Replica(self._store, frame.job, metadata, self._overwrite, self._claim_output)
        self.replica.open(self._check_cancelled)
        self.last_frame_time = time.monotonic()
        while self._early_frames:
            self.handle(self._early_frames.popleft(), reliable=False)

    def _keep_for_later(self, frame: Frame) -> None:
        """Holds a copy of a frame until a description comes. Beyond the limit, the oldest are dropped."""
        self._early_frames.append(frame._replace(payload=bytes(frame.payload)))
        self._early_bytes += len(frame.payload) + FRAME_OVERHEAD_BYTES
        while self._early_bytes > _MAX_EARLY_BYTES:
            dropped = self._early_frames.popleft()
            self._early_bytes -= len(dropped.payload) + FRAME_OVERHEAD_BYTES

    def _claim_output(self, output: Output) -> Lease:
        output.prepare(self._check_cancelled)
        return self._acquire_lease()

    def _apply(self, frame: Frame, replica: Replica) -> bytes:
        """Applies a frame to the replica. Returns the ACK's payload: the numbers of the stored objects to ask for."""
        if frame.job != replica.job:
            raise RefusedError(f"{self._store} is taking another job's stream. Start a receiver for each job.")
        self.last_frame_time = time.monotonic()
        if frame.kind == FrameKind.CHUNK:
            in_order = replica.add_frame(frame)
            return b"" if in_order else frame.chunk.to_bytes(8, "little")
        if frame.kind == FrameKind.LIST:
            return replica.compare_checksums(frame.chunk, frame.numbers).astype(UINT64).tobytes()
        if frame.kind == FrameKind.END and len(frame.payload) == _END_PAYLOAD_BYTES:
            self.end_digest = bytes(frame.payload)
            is_complete = replica.try_complete(self.end_digest, self._check_cancelled)
            return b"" if is_complete else _ASK_FOR_LIST_AGAIN
        if frame.kind == FrameKind.ARRAY:  # A repeat.
            return b""
        raise ValueError("a frame that is not for a receiver")


def _answer(frame: Frame, kind: FrameKind, payload: bytes) -> Frame:
    """An answer to a frame, which has the same job, chunk and offset."""
    return frame._replace(kind=kind, payload=payload, last=True)
