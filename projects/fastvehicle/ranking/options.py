"""The options that affect a score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastvehicle.data.dataset import ImageTable
from fastvehicle.utils.errors import UserError, check_choice

METRICS = ("cosine", "euclidean")
FILTERS = ("hard", "soft")
AP_RULES = ("step", "trapezoid")
TRACK_RULES = ("nearest", "mean")
MAX_NEIGHBORS = 1000


@dataclass(frozen=True)
class Rerank:
    """Settings of k-reciprocal re-ranking (Zhong et al., CVPR 2017).

    Args:
        k1: How many neighbors of an image are checked for being reciprocal.
        k2: Over how many neighbors an image's encoding is averaged.
        lambda_value: The weight of the original distance in the result, from 0 to 1.

    Example:
        >>> scores = fastvehicle.evaluate("a.npz", rerank=fastvehicle.Rerank(k1=10, k2=3))
        >>> print(scores.scoring.rerank)
        k-reciprocal (k1 10, k2 3, lambda 0.3)
    """

    k1: int = 20
    k2: int = 6
    lambda_value: float = 0.3

    def to_dict(self) -> dict[str, Any]:
        """Return the `rerank` entry of a row's options."""
        return {
            "k1": self.k1,
            "k2": self.k2,
            "lambda_value": self.lambda_value,
        }

    def __post_init__(self) -> None:
        are_sizes_valid = all(1 <= k <= MAX_NEIGHBORS for k in (self.k1, self.k2))
        if not (are_sizes_valid and 0 <= self.lambda_value <= 1):
            raise UserError(
                f"Re-ranking needs k1 and k2 from 1 to {MAX_NEIGHBORS} and lambda from 0 to 1, "
                f"not {self}."
            )

    def __str__(self) -> str:
        return f"k-reciprocal (k1 {self.k1}, k2 {self.k2}, lambda {self.lambda_value:g})"


@dataclass(frozen=True)
class QueryExpansionConfig:
    """Settings of average query expansion, as in fast-reid's TEST.AQE."""

    k: int = 5
    alpha: float = 3.0
    times: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Return the `expansion` entry of a row's options."""
        return {
            "k": self.k,
            "alpha": self.alpha,
            "times": self.times,
        }

    def __post_init__(self) -> None:
        if not 1 <= self.k <= MAX_NEIGHBORS:
            raise UserError(f"Query expansion needs k from 1 to {MAX_NEIGHBORS}, not {self.k}.")

    def __str__(self) -> str:
        return f"query expansion (k {self.k}, alpha {self.alpha:g}, {self.times}x)"


@dataclass(frozen=True)
class ScoringOptions:
    """The options for fusing members, post-processing their distances and scoring the ranking.

    Attributes:
        weights: Overrides the weights of the fusion rule.
        attributes: The attributes that the filter uses. If empty, all that were predicted.
        penalties: The soft filter's weights. If None, they are learned on validation identities.
        dc_weight: The weight of pairwise DC. If None, it is learned on validation identities.
        travel_times: The training images to fit the travel-time prior on.
    """

    fusion: str = "mean"
    weights: Sequence[float] | None = None
    metric: str | None = None
    centre_cameras: bool = False
    expansion: QueryExpansionConfig | None = None
    rerank: Rerank | None = None
    filter: str | None = None
    attributes: Sequence[str] = ()
    penalties: Mapping[str, float] | None = None
    dc: bool = False
    dc_weight: float | None = None
    dc_shortlist: int = 100
    ap: str = "step"
    roc: bool = False
    tracks: str | None = None
    refine: bool = False
    travel_times: ImageTable | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_choice("metric", self.metric or METRICS[0], METRICS)
        check_choice("attribute filter", self.filter or FILTERS[0], FILTERS)
        check_choice("AP rule", self.ap, AP_RULES)
        check_choice("way to score tracks", str(self.tracks or TRACK_RULES[0]), TRACK_RULES)
        if self.refine and self.rerank:
            raise UserError(
                "`refine` selects its own re-ranking, so give only one of `refine` and `rerank`."
            )
        if self.dc and self.tracks == "mean":
            raise UserError(
                'DC matching compares single images, so `tracks` must be "nearest", got "mean".'
            )
        if self.weights is not None:
            are_non_negative = all(math.isfinite(weight) and weight >= 0 for weight in self.weights)
            if not (are_non_negative and sum(self.weights) > 0):
                raise UserError(f"Weights must not be negative or all zero: {list(self.weights)}.")

    @classmethod
    def from_options(
        cls,
        rerank: bool | Rerank | None = None,
        expansion: bool | QueryExpansionConfig | None = None,
        filter: str | None = None,
        attributes: object = None,
        tracks: str | None = None,
        **options: Any,
    ) -> "ScoringOptions":
        """Interpret a user's options. The command line, the Python API and configs all call this.

        True selects the default settings of `rerank` and `expansion`. `attributes` is an optional
        attribute model, which enables the hard filter unless `filter` is set.
        """
        if not isinstance(rerank, Rerank):
            rerank = Rerank() if rerank else None
        if expansion is True:
            expansion = QueryExpansionConfig()
        has_attribute_model = not isinstance(attributes, str | None) or bool(attributes)
        if not filter:
            filter = "hard" if has_attribute_model else None
        return cls(
            rerank=rerank,
            expansion=expansion or None,
            filter=filter,
            tracks=tracks or None,
            **options,
        )

    @property
    def has_reranking(self) -> bool:
        """Whether re-ranking is enabled, whose scores are reported beside the base scores."""
        return bool(self.rerank or self.refine) or self.travel_times is not None

    def without_reranking(self) -> "ScoringOptions":
        """Return these options without re-ranking, refining and travel times."""
        return replace(self, rerank=None, refine=False, travel_times=None)

    def for_validation(self, has_tracks: bool) -> "ScoringOptions":
        """Return the options for a validation split, which ranks images unless `has_tracks`."""
        return self if has_tracks else replace(self, tracks=None)

    def to_dict(self) -> dict[str, Any]:
        """Return a result row's options. Those added since release 0.1.0 appear only if set."""
        # Recipe digests hash these keys in this order.
        stored: dict[str, Any] = {
            "fusion": self.fusion,
            "weights": self.weights,
            "metric": self.metric,
            "centre_cameras": self.centre_cameras,
            "expansion": self.expansion.to_dict() if self.expansion else None,
            "rerank": self.rerank.to_dict() if self.rerank else None,
            "filter": self.filter,
            "attributes": self.attributes,
            "penalties": self.penalties,
            "dc": self.dc,
            "dc_weight": self.dc_weight,
            "dc_shortlist": self.dc_shortlist,
            "ap": self.ap,
            "roc": self.roc,
        }
        if self.tracks:
            stored["tracks"] = self.tracks
        if self.refine:
            stored["refine"] = self.refine
        if self.travel_times is not None:
            stored["travel_times"] = True
        return stored

    def without_fusion(self) -> "ScoringOptions":
        """Return these options with the default fusion, for a model that is fused already."""
        return replace(self, fusion="mean", weights=None)
