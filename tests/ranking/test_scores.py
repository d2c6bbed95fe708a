from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import FeatureSet, evaluate
from fastvehicle.data.dataset import TEN_DRAWS, sample_gallery_mask
from fastvehicle.evaluation import ranks
from fastvehicle.ranking import distances as distance
from fastvehicle.ranking.features import Split
from fastvehicle.ranking.fusion import MFM_REPEATS
from fastvehicle.ranking.kernels import counting
from fastvehicle.utils import numba_jit
from tests.support import (
    HARD_CASES,
    compute_member_distances,
    compute_reference_distances,
    compute_reference_map,
    compute_reference_ranks,
    iter_reference_rankings,
    make_feature_set,
    map_member_features,
)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_evaluate_ranks_equal_stable_float64_sort(case, metric, monkeypatch, threads):
    for seed, block_rows in enumerate((1, 7, 1000)):
        monkeypatch.setattr(numba_jit, "BLOCK_BYTES", 0)
        monkeypatch.setattr(numba_jit, "MIN_BLOCK_ROWS", block_rows)
        monkeypatch.setattr(distance, "MAX_TILE", 11 * block_rows)
        monkeypatch.setattr(ranks, "TASK_VALUES", 4 * 300)
        monkeypatch.setattr(counting, "MAX_NEAR_TIES", 100 * seed)
        member = map_member_features(
            make_feature_set(seed, gallery=300, dimension=5 + 40 * seed, noise=3, labels_seed=seed),
            HARD_CASES[case],
        )
        expected = np.concatenate(
            compute_reference_ranks(compute_member_distances(member, metric), member)
        )
        np.testing.assert_array_equal(evaluate(member, metric=metric).outcomes.ranks, expected)


@pytest.mark.parametrize("seed", range(20))
def test_evaluate_ranks_ties_in_gallery_order(seed):
    member = map_member_features(
        make_feature_set(seed, 12, 2 + seed, 2, 3, labels_seed=seed), np.round
    )
    expected = np.concatenate(
        compute_reference_ranks(compute_member_distances(member, "euclidean"), member)
    )
    np.testing.assert_array_equal(evaluate(member, metric="euclidean").outcomes.ranks, expected)


def test_evaluate_ranks_noisy_features_in_large_gallery():
    member = make_feature_set(queries=20, gallery=20_000, identities=40, dimension=64, noise=9)
    expected = np.concatenate(compute_reference_ranks(compute_member_distances(member), member))
    np.testing.assert_array_equal(evaluate(member).outcomes.ranks, expected)


def make_1d_split(positions, labels, cameras):
    return Split(np.array(positions, float)[:, None], np.array(labels), np.array(cameras))


def test_evaluate_equals_closed_form_scores():
    query = make_1d_split([0, 0], ["007", "absent"], ["a", "a"])
    gallery = make_1d_split(
        [1, 2, 3, 4, 5], ["007", "7", "007", "", "007"], ["a", "b", "b", "b", "c"]
    )
    scores = evaluate(FeatureSet(query, gallery), metric="euclidean")
    assert dict(scores) == {"mAP": 50, "Rank-1": 0, "Rank-5": 100, "Rank-10": 100, "mINP": 50}
    assert (scores.queries, scores.unmatched) == (1, 1)
    trapezoid = evaluate(FeatureSet(query, gallery), metric="euclidean", ap="trapezoid")
    assert trapezoid["mAP"] == pytest.approx(100 * ((0 + 1 / 2) / 2 + (1 / 3 + 2 / 4) / 2) / 2)


@pytest.mark.parametrize("cameras", [["", "", "", ""], [3, 3, 3, 3]])
def test_evaluate_without_cameras_ignores_only_self_match(cameras):
    images = make_1d_split([0, 1, 3, 9], [1, 2, 1, 2], cameras)
    for split in (images, replace(images, paths=np.array(list("abcd")))):
        scores = evaluate(FeatureSet(split, split), metric="euclidean")
        assert scores.outcomes.ranks.tolist() == [2, 3, 2, 2]


@pytest.mark.slow
def test_evaluate_mfm_and_sfm_equal_explicit_concatenation():
    members = [make_feature_set(size, dimension=size, noise=9) for size in MFM_REPEATS]
    for fusion, repeats, width in (
        ("mfm", [32, 16, 11, 8, 6, 4, 3, 2, 1, 1], 41_088),
        ("sfm", [1] * 10, 13_824),
    ):
        query, gallery = (
            np.hstack(
                [
                    np.tile(member.splits[role].features, count)
                    for member, count in zip(members, repeats)
                ]
            )
            for role in ("query", "gallery")
        )
        assert query.shape[1] == width
        for metric in (None, "cosine"):
            expected = compute_reference_map(
                compute_reference_distances(query, gallery, metric or "euclidean"), members[0]
            )
            assert evaluate(members, fusion=fusion, metric=metric)["mAP"] == pytest.approx(expected)


def test_evaluate_mean_fusion_normalizes_members_and_applies_weights():
    first = make_feature_set(1, noise=2)
    second = make_feature_set(2, dimension=40, noise=2)
    second = map_member_features(second, lambda features: 100 * features)
    distances = compute_member_distances(first) + 3 * compute_member_distances(second)
    expected = compute_reference_map(distances, first)
    assert evaluate([first, second], weights=[1, 3])["mAP"] == pytest.approx(expected)


def test_evaluate_averages_ten_draws_regardless_of_stored_draw():
    member = replace(make_feature_set(noise=2), protocol=TEN_DRAWS)
    pool = Split.concatenate([member.query, member.gallery])
    pool = replace(pool, cameras=np.arange(len(pool))).take(np.argsort(pool.paths))
    draw_scores = []
    for draw in range(10):
        gallery_mask = np.array(sample_gallery_mask(pool.labels.tolist(), draw))
        draw_features = FeatureSet(
            pool.take(np.flatnonzero(~gallery_mask)), pool.take(np.flatnonzero(gallery_mask))
        )
        assert sorted(draw_features.gallery.labels) == sorted(set(pool.labels))
        draw_scores.append(
            compute_reference_map(compute_member_distances(draw_features), draw_features)
        )
    scores = evaluate([member, replace(draw_features, protocol=TEN_DRAWS)])
    assert scores["mAP"] == pytest.approx(np.mean(draw_scores))
    assert scores.draw_spread["mAP"] == pytest.approx(np.std(draw_scores, ddof=1)) != 0


def test_evaluate_roc_treats_same_identity_pairs_as_positives(monkeypatch):
    monkeypatch.setattr(numba_jit, "BLOCK_BYTES", 0)
    monkeypatch.setattr(numba_jit, "MIN_BLOCK_ROWS", 9)
    member = make_feature_set(queries=80, gallery=400)
    matrix = compute_member_distances(member)
    pairs = [
        (row[order], hits)
        for row, (order, hits) in zip(matrix, iter_reference_rankings(matrix, member))
    ]
    positives = np.concatenate([values[hits] for values, hits in pairs])
    negatives = np.sort(np.concatenate([values[~hits] for values, hits in pairs]))
    scores = evaluate(member, roc=True)
    for rate in (1e-4, 1e-3, 1e-2):
        expected = np.mean(positives < negatives[int(rate * len(negatives))])
        assert scores[f"TPR@FPR={rate:.0e}"] == pytest.approx(expected)
        low, high = scores.intervals[f"TPR@FPR={rate:.0e}"]
        assert low < expected < high
