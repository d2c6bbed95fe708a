"""Manifests, registered datasets, feature files, arrays and batches follow one set of rules."""

import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastvehicle import FusionEvaluator, UserError, evaluate, get_cfg
from fastvehicle.compat import internals
from fastvehicle.data.catalog import load_named_dataset
from fastvehicle.data.checks import validate_dataset, validate_test_split
from fastvehicle.data.dataset import NO_CAMERAS
from fastvehicle.data.labels import normalize_camera
from fastvehicle.data.manifest import load_manifest
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet, Split
from tests.support import make_feature_set

ALL_FEATURES = make_feature_set(noise=2)
WITHOUT_JUNK = ALL_FEATURES.with_splits(
    {role: split.take(np.arange(10, len(split))) for role, split in ALL_FEATURES.splits.items()}
)


def transform_columns(member, **columns):
    return member.with_splits(
        {
            role: replace(
                split,
                **{name: transform(getattr(split, name)) for name, transform in columns.items()},
            )
            for role, split in member.splits.items()
        }
    )


WITH_JUNK = transform_columns(
    ALL_FEATURES, labels=lambda labels: np.where(np.arange(len(labels)) < 10, -1, labels)
)


def list_items(split, root=""):
    return [
        (f"{root}{image_path}", label, camera)
        for image_path, label, camera in zip(split.paths, split.labels, split.cameras)
    ]


def load_registered_dataset(monkeypatch, root, train, query, gallery):
    class CustomDataset:
        def __init__(self, root):
            self.train = train
            self.query = query
            self.gallery = gallery

    monkeypatch.setattr(internals, "get_registered_datasets", lambda: {"Custom": CustomDataset})
    return load_named_dataset("Custom", root)


def score_dataset(dataset):
    validate_test_split(dataset)
    features_by_path = {
        image_path: vector
        for split in ALL_FEATURES.splits.values()
        for image_path, vector in zip(split.paths, split.features)
    }
    query, gallery = (
        Split.from_outputs(
            images, {"features": np.array([features_by_path[path] for path in images.paths])}
        )
        for images in (dataset.query, dataset.gallery)
    )
    return dict(evaluate(FeatureSet(query, gallery)))


def load_as_manifest(member, path):
    rows = [
        f"{image_path},{label},{camera},{role}"
        for role, split in member.splits.items()
        for image_path, label, camera in list_items(split)
    ]
    path.write_text("\n".join(["path,id,camera,split", *rows]))
    return load_manifest(path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [int, float, str, bytes, object])
def test_evaluate_excludes_junk_from_arrays_files_and_manifests(dtype, tmp_path):
    member = transform_columns(WITH_JUNK, labels=lambda labels: labels.astype(dtype))
    expected = dict(evaluate(WITHOUT_JUNK))
    assert dict(evaluate(member)) == expected != dict(evaluate(ALL_FEATURES))
    if dtype not in (bytes, object):
        save_features(member, tmp_path / "f.npz")
        assert dict(evaluate(tmp_path / "f.npz")) == expected
        assert score_dataset(load_as_manifest(member, tmp_path / "m.csv")) == expected


def test_load_named_dataset_excludes_junk_from_registered_dataset(tmp_path, monkeypatch):
    splits = (list_items(split, f"{tmp_path}/") for split in WITH_JUNK.splits.values())
    dataset = load_registered_dataset(monkeypatch, tmp_path, [], *splits)
    assert (
        score_dataset(dataset) == dict(evaluate(WITHOUT_JUNK)) and "-1: 20." in dataset.description
    )


@pytest.mark.parametrize("collate", [torch.tensor, lambda labels: list(map(str, labels))])
def test_fusion_evaluator_excludes_junk_from_batches(collate):
    evaluator = FusionEvaluator(get_cfg(), len(WITH_JUNK.query))
    for split in WITH_JUNK.splits.values():
        labels = {"targets": collate(split.labels), "camids": collate(split.cameras)}
        evaluator.process({"img_paths": split.paths, **labels}, torch.tensor(split.features))
    assert evaluator.evaluate()["mAP"] == evaluate(WITHOUT_JUNK)["mAP"]


def test_evaluate_normalizes_label_and_camera_spellings():
    def add_accents(labels):
        forms = ("NFC", "NFD")
        return [
            unicodedata.normalize(forms[row % 2], f"é{label}") for row, label in enumerate(labels)
        ]

    def vary_case(cameras):
        return [("cam", "Cam")[row % 2] + str(camera) for row, camera in enumerate(cameras)]

    assert dict(
        evaluate(transform_columns(ALL_FEATURES, labels=add_accents, cameras=vary_case))
    ) == dict(evaluate(ALL_FEATURES))


def test_evaluate_scores_single_camera_equally_for_every_source(tmp_path, monkeypatch):
    member = transform_columns(ALL_FEATURES, cameras=np.zeros_like)
    train = [(f"{tmp_path}/{camera}.jpg", 99, camera) for camera in (1, 2)]
    splits = (list_items(split, f"{tmp_path}/") for split in member.splits.values())
    dataset = load_registered_dataset(monkeypatch, tmp_path, train, *splits)
    manifest_dataset = load_as_manifest(member, tmp_path / "m.csv")
    assert score_dataset(dataset) == score_dataset(manifest_dataset) == dict(evaluate(member))
    assert dataset.protocol == manifest_dataset.protocol == NO_CAMERAS


def test_load_named_dataset_separates_overlapping_train_and_test_labels(tmp_path, monkeypatch):
    def create_split(name, camera):
        for number in range(2):
            path = tmp_path / f"{name}{number}.jpg"
            path.touch()
            yield str(path), number, camera

    splits = (list(create_split(name, camera)) for camera, name in enumerate("tqg"))
    dataset = load_registered_dataset(monkeypatch, tmp_path, *splits)
    validate_dataset(dataset)
    assert (dataset.train.labels, dataset.gallery.labels) == (["train_0", "train_1"], ["0", "1"])


def test_evaluate_rejects_single_vehicle():
    with pytest.raises(UserError, match=r"m0\.npz has only one vehicle"):
        evaluate(make_feature_set(identities=1))


def test_evaluate_accepts_single_vehicle_with_distractors():
    member = transform_columns(
        ALL_FEATURES, labels=lambda labels: np.where(labels == 3, "target", "")
    )
    assert evaluate(member).queries == (ALL_FEATURES.query.labels == 3).sum()


def test_evaluate_rejects_label_count_mismatch():
    with pytest.raises(UserError, match=r"query_label has shape \(29,\)"):
        evaluate(transform_columns(ALL_FEATURES, labels=lambda labels: labels[1:]))


@pytest.mark.parametrize(
    ("column", "spelling"),
    [("cameras", "0{}"), ("cameras", "{}.0"), ("labels", "{}.0"), ("labels", " {} ")],
)
def test_evaluate_matches_text_labels_to_integer_labels(column, spelling):
    spelled = np.array([spelling.format(label) for label in getattr(WITH_JUNK.query, column)])
    member = replace(WITH_JUNK, query=replace(WITH_JUNK.query, **{column: spelled}))
    assert dict(evaluate(member)) == dict(evaluate(WITHOUT_JUNK))


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [("cam01", "Cam1", True), ("00", "0", True), ("cam10", "cam1", False), ("1.01", "1.1", False)],
)
def test_normalize_camera_ignores_leading_zeros(first, second, is_equal):
    assert (normalize_camera(first) == normalize_camera(second)) == is_equal
