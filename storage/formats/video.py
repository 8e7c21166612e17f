"""A video's frames, in the order in which they are shown."""

import bisect
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import CHUNK_BYTES, ArrayFile, library
from tilewright.storage.formats.video_containers import require_whole

# A playlist under a video's name must not make FFmpeg open other files or addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
_RECENT_BYTES = 128 << 20
_TRIAL_FRAMES = 8


class _OutOfStepError(ValueError):
    """The decoder's frames are not those that the index lists."""


class VideoFile(ArrayFile):
    """Frames are numbered by their packets' times, and each decoded frame must have the time that is due."""

    format_name = "video"
    suffixes = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
    signatures = (b"ftyp", b"\x1aE\xdf\xa3", b"RIFF")

    def __init__(self, path: str, inner: str = "") -> None:
        super().__init__(path)
        self.av = library("av", "video", path)
        with self.open() as container:
            require_whole(path, container.format.name)
            if not container.streams.video:
                raise RefusedError(f"{path} has no video stream.")
            stream = container.streams.video[0]
            self._index(container.demux(stream), stream.frames if container.format.name == "avi" else 0)
            if stream.average_rate:
                self.attributes["frames_per_second"] = float(stream.average_rate)
        try:
            first, *_ = itertools.islice(self.frames_from(None), _TRIAL_FRAMES)
        except _OutOfStepError:
            raise self._untimed() from None
        self.size, parts = (first.height, first.width), first.format.components
        grey, deep = first.format.name.startswith("gray"), max(part.bits for part in parts) > 8
        self.pixels = ("gray16le" if deep else "gray") if grey else ("rgb48le" if deep else "rgb24")
        self.dtype = np.dtype("u2" if deep else "u1")
        frame = self.size if grey else (*self.size, 3)
        self.shape, self.names = (len(self.times), *frame), ("t", "y", "x", "c")[: 1 + len(frame)]
        fitting = max(CHUNK_BYTES // (math.prod(frame) * self.dtype.itemsize), 1)
        self.chunks = (min(1 << fitting.bit_length() - 1, len(self.times)), *frame)

    def open(self) -> Any:
        lenient = {"metadata_errors": "ignore"} if int(self.av.__version__.partition(".")[0]) < 19 else {}
        return self.av.open(self.path, container_options=_OPTIONS, **lenient)

    def _index(self, packets: Iterator[Any], slots: int) -> None:
        """Reads the file once, and decodes nothing. An AVI's packets must reach the last of its `slots`."""
        times, keys, reached = [], [], 0
        for packet in packets:
            if packet.is_corrupt:
                raise ValueError(f"the packet at byte {packet.pos} is damaged")
            if packet.size and not packet.is_discard:
                times.append(packet.pts)
                reached = max(reached, (packet.dts or 0) + (packet.duration or 1))
                if packet.is_keyframe:
                    keys.append(packet.pts)
        if not times:
            raise ValueError("it has no frames")
        if reached < slots:
            raise ValueError(f"it has {reached} frames of {slots}")
        if None in times or len(set(times)) < len(times):
            raise self._untimed()
        self.times: list[int] = sorted(times)
        self.keys = sorted(bisect.bisect_left(self.times, time) for time in keys)

    def _untimed(self) -> RefusedError:
        return RefusedError(
            f"The times in {self.path} do not match its frames, so they cannot be found exactly. "
            "Convert it without loss: ffmpeg -i VIDEO -c:v ffv1 VIDEO.mkv"
        )

    def frames_from(self, key: int | None) -> Iterator[Any]:
        """Every frame from a key frame on, or with None from the start."""
        with self.open() as container:
            stream = container.streams.video[0]
            # By default FFmpeg paints over damage. H.264 marks such frames, and if strict fails after a seek.
            if stream.codec_context.name != "h264":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1  # With more, those marks depend on timing.
            if key:
                container.seek(self.times[key], stream=stream)
            number = key or 0
            for frame in self._decoded(container, stream):
                if key and number == key and frame.pts is not None and frame.pts < self.times[key]:
                    continue
                if number == len(self.times) or frame.pts != self.times[number]:
                    break
                if frame.is_corrupt:
                    raise ValueError(f"frame {number} is damaged")
                yield frame
                number += 1
            if number < len(self.times):
                raise _OutOfStepError(f"frame {number} does not decode")

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except self.av.FFmpegError as error:  # Some pass for errors of the operating system.
                raise ValueError(error.strerror) from None
            yield from frames

    def read(self, box: Box) -> NDArray[Any]:
        with _choosing:
            player = _player(self)
        return player.read(range(box.start[0], box.stop[0]))


class _Player:
    """Carries on from where it stopped. It keeps its latest frames, since threads ask a little out of order."""

    def __init__(self, video: VideoFile) -> None:
        self._video, self._lock = video, threading.Lock()
        self._frames: Iterator[Any] | None = None
        self._next = 0
        self._recent: dict[int, Any] = {}
        self._converter = video.av.video.reformatter.VideoReformatter()

    def read(self, numbers: range) -> NDArray[Any]:
        video = self._video
        values = np.empty((len(numbers), *video.shape[1:]), video.dtype)
        with self._lock:
            for at, number in enumerate(numbers):
                frame = self._recent.get(number) or self._find(number)
                if (frame.height, frame.width) != video.size:
                    raise ValueError(f"frame {number} has another size than the first")
                values[at] = self._converter.reformat(frame, format=video.pixels).to_ndarray()
        return values

    def _find(self, number: int) -> Any:
        keys = self._video.keys
        after = bisect.bisect_right(keys, number)
        # Some key frames cannot be started from, as with a gradual refresh.
        for key in keys[max(after - 3, 0) : after][::-1]:
            try:
                return self._advance(key, number)
            except ValueError:
                pass
        return self._advance(0, number)

    def _advance(self, key: int, number: int) -> Any:
        frames, self._frames = self._frames, None  # After an error, it starts afresh.
        if frames is None or not key <= self._next <= number:
            frames, self._next = self._video.frames_from(key), key
        while self._next <= number:
            frame = self._recent[self._next] = next(frames)
            self._next += 1
            if (len(self._recent) - 1) * sum(plane.buffer_size for plane in frame.planes) > _RECENT_BYTES:
                del self._recent[next(iter(self._recent))]
        self._frames = frames
        return frame


_choosing = threading.Lock()
_player = functools.lru_cache(3)(_Player)
