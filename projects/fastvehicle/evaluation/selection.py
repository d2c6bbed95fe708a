"""GMBFF's greedy selection of members, by default on identities that are not scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from fastvehicle.data.dataset import TEN_DRAWS
from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.evaluation.weight_search import FusionWeightEvaluator, learn_weights
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import Fusion, get_fusion_rule, is_sum_of_metrics
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import (
    build_ground_truth,
    encode_identities,
    require_validation_view,
)
from fastvehicle.utils.errors import ScoringError, check_choice

SELECTION_SPLITS = ("auto", "val", "folds", "test")
SELECTION_DESCRIPTIONS = {
    "val": "chosen on validation identities",
    "folds": "cross-validated: each half of the identities is scored with the other half's choice",
    "test": "chosen on the test set, as in the paper; these scores are optimistic",
}
# One list of aligned members for each test set. VehicleID has three.
FeaturesByDataset = Sequence[Sequence[FeatureSet]]


@dataclass(frozen=True)
class SelectionStep:
    """One step of the greedy selection, which adds one member to the fusion.

    Attributes:
        added: The name of the added member in each fold.
        scores: The scores of the fusion after this step.
        gain: The increase of the selection criterion in `scores` over the previous step.
        ms_per_image: The extraction time of the fusion, averaged over the folds.
        val_scores: The scores on the validation identities, if members were selected on them.
    """

    added: list[str]
    scores: dict[str, float]
    gain: float | None
    ms_per_image: float
    val_scores: dict[str, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the step as results.json stores it."""
        return {
            "added": self.added,
            "scores": self.scores,
            "gain": self.gain,
            "ms_per_image": self.ms_per_image,
            "val_scores": self.val_scores,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            added=stored["added"],
            scores=stored["scores"],
            gain=stored["gain"],
            ms_per_image=stored["ms_per_image"],
            val_scores=stored["val_scores"],
        )


@dataclass(frozen=True)
class Selection:
    """The result of a greedy selection.

    Attributes:
        on: The split on which the members were selected: "val", "folds" or "test".
        fusion: The fusion rule's name.
        steps: For each size of the fusion, the member that it adds, its scores and its cost.
        order: The members' names in the order that they were added.
        selected: The prefix of `order` that scored best.
        weights: The fusion weights of `selected`.
        scored: The split of the steps' `scores`: "test" or "val".
        costs: The milliseconds per image of each prefix of `order`.

    Example:
        >>> selection = fastvehicle.select(["a.npz", "b.npz"])
        >>> selection.on, len(selection.steps)
        ('folds', 2)
    """

    on: str
    fusion: str
    steps: list[SelectionStep]
    order: list[str]
    selected: list[str]
    weights: list[float]
    scored: str = "test"
    costs: Sequence[float] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the selection as results.json stores it."""
        return {
            "on": self.on,
            "fusion": self.fusion,
            "steps": [step.to_dict() for step in self.steps],
            "order": self.order,
            "selected": self.selected,
            "weights": self.weights,
            "scored": self.scored,
            "costs": self.costs,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            on=stored["on"],
            fusion=stored["fusion"],
            steps=[SelectionStep.from_dict(step) for step in stored["steps"]],
            order=stored["order"],
            selected=stored["selected"],
            weights=stored["weights"],
            scored=stored["scored"],
            costs=stored["costs"],
        )


class FullRescoringEvaluator:
    """Scores each candidate from scratch, for options under which distances are not additive."""

    supports_subsets = False

    def __init__(self, members: Sequence[FeatureSet], scoring: ScoringOptions) -> None:
        @cache
        def evaluate_weights(*weights: float) -> PerQueryResults:
            scores = evaluate_features(members, replace(scoring, weights=weights, roc=False))
            return scores.outcomes.truncate_matches(1)

        self._evaluate_weights = evaluate_weights

    def evaluate_candidates(
        self, weights: np.ndarray, exact: bool = False, subset_mask: np.ndarray | None = None
    ) -> list[PerQueryResults]:
        """Return what `FusionWeightEvaluator.evaluate_candidates` does with `exact=True`."""
        results = [self._evaluate_weights(*candidate) for candidate in weights]
        if subset_mask is None:
            return results
        return [result.select_entries(subset_mask[result.queries]) for result in results]


WeightEvaluator = FusionWeightEvaluator | FullRescoringEvaluator


def build_weight_evaluator(
    members: Sequence[FeatureSet],
    scoring: ScoringOptions,
    memory_fraction: float = 1.0,
    resolve_ties: bool = True,
) -> WeightEvaluator:
    """Return an evaluator that sums the members' distances, or rescores if `scoring` needs that."""
    if is_sum_of_metrics(members, scoring):
        unit = get_fusion_rule(scoring.fusion).unit
        return FusionWeightEvaluator(members, unit, memory_fraction, resolve_ties)
    return FullRescoringEvaluator(members, scoring)


def _average_scores(dataset_results: Sequence[PerQueryResults], ap: str) -> dict[str, float]:
    """Return each score in percent, averaged over queries and then over datasets."""
    dataset_measures = [results.compute_measures(ap) for results in dataset_results]
    return {
        name: 100 * float(np.mean([measures[name].mean() for measures in dataset_measures]))
        for name in dataset_measures[0]
    }


def _mask_weights(weights: np.ndarray, member_indices: Sequence[int]) -> np.ndarray:
    """Return `weights` with zeros outside `member_indices`."""
    return np.where(np.isin(np.arange(len(weights)), member_indices), weights, 0.0)


def _make_fold_masks(features: FeatureSet) -> list[np.ndarray]:
    """Split the matched identities into two folds. Returns a (queries + gallery,) mask for each."""
    identities = encode_identities(features)
    query_identities = identities[: len(features.query)]
    matched_identities = np.unique(query_identities[build_ground_truth(features).match_counts > 0])
    if len(matched_identities) < 4:
        raise ScoringError(
            f"{features.source} has too few identities to select on: cross-validation requires 4 "
            f"with a true match, got {len(matched_identities)}."
        )
    shuffled = np.random.default_rng(0).permutation(matched_identities)
    return [np.isin(identities, shuffled[fold::2]) for fold in (0, 1)]


def _take_subset(members: Sequence[FeatureSet], subset_mask: np.ndarray) -> list[FeatureSet]:
    """Return `members` restricted to the images in the (queries + gallery,) `subset_mask`."""
    query_count = len(members[0].query)
    query_rows = np.flatnonzero(subset_mask[:query_count])
    gallery_rows = np.flatnonzero(subset_mask[query_count:])
    return [
        replace(
            member, query=member.query.take(query_rows), gallery=member.gallery.take(gallery_rows)
        )
        for member in members
    ]


def _get_criterion(features: FeatureSet) -> tuple[str, ...]:
    """Return the names of the scores whose mean the selection maximizes."""
    if features.protocol == TEN_DRAWS:
        return ("Rank-1", "Rank-5")
    return ("mAP", "Rank-1", "Rank-5")


def _build_steps(
    members: Sequence[FeatureSet],
    fold_orders: Sequence[Sequence[int]],
    dataset_results: Sequence[Sequence[PerQueryResults]],
    validation_results: Sequence[PerQueryResults],
    ap: str,
) -> list[SelectionStep]:
    """Summarize each step. `dataset_results` is indexed by dataset, then by step."""
    criterion = _get_criterion(members[0])
    steps: list[SelectionStep] = []
    for index, step_results in enumerate(zip(*dataset_results)):
        scores = _average_scores(step_results, ap)
        gain = None
        if steps:
            gain = float(np.mean([scores[name] - steps[-1].scores[name] for name in criterion]))
        fold_costs = [
            sum(members[member_index].ms_per_image for member_index in order[: index + 1])
            for order in fold_orders
        ]
        added = [members[order[index]].name for order in fold_orders]
        val_scores = None
        if validation_results:
            val_scores = _average_scores([validation_results[index]], ap)
        steps.append(SelectionStep(added, scores, gain, float(np.mean(fold_costs)), val_scores))
    return steps


def select_members(
    features_by_dataset: FeaturesByDataset,
    scoring: ScoringOptions,
    split: str = "auto",
    recommend: bool = True,
    evaluators: Sequence[WeightEvaluator] = (),
) -> Selection:
    """Start from the best member, and repeatedly add the member that gives the best fusion.

    Args:
        features_by_dataset: The aligned members on each test set.
        scoring: The options for every candidate, so the last step scores as the full fusion does.
            Members of weight 0 are excluded.
        split: The identities to select on, from `SELECTION_SPLITS`.
        recommend: If False, cross-validation makes no final selection.
        evaluators: One for each test set, if the caller reuses their cached distances.
    """
    check_choice("selection set", split, SELECTION_SPLITS)
    members = features_by_dataset[0]
    dimensions = [member.dimension for member in members]
    weights = np.array(Fusion.from_scoring(dimensions, scoring).weights)
    criterion = _get_criterion(members[0])
    if split == "auto":
        has_validation = all(member.val is not None or member.on == "val" for member in members)
        split = "val" if has_validation else "folds"
    if split != "test" and len(features_by_dataset) > 1:
        raise ScoringError(
            f"Cannot select on {split!r} with {len(features_by_dataset)} test sets, which may "
            "share identities. Use --on test."
        )

    def search_greedily(
        evaluators: Sequence[WeightEvaluator], subset_mask: np.ndarray | None = None
    ) -> tuple[list[int], int]:
        """Return the member indices in order of addition, and the length of the best prefix."""
        order: list[int] = []
        step_values = []
        remaining = [index for index, weight in enumerate(weights) if weight]
        while remaining:
            candidates = np.array([_mask_weights(weights, [*order, index]) for index in remaining])
            dataset_results = [
                evaluator.evaluate_candidates(candidates, exact=False, subset_mask=subset_mask)
                for evaluator in evaluators
            ]
            values = []
            for candidate_results in zip(*dataset_results):
                scores = _average_scores(candidate_results, scoring.ap)
                values.append(np.mean([scores[name] for name in criterion]))
            order.append(remaining.pop(int(np.argmax(values))))
            step_values.append(max(values))
        return order, int(np.argmax(step_values)) + 1

    def search_fold(fold_mask: np.ndarray) -> list[int]:
        """Return the greedy order on the images of one fold."""
        if evaluators[0].supports_subsets:
            return search_greedily(evaluators, fold_mask)[0]
        fold_evaluator = build_weight_evaluator(_take_subset(members, fold_mask), scoring)
        return search_greedily([fold_evaluator])[0]

    def evaluate_prefixes(
        evaluator: WeightEvaluator, order: list[int], fold_mask: np.ndarray | None = None
    ) -> list[PerQueryResults]:
        candidates = [_mask_weights(weights, order[:size]) for size in range(1, len(order) + 1)]
        return evaluator.evaluate_candidates(
            np.array(candidates), exact=True, subset_mask=fold_mask
        )

    if not evaluators:
        evaluators = [
            build_weight_evaluator(dataset_members, scoring, 1 / len(features_by_dataset))
            for dataset_members in features_by_dataset
        ]
    validation_results: list[PerQueryResults] = []
    if split == "folds":
        fold_masks = _make_fold_masks(members[0])
        # Each fold is scored with the order that was selected on the other fold.
        fold_orders = [search_fold(fold_mask) for fold_mask in reversed(fold_masks)]
        fold_results = [
            evaluate_prefixes(evaluators[0], fold_order, fold_mask)
            for fold_mask, fold_order in zip(fold_masks, fold_orders)
        ]
        dataset_results = [[PerQueryResults.concatenate(step) for step in zip(*fold_results)]]
        order, selected_count = search_greedily(evaluators) if recommend else ([], 0)
    else:
        if split == "val":
            validation = require_validation_view(members, "Selection")
            validation_evaluator = build_weight_evaluator(validation, scoring)
            order, selected_count = search_greedily([validation_evaluator])
            validation_results = evaluate_prefixes(validation_evaluator, order)
        else:
            order, selected_count = search_greedily(evaluators)
        fold_orders = [order]
        dataset_results = [evaluate_prefixes(evaluator, order) for evaluator in evaluators]

    steps = _build_steps(members, fold_orders, dataset_results, validation_results, scoring.ap)
    ordered_members = [members[index] for index in order]
    selected_weights = weights[order[:selected_count]].tolist()
    if scoring.fusion == "learned" and recommend:
        validation = require_validation_view(ordered_members[:selected_count], "Learning")
        selected_weights = learn_weights(validation)
    names = [member.name for member in ordered_members]
    return Selection(
        on=split,
        fusion=scoring.fusion,
        steps=steps,
        order=names,
        selected=names[:selected_count],
        weights=selected_weights,
        scored=members[0].on,
        costs=np.cumsum([member.ms_per_image for member in ordered_members]).tolist(),
    )
