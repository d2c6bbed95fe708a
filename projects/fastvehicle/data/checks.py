"""Validate a dataset: find issues that would make a run fail or its scores wrong."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastvehicle.data import benchmarks
from fastvehicle.data.dataset import TEN_DRAWS, Dataset, ImageTable, describe_mixed_tracks
from fastvehicle.data.labels import SINGLE_VEHICLE_MESSAGE, has_cameras
from fastvehicle.data.leakage import compute_fingerprints
from fastvehicle.utils.errors import DatasetError, ScoringError, format_truncated_list


@dataclass(frozen=True)
class ValidationIssue:
    """An issue, with the affected files or identities in `items`. A `fatal` one stops training."""

    code: str
    message: str
    items: list[str]
    fatal: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Return the issue as `check` reports it."""
        return {
            "kind": self.code,
            "message": self.message,
            "items": self.items,
            "fatal": self.fatal,
        }


def _make_issues(
    code: str, summary: str, items: Sequence[str], fatal: bool = True
) -> Iterator[ValidationIssue]:
    """Yield one issue for `items`, or none if `items` is empty."""
    if items:
        message = f"{summary} ({len(items)}): {format_truncated_list(items)}"
        yield ValidationIssue(code, message, list(items), fatal)


def _list_disjoint_split_pairs(dataset: Dataset) -> list[tuple[str, ImageTable, str, ImageTable]]:
    """Return (name, images, name, images) for each pair of splits that must not overlap."""
    test = dataset.query + dataset.gallery
    return [
        ("train", dataset.train, "test", test),
        ("train", dataset.train, "val", dataset.val),
        ("val", dataset.val, "test", test),
    ]


def _list_unique_files(dataset: Dataset) -> list[str]:
    files = (file for images in dataset.splits.values() for file in dataset.get_files(images))
    return list(dict.fromkeys(files))


def find_metadata_issues(dataset: Dataset) -> Iterator[ValidationIssue]:
    """Yield the issues that can be detected without opening an image."""
    for reason, paths in dataset.skipped.items():
        yield from _make_issues("passed-over", reason, paths, fatal=False)

    missing = [file for file in _list_unique_files(dataset) if not os.path.isfile(file)]
    yield from _make_issues("missing", "Files that do not exist", missing)

    for first_name, first, second_name, second in _list_disjoint_split_pairs(dataset):
        overlap = sorted(first.identities & second.identities)
        summary = f"Identities in both {first_name} and {second_name}"
        yield from _make_issues("identity-overlap", summary, overlap)

    splits_with_tracks = [images for images in dataset.splits.values() if any(images.tracks)]
    mixed_tracks = describe_mixed_tracks(ImageTable.concatenate(splits_with_tracks))
    yield from _make_issues("mixed-track", "Tracks with more than one identity", mixed_tracks)

    for name, images in dataset.splits.items():
        repeated = [path for path, count in Counter(images.paths).items() if count > 1]
        yield from _make_issues("repeated", f"Images listed twice in {name}", repeated)

    gallery_cameras = dict(zip(dataset.gallery.paths, dataset.gallery.cameras))
    conflicts = [
        path
        for path, camera in zip(dataset.query.paths, dataset.query.cameras)
        if gallery_cameras.get(path, camera) != camera
    ]
    summary = "Queries that are also in the gallery under another camera, and ignore that image"
    yield from _make_issues("camera-conflict", summary, conflicts, fatal=False)

    train_identities = list(dataset.train.identities)
    if len(train_identities) == 1:
        summary = "Too few identities to train on"
        yield from _make_issues("one-identity", summary, train_identities, fatal=False)

    if dataset.gallery.identities and dataset.protocol != TEN_DRAWS:
        unmatched = find_unmatched_queries(dataset)
        yield from _make_issues("unmatched", "Queries without a true match", unmatched, fatal=False)


def find_unmatched_queries(dataset: Dataset) -> list[str]:
    """Return the paths of the queries that have no true match in the gallery."""
    uses_cameras = has_cameras(dataset.query.cameras + dataset.gallery.cameras)

    def get_views(images: ImageTable) -> list[str]:
        """Return each image's camera, or its path if the camera is unknown or unused."""
        rows = zip(images.cameras, images.paths)
        return [camera if uses_cameras and camera else path for camera, path in rows]

    gallery_paths: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    gallery = dataset.gallery
    for path, identity, view in zip(gallery.paths, gallery.labels, get_views(gallery)):
        gallery_paths[identity][view].add(path)

    def has_match(path: str, identity: str, view: str) -> bool:
        paths_by_view = gallery_paths[identity].items()
        return any(other_view != view and paths != {path} for other_view, paths in paths_by_view)

    rows = zip(dataset.query.paths, dataset.query.labels, get_views(dataset.query))
    return [path for path, identity, view in rows if not has_match(path, identity, view)]


def find_image_issues(dataset: Dataset) -> Iterator[ValidationIssue]:
    """Decode every image, and yield issues for unreadable files and for duplicates across splits."""
    files = [file for file in _list_unique_files(dataset) if os.path.isfile(file)]
    pixel_hashes = dict(zip(files, compute_fingerprints(files)[:, 0].tolist()))
    unreadable = [file for file, pixel_hash in pixel_hashes.items() if not pixel_hash]
    yield from _make_issues("unreadable", "Images that cannot be read", unreadable)
    for first_name, first, second_name, second in _list_disjoint_split_pairs(dataset):
        first_files_by_hash = {
            pixel_hashes[file]: file for file in dataset.get_files(first) if pixel_hashes.get(file)
        }
        duplicates = [
            f"{first_files_by_hash[pixel_hashes[file]]} = {file}"
            for file in dict.fromkeys(dataset.get_files(second))
            if pixel_hashes.get(file) in first_files_by_hash
        ]
        summary = f"Identical images in both {first_name} and {second_name}"
        yield from _make_issues("duplicate", summary, duplicates)


def validate_dataset(dataset: Dataset) -> None:
    """Raise DatasetError if `find_metadata_issues` finds a fatal issue."""
    messages = [issue.message for issue in find_metadata_issues(dataset) if issue.fatal]
    if messages:
        raise DatasetError(f"{dataset.source}: {'. '.join(messages)}.")


def validate_test_split(dataset: Dataset, identities: bool = True) -> None:
    """Raise ScoringError if the test split cannot be scored, before features are extracted.

    With `identities=False`, only require a non-empty query and gallery.
    """
    if identities and dataset.name == benchmarks.CITYFLOW and not dataset.gallery.identities:
        raise ScoringError(
            f"CityFlow's test identities are secret. Score {benchmarks.CITYFLOW_VAL}, which is "
            "held out of its training identities, or write a submission with "
            "`fastvehicle rank --format aicity`."
        )
    if identities and not dataset.gallery.identities | dataset.train.identities:
        raise ScoringError(
            f"{dataset.source} names no identities. "
            "Add an 'id' column, or put each vehicle's images in a separate directory. "
            "To train without identities, use unlabelled_custom.yml."
        )
    if not (len(dataset.query) or len(dataset.gallery)):
        raise ScoringError(f"{dataset.source} has no test images. Add a test split.")
    if not (len(dataset.query) and len(dataset.gallery)):
        missing = "gallery images" if len(dataset.query) else "query with an identity"
        raise ScoringError(f"{dataset.source} has no {missing}. {dataset.description}".rstrip())
    if identities and len(find_unmatched_queries(dataset)) == len(dataset.query):
        message = f"{dataset.source} has no valid query: no test identity has a second image "
        if has_cameras(dataset.query.cameras + dataset.gallery.cameras):
            message += "from another camera."
        else:
            message += "besides the query itself, or copies of it."
        images = dataset.images
        if len(dataset.train) and len(set(images.vehicles)) == len(images):
            message += " Every image has a distinct identity: are these row numbers?"
        raise ScoringError(message)
    if identities and len(set(dataset.gallery.vehicles)) < 2:
        message = f"{dataset.source} {SINGLE_VEHICLE_MESSAGE}"
        if dataset.is_auto_split:
            message += ", which requires three in total when half are held out"
        raise ScoringError(f"{message}. {dataset.description}".rstrip())
