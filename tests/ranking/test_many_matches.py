"""Above MAX_STORED_PAIRS same-identity pairs, scoring stores no per-pair data."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import evaluate
from fastvehicle.evaluation import ranks
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.evaluation.selection import select_members
from fastvehicle.ranking import protocol
from fastvehicle.ranking.kernels import counting
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import EvaluationTask, build_comparison_tasks
from fastvehicle.utils import numba_jit
from fastvehicle.workflows.evaluate import score_tables
from tests.support import (
    compute_member_distances,
    compute_reference_ranks,
    iter_reference_rankings,
    make_feature_set,
    map_member_features,
)


@pytest.fixture
def many_pairs(monkeypatch):
    """Lower the limits, so that small inputs take the code path for many pairs."""
    monkeypatch.setattr(protocol, "MAX_STORED_PAIRS", 0)
    monkeypatch.setattr(numba_jit, "BLOCK_BYTES", 0)
    monkeypatch.setattr(numba_jit, "MIN_BLOCK_ROWS", 64)
    monkeypatch.setattr(ranks, "TASK_PAIRS", 200)
    monkeypatch.setattr(counting, "MAX_NEAR_TIES", 100)


@pytest.mark.parametrize("transform", [np.copy, np.round, np.ones_like])
def test_evaluate_scores_all_matches_despite_truncation(transform, many_pairs, threads):
    member = map_member_features(
        make_feature_set(identities=3, gallery=600, dimension=4, noise=3), transform
    )
    expected = compute_reference_ranks(compute_member_distances(member, "euclidean"), member)
    query_results = evaluate(member, metric="euclidean").outcomes
    assert query_results.ranks.tolist() == [query_ranks[0] for query_ranks in expected]
    assert query_results.last_ranks.tolist() == [query_ranks[-1] for query_ranks in expected]
    precisions = [
        np.mean(np.arange(1, len(query_ranks) + 1) / query_ranks) for query_ranks in expected
    ]
    np.testing.assert_allclose(query_results.get_average_precision(), precisions, rtol=1e-12)


def test_evaluate_roc_and_intervals_are_unchanged_by_truncation(request):
    member = make_feature_set(identities=4, noise=2)
    expected = evaluate(member, roc=True, ap="trapezoid")
    request.getfixturevalue("many_pairs")
    actual = evaluate(member, roc=True, ap="trapezoid")
    assert (dict(actual), actual.intervals) == (dict(expected), expected.intervals)


def test_select_members_is_unchanged_by_truncation(request):
    members = [
        replace(make_feature_set(seed, identities=5, noise=2), ms_per_image=1) for seed in range(3)
    ]
    expected = select_members([members], ScoringOptions())
    request.getfixturevalue("many_pairs")
    assert select_members([members], ScoringOptions()) == expected


def test_results_load_restores_scores_and_top_results(many_pairs, tmp_path):
    member = make_feature_set(identities=3, noise=2)
    results = Results()
    scores = evaluate_features([member], ScoringOptions(), preview_count=10)
    results.add(EvaluationTask("m", [member], ScoringOptions()), scores)
    results.save(RunDirectory(tmp_path))
    query_results = Results.load(tmp_path / "results.json").per_query_results[0]
    measures = query_results.compute_measures()
    assert {name: 100 * values.mean() for name, values in measures.items()} == dict(scores)
    assert [query_results.get_top_results(entry) for entry in range(30)] == [
        list(zip(order[:10] + 30, hits[:10]))
        for order, hits in iter_reference_rankings(compute_member_distances(member), member)
    ]


def test_results_load_reproduces_scores_of_first_release(released, tmp_path):
    results = Results.load(tmp_path / "fusion" / "results.json")
    assert len(results.per_query_results) == len(results.rows)
    for row, query_results in zip(results.rows, results.per_query_results.values()):
        measures = query_results.compute_measures()
        actual = {name: 100 * values.mean() for name, values in measures.items()}
        assert actual == pytest.approx(row.scores)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [np.copy, np.ones_like])
def test_score_tables_allocates_less_than_one_value_per_pair(transform, many_pairs, monkeypatch):
    monkeypatch.setattr(ranks, "TASK_PAIRS", 4000)

    def score_members(size):
        members = [
            map_member_features(make_feature_set(seed, size, size, 4, 4), transform)
            for seed in range(2)
        ]
        return score_tables([build_comparison_tasks(members, ScoringOptions(roc=True))])

    score_members(40)  # Compiles the kernels.
    tracemalloc.start()
    try:
        assert score_members(1600).selection
        assert tracemalloc.get_traced_memory()[1] < 8 * 1600 * 1600 / 4
    finally:
        tracemalloc.stop()
