"""Score aligned members, and compare two sets of scores query by query."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.evaluation.ranks import compute_query_results
from fastvehicle.evaluation.statistics import (
    PairedDifference,
    compute_confidence_interval,
    compute_paired_difference,
)
from fastvehicle.evaluation.weight_search import build_selected_distance, fit_scoring_options
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.distances import Distance
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import (
    encode_identities,
    iter_evaluation_splits,
    require_matches,
    resolve_protocol,
    shorten_paths,
)
from fastvehicle.utils.errors import UserError, check_choice
from fastvehicle.utils.memory import Array

if TYPE_CHECKING:
    from fastvehicle.ranking.postprocess.refine import RefinementSelection


class Scores(Mapping[str, float]):
    """What `evaluate` returns: a mapping of `mAP`, `Rank-1`, `Rank-5`, `Rank-10` and `mINP` in percent.

    `TPR@FPR=...` rates, if asked for, are fractions, as in fast-reid.

    Args:
        members: The aligned feature sets that were scored.
        scoring: The options, with any weights that were learned.
        outcomes: Each query's scores, and the ranks of its true matches.
        choice: The selected refinement, if one was requested. `str(choice)` describes it.

    Example:
        >>> scores = fastvehicle.evaluate("a.npz")
        >>> low, high = scores.intervals["mAP"]
        >>> low < scores["mAP"] < high, scores.queries, scores.unmatched
        (True, 30, 0)
    """

    def __init__(
        self,
        members: Sequence[FeatureSet],
        scoring: ScoringOptions,
        outcomes: PerQueryResults,
        choice: "RefinementSelection | None" = None,
    ) -> None:
        self.members = members
        self.scoring = scoring
        self.outcomes = outcomes
        self.choice = choice
        self._measures = outcomes.compute_measures(scoring.ap)
        self._values = {name: 100 * float(values.mean()) for name, values in self._measures.items()}
        for name, accepted in outcomes.accepted.items():
            self._values[name] = float(accepted.sum() / outcomes.match_counts.sum())

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        items = [f"{name}={value:.2f}" for name, value in self.items()]
        if self.scoring.tracks:
            items.append(f"tracks={self.scoring.tracks!r}")
        if self.choice:
            items.append(f"refined={str(self.choice)!r}")
        if self.members[0].on != "test":
            items.append(f"on={self.members[0].on!r}")
        return f"Scores({', '.join(items)})"

    @cached_property
    def plain(self) -> "Scores":
        """The scores without re-ranking, refining and travel times."""
        if not self.scoring.has_reranking:
            return self
        return evaluate_features(self.members, self.scoring.without_reranking())

    def minus(self, other: "Scores", measure: str = "mAP") -> PairedDifference:
        """Subtract the score of `other` on the same test set, in points, paired by query.

        The result has the `value`, its 95% interval from `low` to `high`, and the p-value `p`.

        Args:
            other: Scores of the same images, which may be listed in another order.
            measure: "mAP", "Rank-1", "Rank-5", "Rank-10" or "mINP".

        Example:
            >>> gain = fastvehicle.evaluate(["a.npz", "b.npz"]).minus(fastvehicle.evaluate("a.npz"))
            >>> gain.low < gain.value < gain.high
            True
        """
        check_choice("measure", measure, list(self._measures))
        order, other_order = align_query_results(self, other)
        identities = encode_identities(self.members[0])[self.outcomes.queries[order]]
        difference = compute_paired_difference(
            self._measures[measure][order], other._measures[measure][other_order], identities
        )
        return PairedDifference(
            100 * difference.value, 100 * difference.low, 100 * difference.high, difference.p
        )

    @property
    def queries(self) -> int:
        """The number of scored queries in each draw."""
        return int((self.outcomes.draws == 0).sum())

    @property
    def unmatched(self) -> int:
        """The number of queries without a true match, which every score excludes."""
        return len(self.members[0].query) - self.queries

    @property
    def cmc(self) -> np.ndarray:
        """Rank-1 to Rank-50 in percent."""
        return 100 * self.outcomes.compute_cmc()

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% confidence interval of every score."""
        identities = encode_identities(self.members[0])[self.outcomes.queries]
        intervals = {}
        for name, values in self._measures.items():
            low, high = compute_confidence_interval(values, identities)
            intervals[name] = (100 * low, 100 * high)
        for name, accepted in self.outcomes.accepted.items():
            intervals[name] = compute_confidence_interval(
                accepted, identities, self.outcomes.match_counts
            )
        return intervals

    @property
    def draw_spread(self) -> dict[str, float]:
        """Each score's standard deviation over the gallery draws. Empty if there is one gallery."""
        draws = self.outcomes.draws
        if not draws.any():
            return {}
        deviations = {}
        for name, values in self._measures.items():
            draw_means = np.bincount(draws, values) / np.bincount(draws)
            deviations[name] = 100 * float(draw_means.std(ddof=1))
        return deviations


def evaluate_features(
    members: Sequence[FeatureSet],
    scoring: ScoringOptions,
    preview_count: int = 0,
    cached_distance: Distance | None = None,
) -> Scores:
    """Score the fusion of aligned `members`. Every ranking score is computed here.

    Args:
        members: The feature sets that `prepare_features` returned.
        scoring: The options. Any weights that they leave to be learned are fitted first.
        preview_count: The number of top-ranked images per query to store for display.
        cached_distance: The distances of the first gallery draw, if already computed.
    """
    scoring = fit_scoring_options(members, scoring)
    refinement = None
    draw_results = []
    for evaluation_split in iter_evaluation_splits(members, scoring.tracks):
        require_matches(members[0], evaluation_split.ground_truth)
        if cached_distance and evaluation_split.draw == 0:
            distance = cached_distance
        else:
            distance, refinement = build_selected_distance(
                evaluation_split.members, scoring, refinement
            )
        results = compute_query_results(distance, evaluation_split, preview_count, scoring.roc)
        draw_results.append(results)
        del distance  # Otherwise the distances of two draws would be in memory at once.
    return Scores(members, scoring, PerQueryResults.concatenate(draw_results), refinement)


def align_query_results(first: Scores, second: Scores) -> list[Array]:
    """Return one permutation of each `outcomes`, under which both list the same queries in order.

    Raises UserError unless both scores are of the same images under the same protocol.
    """
    both_scores = (first, second)
    feature_sets = [scores.members[0] for scores in both_scores]
    settings = {
        "split": {features.on for features in feature_sets},
        "protocol": set(map(resolve_protocol, feature_sets)),
        "AP rule": {scores.scoring.ap for scores in both_scores},
        "gallery": {"tracks" if scores.scoring.tracks else "images" for scores in both_scores},
    }
    for name, values in settings.items():
        if len(values) > 1:
            raise UserError(f"These scores differ in their {name}: {' and '.join(sorted(values))}.")
    align_members(feature_sets)  # Raises if the images or their labels differ.
    has_paths = all(
        features.query.paths is not None and features.gallery.paths is not None
        for features in feature_sets
    )
    orders = []
    for features, scores in zip(feature_sets, both_scores):
        query_keys = scores.outcomes.queries
        if has_paths:
            paths = np.concatenate([shorten_paths(features.query), shorten_paths(features.gallery)])
            query_keys = paths[query_keys]
        orders.append(np.lexsort((query_keys, scores.outcomes.draws)))
    if len(orders[0]) != len(orders[1]):
        raise UserError(
            f"These scores cannot be paired: they have {len(orders[0])} and {len(orders[1])} "
            "scored queries."
        )
    return orders
