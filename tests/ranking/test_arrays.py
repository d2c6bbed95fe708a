"""Members as arrays, tensors, .pt files and matrices of distances."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvehicle import UserError, evaluate, load_features, rank_correlation, select
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.fusion import RULES, Rule
from tests.support import compute_member_distances, compute_reference_map, make_feature_set


def make_feature_dict(member, *omitted_keys):
    columns = {"f": "features", "label": "labels", "cam": "cameras", "path": "paths"}
    return {
        f"{role}_{key}": getattr(split, name)
        for role, split in member.splits.items()
        for key, name in columns.items()
        if key not in omitted_keys
    }


def make_matrix_dict(member, *omitted_keys, metric="cosine"):
    return {
        **make_feature_dict(member, "f", *omitted_keys),
        "distances": compute_member_distances(member, metric),
    }


def convert_to_tensors(arrays):
    return {
        key: values.tolist() if values.dtype.kind == "U" else torch.from_numpy(values)
        for key, values in arrays.items()
    }


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    omitted_keys=st.sets(st.sampled_from(["cam", "path"])),
    has_self_matches=st.booleans(),
    has_junk=st.booleans(),
)
def test_evaluate_scores_arrays_tensors_files_and_matrices_equally(
    seed, omitted_keys, has_self_matches, has_junk, tmp_path_factory
):
    member = make_feature_set(seed, labels_seed=seed, noise=1.5)
    directory = tmp_path_factory.mktemp("files")
    if has_junk:
        member.gallery.labels[5::7] = -1
    if has_self_matches:
        member = replace(member, query=member.gallery.take(np.arange(0, 120, 3)))
    array_dicts = [
        make_feature_dict(member, *omitted_keys),
        make_matrix_dict(member, *omitted_keys),
    ]
    expected = evaluate(array_dicts[0]).outcomes.ranks.tolist()
    for arrays in array_dicts:
        np.savez(directory / "a.npz", **arrays)
        torch.save(convert_to_tensors(arrays), directory / "tensors.pt")
        torch.save(arrays, directory / "a.pth")
        save_features(load_features(directory / "a.npz"), directory / "again.npz")
        for candidate in (
            arrays,
            convert_to_tensors(arrays),
            np.load(directory / "a.npz"),
            *directory.iterdir(),
        ):
            assert evaluate(candidate).outcomes.ranks.tolist() == expected


def test_evaluate_arrays_matches_reference_map():
    member = make_feature_set()
    assert evaluate(make_feature_dict(member))["mAP"] == pytest.approx(
        compute_reference_map(compute_member_distances(member), member)
    )


def test_evaluate_does_not_copy_in_memory_features():
    tensors = convert_to_tensors(make_feature_dict(make_feature_set()))
    assert np.shares_memory(
        evaluate(tensors).members[0].gallery.features, tensors["gallery_f"].numpy()
    )


def test_evaluate_accepts_bfloat16_tensors_that_require_grad():
    tensors = convert_to_tensors(make_feature_dict(make_feature_set()))
    bfloat16_tensors = {
        key: tensors[key].bfloat16().requires_grad_() for key in ("query_f", "gallery_f")
    }
    float32_tensors = {key: tensor.float() for key, tensor in bfloat16_tensors.items()}
    assert evaluate(tensors | bfloat16_tensors) == evaluate(tensors | float32_tensors)


def test_evaluate_reads_protocol_from_open_npz_file(tmp_path):
    save_features(replace(make_feature_set(), protocol="ten-draws"), tmp_path / "a.npz")
    assert evaluate(np.load(tmp_path / "a.npz")) == evaluate(tmp_path / "a.npz")


def test_evaluate_never_executes_code_in_pt_file(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"query_f": FileCreator()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="never loaded"):
        evaluate(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_evaluate_reads_pt_file_beside_config_as_features(tmp_path):
    (tmp_path / "config.yaml").touch()
    torch.save(convert_to_tensors(make_feature_dict(make_feature_set())), tmp_path / "a.pt")
    assert evaluate(tmp_path / "a.pt") == evaluate(make_feature_set())


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ({"qf": [[1]], "q_pids": [1]}, "holds: qf, q_pids. It needs: query_f and gallery_f"),
        (np.eye(3), "bare ndarray. Give a dict with query_f"),
        (
            make_feature_dict(make_feature_set()) | {"query_f": [[1], [1, 2]]},
            "query_f is not one dense array",
        ),
        (make_matrix_dict(make_feature_set()) | {"distances": np.ones((120, 30))}, "Transpose it"),
        (make_matrix_dict(make_feature_set()) | {"distances": np.full((30, 120), np.nan)}, "NaN"),
        (
            make_matrix_dict(make_feature_set())
            | {"distances": -compute_member_distances(make_feature_set())},
            "similarities",
        ),
        (
            make_matrix_dict(make_feature_set()) | make_feature_dict(make_feature_set()),
            "both distances and query_f",
        ),
    ],
)
def test_evaluate_invalid_member_error_names_cause(member, message):
    with pytest.raises(UserError, match=message):
        evaluate(member)


@pytest.mark.parametrize(
    "transform",
    [
        lambda matrix: matrix - 1,
        lambda matrix: 1e6 + matrix,
        lambda matrix: (matrix * 4).astype(int),
    ],
)
def test_evaluate_matrix_matches_reference_map(transform):
    member = make_feature_set(noise=2)
    matrix = transform(compute_member_distances(member))
    assert evaluate(make_matrix_dict(member) | {"distances": matrix})["mAP"] == pytest.approx(
        compute_reference_map(matrix, member)
    )


@pytest.mark.parametrize(
    "option",
    [
        {"rerank": True},
        {"refine": True},
        {"expansion": True},
        {"centre_cameras": True},
        {"fusion": "learned"},
    ],
)
def test_evaluate_rejects_matrix_for_options_that_need_features(option):
    with pytest.raises(UserError, match="needs features, but member 2 holds only distances"):
        evaluate([make_feature_set(0), make_matrix_dict(make_feature_set(1))], **option)


def test_evaluate_rejects_matrix_with_mfm_fusion():
    with pytest.raises(UserError, match="dimension"):
        evaluate([make_feature_set(0), make_matrix_dict(make_feature_set(1))], fusion="mfm")


def test_evaluate_sfm_sums_matrices_unscaled():
    members = [make_feature_set(seed, noise=2) for seed in range(2)]
    matrices = [make_matrix_dict(member, metric="euclidean") for member in members]
    expected = evaluate(members, fusion="sfm")
    assert (
        evaluate(matrices, fusion="sfm")
        == evaluate([members[0], matrices[1]], fusion="sfm")
        == expected
    )


def test_evaluate_mean_fusion_ignores_matrix_units_and_row_order():
    first = make_feature_set(0, noise=2)
    second = make_feature_set(1, noise=2)
    matrices = [compute_member_distances(member) for member in (first, second)]
    standardized = [matrix / matrix.std(axis=1, keepdims=True) for matrix in matrices]
    order = np.random.default_rng(0).permutation(120)
    other = make_matrix_dict(replace(second, gallery=second.gallery.take(order)))
    other["distances"] = 1000 * other["distances"] - 7
    expected = compute_reference_map(2 * standardized[0] + standardized[1], first)
    assert evaluate([first, other], weights=[2, 1])["mAP"] == pytest.approx(expected)


def test_rank_correlation_of_matrices_equals_that_of_features():
    members = [make_feature_set(seed) for seed in range(2)]
    shifted = [
        make_matrix_dict(member) | {"distances": compute_member_distances(member) - 1}
        for member in members
    ]
    assert rank_correlation(shifted).overall == pytest.approx(
        rank_correlation(members).overall, abs=1e-4
    )


def test_select_last_step_equals_fusion_of_all_matrices():
    matrices = [
        make_matrix_dict(make_feature_set(seed, noise=2)) | {"name": f"m{seed}"}
        for seed in range(3)
    ]
    selection = select(matrices)
    assert sorted(selection.order) == ["m0", "m1", "m2"]
    assert selection.steps[-1].scores == pytest.approx(dict(evaluate(matrices)))


def test_evaluate_command_reports_matrix_and_feature_members(cli, tmp_path):
    np.savez(tmp_path / "a.npz", **make_matrix_dict(make_feature_set(0)))
    save_features(make_feature_set(1), tmp_path / "b.npz")
    output = cli("evaluate", *sorted(tmp_path.iterdir()), "-o", tmp_path / "out", "--json")
    rows = json.loads(output)["rows"]
    assert [(row["distance"], row["dimension"]) for row in rows] == [
        ("given", None),
        ("cosine", 16),
        ("given", None),
    ]


def test_minus_pairs_queries_by_path():
    first = make_feature_set(0, noise=2)
    second = make_feature_set(1, noise=2)
    shuffled = replace(second, query=second.query.take(np.arange(30)[::-1]))
    difference = evaluate(first).minus(evaluate(second))
    assert difference.value == pytest.approx(evaluate(first)["mAP"] - evaluate(second)["mAP"])
    assert vars(evaluate(first).minus(evaluate(shuffled))) == pytest.approx(vars(difference))


@pytest.mark.parametrize(
    "other", [{"members": make_feature_set(labels_seed=1)}, {"on": "val"}, {"ap": "trapezoid"}]
)
def test_minus_rejects_scores_of_different_tests(other):
    with pytest.raises(UserError, match="differ"):
        evaluate(make_feature_set()).minus(
            evaluate(**{"members": make_feature_set(val=40), **other})
        )


@pytest.mark.parametrize("command", ["evaluate", "select", "rank"])
def test_commands_accept_custom_fusion_rule(command, cli, tmp_path, monkeypatch):
    for seed, dimension in enumerate((8, 16)):
        save_features(make_feature_set(seed, dimension=dimension), tmp_path / f"m{seed}.npz")
    monkeypatch.setitem(RULES, "custom", Rule(unit=False))
    actual = cli(command, *tmp_path.iterdir(), "--fusion", "custom").split()
    expected = cli(command, *tmp_path.iterdir(), "--fusion", "sfm").split()
    assert actual[-4:] == expected[-4:]
