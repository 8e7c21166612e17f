"""The reader of video files, which decodes them with PyAV."""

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
from tilewright.storage.formats.array_file import CHUNK_BYTES, ArrayFile, import_optional
from tilewright.storage.formats.video_containers import require_intact

# A playlist under a video's name must not make FFmpeg open other files or addresses.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
_FRAME_CACHE_BYTES = 128 << 20  # For each decoder.
_MAX_DECODERS = 3  # In one process. Each serves one video.
_TRIAL_FRAMES = 8  # How many are decoded on opening, to see that their timestamps are those of the index.
_KEY_FRAME_ATTEMPTS = 3  # How many key frames are tried before a frame is sought from the start of the video.


class _TimestampMismatchError(ValueError):
    """The decoder's frames are not those that the index lists."""


class VideoFile(ArrayFile):
    """The frames of a file's first video stream, in the order in which they are shown.

    Frames are numbered by their packets' timestamps, and each decoded frame must have the timestamp that is due.

    No frame is rotated, and none is repeated to even out the rate. Values are grey or RGB, as uint8, or as uint16 if
    the video has more than 8 bits.
    """

    format_name = "video"
    suffixes = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
    signatures = (b"ftyp", b"\x1aE\xdf\xa3", b"RIFF")  # MP4 or QuickTime, Matroska or WebM, and AVI.

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        self.av = import_optional("av", "video", path)
        with self._open_container() as container:
            require_intact(path, container.format.name)
            if not container.streams.video:
                raise RefusedError(f"{path} has no video stream.")
            stream = container.streams.video[0]
            declared_frames = stream.frames if container.format.name == "avi" else 0
            self._build_index(container.demux(stream), declared_frames)
            if stream.average_rate:
                self.attributes["frames_per_second"] = float(stream.average_rate)
        try:
            first_frame, *_ = itertools.islice(self.frames_from(None), _TRIAL_FRAMES)
        except _TimestampMismatchError:
            raise self._timestamp_refusal() from None
        self._describe_array(first_frame)

    def read(self, box: Box) -> NDArray[Any]:
        with _decoder_cache_lock:  # So that two threads do not each make a decoder.
            decoder = _cached_decoder(self)
        return decoder.read(range(box.start[0], box.stop[0]))

    def frames_from(self, key_frame: int | None) -> Iterator[Any]:
        """Decodes every frame from the key frame with this number on, or with None from the start."""
        with self._open_container() as container:
            stream = container.streams.video[0]
            # By default FFmpeg paints over damage. H.264 marks such frames, and if strict fails after a seek.
            if stream.codec_context.name != "h264":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1  # With more, those marks depend on timing.
            if key_frame:
                container.seek(self._timestamps[key_frame], stream=stream)
            number = key_frame or 0
            for frame in self._decode_packets(container, stream):
                just_seeked = bool(key_frame) and number == key_frame
                if just_seeked and frame.pts is not None and frame.pts < self._timestamps[number]:
                    continue  # It is shown before the key frame.
                if number == len(self._timestamps) or frame.pts != self._timestamps[number]:
                    break
                if frame.is_corrupt:
                    raise ValueError(f"frame {number} is damaged")
                yield frame
                number += 1
            if number < len(self._timestamps):
                raise _TimestampMismatchError(f"frame {number} does not decode")

    def _open_container(self) -> Any:
        major_version = int(self.av.__version__.partition(".")[0])
        options = {"metadata_errors": "ignore"} if major_version < 19 else {}
        return self.av.open(self.path, container_options=_CONTAINER_OPTIONS, **options)

    def _build_index(self, packets: Iterator[Any], declared_frames: int) -> None:
        """Lists the frames' timestamps and the key frames' numbers. It reads the file once, and decodes nothing.

        An AVI declares how many frames it has, and its packets must reach the last of those.
        """
        timestamps, key_timestamps = [], []
        reached = 0
        for packet in packets:
            if packet.is_corrupt:
                raise ValueError(f"the packet at byte {packet.pos} is damaged")
            if packet.size and not packet.is_discard:
                timestamps.append(packet.pts)
                reached = max(reached, (packet.dts or 0) + (packet.duration or 1))
                if packet.is_keyframe:
                    key_timestamps.append(packet.pts)
        if not timestamps:
            raise ValueError("it has no frames")
        if reached < declared_frames:
            raise ValueError(f"it has {reached} frames of {declared_frames}")
        if None in timestamps or len(set(timestamps)) < len(timestamps):
            raise self._timestamp_refusal()
        self._timestamps: list[int] = sorted(timestamps)
        self.key_frames = sorted(bisect.bisect_left(self._timestamps, timestamp) for timestamp in key_timestamps)

    def _describe_array(self, first_frame: Any) -> None:
        """Sets the array's shape, type and chunks, and the pixel format that frames are converted to."""
        self.frame_size = (first_frame.height, first_frame.width)
        over_8_bits = max(component.bits for component in first_frame.format.components) > 8
        self.dtype = np.dtype("u2" if over_8_bits else "u1")
        frame_shape: tuple[int, ...]
        if first_frame.format.name.startswith("gray"):
            self.pixel_format = "gray16le" if over_8_bits else "gray"
            self.names = ("t", "y", "x")
            frame_shape = self.frame_size
        else:
            self.pixel_format = "rgb48le" if over_8_bits else "rgb24"
            self.names = ("t", "y", "x", "c")
            frame_shape = (*self.frame_size, 3)
        self.shape = (len(self._timestamps), *frame_shape)
        frames_that_fit = max(CHUNK_BYTES // (math.prod(frame_shape) * self.dtype.itemsize), 1)
        power_of_two = 1 << (frames_that_fit.bit_length() - 1)
        self.chunks = (min(power_of_two, len(self._timestamps)), *frame_shape)

    def _decode_packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """The frames from the container's present position on. An error in decoding is always a ValueError."""
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except self.av.FFmpegError as error:  # Some pass for errors of the operating system.
                raise ValueError(error.strerror) from None
            yield from frames

    def _timestamp_refusal(self) -> RefusedError:
        return RefusedError(
            f"The times in {self.path} do not match its frames, so they cannot be found exactly. "
            "Convert it without loss: ffmpeg -i VIDEO -c:v ffv1 VIDEO.mkv"
        )


class _FrameDecoder:
    """Random access to a video's frames, for any thread.

    It carries on from where it stopped, if it can.
    It caches its latest frames, since threads ask a little out of order.
    """

    def __init__(self, video: VideoFile) -> None:
        self._video = video
        self._lock = threading.Lock()
        self._frames: Iterator[Any] | None = None  # The decoding that is under way.
        self._next_number = 0  # The number of the frame that `_frames` gives next.
        self._cache: dict[int, Any] = {}  # Frames by number, oldest first.
        self._converter = video.av.video.reformatter.VideoReformatter()

    def read(self, numbers: range) -> NDArray[Any]:
        """The pixels of these frames."""
        video = self._video
        values = np.empty((len(numbers), *video.shape[1:]), video.dtype)
        with self._lock:
            for position, number in enumerate(numbers):
                frame = self._cache.get(number) or self._decode_frame(number)
                if (frame.height, frame.width) != video.frame_size:
                    raise ValueError(f"frame {number} has another size than the first")
                values[position] = self._converter.reformat(frame, format=video.pixel_format).to_ndarray()
        return values

    def _decode_frame(self, number: int) -> Any:
        """Decodes a frame from the nearest key frame that works. Some do not, as with a gradual refresh."""
        key_frames = self._video.key_frames
        end = bisect.bisect_right(key_frames, number)
        for key_frame in reversed(key_frames[max(end - _KEY_FRAME_ATTEMPTS, 0) : end]):
            try:
                return self._decode_from(key_frame, number)
            except ValueError:
                pass
        return self._decode_from(0, number)

    def _decode_from(self, key_frame: int, number: int) -> Any:
        """Decodes up to a frame and returns it. It seeks to the key frame, unless it is already between the two."""
        frames = self._frames
        self._frames = None  # So that after an error it starts afresh.
        if frames is None or not key_frame <= self._next_number <= number:
            frames = self._video.frames_from(key_frame)
            self._next_number = key_frame
        while self._next_number <= number:
            frame = next(frames)
            self._cache[self._next_number] = frame
            self._next_number += 1
            frame_bytes = sum(plane.buffer_size for plane in frame.planes)
            if (len(self._cache) - 1) * frame_bytes > _FRAME_CACHE_BYTES:
                oldest = next(iter(self._cache))
                del self._cache[oldest]
        self._frames = frames
        return frame


_decoder_cache_lock = threading.Lock()
_cached_decoder = functools.lru_cache(_MAX_DECODERS)(_FrameDecoder)
