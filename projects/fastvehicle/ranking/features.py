"""A model's features on a dataset, with the labels and tracks that scoring needs.

A member may be a query-by-gallery distance matrix instead. Its splits then have features of width
zero, and each image's matrix index in `extras[ROW_COLUMN]`. Images can therefore be dropped and
reordered without copying the matrix.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastvehicle.data.dataset import (
    ATTRIBUTES,
    CROSS_CAMERA,
    ImageTable,
    describe_mixed_tracks,
    encode_tracks,
)
from fastvehicle.data.labels import parse_times
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.ranking.vectors import compute_row_lengths, compute_row_lengths_batch
from fastvehicle.utils.errors import ScoringError, format_truncated_list
from fastvehicle.utils.memory import Array, stack_rows, take_rows

# The splits that can be scored, and their names in tables.
SPLIT_DISPLAY_NAMES = {"test": "test", "val": "validation"}
# An optional extra column with each image's row in the input arrays.
ROW_COLUMN = "row"
MAX_DISTANCE = 1e30
_SAMPLE_QUERY_COUNT = 64


@dataclass(frozen=True, eq=False)
class Split:
    """The features of N images, as arrays with one row for each image.

    Args:
        features: (N, D) numbers.
        labels: (N,) identities, as integers or text. The empty text marks a distractor, and -1
            marks junk, which is left out of scoring.
        cameras: (N,) cameras, as integers or text. The empty text is an unknown camera.
        paths: (N,) paths, relative to the dataset, by which members of a fusion are matched.
        extras: `color_prob` and `type_prob` (N, classes), `dc_map` (N, H, W, C), `track` and
            `time`, and the true `color` and `type`, which only accuracy and reports read.

    Example:
        >>> len(Split(np.eye(4), np.array([1, 1, 2, 2]), np.array([0, 1, 0, 1])))
        4
    """

    features: np.ndarray
    labels: np.ndarray
    cameras: np.ndarray
    paths: np.ndarray | None = None
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("features", "labels", "cameras", "paths"):
            values = getattr(self, name)
            if not isinstance(values, np.ndarray | None):
                object.__setattr__(self, name, np.asarray(values))
        # Keep float64: far from the origin, float32 would lose the differences.
        dtype = np.float32 if np.can_cast(self.features.dtype, np.float32) else np.float64
        if self.features.dtype != dtype or not self.features.flags.c_contiguous:
            object.__setattr__(self, "features", stack_rows([self.features], dtype))

    def __len__(self) -> int:
        return len(self.features)

    @classmethod
    def from_outputs(cls, images: ImageTable, outputs: Mapping[str, np.ndarray]) -> "Split":
        """Build a split from `images` and a model's `outputs`, which must include "features"."""
        columns = {name: images.get_attribute(name) for name in ATTRIBUTES}
        columns["track"] = images.tracks
        extras = dict(outputs)
        for name, values in columns.items():
            if any(values):
                extras[name] = np.array(values)
        if any(images.times):
            extras["time"] = parse_times(images.times)
        features = extras.pop("features")
        return cls(
            features,
            np.array(images.labels),
            np.array(images.cameras),
            np.array(images.paths),
            extras,
        )

    @property
    def has_identities(self) -> bool:
        """Whether any image has an identity."""
        return bool((self.labels.astype(str, copy=False) != "").any())

    @property
    def colors(self) -> np.ndarray | None:
        """Each image's true color. The empty text is an unknown color."""
        return self.extras.get("color")

    @property
    def types(self) -> np.ndarray | None:
        """Each image's true vehicle type. The empty text is an unknown type."""
        return self.extras.get("type")

    @property
    def tracks(self) -> np.ndarray | None:
        """Each image's track as text, which holds within its camera. The empty text is none."""
        return self.extras.get("track")

    @property
    def times(self) -> np.ndarray | None:
        """Each image's time in seconds, or NaN where it is unknown."""
        return self.extras.get("time")

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each feature's Euclidean length."""
        return compute_row_lengths(self.features)

    @staticmethod
    def cache_lengths(splits: Sequence["Split"]) -> None:
        """Compute the `lengths` that `splits` do not have yet, in one parallel pass."""
        pending = [split for split in dict.fromkeys(splits) if "lengths" not in vars(split)]
        results = compute_row_lengths_batch([split.features for split in pending])
        for split, lengths in zip(pending, results):
            vars(split)["lengths"] = lengths

    def take(self, rows: np.ndarray) -> "Split":
        """Return a copy of the images in `rows`, in that order."""
        paths = None if self.paths is None else self.paths[rows]
        features = take_rows(self.features, rows)
        extras = {name: take_rows(values, rows) for name, values in self.extras.items()}
        return Split(features, self.labels[rows], self.cameras[rows], paths, extras)

    def replace_columns(self, **columns: Any) -> "Split":
        """Return the same features with other labels, cameras, paths or extras."""
        updated = replace(self, **columns)
        vars(updated)["lengths"] = self.lengths  # Avoids a second pass over the features.
        return updated

    def with_features(self, features: np.ndarray) -> "Split":
        """Return the same images with other features."""
        return replace(self, features=features)

    @staticmethod
    def concatenate(splits: Sequence["Split"]) -> "Split":
        """Concatenate `splits`, keeping the paths and extras that all of them have."""
        paths = [split.paths for split in splits if split.paths is not None]
        common_names = [
            name for name in splits[0].extras if all(name in split.extras for split in splits)
        ]
        return Split(
            stack_rows([split.features for split in splits]),
            np.concatenate([split.labels for split in splits]),
            np.concatenate([split.cameras for split in splits]),
            np.concatenate(paths) if len(paths) == len(splits) else None,
            {name: stack_rows([split.extras[name] for split in splits]) for name in common_names},
        )


def select_columns(splits: Sequence[Split], column_names: Iterable[str]) -> ImageTable:
    """Concatenate the named text columns of `splits` into a table whose other columns are ""."""
    columns: dict[str, list[str]] = {name: [] for name in column_names}
    for name, column in columns.items():
        for split in splits:
            values = getattr(split, name)
            column += [""] * len(split) if values is None else values.astype(str).tolist()
    paths = columns.pop("paths", [""] * sum(map(len, splits)))
    return ImageTable.from_paths(paths, **columns)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """One model's features of one dataset, with their labels and the model's metadata.

    `embed` and `load_features` return one, and `evaluate` takes it as a member.

    Args:
        query: The queries.
        gallery: The images that they are searched in.
        val: Validation images, on which weights may be learned.
        name: The model's name in tables.
        source: Its name in error messages.
        dataset: The dataset's name.
        protocol: "cross-camera", "no-cameras", or VehicleID's "ten-draws".
        metric: "cosine" or "euclidean". None means cosine.
        root: The directory that the paths are relative to.
        parameters: The model's number of parameters.
        ms_per_image: The model's time for one image, without decoding.
        recipe: A name that is equal for models that differ only in their seed.
        seed: The seed that the model was trained with.
        classes: For "color" and "type", the names of the columns of their probabilities.
        digest: The digest of the model's spec.
        precision: The floating-point type that the model ran in.
        seen: The hashes of the images that the model was trained on.
        trained_vehicles: The identities here that the model was trained on. Scoring rejects any.
        networks: The features of each of the model's networks, if they were just extracted.
        on: "test", or "val" if the queries and the gallery are validation images.
        distances: For a member without features, its (queries, gallery) matrix as it was read.

    Example:
        >>> images = Split(np.array([[1, 0], [2, 1], [0, 1], [1, 3]]), np.array([1, 1, 2, 2]), np.arange(4))
        >>> fastvehicle.evaluate(fastvehicle.FeatureSet(images, images))["mAP"]
        100.0
    """

    query: Split
    gallery: Split
    val: Split | None = None
    name: str = "features"
    source: str = "features"
    dataset: str = "features"
    protocol: str = CROSS_CAMERA
    metric: str | None = None
    root: str = ""
    parameters: int = 0
    ms_per_image: float = math.nan
    recipe: str = ""
    seed: int | None = None
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    digest: str = ""
    precision: str = ""
    seen: TrainingImageHashes = field(default_factory=TrainingImageHashes, repr=False)
    trained_vehicles: Sequence[str] = ()
    networks: Sequence["FeatureSet"] = field(default=(), repr=False)
    on: str = "test"
    distances: np.ndarray | None = field(default=None, repr=False)

    @property
    def dimension(self) -> int:
        """The length of a feature."""
        return self.query.features.shape[1]

    @property
    def splits(self) -> dict[str, Split]:
        """The query, gallery and any validation split, by name."""
        splits = {"query": self.query, "gallery": self.gallery}
        return splits if self.val is None else {**splits, "val": self.val}

    def with_splits(self, splits: Mapping[str, Split]) -> "FeatureSet":
        """Return a copy with other splits, keyed as in the `splits` property."""
        return replace(
            self, query=splits["query"], gallery=splits["gallery"], val=splits.get("val")
        )

    def to_validation_view(self) -> "FeatureSet":
        """Return a feature set whose queries and gallery are both the validation images."""
        assert self.val is not None
        networks = [network.to_validation_view() for network in self.networks]
        view = self.with_splits({"query": self.val, "gallery": self.val})
        return replace(view, protocol=CROSS_CAMERA, networks=networks, on="val")


def encode_split_tracks(*splits: Split) -> Array:
    """Return a track code for each image of `splits`, from 0 in order of first appearance."""
    cameras: list[str] = []
    track_names: list[str] = []
    for split in splits:
        cameras += split.cameras.astype(str).tolist()
        track_names += [""] * len(split) if split.tracks is None else split.tracks.tolist()
    return encode_tracks(cameras, track_names)


@dataclass(frozen=True, eq=False)
class Tracks:
    """Gallery image i is in track `codes[i]`. An image without a track forms a track of size 1.

    Track t's images are the `sizes[t]` entries of `order` from `starts[t]`.
    """

    codes: Array
    order: Array
    starts: Array
    sizes: Array

    @classmethod
    def from_features(cls, features: FeatureSet) -> "Tracks":
        """Index the gallery's tracks. Raise ScoringError if they are absent or mix identities."""
        gallery = features.gallery
        if gallery.tracks is None:
            raise ScoringError(
                f"{features.source} names no tracks. Give the manifest a track column and name it "
                "with --data, or add gallery_track to the features."
            )
        images = select_columns([gallery], ("labels", "cameras", "tracks"))
        mixed_tracks = describe_mixed_tracks(images)
        if mixed_tracks:
            raise ScoringError(
                f"{features.source}: a track is one vehicle, but "
                f"{format_truncated_list(mixed_tracks)}. Correct the labels, or split the track."
            )
        codes = encode_split_tracks(gallery)
        sizes = np.bincount(codes)
        # Unlabeled images sort last within a track, so that its representative has the identity.
        order = np.lexsort((gallery.labels.astype(str) == "", codes))
        return cls(codes, order, np.cumsum(sizes) - sizes, sizes)

    @property
    def representative_rows(self) -> Array:
        """The first gallery row of each track."""
        return self.order[self.starts]

    def get_image_rows(self, tracks: Array) -> Array:
        """Return the concatenated gallery rows of `tracks`."""
        sizes = self.sizes[tracks]
        offsets = self.starts[tracks] - (np.cumsum(sizes) - sizes)
        return self.order[np.arange(sizes.sum()) + np.repeat(offsets, sizes)]

    def compute_means(self, values: Array) -> Array:
        """Average (images, ...) `values` to (tracks, ...) float64."""
        sums = np.add.reduceat(values[self.order], self.starts, dtype=np.float64)
        return (sums.T / self.sizes).T

    def aggregate_gallery(self, features: FeatureSet) -> FeatureSet:
        """Return `features` with one gallery row per track, with its mean time and predictions."""
        representatives = features.gallery.take(self.representative_rows)
        extras = dict(representatives.extras)
        for name, values in features.gallery.extras.items():
            if name == "time" or name.endswith("_prob"):
                extras[name] = self.compute_means(values)
        return replace(features, gallery=replace(representatives, extras=extras))


def list_matrix_sources(members: Sequence[FeatureSet]) -> list[str]:
    """Return the `source` of each member that is a distance matrix."""
    return [member.source for member in members if member.distances is not None]


def require_features(members: Sequence[FeatureSet], purpose: str) -> None:
    """Raise ScoringError if a member is a distance matrix. `purpose` names the operation."""
    matrix_sources = list_matrix_sources(members)
    if matrix_sources:
        raise ScoringError(
            f"{purpose} needs features, but {matrix_sources[0]} holds only distances. "
            "Give its query_f and gallery_f instead."
        )


def get_matrix_rows(member: FeatureSet, queries: slice) -> Array:
    """Return the (queries, gallery) distances in the member's row order. May be a view."""
    assert member.distances is not None
    rows = member.query.extras[ROW_COLUMN][queries]
    columns = member.gallery.extras[ROW_COLUMN]
    return member.distances[convert_to_slice(rows)][:, convert_to_slice(columns)]


def convert_to_slice(rows: Array) -> Array | slice:
    """Return `rows`, as a slice if they are consecutive, so that indexing makes no copy."""
    if len(rows) and (np.diff(rows) == 1).all():
        return slice(rows[0], rows[-1] + 1)
    return rows


def get_matrix_pairs(member: FeatureSet, query_rows: Array, gallery_rows: Array) -> Array:
    """Return the float64 distances of the pairs (`query_rows[i]`, `gallery_rows[i]`)."""
    assert member.distances is not None
    rows = member.query.extras[ROW_COLUMN][query_rows]
    columns = member.gallery.extras[ROW_COLUMN][gallery_rows]
    return member.distances[rows, columns].astype(np.float64)


def get_query_sample(member: FeatureSet) -> slice:
    """Return a slice of a few evenly spaced queries."""
    return slice(None, None, -(-len(member.query) // _SAMPLE_QUERY_COUNT))


def check_matrix(member: FeatureSet, identities: Array) -> None:
    """Raise ScoringError if the matrix has non-finite or huge values, or holds similarities.

    `identities` has the codes of the queries, then the gallery.
    """
    assert member.distances is not None
    minimum = float(member.distances.min())
    maximum = float(member.distances.max())
    if not -MAX_DISTANCE < minimum <= maximum < MAX_DISTANCE:
        raise ScoringError(
            f"{member.source}: distances holds NaN, infinite or huge values (minimum {minimum:g}, "
            f"maximum {maximum:g}). Compute it again, and do not mask images: those that the "
            "protocol ignores are excluded by their labels."
        )
    sample = get_query_sample(member)
    query_identities, gallery_identities = np.split(identities, [len(member.query)])
    match_masks = query_identities[sample, None] == gallery_identities
    is_inverted = []
    for distances, match_mask in zip(get_matrix_rows(member, sample), match_masks):
        if 0 < match_mask.mean() < 1:
            is_inverted.append(np.median(distances[match_mask]) > np.median(distances[~match_mask]))
    if len(is_inverted) >= 20 and np.mean(is_inverted) >= 0.95:
        raise ScoringError(
            f"{member.source}: true matches have larger values than other images, so these are "
            "similarities. Give distances, such as 1 - similarity."
        )


def concatenate_columns(query: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Concatenate a query and a gallery column. Mixed dtypes are converted to text."""
    if query.dtype.kind != gallery.dtype.kind:
        query, gallery = query.astype(str), gallery.astype(str)
    return np.concatenate([query, gallery])


def encode_column(values: np.ndarray) -> np.ndarray:
    """Return integer codes from 0 in sorted order of `values`. The empty string gets -1."""
    names, codes = np.unique(values, return_inverse=True)
    has_empty_string = values.dtype.kind == "U" and names[0] == ""
    return codes - 1 if has_empty_string else codes
