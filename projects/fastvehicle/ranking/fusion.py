"""Fusion rules, which set the members' weights and whether their features are normalized."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastvehicle.ranking.features import FeatureSet, Split, list_matrix_sources
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.vectors import ConcatenatedFeatures, WeightedFeatures, compute_reciprocals
from fastvehicle.utils.errors import ScoringError, check_choice

# How often GMBFF's MFM repeats each of its ten branch sizes.
_MFM_SIZES = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
MFM_REPEATS = dict(zip(_MFM_SIZES, (32, 16, 11, 8, 6, 4, 3, 2, 1, 1)))


@dataclass(frozen=True)
class Rule:
    """A way to fuse members. An entry in `RULES` is a value for `--fusion` and TEST.FUSION.METHOD.

    Args:
        unit: Whether each member's features are first scaled to length one.
        weight: Maps a member's dimension to the factor on its squared distance.

    Example:
        >>> RULES["wide"] = Rule(unit=True, weight=lambda dimension: dimension**0.5)
        >>> fastvehicle.evaluate(["a.npz", "b.npz"], fusion="wide").scoring.fusion
        'wide'
        >>> del RULES["wide"]
    """

    unit: bool
    weight: Callable[[int], float] = lambda dimension: 1.0


RULES = {
    "mean": Rule(unit=True),
    "sfm": Rule(unit=False),
    # Repeating a branch r times equals weighting its squared distance by r.
    "mfm": Rule(unit=False, weight=lambda dimension: MFM_REPEATS.get(dimension, 4096 / dimension)),
    "learned": Rule(unit=True),
}


def get_fusion_rule(name: str) -> Rule:
    """Return `RULES[name]`, or raise an error that lists the valid names."""
    check_choice("fusion", name, list(RULES))
    return RULES[name]


@dataclass(frozen=True)
class Fusion:
    """Concatenates members, each normalized if `unit` and scaled by the square root of its weight.

    This weights a member's squared distance as repeating the member `weight` times would.
    """

    weights: Sequence[float]
    unit: bool

    def __repr__(self) -> str:
        # The digests of fused rows hash this text, so it must never change.
        return f"Fusion(weights={self.weights!r}, unit={self.unit!r})"

    def to_dict(self) -> dict[str, Any]:
        """Return the `fusion` entry of model.json."""
        return {
            "weights": self.weights,
            "unit": self.unit,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            weights=stored["weights"],
            unit=stored["unit"],
        )

    @classmethod
    def from_scoring(cls, dimensions: Sequence[int], scoring: ScoringOptions) -> "Fusion":
        """Build the fusion that `scoring` specifies, for members with these `dimensions`."""
        rule = get_fusion_rule(scoring.fusion)
        weights = scoring.weights
        if weights is None:
            if not all(dimensions) and rule.weight is not Rule.weight:
                raise ScoringError(
                    f"The fusion {scoring.fusion} weights members by their dimension, which a "
                    "distance matrix lacks. Give weights, or use mean or sfm."
                )
            weights = [rule.weight(dimension) for dimension in dimensions]
            replace(scoring, weights=weights)  # Validates the weights from a custom rule.
        if len(weights) != len(dimensions):
            raise ScoringError(f"There are {len(weights)} weights for {len(dimensions)} members.")
        return cls([float(weight) for weight in weights], rule.unit)

    def fuse_splits(self, splits: Sequence[Split]) -> ConcatenatedFeatures:
        """Return the lazily fused vectors of one split per member.

        A single member is not normalized, because its metric may use the lengths.
        """
        should_normalize = self.unit and len(splits) > 1
        segments = []
        for split, weight in zip(splits, self.weights):
            scales = compute_reciprocals(split.lengths) if should_normalize else np.ones(len(split))
            if weight > 0:
                segments.append(WeightedFeatures(split.features, split.lengths, scales, weight))
        return ConcatenatedFeatures(segments)


def resolve_metric(members: Sequence[FeatureSet], scoring: ScoringOptions) -> str:
    """Return the metric on the fused vector. For normalized members, both metrics rank equally."""
    if list_matrix_sources(members):
        return "given"
    if not get_fusion_rule(scoring.fusion).unit:
        return scoring.metric or "euclidean"
    if len(members) > 1:
        return "cosine"
    return scoring.metric or members[0].metric or "cosine"


def derive_member_scoring(member: FeatureSet, scoring: ScoringOptions) -> ScoringOptions:
    """Return the options for scoring `member` by itself, from those of its fusion."""
    dc = scoring.dc and "dc_map" in member.query.extras
    if member.distances is not None:
        return replace(scoring.without_fusion(), metric=None, dc=dc)
    return replace(scoring, weights=None, dc=dc)


def is_sum_of_metrics(members: Sequence[FeatureSet], scoring: ScoringOptions) -> bool:
    """Return whether the fusion ranks images as a weighted sum of its members' metrics does."""
    stages = (scoring.centre_cameras, scoring.expansion, scoring.filter, scoring.dc, scoring.tracks)
    if any(stages) or scoring.has_reranking or list_matrix_sources(members):
        return False
    return get_fusion_rule(scoring.fusion).unit or scoring.metric != "cosine"
