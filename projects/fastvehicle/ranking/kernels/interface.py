"""The interface between ranking algorithms and the device that holds the distance blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastvehicle.ranking.distances import Distance, DistanceBlock, EmbeddingDistance
from fastvehicle.ranking.kernels.counting import ExactDistanceFunction
from fastvehicle.ranking.kernels.top_k import TopK
from fastvehicle.ranking.protocol import GroundTruth, SameIdentityPairs
from fastvehicle.utils.memory import Array


class PrecisionError(RuntimeError):
    """A device's distances differ from float64 by more than the tolerance for near ties."""


@dataclass(frozen=True)
class RankedBlock:
    """The ranking of consecutive queries.

    Attributes:
        matches: The true matches' gallery rows, ordered by query and then by rank.
        ranks: Their 1-based ranks.
        nearest_negatives: (queries, preview_count) gallery rows of the nearest negatives.
    """

    matches: Array
    ranks: Array
    nearest_negatives: Array


@dataclass(frozen=True)
class Mixtures:
    """Weighted sums of the members' distances.

    Attributes:
        weights: (candidates, members) weights.
        metrics: The members' metrics, to resolve near ties. If empty, the block values are final.
        excluded: (gallery,) float32: infinity for excluded images, otherwise zero. It may be
            nonzero only if `has_few_matches` is set and `metrics` is empty.
        has_few_matches: Whether queries have few true matches on average.
    """

    weights: Array
    metrics: Sequence[EmbeddingDistance]
    excluded: Array
    has_few_matches: bool

    def build_exact(self, candidate: int, first_row: int) -> ExactDistanceFunction | None:
        """Return a candidate's float64 distance function, for rows counted from `first_row`."""
        if not self.metrics:
            return None
        return partial(self._compute_exact, self.weights[candidate], first_row)

    def _compute_exact(self, weights: Array, first_row: int, rows: Array, columns: Array) -> Array:
        terms = [
            weight * metric.compute_exact(rows + first_row, columns)
            for weight, metric in zip(weights, self.metrics)
            if weight
        ]
        return np.sum(terms, axis=0)


@dataclass(frozen=True)
class PositionMoments:
    """Float64 sums over the gallery positions that M members assign, for each of Q queries.

    Attributes:
        products: (Q, M, M) sums of products of positions, over all images that are not ignored.
        match_products: The same over the true matches.
        match_totals: (Q, M) sums of the true matches' positions.
    """

    products: Array
    match_products: Array
    match_totals: Array


@dataclass(frozen=True)
class NeighborSearch:
    """The result of an all-pairs search among N vectors.

    Attributes:
        nearest: Each vector's nearest neighbors by float32 distance.
        tolerance: (N,) rounding tolerances of those distances, as in `DistanceBlock`.
        farthest: (N,) index of the farthest vector.
    """

    nearest: TopK
    tolerance: Array
    farthest: Array

    @classmethod
    def allocate(cls, vector_count: int, k: int) -> "NeighborSearch":
        """Return a result without neighbors, for a search to fill."""
        return cls(TopK(vector_count, k), np.zeros(vector_count), np.zeros(vector_count, np.int64))


class Backend(ABC):
    """Computes and reduces distance blocks. Only the backend that created a block reads its values.

    Every backend resolves near ties with `Distance.compute_exact` on the host, so all return the
    same ranks.
    """

    def activate(self) -> AbstractContextManager[object]:
        """Return the context in which the other methods must be called."""
        return nullcontext()

    @abstractmethod
    def split_queries(self, query_count: int, gallery_size: int, copies: int = 1) -> list[slice]:
        """Return blocks of queries for which `copies` distance matrices fit the memory budget."""

    @abstractmethod
    def map_rows[R](
        self, function: Callable[[slice], R], rows: slice, row_size: int, thread_rows: int
    ) -> list[R]:
        """Call `function` on consecutive slices of `rows`, and return the results in order.

        A row has `row_size` distances. A CPU thread takes at most `thread_rows` rows at a time.
        """

    @abstractmethod
    def compute_block(self, distance: Distance, rows: slice) -> DistanceBlock:
        """Return the (rows, gallery) distances."""

    @abstractmethod
    def stack_blocks(self, distances: Sequence[Distance], rows: slice) -> DistanceBlock:
        """Return (members, rows, gallery) distances with (members, rows) tolerances."""

    @abstractmethod
    def rank_block(
        self,
        block: DistanceBlock,
        pairs: SameIdentityPairs,
        compute_exact: ExactDistanceFunction | None,
        preview_count: int = 0,
    ) -> RankedBlock:
        """Rank the true matches and find `preview_count` nearest negatives. Overwrites `block`."""

    @abstractmethod
    def rank_mixtures(
        self,
        blocks: DistanceBlock,
        first_row: int,
        rows: slice,
        ground_truth: GroundTruth,
        mixtures: Mixtures,
    ) -> list[RankedBlock]:
        """Rank the queries `rows` under each candidate. `blocks` starts at query `first_row`."""

    @abstractmethod
    def select_candidates(
        self, block: DistanceBlock, top: int, skipped_columns: Array
    ) -> tuple[Array, Array]:
        """Return the (rows, columns) that may be among each row's `top` nearest, in row order.

        Row r excludes `skipped_columns[r]`, unless that is -1. Overwrites `block`. Thread-safe.
        """

    @abstractmethod
    def search_neighbors(
        self, metric: EmbeddingDistance, k: int, groups: Array | None
    ) -> NeighborSearch:
        """Return each vector's `k` nearest by float32 distance, and the index of its farthest.

        `metric` has the same vectors on both sides. With `groups`, vectors of the same group are
        not neighbors, and the farthest indices are undefined.
        """

    @abstractmethod
    def sum_positions(self, values: Array, pairs: SameIdentityPairs) -> PositionMoments:
        """Sort (members, queries, gallery) `values` in float32, and sum the 0-based positions."""
