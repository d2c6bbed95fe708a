"""Pseudo-labels for unsupervised training, from features, colors, cameras and tracks.

They are recomputed before every epoch. Unlike `link`, this starts from weak features and need not
recover complete identities: a correct pair is as useful for training. Color histograms separate
vehicles before a pretrained network has learned to.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fastvehicle.clustering.agglomerative import compute_time_ranges
from fastvehicle.data.dataset import ImageTable, encode_tracks
from fastvehicle.data.labels import parse_times
from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.knn import find_cross_group_neighbors
from fastvehicle.ranking.postprocess.k_reciprocal import build_adjacency
from fastvehicle.ranking.postprocess.knn_graph import KnnGraph, estimate_cluster_size
from fastvehicle.ranking.postprocess.whitening import (
    encode_cameras,
    encode_viewpoints,
    find_mutual_neighbors,
    normalize_rows,
    whiten_features,
)
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.image import read_image
from fastvehicle.utils.logging import track_progress
from fastvehicle.utils.parallel import map_in_threads

COLOR_WEIGHT = 0.8
# With at least this many tracks per vehicle, use k-means. With fewer, use mutual nearest neighbors.
MIN_KMEANS_CLUSTER_SIZE = 8
# Over-cluster: splitting a vehicle harms training less than merging two.
CLUSTERS_PER_VEHICLE = 1.5

HUE_BINS = 18
SATURATION_BINS = 4
VALUE_BINS = 4
HISTOGRAM_BINS = HUE_BINS * SATURATION_BINS * VALUE_BINS
THUMBNAIL_SIZE = 48
# Gaussian weights suppress the border of a crop, which shows the road.
_GAUSSIAN_WINDOW = np.exp(-(np.linspace(-1.7, 1.7, THUMBNAIL_SIZE) ** 2) / 2)
_PIXEL_WEIGHTS = np.outer(_GAUSSIAN_WINDOW, _GAUSSIAN_WINDOW).ravel()


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Each image's cluster, and label-free indicators of feature quality.

    Attributes:
        codes: (N,) cluster labels, numbered from 0.
        clustered_fraction: The fraction of tracks whose cluster contains another track.
        mutual_fraction: The fraction of tracks that are their nearest neighbor's nearest neighbor.
    """

    codes: np.ndarray
    clustered_fraction: float
    mutual_fraction: float


def assign_pseudo_labels(
    features: np.ndarray, histograms: np.ndarray, images: ImageTable, seed: int
) -> PseudoLabels:
    """Cluster `images` by their (N, D) `features` and (N, bins) color `histograms`.

    A track or a labeled identity is never split. Different labeled identities are never merged, and
    neither are tracks that overlap in time in one camera.
    """
    tracks = encode_tracks(images.cameras, images.tracks)
    _, first_images = np.unique(tracks, return_index=True)
    cameras = encode_cameras(np.array(images.cameras))[first_images]
    track_features = _pool_tracks(features, tracks, cameras)
    track_histograms = _pool_tracks(histograms, tracks, cameras)
    vectors = np.hstack([track_features, COLOR_WEIGHT * track_histograms])
    whiten_features(vectors, cameras)

    graph = KnnGraph.from_vectors(vectors)
    cluster_size = estimate_cluster_size(graph, cameras)
    if cluster_size >= MIN_KMEANS_CLUSTER_SIZE:
        clusters = _run_kmeans(vectors, graph, cluster_size, seed)
    elif cluster_size > 1 or cameras.max() >= 0 or not any(images.tracks):
        clusters = _match_mutual_neighbors(vectors, cameras)
    else:  # With a single camera, most tracks have no match.
        clusters = np.arange(len(vectors))
    clusters = _split_overlapping_tracks(clusters, tracks, images)
    clusters = _apply_identity_constraints(clusters, tracks, images)
    mutual_pairs = _match_mutual_neighbors(track_features, cameras)
    return PseudoLabels(
        codes=clusters[tracks],
        clustered_fraction=_compute_clustered_fraction(clusters),
        mutual_fraction=_compute_clustered_fraction(mutual_pairs),
    )


def _pool_tracks(vectors: np.ndarray, tracks: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return the mean direction of each track's `vectors`, whitened to remove camera bias."""
    vectors = vectors.astype(np.float32)
    normalize_rows(vectors)
    ones = np.ones(len(tracks), np.float32)
    membership = sparse.csr_array((ones, (np.arange(len(tracks)), tracks)))
    pooled = np.asarray(membership.T @ vectors)
    normalize_rows(pooled)
    whiten_features(pooled, cameras)
    return pooled


def _compute_clustered_fraction(clusters: np.ndarray) -> float:
    """Return the fraction of rows that are not singleton clusters."""
    return float((np.bincount(clusters)[clusters] > 1).mean())


def _match_mutual_neighbors(vectors: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return cluster labels that pair the mutual nearest neighbors across cameras."""
    features = ConcatenatedFeatures.from_array(vectors)
    distance = EmbeddingDistance(features, features, "cosine")
    nearest = find_cross_group_neighbors(distance, 1, encode_viewpoints(cameras)).columns
    rows, partners = find_mutual_neighbors(nearest).nonzero()
    clusters = np.arange(len(vectors))
    clusters[rows] = np.minimum(rows, partners)
    return clusters


def _run_kmeans(vectors: np.ndarray, graph: KnnGraph, cluster_size: int, seed: int) -> np.ndarray:
    """Average each vector with its reciprocal neighbors twice, then return k-means labels."""
    from sklearn.cluster import KMeans

    adjacency = build_adjacency(graph.rows[:, : 2 * cluster_size // 3], np.ones(1, np.float32))
    reciprocal = adjacency.multiply(adjacency.T) + sparse.eye_array(len(vectors), dtype=np.float32)
    for _ in range(2):
        vectors = reciprocal @ vectors
        normalize_rows(vectors)
    cluster_count = max(2, round(CLUSTERS_PER_VEHICLE * len(vectors) / cluster_size))
    return KMeans(cluster_count, n_init=1, max_iter=30, random_state=seed).fit_predict(vectors)


def _split_overlapping_tracks(
    clusters: np.ndarray, tracks: np.ndarray, images: ImageTable
) -> np.ndarray:
    """Make a track a singleton if it overlaps an earlier track of its cluster in its camera."""
    track_count = len(clusters)
    times = parse_times(images.times)
    start_times, end_times = compute_time_ranges(tracks, times, times)
    cameras = dict(zip(tracks.tolist(), images.cameras))
    clusters = clusters.astype(np.int64)
    last_end_times: dict[tuple, float] = {}
    timed_tracks = np.argsort(start_times)[: np.isfinite(start_times).sum()]
    for track in timed_tracks.tolist():
        key = (clusters[track], cameras[track])
        if start_times[track] <= last_end_times.get(key, -np.inf):
            clusters[track] = track_count + track
        else:
            last_end_times[key] = end_times[track]
    return clusters


def _apply_identity_constraints(
    clusters: np.ndarray, tracks: np.ndarray, images: ImageTable
) -> np.ndarray:
    """Merge each cluster with the labeled identity in it, and dissolve those that contain several.

    Returns each track's cluster, numbered from 0.
    """
    track_count = len(clusters)
    identity_names, image_identities = np.unique(["", *images.labels], return_inverse=True)
    identities = np.zeros(track_count, np.int64)  # 0 is an unlabeled track.
    np.maximum.at(identities, tracks, image_identities[1:])
    _, clusters = np.unique(clusters, return_inverse=True)
    cluster_identity_pairs = np.unique(np.c_[clusters, identities][identities > 0], axis=0)
    identity_counts = np.bincount(cluster_identity_pairs[:, 0], minlength=track_count)
    consistent_tracks = np.flatnonzero(identity_counts[clusters] < 2)
    labeled_tracks = np.flatnonzero(identities)

    # The nodes are the tracks, then the clusters, then the identities.
    cluster_nodes = track_count + clusters[consistent_tracks]
    identity_nodes = 2 * track_count + identities[labeled_tracks]
    node_count = 2 * track_count + len(identity_names)
    sources = np.r_[consistent_tracks, labeled_tracks]
    targets = np.r_[cluster_nodes, identity_nodes]
    graph = sparse.coo_array(
        (np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count)
    )
    _, components = connected_components(graph, directed=False)
    return np.unique(components[:track_count], return_inverse=True)[1]


def compute_color_histograms(files: Sequence[str], show_progress: bool = True) -> np.ndarray:
    """Return (N, 288) unit vectors: the square roots of the images' normalized HSV histograms."""
    histograms = np.empty((len(files), HISTOGRAM_BINS), np.float32)
    with track_progress("reading colours", len(files), show=show_progress) as advance:
        for row, histogram in enumerate(map_in_threads(_compute_histogram, files)):
            histograms[row] = histogram
            advance()
    return histograms


def _compute_histogram(file: str) -> np.ndarray:
    thumbnail = read_image(file).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
    hue, saturation, value = np.asarray(thumbnail.convert("HSV"), np.int64).reshape(-1, 3).T
    bins = hue * HUE_BINS // 256
    bins = bins * SATURATION_BINS + saturation * SATURATION_BINS // 256
    bins = bins * VALUE_BINS + value * VALUE_BINS // 256
    return np.sqrt(np.bincount(bins, _PIXEL_WEIGHTS, HISTOGRAM_BINS) / _PIXEL_WEIGHTS.sum())
