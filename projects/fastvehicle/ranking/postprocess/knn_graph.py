"""The k-NN graph: Sinkhorn balancing, hubness correction, smoothing and cluster-size estimation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.knn import find_cross_group_neighbors
from fastvehicle.ranking.postprocess.k_reciprocal import build_adjacency
from fastvehicle.ranking.postprocess.whitening import (
    VALUES_PER_CHUNK,
    encode_viewpoints,
    find_mutual_neighbors,
    normalize_rows,
)
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

NEIGHBOR_COUNT = 96
BALANCED_NEIGHBOR_COUNT = 48
SINKHORN_STEPS = 50
# The temperature, as a fraction of the scale of the similarities' tail.
TEMPERATURE_FRACTION = 0.35
# The affinities would underflow at a lower temperature.
MIN_TEMPERATURE = 0.004

# The neighbor ranks between which the slope of the cosines is measured.
SLOPE_RANKS = np.array([1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, NEIGHBOR_COUNT])
# A cluster with more than this fraction of all images is a vehicle type, not an identity.
MAX_CLUSTER_FRACTION = 1 / 8
# The ratio of a step's slope to the adjacent slopes from which it is detected, and is unambiguous.
MIN_SLOPE_RATIO = 1.2
UNAMBIGUOUS_SLOPE_RATIO = 2.0
# The fraction of nearest neighbors that are mutual by chance is 0.5, or 0.62 for points in a plane.
# A larger fraction indicates pairs, and from 0.75 most images are in a pair.
CHANCE_MUTUAL_FRACTION = 0.62
PAIRED_MUTUAL_FRACTION = 0.75
MAX_SAMPLE_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class KnnGraph:
    """The (N, k) `rows` and `cosines` of each vector's nearest other vectors, nearest first."""

    rows: Array
    cosines: Array

    @classmethod
    def from_vectors(cls, vectors: Array, k: int = NEIGHBOR_COUNT) -> "KnnGraph":
        """Search all pairs of (N, D) `vectors`."""
        features = ConcatenatedFeatures.from_array(vectors)
        metric = EmbeddingDistance(features, features, "cosine")
        count = len(vectors)
        neighbors = find_cross_group_neighbors(metric, min(k, count - 1), np.arange(count))
        return cls(neighbors.columns.astype(np.int32), 1 - neighbors.distances / 2)

    @cached_property
    def temperature(self) -> float:
        """The difference in cosine that makes a match e times as likely."""
        return max(estimate_temperature(self.cosines), MIN_TEMPERATURE)

    @cached_property
    def _balanced_affinities(self) -> tuple[sparse.csr_array, Array]:
        """The affinities, and the Sinkhorn scales that make every row and column sum to 1."""
        rows = self.rows[:, :BALANCED_NEIGHBOR_COUNT]
        cosines = self.cosines[:, :BALANCED_NEIGHBOR_COUNT].astype(np.float64)
        affinities = build_adjacency(rows, np.exp((cosines - 1) / self.temperature))
        affinities = affinities.maximum(affinities.T).tocsr()
        scales = 1 / np.sqrt(affinities.sum(axis=1))
        for _ in range(SINKHORN_STEPS):
            scales = np.sqrt(scales) / np.sqrt(affinities @ scales)
        return affinities, scales

    def compute_hubness_penalties(self) -> Array:
        """Return (N,) offsets to squared distances under which all images are retrieved equally."""
        _, scales = self._balanced_affinities
        penalties = -2 * self.temperature * np.log(scales)
        return penalties - penalties.min()

    def smooth(self, vectors: Array) -> None:
        """Move each unit vector halfway to the weighted mean of its likely matches, in place.

        After balancing, a hub has the same total weight as any other image, and an image with an
        unambiguous match puts all of its weight on that match.
        """
        affinities, scales = self._balanced_affinities
        weights = affinities.multiply(scales[:, None]).multiply(scales).tocsr().astype(np.float32)
        weights.data[weights.data < 1e-3] = 0
        weights.eliminate_zeros()
        for columns in make_slices(vectors.shape[1], max(VALUES_PER_CHUNK // len(vectors), 16)):
            vectors[:, columns] += weights @ vectors[:, columns]
        normalize_rows(vectors)


def estimate_temperature(similarities: Array) -> float:
    """Return the difference in similarity that makes a match e times as likely.

    `similarities` is (N, k), nearest first. The result is proportional to the scale of their tail,
    which is the decrease in similarity that includes e times as many images.
    """
    last_rank = min(BALANCED_NEIGHBOR_COUNT, similarities.shape[1] - 1)
    if not last_rank:
        return 0.0
    first_rank = min(8, last_rank // 2)
    decrease = float(np.median(similarities[:, first_rank] - similarities[:, last_rank]))
    return TEMPERATURE_FRACTION * decrease / np.log((last_rank + 1) / (first_rank + 1))


def compute_mutual_fraction(graph: KnnGraph, cameras: Array) -> float:
    """Return the fraction of images whose nearest cross-camera neighbor is mutual."""
    views = encode_viewpoints(cameras)
    is_cross_camera = views[graph.rows] != views[:, None]
    nearest_rows = graph.rows[np.arange(len(cameras)), is_cross_camera.argmax(axis=1)]
    return find_mutual_neighbors(nearest_rows[:, None]).nnz / len(cameras)


def estimate_cluster_size(
    graph: KnnGraph, cameras: Array, min_slope_ratio: float = MIN_SLOPE_RATIO
) -> int:
    """Estimate the typical number of images per identity. Returns 1 if most images have no match.

    An image's cosines to other identities are nearly linear in the quantiles of a normal
    distribution. Its true matches come first, and end at the steepest step of the mean cosines.
    Only cross-camera neighbors are used, because consecutive frames of a camera are also similar.
    """
    mutual_fraction = compute_mutual_fraction(graph, cameras)
    if mutual_fraction > PAIRED_MUTUAL_FRACTION:
        return 2

    views = encode_viewpoints(cameras)
    sample = slice(None, None, -(-len(cameras) // MAX_SAMPLE_SIZE))
    is_cross_camera = views[graph.rows[sample]] != views[sample, None]
    neighbor_counts = is_cross_camera.sum(axis=1)
    _, view_codes = np.unique(views, return_inverse=True)
    candidate_count = len(views) - np.bincount(view_codes)[view_codes].mean()
    max_rank = min(np.median(neighbor_counts), max(candidate_count * MAX_CLUSTER_FRACTION, 3))
    ranks = SLOPE_RANKS[max_rank >= SLOPE_RANKS]
    if len(ranks) < 3:
        return 1

    has_all_ranks = neighbor_counts >= ranks[-1]
    order = np.argsort(~is_cross_camera[has_all_ranks], axis=1, kind="stable")
    cosines = np.take_along_axis(graph.cosines[sample][has_all_ranks], order[:, ranks - 1], 1)
    quantiles = special.ndtri((ranks - 0.375) / (candidate_count + 0.25))
    slopes = -np.diff(cosines.mean(axis=0)) / np.diff(quantiles)

    step = int(slopes.argmax())
    later_slopes = slopes[step + 1 :]
    min_slope = UNAMBIGUOUS_SLOPE_RATIO * slopes[0]
    if len(later_slopes):
        min_slope = min_slope_ratio * later_slopes.min()
    # Most images are not paired, so a step at rank 1 comes from a minority with one match each.
    if step == 0 or slopes[0] > MIN_SLOPE_RATIO * slopes[1] or slopes[step] <= min_slope:
        return 1
    # If there are pairs, a later step may only mark the end of their hard negatives.
    if mutual_fraction > CHANCE_MUTUAL_FRACTION:
        return 2
    match_count = int(np.sqrt(ranks[step] * ranks[step + 1]))
    return int(np.median(order[:, match_count - 1])) + 2
