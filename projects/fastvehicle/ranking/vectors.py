"""Fused vectors as a lazy concatenation of the members' scaled and weighted features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastvehicle.utils.memory import Array, allocate_array, stack_rows, take_rows
from fastvehicle.utils.numba_jit import jit_kernel, make_even_slices, map_parallel, partition_rows

_VALUES_PER_TASK = 4 << 20
_VALUES_PER_LENGTH_TASK = 2 << 20
_MEDIAN_SAMPLE_SIZE = 15


@dataclass(frozen=True, eq=False)
class WeightedFeatures:
    """A member's segment of fused vectors. Row i is `sqrt(weight) * scales[i] * features[i]`."""

    features: Array
    lengths: Array
    scales: Array
    weight: float

    def concatenate(self, other: "WeightedFeatures") -> "WeightedFeatures":
        """Return these rows followed by those of `other`."""
        features = stack_rows([self.features, other.features])
        lengths = np.r_[self.lengths, other.lengths]
        scales = np.r_[self.scales, other.scales]
        return WeightedFeatures(features, lengths, scales, self.weight)

    def take(self, rows: Array) -> "WeightedFeatures":
        """Return a copy of `rows`."""
        features = take_rows(self.features, rows)
        return WeightedFeatures(features, self.lengths[rows], self.scales[rows], self.weight)


@dataclass(frozen=True, eq=False)
class ConcatenatedFeatures:
    """(N, D) vectors that consist of one segment per member, and are not materialized."""

    segments: Sequence[WeightedFeatures]

    @classmethod
    def from_array(cls, features: Array) -> "ConcatenatedFeatures":
        """Wrap an (N, D) array as a single segment."""
        lengths = compute_row_lengths(features)
        return cls([WeightedFeatures(features, lengths, np.ones(len(features)), 1.0)])

    def __len__(self) -> int:
        return len(self.segments[0].features)

    @property
    def dimension(self) -> int:
        """The number of values in a row."""
        return sum(segment.features.shape[1] for segment in self.segments)

    @property
    def lengths(self) -> Array:
        """Each row's Euclidean length."""
        squared_lengths = sum(
            segment.weight * (segment.scales * segment.lengths) ** 2 for segment in self.segments
        )
        return np.sqrt(squared_lengths)

    def normalize(self) -> "ConcatenatedFeatures":
        """Return the rows scaled to unit length. A zero row stays zero."""
        scales = compute_reciprocals(self.lengths)
        return ConcatenatedFeatures(
            [replace(segment, scales=segment.scales * scales) for segment in self.segments]
        )

    def concatenate(self, other: "ConcatenatedFeatures") -> "ConcatenatedFeatures":
        """Return these rows followed by those of `other`."""
        return ConcatenatedFeatures(
            [first.concatenate(second) for first, second in zip(self.segments, other.segments)]
        )

    def take(self, rows: Array) -> "ConcatenatedFeatures":
        """Return a copy of `rows`."""
        return ConcatenatedFeatures([segment.take(rows) for segment in self.segments])

    def estimate_median(self) -> list[Array]:
        """Return each segment's median over a sample of rows. Unlike a mean, it preserves ties."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _MEDIAN_SAMPLE_SIZE)).astype(int)
        medians = []
        for segment in self.segments:
            sample = segment.features[rows] * segment.scales[rows, None]
            medians.append(np.sort(sample, axis=0)[len(rows) // 2].copy())
        return medians

    def pack(self, rows: slice, center: Sequence[Array], out: Array) -> Array:
        """Write `rows` minus `center` to float32 `out`, and return their squared lengths."""
        squared_lengths = np.zeros(rows.stop - rows.start)
        offset = 0
        for segment, segment_center in zip(self.segments, center):
            features = segment.features[rows]
            scales = segment.scales[rows]
            gain = float(np.sqrt(segment.weight))
            _pack_segment(features, scales, segment_center, gain, out, offset, squared_lengths)
            offset += len(segment_center)
        return squared_lengths

    def to_dense(self) -> Array:
        """Materialize the rows as an (N, D) float32 array."""
        out = allocate_array((len(self), self.dimension))
        origin = [np.zeros(segment.features.shape[1]) for segment in self.segments]
        chunks = partition_rows(len(self), _VALUES_PER_TASK // self.dimension)
        map_parallel(lambda rows: self.pack(rows, origin, out[rows]), chunks)
        return out


def compute_reciprocals(lengths: Array) -> Array:
    """Return `1 / lengths`, with 0 for a length of 0."""
    return np.divide(1.0, lengths, out=np.zeros(len(lengths)), where=lengths > 0)


def compute_row_lengths(features: Array) -> Array:
    """Return float64 Euclidean lengths. That of a row with NaN or infinity is not finite."""
    return compute_row_lengths_batch([features])[0]


def compute_row_lengths_batch(matrices: Sequence[Array]) -> list[Array]:
    """Return `compute_row_lengths` of each matrix, using a single thread pool."""
    results = [np.empty(len(matrix)) for matrix in matrices]
    tasks = []
    for matrix, lengths in zip(matrices, results):
        max_rows = _VALUES_PER_LENGTH_TASK // max(matrix.shape[1], 1)
        for rows in make_even_slices(len(matrix), max_rows):
            tasks.append((matrix[rows], lengths[rows]))
    if sum(matrix.size for matrix in matrices) > _VALUES_PER_TASK:
        map_parallel(lambda task: _fill_row_lengths(*task), tasks)
    else:
        for task in tasks:
            _fill_row_lengths(*task)
    return results


@jit_kernel
def _fill_row_lengths(features: Array, out: Array) -> None:
    for row in range(len(features)):
        total = 0.0
        for column in range(features.shape[1]):
            total += np.float64(features[row, column]) ** 2
        out[row] = np.sqrt(total)


@jit_kernel
def _pack_segment(
    features: Array,
    scales: Array,
    center: Array,
    gain: float,
    out: Array,
    offset: int,
    squared_lengths: Array,
) -> None:
    for row in range(len(features)):
        source = features[row]
        target = out[row, offset : offset + len(center)]
        scale = scales[row]
        total = 0.0
        for k in range(len(center)):
            scaled = source[k] * scale
            # Force 0 when `scaled == center[k]`; FMA would leave a nonzero rounding residual and
            # break exact ties.
            value = 0.0 if scaled == center[k] else (scaled - center[k]) * gain
            target[k] = value
            total += value * value
        squared_lengths[row] += total
