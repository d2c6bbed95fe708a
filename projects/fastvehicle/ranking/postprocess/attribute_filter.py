"""Hard and soft attribute filters. They read predicted colors and types, never the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastvehicle.data.dataset import ATTRIBUTES
from fastvehicle.ranking.distances import (
    VALUE_TOLERANCE,
    Distance,
    DistanceBlock,
    EmbeddingDistance,
)
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.utils.errors import ScoringError
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import map_parallel, partition_rows

# For each attribute, the (N, classes) probabilities of the queries and of the gallery.
AttributeProbabilities = Mapping[str, tuple[Array, Array]]


class AttributePenaltyDistance(Distance):
    """`base + weight * (1 - query[row] @ gallery[column])`, for (N, classes) probabilities."""

    def __init__(self, base: Distance, query: Array, gallery: Array, weight: float) -> None:
        self.base = base
        self.shape = base.shape
        self.weight = weight
        self.query = query.astype(np.float32)
        self.gallery = gallery.astype(np.float32)
        self.upper_bound = base.upper_bound + weight
        # Products of zeros and ones are exact.
        is_binary = np.isin(query, (0, 1)).all()
        self.rounding_error = 0.0 if is_binary else 4 * VALUE_TOLERANCE * weight

    def get_base_metric(self) -> EmbeddingDistance | None:
        return self.base.get_base_metric()

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        block = self.base.compute_block(rows, out)
        query = self.query[rows]

        def add_penalties(chunk: slice) -> None:
            block.values[chunk] += np.float32(self.weight) * (1 - query[chunk] @ self.gallery.T)

        map_parallel(add_penalties, partition_rows(len(query), (1 << 20) // self.shape[1]))
        return DistanceBlock(block.values, block.tolerance + self.rounding_error)

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        agreement = (self.query[rows].astype(np.float64) * self.gallery[columns]).sum(axis=1)
        return self.base.compute_exact(rows, columns) + self.weight * (1 - agreement)


def attach_predictions(members: Sequence[FeatureSet], predictor: FeatureSet) -> list[FeatureSet]:
    """Return `members` with the class probabilities of the aligned attribute model `predictor`."""
    if not any(name.endswith("_prob") for name in predictor.query.extras):
        raise ScoringError(f"{predictor.source} is not an attribute model: it predicts no class.")
    results = []
    for member in members:
        splits = {}
        for role in member.splits.keys() & predictor.splits.keys():
            split = member.splits[role]
            probabilities = {
                name: values
                for name, values in predictor.splits[role].extras.items()
                if name.endswith("_prob")
            }
            splits[role] = replace(split, extras={**split.extras, **probabilities})
        results.append(replace(member.with_splits(splits), classes=predictor.classes))
    return results


def get_attribute_probabilities(
    members: Sequence[FeatureSet], requested_names: Sequence[str]
) -> AttributeProbabilities:
    """Return the probabilities of the requested attributes, or of all if none is requested."""
    probabilities = {}
    for name in requested_names or ATTRIBUTES:
        key = f"{name}_prob"
        for member in members:
            if key in member.query.extras and key in member.gallery.extras:
                probabilities[name] = (member.query.extras[key], member.gallery.extras[key])
    if not probabilities or len(probabilities) < len(requested_names):
        description = " and ".join(requested_names) or "color or type"
        raise ScoringError(
            f"The attribute filter needs predicted {description}. "
            "Give an attribute model, or its features, with --attributes."
        )
    return probabilities


def apply_hard_filter(base: Distance, probabilities: AttributeProbabilities) -> Distance:
    """Rank first the images whose predicted attributes all equal the query's.

    The other images follow in their original order, so a wrong prediction still lowers the score.
    """
    predicted_classes = [
        np.concatenate([query.argmax(axis=1), gallery.argmax(axis=1)])
        for query, gallery in probabilities.values()
    ]
    combinations, codes = np.unique(
        np.stack(predicted_classes, axis=1), axis=0, return_inverse=True
    )
    indicators = np.eye(len(combinations), dtype=np.float32)[codes.ravel()]
    query, gallery = np.split(indicators, [base.shape[0]])
    return AttributePenaltyDistance(base, query, gallery, base.upper_bound)


def apply_soft_filter(
    base: Distance, probabilities: AttributeProbabilities, penalties: Mapping[str, float]
) -> Distance:
    """Add each attribute's penalty, times the probability that the two images differ in it."""
    for name, (query, gallery) in probabilities.items():
        if penalties.get(name):
            base = AttributePenaltyDistance(base, query, gallery, penalties[name])
    return base
