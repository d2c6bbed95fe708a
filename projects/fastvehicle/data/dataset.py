"""`ImageTable` and `Dataset`, which every reader returns, and functions on splits and tracks.

A track is the sequence of images of a vehicle that crosses one camera's view once.
"""

import os
import random
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path

import numpy as np

from fastvehicle.data.labels import find_junk_labels, format_track_name, normalize_spellings
from fastvehicle.utils.errors import DatasetError

# A query ignores the gallery images with its identity and camera. An image of unknown camera
# counts as the only one from its camera, so it ignores itself alone.
CROSS_CAMERA = "cross-camera"
NO_CAMERAS = "no-cameras"
# One image of each identity is the gallery and the others are queries, drawn ten times.
TEN_DRAWS = "ten-draws"
PROTOCOLS = (CROSS_CAMERA, NO_CAMERAS, TEN_DRAWS)
ATTRIBUTES = ("color", "type")
UNKNOWN_CLASS = -100  # The target that torch's cross-entropy ignores.
TEST_FRACTION = 0.5


@dataclass(frozen=True)
class ImageTable:
    """Parallel columns. Paths are relative to the dataset, and an unknown label is "".

    `labels` are the identities. `Split` holds the same columns as arrays, beside the features.
    A track's name is unique per camera. A time is seconds or ISO 8601, as the user wrote it.
    """

    paths: list[str]
    labels: list[str]
    cameras: list[str]
    colors: list[str]
    types: list[str]
    tracks: list[str] = field(default_factory=list)
    times: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("tracks", "times"):
            if not getattr(self, name):
                object.__setattr__(self, name, [""] * len(self))

    @classmethod
    def from_paths(cls, paths: Sequence[str], **columns: Sequence[str]) -> "ImageTable":
        """Build a table from `paths` and any other columns. An omitted column is all ""."""
        blank = [""] * len(paths)
        defaults = {column.name: blank for column in fields(cls)}
        # The constructor rejects an unknown column name.
        merged = {**defaults, **columns, "paths": paths}
        return cls(**{name: list(values) for name, values in merged.items()})

    @classmethod
    def concatenate(cls, tables: Iterable["ImageTable"]) -> "ImageTable":
        """Concatenate the rows of `tables`, which may be empty."""
        columns = zip(NO_IMAGES.all_columns, *(table.all_columns for table in tables))
        return cls(*(list(chain.from_iterable(column)) for column in columns))

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "ImageTable") -> "ImageTable":
        return ImageTable.concatenate([self, other])

    @property
    def columns(self) -> list[list[str]]:
        """The paths, identities, cameras, colors and types. Stored runs hold digests of these."""
        return [self.paths, self.labels, self.cameras, self.colors, self.types]

    @property
    def all_columns(self) -> list[list[str]]:
        """`columns`, then the tracks and the times."""
        return [getattr(self, column.name) for column in fields(self)]

    @property
    def identities(self) -> set[str]:
        """The set of non-empty identities."""
        return set(self.labels) - {""}

    @property
    def vehicles(self) -> list[str]:
        """Each image's identity, falling back to its track's name and then to its path."""
        rows = zip(self.labels, self.cameras, self.tracks, self.paths)
        return [
            label or (format_track_name(camera, track) if track else path)
            for label, camera, track, path in rows
        ]

    def get_attribute(self, name: str) -> list[str]:
        """Return the column of the attribute `name`, which is "color" or "type"."""
        return self.colors if name == "color" else self.types

    def list_classes(self, name: str) -> list[str]:
        """Return the sorted, distinct, non-empty values of the attribute `name`."""
        return sorted(set(self.get_attribute(name)) - {""})

    def take(self, rows: Iterable[int]) -> "ImageTable":
        """Return the images at the indices `rows`, in that order."""
        rows = list(rows)
        return ImageTable(*([column[row] for row in rows] for column in self.all_columns))

    def filter(self, keep_mask: Iterable[bool]) -> "ImageTable":
        """Return the images for which `keep_mask` is true."""
        return self.take(row for row, keep in enumerate(keep_mask) if keep)

    def exclude_images(self, other: "ImageTable") -> "ImageTable":
        """Return the images whose paths are not in `other`."""
        paths = set(other.paths)
        return self.filter(path not in paths for path in self.paths)

    def exclude_vehicles(self, vehicles: Container[str]) -> "ImageTable":
        """Return the images whose vehicle is not in `vehicles`."""
        return self.filter(vehicle not in vehicles for vehicle in self.vehicles)

    def normalize_labels(self) -> "ImageTable":
        """Return the table with one spelling for each identity, camera and track.

        An image without an identity gets that of its track.
        """
        labels = normalize_spellings("labels", self.labels)
        cameras = normalize_spellings("cameras", self.cameras)
        tracks = normalize_spellings("tracks", self.tracks)
        if any(tracks) and "" in labels:
            invalid_labels = {"", *find_junk_labels(labels)}
            track_labels = {
                (camera, track): label
                for camera, track, label in zip(cameras, tracks, labels)
                if track and label not in invalid_labels
            }
            labels = [
                label or track_labels.get((camera, track), "")
                for camera, track, label in zip(cameras, tracks, labels)
            ]
        return replace(self, labels=labels, cameras=cameras, tracks=tracks)


NO_IMAGES = ImageTable.from_paths([])


@dataclass(frozen=True)
class Dataset:
    """Training, validation and test images below `root`, and the protocol that scores them.

    Attributes:
        source: The manifest or dataset directory, which messages name.
        is_auto_split: The test split was generated automatically, not defined by the user.
        is_auto_val: The same for the validation split.
        description: Sentences that tell the user how the labels were read. May be empty.
        skipped: The files and directories that were not read, keyed by the reason.
    """

    name: str
    source: Path
    root: Path
    train: ImageTable
    query: ImageTable
    gallery: ImageTable
    val: ImageTable = NO_IMAGES
    protocol: str = CROSS_CAMERA
    is_auto_split: bool = False
    is_auto_val: bool = False
    description: str = ""
    skipped: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def splits(self) -> dict[str, ImageTable]:
        """The training, validation, query and gallery images, by name."""
        return {"train": self.train, "val": self.val, "query": self.query, "gallery": self.gallery}

    @property
    def test(self) -> ImageTable:
        """The gallery, then the queries that are not in it."""
        return self.gallery + self.query.exclude_images(self.gallery)

    @property
    def images(self) -> ImageTable:
        """Every image once, in the order of the paths."""
        combined = self.train + self.val + self.query + self.gallery
        rows_by_path = {path: row for row, path in enumerate(combined.paths)}
        return combined.take(rows_by_path[path] for path in sorted(rows_by_path))

    def get_files(self, images: ImageTable) -> list[str]:
        """Return the paths of `images`, with relative paths joined to `root`."""
        prefix = os.path.join(self.root, "")
        return [path if os.path.isabs(path) else prefix + path for path in images.paths]

    def with_test(
        self, train: ImageTable, test: ImageTable, val: ImageTable = NO_IMAGES
    ) -> "Dataset":
        """Return a copy with new splits, in which `test` is both the queries and the gallery."""
        # Images without an identity are distractors, unless none has one.
        query = test.filter(map(bool, test.labels)) if (train + test).identities else test
        return replace(self, train=train, val=val, query=query, gallery=test)

    def with_validation(
        self, fraction: float, excluded_vehicles: Collection[str] = ()
    ) -> "Dataset":
        """Return a copy with `fraction` of the training vehicles moved to `val`, if that is empty.

        `excluded_vehicles` stay in the training split.
        """
        if len(self.val) or not fraction:
            return self
        train, val = split_by_vehicle(self.train, fraction, excluded_vehicles)
        return replace(self, train=train, val=val, is_auto_val=True)


def split_by_vehicle(
    images: ImageTable, fraction: float, excluded_vehicles: Collection[str] = ()
) -> tuple[ImageTable, ImageTable]:
    """Hold out `fraction` of the vehicles, none in `excluded_vehicles`. Return (remaining, held out).

    The seed is fixed, so that runs with different training seeds can be compared and fused.
    """
    if not 0 < fraction < 1:
        raise DatasetError(f"The fraction to hold out must be between 0 and 1, got {fraction}.")
    vehicles = sorted(images.identities or set(images.vehicles))
    random.Random(0).shuffle(vehicles)
    held_out_count = max(1, round(fraction * len(vehicles)))
    remaining_vehicles = set(excluded_vehicles)
    candidates = [vehicle for vehicle in vehicles if vehicle not in remaining_vehicles]
    remaining_vehicles.update(candidates[held_out_count:])
    remaining = images.filter(vehicle in remaining_vehicles for vehicle in images.vehicles)
    return remaining, images.exclude_vehicles(remaining_vehicles)


def sample_gallery_mask(labels: Sequence[object] | np.ndarray, draw_index: int) -> np.ndarray:
    """Return an (N,) bool mask that selects one random image of each identity.

    The mask depends only on the arguments, so labels in path order give every model the same draw.
    """
    codes = np.unique(np.asarray(labels), return_inverse=True)[1]
    # NumPy guarantees that the stream of RandomState never changes.
    random_keys = np.random.RandomState([draw_index]).random_sample(len(codes))
    min_keys = np.full(len(codes), np.inf)
    np.minimum.at(min_keys, codes, random_keys)
    return random_keys == min_keys[codes]


def encode_tracks(cameras: Iterable[str], tracks: Iterable[str]) -> np.ndarray:
    """Number each image's track from 0, in order of first appearance, as int64.

    A track's name is unique per camera. An image whose track is "" forms a separate track.

    >>> encode_tracks(["a", "b", "a", "a", "a"], ["7", "7", "", "7", ""]).tolist()
    [0, 1, 2, 0, 3]
    """
    rows = enumerate(zip(cameras, tracks, strict=True))
    keys = ((camera, track) if track else row for row, (camera, track) in rows)
    codes: dict[object, int] = {}
    return np.fromiter((codes.setdefault(key, len(codes)) for key in keys), np.int64)


def describe_mixed_tracks(images: ImageTable) -> list[str]:
    """Describe each track whose images have two or more identities."""
    identities = defaultdict(set)
    for camera, track, identity in zip(images.cameras, images.tracks, images.labels):
        if track and identity:
            identities[camera, track].add(identity)
    return [
        f"{format_track_name(*key)} has {' and '.join(sorted(track_labels)[:3])}"
        for key, track_labels in identities.items()
        if len(track_labels) > 1
    ]
