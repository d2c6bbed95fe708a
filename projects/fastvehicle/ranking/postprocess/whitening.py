"""Pool tracks, and remove within-identity variation from features without labels.

Mutual nearest neighbors in different cameras are mostly the same vehicle, and otherwise similar.
Their differences give each camera's offset, and the directions in which viewpoint and lighting
move a feature. The offsets are subtracted and those directions are shrunk, as within-class
covariance normalization does with true identities.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fastvehicle.data.dataset import ImageTable, encode_tracks
from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.knn import find_cross_group_neighbors
from fastvehicle.ranking.postprocess.k_reciprocal import build_adjacency
from fastvehicle.ranking.vectors import (
    ConcatenatedFeatures,
    compute_reciprocals,
    compute_row_lengths,
)
from fastvehicle.utils.memory import Array, allocate_array
from fastvehicle.utils.parallel import make_slices

# Limits the size of temporary arrays.
VALUES_PER_CHUNK = 8 << 20
PAIR_NEIGHBOR_COUNT = 3
DIRECTION_COUNT = 64
# A direction with this fraction of the differences' variance has its variance halved.
HALVING_FRACTION = 1 / 128
# Only this many of the largest cameras get an offset, which keeps the linear system small.
MAX_CAMERA_COUNT = 1000


@dataclass(frozen=True, eq=False)
class TrackEmbeddings:
    """One vector per tracklet, which is a track or a distinct image without a track.

    Attributes:
        vectors: (N, D) float32 means of each tracklet's features.
        cameras: (N,) camera codes.
        query: The row in `vectors` of each query.
        gallery: The row in `vectors` of each gallery image.
        has_tracks: Whether any row is the mean of several distinct images.
    """

    vectors: Array
    cameras: Array
    query: Array
    gallery: Array
    has_tracks: bool

    @classmethod
    def from_distance(
        cls, distance: EmbeddingDistance, images: ImageTable, self_rows: Array
    ) -> "TrackEmbeddings":
        """Pool the gallery's tracklets, and then those that only the queries have.

        `images` has the queries, then the gallery. `self_rows` is the gallery row of each query's
        own image, or -1.
        """
        query_count, gallery_size = distance.shape
        # From here on, arrays have the gallery first.
        cameras = np.roll(encode_cameras(images.cameras), -query_count)
        rows = np.arange(len(cameras))
        if any(images.tracks):
            track_names = images.tracks[query_count:] + images.tracks[:query_count]
            rows = encode_tracks(cameras.tolist(), track_names)
        is_copy = self_rows >= 0
        rows[gallery_size:][is_copy] = rows[self_rows[is_copy]]
        _, first_images, rows = np.unique(rows, return_index=True, return_inverse=True)
        gallery_rows, query_rows = np.split(rows, [gallery_size])

        weights = np.r_[np.ones(gallery_size), ~is_copy]
        weights /= np.bincount(rows, weights)[rows]
        vectors = allocate_array((len(first_images), distance.query.dimension))
        vectors[:] = 0
        center = distance.gallery.estimate_median()
        _add_to_rows(vectors, distance.gallery, center, gallery_rows, weights[:gallery_size])
        _add_to_rows(vectors, distance.query, center, query_rows, weights[gallery_size:])
        has_tracks = len(first_images) < len(rows) - is_copy.sum()
        return cls(vectors, cameras[first_images], query_rows, gallery_rows, bool(has_tracks))


def whiten_features(vectors: Array, cameras: Array) -> float:
    """Whiten and normalize (N, D) float32 `vectors` in place. `cameras` is from `encode_cameras`.

    Returns the strength of the evidence for removable variation, from 0 to 1.
    """
    membership = _build_camera_membership(cameras)
    _center_and_scale(vectors)
    # A camera's mean also depends on the vehicles in it, so it is subtracted only to find pairs.
    camera_means, reliabilities = _estimate_camera_means(vectors, membership)
    _add_camera_offsets(vectors, membership, -reliabilities * camera_means)
    pairs = _find_cross_camera_pairs(vectors, cameras)
    _add_camera_offsets(vectors, membership, reliabilities * camera_means)

    # `X.T @ laplacian @ X` sums the outer products of the pairs' differences.
    laplacian = sparse.csr_array(csgraph.laplacian(pairs))
    camera_laplacian = (membership.T @ laplacian).tocsr()
    regularizer = np.eye(membership.shape[1], dtype=np.float32)
    normal_matrix = (camera_laplacian @ membership).toarray() + regularizer
    camera_offsets = np.linalg.solve(normal_matrix, camera_laplacian @ vectors)
    _add_camera_offsets(vectors, membership, -reliabilities * camera_offsets)
    _center_and_scale(vectors)
    normalize_rows(vectors)
    if not pairs.nnz:
        return 0.0

    directions, fractions = compute_principal_directions(vectors, laplacian, DIRECTION_COUNT)
    # A sample of isotropic noise also has a largest variance fraction (Marchenko and Pastur).
    # Shrinking starts above that fraction, and has its full strength at twice that fraction.
    pair_count = laplacian.trace() / (2 * laplacian.max())
    noise_fraction = (pair_count**-0.5 + vectors.shape[1] ** -0.5) ** 2
    strength = np.clip(fractions[0] / noise_fraction - 1, 0, 1)
    shrinkage = (1 - (1 + fractions / HALVING_FRACTION) ** (-strength / 2)).astype(np.float32)
    for chunk in _make_row_chunks(vectors):
        vectors[chunk] -= (vectors[chunk] @ directions * shrinkage) @ directions.T
    normalize_rows(vectors)
    return max(float(strength), float(reliabilities.max()))


def encode_cameras(cameras: Array | list[str]) -> Array:
    """Return camera codes from 0. An unknown camera or a sole camera is -1."""
    names, codes = np.unique(np.asarray(cameras).astype(str), return_inverse=True)
    if "" in names[:1]:
        codes = codes - 1
    return codes if codes.max(initial=0) > 0 else np.full(len(codes), -1)


def encode_viewpoints(cameras: Array) -> Array:
    """Return the codes `cameras`, with a unique negative code for each image without a camera."""
    return np.where(cameras < 0, -1 - np.arange(len(cameras)), cameras)


def compute_group_means(vectors: ConcatenatedFeatures, groups: Array) -> Array:
    """Return the (groups, D) float32 means of `vectors` by (N,) `groups`, minus a common center."""
    means = allocate_array((groups.max() + 1, vectors.dimension))
    means[:] = 0
    _add_to_rows(means, vectors, vectors.estimate_median(), groups, 1 / np.bincount(groups)[groups])
    return means


def normalize_rows(vectors: Array) -> None:
    """Scale each row to unit length, in place. A zero row stays zero."""
    vectors *= compute_reciprocals(compute_row_lengths(vectors)).astype(np.float32)[:, None]


def compute_principal_directions(
    vectors: Array, weights: sparse.csr_array, count: int
) -> tuple[Array, Array]:
    """Find the leading eigenvectors of `vectors.T @ weights @ vectors` by subspace iteration.

    Returns the (D, count) eigenvectors, and their eigenvalues as fractions of the trace.
    """
    width = min(count + 16, vectors.shape[1])
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], width), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(vectors.T @ (weights @ (vectors @ basis)))[0]
    projected = vectors @ basis
    variances, rotation = np.linalg.eigh(projected.T @ (weights @ projected))
    trace = sum(
        np.vdot(vectors[chunk], weights[chunk] @ vectors) for chunk in _make_row_chunks(vectors)
    )
    fractions = (variances[::-1] / max(float(trace), 1e-6)).clip(0, 1)
    return basis @ rotation[:, ::-1][:, :count], fractions[:count]


def find_mutual_neighbors(neighbor_rows: Array) -> sparse.csr_array:
    """Return the symmetric (N, N) matrix of the pairs that are in each other's neighbor lists.

    `neighbor_rows` is (N, k), nearest first and padded with -1. A pair's value is the reciprocal
    of the larger of its two ranks.
    """
    reciprocal_ranks = 1 / np.arange(1, neighbor_rows.shape[1] + 1, dtype=np.float32)
    neighbors = build_adjacency(neighbor_rows, reciprocal_ranks)
    return neighbors.minimum(neighbors.T).tocsr()


def _find_cross_camera_pairs(vectors: Array, cameras: Array) -> sparse.csr_array:
    """Return `find_mutual_neighbors` of each vector's nearest neighbors in other cameras."""
    features = ConcatenatedFeatures.from_array(vectors)
    metric = EmbeddingDistance(features, features, "cosine")
    neighbors = find_cross_group_neighbors(metric, PAIR_NEIGHBOR_COUNT, encode_viewpoints(cameras))
    return find_mutual_neighbors(neighbors.columns)


def _make_row_chunks(vectors: Array) -> list[slice]:
    return make_slices(len(vectors), max(VALUES_PER_CHUNK // vectors.shape[1], 1))


def _add_to_rows(
    out: Array, vectors: ConcatenatedFeatures, center: list[Array], rows: Array, weights: Array
) -> None:
    """Add `weights[i] * (vectors[i] - center)` to `out[rows[i]]`, for each i."""
    for chunk in make_slices(len(vectors), max(VALUES_PER_CHUNK // vectors.dimension, 1)):
        packed = np.empty((chunk.stop - chunk.start, vectors.dimension), np.float32)
        vectors.pack(chunk, center, packed)
        target_rows, codes = np.unique(rows[chunk], return_inverse=True)
        entries = (weights[chunk].astype(np.float32), (codes, np.arange(len(codes))))
        out[target_rows] += sparse.csr_array(entries) @ packed


def _build_camera_membership(cameras: Array) -> sparse.csr_array:
    """Return the one-hot (N, cameras) matrix of the largest cameras."""
    rows = np.flatnonzero(cameras >= 0)
    entries = (np.ones(len(rows), np.float32), (rows, cameras[rows]))
    membership = sparse.csr_array(entries, shape=(len(cameras), max(cameras.max() + 1, 1)))
    largest_cameras = np.argsort(-membership.sum(axis=0), kind="stable")[:MAX_CAMERA_COUNT]
    return membership[:, largest_cameras]


def _center_and_scale(vectors: Array) -> None:
    """Subtract the mean vector and scale to a mean length of 1, in place."""
    vectors -= vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    vectors /= np.float32(compute_row_lengths(vectors).mean() or 1)


def _add_camera_offsets(vectors: Array, membership: sparse.csr_array, offsets: Array) -> None:
    for chunk in _make_row_chunks(vectors):
        vectors[chunk] += membership[chunk] @ offsets.astype(np.float32, copy=False)


def _estimate_camera_means(vectors: Array, membership: sparse.csr_array) -> tuple[Array, Array]:
    """Return the (cameras, D) means, and their (cameras, 1) James-Stein shrinkage factors."""
    counts = membership.sum(axis=0).clip(min=1)[:, None]
    means = (membership.T @ vectors) / counts
    camera_count = len(means)
    between_squares = float((counts * means**2).sum())
    total_squares = (compute_row_lengths(vectors) ** 2).sum()
    within_variance = (total_squares - between_squares) / max(len(vectors) - camera_count, 1)
    between_variance = between_squares / max(camera_count - 1, 1)
    bias_variance = max(between_variance - within_variance, 0) / counts.mean()
    return means, bias_variance / np.maximum(bias_variance + within_variance / counts, 1e-12)
