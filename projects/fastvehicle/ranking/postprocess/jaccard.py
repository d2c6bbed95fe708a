"""The Jaccard distance between sparse encodings of neighborhoods, mixed with a base metric."""

import numpy as np
from scipy import sparse

from fastvehicle.ranking.distances import (
    VALUE_TOLERANCE,
    Distance,
    DistanceBlock,
    EmbeddingDistance,
)
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel, map_parallel, partition_rows

# The `indptr`, `indices` and `data` of a CSR matrix.
CsrArrays = tuple[Array, Array, Array]


class JaccardDistance(Distance):
    """`(1 - mix) * Jaccard distance + scales[query] * base distance`.

    The rows of `query` and `gallery` are encodings whose weights each sum to one.
    """

    upper_bound = 2.0

    def __init__(
        self,
        base: EmbeddingDistance,
        query: sparse.csr_array,
        gallery: sparse.csr_array,
        mix: float,
        scales: Array,
    ) -> None:
        self.base = base
        self.shape = base.shape
        self.mix = mix
        self.scales = scales
        self.query_encoding = _get_csr_arrays(query)
        self.inverted_index = _get_csr_arrays(gallery.T.tocsr())
        self._gallery_encoding = _get_csr_arrays(gallery)
        self._image_count = gallery.shape[1]

    def get_base_metric(self) -> EmbeddingDistance | None:
        return self.base.get_base_metric()

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        block = self.base.compute_block(rows, out)

        def blend_chunk(chunk: slice) -> None:
            _blend_jaccard(
                block.values[chunk],
                rows.start + chunk.start,
                self.scales,
                1 - self.mix,
                self.query_encoding,
                self.inverted_index,
            )

        map_parallel(blend_chunk, partition_rows(len(block.values), 64))
        return DistanceBlock(block.values, block.tolerance * self.scales[rows] + VALUE_TOLERANCE)

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        overlaps = _compute_overlaps(
            rows, columns, self.query_encoding, self._gallery_encoding, self._image_count
        )
        jaccard = 1 - overlaps / (2 - overlaps)
        return (1 - self.mix) * jaccard + self.scales[rows] * self.base.compute_exact(rows, columns)


def _get_csr_arrays(matrix: sparse.csr_array) -> CsrArrays:
    matrix.sort_indices()
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data


@jit_kernel
def _blend_jaccard(
    values: Array,
    first_row: int,
    scales: Array,
    jaccard_weight: float,
    query_encoding: CsrArrays,
    inverted_index: CsrArrays,
) -> None:
    """Scale the base distances `values` and add the weighted Jaccard distances, in place."""
    query_starts, query_neighbors, query_weights = query_encoding
    index_starts, index_columns, index_weights = inverted_index
    overlaps = np.zeros(values.shape[1])
    for block_row in range(len(values)):
        row = first_row + block_row
        for entry in range(query_starts[row], query_starts[row + 1]):
            neighbor = query_neighbors[entry]
            weight = query_weights[entry]
            for posting in range(index_starts[neighbor], index_starts[neighbor + 1]):
                overlaps[index_columns[posting]] += min(weight, index_weights[posting])
        for column in range(len(overlaps)):
            jaccard = 1 - overlaps[column] / (2 - overlaps[column])
            values[block_row, column] = (
                jaccard_weight * jaccard + scales[row] * values[block_row, column]
            )
            overlaps[column] = 0.0


@jit_kernel
def _compute_overlaps(
    rows: Array,
    columns: Array,
    query_encoding: CsrArrays,
    gallery_encoding: CsrArrays,
    image_count: int,
) -> Array:
    """Return the sum of the elementwise minimum of each pair's two encodings."""
    query_starts, query_neighbors, query_weights = query_encoding
    gallery_starts, gallery_neighbors, gallery_weights = gallery_encoding
    overlaps = np.zeros(len(rows))
    dense_query = np.zeros(image_count)
    current_row = 0
    for pair in range(len(rows)):
        if pair == 0 or rows[pair] != current_row:
            for entry in range(query_starts[current_row], query_starts[current_row + 1]):
                dense_query[query_neighbors[entry]] = 0.0
            current_row = rows[pair]
            for entry in range(query_starts[current_row], query_starts[current_row + 1]):
                dense_query[query_neighbors[entry]] = query_weights[entry]
        for entry in range(gallery_starts[columns[pair]], gallery_starts[columns[pair] + 1]):
            overlaps[pair] += min(dense_query[gallery_neighbors[entry]], gallery_weights[entry])
    return overlaps
