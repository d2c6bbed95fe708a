"""Pairwise distance control (DC): rescore each query's shortlist by comparing feature maps."""

import numpy as np

from fastvehicle.ranking.distances import Distance, DistanceBlock
from fastvehicle.ranking.knn import select_smallest_columns
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel, map_parallel, partition_rows


class DCRescoredDistance(Distance):
    """Reorders the shortlist by a weighted sum of the standardized base and DC distances.

    The shortlist's base distances are reassigned in the new order, so it still precedes the rest.
    """

    def __init__(
        self,
        base: Distance,
        query_maps: Array,
        gallery_maps: Array,
        weight: float,
        shortlist_size: int,
    ) -> None:
        self.base = base
        self.shape = base.shape
        self.upper_bound = base.upper_bound
        self.query_maps = np.ascontiguousarray(query_maps, np.float32)
        self.gallery_maps = np.ascontiguousarray(gallery_maps, np.float32)
        self.weight = weight
        self.shortlist_size = min(shortlist_size, base.shape[1])

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        block = self.base.compute_block(rows, out)
        shortlist = select_smallest_columns(block.values, self.shortlist_size)
        query_rows = np.repeat(np.arange(rows.start, rows.stop), self.shortlist_size)
        base_distances = self.base.compute_exact(query_rows, shortlist.ravel())
        base_distances = base_distances.reshape(shortlist.shape)
        dc_distances = compute_dc_distances(self.query_maps[rows], self.gallery_maps, shortlist)
        base_term = (1 - self.weight) * _standardize_rows(base_distances)
        dc_term = self.weight * _standardize_rows(dc_distances.astype(np.float64) ** 2)
        order = np.lexsort((shortlist, base_term + dc_term))

        self._first_row = rows.start
        self._shortlist = np.take_along_axis(shortlist, order, 1)
        # Tiny offsets preserve the new order where the reassigned distances tie.
        offsets = 1e-14 * self.upper_bound * np.arange(self.shortlist_size, 0, -1)
        self._shortlist_distances = np.sort(base_distances, axis=1) - offsets
        np.put_along_axis(block.values, self._shortlist, self._shortlist_distances, axis=1)
        return block

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        distances = self.base.compute_exact(rows, columns)
        block_rows = rows - self._first_row
        pairs, ranks = np.nonzero(self._shortlist[block_rows] == columns[:, None])
        distances[pairs] = self._shortlist_distances[block_rows[pairs], ranks]
        return distances


def compute_dc_distances(query_maps: Array, gallery_maps: Array, shortlist: Array) -> Array:
    """Return the mean of DC's similarity and difference values for the (Q, K) rows `shortlist`.

    Maps are (N, H, W, C). In each 3 x 3 window of stride 2, per channel, similarity selects the
    smallest |A - B| and difference the largest. Each value is the norm of its selected entries.
    """
    out = np.empty(shortlist.shape, np.float32)

    def compare_chunk(chunk: slice) -> None:
        _compare_maps(query_maps[chunk], gallery_maps, shortlist[chunk], out[chunk])

    map_parallel(compare_chunk, partition_rows(len(out), 32))
    return out


def _standardize_rows(values: Array) -> Array:
    """Scale each row to a standard deviation of 1."""
    return values / np.maximum(values.std(axis=1, keepdims=True), 1e-30)


@jit_kernel
def _compare_maps(query_maps: Array, gallery_maps: Array, shortlist: Array, out: Array) -> None:
    height, width, channels = query_maps.shape[1:]
    minima = np.empty(width * channels, np.float32)
    maxima = np.empty(width * channels, np.float32)
    for row in range(len(query_maps)):
        a = query_maps[row].reshape(height, width * channels)
        for rank in range(shortlist.shape[1]):
            b = gallery_maps[shortlist[row, rank]].reshape(height, width * channels)
            similarity = np.float32(0)
            difference = np.float32(0)
            for y in range(0, height - 2, 2):
                # Reduce over the window's three rows, then over its three columns.
                a0, a1, a2 = a[y], a[y + 1], a[y + 2]
                b0, b1, b2 = b[y], b[y + 1], b[y + 2]
                for k in range(len(minima)):
                    d0 = abs(a0[k] - b0[k])
                    d1 = abs(a1[k] - b1[k])
                    d2 = abs(a2[k] - b2[k])
                    minima[k] = min(d0, d1, d2)
                    maxima[k] = max(d0, d1, d2)
                for x in range(0, (width - 2) * channels, 2 * channels):
                    min0, min1, min2 = (
                        minima[x:],
                        minima[x + channels :],
                        minima[x + 2 * channels :],
                    )
                    max0, max1, max2 = (
                        maxima[x:],
                        maxima[x + channels :],
                        maxima[x + 2 * channels :],
                    )
                    for k in range(channels):
                        window_min = min(min0[k], min1[k], min2[k])
                        window_max = max(max0[k], max1[k], max2[k])
                        similarity += window_min * window_min
                        difference += window_max * window_max
            out[row, rank] = (np.sqrt(similarity) + np.sqrt(difference)) / 2
