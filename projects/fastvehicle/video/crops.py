"""Crop extraction in one decoding pass, and the directory that stores the crops.

The directory has a subdirectory for each video (a clip), and one manifest for all of them.
"""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastvehicle.data.dataset import NO_IMAGES, ImageTable
from fastvehicle.data.labels import has_time_zone
from fastvehicle.data.manifest import COLUMNS, find_manifest, read_manifest
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import compute_file_digest, read_json, write_json, write_text
from fastvehicle.utils.logging import logger, track_progress
from fastvehicle.utils.tables import format_csv_rows, format_edited_table, read_table
from fastvehicle.video.reader import Frame, VideoReader, open_video
from fastvehicle.video.tracks import Boxes, clip_boxes, get_box_sizes, read_mot, select_boxes

JPEG_QUALITY = 95
MANIFEST_HEADER = ("path", "camera", "track", "time")
_SOURCE_FILE = "source.json"
# Tracks do not match a video if more than this fraction of the box centers is outside the frame.
_MAX_OUTSIDE_FRACTION = 0.25


@dataclass(frozen=True)
class CropOptions:
    """Options for reading tracks and selecting boxes. `fastvehicle.crops` documents each."""

    per_track: int = 8
    min_size: int = 8
    first_frame: int = 1
    unrotated: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the options as a clip's source.json stores them."""
        return {
            "per_track": self.per_track,
            "min_size": self.min_size,
            "first_frame": self.first_frame,
            "unrotated": self.unrotated,
        }


@dataclass(frozen=True)
class Crop:
    """A saved crop: its file name, the tracker's id, and the seconds since the first frame."""

    name: str
    track: int
    seconds: float


def save_crops(
    video_path: Path, tracks_path: Path, options: CropOptions, output_directory: Path
) -> Iterator[Crop]:
    """Save up to `options.per_track` crops of each track, and yield each after it is written.

    The frame count is validated last, so a `UserError` may follow the final crop.
    """
    boxes = read_mot(tracks_path, options.first_frame)
    with open_video(video_path) as reader:
        frames = reader.iterate_frames()
        first_frame = next(frames, None)
        if first_frame is None:
            raise UserError(
                f"{video_path} has no frame that can be decoded. It is damaged or truncated."
            )
        quarter_rotations = 0 if options.unrotated else first_frame.quarter_rotations
        frame_size = first_frame.get_size(quarter_rotations)
        last_tracked_frame = int(boxes.frames[-1])
        error_prefix = f"{tracks_path} does not fit {video_path}"
        _check_box_coordinates(boxes, first_frame, quarter_rotations, error_prefix)
        boxes = clip_boxes(boxes, *frame_size)
        boxes = _remove_small_boxes(boxes, options.min_size, tracks_path)
        boxes = select_boxes(boxes, *frame_size, options.per_track)

        index = 0
        box_frames = boxes.frames.tolist()
        total = max(reader.expected_frame_count, last_tracked_frame)
        with track_progress(video_path.name, total) as advance:
            for frame in chain([first_frame], frames):
                while index < len(box_frames) and box_frames[index] == frame.number:
                    if frame.get_size(quarter_rotations) != frame_size:
                        raise UserError(
                            f"{video_path} changes its resolution at or before frame {frame.number}. "
                            "Split it there, and track each segment."
                        )
                    track = int(boxes.ids[index])
                    name = f"{track}_{frame.number + options.first_frame - 1:06d}.jpg"
                    pixels = frame.crop_box(boxes.corners[index].tolist(), quarter_rotations)
                    Image.fromarray(pixels).save(output_directory / name, quality=JPEG_QUALITY)
                    yield Crop(name, track, frame.seconds)
                    index += 1
                advance()
        _check_frame_count(reader, last_tracked_frame, video_path, tracks_path)


def _compute_outside_fraction(boxes: Boxes, frame_size: tuple[int, int]) -> float:
    """Return the fraction of boxes whose center is outside a frame of (width, height)."""
    centers = boxes.centers
    return float(((centers < 0) | (centers > frame_size)).any(axis=1).mean())


def _check_box_coordinates(
    boxes: Boxes, frame: Frame, quarter_rotations: int, error_prefix: str
) -> None:
    """Raise if the coordinates are normalized, or too many boxes are outside the rotated frame."""
    width, height = frame.get_size(quarter_rotations)
    maximum = boxes.corners.max()
    if 0 < maximum <= 2:
        raise UserError(
            f"{error_prefix}: box coordinates appear normalized (maximum {maximum:.2f}); "
            f"expected pixels for a {width}x{height} frame."
        )
    fraction = _compute_outside_fraction(boxes, (width, height))
    if fraction <= _MAX_OUTSIDE_FRACTION:
        return
    remedy = "Give left, top, width and height, in this video's pixels"
    if quarter_rotations % 2 and _compute_outside_fraction(boxes, frame.get_size(0)) < fraction / 2:
        remedy = "The video has rotation metadata. If the tracker ignored it, give --unrotated"
    raise UserError(
        f"{error_prefix}: {fraction:.0%} of its boxes are outside the {width}x{height} frame. {remedy}."
    )


def _remove_small_boxes(boxes: Boxes, min_size: int, tracks_path: Path) -> Boxes:
    """Drop the clipped boxes with a side under `min_size` pixels, and log their count."""
    remaining = boxes.take(get_box_sizes(boxes).min(axis=1) >= min_size)
    reason = f"empty, outside the frame, or under {min_size} pixels on a side"
    if not len(remaining):
        raise UserError(f"Every box in {tracks_path} is {reason}.")
    if len(remaining) < len(boxes):
        message = f"Boxes skipped because they are {reason}: {len(boxes) - len(remaining)}."
        dropped_track_count = len(np.unique(boxes.ids)) - len(np.unique(remaining.ids))
        if dropped_track_count:
            message += f" Tracks that have no other box: {dropped_track_count}."
        logger.warning(message)
    return remaining


def _check_frame_count(
    reader: VideoReader, last_tracked_frame: int, video_path: Path, tracks_path: Path
) -> None:
    """Raise if the tracks extend past the decoded frames. Warn of corruption or skipped frames."""
    summary = f"{video_path} has {reader.frame_count} frames that can be decoded"
    if reader.frame_count < last_tracked_frame:
        if reader.error_message:
            cause = f"The video is truncated or damaged: {reader.error_message}. Copy it again"
        else:
            cause = "The tracks are of another video, or this one is truncated"
        raise UserError(
            f"{summary}, but {tracks_path} extends to frame {last_tracked_frame}. {cause}. "
            "Nothing was added."
        )
    if reader.error_message:
        logger.warning(
            f"{summary}, which covers the tracks, but it seems truncated or damaged: "
            f"{reader.error_message}."
        )
    elif last_tracked_frame <= reader.frame_count / 2 + 1 < reader.frame_count:
        logger.warning(
            f"The tracks end at frame {last_tracked_frame} of {reader.frame_count}. If the tracker "
            "skipped frames and did not count them, the crops are wrong: inspect a few."
        )


def make_clip_name(video_path: Path) -> str:
    """Return the name of a video's subdirectory, which is also the prefix of its track names.

    It ends in a digest of the video, because every run of a tracker numbers its tracks from 1.
    """
    stem = re.sub(r"[\W_]+", "_", video_path.stem).strip("_")[:40] or "video"
    return f"{stem}-{compute_file_digest(video_path)[:10]}"


@dataclass(frozen=True)
class CropDirectory:
    """A snapshot of a crop directory's manifest. `clip` arguments come from `make_clip_name`."""

    directory: Path
    manifest: Path
    images: ImageTable

    @classmethod
    def from_directory(cls, directory: Path) -> "CropDirectory":
        """Read the manifest in `directory`. If there is none yet, `images` is empty."""
        manifest = find_manifest(directory)
        if manifest is None:
            return cls(directory, directory / "manifest.csv", NO_IMAGES)
        read_table(manifest, COLUMNS, required=MANIFEST_HEADER)
        return cls(directory, manifest, read_manifest(manifest).images)

    def find_clip_rows(self, clip: str) -> list[int]:
        """Return the manifest rows of `clip`. They match by digest, so the file name may differ."""
        digest_suffix = clip[clip.rindex("-") :]
        return [
            row
            for row, path in enumerate(self.images.paths)
            if path.partition("/")[0].endswith(digest_suffix)
        ]

    def has_clip(self, clip: str, source: Mapping[str, Any]) -> bool:
        """Return whether `clip` is stored. Raise if its source.json differs from `source`."""
        rows = self.find_clip_rows(clip)
        if not rows:
            return False
        clip_directory = self.directory / self.images.paths[rows[0]].partition("/")[0]
        if not clip_directory.exists():
            return False
        stored = read_json(clip_directory / _SOURCE_FILE)
        changed_keys = [key for key, value in source.items() if stored.get(key) != value]
        if changed_keys:
            raise UserError(
                f"{self.directory} already contains this video, with other values for: "
                f"{', '.join(changed_keys)}. To crop it again, delete {clip_directory} first, or "
                "choose another output directory."
            )
        return True

    def get_images_without_clip(self, clip: str) -> ImageTable:
        """Return the images of all clips except `clip`."""
        clip_rows = set(self.find_clip_rows(clip))
        return self.images.filter(row not in clip_rows for row in range(len(self.images)))

    def check_start_format(self, clip: str, start: str) -> None:
        """Raise if the timestamp `start` is not comparable with those of the other clips."""
        stored_time = next(filter(None, self.get_images_without_clip(clip).times), start)
        if has_time_zone(stored_time) != has_time_zone(start):
            raise UserError(
                f"{self.manifest} has times such as {stored_time}, and this video would start at "
                f"{start}. Give --start in the same form: seconds, or a date with or without a zone."
            )

    def add_clip(
        self, staging_directory: Path, source: Mapping[str, Any], rows: Sequence[Sequence[str]]
    ) -> None:
        """Move a clip's complete `staging_directory` here, and add its `rows` to the manifest.

        The caller must be the only writer.
        """
        clip = staging_directory.name
        write_json(staging_directory / _SOURCE_FILE, source)
        if self.manifest.exists():
            stale_rows = self.find_clip_rows(clip)
            text = format_edited_table(self.manifest, COLUMNS, MANIFEST_HEADER, stale_rows, rows)
        else:
            text = format_csv_rows([MANIFEST_HEADER, *rows])
        clip_directory = self.directory / clip
        if clip_directory.exists():  # Its manifest rows were deleted, or never written.
            shutil.rmtree(clip_directory)
        staging_directory.rename(clip_directory)
        write_text(self.manifest, text)
