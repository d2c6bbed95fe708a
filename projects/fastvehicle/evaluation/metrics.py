"""Metrics: per-query AP, CMC and mINP, true-positive rates, and attribute accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastvehicle.data.dataset import ATTRIBUTES
from fastvehicle.data.leakage import check_no_leakage
from fastvehicle.evaluation.statistics import compute_confidence_interval
from fastvehicle.ranking.features import FeatureSet, Split, select_columns
from fastvehicle.ranking.protocol import GroundTruth, SameIdentityPairs
from fastvehicle.utils.memory import Array

CMC_RANKS = (1, 5, 10)
FALSE_POSITIVE_RATES = {f"TPR@FPR={rate:.0e}": rate for rate in (1e-4, 1e-3, 1e-2)}


@dataclass(frozen=True, eq=False)
class PerQueryResults:
    """The ranking results, with one entry per gallery draw and query that has a true match.

    Images are indexed through the queries, then the gallery.

    Attributes:
        queries: (entries,) image index of the query.
        draws: (entries,) index of the gallery draw.
        match_counts: (entries,) number of true matches.
        matches: The image indices of the stored matches, ordered by entry and then by rank.
        ranks: The 1-based ranks of `matches`.
        nearest_negatives: (entries, preview_count) nearest negative images, padded with -1.
        stored_counts: (entries,) number of best matches in `matches`. It equals `match_counts`
            unless they were truncated, as in a test with over a million same-identity pairs.
        last_ranks: (entries,) rank of the last true match, stored or not.
        step_ap: (entries,) average precision over all true matches.
        trapezoid_ap: The same under the trapezoid rule.
        accepted: For each false-positive rate, the (entries,) number of accepted matches.
    """

    queries: np.ndarray
    draws: np.ndarray
    match_counts: np.ndarray
    matches: np.ndarray
    ranks: np.ndarray
    nearest_negatives: np.ndarray
    stored_counts: np.ndarray
    last_ranks: np.ndarray
    step_ap: np.ndarray
    trapezoid_ap: np.ndarray
    accepted: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_ranks(
        cls,
        queries: Array,
        draws: Array,
        match_counts: Array,
        matches: Array,
        ranks: Array,
        nearest_negatives: Array,
    ) -> "PerQueryResults":
        """Build the results from the ranks of all true matches of each entry."""
        starts = np.cumsum(match_counts) - match_counts
        hit_counts = np.arange(1, len(ranks) + 1) - np.repeat(starts, match_counts)
        precision = hit_counts / ranks
        previous_precision = np.where(ranks > 1, (hit_counts - 1) / np.maximum(ranks - 1, 1), 1)
        trapezoid_precision = (precision + previous_precision) / 2
        return cls(
            queries=queries,
            draws=draws,
            match_counts=match_counts,
            matches=matches,
            ranks=ranks,
            nearest_negatives=nearest_negatives,
            stored_counts=match_counts,
            last_ranks=ranks[starts + match_counts - 1],
            step_ap=np.add.reduceat(precision, starts) / match_counts,
            trapezoid_ap=np.add.reduceat(trapezoid_precision, starts) / match_counts,
        )

    @property
    def starts(self) -> np.ndarray:
        """The offset of each entry's matches in `matches` and `ranks`."""
        return np.cumsum(self.stored_counts) - self.stored_counts

    @property
    def first_ranks(self) -> np.ndarray:
        """The rank of each entry's best match."""
        return self.ranks[self.starts]

    def get_average_precision(self, rule: str = "step") -> np.ndarray:
        """Return each entry's AP. "trapezoid" averages the precision at and before each match."""
        return self.trapezoid_ap if rule == "trapezoid" else self.step_ap

    def compute_measures(self, ap: str = "step") -> dict[str, np.ndarray]:
        """Return the (entries,) values in [0, 1] of each score that is a mean over queries."""
        return {
            "mAP": self.get_average_precision(ap),
            **{f"Rank-{k}": 1.0 * (self.first_ranks <= k) for k in CMC_RANKS},
            "mINP": self.match_counts / self.last_ranks,
        }

    def compute_cmc(self, depth: int = 50) -> np.ndarray:
        """Return the fraction of queries with a match at or before rank 1, 2, ... `depth`."""
        hits = np.bincount(np.minimum(self.first_ranks, depth + 1), minlength=depth + 2)
        return np.cumsum(hits)[1 : depth + 1] / len(self.queries)

    def get_top_results(self, entry: int) -> list[tuple[int, bool]]:
        """Return the top `preview_count` (image, is_match), with matches at their exact ranks."""
        start = self.starts[entry]
        stored = slice(start, start + self.stored_counts[entry])
        match_by_rank = dict(zip(self.ranks[stored].tolist(), self.matches[stored].tolist()))
        negatives = iter(self.nearest_negatives[entry].tolist())
        top_results = []
        for rank in range(1, self.nearest_negatives.shape[1] + 1):
            is_match = rank in match_by_rank
            image = match_by_rank[rank] if is_match else next(negatives)
            if image >= 0:
                top_results.append((image, is_match))
        return top_results

    def truncate_matches(self, max_count: int) -> "PerQueryResults":
        """Return a copy with the same scores that stores only each entry's best `max_count` matches."""
        match_indices = np.arange(len(self.ranks)) - np.repeat(self.starts, self.stored_counts)
        keep_mask = match_indices < max_count
        return replace(
            self,
            stored_counts=np.minimum(self.stored_counts, max_count),
            matches=self.matches[keep_mask],
            ranks=self.ranks[keep_mask],
        )

    def select_entries(self, entry_mask: np.ndarray) -> "PerQueryResults":
        """Return the entries where the boolean `entry_mask` is True, without `accepted`."""
        match_mask = np.repeat(entry_mask, self.stored_counts)
        arrays = {}
        for name in _ARRAY_FIELDS:
            mask = match_mask if name in ("matches", "ranks") else entry_mask
            arrays[name] = getattr(self, name)[mask]
        return PerQueryResults(**arrays)

    @classmethod
    def concatenate(cls, chunks: Sequence["PerQueryResults"]) -> "PerQueryResults":
        """Concatenate the entries of `chunks`."""
        arrays = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in _ARRAY_FIELDS
        }
        accepted = {
            name: np.concatenate([chunk.accepted[name] for chunk in chunks])
            for name in chunks[0].accepted
        }
        return cls(**arrays, accepted=accepted)


_ARRAY_FIELDS = [item.name for item in fields(PerQueryResults) if item.name != "accepted"]


class RocAccumulator:
    """Counts the true matches accepted at each of `FALSE_POSITIVE_RATES`.

    The thresholds need only the smallest 1% of the different-identity distances. Pass every
    query's distances to `add_distances`. If `ground_truth.has_many_pairs`, the matches' distances
    are not stored, so pass all distances to `count_accepted` in a second pass.
    """

    def __init__(self, ground_truth: GroundTruth) -> None:
        self._ground_truth = ground_truth
        query_count = len(ground_truth.sizes)
        self._negative_count = query_count * len(ground_truth.order) - int(ground_truth.sizes.sum())
        self._required_count = int(max(FALSE_POSITIVE_RATES.values()) * self._negative_count) + 1
        self._pair_distances: list[tuple[slice, Array]] = []
        self._accepted_counts = np.zeros((len(FALSE_POSITIVE_RATES), query_count), np.int64)
        self._smallest_negatives: list[Array] = []
        self._max_distance = np.inf

    def add_distances(self, values: Array, queries: slice) -> None:
        """Accumulate the (queries, gallery) distances `values`."""
        pairs = self._ground_truth.get_pairs(queries)
        if not self._ground_truth.has_many_pairs:
            self._pair_distances.append((queries, values[pairs.rows, pairs.columns]))
        keep_mask = values < self._max_distance
        keep_mask[pairs.rows, pairs.columns] = False
        self._smallest_negatives.append(values[keep_mask])
        if sum(map(len, self._smallest_negatives)) > 2 * self._required_count:
            negatives = np.concatenate(self._smallest_negatives)
            negatives.partition(self._required_count - 1)
            self._smallest_negatives = [negatives[: self._required_count].copy()]
            self._max_distance = negatives[self._required_count - 1]

    def count_accepted(self, values: Array, queries: slice) -> None:
        """Count the accepted matches of `queries`. Call it after the last `add_distances`."""
        pairs = self._ground_truth.get_pairs(queries)
        self._count_accepted_pairs(queries, pairs, values[pairs.rows, pairs.columns])

    def finalize_counts(self) -> dict[str, Array]:
        """Return, for each rate, the number of accepted matches of each query that has matches."""
        for queries, distances in self._pair_distances:
            self._count_accepted_pairs(queries, self._ground_truth.get_pairs(queries), distances)
        has_matches = self._ground_truth.match_counts > 0
        return dict(zip(FALSE_POSITIVE_RATES, self._accepted_counts[:, has_matches]))

    @cached_property
    def _thresholds(self) -> Array:
        """For each rate, the largest distance threshold that does not exceed that rate."""
        negatives = np.concatenate([*self._smallest_negatives, np.full(1, np.inf, np.float32)])
        negatives.sort()
        indices = [int(rate * self._negative_count) for rate in FALSE_POSITIVE_RATES.values()]
        return negatives[indices]

    def _count_accepted_pairs(
        self, queries: slice, pairs: SameIdentityPairs, distances: Array
    ) -> None:
        for counts, threshold in zip(self._accepted_counts[:, queries], self._thresholds):
            accepted_rows = pairs.rows[pairs.is_match & (distances < threshold)]
            counts[:] = np.bincount(accepted_rows, minlength=len(counts))


@dataclass(frozen=True)
class AttributeScores:
    """`color_accuracy` and `type_accuracy` in percent, their intervals, and confusion matrices."""

    scores: dict[str, Any]
    intervals: dict[str, tuple[float, float]]
    confusion: dict[str, Any]


def compute_attribute_scores(features: FeatureSet) -> AttributeScores:
    """Score the attribute predictions, counting each labeled test image once.

    The accuracy of an attribute without labels or predictions is None.
    """
    check_no_leakage(features.source, features.dataset, features.trained_vehicles)
    test_split = Split.concatenate([features.query, features.gallery])
    if test_split.paths is None:  # Each row is then a separate image.
        test_split = replace(
            test_split, paths=np.array([f"row {row}" for row in range(len(test_split))])
        )
    images = select_columns([test_split], ("paths", "labels", "cameras", "tracks"))
    unique_rows = np.unique(images.paths, return_index=True)[1]
    test_split = test_split.take(unique_rows)
    vehicles = np.array(images.vehicles)[unique_rows]
    result = AttributeScores({f"{name}_accuracy": None for name in ATTRIBUTES}, {}, {})
    for name, classes in features.classes.items():
        if name not in test_split.extras:
            continue
        is_labeled = test_split.extras[name] != ""
        if not is_labeled.any():
            continue
        labels = test_split.extras[name][is_labeled]
        probabilities = test_split.extras[f"{name}_prob"][is_labeled]
        predictions = np.array(classes)[probabilities.argmax(axis=1)]
        is_correct = labels == predictions
        low, high = compute_confidence_interval(1.0 * is_correct, vehicles[is_labeled])
        result.scores[f"{name}_accuracy"] = 100 * float(np.mean(is_correct))
        result.intervals[f"{name}_accuracy"] = (100 * low, 100 * high)
        result.confusion[name] = _compute_confusion_matrix(labels, predictions, classes)
    return result


def _compute_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Return the class names, the (true, predicted) counts, and each class's accuracy in percent.

    A label that is not in the trained `classes` gets a row too, and counts as misclassified.
    """
    names = np.union1d(classes, labels)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (np.searchsorted(names, labels), np.searchsorted(names, predictions)), 1)
    totals = counts.sum(axis=1)
    accuracy = 100 * counts.diagonal() / np.where(totals, totals, np.nan)
    return {"classes": names.tolist(), "counts": counts.tolist(), "accuracy": accuracy.tolist()}
