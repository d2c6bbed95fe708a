"""Cross-camera association of tracks into vehicles, its result, and its pairwise scores."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, special

from fastvehicle.clustering.agglomerative import (
    Linkage,
    Tracklets,
    compute_time_ranges,
    find_weakest_margins,
)
from fastvehicle.clustering.thresholds import (
    CERTAIN_MARGIN,
    HardNegativeEstimator,
    merge_fragmented_tracks,
    select_links,
)
from fastvehicle.data.dataset import ImageTable
from fastvehicle.ranking.postprocess.knn_graph import KnnGraph
from fastvehicle.ranking.postprocess.whitening import (
    compute_group_means,
    compute_principal_directions,
    encode_cameras,
    whiten_features,
)
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.memory import Array

MIN_TRACKLET_COUNT = 6
MAX_TRACKLET_COUNT = 1_000_000
# With more tracklets than PCA_SAMPLE_SIZE, features are reduced to PCA_DIMENSION before the search.
PCA_SAMPLE_SIZE = 20_000
PCA_DIMENSION = 512


@dataclass(frozen=True, eq=False)
class ClusterAssignment:
    """The assignment of images to vehicles.

    Args:
        vehicles: Each image's (N,) vehicle, numbered from 0 in order of first appearance.
        confidences: (N,) values in [0.5, 1]: the confidence of the weakest link that added the
            image to its vehicle, or for an unlinked tracklet, that it has no match. They order the
            decisions, and are not calibrated probabilities.
        links: (M, 2) image indices, one from each linked tracklet, by ascending confidence.
        link_confidences: The (M,) confidences of those links.
        repeats: Whether vehicles were assumed to have several tracklets in one camera.
    """

    vehicles: Array
    confidences: Array
    links: Array
    link_confidences: Array
    repeats: bool = False


def check_tracklet_count(count: int, source: object) -> None:
    """Raise if `count` is too small to estimate hard negatives, or too large to search in hours."""
    if not MIN_TRACKLET_COUNT <= count <= MAX_TRACKLET_COUNT:
        raise UserError(
            f"{source} has {count:,} tracks or images without a track. Linking requires from "
            f"{MIN_TRACKLET_COUNT} to {MAX_TRACKLET_COUNT:,}, as it scores each match against the "
            "other vehicles."
        )


def cluster_images(
    features: Array | ConcatenatedFeatures,
    cameras: Array,
    tracks: Array | None = None,
    start_times: Array | None = None,
    end_times: Array | None = None,
    *,
    leniency: float = 0.0,
    repeats: bool | None = None,
) -> ClusterAssignment:
    """Cluster images into vehicles without labels. Every array has an entry for each image.

    Args:
        features: (N, D) vectors. Their norms are ignored.
        cameras: Integers or strings. The empty string is an unknown camera.
        tracks: Integers that are equal for the images of one track, as from `encode_tracks`.
        start_times: NaN where unknown. A track lasts from its earliest start to its latest end,
            and two tracks that overlap in one camera are never one vehicle.
        end_times: Defaults to `start_times`.
        leniency: Subtracted from the margin threshold. 1 accepts many more, less certain, links.
        repeats: Whether a vehicle usually has several tracks or untracked images in one camera. By
            default it is estimated from `features`.
    """
    if not isinstance(features, ConcatenatedFeatures):
        features = ConcatenatedFeatures.from_array(np.ascontiguousarray(features))
    if tracks is None:
        tracks = np.arange(len(features))
    _, first_images, track_codes = np.unique(tracks, return_index=True, return_inverse=True)
    image_count = len(track_codes)
    track_count = len(first_images)
    check_tracklet_count(track_count, "The data")

    camera_codes = encode_cameras(np.asarray(cameras)[first_images])
    vectors = _reduce_dimension(compute_group_means(features.normalize(), track_codes))
    whiten_features(vectors, camera_codes)
    if start_times is None:
        start_times = np.full(image_count, np.nan)
    if end_times is None:
        end_times = start_times
    time_ranges = compute_time_ranges(track_codes, start_times, end_times)
    # If no camera is specified, the time constraint treats all tracks as one camera's.
    tracklet_cameras = camera_codes if camera_codes.max() >= 0 else np.zeros_like(camera_codes)
    tracklets = Tracklets(vectors, tracklet_cameras, *time_ranges)

    # Merge each track's fragments first, unless too few tracklets would remain.
    graph = KnnGraph.from_vectors(vectors)
    fragment_links = merge_fragmented_tracks(tracklets, graph, has_tracks=track_count < image_count)
    tracklet_codes = fragment_links.compute_labels(track_count)
    _, first_tracks = np.unique(tracklet_codes, return_index=True)
    if len(first_tracks) < MIN_TRACKLET_COUNT:
        fragment_links = fragment_links.apply_threshold(np.inf)
        tracklet_codes = np.arange(track_count)
        first_tracks = np.arange(track_count)
    if len(first_tracks) < track_count:
        tracklets = tracklets.pool_clusters(tracklet_codes)
        graph = KnnGraph.from_vectors(tracklets.vectors)
    estimator = HardNegativeEstimator(graph, camera_codes[first_tracks], repeats)
    links, deficits = select_links(tracklets, estimator, leniency)

    fragment_margins = np.full(len(fragment_links.pairs), CERTAIN_MARGIN)
    linkage = Linkage(
        pairs=np.r_[fragment_links.pairs, first_tracks[links.pairs]],
        margins=np.r_[fragment_margins, links.margins],
    )
    weakest_margins = find_weakest_margins(track_count, linkage)
    is_linked = np.isfinite(weakest_margins)
    track_margins = np.where(is_linked, weakest_margins, deficits[tracklet_codes])
    order = np.argsort(linkage.margins, kind="stable")
    return ClusterAssignment(
        vehicles=_relabel_by_first_appearance(linkage.compute_labels(track_count)[track_codes]),
        confidences=special.expit(track_margins)[track_codes],
        links=first_images[linkage.pairs[order]],
        link_confidences=special.expit(linkage.margins[order]),
        repeats=estimator.has_camera_repeats,
    )


def _relabel_by_first_appearance(codes: Array) -> Array:
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse]


def _reduce_dimension(vectors: Array) -> Array:
    """Project a large (N, D) array onto `PCA_DIMENSION` principal directions of a sample."""
    if len(vectors) <= PCA_SAMPLE_SIZE or vectors.shape[1] <= PCA_DIMENSION:
        return vectors
    sample = vectors[:: len(vectors) // PCA_SAMPLE_SIZE]
    sample = sample - sample.mean(axis=0)
    identity = sparse.csr_array(sparse.identity(len(sample), np.float32))
    return vectors @ compute_principal_directions(sample, identity, PCA_DIMENSION)[0]


def compute_pairwise_scores(predicted: Array, ground_truth: Array) -> dict[str, float]:
    """Return precision, recall and F1 in percent over all pairs, or NaN if the denominator is 0.

    >>> compute_pairwise_scores(np.array([0, 0, 1, 2]), np.array(["a", "a", "b", "b"]))["recall"]
    50.0
    """
    predicted_count, true_count, correct_count = count_pairs(predicted, ground_truth)
    ratios = {
        "precision": (correct_count, predicted_count),
        "recall": (correct_count, true_count),
        "F1": (2 * correct_count, predicted_count + true_count),
    }
    return {
        name: 100 * numerator / denominator if denominator else np.nan
        for name, (numerator, denominator) in ratios.items()
    }


def count_pairs(first: Array, second: Array) -> tuple[int, int, int]:
    """Count the unordered pairs of rows with equal labels in `first`, in `second`, and in both."""
    from sklearn.metrics.cluster import pair_confusion_matrix  # Slow to import.

    counts = pair_confusion_matrix(first, second) // 2
    return int(counts[1].sum()), int(counts[:, 1].sum()), int(counts[1, 1])


@dataclass(frozen=True, eq=False, repr=False)
class LinkResult:
    """The result of `link`: each image's model-labelled identity in `ids`, and its `confidences`.

    Args:
        root: The directory that the image paths are relative to.
        images: The input images, with any ground-truth identities.
        tracks: Each image's track, numbered from 0. An image without one is a separate track.
        groups: The vehicles as integers, and the links that formed them.
        trained: The ground-truth identities with an image that a member was trained on.

    Example:
        >>> linked = fastvehicle.link("logs/a", "cars.csv")
        >>> len(linked.ids), linked.confidences.shape
        (93, (93,))
    """

    root: Path
    images: ImageTable
    tracks: Array
    groups: ClusterAssignment
    trained: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"LinkResult({len(self.images)} images, {self.groups.vehicles.max() + 1} vehicles)"

    @cached_property
    def ids(self) -> list[str]:
        """Each image's vehicle, with a prefix so that spreadsheets do not parse it as a number."""
        width = len(str(self.groups.vehicles.max() + 1))
        return [f"v{number + 1:0{width}}" for number in self.groups.vehicles.tolist()]

    @property
    def confidences(self) -> Array:
        """From 0.5 to 1 for each image. They order the decisions, and are not probabilities."""
        return self.groups.confidences

    @cached_property
    def _scored_rows(self) -> Array:
        """One labeled image per track, excluding trained identities unless all are trained."""
        labels = self.images.labels
        rows = np.flatnonzero([bool(label) for label in labels])
        _, first_indices = np.unique(self.tracks[rows], return_index=True)
        rows = rows[first_indices]
        untrained_rows = rows[[labels[row] not in self.trained for row in rows]]
        return untrained_rows if len(untrained_rows) else rows

    @cached_property
    def scores(self) -> dict[str, float]:
        """`precision`, `recall` and `F1` in percent, over pairs of tracks. Empty without labels."""
        rows = self._scored_rows
        if len(rows) < 2:
            return {}
        ground_truth = np.array(self.images.labels)[rows]
        return compute_pairwise_scores(self.groups.vehicles[rows], ground_truth)

    def to_dict(self) -> dict[str, Any]:
        """Return the counts and any scores, as `--json` prints them."""
        _, first_images = np.unique(self.tracks, return_index=True)
        tracks_per_vehicle = np.bincount(self.groups.vehicles[first_images])
        summary = {
            "images": len(self.images),
            "tracks": len(first_images),
            "vehicles": len(tracks_per_vehicle),
            "seen_once": int((tracks_per_vehicle == 1).sum()),
            "links": len(self.groups.links),
            "repeats": self.groups.repeats,
        }
        if not self.scores:
            return summary
        scored_identities = {self.images.labels[row] for row in self._scored_rows}
        trained_identities = self.trained & self.images.identities
        return {
            **summary,
            "scored_vehicles": len(scored_identities),
            "trained_vehicles": len(trained_identities),
            "scored_on_trained": bool(scored_identities & trained_identities),
            **self.scores,
        }
