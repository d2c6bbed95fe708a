"""Query expansion and camera mean subtraction. Both use statistics of the test images."""

import numpy as np

from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.knn import find_neighbors
from fastvehicle.ranking.options import QueryExpansionConfig
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import ScoringError
from fastvehicle.utils.memory import allocate_array
from fastvehicle.utils.numba_jit import jit_kernel, map_parallel, partition_rows

# A camera's mean is shrunk as if it had this many more images at the overall mean. Otherwise the
# feature of a camera's only image would become zero.
PRIOR_IMAGE_COUNT = 5


def subtract_camera_means(vectors: ConcatenatedFeatures, cameras: np.ndarray) -> np.ndarray:
    """Return (N, D) float32 features minus the mean feature of their camera."""
    names, codes = np.unique(cameras, return_inverse=True)
    if len(names) < 2:
        raise ScoringError(
            f"Camera centering needs images from two cameras or more, got {len(names)}."
        )
    features = vectors.to_dense()
    features -= features.mean(axis=0, dtype=np.float64)
    for code in range(len(names)):
        camera_mask = codes == code
        total = features[camera_mask].sum(axis=0, dtype=np.float64)
        features[camera_mask] -= total / (camera_mask.sum() + PRIOR_IMAGE_COUNT)
    return features


def expand_queries(vectors: ConcatenatedFeatures, settings: QueryExpansionConfig) -> np.ndarray:
    """Replace each vector by the mean of its neighbors, weighted by `cosine ** settings.alpha`."""
    features = vectors.to_dense()
    for _ in range(settings.times):
        current = ConcatenatedFeatures.from_array(features)
        neighbors = find_neighbors(EmbeddingDistance(current, current, "cosine"), settings.k)
        cosines = 1 - neighbors.distances / 2
        if settings.alpha != int(settings.alpha):  # Negative numbers have no fractional powers.
            cosines = cosines.clip(min=0)
        weights = cosines**settings.alpha / neighbors.rows.shape[1]
        features = _sum_neighbors(features, neighbors.rows, weights)
    return features


def _sum_neighbors(features: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (N, D) weighted sums of `features[rows]`, for (N, k) `rows` and `weights`."""
    out = allocate_array(features.shape)

    def sum_chunk(chunk: slice) -> None:
        _sum_weighted_rows(features, rows[chunk], weights[chunk], out[chunk])

    map_parallel(sum_chunk, partition_rows(len(out), 4096))
    return out


@jit_kernel
def _sum_weighted_rows(
    features: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        out[row] = 0
        for k in range(rows.shape[1]):
            source = features[rows[row, k]]
            weight = np.float32(weights[row, k])
            for column in range(len(source)):
                out[row, column] += weight * source[column]
