"""The MOTChallenge text parser, and the selection of diverse, high-quality boxes in each track.

The columns are frame, id, left, top, width, height and confidence. Selection needs no pixels.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import read_text
from fastvehicle.utils.tables import (
    FIELD_GAP,
    MAX_ROWS,
    build_line_error,
    iterate_lines,
    normalize_separators,
    split_fields,
)

_EXPECTED_FORMAT = "Each line must start with frame,id,left,top,width,height"
_ROW_PATTERN = re.compile(rf"""^[ \t"']*[+-]?\d[\d.e+]*{FIELD_GAP}[+-]?\d.*""", re.MULTILINE)
_CORNER_COLUMN_PATTERN = re.compile(r"\b(x2|y2|x_?max|y_?max|right|bottom)\b", re.IGNORECASE)

# A box is a candidate if its quality is at least this fraction of the maximum in its track.
_MIN_RELATIVE_QUALITY = 0.3
# Multiplies the quality of a box at the frame's border, where the vehicle may be truncated.
_BORDER_QUALITY_FACTOR = 0.2
# The weight of a track's duration relative to its path. A stationary vehicle changes little.
_TIME_WEIGHT = 0.3


@dataclass(frozen=True)
class Boxes:
    """A tracker's boxes. `frames` is 1-based, and `corners` is (N, 4): left, top, right, bottom."""

    frames: np.ndarray
    ids: np.ndarray
    corners: np.ndarray
    confidences: np.ndarray

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def centers(self) -> np.ndarray:
        """The (N, 2) x and y coordinates of the centers."""
        return (self.corners[:, :2] + self.corners[:, 2:]) / 2

    def take(self, rows: np.ndarray) -> "Boxes":
        """Return the boxes that `rows`, an index array or a boolean mask, selects."""
        return Boxes(self.frames[rows], self.ids[rows], self.corners[rows], self.confidences[rows])


def read_mot(path: Path, first_frame: int = 1) -> Boxes:
    """Read the boxes that have a track id, sorted by frame.

    `first_frame` is the number that the tracker assigns to the video's first frame.
    """
    table = _parse_table(path)
    keys = table[:, :2]
    if not (keys == keys.round()).all() or np.abs(keys).max() > 2**53:
        raise UserError(f"{path} has a frame or an id that is not an integer. {_EXPECTED_FORMAT}.")
    min_frame = int(table[:, 0].min())
    if min_frame < first_frame:
        raise UserError(
            f"{path} has a frame {min_frame}, but frames count from {first_frame}. "
            "If your tracker counts from 0, give --first-frame 0."
        )
    table = table[table[:, 1] >= 0]
    if not len(table):
        raise UserError(
            f"{path} contains detections, not tracks: every id is -1. Run a tracker on them."
        )
    table = table[np.lexsort((table[:, 1], table[:, 0]))]
    table = _remove_duplicate_rows(table, path)

    frames, ids = table[:, :2].astype(np.int64).T
    is_finite = np.isfinite(table[:, 2:6]).all(axis=1, keepdims=True)
    xywh = np.where(is_finite, table[:, 2:6], 0)
    corners = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).clip(-1e6, 1e6)
    has_confidence = table.shape[1] > 6
    confidences = np.nan_to_num(table[:, 6], posinf=1) if has_confidence else np.ones(len(table))
    return Boxes(frames + 1 - first_frame, ids, corners.astype(np.float32), confidences.clip(0))


def _parse_table(path: Path) -> np.ndarray:
    """Parse the first six or seven columns, skipping blank lines, titles and headers."""
    text = read_text(path)
    if text.count("\n") > MAX_ROWS:
        raise UserError(f"{path} has more than {MAX_ROWS:,} rows. Split the video into segments.")
    first_row = _ROW_PATTERN.search(text)
    if not first_row:
        raise UserError(f"{path} contains no boxes. {_EXPECTED_FORMAT}.")
    header = text[: first_row.start()].rstrip().rpartition("\n")[2]
    corner_columns = {name.lower() for name in _CORNER_COLUMN_PATTERN.findall(header)}
    if len(corner_columns) > 1:
        raise UserError(f"The header of {path} declares boxes as two corners. {_EXPECTED_FORMAT}.")
    # If the delimiter is a semicolon or a tab, a comma is the decimal separator.
    decimal_comma = re.search(r"[^,][;\t].*\S", first_row[0]) is not None
    column_count = 7 if len(split_fields(first_row[0], decimal_comma)) > 6 else 6
    line_number = 0
    line = ""

    def iterate_rows() -> Iterator[str]:
        nonlocal line_number, line  # The line that `loadtxt` was parsing when it failed.
        for line_number, line in iterate_lines(text, first_row.start()):  # noqa: B007
            yield normalize_separators(line, decimal_comma)

    try:
        return np.loadtxt(iterate_rows(), usecols=range(column_count), ndmin=2)
    except ValueError:
        raise build_line_error(path, line_number, line, _EXPECTED_FORMAT) from None


def _remove_duplicate_rows(table: np.ndarray, path: Path) -> np.ndarray:
    """Drop repeated (frame, id) rows from a sorted table. Raise if their other columns differ."""
    duplicates = np.flatnonzero((table[1:, :2] == table[:-1, :2]).all(axis=1)) + 1
    is_equal = np.isclose(table[duplicates], table[duplicates - 1], equal_nan=True).all(axis=1)
    conflicts = duplicates[~is_equal]
    if len(conflicts):
        frame, track = table[conflicts[0], :2].astype(int)
        raise UserError(
            f"{path} gives track {track} two boxes in frame {frame}. It must contain one run of the "
            "tracker, on one video."
        )
    return np.delete(table, duplicates, axis=0)


def clip_boxes(boxes: Boxes, width: int, height: int) -> Boxes:
    """Round the corners to integers and clip them to a `width` x `height` frame."""
    corners = boxes.corners.round().clip(0, [width, height, width, height])
    return replace(boxes, corners=corners.astype(np.int32))


def get_box_sizes(boxes: Boxes) -> np.ndarray:
    """Return the (N, 2) widths and heights."""
    return boxes.corners[:, 2:] - boxes.corners[:, :2]


def compute_occlusion(boxes: Boxes) -> np.ndarray:
    """Return the largest fraction of each box's area that another box in its frame covers.

    `boxes` must be sorted by frame.
    """
    left, top, right, bottom = np.ascontiguousarray(boxes.corners.T, np.float32)
    max_intersections = np.zeros(len(boxes), np.float32)
    max_boxes_per_frame = int(np.unique(boxes.frames, return_counts=True)[1].max())
    for offset in range(1, max_boxes_per_frame):
        first = slice(None, -offset)
        second = slice(offset, None)
        widths = np.minimum(right[first], right[second]) - np.maximum(left[first], left[second])
        heights = np.minimum(bottom[first], bottom[second]) - np.maximum(top[first], top[second])
        is_same_frame = boxes.frames[first] == boxes.frames[second]
        intersections = widths.clip(0) * heights.clip(0) * is_same_frame
        for rows in (first, second):
            np.maximum(max_intersections[rows], intersections, out=max_intersections[rows])
    return max_intersections / get_box_sizes(boxes).prod(axis=1)


def select_boxes(boxes: Boxes, width: int, height: int, per_track: int) -> Boxes:
    """Select at most `per_track` of each track's clipped boxes, sorted by frame.

    Quality increases with a box's size and confidence, and decreases with occlusion and at the
    border of the `width` x `height` frame.
    """
    touches_start = boxes.corners[:, :2] < 2
    touches_end = boxes.corners[:, 2:] > [width - 2, height - 2]
    touches_border = (touches_start | touches_end).any(axis=1)
    border_factors = np.where(touches_border, _BORDER_QUALITY_FACTOR, 1)
    quality = np.sqrt(get_box_sizes(boxes).prod(axis=1)) * (boxes.confidences + 0.01)
    quality *= border_factors * (1.01 - compute_occlusion(boxes)) ** 3

    order = np.argsort(boxes.ids, kind="stable")
    track_offsets = np.flatnonzero(np.diff(boxes.ids[order])) + 1
    selected_rows = []
    for track_rows in np.split(order, track_offsets):
        min_quality = _MIN_RELATIVE_QUALITY * quality[track_rows].max()
        candidates = track_rows[quality[track_rows] >= min_quality]
        sampled = _sample_farthest_boxes(boxes.take(candidates), quality[candidates], per_track)
        selected_rows.append(candidates[sampled])
    return boxes.take(np.sort(np.concatenate(selected_rows)))


def _sample_farthest_boxes(track: Boxes, quality: np.ndarray, count: int) -> list[int]:
    """Return up to `count` row indices by farthest-point sampling, weighted by `quality`.

    Distances are in space and time. The first index is that of the highest quality.
    """
    centers = track.centers
    positions = centers / max(np.ptp(centers, axis=0).max(), get_box_sizes(track).mean())
    times = _TIME_WEIGHT * track.frames / max(1, np.ptp(track.frames))
    points = np.column_stack([positions, times])
    selected = [int(quality.argmax())]
    min_distances = np.full(len(track), np.inf)
    for _ in range(min(count, len(track)) - 1):
        distances = np.square(points - points[selected[-1]]).sum(axis=1)
        min_distances = np.minimum(min_distances, distances)
        selected.append(int((min_distances * quality).argmax()))
    return selected
