"""Loading, validating and aligning the members of a fusion."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.io import savemat

from fastvehicle import UserError, evaluate, load_features
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.utils import memory, npz
from tests.support import make_feature_set, map_member_features, run_python


def make_feature_dict(member, **overrides):
    """Return the features, labels and cameras of `member` under a feature file's keys."""
    arrays = {}
    for role, split in member.splits.items():
        arrays[f"{role}_f"] = split.features
        arrays[f"{role}_label"] = split.labels
        arrays[f"{role}_cam"] = split.cameras
    return {**arrays, **overrides}


def shuffle_member(member, **column_functions):
    """Shuffle each split's rows, then replace each named column by `function(split)`."""
    random = np.random.default_rng(5)
    splits = {}
    for role, split in member.splits.items():
        shuffled = split.take(random.permutation(len(split)))
        columns = {name: function(shuffled) for name, function in column_functions.items()}
        splits[role] = replace(shuffled, **columns)
    return member.with_splits(splits)


def test_evaluate_aligns_members_with_other_row_order_and_numbering():
    first = make_feature_set(1, noise=2)
    second = make_feature_set(2, noise=2)
    renumbered = shuffle_member(
        second,
        labels=lambda split: np.char.add("car", split.labels.astype(str)),
        cameras=lambda split: split.cameras + 1,
        paths=lambda split: np.char.add("D:\\data\\", split.paths),
    )
    expected = dict(evaluate([first, second]))
    assert dict(evaluate([first, shuffle_member(second)])) == expected
    assert dict(evaluate([first, renumbered])) == expected


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (
            lambda member: map_member_features(
                member, lambda values: np.where(values > 3, np.nan, values)
            ),
            "NaN",
        ),
        (lambda member: map_member_features(member, lambda values: values * 1e30), "too large"),
        (
            lambda member: replace(member, gallery=member.gallery.take(np.arange(100))),
            "different gallery images",
        ),
        (lambda member: shuffle_member(member, paths=lambda split: None), "labels differ at row"),
        (
            lambda member: shuffle_member(member, labels=lambda split: np.roll(split.labels, 1)),
            "label the same images differently",
        ),
        (
            lambda member: shuffle_member(member, cameras=lambda split: np.roll(split.cameras, 1)),
            "cameras",
        ),
        (
            lambda member: replace(
                member, query=member.query.with_features(member.query.features[:, :3])
            ),
            "dimensions",
        ),
    ],
)
def test_evaluate_invalid_member_error_names_source_and_cause(corrupt, cause):
    with pytest.raises(UserError, match=f"m2.npz.*{cause}"):
        evaluate([make_feature_set(1), corrupt(make_feature_set(2))])


def test_evaluate_rejects_file_without_valid_query(tmp_path):
    np.savez(
        tmp_path / "f.npz", **make_feature_dict(make_feature_set(), query_label=np.full(30, 99))
    )
    with pytest.raises(UserError, match=r"f\.npz has no valid query"):
        evaluate([tmp_path / "f.npz"])


def test_evaluate_reads_npz_and_mat_files_of_other_toolboxes(tmp_path):
    member = make_feature_set()
    gallery_labels = np.where(np.arange(120) < 20, -1, member.gallery.labels)
    np.savez_compressed(
        tmp_path / "f.npz", **make_feature_dict(member, gallery_label=gallery_labels)
    )
    savemat(
        tmp_path / "f.mat", make_feature_dict(member, gallery_label=gallery_labels.astype(float))
    )
    expected = dict(evaluate(replace(member, gallery=member.gallery.take(np.arange(20, 120)))))
    assert dict(evaluate(tmp_path / "f.npz")) == dict(evaluate(tmp_path / "f.mat")) == expected


def test_load_features_restores_metadata_and_maps_large_arrays(tmp_path, monkeypatch):
    member = replace(
        make_feature_set(val=20), metric="euclidean", dataset="VeRi", seed=0, ms_per_image=2.5
    )
    save_features(member, tmp_path / "f.npz")
    monkeypatch.setattr(npz, "MAP_ABOVE_BYTES", 1000)
    loaded = load_features(tmp_path / "f.npz")
    assert loaded.metric == "euclidean"
    assert loaded.dataset == "VeRi"
    assert loaded.seed == 0
    assert loaded.ms_per_image == 2.5
    assert not loaded.gallery.features.flags.writeable
    assert len(loaded.val) == 20
    assert dict(evaluate(loaded)) == dict(evaluate(member, metric="euclidean"))


def test_load_features_rejects_corrupt_and_pickled_files(tmp_path):
    np.savez(
        tmp_path / "pickled.npz",
        **make_feature_dict(make_feature_set(), query_label=np.array([print] * 30)),
    )
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:999])
    np.savez(tmp_path / "short.npz", **make_feature_dict(make_feature_set(), query_cam=np.zeros(3)))
    np.savez(tmp_path / "newer.npz", **make_feature_dict(make_feature_set()), meta='{"format": 2}')
    causes = {
        "pickled": "pickled",
        "truncated": "not a complete",
        "short": "shape",
        "newer": "Upgrade",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.npz.*{cause}"):
            load_features(tmp_path / f"{name}.npz")


@pytest.mark.parametrize(
    "options", [{}, {"rerank": True, "expansion": True, "centre_cameras": True}]
)
def test_evaluate_gives_equal_scores_with_disk_backed_features(options, tmp_path, monkeypatch):
    files = [tmp_path / name for name in ("a.npz", "float16.npz", "compressed.npz")]
    save_features(make_feature_set(0), files[0])
    other = shuffle_member(make_feature_set(1))
    paths = {"query_path": other.query.paths, "gallery_path": other.gallery.paths}
    np.savez(
        files[1],
        **make_feature_dict(other, gallery_f=other.gallery.features.astype(np.float16), **paths),
    )
    np.savez_compressed(files[2], **make_feature_dict(make_feature_set(2)))
    expected = dict(evaluate(files, **options))

    monkeypatch.setattr(memory, "get_memory_limit", lambda: 0)
    scores = evaluate(files, **options)
    assert dict(scores) == expected
    assert all(isinstance(member.gallery.features.base, np.memmap) for member in scores.members)
    monkeypatch.setenv("FASTVEHICLE_CACHE", str(files[0]))
    with pytest.raises(UserError, match="Set FASTVEHICLE_CACHE"):
        evaluate(files)


def test_get_memory_limit_respects_rlimit_data():
    code = """import resource; from fastvehicle.utils.memory import get_memory_limit
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9)); print(get_memory_limit())"""
    assert run_python("-c", code) == f"{10**9}\n"
