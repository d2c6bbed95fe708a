"""k-reciprocal re-ranking (Zhong et al., CVPR 2017) on sparse matrices."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fastvehicle.ranking.distances import Distance, EmbeddingDistance
from fastvehicle.ranking.knn import compute_exact_distances, find_neighbors
from fastvehicle.ranking.options import Rerank
from fastvehicle.ranking.postprocess.jaccard import JaccardDistance
from fastvehicle.utils.errors import ScoringError
from fastvehicle.utils.memory import Array

# An all-pairs search of more images would take many hours.
MAX_IMAGES = 2_000_000
# The float64 cosine distance between identical vectors is below this, but is not always zero.
COSINE_ROUNDING = 1e-13


@dataclass(frozen=True)
class NeighborPool:
    """The candidate neighbors, on both sides of `metric`, with their query and gallery rows."""

    metric: EmbeddingDistance
    query_rows: Array
    gallery_rows: Array

    @classmethod
    def from_distance(cls, base: EmbeddingDistance) -> "NeighborPool":
        """Pool the queries and then the gallery, as the published algorithm does."""
        check_image_count(base)
        vectors = base.query.concatenate(base.gallery)
        query_rows, gallery_rows = np.split(np.arange(len(vectors)), [base.shape[0]])
        return cls(EmbeddingDistance(vectors, vectors, base.metric), query_rows, gallery_rows)


def rerank_k_reciprocal(
    base: EmbeddingDistance, settings: Rerank, pool: NeighborPool | None = None
) -> JaccardDistance:
    """Return `(1 - lambda) * Jaccard distance + lambda * distance / the query's largest distance`.

    Equal to fast-reid's `evaluation/rerank.py` on Euclidean distances, in memory that is linear
    rather than quadratic in the number of images.
    """
    pool = pool or NeighborPool.from_distance(base)
    metric = pool.metric
    neighbors = find_neighbors(metric, max(settings.k1 + 1, settings.k2))
    min_farthest = COSINE_ROUNDING if metric.metric == "cosine" else 0.0
    farthest = np.where(neighbors.farthest > min_farthest, neighbors.farthest, 1)

    sets = _build_expanded_sets(neighbors.rows, settings.k1)
    rows = np.repeat(np.arange(metric.shape[0]), np.diff(sets.indptr))
    distances = compute_exact_distances(metric, rows, sets.indices.astype(np.int64))
    weights = np.exp(-distances / farthest[rows])
    weights /= np.bincount(rows, weights)[rows]
    encodings = sparse.csr_array((weights, sets.indices, sets.indptr), shape=sets.shape)
    if settings.k2 > 1:
        local_neighbors = neighbors.rows[:, : settings.k2]
        encodings = build_adjacency(local_neighbors, 1 / local_neighbors.shape[1]) @ encodings
    mix = settings.lambda_value
    scales = mix / farthest[pool.query_rows]
    return JaccardDistance(
        base, encodings[pool.query_rows], encodings[pool.gallery_rows], mix, scales
    )


def check_image_count(base: Distance) -> None:
    """Raise ScoringError if the queries and the gallery have more than MAX_IMAGES images."""
    image_count = sum(base.shape)
    if image_count > MAX_IMAGES:
        raise ScoringError(f"Re-ranking takes at most {MAX_IMAGES:,} images, got {image_count:,}.")


def build_adjacency(neighbor_rows: Array, values: Array | float = 1.0) -> sparse.csr_array:
    """Return the (N, N) adjacency matrix of (N, k) `neighbor_rows`, which are padded with -1."""
    is_valid = neighbor_rows >= 0
    data = np.broadcast_to(values, neighbor_rows.shape)[is_valid]
    indices = neighbor_rows[is_valid].astype(np.int32)
    indptr = np.r_[0, np.cumsum(is_valid.sum(axis=1))].astype(np.int32)
    return sparse.csr_array((data, indices, indptr), shape=(len(neighbor_rows), len(neighbor_rows)))


def _build_expanded_sets(neighbor_rows: Array, k1: int) -> sparse.csr_array:
    """Extend each k-reciprocal set by its elements' half-size sets that overlap it by over 2/3."""
    sets = _build_reciprocal_sets(neighbor_rows, k1)
    half_sets = _build_reciprocal_sets(neighbor_rows, round(k1 / 2))
    overlaps = sets.multiply(sets @ half_sets.T).tocsr()
    is_accepted = overlaps.data > 2 / 3 * np.diff(half_sets.indptr)[overlaps.indices]
    overlaps.data = is_accepted.astype(np.float64)
    overlaps.eliminate_zeros()
    return (sets + overlaps @ half_sets).tocsr()


def _build_reciprocal_sets(neighbor_rows: Array, k: int) -> sparse.csr_array:
    adjacency = build_adjacency(neighbor_rows[:, : k + 1])
    return adjacency.multiply(adjacency.T).tocsr()
