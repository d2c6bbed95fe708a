"""Build the distance pipeline: feature transforms, metric, re-ranking, rescoring, tracks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fastvehicle.ranking.distances import (
    Distance,
    EmbeddingDistance,
    MinTrackDistance,
    average_track_features,
)
from fastvehicle.ranking.features import (
    FeatureSet,
    Tracks,
    concatenate_columns,
    list_matrix_sources,
    require_features,
)
from fastvehicle.ranking.fusion import Fusion, resolve_metric
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.attribute_filter import (
    apply_hard_filter,
    apply_soft_filter,
    get_attribute_probabilities,
)
from fastvehicle.ranking.postprocess.dc import DCRescoredDistance
from fastvehicle.ranking.postprocess.query_expansion import expand_queries, subtract_camera_means
from fastvehicle.ranking.precomputed import PrecomputedDistance, WeightedSumDistance
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import ScoringError

# The modules that load SciPy are slow to import, so the stages that need them import them lazily.
if TYPE_CHECKING:
    from fastvehicle.ranking.postprocess.refine import MethodSelector, RefinementSelection


def build_distance(members: Sequence[FeatureSet], scoring: ScoringOptions) -> Distance:
    """Build the distance of aligned `members`. The learned fields of `scoring` must be set."""
    distance, _ = build_distance_and_selection(members, scoring)
    return distance


def build_distance_and_selection(
    members: Sequence[FeatureSet],
    scoring: ScoringOptions,
    selection: "RefinementSelection | None" = None,
    select_method: "MethodSelector | None" = None,
) -> tuple[Distance, "RefinementSelection | None"]:
    """Like `build_distance`, and also return the refinement that was applied.

    A provided `selection` is applied unchanged. Without `selection` and `select_method`, the
    refinement is selected from the unlabeled features.
    """
    distance: Distance
    if list_matrix_sources(members):
        distance = _build_matrix_distance(members, scoring)
    else:
        base_metric = build_base_metric(members, scoring)
        distance = base_metric
        if scoring.rerank:
            from fastvehicle.ranking.postprocess.k_reciprocal import rerank_k_reciprocal

            distance = rerank_k_reciprocal(base_metric, scoring.rerank)
        if scoring.refine:
            from fastvehicle.ranking.postprocess.k_reciprocal import check_image_count
            from fastvehicle.ranking.postprocess.refine import apply_refinement, build_refiner

            check_image_count(base_metric)
            refiner = build_refiner(base_metric, members[0], scoring)
            distance, selection = apply_refinement(refiner, selection, select_method)
    if scoring.tracks == "mean":
        tracks = Tracks.from_features(members[0])
        members = [tracks.aggregate_gallery(member) for member in members]
    distance = _apply_rescoring(distance, members, scoring)
    if scoring.tracks == "nearest":
        distance = MinTrackDistance(distance, Tracks.from_features(members[0]))
    return distance, selection


def build_base_metric(members: Sequence[FeatureSet], scoring: ScoringOptions) -> EmbeddingDistance:
    """Build the metric on the fused and transformed features, or on their track means."""
    metric = resolve_metric(members, scoring)
    fusion = Fusion.from_scoring([member.dimension for member in members], scoring)
    query = fusion.fuse_splits([member.query for member in members])
    gallery = fusion.fuse_splits([member.gallery for member in members])
    if scoring.centre_cameras:
        combined = query.concatenate(gallery)
        if metric == "cosine":
            combined = combined.normalize()
        cameras = concatenate_columns(members[0].query.cameras, members[0].gallery.cameras)
        centered = subtract_camera_means(combined, cameras)
        query, gallery = _split_query_and_gallery(centered, len(query))
    if scoring.expansion:
        expanded = expand_queries(query.concatenate(gallery), scoring.expansion)
        query, gallery = _split_query_and_gallery(expanded, len(query))
    if scoring.tracks == "mean":
        if metric == "cosine":
            gallery = gallery.normalize()
        gallery = average_track_features(gallery, Tracks.from_features(members[0]))
    return EmbeddingDistance(query, gallery, metric)


def get_dc_maps(members: Sequence[FeatureSet]) -> tuple[np.ndarray, np.ndarray]:
    """Return the query and gallery feature maps of the first member that has them."""
    for member in members:
        if "dc_map" in member.query.extras:
            return member.query.extras["dc_map"], member.gallery.extras["dc_map"]
    raise ScoringError('DC matching needs a member trained with MODEL.DC.MODE "pairwise".')


def _split_query_and_gallery(
    features: np.ndarray, query_count: int
) -> tuple[ConcatenatedFeatures, ConcatenatedFeatures]:
    query = ConcatenatedFeatures.from_array(features[:query_count])
    gallery = ConcatenatedFeatures.from_array(features[query_count:])
    return query, gallery


def _build_matrix_distance(members: Sequence[FeatureSet], scoring: ScoringOptions) -> Distance:
    """Build the weighted sum of the members' distances, if at least one member is a matrix."""
    feature_stages = {
        "Re-ranking": scoring.rerank,
        "Refining": scoring.refine,
        "Query expansion": scoring.expansion,
        "Camera centering": scoring.centre_cameras,
        "Track averaging": scoring.tracks == "mean",
    }
    for stage_name, is_enabled in feature_stages.items():
        if is_enabled:
            require_features(members, stage_name)
    if scoring.metric and len(list_matrix_sources(members)) == len(members):
        raise ScoringError(
            f"{members[0].source} holds distances already, so it takes no metric, "
            f"got {scoring.metric!r}."
        )
    if len(members) == 1:
        return PrecomputedDistance(members[0])

    fusion = Fusion.from_scoring([member.dimension for member in members], scoring)
    member_scoring = replace(scoring, weights=[1])
    terms: list[Distance] = []
    weights = []
    for member, weight in zip(members, fusion.weights):
        if weight == 0:
            continue
        if member.distances is None:
            terms.append(build_base_metric([member], member_scoring))
        else:
            terms.append(PrecomputedDistance(member))
        weights.append(weight)
    return WeightedSumDistance(terms, weights, standardize=fusion.unit)


def _apply_rescoring(
    distance: Distance, members: Sequence[FeatureSet], scoring: ScoringOptions
) -> Distance:
    """Apply DC matching, the travel-time prior and the attribute filter, where enabled."""
    if scoring.dc and scoring.dc_weight:
        query_maps, gallery_maps = get_dc_maps(members)
        distance = DCRescoredDistance(
            distance, query_maps, gallery_maps, scoring.dc_weight, scoring.dc_shortlist
        )
    if scoring.travel_times is not None:
        from fastvehicle.ranking.postprocess.refine import apply_travel_time_prior

        distance = apply_travel_time_prior(distance, members[0], scoring.travel_times)
    if scoring.filter:
        probabilities = get_attribute_probabilities(members, scoring.attributes)
        if scoring.filter == "hard":
            return apply_hard_filter(distance, probabilities)
        return apply_soft_filter(distance, probabilities, scoring.penalties or {})
    return distance
