"""The torch backend against a float64 sort and the CPU backend. tests/cuda runs these on a GPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import fastvehicle
from fastvehicle.data.dataset import TEN_DRAWS
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.evaluation.weight_search import FusionWeightEvaluator
from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.kernels import dispatch, torch_backend, torch_distances
from fastvehicle.ranking.kernels.cpu import CPU
from fastvehicle.ranking.kernels.torch_backend import TorchBackend
from fastvehicle.ranking.knn import find_cross_group_neighbors, find_neighbors
from fastvehicle.ranking.options import Rerank, ScoringOptions
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.runs.results import Results
from fastvehicle.workflows.evaluate import analyze_fusion
from tests.support import (
    HARD_CASES,
    compute_member_distances,
    compute_reference_distances,
    compute_reference_ranks,
    make_feature_set,
    map_member_features,
)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def run_with_torch(request, device, monkeypatch, threads, capsys):
    """Return a function that calls its argument with the torch backend and small blocks."""
    monkeypatch.setattr(torch_backend, "MAX_BLOCK_VALUES", 2500)
    monkeypatch.setattr(torch_backend, "TASK_TIES", 100)
    monkeypatch.setattr(torch_distances, "UPLOAD_BYTES", 4000)
    monkeypatch.setattr(torch_distances, "MAX_SUM_LENGTH", 32)
    monkeypatch.setattr(torch_distances, "MAX_OVERLAP_TERMS", 5000)
    monkeypatch.setattr(dispatch, "create_backend", lambda _: CPU)

    def run_function(function, *args, **kwargs):
        backends = []

        def create_backend(_):
            backends.append(TorchBackend(device, request.param))
            return backends[-1]

        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "create_backend", create_backend)
            result = function(*args, **kwargs)
        assert backends
        return result

    yield run_function
    assert "continues on the CPU" not in capsys.readouterr().err


def make_members(**options):
    return [
        make_feature_set(seed, dimension=8 * (seed + 1), noise=2, **options) for seed in range(3)
    ]


def add_extras(member):
    """Add tracks of one identity and camera each, and predicted colors."""
    random = np.random.default_rng(0)
    splits = {}
    for role, split in member.splits.items():
        tracks = np.char.add(role, split.labels.astype(str))
        colors = random.dirichlet(np.ones(3), len(split)).astype(np.float32)
        splits[role] = replace(split, extras={"track": tracks, "color_prob": colors})
    return member.with_splits(splits)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_ranks_equal_stable_float64_sort(run_with_torch, case, metric):
    for seed in range(3):
        member = make_feature_set(
            seed, gallery=300, dimension=5 + 40 * seed, noise=3, labels_seed=seed
        )
        member = map_member_features(member, HARD_CASES[case])
        expected = np.concatenate(
            compute_reference_ranks(compute_member_distances(member, metric), member)
        )
        scores = run_with_torch(fastvehicle.evaluate, member, metric=metric)
        np.testing.assert_array_equal(scores.outcomes.ranks, expected)


def test_ranks_with_integer_features_follow_gallery_order(run_with_torch):
    for seed in range(20):
        member = map_member_features(
            make_feature_set(seed, 12, 2 + seed, 2, 3, labels_seed=seed), np.round
        )
        expected = np.concatenate(
            compute_reference_ranks(compute_member_distances(member, "euclidean"), member)
        )
        scores = run_with_torch(fastvehicle.evaluate, member, metric="euclidean")
        np.testing.assert_array_equal(scores.outcomes.ranks, expected)


def test_ranks_with_unmatched_queries_equal_sort(run_with_torch):
    member = make_feature_set(queries=60, gallery=900, identities=3000, noise=3)
    expected = np.concatenate(compute_reference_ranks(compute_member_distances(member), member))
    scores = run_with_torch(fastvehicle.evaluate, member)
    np.testing.assert_array_equal(scores.outcomes.ranks, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"fusion": "mfm"},
        {"fusion": "learned"},
        {"weights": [3, 0, 1]},
        {"rerank": True},
        {"rerank": Rerank(5, 1, 0.0)},
        {"rerank": True, "tracks": "nearest"},
        {"expansion": True},
        {"tracks": "mean"},
        {"filter": "hard"},
        {"filter": "soft"},
    ],
    ids=str,
)
def test_evaluate_options_equal_cpu(run_with_torch, options):
    members = list(map(add_extras, make_members(val=60)))
    expected = fastvehicle.evaluate(members, **options).outcomes
    actual = run_with_torch(fastvehicle.evaluate, members, **options).outcomes
    np.testing.assert_array_equal(actual.ranks, expected.ranks)


@pytest.mark.parametrize("case", ["repeated rows", "collapsed", "some zero", "far from the origin"])
def test_reranking_with_ties_equals_cpu(run_with_torch, case):
    member = map_member_features(make_feature_set(noise=2), HARD_CASES[case])
    expected = fastvehicle.evaluate(member, rerank=True).outcomes
    actual = run_with_torch(fastvehicle.evaluate, member, rerank=True).outcomes
    np.testing.assert_array_equal(actual.ranks, expected.ranks)


@pytest.mark.parametrize("gallery_size", [6, 120])
def test_nearest_negatives_equal_cpu(run_with_torch, gallery_size):
    member = map_member_features(make_feature_set(gallery=gallery_size, identities=3), np.round)
    score_member = partial(
        evaluate_features, [member], ScoringOptions(metric="euclidean"), preview_count=10
    )
    actual = run_with_torch(score_member).outcomes
    np.testing.assert_array_equal(
        actual.nearest_negatives, score_member().outcomes.nearest_negatives
    )


@pytest.mark.parametrize("top", [7, 200])
@pytest.mark.parametrize("case", HARD_CASES)
def test_rank_lists_equal_stable_float64_sort(run_with_torch, case, top):
    member = map_member_features(make_feature_set(), HARD_CASES[case])
    # With its camera absent from the gallery, a query has no self-match among equal features.
    member = replace(member, query=replace(member.query, cameras=member.query.cameras + 100))
    distances = compute_member_distances(member, "euclidean")
    expected = np.argsort(distances, axis=1, kind="stable")[:, :top]
    ranking = run_with_torch(fastvehicle.rank, member, top=top, metric="euclidean")
    np.testing.assert_array_equal(ranking.images, expected)


def test_rank_lists_omit_query_image(run_with_torch):
    member = make_feature_set()
    member = replace(member, query=member.gallery)
    expected = np.argsort(compute_member_distances(member), axis=1, kind="stable")[:, 1:6]
    np.testing.assert_array_equal(run_with_torch(fastvehicle.rank, member, top=5).images, expected)


@pytest.mark.parametrize("case", ["plain", "repeated rows", "collapsed", "far from the origin"])
def test_find_neighbors_equals_stable_float64_sort(run_with_torch, case):
    values = HARD_CASES[case](make_feature_set().gallery.features)
    vectors = ConcatenatedFeatures.from_array(values)
    expected = compute_reference_distances(values, values, "euclidean")
    actual = run_with_torch(find_neighbors, EmbeddingDistance(vectors, vectors, "euclidean"), 9)
    np.testing.assert_array_equal(actual.rows, np.argsort(expected, axis=1, kind="stable")[:, :9])
    np.testing.assert_allclose(actual.farthest, expected.max(axis=1), rtol=1e-12)


def test_find_neighbors_resolves_differences_below_float32_resolution(run_with_torch):
    values = make_feature_set().gallery.features.astype(np.float64)
    values[:40] = 5 + 1e-9 * values[:40]
    vectors = ConcatenatedFeatures.from_array(values)
    search = partial(find_neighbors, EmbeddingDistance(vectors, vectors, "euclidean"), 9)
    expected = np.argsort(
        compute_reference_distances(values, values, "euclidean"), axis=1, kind="stable"
    )[:, :9]
    np.testing.assert_array_equal([run_with_torch(search).rows, search().rows], [expected] * 2)


def test_find_cross_group_neighbors_equals_cpu(run_with_torch):
    gallery = make_feature_set().gallery
    vectors = ConcatenatedFeatures.from_array(np.round(gallery.features))
    search = partial(
        find_cross_group_neighbors,
        EmbeddingDistance(vectors, vectors, "euclidean"),
        90,
        gallery.cameras,
    )
    np.testing.assert_array_equal(run_with_torch(search).columns, search().columns)


def test_rank_correlation_equals_cpu(run_with_torch):
    members = [map_member_features(member, np.round) for member in make_members()]
    correlate = partial(fastvehicle.rank_correlation, members, metric="euclidean")
    expected = correlate()
    actual = run_with_torch(correlate)
    for subset in ("overall", "positive", "negative"):
        np.testing.assert_allclose(getattr(actual, subset), getattr(expected, subset), atol=1e-12)


@pytest.mark.parametrize("split", ["test", "folds", "val"])
def test_select_equals_cpu(run_with_torch, split):
    select = partial(fastvehicle.select, make_members(val=60), fusion="mfm", on=split)
    expected = select()
    actual = run_with_torch(select)
    assert actual.order == expected.order
    assert [step.scores for step in actual.steps] == [step.scores for step in expected.steps]


@pytest.mark.parametrize("exact", [False, True])
def test_evaluate_candidates_with_ties_equals_cpu(run_with_torch, exact):
    members = [
        replace(map_member_features(member, np.round), protocol=TEN_DRAWS)
        for member in make_members()
    ]

    def rank_candidates():
        results = FusionWeightEvaluator(members, unit=False).evaluate_candidates(
            np.array([[1, 0, 2], [1, 1, 1.0]]), exact
        )
        return [result.step_ap for result in results]

    np.testing.assert_array_equal(run_with_torch(rank_candidates), rank_candidates())


def inject_block_error(monkeypatch, call_number, error):
    """Make the `call_number`-th call of `TorchDistances.compute_block` raise `error`."""
    original = torch_distances.TorchDistances.compute_block
    calls = []

    def compute_block(*args):
        calls.append(args)
        if len(calls) == call_number:
            raise error
        return original(*args)

    monkeypatch.setattr(torch_distances.TorchDistances, "compute_block", compute_block)


@pytest.mark.parametrize(
    "job",
    [
        lambda members: fastvehicle.evaluate(members).outcomes.ranks,
        lambda members: fastvehicle.evaluate(members, rerank=True).outcomes.ranks,
        lambda members: fastvehicle.rank(members).images,
        lambda members: fastvehicle.rank_correlation(members).overall,
        lambda members: [step.scores["mAP"] for step in fastvehicle.select(members).steps],
    ],
    ids=["evaluate", "rerank", "rank", "correlate", "select"],
)
def test_run_job_falls_back_to_cpu_when_out_of_memory(run_with_torch, monkeypatch, capsys, job):
    members = make_members()
    inject_block_error(monkeypatch, 2, torch.OutOfMemoryError("CUDA out of memory."))
    np.testing.assert_array_equal(run_with_torch(job, members), job(members))
    assert "continues on the CPU" in capsys.readouterr().err


def test_run_job_discards_cached_device_blocks_when_out_of_memory(
    run_with_torch, monkeypatch, capsys
):
    members = make_members()
    weights = np.ones((1, 3))
    evaluator = run_with_torch(FusionWeightEvaluator, members, unit=True)
    (expected,) = evaluator.evaluate_candidates(weights, exact=True)

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TorchBackend, "rank_mixtures", raise_out_of_memory)
    (actual,) = evaluator.evaluate_candidates(weights, exact=True)
    np.testing.assert_array_equal(actual.step_ap, expected.step_ap)
    assert "continues on the CPU" in capsys.readouterr().err


def test_run_job_falls_back_to_cpu_after_precision_error(run_with_torch, monkeypatch, capsys):
    original = torch_distances.upload_chunks

    def upload_rounded(chunks, device):
        return (chunk.half().float() for chunk in original(chunks, device))

    monkeypatch.setattr(torch_distances, "upload_chunks", upload_rounded)
    member = make_feature_set(gallery=900, noise=4)
    ranks = run_with_torch(fastvehicle.evaluate, member).outcomes.ranks
    np.testing.assert_array_equal(
        ranks, np.concatenate(compute_reference_ranks(compute_member_distances(member), member))
    )
    assert "differ from float64" in capsys.readouterr().err


def test_run_job_propagates_other_runtime_errors(run_with_torch, monkeypatch):
    inject_block_error(monkeypatch, 1, RuntimeError("illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_with_torch(fastvehicle.evaluate, make_feature_set())


def test_analyze_fusion_from_cached_blocks_equals_cpu(run_with_torch):
    fusion = fastvehicle.evaluate(
        [map_member_features(member, np.round) for member in make_members()], fusion="sfm"
    )

    def correlate_fusion():
        results = Results()
        analyze_fusion(results, fusion)
        return results.correlation["features"].overall

    np.testing.assert_allclose(run_with_torch(correlate_fusion), correlate_fusion(), atol=1e-12)


def test_ranks_ignore_caller_autocast(run_with_torch, device):
    member = make_feature_set(gallery=900, dimension=64, noise=4)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        ranks = run_with_torch(fastvehicle.evaluate, member).outcomes.ranks
    np.testing.assert_array_equal(
        ranks, np.concatenate(compute_reference_ranks(compute_member_distances(member), member))
    )
