"""Split a list of images into a `Dataset`, and merge duplicates among its test images."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.data.dataset import (
    CROSS_CAMERA,
    NO_CAMERAS,
    TEST_FRACTION,
    Dataset,
    ImageTable,
    split_by_vehicle,
)
from fastvehicle.data.labels import find_junk_labels, has_cameras
from fastvehicle.utils.io import compute_file_digest

# Maps the accepted spellings of a split to its canonical name.
SPLITS = {
    **{name: name for name in ("train", "val", "query", "gallery", "test")},
    **{"training": "train", "valid": "val", "validation": "val", "testing": "test"},
}


@dataclass(frozen=True)
class UnsplitDataset:
    """Images below `root` in source order, and each one's split, or "" if the source has no splits.

    `description` and `skipped` are as in `Dataset`. If the source has several interpretations, the
    images have no identities, and `ambiguity_message` lists the alternatives and how to select one.
    """

    source: Path
    root: Path
    images: ImageTable
    splits: list[str]
    description: str = ""
    skipped: Mapping[str, list[str]] = field(default_factory=dict)
    ambiguity_message: str = ""

    def to_dataset(self, name: str) -> Dataset:
        """Remove junk images and build the splits. Without splits, hold out half of the vehicles."""
        images = self.images.normalize_labels()
        splits = self.splits
        description = self.description
        junk_labels = find_junk_labels(images.labels)
        if junk_labels:
            rows = [row for row, label in enumerate(images.labels) if label not in junk_labels]
            junk_count = len(images) - len(rows)
            description += f" Images excluded as junk, with the identity -1: {junk_count}."
            images = images.take(rows)
            splits = [splits[row] for row in rows]
        if name == "Manifest" and not has_cameras(images.cameras):
            images = replace(images, cameras=[""] * len(images))

        def select_splits(*names: str) -> ImageTable:
            return images.filter(split in names for split in splits)

        query = select_splits("query", "test")
        gallery = select_splits("gallery", "test")
        unlabeled_count = images.labels.count("")
        if images.identities and unlabeled_count:
            query = query.filter(map(bool, query.labels))
            description += (
                f" Images without an identity, which in a test are distractors: {unlabeled_count}."
            )
        train = select_splits("train")
        val = select_splits("val")
        dataset = Dataset(name, self.source, self.root, train, query, gallery, val)
        if not any(splits):
            train, test = split_by_vehicle(images, TEST_FRACTION)
            dataset = replace(dataset, is_auto_split=True).with_test(train, test)
        test_cameras = dataset.query.cameras + dataset.gallery.cameras
        protocol = CROSS_CAMERA if has_cameras(test_cameras or images.cameras) else NO_CAMERAS
        dataset = replace(dataset, protocol=protocol, description=description, skipped=self.skipped)
        return merge_duplicate_test_images(dataset)


def merge_duplicate_test_images(dataset: Dataset) -> Dataset:
    """Return `dataset` with one path for each group of identical test files of one vehicle.

    `find_self_matches` then recognizes the query's image in the gallery by its path. Copies within
    one known camera keep their paths, because the protocol ignores them anyway.
    """
    first_paths = _find_duplicate_paths(dataset)
    if not first_paths:
        return dataset

    def merge_duplicates(images: ImageTable) -> ImageTable:
        paths = [first_paths.get(path, path) for path in images.paths]
        first_rows: dict[str, int] = {}
        for row, path in enumerate(paths):
            first_rows.setdefault(path, row)
        return replace(images, paths=paths).take(first_rows.values())

    note = f"Test images that are copies of another, and count as that one: {len(first_paths)}."
    return replace(
        dataset,
        query=merge_duplicates(dataset.query),
        gallery=merge_duplicates(dataset.gallery),
        description=f"{dataset.description} {note}",
    )


def _find_duplicate_paths(dataset: Dataset) -> dict[str, str]:
    """Map each copy's path to the first path of that file. Only files of equal size are read."""
    test = dataset.gallery + dataset.query
    uses_cameras = has_cameras(set(test.cameras))
    if uses_cameras and dataset.name in BENCHMARKS:  # Their protocols define what is ignored.
        return {}
    cameras = test.cameras if uses_cameras else [""] * len(test)
    files = dataset.get_files(test)

    def needs_merging(rows: list[int]) -> bool:
        group_cameras = {cameras[row] for row in rows}
        return len(rows) > 1 and (len(group_cameras) > 1 or "" in group_cameras)

    rows_by_size: dict[tuple[str, int], list[int]] = defaultdict(list)
    first_rows: dict[tuple[str, str], int] = {}
    for row, path in enumerate(test.paths):
        if test.labels[row] and first_rows.setdefault((path, cameras[row]), row) == row:
            with suppress(OSError):  # The checks report missing and unreadable files.
                size = os.path.getsize(files[row])
                if size:
                    rows_by_size[test.labels[row], size].append(row)
    first_paths = {}
    for candidate_rows in filter(needs_merging, rows_by_size.values()):
        rows_by_digest: dict[str, list[int]] = defaultdict(list)
        for row in candidate_rows:
            with suppress(OSError):
                rows_by_digest[compute_file_digest(files[row])].append(row)
        for first_row, *copy_rows in filter(needs_merging, rows_by_digest.values()):
            first_paths.update({test.paths[row]: test.paths[first_row] for row in copy_rows})
    return {path: first_path for path, first_path in first_paths.items() if path != first_path}
