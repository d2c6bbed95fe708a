"""Sequential video decoding with PyAV.

Frames are numbered consecutively, regardless of their timestamps, as trackers number them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.parallel import get_core_count

# Nearly all video has one of these formats. Their planes are cropped before the RGB conversion.
_YUV420_FORMATS = ("yuv420p", "yuvj420p")


def import_pyav() -> ModuleType:
    """Import PyAV, or raise a `UserError` with the install command."""
    try:
        return import_module("av")
    except ImportError:
        raise UserError(
            'Video needs PyAV, which is not installed. In the checkout, run: pip install ".[video]"'
        ) from None


@dataclass(frozen=True)
class Frame:
    """A decoded frame. `number` is 1-based, and `seconds` is relative to the first frame."""

    number: int
    seconds: float
    av_frame: Any

    @property
    def quarter_rotations(self) -> int:
        """The number of counterclockwise 90-degree rotations that make the stored frame upright."""
        return round(self.av_frame.rotation / 90) % 4

    def get_size(self, quarter_rotations: int) -> tuple[int, int]:
        """Return the (width, height) after `quarter_rotations` 90-degree rotations."""
        if quarter_rotations % 2:
            return self.av_frame.height, self.av_frame.width
        return self.av_frame.width, self.av_frame.height

    def crop_box(self, corners: list[int], quarter_rotations: int) -> np.ndarray:
        """Return the upright (H, W, 3) RGB pixels of a box.

        `corners` is (left, top, right, bottom) in the frame after `quarter_rotations` rotations.
        """
        left, top, right, bottom = corners
        for rotation in range(quarter_rotations, 0, -1):
            _, height = self.get_size(rotation)
            left, top, right, bottom = height - bottom, left, height - top, right
        av_frame = self.av_frame
        x_offset = 0
        y_offset = 0
        has_even_size = av_frame.width % 2 == 0 and av_frame.height % 2 == 0
        if av_frame.format.name in _YUV420_FORMATS and has_even_size:
            # Chroma is subsampled 2x2, so expand the box to even coordinates.
            x_offset = left - left % 2
            y_offset = top - top % 2
            av_frame = _crop_planes(
                av_frame, x_offset, y_offset, right + right % 2, bottom + bottom % 2
            )
        pixels = av_frame.to_ndarray(format="rgb24")
        pixels = pixels[top - y_offset : bottom - y_offset, left - x_offset : right - x_offset]
        return np.rot90(pixels, self.quarter_rotations)


def _crop_planes(av_frame: Any, left: int, top: int, right: int, bottom: int) -> Any:
    """Copy a box with even coordinates from a YUV 4:2:0 frame into a new frame."""
    cropped = type(av_frame)(right - left, bottom - top, av_frame.format.name)
    cropped.colorspace = av_frame.colorspace
    cropped.color_range = av_frame.color_range
    for source, target, subsampling in zip(av_frame.planes, cropped.planes, (1, 2, 2)):
        rows = slice(top // subsampling, bottom // subsampling)
        columns = slice(left // subsampling, right // subsampling)
        _wrap_plane(target)[:, : target.width] = _wrap_plane(source)[rows, columns]
    return cropped


def _wrap_plane(plane: Any) -> np.ndarray:
    """Return a (height, line size) view of a plane's buffer, including its padding."""
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)


class VideoReader:
    """The decoder of a container's best video stream.

    Attributes:
        frame_count: The number of frames that `iterate_frames` has decoded.
        error_message: The evidence of corruption or truncation that it detected, or "".
    """

    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream = container.streams.best("video")
        core_count = get_core_count()
        decoder = self._stream.codec_context
        decoder.thread_type = "AUTO"
        decoder.thread_count = core_count + 1 if core_count > 1 else core_count
        self._frame_rate = float(self._stream.average_rate or self._stream.guessed_rate or 25)
        self.frame_count = 0
        self.error_message = ""

    @property
    def expected_frame_count(self) -> int:
        """The frame count in the file's header, else an estimate from its duration, else 0."""
        return self._stream.frames or round(self._declared_seconds * self._frame_rate)

    @property
    def _declared_seconds(self) -> float:
        return (self._container.duration or 0) / 1e6

    def iterate_frames(self) -> Iterator[Frame]:
        """Yield the frames in presentation order, up to the first decoding error."""
        start_time = None
        seconds = 0.0
        packet_count = 0
        # AVI stores no presentation timestamps, so its frames are evenly spaced.
        has_timestamps = self._container.format.name != "avi"
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt and not self.error_message:
                    self.error_message = f"a frame near number {self.frame_count + 1} is incomplete"
                if packet.size:
                    packet_count += 1
                for av_frame in packet.decode():
                    if av_frame.time is None or not has_timestamps:
                        seconds = self.frame_count / self._frame_rate
                    else:
                        if start_time is None:
                            start_time = av_frame.time
                        seconds = av_frame.time - start_time
                    self.frame_count += 1
                    yield Frame(self.frame_count, seconds, av_frame)
        except import_pyav().FFmpegError as error:
            self.error_message = f"decoding fails after frame {self.frame_count} ({error.strerror})"
        if self._stream.frames:
            is_truncated = self._stream.frames > packet_count
        else:
            is_truncated = self._declared_seconds > seconds + 2
        if is_truncated and not self.error_message:
            self.error_message = f"its header declares about {self.expected_frame_count} frames"


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    """Open a video file. Only the file protocol is allowed, so a playlist cannot access the network."""
    av = import_pyav()
    try:
        container = av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        raise UserError(
            f"Cannot read the video {path}: {error.strerror}. It is not a video, or it is truncated."
        ) from None
    with container:
        # FFmpeg's tty demuxer would render a text file as a video.
        if container.streams.best("video") is None or container.format.name == "tty":
            raise UserError(f"{path} has no video stream, or it is truncated.")
        yield VideoReader(container)
