"""Query-to-gallery distances: float32 blocks for speed, and float64 values for single pairs.

The distance to a track is that to its nearest image, or that to its mean feature.
"""

import threading
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass

import numpy as np

from fastvehicle.ranking.features import Tracks
from fastvehicle.ranking.vectors import ConcatenatedFeatures, WeightedFeatures, compute_row_lengths
from fastvehicle.utils.memory import Array, allocate_array
from fastvehicle.utils.numba_jit import jit_kernel, map_parallel, partition_rows, shift_slice
from fastvehicle.utils.parallel import get_core_count

# Bounds on the float32 error between two distances, as fractions of the centered query's squared
# length and of the distance. Both are several times the rounding error of a blocked matrix product.
LENGTH_TOLERANCE = 2.0**-18
VALUE_TOLERANCE = 2.0**-21
TILE_BYTES = 24 << 20
MIN_TILE = 1024
MAX_TILE = 3072
# The query or gallery side of a list of pairs: features, their scales, and the row of each pair.
PairOperand = tuple[Array, Array, Array]


@dataclass(frozen=True)
class DistanceBlock:
    """(queries, gallery) float32 distances.

    Two values in a row that differ by less than `tolerance[row] + VALUE_TOLERANCE * value` may be
    in the wrong order. The torch backend's `values` are a tensor, which may be float64.
    """

    values: Array
    tolerance: Array


class Distance(ABC):
    """A lazily computed (queries, gallery) matrix. `upper_bound` exceeds every value in it."""

    shape: tuple[int, int]
    upper_bound: float

    @abstractmethod
    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        """Return the distances from the queries `rows` to the gallery, in `out` if provided."""

    @abstractmethod
    def compute_exact(self, rows: Array, columns: Array) -> Array:
        """Return the float64 distances of pairs whose queries are in the latest block."""

    def convert_units(self, distances: Array) -> Array:
        """Convert exact distances to the unit that is reported to users, preserving their order."""
        return distances

    def get_base_metric(self) -> "EmbeddingDistance | None":
        """Return the metric under this distance, or None if a stage runs only on the CPU."""
        return None


class EmbeddingDistance(Distance):
    """Squared Euclidean distance between fused vectors, which "cosine" scales to unit length."""

    def __init__(
        self, query: ConcatenatedFeatures, gallery: ConcatenatedFeatures, metric: str
    ) -> None:
        self.metric = metric
        self.gallery = gallery.normalize() if metric == "cosine" else gallery
        if query is gallery:
            self.query = self.gallery
        else:
            self.query = query.normalize() if metric == "cosine" else query
        self.shape = (len(query), len(gallery))
        self._lengths = (self.query.lengths, self.gallery.lengths)
        max_distance = float(sum(lengths.max() for lengths in self._lengths))
        self.upper_bound = 1.01 * max_distance**2 + 1e-9
        # Float32 products lose the differences between vectors far from the origin.
        self.center = self.gallery.estimate_median()
        self._buffers = threading.local()

    def get_base_metric(self) -> "EmbeddingDistance":
        return self

    def select_queries(self, rows: Array) -> "EmbeddingDistance":
        """Return this metric with only the queries `rows`. Their exact distances are unchanged."""
        selected = copy(self)
        selected.query = self.query.take(rows)
        selected.shape = (len(rows), self.shape[1])
        selected._lengths = (self._lengths[0][rows], self._lengths[1])
        return selected

    def pack(self, side: int, rows: slice, out: Array) -> Array:
        """Center query (`side` 0) or gallery (1) rows into `out`. Returns their squared lengths."""
        vectors = self.query if side == 0 else self.gallery
        squared_lengths = vectors.pack(rows, self.center, out)
        if self.metric == "cosine":
            # A zero vector is treated as orthogonal to every vector.
            squared_lengths += self._lengths[side][rows] == 0
        return squared_lengths.astype(np.float32)

    def compute_tile(
        self, packed_queries: Array, query_squares: Array, columns: slice, out: Array
    ) -> None:
        """Fill `out` with the distances from the output of `pack` to the gallery rows `columns`."""
        width = columns.stop - columns.start
        if len(getattr(self._buffers, "gallery", ())) < width:
            self._buffers.gallery = np.empty((width, packed_queries.shape[1]), np.float32)
        packed_gallery = self._buffers.gallery[:width]
        gallery_squares = self.pack(1, columns, packed_gallery)
        np.matmul(packed_queries, packed_gallery.T, out=out)
        _convert_products_to_distances(out, query_squares, gallery_squares)

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        row_count = rows.stop - rows.start
        dimension = self.query.dimension
        packed_queries = np.empty((row_count, dimension), np.float32)

        def pack_queries(chunk: slice) -> Array:
            return self.pack(0, shift_slice(chunk, rows.start), packed_queries[chunk])

        chunks = partition_rows(row_count, (1 << 20) // dimension)
        query_squares = np.concatenate(map_parallel(pack_queries, chunks))
        values = np.empty((row_count, self.shape[1]), np.float32) if out is None else out

        def fill_tile(columns: slice) -> None:
            self.compute_tile(packed_queries, query_squares, columns, values[:, columns])

        # Wide tiles multiply faster, but every core needs a tile.
        tile_width = int(np.clip(TILE_BYTES // (4 * dimension), MIN_TILE, MAX_TILE))
        columns_per_core = -(-self.shape[1] // get_core_count())
        tile_width = min(tile_width, max(256, columns_per_core))
        map_parallel(fill_tile, partition_rows(self.shape[1], tile_width))
        return DistanceBlock(values, LENGTH_TOLERANCE * query_squares.astype(np.float64))

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        # The cosine is computed from the unscaled product, so that equal products tie exactly.
        accumulate = _add_products if self.metric == "cosine" else _add_squared_differences
        total = np.zeros(len(rows))
        for query, gallery in zip(self.query.segments, self.gallery.segments):
            query_operand = (query.features, query.scales, rows)
            gallery_operand = (gallery.features, gallery.scales, columns)
            accumulate(query_operand, gallery_operand, query.weight, total)
        return 2 - 2 * total if self.metric == "cosine" else total

    def convert_units(self, distances: Array) -> Array:
        """Return one minus the cosine, or the Euclidean distance."""
        squares = np.maximum(distances, 0)
        return squares / 2 if self.metric == "cosine" else np.sqrt(squares)


class MinTrackDistance(Distance):
    """The minimum of the `base` distances to a track's images."""

    def __init__(self, base: Distance, tracks: Tracks) -> None:
        self.base = base
        self.tracks = tracks
        self.upper_bound = base.upper_bound
        self.shape = (base.shape[0], len(tracks.sizes))

    def get_base_metric(self) -> EmbeddingDistance | None:
        return self.base.get_base_metric()

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        block = self.base.compute_block(rows)
        shape = (rows.stop - rows.start, self.shape[1])
        values = np.empty(shape, np.float32) if out is None else out

        def reduce_rows(chunk: slice) -> None:
            _compute_track_minima(block.values[chunk], self.tracks.codes, values[chunk])

        map_parallel(reduce_rows, partition_rows(len(values), 64))
        return DistanceBlock(values, block.tolerance)

    def find_nearest_images(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Return the distance and the nearest image's gallery row for each (query, track) pair."""
        sizes = self.tracks.sizes[columns]
        image_rows = self.tracks.get_image_rows(columns)
        distances = self.base.compute_exact(np.repeat(rows, sizes), image_rows)
        pair_indices = np.repeat(np.arange(len(rows)), sizes)
        order = np.lexsort((distances, pair_indices))
        nearest = order[np.cumsum(sizes) - sizes]
        return distances[nearest], image_rows[nearest]

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        distances, _ = self.find_nearest_images(rows, columns)
        return distances

    def convert_units(self, distances: Array) -> Array:
        return self.base.convert_units(distances)


def average_track_features(gallery: ConcatenatedFeatures, tracks: Tracks) -> ConcatenatedFeatures:
    """Return the float64 mean vector of each track."""
    return ConcatenatedFeatures([_average_segment(segment, tracks) for segment in gallery.segments])


def _average_segment(segment: WeightedFeatures, tracks: Tracks) -> WeightedFeatures:
    means = allocate_array((len(tracks.sizes), segment.features.shape[1]), np.float64)

    def average_chunk(chunk: slice) -> None:
        starts = tracks.starts[chunk]
        sizes = tracks.sizes[chunk]
        _average_rows(segment.features, segment.scales, tracks.order, starts, sizes, means[chunk])

    map_parallel(average_chunk, partition_rows(len(means), 512))
    return WeightedFeatures(means, compute_row_lengths(means), np.ones(len(means)), segment.weight)


@jit_kernel
def _convert_products_to_distances(
    products: Array, query_squares: Array, gallery_squares: Array
) -> None:
    for row in range(len(query_squares)):
        # A tile is strided but each of its rows is contiguous, which the compiler cannot infer.
        values = np.ascontiguousarray(products[row])
        for column in range(len(gallery_squares)):
            values[column] = (
                query_squares[row] + gallery_squares[column] - np.float32(2) * values[column]
            )


@jit_kernel
def _add_products(
    query_operand: PairOperand, gallery_operand: PairOperand, weight: float, out: Array
) -> None:
    query, query_scales, rows = query_operand
    gallery, gallery_scales, columns = gallery_operand
    # Unrolled over four pairs: main memory delivers four gallery rows faster than one at a time.
    last = len(rows) - 1
    for p0 in range(0, len(rows), 4):
        p1 = min(p0 + 1, last)
        p2 = min(p0 + 2, last)
        p3 = min(p0 + 3, last)
        x0 = query[rows[p0]]
        x1 = query[rows[p1]]
        x2 = query[rows[p2]]
        x3 = query[rows[p3]]
        y0 = gallery[columns[p0]]
        y1 = gallery[columns[p1]]
        y2 = gallery[columns[p2]]
        y3 = gallery[columns[p3]]
        t0 = t1 = t2 = t3 = 0.0
        for k in range(len(x0)):
            t0 += np.float64(x0[k]) * np.float64(y0[k])
            t1 += np.float64(x1[k]) * np.float64(y1[k])
            t2 += np.float64(x2[k]) * np.float64(y2[k])
            t3 += np.float64(x3[k]) * np.float64(y3[k])
        totals = (t0, t1, t2, t3)
        for pair in range(p0, p3 + 1):
            scale = weight * query_scales[rows[pair]] * gallery_scales[columns[pair]]
            out[pair] += scale * totals[pair - p0]


@jit_kernel
def _add_squared_differences(
    query_operand: PairOperand, gallery_operand: PairOperand, weight: float, out: Array
) -> None:
    query, query_scales, rows = query_operand
    gallery, gallery_scales, columns = gallery_operand
    for pair in range(len(rows)):
        x = query[rows[pair]]
        y = gallery[columns[pair]]
        total = 0.0
        x_scale = query_scales[rows[pair]]
        y_scale = gallery_scales[columns[pair]]
        for k in range(len(x)):
            total += (x[k] * x_scale - y[k] * y_scale) ** 2
        out[pair] += weight * total


@jit_kernel
def _compute_track_minima(values: Array, track_codes: Array, out: Array) -> None:
    for row in range(len(values)):
        out[row] = np.inf
        for column in range(len(track_codes)):
            track = track_codes[column]
            out[row, track] = min(out[row, track], values[row, column])


@jit_kernel
def _average_rows(
    features: Array, scales: Array, order: Array, starts: Array, sizes: Array, out: Array
) -> None:
    for track in range(len(out)):
        out[track] = 0.0
        for image in order[starts[track] : starts[track] + sizes[track]]:
            for k in range(features.shape[1]):
                out[track, k] += features[image, k] * scales[image]
        for k in range(features.shape[1]):
            out[track, k] /= sizes[track]
