"""Nearest-neighbor search: top-k lists of queries, and all-pairs neighbors of a set of vectors."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fastvehicle.ranking.distances import (
    VALUE_TOLERANCE,
    Distance,
    DistanceBlock,
    EmbeddingDistance,
    MinTrackDistance,
)
from fastvehicle.ranking.kernels.dispatch import Dispatcher
from fastvehicle.ranking.kernels.interface import Backend, NeighborSearch
from fastvehicle.ranking.kernels.top_k import TopK
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import TASK_VALUES, map_parallel, partition_rows

# The float32 search returns this many more neighbors than requested, and float64 orders them.
EXTRA_CANDIDATE_COUNT = 3


@dataclass(frozen=True)
class Neighbors:
    """(N, k) `rows` and `distances`, nearest first, and each vector's (N,) `farthest` distance."""

    rows: np.ndarray
    distances: np.ndarray
    farthest: np.ndarray


def find_top_k(distance: Distance, k: int, skipped_columns: Array) -> tuple[Array, Array, Array]:
    """Find each query's `k` nearest gallery entries, in the order that scoring ranks them.

    Query q skips column `skipped_columns[q]`, unless that is -1.

    Returns:
        (queries, k) columns, float64 distances and gallery image rows, padded with -1 and NaN. The
        image rows equal the columns, except for tracks that are ranked by their nearest image.
    """
    image_distance = distance.base if isinstance(distance, MinTrackDistance) else distance
    image_count = image_distance.shape[1]
    shape = (distance.shape[0], min(k, distance.shape[1]))
    outputs = (np.full(shape, -1), np.full(shape, np.nan), np.full(shape, -1))

    def fill_lists(backend: Backend) -> None:
        for rows in backend.split_queries(shape[0], image_count):
            block = backend.compute_block(distance, rows)
            fill_chunk = partial(
                _fill_top_k, backend, distance, block, rows.start, skipped_columns[rows], outputs
            )
            # Threads on every backend, because the listed distances are computed on the host.
            chunks = partition_rows(len(block.values), min(TASK_VALUES // image_count, 256))
            map_parallel(fill_chunk, chunks)
            del block, fill_chunk  # Free this block before the next is allocated.

    Dispatcher([distance]).run_job(fill_lists)
    return outputs


def find_neighbors(metric: EmbeddingDistance, k: int) -> Neighbors:
    """Find each vector's `k` nearest by float64 distance, including the vector itself.

    `metric` must have the same vectors on both sides.
    """
    vector_count = metric.shape[0]
    search = _search_all_pairs(metric, min(k + EXTRA_CANDIDATE_COUNT, vector_count))
    candidates = search.nearest.columns
    queries = np.repeat(np.arange(vector_count), candidates.shape[1])
    distances = compute_exact_distances(metric, queries, candidates.ravel())
    distances = distances.reshape(candidates.shape)
    order = np.lexsort((candidates, distances))[:, :k]
    rows = np.take_along_axis(candidates, order, 1)
    distances = np.take_along_axis(distances, order, 1)
    if candidates.shape[1] < vector_count:
        # If the last candidate is a near tie of the k-th, vectors beyond it may be too.
        kth_distances = search.nearest.distances[:, k - 1]
        last_distances = search.nearest.distances[:, -1]
        tolerances = 2 * (search.tolerance + VALUE_TOLERANCE * np.abs(kth_distances))
        ambiguous_rows = np.flatnonzero(last_distances - kth_distances < tolerances)
        if len(ambiguous_rows):
            skipped_columns = np.full(len(ambiguous_rows), -1)
            rows[ambiguous_rows], distances[ambiguous_rows], _ = find_top_k(
                metric.select_queries(ambiguous_rows), k, skipped_columns
            )
    farthest = compute_exact_distances(metric, np.arange(vector_count), search.farthest)
    return Neighbors(rows, distances, farthest)


def find_cross_group_neighbors(metric: EmbeddingDistance, k: int, groups: np.ndarray) -> TopK:
    """Find each vector's `k` nearest in other `groups`, by float32 distance only."""
    return _search_all_pairs(metric, k, groups).nearest


def select_smallest_columns(values: Array, k: int) -> Array:
    """Return the (rows, k) columns of the smallest `values` of a host block, in ascending order."""
    return TopK(len(values), k).update_rows(values).columns


def compute_exact_distances(
    metric: EmbeddingDistance, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return `metric.compute_exact(rows, columns)`, computed on all cores."""

    def compute_chunk(chunk: slice) -> Array:
        return metric.compute_exact(rows[chunk], columns[chunk])

    results = map_parallel(compute_chunk, partition_rows(len(rows), 20_000))
    return np.concatenate([np.empty(0), *results])


def _fill_top_k(
    backend: Backend,
    distance: Distance,
    block: DistanceBlock,
    first_query: int,
    skipped_columns: Array,
    outputs: tuple[Array, ...],
    chunk: slice,
) -> None:
    """Write the lists of the rows `chunk` of `block` to the `outputs` of `find_top_k`."""
    k = outputs[0].shape[1]
    chunk_block = DistanceBlock(block.values[chunk], block.tolerance[chunk])
    rows, columns = backend.select_candidates(chunk_block, k, skipped_columns[chunk])
    queries = first_query + chunk.start + rows
    if isinstance(distance, MinTrackDistance):
        distances, image_rows = distance.find_nearest_images(queries, columns)
    else:
        distances = distance.compute_exact(queries, columns)
        image_rows = columns
    order = np.lexsort((columns, distances, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    keep_mask = ranks < k
    for output, values in zip(outputs, (columns, distances, image_rows)):
        output[queries[keep_mask], ranks[keep_mask]] = values[order[keep_mask]]


def _search_all_pairs(
    metric: EmbeddingDistance, k: int, groups: np.ndarray | None = None
) -> NeighborSearch:
    return Dispatcher([metric]).run_job(lambda backend: backend.search_neighbors(metric, k, groups))
