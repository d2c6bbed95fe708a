"""The CPU backend: NumPy products and Numba kernels, with one thread per core."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from fastvehicle.ranking.distances import (
    LENGTH_TOLERANCE,
    VALUE_TOLERANCE,
    Distance,
    DistanceBlock,
    EmbeddingDistance,
)
from fastvehicle.ranking.kernels import mixing
from fastvehicle.ranking.kernels.counting import ExactDistanceFunction, rank_matches
from fastvehicle.ranking.kernels.interface import (
    Backend,
    Mixtures,
    NeighborSearch,
    PositionMoments,
    RankedBlock,
)
from fastvehicle.ranking.kernels.top_k import TopK
from fastvehicle.ranking.protocol import GroundTruth, SameIdentityPairs
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import (
    jit_kernel,
    make_even_slices,
    make_query_blocks,
    map_parallel,
    partition_rows,
    shift_slice,
)
from fastvehicle.utils.parallel import get_core_count

TILE_SIZE = 1536
# Up to this `top`, insertion into a sorted list is faster than partitioning each row.
MAX_INSERTION_TOP = 128
_IGNORED_SORT_KEY = 0x7FFFFFFF << 32  # Greater than the sort key of any distance.


class CpuBackend(Backend):
    """Blocks are float32 NumPy arrays."""

    def split_queries(self, query_count: int, gallery_size: int, copies: int = 1) -> list[slice]:
        return make_query_blocks(query_count, gallery_size, copies)

    def map_rows[R](
        self, function: Callable[[slice], R], rows: slice, row_size: int, thread_rows: int
    ) -> list[R]:
        tasks = partition_rows(rows.stop - rows.start, thread_rows)
        return map_parallel(function, [shift_slice(task, rows.start) for task in tasks])

    def compute_block(self, distance: Distance, rows: slice) -> DistanceBlock:
        return distance.compute_block(rows)

    def stack_blocks(self, distances: Sequence[Distance], rows: slice) -> DistanceBlock:
        shape = (len(distances), rows.stop - rows.start, distances[0].shape[1])
        stacked = DistanceBlock(np.empty(shape, np.float32), np.empty(shape[:2]))
        for index, distance in enumerate(distances):
            out = stacked.values[index]
            block = distance.compute_block(rows, out)
            if block.values is not out:
                out[:] = block.values
            stacked.tolerance[index] = block.tolerance
        return stacked

    def rank_block(
        self,
        block: DistanceBlock,
        pairs: SameIdentityPairs,
        compute_exact: ExactDistanceFunction | None,
        preview_count: int = 0,
    ) -> RankedBlock:
        matches, ranks = rank_matches(block, pairs, compute_exact)
        nearest = TopK(len(block.values), preview_count)
        if preview_count:
            nearest.update_rows(block.values)
        return RankedBlock(matches, ranks, nearest.columns)

    def rank_mixtures(
        self,
        blocks: DistanceBlock,
        first_row: int,
        rows: slice,
        ground_truth: GroundTruth,
        mixtures: Mixtures,
    ) -> list[RankedBlock]:
        row_count = rows.stop - rows.start
        no_negatives = np.empty((row_count, 0), np.int64)
        if mixtures.has_few_matches and not mixtures.metrics:
            offset = rows.start - first_row
            results = mixing.rank_mixtures(
                blocks.values,
                offset,
                mixtures.weights,
                ground_truth.get_pairs(rows),
                mixtures.excluded,
            )
            return [RankedBlock(matches, ranks, no_negatives) for matches, ranks in results]
        # The mixed distances of a few queries stay in the CPU cache until they are ranked.
        chunks = [
            _rank_mixed_chunk(
                blocks, first_row, shift_slice(chunk, rows.start), ground_truth, mixtures
            )
            for chunk in make_even_slices(row_count, (1 << 18) // blocks.values.shape[2])
        ]
        rankings = []
        for candidate_chunks in zip(*chunks):
            matches, ranks = map(np.concatenate, zip(*candidate_chunks))
            rankings.append(RankedBlock(matches, ranks, no_negatives))
        return rankings

    def select_candidates(
        self, block: DistanceBlock, top: int, skipped_columns: Array
    ) -> tuple[Array, Array]:
        values = block.values
        skipping_rows = np.flatnonzero(skipped_columns >= 0)
        values[skipping_rows, skipped_columns[skipping_rows]] = np.inf
        if top <= MAX_INSERTION_TOP:
            kth_distances = TopK(len(values), top).update_rows(values).distances[:, -1]
        else:
            kth_distances = np.partition(values, top - 1)[:, top - 1]
        limits = kth_distances + 2 * (block.tolerance + VALUE_TOLERANCE * np.abs(kth_distances))
        limits = np.minimum(limits, np.finfo(np.float32).max).astype(np.float32)
        return np.divmod(np.flatnonzero(values <= limits[:, None]), values.shape[1])

    def search_neighbors(
        self, metric: EmbeddingDistance, k: int, groups: Array | None
    ) -> NeighborSearch:
        vector_count = metric.shape[0]
        search = NeighborSearch.allocate(vector_count, k)
        nearest = search.nearest
        max_distances = np.full(vector_count, -np.inf, np.float32)
        farthest = np.zeros(vector_count, np.int32)
        tile_multiple = 2 * get_core_count() if vector_count > TILE_SIZE else 1
        tiles = make_even_slices(vector_count, TILE_SIZE, tile_multiple)
        locks = [threading.Lock() for _ in tiles]

        def process_tile_row(i: int) -> None:
            rows = tiles[i]
            row_count = rows.stop - rows.start
            packed_rows = np.empty((row_count, metric.query.dimension), np.float32)
            squared_norms = metric.pack(0, rows, packed_rows)
            search.tolerance[rows] = LENGTH_TOLERANCE * squared_norms
            buffer = np.empty(row_count * (tiles[0].stop - tiles[0].start), np.float32)
            # The matrix is symmetric: each task computes half of its tiles, and reduces both axes.
            for step in range(len(tiles) // 2 + 1):
                j = (i + step) % len(tiles)
                if 2 * step == len(tiles) and i > j:
                    continue
                columns = tiles[j]
                values = buffer[: row_count * (columns.stop - columns.start)].reshape(row_count, -1)
                metric.compute_tile(packed_rows, squared_norms, columns, values)
                if groups is not None:
                    _exclude_same_group(values, groups[rows], groups[columns])
                with locks[i]:
                    nearest.update_rows(values, rows.start, columns.start)
                    if groups is None:
                        _update_row_maxima(
                            values, columns.start, max_distances[rows], farthest[rows]
                        )
                if i == j:
                    continue
                with locks[j]:
                    nearest.update_transposed(values, columns.start, rows.start)
                    if groups is None:
                        _update_column_maxima(
                            values, rows.start, max_distances[columns], farthest[columns]
                        )

        map_parallel(process_tile_row, range(len(tiles)))
        search.farthest[:] = farthest
        return search

    def sum_positions(self, values: Array, pairs: SameIdentityPairs) -> PositionMoments:
        member_count, query_count, gallery_size = values.shape
        products = np.empty((query_count, member_count, member_count))
        moments = PositionMoments(products, np.empty_like(products), np.empty(products.shape[:2]))
        keys = np.empty((member_count, gallery_size), np.int64)
        positions = np.empty((member_count, gallery_size))
        starts = np.searchsorted(pairs.rows, np.arange(query_count + 1)).tolist()
        for row in range(query_count):
            columns = pairs.columns[starts[row] : starts[row + 1]]
            is_match = pairs.is_match[starts[row] : starts[row + 1]]
            ignored = columns[~is_match]
            for member in range(member_count):
                _make_sort_keys(values[member, row].view(np.int32), keys[member])
            keys[:, ignored] = _IGNORED_SORT_KEY | ignored
            keys.sort(axis=1)
            _scatter_positions(keys, gallery_size - len(ignored), positions)
            match_positions = positions[:, columns[is_match]]
            moments.products[row] = positions @ positions.T
            moments.match_products[row] = match_positions @ match_positions.T
            moments.match_totals[row] = match_positions.sum(axis=1)
        return moments


CPU = CpuBackend()


def _rank_mixed_chunk(
    blocks: DistanceBlock,
    first_row: int,
    rows: slice,
    ground_truth: GroundTruth,
    mixtures: Mixtures,
) -> list[tuple[Array, Array]]:
    """Return each candidate's (matches, ranks) for the queries `rows`."""
    block_rows = shift_slice(rows, -first_row)
    values = blocks.values[:, block_rows]
    mixed = mixtures.weights.astype(np.float32) @ values.reshape(len(values), -1)
    mixed = mixed.reshape(-1, *values.shape[1:])
    tolerances = mixtures.weights @ blocks.tolerance[:, block_rows]
    pairs = ground_truth.get_pairs(rows)
    return [
        rank_matches(
            DistanceBlock(mixed[index], tolerances[index]),
            pairs,
            mixtures.build_exact(index, rows.start),
        )
        for index in range(len(mixed))
    ]


def _update_row_maxima(
    values: Array, first_column: int, max_distances: Array, indices: Array
) -> None:
    columns = values.argmax(axis=1)
    maxima = values[np.arange(len(values)), columns]
    is_larger = maxima > max_distances
    max_distances[is_larger] = maxima[is_larger]
    indices[is_larger] = first_column + columns[is_larger]


@jit_kernel
def _update_column_maxima(
    values: Array, first_row: int, max_distances: Array, indices: Array
) -> None:
    for row in range(len(values)):
        row_values = values[row]
        index = np.int32(first_row + row)
        for column in range(len(max_distances)):
            is_larger = row_values[column] > max_distances[column]
            indices[column] = index if is_larger else indices[column]
            max_distances[column] = row_values[column] if is_larger else max_distances[column]


@jit_kernel
def _exclude_same_group(values: Array, row_groups: Array, column_groups: Array) -> None:
    for row in range(len(row_groups)):
        for column in range(len(column_groups)):
            if row_groups[row] == column_groups[column]:
                values[row, column] = np.inf


@jit_kernel
def _make_sort_keys(bits: Array, out: Array) -> None:
    """Pack (distance, column) into int64 keys, so that NumPy's vectorized sort is stable.

    `bits` is the int32 view of float32 distances. Non-negative floats order as their bits do, and
    negative rounding errors are clamped to zero.
    """
    for column in range(len(bits)):
        out[column] = (np.int64(max(bits[column], 0)) << 32) | column


@jit_kernel
def _scatter_positions(keys: Array, valid_count: int, out: Array) -> None:
    """Write each image's 0-based position in the sorted (members, gallery) `keys` to `out`.

    Ignored images sort after the first `valid_count`. They get 0, and so contribute to no sum.
    """
    for member in range(len(keys)):
        for position in range(keys.shape[1]):
            column = np.uint32(keys[member, position])
            out[member, column] = position if position < valid_count else 0
