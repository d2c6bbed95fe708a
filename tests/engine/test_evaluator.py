"""FusionEvaluator against fast-reid's evaluator, its correlation hook, and the feature cache."""

import json
import os
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image

import fastvehicle
from fastvehicle import (
    FusionEvaluator,
    RankCorrelationHook,
    UserError,
    VehicleTrainer,
    embed,
    evaluate,
    load_model,
)
from fastvehicle.compat.internals import redirect_log
from fastvehicle.engine.build import build_network
from fastvehicle.engine.model_loading import wrap_network
from fastvehicle.inference import model as model_module
from fastvehicle.leaderboards.readers import read_sources
from fastvehicle.ranking.options import Rerank
from tests.support import load_single_config

from fastreid.engine import DefaultTrainer
from fastreid.evaluation import ReidEvaluator, inference_on_dataset


@pytest.fixture
def config_and_model(gmbff_run, manifest, tmp_path):
    """A config, and the float32 model that a user's trainer would hold."""
    cfg = load_single_config(tmp_path, manifest)
    return cfg, load_model(gmbff_run / "branch_16").pipeline.model


@pytest.mark.parametrize(
    "overrides",
    [[], ["TEST.METRIC", "cosine"], ["TEST.AQE.ENABLED", True], ["TEST.FLIP.ENABLED", True]],
)
def test_fusion_evaluator_matches_reid_evaluator(overrides, config_and_model):
    cfg, model = config_and_model
    cfg.merge_from_list([*overrides, "MODEL.PRECISION", "float32"])
    loader, query_count = DefaultTrainer.build_test_loader(cfg, "Manifest")
    expected, actual = (
        inference_on_dataset(
            model, loader, evaluator_class(cfg, query_count), cfg.TEST.FLIP.ENABLED
        )
        for evaluator_class in (ReidEvaluator, FusionEvaluator)
    )
    assert isinstance(actual, OrderedDict)
    assert list(actual) == list(expected)
    assert all(type(value) is float for value in actual.values())
    assert actual == pytest.approx(expected, abs=1e-3)
    assert VehicleTrainer.test(cfg, model) == pytest.approx(expected, abs=1e-3)


def test_evaluators_score_tiny_gallery_without_compiler():
    for evaluator_class in (ReidEvaluator, FusionEvaluator):
        evaluator = evaluator_class(fastvehicle.get_cfg(), 1)
        batch = {
            "targets": torch.tensor([1, 2, 1]),
            "camids": torch.tensor([0, 1, 1]),
            "img_paths": list("abc"),
        }
        evaluator.process(batch, torch.tensor([[1.0, 0], [1, 0.1], [1, 1]]))
        assert evaluator.evaluate()["mAP"] == 50


@pytest.mark.slow
def test_fusion_evaluator_fuses_every_member_type_from_paths(
    config_and_model, gmbff_run, attrdc_run, manifest, tmp_path
):
    cfg, model = config_and_model
    embed(attrdc_run / "dc", manifest, tmp_path / "Manifest.npz")
    pair = f"{attrdc_run}/plain/config.yaml:{attrdc_run}/plain/model_final.pth"
    cfg.TEST.FUSION.merge_from_list(
        [
            "METHOD",
            "mean",
            "MEMBERS",
            [str(gmbff_run / "branch_32"), pair, str(tmp_path / "{dataset}.npz")],
        ]
    )
    loader, query_count = DefaultTrainer.build_test_loader(cfg, "Manifest")
    evaluator = FusionEvaluator(cfg, query_count)
    with torch.no_grad():
        for batch in loader:
            evaluator.process(
                {key: value for key, value in batch.items() if key != "images"}, model(batch)
            )
    members = [load_model(gmbff_run / "branch_16", precision="float32"), *cfg.TEST.FUSION.MEMBERS]
    assert evaluator.evaluate()["mAP"] == pytest.approx(
        evaluate(members, data=manifest)["mAP"], abs=1e-3
    )


def test_fusion_evaluator_requires_dataset_name_and_uses_its_protocol(
    config_and_model, gmbff_run, benchmarks, tmp_path, monkeypatch
):
    cfg, model = config_and_model
    (tmp_path / "vehicleid").symlink_to(benchmarks / "VehicleID_V1.0")
    cfg.DATASETS.merge_from_list(
        ["TESTS", ["SmallVehicleID", "LargeVehicleID"], "ROOT", str(tmp_path)]
    )
    with pytest.raises(UserError, match="dataset_name"):
        FusionEvaluator(cfg, 1)
    loader, query_count = DefaultTrainer.build_test_loader(cfg, "LargeVehicleID")
    scores = inference_on_dataset(
        model, loader, FusionEvaluator(cfg, query_count, dataset_name="LargeVehicleID")
    )
    monkeypatch.setenv("FASTREID_DATASETS", str(benchmarks))
    expected = evaluate(
        load_model(gmbff_run / "branch_16", precision="float32"), data="LargeVehicleID"
    )
    assert scores["mAP"] == pytest.approx(expected["mAP"]) and expected.draw_spread


def test_rank_correlation_hook_logs_in_custom_trainer(gmbff_run, manifest, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Trainer(DefaultTrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name, output_dir=None):
            loader, query_count = cls.build_test_loader(cfg, dataset_name)
            return loader, FusionEvaluator(cfg, query_count, output_dir, dataset_name=dataset_name)

    overrides = [
        "TEST.FUSION.MEMBERS",
        [str(gmbff_run)],
        "TEST.EVAL_PERIOD",
        2,
        "SOLVER.MAX_EPOCH",
        3,
    ]
    trainer = Trainer(load_single_config(tmp_path, manifest, *overrides))
    trainer.register_hooks([RankCorrelationHook()])
    trainer.train()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("rank_correlation/negative")
    assert len(events) == 2 and all(0 < event.value < 1 for event in events)
    assert "rank_correlation/overall" in json.loads(
        (tmp_path / "metrics.json").read_text().splitlines()[-1]
    )


def test_fusion_evaluator_logs_scoring_method_for_leaderboard(gmbff_run, manifest, tmp_path):
    class Trainer(DefaultTrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name, output_dir=None):
            loader, query_count = cls.build_test_loader(cfg, dataset_name)
            return loader, FusionEvaluator(cfg, query_count)

    overrides = ["TEST.FUSION.MEMBERS", [str(gmbff_run)], "TEST.AP", "trapezoid"]
    cfg = load_single_config(tmp_path, manifest, *overrides, "TEST.RERANK.ENABLED", True)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    with redirect_log(tmp_path / "log.txt"):
        scores = Trainer.test(cfg, load_model(gmbff_run / "branch_16").pipeline.model)
    (entry,) = read_sources([tmp_path])[1]
    assert entry.row.scores["mAP"] == pytest.approx(scores["mAP"], abs=0.01)
    assert (entry.protocol.ap, entry.row.rerank) == ("trapezoid", str(Rerank()))
    assert entry.row.uses == ["fusion with other models"]


def test_evaluate_decodes_images_once_and_invalidates_stale_cache(manifest, tmp_path, monkeypatch):
    shutil.copytree(manifest.parent, tmp_path / "data")
    cfg = load_single_config(tmp_path, manifest)
    reads = []
    read_image = model_module.read_image

    def record_read(file):
        reads.append(file)
        return read_image(file)

    monkeypatch.setattr(model_module, "read_image", record_read)
    modules = [build_network(cfg), build_network(cfg)]

    def count_decoded_images():
        reads.clear()
        evaluate(
            [wrap_network(module, cfg, "m", "m") for module in modules], data=tmp_path / "data"
        )
        return len(reads)

    assert [count_decoded_images(), count_decoded_images()] == [45, 0]
    modules[0].backbone[0][0].weight.data += 0.01
    assert count_decoded_images() == 45
    cfg.INPUT.SIZE_TEST = [24, 24]
    assert count_decoded_images() == 45
    image = tmp_path / "data" / "images" / "synthetic_0020_cam1.jpg"
    status = image.stat()
    image.write_bytes(image.read_bytes()[:-3] + b"\0\xff\xd9")
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [count_decoded_images(), count_decoded_images()] == [45, 0]


def test_embed_accepts_paths_pil_images_and_arrays(gmbff_run, manifest, threads):
    model = load_model(gmbff_run)
    files = sorted(manifest.parent.glob("images/*"))
    expected = model.embed(files)
    mixed = model.embed([str(files[0]), Image.open(files[1]), np.asarray(Image.open(files[-1]))])
    np.testing.assert_allclose(mixed, expected[[0, 1, -1]], atol=0.02 * abs(expected).max())
    assert model.embed(files[0]).shape == (1, 48) and model.embed([]).shape == (0, 48)
    with pytest.raises(UserError, match="uint8"):
        model.embed([np.zeros((8, 8, 3))])
