"""Distance blocks as tensors on a torch device, where the features stay between blocks."""

from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fastvehicle.backends.transfers import upload_chunks
from fastvehicle.ranking.distances import (
    LENGTH_TOLERANCE,
    VALUE_TOLERANCE,
    Distance,
    EmbeddingDistance,
    MinTrackDistance,
)
from fastvehicle.ranking.kernels.interface import PrecisionError
from fastvehicle.ranking.postprocess.attribute_filter import AttributePenaltyDistance
from fastvehicle.ranking.postprocess.jaccard import JaccardDistance
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

# A GPU sums a dot product sequentially, so its rounding error grows with the length.
# LENGTH_TOLERANCE holds for float32 sums of this many terms, about the block size of a CPU's BLAS.
MAX_SUM_LENGTH = 256
# The relative tolerance of float64 blocks. It covers the rounding of `compute_exact` too.
FLOAT64_TOLERANCE = 2.0**-40
UPLOAD_BYTES = 16 << 20
MAX_OVERLAP_TERMS = 1 << 24
CHECKED_ROWS = 16


@dataclass(frozen=True)
class PackedVectors:
    """(N, D) scaled, centered and weighted vectors, and their (N,) squared lengths."""

    values: Tensor
    squared_norms: Tensor


class TorchDistances:
    """Computes the blocks of any `Distance` that has a base metric, in `dtype` on `device`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.value_tolerance = FLOAT64_TOLERANCE if dtype == torch.float64 else VALUE_TOLERANCE
        self._galleries: WeakKeyDictionary[EmbeddingDistance, PackedVectors] = WeakKeyDictionary()
        self._queries: WeakKeyDictionary[EmbeddingDistance, PackedVectors] = WeakKeyDictionary()
        self._inverted_indexes: WeakKeyDictionary[JaccardDistance, list[Tensor]] = (
            WeakKeyDictionary()
        )

    def upload(self, array: Array, dtype: torch.dtype | None = None) -> Tensor:
        """Copy a small array to the device."""
        return torch.tensor(array, dtype=dtype, device=self.device)

    def compute_block(self, distance: Distance, rows: slice) -> tuple[Tensor, Array]:
        """Return the (rows, gallery) distances, and their (rows,) tolerances as in `DistanceBlock`."""
        if isinstance(distance, EmbeddingDistance):
            return self._compute_metric(distance, rows)
        assert isinstance(distance, JaccardDistance | AttributePenaltyDistance | MinTrackDistance)
        values, tolerances = self.compute_block(distance.base, rows)
        if isinstance(distance, JaccardDistance):
            overlaps = self._sum_overlaps(distance, rows)
            jaccard = 1 - overlaps / (2 - overlaps)
            values *= self.upload(distance.scales[rows, None])
            values.add_(jaccard, alpha=1 - distance.mix)
            return values, tolerances * distance.scales[rows] + self.value_tolerance
        if isinstance(distance, AttributePenaltyDistance):
            query = self.upload(distance.query[rows], self.dtype)
            gallery = self.upload(distance.gallery, self.dtype)
            values.add_(1 - query @ gallery.T, alpha=distance.weight)
            return (
                values,
                tolerances + distance.rounding_error * self.value_tolerance / VALUE_TOLERANCE,
            )
        tracks = self.upload(distance.tracks.codes, torch.int64).expand_as(values)
        minima = values.new_full((len(values), distance.shape[1]), torch.inf)
        return minima.scatter_reduce_(1, tracks, values, "amin"), tolerances

    def _compute_metric(self, metric: EmbeddingDistance, rows: slice) -> tuple[Tensor, Array]:
        is_first_block = metric not in self._galleries
        if is_first_block:
            gallery = self._pack_vectors(metric, metric.gallery)
            is_symmetric = metric.query is metric.gallery
            query = gallery if is_symmetric else self._pack_vectors(metric, metric.query)
            self._galleries[metric] = gallery
            self._queries[metric] = query
        query = self._queries[metric]
        gallery = self._galleries[metric]
        tolerances = LENGTH_TOLERANCE * query.squared_norms[rows].cpu().numpy().astype(np.float64)
        sum_length = MAX_SUM_LENGTH
        if self.dtype == torch.float64:
            sum_length = metric.query.dimension
            tolerances = np.minimum(tolerances, FLOAT64_TOLERANCE * metric.upper_bound)
        query_chunks = query.values[rows].split(sum_length, dim=1)
        gallery_chunks = gallery.values.split(sum_length, dim=1)
        values = query_chunks[0] @ gallery_chunks[0].T
        for query_chunk, gallery_chunk in zip(query_chunks[1:], gallery_chunks[1:]):
            values.addmm_(query_chunk, gallery_chunk.T)
        torch.add(gallery.squared_norms, values, alpha=-2, out=values)
        values += query.squared_norms[rows, None]
        if is_first_block:
            self._check_precision(
                metric, rows.start, values[:CHECKED_ROWS], tolerances[:CHECKED_ROWS]
            )
        return values, tolerances

    def _check_precision(
        self, metric: EmbeddingDistance, first_row: int, values: Tensor, tolerances: Array
    ) -> None:
        """Compare each row's minimum, whose product has the largest rounding error, with float64."""
        minima, columns = values.min(dim=1)
        expected = metric.compute_exact(first_row + np.arange(len(values)), columns.cpu().numpy())
        errors = np.abs(minima.cpu().numpy() - expected)
        max_errors = (
            tolerances
            + self.value_tolerance * np.abs(expected)
            + FLOAT64_TOLERANCE * metric.upper_bound
        )
        if not (errors <= max_errors).all():
            raise PrecisionError(
                f"Distances on {self.device} differ from float64 by up to {errors.max():.2g}"
            )

    def _pack_vectors(
        self, metric: EmbeddingDistance, vectors: ConcatenatedFeatures
    ) -> PackedVectors:
        """Upload `vectors`, and transform them as `EmbeddingDistance.pack` does."""
        values = torch.empty(len(vectors), vectors.dimension, dtype=self.dtype, device=self.device)
        # For "cosine", a row of zeros is orthogonal to every vector.
        squared_norms = self.upload(
            (vectors.lengths == 0) & (metric.metric == "cosine"), torch.float64
        )
        row_slices = [
            make_slices(len(vectors), max(UPLOAD_BYTES // segment.features[0].nbytes, 1))
            for segment in vectors.segments
        ]
        host_chunks = [
            segment.features[rows]
            for segment, slices in zip(vectors.segments, row_slices)
            for rows in slices
        ]
        chunks = upload_chunks(host_chunks, self.device)
        targets = values.split([len(center) for center in metric.center], dim=1)
        for segment, center, target, slices in zip(
            vectors.segments, metric.center, targets, row_slices
        ):
            scales = self.upload(segment.scales[:, None])
            device_center = self.upload(center)
            for rows, chunk in zip(slices, chunks):
                # Separate operations: an FMA would not give 0 where a row equals the center.
                centered = chunk * scales[rows]
                centered -= device_center
                torch.mul(centered, segment.weight**0.5, out=target[rows])
                squared_norms[rows].add_(centered.square_().sum(1), alpha=segment.weight)
        return PackedVectors(values, squared_norms.to(self.dtype))

    def _sum_overlaps(self, distance: JaccardDistance, rows: slice) -> Tensor:
        """Return the (rows, gallery) float64 sums of elementwise minima of the encodings."""
        list_starts = distance.inverted_index[0]
        if distance not in self._inverted_indexes:
            self._inverted_indexes[distance] = list(map(self.upload, distance.inverted_index[1:]))
        list_columns, list_weights = self._inverted_indexes[distance]
        row_starts, neighbors, weights = distance.query_encoding
        row_count = rows.stop - rows.start
        gallery_size = distance.shape[1]
        entries = slice(row_starts[rows.start], row_starts[rows.stop])
        entry_rows = np.repeat(
            np.arange(row_count), np.diff(row_starts[rows.start : rows.stop + 1])
        )
        # Each entry of a query contributes one term for each entry of its neighbor's list.
        term_counts = np.diff(list_starts)[neighbors[entries]]
        term_starts = np.r_[0, np.cumsum(term_counts)]
        counts = self.upload(term_counts)
        shifts = self.upload(list_starts[neighbors[entries]] - term_starts[:-1])
        offsets = self.upload(entry_rows * gallery_size)
        entry_weights = self.upload(weights[entries])

        overlaps = torch.zeros(row_count * gallery_size, dtype=torch.float64, device=self.device)
        bounds = np.searchsorted(term_starts, np.arange(0, term_starts[-1], MAX_OVERLAP_TERMS))
        bounds = np.unique(np.r_[bounds, len(term_counts)]).tolist()
        for start, stop in pairwise(bounds):
            terms = torch.arange(term_starts[start], term_starts[stop], device=self.device)
            sources = torch.repeat_interleave(counts[start:stop], output_size=len(terms)) + start
            terms += shifts[sources]
            minima = torch.minimum(entry_weights[sources], list_weights[terms])
            overlaps.index_add_(0, offsets[sources] + list_columns[terms], minima)
        return overlaps.view(row_count, gallery_size)
