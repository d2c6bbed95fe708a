"""Post-processing stages and linear projections, against reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastvehicle import Rerank, UserError, evaluate
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.ranking.build import build_distance
from fastvehicle.ranking.kernels import cpu
from fastvehicle.ranking.options import QueryExpansionConfig, ScoringOptions
from fastvehicle.ranking.postprocess.dc import compute_dc_distances
from fastvehicle.ranking.projection import SHRINKAGE, LinearProjection
from tests.support import (
    compute_member_distances,
    compute_reference_distances,
    compute_reference_map,
    iter_reference_rankings,
    make_feature_set,
    map_member_features,
)

from fastreid.evaluation.query_expansion import aqe
from fastreid.evaluation.rerank import re_ranking


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(
    ("k1", "k2", "lambda_value", "tile_size"),
    [(20, 6, 0.3, 999), (5, 1, 0.1, 16), (7, 9, 0.5, 50), (200, 3, 0.3, 31)],
)
def test_rerank_k_reciprocal_matches_fastreid(
    metric, k1, k2, lambda_value, tile_size, monkeypatch, threads
):
    monkeypatch.setattr(cpu, "TILE_SIZE", tile_size)
    member = make_feature_set(k1, noise=1.5)
    query = member.query.features
    gallery = member.gallery.features
    base_distances = [
        np.sqrt(compute_reference_distances(a, b, metric).clip(0))
        for a, b in ((query, gallery), (query, query), (gallery, gallery))
    ]
    expected = re_ranking(*base_distances, k1, k2, lambda_value)
    distance = build_distance(
        [member], ScoringOptions(metric=metric, rerank=Rerank(k1, k2, lambda_value))
    )
    np.testing.assert_allclose(distance.compute_block(slice(0, 30)).values, expected, atol=1e-5)
    np.testing.assert_allclose(
        distance.compute_exact(*np.indices(distance.shape).reshape(2, -1)),
        expected.ravel(),
        atol=1e-5,
    )
    scores = evaluate(member, metric=metric, rerank=Rerank(k1, k2, lambda_value))
    assert scores["mAP"] == pytest.approx(compute_reference_map(expected, member), abs=0.01)


def test_rerank_k_reciprocal_is_finite_for_constant_features():
    member = map_member_features(make_feature_set(), np.ones_like)
    assert 0 < evaluate(member, rerank=True)["mAP"] < 100


@pytest.mark.parametrize("times", [1, 2])
def test_expand_queries_matches_fastreid(times):
    member = make_feature_set(noise=2)
    query, gallery = aqe(
        *(torch.from_numpy(split.features) for split in member.splits.values()), times, 5, 3.0
    )
    expected = compute_reference_map(
        compute_reference_distances(query.numpy(), gallery.numpy(), "cosine"), member
    )
    assert evaluate(member, expansion=QueryExpansionConfig(5, 3.0, times))["mAP"] == pytest.approx(
        expected, abs=0.01
    )


def test_subtract_camera_means_removes_camera_bias():
    unbiased = make_feature_set(gallery=600)
    bias = 3 * np.random.default_rng(0).normal(size=(3, 16))
    biased = unbiased.with_splits(
        {
            role: split.with_features(split.features + bias[split.cameras])
            for role, split in unbiased.splits.items()
        }
    )
    centered_map = evaluate(biased, metric="euclidean", centre_cameras=True)["mAP"]
    assert evaluate(biased, metric="euclidean")["mAP"] + 30 < centered_map
    assert centered_map == pytest.approx(evaluate(unbiased, metric="euclidean")["mAP"], abs=3)


@pytest.mark.parametrize("row_count", [12, 200])
def test_linear_projection_fit_matches_svd(row_count):
    features = np.random.default_rng(0).normal(size=(row_count, 30)) * np.arange(1, 31)
    left_vectors, singular_values, _ = np.linalg.svd(
        features - features.mean(axis=0), full_matrices=False
    )
    expected = left_vectors[:, :8] * np.sqrt(singular_values[:8] * singular_values[0])
    np.testing.assert_allclose(
        abs(LinearProjection.fit(features, 8, 0.5)(features)), abs(expected), atol=1e-3
    )


def add_extra_column(member, name, make_column):
    """Return `member` with `extras[name] = make_column(split)` in each split."""
    splits = {
        role: replace(split, extras={**split.extras, name: make_column(split)})
        for role, split in member.splits.items()
    }
    return member.with_splits(splits)


def test_hard_filter_ranks_mismatched_attributes_last():
    random = np.random.default_rng(0)
    member = make_feature_set()
    for name in ("color_prob", "type_prob"):
        member = add_extra_column(member, name, lambda split: random.dirichlet([1, 1], len(split)))
    mismatches = sum(
        member.query.extras[name].argmax(1)[:, None] != member.gallery.extras[name].argmax(1)
        for name in ("color_prob", "type_prob")
    )
    expected = compute_reference_map(
        compute_member_distances(member) + 10 * (mismatches > 0), member
    )
    assert evaluate(member, filter="hard")["mAP"] == pytest.approx(expected)
    assert expected < evaluate(member)["mAP"]


def test_soft_filter_weights_only_attributes_that_help_on_validation():
    random = np.random.default_rng(0)
    member = add_extra_column(
        make_feature_set(noise=2, val=150), "color_prob", lambda split: np.eye(4)[split.labels % 4]
    )
    member = add_extra_column(
        member, "type_prob", lambda split: np.eye(4)[random.integers(4, size=len(split))]
    )
    scores = evaluate(member, filter="soft")
    assert scores.scoring.penalties["type"] == 0 < scores.scoring.penalties["color"]
    mismatches = member.query.labels[:, None] % 4 != member.gallery.labels % 4
    expected = compute_reference_map(
        2 * compute_member_distances(member) + scores.scoring.penalties["color"] * mismatches,
        member,
    )
    assert scores["mAP"] == pytest.approx(expected)
    with pytest.raises(UserError, match="validation"):
        evaluate(replace(member, val=None), filter="soft")


def test_dc_rescoring_reorders_only_shortlist():
    random = np.random.default_rng(0)
    member = add_extra_column(
        make_feature_set(noise=2),
        "dc_map",
        lambda split: random.normal(size=(len(split), 5, 5, 2)).astype("f4"),
    )
    matrix = compute_member_distances(member)
    shortlist = np.argsort(matrix, axis=1)[:, :20]
    dc_distances = compute_dc_distances(
        member.query.extras["dc_map"], member.gallery.extras["dc_map"], shortlist
    )
    np.put_along_axis(matrix, shortlist, dc_distances - 100, axis=1)
    assert evaluate(member, dc=True, dc_shortlist=20)["mAP"] == pytest.approx(
        compute_reference_map(matrix, member)
    )


def test_get_top_results_matches_scored_ranking():
    member = make_feature_set(noise=2)
    results = evaluate_features([member], ScoringOptions(), preview_count=10).outcomes
    expected = [
        list(zip(order[:10] + 30, hits[:10]))
        for order, hits in iter_reference_rankings(compute_member_distances(member), member)
    ]
    assert [results.get_top_results(query_row) for query_row in range(30)] == expected


def test_fit_within_class_gives_mahalanobis_distance_and_removes_nuisance():
    member = make_feature_set(3, gallery=400, identities=40, noise=0.5)
    nuisance = np.random.default_rng(0).normal(size=16)
    member = map_member_features(
        member, lambda values: values + 3 * np.cos(np.arange(len(values)))[:, None] * nuisance
    )
    features = member.gallery.features.astype(np.float64)
    labels = member.gallery.labels
    residuals = np.array(
        [row - features[labels == label].mean(axis=0) for row, label in zip(features, labels)]
    )
    scatter = residuals.T @ residuals
    precision = np.linalg.inv(scatter / np.trace(scatter) * 16 + SHRINKAGE * np.eye(16))
    whitening = LinearProjection.fit_within_class(features, labels)
    np.testing.assert_allclose(whitening.matrix @ whitening.matrix.T, precision, atol=1e-5)
    assert evaluate(map_member_features(member, whitening))["mAP"] > evaluate(member)["mAP"] + 20

    pca = LinearProjection.fit(features, 8, 0.5)
    second = LinearProjection.fit_within_class(pca(features), labels)
    np.testing.assert_allclose(pca.compose(second)(features), second(pca(features)), atol=1e-3)
