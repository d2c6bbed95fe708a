"""Evaluate many fusion weights at once, and fit scoring options on validation identities.

The fitted options are the fusion weights, the attribute penalties, DC's weight and the refinement.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.evaluation.ranks import (
    compute_query_results,
    map_queries,
    split_query_blocks,
    summarize_ranks,
)
from fastvehicle.evaluation.statistics import compute_standard_error
from fastvehicle.ranking.build import (
    build_base_metric,
    build_distance,
    build_distance_and_selection,
    get_dc_maps,
)
from fastvehicle.ranking.distances import Distance, DistanceBlock, EmbeddingDistance
from fastvehicle.ranking.features import FeatureSet, require_features
from fastvehicle.ranking.fusion import Fusion, is_sum_of_metrics, resolve_metric
from fastvehicle.ranking.kernels.cpu import CPU
from fastvehicle.ranking.kernels.dispatch import Dispatcher
from fastvehicle.ranking.kernels.interface import Backend, Mixtures
from fastvehicle.ranking.kernels.mixing import MAX_MEAN_MATCHES
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.attribute_filter import get_attribute_probabilities
from fastvehicle.ranking.protocol import (
    EvaluationSplit,
    build_validation_view,
    encode_identities,
    iter_evaluation_splits,
    require_validation_view,
)
from fastvehicle.utils import memory
from fastvehicle.utils.memory import Array

if TYPE_CHECKING:
    from fastvehicle.ranking.postprocess.refine import RefinementConfig, RefinementSelection

MAX_CACHE_BYTES = 2 << 30
CANDIDATE_WEIGHTS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0)
# In standard deviations of the distance.
CANDIDATE_PENALTIES = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
CANDIDATE_DC_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
MAX_ASCENT_ROUNDS = 3


class _CachedDistance(Distance):
    """A metric whose entire (queries, gallery) matrix is already computed."""

    def __init__(self, metric: EmbeddingDistance, matrix: DistanceBlock) -> None:
        self.shape = metric.shape
        self.upper_bound = metric.upper_bound
        self._metric = metric
        self._matrix = matrix

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        values = np.positive(self._matrix.values[rows], out=out)  # A copy: ranking overwrites it.
        return DistanceBlock(values, self._matrix.tolerance[rows])

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        return self._metric.compute_exact(rows, columns)


class FusionWeightEvaluator:
    """Ranks by weighted sums of the members' distances, which are cached if they fit in memory.

    Args:
        members: The aligned feature sets.
        unit: Whether each member is normalized to unit length.
        memory_fraction: The fraction of the cache budget that this evaluator may use.
        resolve_ties: If False, near ties always keep their float32 order, which suffices for plots.
    """

    def __init__(
        self,
        members: Sequence[FeatureSet],
        unit: bool,
        memory_fraction: float = 1.0,
        resolve_ties: bool = True,
    ) -> None:
        self.members = members
        self.metric = "cosine" if unit else "euclidean"
        self._resolve_ties = resolve_ties
        self._cached_blocks: dict[tuple[int, int], DistanceBlock] = {}
        self._first_split = next(iter_evaluation_splits(members))
        self._first_metrics = self._build_metrics(self._first_split)
        ground_truth = self._first_split.ground_truth
        # Ranking many matches takes far longer than recomputing their distances.
        max_bytes = 0 if ground_truth.has_many_pairs else MAX_CACHE_BYTES
        self._free_bytes = memory_fraction * min(max_bytes, memory.get_memory_limit() / 8)
        self._has_few_matches = ground_truth.match_counts.mean() <= MAX_MEAN_MATCHES
        required_bytes = 4 * len(members) * len(ground_truth.sizes) * len(ground_truth.order)
        self._fits_in_cache = required_bytes <= self._free_bytes
        # Whether ranking a subset of the images here is cheaper than recomputing its distances.
        self.supports_subsets = self._fits_in_cache and self._has_few_matches
        self._dispatcher = Dispatcher(self._first_metrics, pass_count=len(members))

    def run_job[R](self, job: Callable[[Backend], R]) -> R:
        """Return `job(backend)`, for the backend that holds the cached blocks."""
        cache_backend = self._dispatcher.backend

        def run_with_valid_cache(backend: Backend) -> R:
            if backend is not cache_backend:
                self._free_bytes += sum(map(_estimate_block_bytes, self._cached_blocks.values()))
                self._cached_blocks.clear()
            return job(backend)

        return self._dispatcher.run_job(run_with_valid_cache)

    def iter_distance_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the first draw's query rows and read-only (members, rows, gallery) distances."""
        for rows in self._split_queries(self._first_split):
            yield rows, self._get_stacked_blocks(0, self._first_metrics, rows).values

    def get_cached_distance(self, member: FeatureSet, scoring: ScoringOptions) -> Distance | None:
        """Return the first draw's distances of `member` under `scoring`, or None if not cached."""
        is_same_metric = (
            is_sum_of_metrics([member], scoring)
            and resolve_metric([member], scoring) == self.metric
        )
        if not (is_same_metric and self._fits_in_cache and self._dispatcher.backend is CPU):
            return None
        for index, candidate in enumerate(self.members):
            if candidate is member:
                (rows,) = self._split_queries(self._first_split)
                blocks = self._get_stacked_blocks(0, self._first_metrics, rows)
                matrix = DistanceBlock(blocks.values[index], blocks.tolerance[index])
                return _CachedDistance(self._first_metrics[index], matrix)
        return None

    def evaluate_candidates(
        self, weights: Array, exact: bool = False, subset_mask: Array | None = None
    ) -> list[PerQueryResults]:
        """Return one result per candidate, which stores only each query's best match.

        Args:
            weights: (candidates, members) weights.
            exact: If False, near ties keep their float32 order and only the first gallery draw is
                used. That suffices to select weights, but not to report scores.
            subset_mask: (queries + gallery,) mask of the images of some identities. Only their
                queries are ranked: with `exact` against the entire gallery, and otherwise against
                the masked gallery, which requires `supports_subsets`.
        """
        return self.run_job(partial(self._rank_candidates, weights, exact, subset_mask))

    def _rank_candidates(
        self, weights: Array, exact: bool, subset_mask: Array | None, backend: Backend
    ) -> list[PerQueryResults]:
        block_results = []
        for full_split, metrics in self._iter_draws(all_draws=exact):
            subset_split = _restrict_queries(full_split, subset_mask)
            exclusion_mask = np.zeros(len(full_split.gallery_images), np.float32)
            if subset_mask is not None and not exact:
                exclusion_mask[~subset_mask[full_split.gallery_images]] = np.inf
            exact_metrics = metrics if exact and self._resolve_ties else []
            mixtures = Mixtures(weights, exact_metrics, exclusion_mask, self._has_few_matches)
            for rows in self._split_queries(full_split):
                blocks = self._get_stacked_blocks(full_split.draw, metrics, rows)
                task = partial(_rank_mixtures, backend, subset_split, mixtures, blocks, rows.start)
                task_results = map_queries(backend, task, full_split.ground_truth, rows)
                block_results.append(_concatenate_by_candidate(task_results))
                del blocks, task  # Otherwise two blocks would be in memory at once.
        return _concatenate_by_candidate(block_results)

    def _iter_draws(
        self, all_draws: bool
    ) -> Iterator[tuple[EvaluationSplit, list[EmbeddingDistance]]]:
        """Yield the split and the members' metrics of the first gallery draw, or of all draws."""
        yield self._first_split, self._first_metrics
        if all_draws:
            for evaluation_split in islice(iter_evaluation_splits(self.members), 1, None):
                yield evaluation_split, self._build_metrics(evaluation_split)

    def _build_metrics(self, evaluation_split: EvaluationSplit) -> list[EmbeddingDistance]:
        fusion = Fusion([1.0], False)
        metrics = []
        for member in evaluation_split.members:
            query = fusion.fuse_splits([member.query])
            gallery = fusion.fuse_splits([member.gallery])
            metrics.append(EmbeddingDistance(query, gallery, self.metric))
        return metrics

    def _split_queries(self, evaluation_split: EvaluationSplit) -> list[slice]:
        """Return the blocks of queries. A first draw that fits in the cache is a single block."""
        if self._fits_in_cache and evaluation_split.draw == 0:
            return [slice(0, len(evaluation_split.query_images))]
        backend = self._dispatcher.backend
        return split_query_blocks(backend, evaluation_split.ground_truth, len(self.members))

    def _get_stacked_blocks(
        self, draw: int, metrics: Sequence[EmbeddingDistance], rows: slice
    ) -> DistanceBlock:
        """Return the (members, rows, gallery) distances, and cache them if they fit."""
        key = (draw, rows.start)
        if key in self._cached_blocks:
            return self._cached_blocks[key]
        blocks = self._dispatcher.backend.stack_blocks(metrics, rows)
        byte_count = _estimate_block_bytes(blocks)
        if byte_count <= self._free_bytes:
            self._free_bytes -= byte_count
            self._cached_blocks[key] = blocks
        return blocks


def _estimate_block_bytes(block: DistanceBlock) -> int:
    """Return the size of the block's values in float32."""
    return 4 * math.prod(block.values.shape)


def _concatenate_by_candidate(chunks: Sequence[Sequence[PerQueryResults]]) -> list[PerQueryResults]:
    """Reduce results indexed by chunk and then by candidate to one result per candidate."""
    return [PerQueryResults.concatenate(candidate_chunks) for candidate_chunks in zip(*chunks)]


def _restrict_queries(
    evaluation_split: EvaluationSplit, subset_mask: Array | None
) -> EvaluationSplit:
    """Return `evaluation_split` without matches for the queries outside `subset_mask`."""
    if subset_mask is None:
        return evaluation_split
    query_mask = subset_mask[evaluation_split.query_images]
    ground_truth = evaluation_split.ground_truth
    ground_truth = replace(
        ground_truth,
        sizes=ground_truth.sizes * query_mask,
        match_counts=ground_truth.match_counts * query_mask,
    )
    return replace(evaluation_split, ground_truth=ground_truth)


def _rank_mixtures(
    backend: Backend,
    evaluation_split: EvaluationSplit,
    mixtures: Mixtures,
    blocks: DistanceBlock,
    first_row: int,
    rows: slice,
) -> list[PerQueryResults]:
    rankings = backend.rank_mixtures(
        blocks, first_row, rows, evaluation_split.ground_truth, mixtures
    )
    return [
        summarize_ranks(evaluation_split, rows, ranked).truncate_matches(1) for ranked in rankings
    ]


def select_best_candidate(
    results: Sequence[PerQueryResults], identities: np.ndarray, default_index: int = 0
) -> int:
    """Return the index of the highest mAP if it exceeds the default's by one standard error.

    Otherwise return `default_index`: validation sets are small, and without this margin the
    selection would follow their noise. `identities` is from `encode_identities`.
    """
    precisions = [result.get_average_precision() for result in results]
    best_index = int(np.argmax([values.mean() for values in precisions]))
    gains = precisions[best_index] - precisions[default_index]
    gain, error, _ = compute_standard_error(gains, identities[results[0].queries])
    return best_index if gain > error else default_index


def select_refinement(
    members: Sequence[FeatureSet], scoring: ScoringOptions, default: "RefinementConfig"
) -> "RefinementConfig | None":
    """Select a refinement on the members' validation images. Returns None if they are unusable."""
    # These modules import scipy.sparse, which is slow to load.
    from fastvehicle.ranking.postprocess.refine import CANDIDATE_METHODS, build_refiner

    uses_track_means = scoring.tracks == "mean"
    for member in members:
        # Validation on single images is not representative of a gallery of track means.
        if member.val is None or (uses_track_means and member.val.tracks is None):
            return None
    validation = build_validation_view(members)
    evaluation_split = next(iter_evaluation_splits(validation, uses_track_means))
    if not evaluation_split.ground_truth.match_counts.any():
        return None
    refiner = build_refiner(build_base_metric(validation, scoring), validation[0], scoring)
    if not refiner.is_possible:
        return None
    methods = list(dict.fromkeys([*CANDIDATE_METHODS, default]))
    results = [
        compute_query_results(refiner.build_distance(method), evaluation_split)
        for method in methods
    ]
    identities = encode_identities(validation[0])
    return methods[select_best_candidate(results, identities, methods.index(default))]


def build_selected_distance(
    members: Sequence[FeatureSet],
    scoring: ScoringOptions,
    refinement: "RefinementSelection | None" = None,
) -> tuple[Distance, "RefinementSelection | None"]:
    """Return the distance and its refinement, which `select_refinement` picks if it is None."""
    return build_distance_and_selection(
        members, scoring, refinement, partial(select_refinement, members, scoring)
    )


def learn_weights(
    members: Sequence[FeatureSet], initial_weights: Sequence[float] = ()
) -> list[float]:
    """Fit fusion weights for unit-length `members` by coordinate ascent on mAP.

    The ascent starts from `initial_weights`, or from equal weights. The result sums to 1.
    """
    evaluator = FusionWeightEvaluator(members, unit=True)
    identities = encode_identities(members[0])
    weights = np.array(initial_weights or [1.0] * len(members))
    for _ in range(MAX_ASCENT_ROUNDS):
        previous_weights = weights
        for member_index in range(len(members)):
            candidates = np.tile(weights, (len(CANDIDATE_WEIGHTS) + 1, 1))
            candidates[1:, member_index] = CANDIDATE_WEIGHTS
            candidates = candidates[candidates.any(axis=1)]
            results = evaluator.evaluate_candidates(candidates)
            weights = candidates[select_best_candidate(results, identities)]
        if np.array_equal(weights, previous_weights):
            break
    return (weights / weights.sum()).tolist()


def _build_image_distance(validation: Sequence[FeatureSet], scoring: ScoringOptions) -> Distance:
    """Build an image-to-image distance, because validation images seldom have tracks."""
    return build_distance(validation, replace(scoring, tracks=None))


def _select_scoring_options(
    validation: Sequence[FeatureSet], candidates: Sequence[ScoringOptions]
) -> ScoringOptions:
    """Return the best of `candidates` on `validation`. The first candidate is the default."""
    evaluation_split = next(iter_evaluation_splits(validation))
    results = [
        compute_query_results(_build_image_distance(validation, scoring), evaluation_split)
        for scoring in candidates
    ]
    return candidates[select_best_candidate(results, encode_identities(validation[0]))]


def fit_scoring_options(members: Sequence[FeatureSet], scoring: ScoringOptions) -> ScoringOptions:
    """Return `scoring` with its unset weights and penalties fitted on validation images only."""
    if scoring.fusion == "learned" and scoring.weights is None and len(members) > 1:
        require_features(members, "Learning weights")
        weights = learn_weights(require_validation_view(members, "Learning weights"))
        scoring = replace(scoring, weights=weights)
    if scoring.dc and scoring.dc_weight is None:
        get_dc_maps(members)  # Raises if the members have no DC maps.
        if members[0].val is None and members[0].on != "val":
            scoring = replace(scoring, dc_weight=1.0)
        else:
            candidates = [replace(scoring, dc_weight=weight) for weight in CANDIDATE_DC_WEIGHTS]
            validation = require_validation_view(members, "Fitting the DC weight")
            scoring = _select_scoring_options(validation, candidates)
    if scoring.filter == "soft" and scoring.penalties is None:
        validation = require_validation_view(members, "The soft attribute filter")
        base_distance = _build_image_distance(validation, replace(scoring, filter=None))
        sample_rows = slice(0, min(base_distance.shape[0], 256))
        distance_std = float(base_distance.compute_block(sample_rows).values.std())
        for name in get_attribute_probabilities(validation, scoring.attributes):
            fitted_penalties: dict[str, float] = dict(scoring.penalties or {})
            candidates = [
                replace(scoring, penalties={**fitted_penalties, name: penalty * distance_std})
                for penalty in CANDIDATE_PENALTIES
            ]
            scoring = _select_scoring_options(validation, candidates)
    return scoring
