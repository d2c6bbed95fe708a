"""Modules, tracks, refining and ranked lists, from a dataset to the result."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from fastvehicle import (
    FusionEvaluator,
    UserError,
    embed,
    evaluate,
    get_cfg,
    load_features,
    load_model,
    rank,
)
from fastvehicle.data.manifest import load_manifest
from fastvehicle.runs.directory import RunDirectory
from tests import layouts


@pytest.fixture(scope="module")
def module():
    return nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten())


@pytest.fixture(scope="module")
def model(module):
    return load_model(module, size=16, mean=[0.5] * 3, std=[0.5] * 3, device="cpu")


@pytest.fixture(scope="module")
def tracked_manifest(manifest):
    """Each vehicle's images from one camera are a track."""
    header, *lines = manifest.read_text().splitlines()
    rows = [f"{line},{line.split(',')[1]}" for line in lines]
    path = manifest.with_name("tracked.csv")
    path.write_text("\n".join([f"{header},track", *rows]))
    yield path
    path.unlink()


def test_evaluate_accepts_bare_module(module, manifest):
    assert evaluate(module, data=manifest) == evaluate(load_model(module), data=manifest)


def test_load_model_rejects_size_for_run(gmbff_run):
    with pytest.raises(UserError, match="its own preprocessing"):
        load_model(gmbff_run, size=16)


def test_evaluate_aligns_reordered_tensors_with_model(model, manifest):
    features = embed(model, manifest)
    tensors = {}
    for role, split in features.splits.items():
        reversed_split = split.take(np.arange(len(split))[::-1])
        tensors[f"{role}_f"] = torch.from_numpy(reversed_split.features[:, :5])
        tensors[f"{role}_label"] = torch.tensor([int(label[1:]) for label in reversed_split.labels])
        tensors[f"{role}_cam"] = torch.tensor(
            [int(camera[3:]) for camera in reversed_split.cameras]
        )
        tensors[f"{role}_path"] = [f"/elsewhere/{path}" for path in reversed_split.paths]
    truncated = features.with_splits(
        {
            role: split.with_features(split.features[:, :5])
            for role, split in features.splits.items()
        }
    )
    fused = evaluate([tensors, model], data=manifest)
    assert dict(fused) == pytest.approx(dict(evaluate([truncated, features])))
    assert fused.minus(evaluate(tensors)).value == pytest.approx(
        fused["mAP"] - evaluate(truncated)["mAP"]
    )


def test_evaluate_takes_missing_tracks_from_dataset(model, manifest, tracked_manifest):
    untracked_features = embed(model, manifest)
    assert evaluate(untracked_features, data=tracked_manifest, tracks="mean") == evaluate(
        model, data=tracked_manifest, tracks="mean"
    )


@pytest.mark.parametrize(
    "options", [{"tracks": "nearest"}, {"tracks": "mean"}, {"refine": True}], ids=str
)
def test_fusion_evaluator_config_keys_match_evaluate_options(options, model, tracked_manifest):
    cfg = get_cfg()
    dataset = load_manifest(tracked_manifest)
    cfg.DATASETS.update(TESTS=("Manifest",), MANIFEST=str(tracked_manifest))
    cfg.TEST.update({name.upper(): value for name, value in options.items()})
    images = dataset.query + dataset.gallery
    evaluator = FusionEvaluator(cfg, len(dataset.query))
    batch = {
        "img_paths": dataset.get_files(images),
        "targets": images.labels,
        "camids": images.cameras,
    }
    evaluator.process(batch, torch.from_numpy(model.embed(dataset.get_files(images))))
    assert evaluator.evaluate()["mAP"] == pytest.approx(
        evaluate(model, data=tracked_manifest, **options)["mAP"]
    )


def test_rank_searches_each_unlabeled_image_among_all_others(model, manifest, tmp_path):
    files = sorted((manifest.parent / "images").rglob("*.jpg"))[:6]
    (tmp_path / "plain.csv").write_text("\n".join(["path", *map(str, files)]))
    ranking = rank(model, data=tmp_path / "plain.csv")
    for query, paths in zip(ranking.queries, ranking.paths):
        assert sorted([query, *filter(None, paths)]) == sorted(ranking.queries)
    assert len(ranking.queries) == 6


@pytest.fixture(scope="module")
def cityflow_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("cityflow")
    layouts.write_cityflow(root / "AIC21_Track2_ReID", new_release=True)
    return root


def test_rank_writes_submission_for_private_identities(model, cityflow_root, tmp_path):
    rank(
        model,
        data="CityFlow",
        root=cityflow_root,
        format="aicity",
        tracks="mean",
        output=tmp_path / "out",
    )
    lines = (tmp_path / "out").read_text().splitlines()
    assert [sorted(map(int, line.split())) for line in lines] == [list(range(1, 17))] * 4


def test_select_scores_only_validation_for_private_identities(model, cityflow_root, cli, tmp_path):
    embed(model, "CityFlow", tmp_path / "a.npz", cityflow_root)
    selection = json.loads(cli("select", tmp_path / "a.npz", "--json"))
    assert selection["scored"] == "val"
    assert selection["steps"][0]["scores"] == pytest.approx(
        dict(evaluate(tmp_path / "a.npz", on="val"))
    )


def test_evaluate_keeps_saved_validation_images_with_data(attrdc_run, manifest):
    (file,) = RunDirectory(attrdc_run).list_feature_files().values()
    assert (
        evaluate(file, data=manifest, fusion="learned").members[0].val.paths.tolist()
        == load_features(file).val.paths.tolist()
    )


def test_rank_ignores_placeholder_labels_of_unlabeled_data(model, cityflow_root):
    features = embed(model, "CityFlow", root=cityflow_root)
    arrays = {f"{role}_f": features.splits[role].features for role in ("query", "gallery")}
    arrays |= {"query_label": np.zeros(4), "gallery_label": np.zeros(16)}
    assert rank(arrays, data="CityFlow", root=cityflow_root).rows() == rank(features).rows()
