import itertools
import json
import os
import shutil

import numpy as np
import pytest
import torch

from fastvehicle import UserError, get_cfg
from fastvehicle.backends.device import seed_everything
from fastvehicle.compat import importer
from fastvehicle.config.loading import load_config
from fastvehicle.engine.build import build_network
from fastvehicle.inference.runner import copy_for_inference
from fastvehicle.modeling import pretrained
from fastvehicle.modeling.weights import load_weights
from tests.support import FASTREID_CONFIG, load_single_config, run_python

from fastreid.data import build_reid_test_loader, samplers
from fastreid.data.datasets import SmallVehicleID
from fastreid.engine import DefaultTrainer
from fastreid.evaluation import inference_context
from fastreid.modeling import build_model
from fastreid.modeling.backbones import build_backbone
from fastreid.solver import build_lr_scheduler, build_optimizer


@pytest.mark.slow
def test_import_uses_only_the_standard_library_and_prefers_a_checkout(tmp_path):
    shutil.copytree(os.path.join(importer.BUNDLED_FASTREID_PATH, "fastreid"), tmp_path / "fastreid")
    code = """import sys; before = set(sys.modules); import fastvehicle
print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
import fastreid.solver; print(fastreid.__file__, fastreid.solver.build_optimizer.__module__)"""
    assert run_python("-c", code, cwd=tmp_path).split() == [
        "{'fastvehicle'}",
        str(tmp_path / "fastreid" / "__init__.py"),
        "fastvehicle.engine.solver",
    ]


@pytest.mark.slow
def test_load_model_does_not_import_fastreid_engine(gmbff_run):
    code = "import sys, fastvehicle; fastvehicle.load_model(sys.argv[1]); print(*sys.modules)"
    assert not {"fastreid.engine", "sklearn"} & set(run_python("-c", code, gmbff_run).split())


@pytest.mark.slow
def test_default_trainer_learns_evaluates_and_resumes(manifest, tmp_path):
    settings = [
        "SOLVER.MAX_EPOCH",
        8,
        "SOLVER.BASE_LR",
        0.002,
        "SOLVER.AMP.ENABLED",
        True,
        "INPUT.AFFINE.ENABLED",
        True,
    ]
    cfg = load_single_config(tmp_path, manifest, *settings)
    seed_everything(0)
    trainer = DefaultTrainer(cfg)
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    scores = trainer.train()
    assert not any(old.equal(new) for old, new in zip(before, trainer.model.parameters()))
    losses = [value for value, _ in trainer.storage.history("total_loss").values()]
    assert np.mean(losses[-6:]) < 0.85 * np.mean(losses[:6])
    assert json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])[
        "mAP"
    ] == pytest.approx(scores["mAP"])

    finished = DefaultTrainer(cfg)
    finished.resume_or_load(resume=True)
    assert finished.train()["mAP"] == scores["mAP"]


def test_build_reid_test_loader_reads_the_config_and_raises_on_an_unreadable_image(
    benchmarks, tmp_path
):
    shutil.copytree(benchmarks / "VeRi", tmp_path / "veri")
    next((tmp_path / "veri" / "image_test").iterdir()).write_text("broken")
    cfg = get_cfg()
    cfg.merge_from_list(["DATASETS.ROOT", str(tmp_path), "DATALOADER.NUM_WORKERS", 0])
    loader, _ = build_reid_test_loader(cfg, dataset_name="VeRi")
    with pytest.raises(UserError, match="image_test"):
        list(loader)
    assert loader.num_workers == 0


def test_vehicleid_gallery_draw_is_deterministic(benchmarks, tmp_path):
    (tmp_path / "vehicleid").symlink_to(benchmarks / "VehicleID_V1.0")
    assert SmallVehicleID(str(tmp_path)).gallery == SmallVehicleID(str(tmp_path)).gallery


ITEMS = [(f"{n}.jpg", n // 4, n // 12) for n in range(24)]


@pytest.mark.parametrize(
    "sampler", [samplers.NaiveIdentitySampler, samplers.BalancedIdentitySampler]
)
@pytest.mark.parametrize(("batch", "cause"), [(32, "8 identities"), (10, "multiple")])
def test_identity_sampler_rejects_an_unfillable_batch(sampler, batch, cause):
    with pytest.raises(UserError, match=cause):
        sampler(ITEMS, batch, 4)


def test_set_reweight_sampler_follows_the_set_weights():
    rows = itertools.islice(samplers.SetReWeightSampler(ITEMS, 8, 2, [1, 1], seed=0), 16)
    assert [ITEMS[row][2] for row in rows] == [0, 0, 0, 0, 1, 1, 1, 1] * 2


def test_solver_handles_zero_decay_short_runs_and_freezing():
    cfg = get_cfg()
    cfg.merge_from_list(
        ["SOLVER.WEIGHT_DECAY", 0.0, "SOLVER.SCHED", "CosineAnnealingLR", "SOLVER.MAX_EPOCH", 2]
    )
    cfg.merge_from_list(
        ["SOLVER.WARMUP_ITERS", 4, "MODEL.FREEZE_LAYERS", ["0"], "SOLVER.FREEZE_ITERS", 1]
    )
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer, _ = build_optimizer(cfg, model)
    assert {group["weight_decay"] for group in optimizer.param_groups} == {0}
    schedule = build_lr_scheduler(cfg, optimizer, 2)["lr_sched"]
    with pytest.raises(UserError, match="fewer images than one batch"):
        build_lr_scheduler(cfg, optimizer, 0)

    def changes_weight(optimizer):
        before = model[0].weight.clone()
        model[0](torch.ones(1, 2)).sum().backward()
        optimizer.step()
        return not before.equal(model[0].weight)

    assert not changes_weight(optimizer)
    schedule.step()
    resumed, _ = build_optimizer(cfg, model)
    resumed.load_state_dict(optimizer.state_dict())
    assert changes_weight(resumed)
    model[1].eval()
    with inference_context(model):
        assert not model.training
    assert model.training and not model[1].training


def test_build_backbone_finds_regnet_configs_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = get_cfg()
    cfg.merge_from_list(
        ["MODEL.BACKBONE.NAME", "build_regnet_backbone", "MODEL.BACKBONE.DEPTH", "200x"]
    )
    assert build_backbone(cfg)(torch.rand(2, 3, 32, 32)).shape[1] == 368


def test_build_backbone_loads_hub_weights_and_rejects_mismatched_ones(tmp_path, monkeypatch):
    cfg = get_cfg()
    cfg.MODEL.BACKBONE.DEPTH = "18x"
    torch.save(state := build_backbone(cfg).state_dict(), tmp_path / "hub.pth")
    monkeypatch.setattr(
        pretrained, "fetch_hub_weights", {"timm/resnet18.tv_in1k": tmp_path / "hub.pth"}.get
    )
    cfg.MODEL.BACKBONE.PRETRAIN = True
    assert build_backbone(cfg).conv1.weight.equal(state["conv1.weight"])
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    cfg.MODEL.BACKBONE.PRETRAIN_PATH = str(tmp_path / "other.pth")
    with pytest.raises(UserError, match=r"other\.pth does not fit.*conv1\.weight"):
        build_backbone(cfg)


@pytest.fixture
def fastreid_cfg(tmp_path):
    (tmp_path / "stock.yml").write_text(FASTREID_CONFIG)
    return load_config(
        tmp_path / "stock.yml", ["MODEL.HEADS.NUM_CLASSES", 5, "MODEL.DEVICE", "cpu"]
    )


def test_load_weights_reads_legacy_tensor_names(fastreid_cfg, tmp_path):
    source, target = build_model(fastreid_cfg), build_model(fastreid_cfg)
    source.heads.bottleneck[0].running_mean += 3
    old = {
        "module." + k.replace("bottleneck.0", "bnneck"): v
        for k, v in source.state_dict().items()
        if k != "heads.weight"
    }
    old.update(
        {
            "module.heads.classifier.weight": torch.zeros(575, 512),
            "module.pixel_mean": source.pixel_mean,
        }
    )
    torch.save(
        {"model": old, "metric": np.float64(81.9), "curve": np.ones(3, np.float32)},
        tmp_path / "old.pth",
    )
    load_weights(target, tmp_path / "old.pth")
    images = torch.rand(2, 3, 32, 32)
    assert target.eval()(images).equal(source.eval()(images))


def test_load_weights_error_names_the_mismatched_tensor(fastreid_cfg, tmp_path):
    model = build_model(fastreid_cfg)
    state = model.state_dict()
    for name, corrupted_state in {
        "backbone.bn1.bias": {k: v for k, v in state.items() if k != "backbone.bn1.bias"},
        "backbone.conv1.weight": {**state, "backbone.conv1.weight": torch.zeros(1)},
        "heads.pool_layer.p": {**state, "heads.pool_layer.p": torch.tensor([np.nan])},
    }.items():
        torch.save({"model": corrupted_state}, tmp_path / "w.pth")
        with pytest.raises(UserError, match=f"w.pth.*{name}"):
            load_weights(model, tmp_path / "w.pth")
    torch.save({"model": state}, tmp_path / "w.pth")
    fastreid_cfg.MODEL.HEADS.POOL_LAYER = "GlobalAvgPool"
    with pytest.raises(UserError, match=r"heads\.pool_layer\.p.*GeneralizedMeanPoolingP"):
        load_weights(build_model(fastreid_cfg), tmp_path / "w.pth")


def test_load_weights_does_not_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"w\.pth"):
        load_weights(torch.nn.Identity(), tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        [],
        ["DEPTH", "50x", "FEAT_DIM", 2048, "WITH_NL", True, "WITH_IBN", False],
        ["WITH_SE", True, "WITH_IBN", False],
        ["NAME", "build_osnet_backbone", "DEPTH", "x0_25", "FEAT_DIM", 128, "WITH_IBN", False],
        ["NAME", "build_timm_backbone", "TIMM", "test_efficientnet", "FEAT_DIM", 256],
        ["NAME", "build_tcbr_backbone", "FEAT_DIM", 100],
        ["NAME", "build_multistage_resnet_backbone", "FEAT_DIM", 768, "LAST_STRIDE", 1],
        ["NAME", "build_multistage_resnet_backbone", "FEAT_DIM", 768, "LAST_STRIDE", 2],
    ],
)
def test_copy_for_inference_equals_the_model(fastreid_cfg, changes):
    torch.manual_seed(0)
    fastreid_cfg.MODEL.BACKBONE.merge_from_list(changes)
    model, images = build_network(fastreid_cfg), 255 * torch.rand(4, 3, 64, 64)
    with torch.no_grad():
        model.backbone(
            model.preprocess_image(images)
        )  # Moves batch norm off its initial statistics.
        expected = model.eval()(images)
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.05)):
            fast = copy_for_inference(model, dtype, torch.randn(1, 3, 64, 64))
            assert (fast(images) - expected).norm() < tolerance * expected.norm()
        assert model(images).equal(expected)
    if "build_timm_backbone" not in changes:
        norms = [
            sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in m.modules())
            for m in (fast, model)
        ]
        assert norms[0] < norms[1] / 2


def test_copy_for_inference_does_not_fold_a_convolution_with_two_consumers():
    class Forked(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return x + self[1](x)

    model = torch.nn.ModuleDict(
        {"backbone": Forked(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))}
    ).eval()
    model.backbone[1].running_mean += 1
    images = torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(
        copy_for_inference(model, torch.float32, images).backbone(images), model.backbone(images)
    )


def test_unfused_attention_equals_fused_attention(fastreid_cfg, monkeypatch):
    changes = ["NAME", "build_timm_backbone", "TIMM", "test_vit", "FEAT_DIM", 64]
    fastreid_cfg.MODEL.BACKBONE.merge_from_list(changes)
    backbone, images = (
        build_network(fastreid_cfg).backbone.eval(),
        torch.randn(2, 3, *fastreid_cfg.INPUT.SIZE_TEST),
    )
    unfused, attention = backbone(images), backbone.model.blocks[0].attn
    assert not attention.fused_attn
    monkeypatch.setattr("fastvehicle.modeling.pretrained.MAX_UNFUSED_ATTENTION_PIXELS", 0)
    torch.testing.assert_close(backbone(images), unfused, atol=1e-4, rtol=1e-4)
    assert attention.fused_attn
