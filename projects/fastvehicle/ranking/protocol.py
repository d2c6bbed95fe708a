"""Evaluation protocols: true matches, ignored images, and the splits to evaluate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastvehicle.data.dataset import CROSS_CAMERA, NO_CAMERAS, TEN_DRAWS, sample_gallery_mask
from fastvehicle.ranking.features import (
    FeatureSet,
    Split,
    Tracks,
    concatenate_columns,
    encode_column,
    encode_split_tracks,
)
from fastvehicle.ranking.self_matches import (
    SelfMatches,
    find_self_matches,
    get_camera_codes,
    get_zero_tolerance,
    match_paths,
)
from fastvehicle.utils.errors import ScoringError, format_truncated_list
from fastvehicle.utils.io import compute_digest

# The number of random galleries in VehicleID's protocol.
DRAW_COUNT = 10
# With more same-identity pairs than this, no per-pair values are stored.
MAX_STORED_PAIRS = 1 << 20
VALIDATION_HINT = "Give the manifest a val split, or train with DATASETS.VAL_FRACTION."


@dataclass(frozen=True)
class SameIdentityPairs:
    """The (query, gallery) pairs with the same identity, sorted by query and then by gallery row.

    `rows` is relative to the first requested query. `is_match` is True for true matches, and False
    for images that the protocol ignores.
    """

    rows: np.ndarray
    columns: np.ndarray
    is_match: np.ndarray


@dataclass(frozen=True)
class GroundTruth:
    """The gallery images that each query matches, in memory linear in the number of images.

    Attributes:
        order: The gallery rows, sorted by identity.
        starts: For each query, the index in `order` at which its identity starts.
        sizes: For each query, the number of gallery rows with its identity.
        match_counts: For each query, how many of those rows are true matches.
        views: A code for each query, then each gallery row. A query ignores the rows with its
            code. Two tests of the same images that ignore the same pairs have equal `views`.
        image_count: The number of gallery images, also if the gallery rows are tracks.
        self_matches: Set if a query also ignores its own image under another camera.
    """

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    match_counts: np.ndarray
    views: np.ndarray
    image_count: int
    self_matches: SelfMatches | None = None

    @property
    def has_many_pairs(self) -> bool:
        """Whether there are too many same-identity pairs to store a value for each."""
        return bool(self.sizes.sum() > MAX_STORED_PAIRS)

    def get_pairs(self, queries: slice) -> SameIdentityPairs:
        """Return the same-identity pairs of the consecutive `queries`."""
        sizes = self.sizes[queries]
        rows = np.repeat(np.arange(len(sizes)), sizes)
        offsets = self.starts[queries] - (np.cumsum(sizes) - sizes)
        columns = self.order[np.arange(len(rows)) + offsets[rows]]
        query_views = self.views[: len(self.sizes)]
        gallery_views = self.views[len(self.sizes) :]
        is_match = query_views[queries][rows] != gallery_views[columns]
        if self.self_matches is not None:
            query_codes = self.self_matches.query_codes[queries]
            is_match &= query_codes[rows] != self.self_matches.gallery_codes[columns]
        return SameIdentityPairs(rows, columns, is_match)


@dataclass(frozen=True)
class EvaluationSplit:
    """A division of the images into queries and gallery, with its ground truth.

    `query_images` and `gallery_images` index the original queries followed by the original gallery.
    """

    members: Sequence[FeatureSet]
    ground_truth: GroundTruth
    query_images: np.ndarray
    gallery_images: np.ndarray
    draw: int = 0


def encode_identities(features: FeatureSet) -> np.ndarray:
    """Return identity codes of the queries, then the gallery. Each distractor has a unique code."""
    codes = encode_column(concatenate_columns(features.query.labels, features.gallery.labels))
    return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)


def resolve_protocol(features: FeatureSet) -> str:
    """Return the effective protocol. With fewer than two cameras, it is not cross-camera."""
    if features.protocol == TEN_DRAWS:
        return TEN_DRAWS
    cameras = encode_column(concatenate_columns(features.query.cameras, features.gallery.cameras))
    return CROSS_CAMERA if cameras.max() > 0 else NO_CAMERAS


def build_ground_truth(features: FeatureSet) -> GroundTruth:
    """Find the gallery images that each query matches and ignores under `features.protocol`."""
    identities = encode_identities(features)
    if features.protocol == TEN_DRAWS:
        return _build_ground_truth_from_codes(features, identities, np.arange(len(identities)))
    # The protocol ignores a query's camera anyway, so no features are compared within it.
    self_matches = find_self_matches(features, search_labeled_cameras=False)
    views = _encode_views(features, self_matches)
    return _build_ground_truth_from_codes(features, identities, views, self_matches)


def _build_track_ground_truth(features: FeatureSet, tracks: Tracks) -> GroundTruth:
    """Like `build_ground_truth`, with one gallery row per track.

    A query ignores its identity's tracks from its camera, and the track that contains it.
    """
    identities = encode_identities(features)
    query_count = len(features.query)
    self_matches = find_self_matches(features, search_labeled_cameras=False)
    image_views = _encode_views(features, self_matches)
    track_rows = query_count + tracks.representative_rows
    rows = np.r_[np.arange(query_count), track_rows]

    # Each gallery image takes the view of its track's representative.
    view_mapping = np.arange(image_views.max() + 1)
    view_mapping[image_views[query_count:]] = image_views[track_rows][tracks.codes]
    views = view_mapping[image_views[rows]]
    # A query that is labeled with a gallery track takes the view of that track.
    query_tracks = encode_split_tracks(features.gallery, features.query)[len(features.gallery) :]
    tracked_queries = np.flatnonzero(query_tracks < len(tracks.sizes))
    views[tracked_queries] = views[query_count + query_tracks[tracked_queries]]

    self_rows = self_matches.query_codes
    self_tracks = np.where(self_rows < 0, -1, tracks.codes[self_rows])
    track_matches = SelfMatches(self_tracks, np.arange(len(tracks.sizes)))
    return _build_ground_truth_from_codes(features, identities[rows], views, track_matches)


def _encode_views(features: FeatureSet, self_matches: SelfMatches) -> np.ndarray:
    """Return camera codes in which each distinct image without a camera has a unique code."""
    cameras = get_camera_codes(features)
    if cameras.min() >= 0:
        return cameras
    has_paths = features.query.paths is not None and features.gallery.paths is not None
    if features.distances is not None and not has_paths and get_zero_tolerance(features) is None:
        raise ScoringError(
            f"{features.source} has negative distances, and neither cameras nor paths, so a "
            "query's own image cannot be distinguished from its matches. "
            "Add query_path and gallery_path."
        )
    # Within an identity, an equal path needs no confirmation by the features.
    path_rows, _ = match_paths(features)
    path_codes = np.where(path_rows < 0, -1, self_matches.gallery_codes[path_rows])
    query_codes = np.where(self_matches.query_codes < 0, path_codes, self_matches.query_codes)
    image_codes = np.concatenate([query_codes, self_matches.gallery_codes])
    return np.where(cameras < 0, cameras.max() + 2 + image_codes, cameras)


def _build_ground_truth_from_codes(
    features: FeatureSet,
    identities: np.ndarray,
    views: np.ndarray,
    self_matches: SelfMatches | None = None,
) -> GroundTruth:
    """Build the ground truth from the `identities` and `views` of the queries, then the gallery."""
    query_count = len(features.query)
    order = np.argsort(identities[query_count:], kind="stable")
    sorted_identities = identities[query_count:][order]
    starts = np.searchsorted(sorted_identities, identities[:query_count])
    sizes = np.searchsorted(sorted_identities, identities[:query_count], "right") - starts

    keys = identities * (views.max() + 1) + views
    _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
    ignored_counts = np.bincount(groups[query_count:], minlength=len(first_rows))[groups]
    # A group with queries and gallery images is coded by its first query. Other rows are unique.
    is_grouped = (first_rows[groups] < query_count) & (ignored_counts > 0)
    views = np.where(is_grouped, first_rows[groups], np.arange(len(keys)))

    match_counts = sizes - ignored_counts[:query_count]
    cross_camera_counts = np.zeros(query_count, np.int64)
    if self_matches is not None and self_matches.query_codes.max(initial=-1) >= 0:
        cross_camera_counts = _count_self_matches(self_matches, identities)
        cross_camera_counts -= _count_self_matches(self_matches, groups)
        match_counts -= cross_camera_counts
    if not cross_camera_counts.any():
        self_matches = None
    image_count = len(features.gallery)
    return GroundTruth(order, starts, sizes, match_counts, views, image_count, self_matches)


def _count_self_matches(self_matches: SelfMatches, groups: np.ndarray) -> np.ndarray:
    """Count each query's self-matches within its entry of `groups` (queries, then gallery)."""
    codes = np.concatenate([self_matches.query_codes, self_matches.gallery_codes])
    keys = codes * (groups.max() + 1) + groups
    query_keys = keys[: len(self_matches.query_codes)]
    gallery_keys = np.sort(keys[len(query_keys) :])
    stops: np.ndarray = np.searchsorted(gallery_keys, query_keys, "right")
    return stops - np.searchsorted(gallery_keys, query_keys)


def require_matches(features: FeatureSet, ground_truth: GroundTruth) -> None:
    """Raise ScoringError with the cause if no query has a true match."""
    if ground_truth.match_counts.any():
        return
    if not features.gallery.has_identities:
        cause = "its gallery has no identities. Add them, score with --on val, or use rank"
    elif not ground_truth.sizes.any():
        cause = "no query's identity is in the gallery. Use the same labels for both"
    elif resolve_protocol(features) == CROSS_CAMERA:
        cause = (
            "no query's identity is in the gallery, other than from the query's own camera. "
            "Add images from other cameras"
        )
    else:
        cause = (
            "each query's only match is itself, or a copy of it. "
            "Add other images of the same vehicles to the gallery"
        )
    raise ScoringError(f"{features.source} has no valid query: {cause}.")


def iter_evaluation_splits(
    members: Sequence[FeatureSet], use_tracks: object = None
) -> Iterator[EvaluationSplit]:
    """Yield the splits that the protocol of the aligned `members` requires.

    If `use_tracks` is truthy, the gallery rows are tracks, each indexed by its first image.
    """
    reference = members[0]
    query_count = len(reference.query)
    if use_tracks:
        if reference.protocol == TEN_DRAWS:
            raise ScoringError(
                f"The gallery of {reference.dataset} is one image of each vehicle, not tracks."
            )
        tracks = Tracks.from_features(reference)
        ground_truth = _build_track_ground_truth(reference, tracks)
        gallery_rows = query_count + tracks.representative_rows
        yield EvaluationSplit(members, ground_truth, np.arange(query_count), gallery_rows)
        return
    if reference.protocol != TEN_DRAWS:
        ground_truth = build_ground_truth(reference)
        gallery_rows = query_count + np.arange(len(reference.gallery))
        yield EvaluationSplit(members, ground_truth, np.arange(query_count), gallery_rows)
        return
    pools = [Split.concatenate([member.query, member.gallery]) for member in members]
    for draw, (query_rows, gallery_rows) in enumerate(_iter_draws(pools[0])):
        sampled_members = [
            replace(member, query=pool.take(query_rows), gallery=pool.take(gallery_rows))
            for member, pool in zip(members, pools)
        ]
        ground_truth = build_ground_truth(sampled_members[0])
        yield EvaluationSplit(sampled_members, ground_truth, query_rows, gallery_rows, draw)


def apply_first_draw(features: FeatureSet) -> FeatureSet:
    """Split a VehicleID feature set by our first draw, whichever draw it was extracted with."""
    pool = Split.concatenate([features.query, features.gallery])
    query_rows, gallery_rows = next(_iter_draws(pool))
    return replace(features, query=pool.take(query_rows), gallery=pool.take(gallery_rows))


def _iter_draws(pool: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query rows and the gallery rows of each of VehicleID's draws."""
    order = np.arange(len(pool)) if pool.paths is None else np.argsort(pool.paths, kind="stable")
    identities = encode_column(pool.labels[order])
    for draw in range(DRAW_COUNT):
        gallery_mask = sample_gallery_mask(identities, draw)
        yield order[~gallery_mask], order[gallery_mask]


def compute_split_digest(features: FeatureSet) -> str:
    """Return a machine-independent digest of the test. With paths, it ignores the row order."""
    splits = (features.query, features.gallery)
    if any(split.paths is None for split in splits):
        return compute_digest([(split.labels.tolist(), split.cameras.tolist()) for split in splits])
    sorted_paths = [np.sort(shorten_paths(split)).tolist() for split in splits]
    return compute_digest(sorted_paths, np.sort(build_ground_truth(features).match_counts))


def shorten_paths(split: Split) -> np.ndarray:
    """Return the paths without their common parent directory, which differs between machines."""
    assert split.paths is not None
    paths = [path.replace("\\", "/") for path in split.paths.astype(str).tolist()]
    first_path = min(paths)
    last_path = max(paths)
    mismatches = (index for index, (a, b) in enumerate(zip(first_path, last_path)) if a != b)
    prefix_length = next(mismatches, len(first_path))
    directory_length = first_path.rfind("/", 0, prefix_length) + 1
    return np.array([path[directory_length:] for path in paths])


def build_validation_view(
    members: Sequence[FeatureSet], purpose: str = "Validation"
) -> list[FeatureSet]:
    """Return the members with their validation images as queries and gallery, and `on="val"`.

    `purpose` names the caller's operation in error messages. A view is returned unchanged.
    """
    missing = [member.source for member in members if member.val is None and member.on != "val"]
    if missing:
        raise ScoringError(
            f"{purpose} needs validation images that all members share, and "
            f"{format_truncated_list(missing)} has none. {VALIDATION_HINT}"
        )
    for member in members:
        if member.val is None:
            continue
        test_labels = [split.labels.astype(str) for split in (member.query, member.gallery)]
        overlap = np.intersect1d(member.val.labels.astype(str), np.concatenate(test_labels))
        leaked_labels = sorted(set(overlap.tolist()) - {""})
        if leaked_labels:
            raise ScoringError(
                f"{member.source}: {format_truncated_list(leaked_labels)} is in val and in test."
            )
    return [member if member.on == "val" else member.to_validation_view() for member in members]


def require_validation_view(members: Sequence[FeatureSet], purpose: str) -> list[FeatureSet]:
    """Return `build_validation_view` of aligned members. Raise ScoringError if it has no match."""
    validation = build_validation_view(members, purpose)
    if not build_ground_truth(validation[0]).match_counts.any():
        raise ScoringError(f"{members[0].source}: no validation image has a true match.")
    return validation
