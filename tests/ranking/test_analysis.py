from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import FeatureSet, evaluate, rank_correlation, select
from fastvehicle.evaluation import weight_search
from fastvehicle.evaluation.statistics import compute_confidence_interval, compute_paired_difference
from fastvehicle.ranking.features import Split
from tests.support import (
    compute_member_distances,
    iter_reference_rankings,
    make_feature_set,
    map_member_features,
)


def test_rank_correlation_equals_mean_per_query_pearson(threads):
    members = [map_member_features(make_feature_set(seed, 70, 40), np.round) for seed in range(3)]
    member_rankings = [
        iter_reference_rankings(compute_member_distances(member, "euclidean"), member)
        for member in members
    ]
    expected = {"overall": [], "positive": [], "negative": []}
    for rankings in zip(*member_rankings):
        positions = np.array([np.argsort(order) for order, _ in rankings])
        is_match = rankings[0][1][positions[0]]
        for subset, mask in zip(expected, (np.ones_like(is_match), is_match, ~is_match)):
            if mask.sum() > 1:
                expected[subset].append(np.corrcoef(positions[:, mask]))
    result = rank_correlation(members, metric="euclidean")
    for subset, matrices in expected.items():
        np.testing.assert_allclose(getattr(result, subset), np.mean(matrices, axis=0), atol=1e-9)


def test_rank_correlation_is_nan_for_subset_with_one_image():
    member = make_feature_set()
    first_rows = np.unique(member.gallery.labels, return_index=True)[1]
    single_shot = replace(member, gallery=member.gallery.take(first_rows))
    result = rank_correlation([single_shot, single_shot])
    assert np.isnan(result.positive).all()
    assert np.allclose(result.overall, 1)


@pytest.mark.parametrize(("fusion", "cache_bytes"), [("mean", 1 << 30), ("mfm", 0)])
def test_select_equals_evaluating_every_candidate(fusion, cache_bytes, monkeypatch, threads):
    monkeypatch.setattr(weight_search, "MAX_CACHE_BYTES", cache_bytes)
    members = [
        make_feature_set(seed, dimension=8 + 4 * seed, noise=2 + seed % 3) for seed in range(5)
    ]
    selected = []

    def compute_criterion(candidate):
        scores = evaluate([*selected, candidate], fusion=fusion)
        return scores["mAP"] + scores["Rank-1"] + scores["Rank-5"]

    for step in select(members, fusion=fusion, on="test").steps:
        remaining = [member for member in members if member not in selected]
        selected.append(max(remaining, key=compute_criterion))
        assert step.added == [selected[-1].name]
        assert step.scores == pytest.approx(dict(evaluate(selected, fusion=fusion)))


def randomize_splits(member, roles):
    """Replace the features of the splits `roles` with noise."""
    random = np.random.default_rng(0)
    splits = {}
    for role, split in member.splits.items():
        noise = random.normal(size=split.features.shape)
        splits[role] = split.with_features(np.where(role in roles, noise, split.features))
    return member.with_splits(splits)


def test_select_does_not_use_scored_identities():
    test_expert = randomize_splits(make_feature_set(1, val=80), ["val"])
    val_expert = randomize_splits(make_feature_set(2, val=80), ["query", "gallery"])
    assert select([test_expert, val_expert]).order[0] == "m2"
    assert select([test_expert, val_expert], on="test").order[0] == "m1"
    assert evaluate([test_expert, val_expert], fusion="learned").scoring.weights[1] >= 0.8

    # Among uninformative members, only a selection on the test set shows a spurious gain.
    noise_members = [make_feature_set(seed, 60, 60, 30, noise=99) for seed in range(24)]
    cross_validated = select(noise_members, on="auto")
    optimistic = select(noise_members, on="test")
    assert cross_validated.on == "folds"
    assert cross_validated.steps[4].scores["mAP"] < optimistic.steps[4].scores["mAP"] - 2
    assert cross_validated.steps[-1].scores == pytest.approx(dict(evaluate(noise_members)))


@pytest.mark.slow
def test_intervals_and_paired_difference_have_nominal_error_rates():
    """Each repetition samples vehicles of varying difficulty, and scores two equivalent models."""
    random = np.random.default_rng(0)
    vehicle_count = 80
    repetition_count = 1000
    estimates = []
    intervals = []
    significant_count = 0
    for _ in range(repetition_count):
        labels = np.repeat(np.arange(vehicle_count), random.integers(2, 9, vehicle_count))
        noise_scales = random.uniform(0.3, 1.3, vehicle_count)[labels, None]
        model_scores = []
        for _ in range(2):
            centers = random.normal(size=(vehicle_count, 12))
            values = centers[labels] + noise_scales * random.normal(size=(len(labels), 12))
            images = Split(values.astype(np.float32), labels, np.arange(len(labels)))
            model_scores.append(evaluate(FeatureSet(images, images)))
        estimates.append([model_scores[0][name] for name in ("mAP", "Rank-1")])
        intervals.append([model_scores[0].intervals[name] for name in ("mAP", "Rank-1")])
        precisions = [scores.outcomes.get_average_precision() for scores in model_scores]
        significant_count += compute_paired_difference(*precisions, labels).p < 0.05
    true_scores = np.mean(estimates, axis=0)
    bounds = np.array(intervals)
    coverage = ((bounds[..., 0] <= true_scores) & (true_scores <= bounds[..., 1])).mean(axis=0)
    false_positive_rate = significant_count / repetition_count
    print("coverage", coverage, "false-positive rate", false_positive_rate)
    assert ((coverage >= 0.93) & (coverage <= 0.97)).all()
    assert 0.03 <= false_positive_rate <= 0.07


def test_compute_confidence_interval_is_wide_for_perfect_score_with_few_identities():
    low, high = compute_confidence_interval(np.ones(100), np.arange(100) // 10)
    assert 0.6 < low < 0.75
    assert high == 1
