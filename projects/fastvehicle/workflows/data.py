"""`check`, which validates a dataset, and `crops`, which builds one from a tracked video."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.data.catalog import get_scored_dataset_name, open_dataset
from fastvehicle.data.checks import (
    ValidationIssue,
    find_image_issues,
    find_metadata_issues,
    validate_test_split,
)
from fastvehicle.data.dataset import CROSS_CAMERA, NO_IMAGES, Dataset
from fastvehicle.data.labels import TimeLike, convert_to_seconds, normalize_camera, shift_time
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import PathLike, compute_file_digest
from fastvehicle.utils.logging import logger
from fastvehicle.video.crops import CropDirectory, CropOptions, make_clip_name, save_crops

_UNLABELED_FOOTAGE_MESSAGE = (
    "No image has an identity, so nothing can be scored. unlabelled_custom.yml trains on such data, "
    "and `link`, `rank` and `index` take it."
)


def check(data: PathLike, root: PathLike | None = None, quick: bool = False) -> dict[str, Any]:
    """Validate a dataset without a model, as `fastvehicle check` does.

    Returns each split's counts, the `protocol`, how the labels were parsed (`reading`), whether the
    split was generated (`made_split`), and all `problems`.

    Args:
        data: A registered dataset's name, a manifest or a directory.
        root: The directory that contains the named datasets.
        quick: Skip the checks that open the image files.

    Example:
        >>> check("cars.csv")["problems"]
        []
    """
    dataset = open_dataset(data, root, quiet=True)
    splits = dataset.splits.values()
    has_attributes = any(any(images.colors + images.types) for images in splits)
    has_tracks = any(any(images.tracks) for images in splits)
    has_identities = any(images.identities for images in splits)
    has_labels = has_attributes or has_identities
    is_footage = not has_labels and (has_tracks or dataset.protocol == CROSS_CAMERA)
    if is_footage and dataset.is_auto_split:  # Without labels there is nothing to hold out.
        dataset = replace(dataset.with_test(dataset.images, NO_IMAGES), is_auto_split=False)

    issues = list(find_metadata_issues(dataset))
    if not quick:
        issues += find_image_issues(dataset)
    has_private_identities = get_scored_dataset_name(dataset.name) != dataset.name
    may_lack_identities = has_attributes or has_private_identities
    try:
        validate_test_split(dataset, bool(dataset.gallery.identities) or not may_lack_identities)
    except UserError as error:
        message = _UNLABELED_FOOTAGE_MESSAGE if is_footage else str(error)
        issues.append(ValidationIssue("no-test", message, [], fatal=not is_footage))

    counts_by_split = _count_splits(dataset, has_tracks)
    for name, counts in counts_by_split.items():
        official_count = counts.get("official")
        if official_count not in (None, counts["images"]):
            message = (
                f"{name} has {counts['images']} images, and the benchmark has {official_count}"
            )
            issues.append(ValidationIssue("count", message, [name], fatal=False))
    return {
        **counts_by_split,
        "protocol": dataset.protocol,
        "made_split": dataset.is_auto_split,
        "reading": dataset.description,
        "problems": [issue.to_dict() for issue in issues],
    }


def _count_splits(dataset: Dataset, has_tracks: bool) -> dict[str, dict[str, int | None]]:
    """Count each split's images, identities, cameras and tracks. An empty `val` is omitted.

    For a benchmark, `official` is the published image count, or None if there is none.
    """
    counts_by_split = {}
    for name, images in dataset.splits.items():
        if name == "val" and not len(images):
            continue
        counts: dict[str, int | None] = {
            "images": len(images),
            "ids": len(images.identities),
            "cameras": len(set(images.cameras) - {""}),
        }
        if has_tracks:
            tracks = {
                (camera, track) for camera, track in zip(images.cameras, images.tracks) if track
            }
            counts["tracks"] = len(tracks)
        if dataset.name in BENCHMARKS:
            counts["official"] = getattr(BENCHMARKS[dataset.name], name) or None
        counts_by_split[name] = counts
    return counts_by_split


def crops(
    video: PathLike,
    tracks: PathLike,
    camera: str,
    output: PathLike,
    *,
    start: TimeLike | None = None,
    per_track: int = CropOptions.per_track,
    min_size: int = CropOptions.min_size,
    first_frame: int = CropOptions.first_frame,
    unrotated: bool = False,
) -> dict[str, Any]:
    """Add a video's crops to a directory and its manifest.csv, unless it has them already.

    Returns the path of the `manifest`, how many crops were `added` and of how many `tracks`, and
    how many `images` the manifest lists now. After an error, nothing has been added.

    Args:
        video: A video file.
        tracks: A tracker's output for it, as MOTChallenge text.
        camera: The name of the camera.
        output: The output directory. Further videos may be added to it, also concurrently.
        start: The time of the first frame: seconds, ISO 8601 text or a datetime. The default is 0.
        per_track: The maximum number of crops per track.
        min_size: Skip boxes with a side shorter than this many pixels.
        first_frame: The number that the tracker gives to the first frame.
        unrotated: The tracker ignored the video's rotation metadata. Crops are upright either way.

    Example:
        >>> from fastvehicle.data.footage import synthetic_footage
        >>> synthetic_footage("footage", vehicles=4)
        >>> fastvehicle.crops("footage/north.mp4", "footage/north.txt", "north", "crops")["added"]
        32
    """
    video = Path(video).expanduser()
    tracks = Path(tracks).expanduser()
    output_directory = Path(output).expanduser()
    options = CropOptions(per_track, min_size, first_frame, unrotated)
    camera = str(camera).strip()
    _check_crop_arguments([video, tracks], camera, output, options)
    start_time = "0" if start is None else str(start)
    source = {
        "tracks": compute_file_digest(tracks),
        "camera": normalize_camera(camera),
        **options.to_dict(),
        "start": convert_to_seconds(start_time),
    }
    clip = make_clip_name(video)
    stored = CropDirectory.from_directory(output_directory)
    rows = []  # (path, camera, track, time) of each added crop
    if not stored.has_clip(clip, source):
        stored.check_start_format(clip, start_time)
        if start is None:
            stored_cameras = set(stored.get_images_without_clip(clip).cameras)
            if source["camera"] in map(normalize_camera, stored_cameras):
                logger.warning(
                    f"Camera {camera} has another video in {output_directory}, and times count "
                    "from 0 again. Use --start."
                )
        output_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".crops-", dir=output_directory) as temporary_directory:
            clip_directory = Path(temporary_directory, clip)
            clip_directory.mkdir()
            for crop in save_crops(video, tracks, options, clip_directory):
                time = shift_time(start_time, crop.seconds)
                rows.append((f"{clip}/{crop.name}", camera, f"{clip}-{crop.track}", time))
            with FileLock(output_directory / ".crops.lock"):
                # Another process may have added a video since the first read.
                stored = CropDirectory.from_directory(output_directory)
                if stored.has_clip(clip, source):
                    rows = []
                else:
                    stored.check_start_format(clip, start_time)
                    stored.add_clip(clip_directory, source, rows)
    # `stored` was read before `rows` were added.
    existing_images = stored.get_images_without_clip(clip) if rows else stored.images
    return {
        "manifest": str(stored.manifest),
        "added": len(rows),
        "tracks": len({track for _, _, track, _ in rows}),
        "images": len(existing_images) + len(rows),
    }


def _check_crop_arguments(
    files: list[Path], camera: str, output: PathLike, options: CropOptions
) -> None:
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a file. Give a video, then its MOTChallenge text.")
    if not (camera and camera.isprintable()):
        raise UserError(f"`camera` must be a printable name such as north, got {camera!r}.")
    if not os.fspath(output).strip() or os.path.isfile(output):
        raise UserError(f"`output` must be a directory, got {os.fspath(output)!r}.")
    if min(options.per_track, options.min_size) < 1:
        raise UserError(
            "`per_track` (--per-track) and `min_size` (--min-size) must be at least 1, "
            f"got {options.per_track} and {options.min_size}."
        )
