"""The fast paths of member selection and rank correlation, against reference implementations."""

from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import rank_correlation, select
from fastvehicle.data.dataset import CROSS_CAMERA, TEN_DRAWS
from fastvehicle.evaluation import weight_search
from fastvehicle.ranking.kernels.mixing import rank_mixtures
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import apply_first_draw, build_ground_truth
from fastvehicle.runs.rows import build_comparison_tasks
from fastvehicle.workflows import evaluate
from fastvehicle.workflows.evaluate import score_tables
from tests.support import iter_reference_rankings, make_feature_set


@pytest.mark.parametrize("seed", range(8))
def test_rank_mixtures_equals_stable_sort(seed):
    random = np.random.default_rng(seed)
    member = make_feature_set(
        gallery=random.integers(5, 300), identities=random.integers(2, 30), labels_seed=seed
    )
    # Small integers add without rounding, and often tie.
    values = random.integers(0, 2 + 5 * seed, (3, 30, len(member.gallery))).astype(np.float32)
    candidates = random.integers(0, 3, (4, 3)).astype(float)
    exclusion_mask = np.where(~np.isin(member.gallery.labels, member.query.labels[20:]), np.inf, 0)
    pairs = build_ground_truth(member).get_pairs(slice(20, 30))
    results = rank_mixtures(values, 20, candidates, pairs, exclusion_mask.astype(np.float32))
    for weights, (matches, ranks) in zip(candidates, results, strict=True):
        distances = np.tensordot(weights, values, 1) + exclusion_mask
        expected = list(iter_reference_rankings(distances, member))[20:]
        assert matches.tolist() == [row for order, hits in expected for row in order[hits]]
        assert ranks.tolist() == [i + 1 for _, hits in expected for i in np.flatnonzero(hits)]


def test_select_folds_are_equal_with_and_without_cache(monkeypatch, threads):
    members = [make_feature_set(seed, 80, noise=2 + seed % 3) for seed in range(5)]
    cached = select(members)
    monkeypatch.setattr(weight_search, "MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(weight_search, "MAX_MEAN_MATCHES", 0)
    uncached = select(members)
    assert cached.order == uncached.order
    assert len({tuple(step.added) for step in cached.steps}) == 5
    assert [step.added for step in cached.steps] == [step.added for step in uncached.steps]
    assert [step.scores for step in cached.steps] == [step.scores for step in uncached.steps]


@pytest.mark.parametrize(
    ("fusion", "metric", "protocol"),
    [("mean", None, CROSS_CAMERA), ("mean", "euclidean", CROSS_CAMERA), ("mfm", None, TEN_DRAWS)],
)
def test_score_tables_is_unchanged_by_distance_cache(fusion, metric, protocol):
    members = [make_feature_set(seed, noise=2, dimension=8 + 8 * seed) for seed in range(3)]
    members = [
        replace(member, metric=metric, protocol=protocol, ms_per_image=1.5) for member in members
    ]
    if protocol == TEN_DRAWS:
        members = list(map(apply_first_draw, members))
    analyzed = score_tables([build_comparison_tasks(members, ScoringOptions(fusion))], True)
    unanalyzed = score_tables([build_comparison_tasks(members, ScoringOptions(fusion))], False)
    assert analyzed.rows == unanalyzed.rows
    (selection,) = analyzed.selection.values()
    assert selection == select(members, fusion=fusion)
    assert selection.costs == [1.5, 3, 4.5]
    (correlation,) = analyzed.correlation.values()
    expected = rank_correlation(members, metric="euclidean" if fusion == "mfm" else None)
    np.testing.assert_allclose(correlation.overall, expected.overall, atol=1e-6)


@pytest.mark.parametrize("protocol", [CROSS_CAMERA, TEN_DRAWS])
def test_score_tables_selection_is_accurate_without_tie_resolution(protocol, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_PAIRS_TO_RESOLVE_TIES", 0)
    members = [replace(make_feature_set(seed, noise=2), protocol=protocol) for seed in range(3)]
    if protocol == TEN_DRAWS:
        members = list(map(apply_first_draw, members))
    results = score_tables([build_comparison_tasks(members, ScoringOptions())])
    (approximate,) = results.selection.values()
    for step, exact_step in zip(approximate.steps, select(members).steps, strict=True):
        assert step.scores == pytest.approx(exact_step.scores)
