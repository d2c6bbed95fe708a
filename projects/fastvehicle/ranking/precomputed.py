"""Precomputed distance matrices, and their fusion with other members' distances."""

import math
from collections.abc import Sequence

import numpy as np

from fastvehicle.ranking.distances import VALUE_TOLERANCE, Distance, DistanceBlock
from fastvehicle.ranking.features import FeatureSet, get_matrix_pairs, get_matrix_rows
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import map_parallel, partition_rows, shift_slice

_VALUES_PER_TASK = 1 << 20
# Smaller values underflow in float32.
_UNDERFLOW_TOLERANCE = 1e-37


class PrecomputedDistance(Distance):
    """A member's distance matrix, offset so that no value is negative."""

    def __init__(self, member: FeatureSet) -> None:
        assert member.distances is not None
        self.member = member
        self.shape = (len(member.query), len(member.gallery))
        self._lower_bound = min(float(member.distances.min()), 0.0)
        self.upper_bound = 1.01 * (float(member.distances.max()) - self._lower_bound) + 1e-9

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        shape = (rows.stop - rows.start, self.shape[1])
        values = np.empty(shape, np.float32) if out is None else out

        def copy_rows(chunk: slice) -> None:
            distances = get_matrix_rows(self.member, shift_slice(chunk, rows.start))
            if self._lower_bound:
                distances = distances.astype(np.float64) - self._lower_bound
            values[chunk] = distances

        map_parallel(copy_rows, _make_row_chunks(values))
        return DistanceBlock(values, np.full(len(values), _UNDERFLOW_TOLERANCE))

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        return get_matrix_pairs(self.member, rows, columns) - self._lower_bound

    def convert_units(self, distances: Array) -> Array:
        return distances + self._lower_bound


class WeightedSumDistance(Distance):
    """A weighted sum of distances.

    With `standardize`, each query's distances in each term are first scaled to mean 0 and standard
    deviation 1, because matrices may be in any unit.
    """

    def __init__(
        self, terms: Sequence[Distance], weights: Sequence[float], standardize: bool
    ) -> None:
        self.terms = terms
        self.weights = weights
        self.standardize = standardize
        self.shape = terms[0].shape
        if standardize:
            # No standardized sum is this far below zero, so the offset keeps the sum positive.
            self._offset = math.sqrt(self.shape[1]) * sum(weights)
            self.upper_bound = 2.01 * self._offset
        else:
            self._offset = 0.0
            self.upper_bound = sum(
                weight * term.upper_bound for term, weight in zip(terms, weights)
            )

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        row_count = rows.stop - rows.start
        shape = (row_count, self.shape[1])
        values = np.empty(shape, np.float32) if out is None else out
        values[:] = self._offset
        buffer = np.empty(shape, np.float32)
        tolerance = np.zeros(row_count)
        self._first_row = rows.start
        self._means = np.zeros((len(self.terms), row_count))
        self._gains = np.outer(self.weights, np.ones(row_count))
        for term, means, gains in zip(self.terms, self._means, self._gains):
            block = term.compute_block(rows, buffer)
            self._add_term(block.values, means, gains, values)
            # Each term is rounded separately, and the sum is rounded again for each term.
            term_tolerance = gains * block.tolerance
            if self.standardize:
                max_values = gains * block.values.max(axis=1) + self._offset
                term_tolerance += VALUE_TOLERANCE * max_values
            tolerance += term_tolerance
        sum_tolerance = VALUE_TOLERANCE * len(self.terms) * values.max(axis=1) / 4
        return DistanceBlock(values, tolerance + sum_tolerance)

    def _add_term(self, term_values: Array, means: Array, gains: Array, total: Array) -> None:
        """Add `term_values` to `total`. Standardizing also updates `means` and `gains` in place."""

        def add_rows(chunk: slice) -> None:
            values = term_values[chunk].astype(np.float64)
            if self.standardize:
                means[chunk] = values.mean(axis=1)
                deviations = values.std(axis=1)
                gains[chunk] /= np.where(deviations > 0, deviations, np.inf)
            total[chunk] += (values - means[chunk, None]) * gains[chunk, None]

        map_parallel(add_rows, _make_row_chunks(total))

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        block_rows = rows - self._first_row
        total = np.full(len(rows), self._offset)
        for term, means, gains in zip(self.terms, self._means, self._gains):
            total += (term.compute_exact(rows, columns) - means[block_rows]) * gains[block_rows]
        return total

    def convert_units(self, distances: Array) -> Array:
        return distances - self._offset


def _make_row_chunks(values: Array) -> list[slice]:
    return partition_rows(len(values), _VALUES_PER_TASK // values.shape[1])
