"""GMBFF's rank correlation: the similarity of the members' gallery orderings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from fastvehicle.evaluation.ranks import split_query_blocks
from fastvehicle.evaluation.weight_search import FusionWeightEvaluator, build_selected_distance
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import derive_member_scoring, resolve_metric
from fastvehicle.ranking.kernels.dispatch import Dispatcher
from fastvehicle.ranking.kernels.interface import Backend
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import GroundTruth, iter_evaluation_splits
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import shift_slice

CORRELATION_SUBSETS = ("overall", "positive", "negative")
# Sorting one distance takes about as long as ranking it by counting this many times.
SORT_PASS_COUNT = 3
MAX_THREAD_ROWS = 32


@dataclass(frozen=True)
class Correlation:
    """(M, M) Pearson correlations of M members' gallery positions, averaged over queries.

    A subset omits queries with fewer than two images in it. A subset without queries is NaN.

    Attributes:
        members: The members' names, in the order of the rows and columns.
        overall: Over all gallery images.
        positive: Over each query's true matches.
        negative: Over the other images.
        on: The split that was ranked: "test" or "val".

    Example:
        >>> fastvehicle.rank_correlation(["a.npz", "b.npz"]).overall.shape
        (2, 2)
    """

    members: list[str]
    overall: Array
    positive: Array
    negative: Array
    on: str = "test"

    def to_dict(self) -> dict[str, Any]:
        """Return the correlation as results.json stores it."""
        return {
            "members": self.members,
            "overall": self.overall,
            "positive": self.positive,
            "negative": self.negative,
            "on": self.on,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            members=stored["members"],
            overall=np.array(stored["overall"], float),
            positive=np.array(stored["positive"], float),
            negative=np.array(stored["negative"], float),
            on=stored["on"],
        )

    def mean(self, subset: str) -> float:
        """Return the mean of `subset` over all pairs of different members."""
        return float(getattr(self, subset)[np.triu_indices(len(self.members), 1)].mean())


def compute_rank_correlation(
    members: Sequence[FeatureSet],
    scoring: ScoringOptions,
    evaluator: FusionWeightEvaluator | None = None,
) -> Correlation:
    """Correlate the rankings of aligned `members`. On VehicleID, only the first draw is used.

    The distances of `evaluator` are reused if its metric is that of every member under `scoring`.
    """
    evaluation_split = next(iter_evaluation_splits(members, scoring.tracks))
    ground_truth = evaluation_split.ground_truth
    if evaluator and all(
        resolve_metric([member], scoring) == evaluator.metric for member in members
    ):
        means = evaluator.run_job(
            lambda backend: _average_correlations(
                backend, evaluator.iter_distance_blocks(), ground_truth
            )
        )
    else:
        distances = [
            build_selected_distance([member], derive_member_scoring(member, scoring))[0]
            for member in evaluation_split.members
        ]

        def correlate_distances(backend: Backend) -> Array:
            row_slices = split_query_blocks(backend, ground_truth, len(distances))
            blocks = ((rows, backend.stack_blocks(distances, rows).values) for rows in row_slices)
            return _average_correlations(backend, blocks, ground_truth)

        means = Dispatcher(distances, SORT_PASS_COUNT).run_job(correlate_distances)
    names = [member.name for member in members]
    return Correlation(names, means[0], means[1], means[2], members[0].on)


def _average_correlations(
    backend: Backend, blocks: Iterable[tuple[slice, Array]], ground_truth: GroundTruth
) -> Array:
    """Return (subsets, members, members) mean correlations, from stacked blocks and their rows."""
    sums: Array | float = 0.0
    counts = np.zeros(len(CORRELATION_SUBSETS))
    for rows, values in blocks:
        task = partial(_correlate_rows, backend, values, ground_truth, rows.start)
        row_size = len(values) * values.shape[2]
        for task_sums, task_counts in backend.map_rows(task, rows, row_size, MAX_THREAD_ROWS):
            sums = sums + task_sums
            counts += task_counts
        del values, task  # Otherwise two blocks would be in memory at once.
    return sums / np.where(counts > 0, counts, np.nan)[:, None, None]


def _correlate_rows(
    backend: Backend, values: Array, ground_truth: GroundTruth, first_row: int, rows: slice
) -> tuple[Array, Array]:
    """Return each subset's sum of correlation matrices over `rows`, and its number of queries."""
    block_rows = shift_slice(rows, -first_row)
    moments = backend.sum_positions(values[:, block_rows], ground_truth.get_pairs(rows))
    match_counts = ground_truth.match_counts[rows]
    image_counts = values.shape[2] - ground_truth.sizes[rows] + match_counts
    image_totals = np.outer(image_counts * (image_counts - 1) / 2, np.ones(len(values)))
    overall = (image_counts, image_totals, moments.products)
    positive = (match_counts, moments.match_totals, moments.match_products)
    negative = tuple(total - matches for total, matches in zip(overall, positive))
    sums = []
    query_counts = []
    for subset in (overall, positive, negative):
        has_two_images = subset[0] > 1
        counts, totals, products = (array[has_two_images] for array in subset)
        covariances = products - totals[:, :, None] * totals[:, None] / counts[:, None, None]
        deviations = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        sums.append((covariances / (deviations[:, :, None] * deviations[:, None])).sum(axis=0))
        query_counts.append(len(counts))
    return np.array(sums), np.array(query_counts)
