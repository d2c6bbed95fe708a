import numpy as np
import pytest
import torch
import torchvision

from fastvehicle import VehicleTrainer, evaluate, load_features, load_model
from fastvehicle.compat.internals import replay_schedule
from fastvehicle.config.loading import load_config
from fastvehicle.engine.build import build_network
from fastvehicle.engine.recipes import get_recipe
from tests.support import TINY, build_tiny_overrides

from fastreid.engine import DefaultTrainer
from fastreid.modeling.backbones import build_backbone
from fastreid.modeling.heads import build_heads


def list_learning_rates(cfg):
    """Return the learning rate in each epoch, as fast-reid's hook sets it."""

    class Trainer:
        iters_per_epoch = 3
        warmup_iters = cfg.SOLVER.WARMUP_ITERS
        delay_epochs = cfg.SOLVER.DELAY_EPOCHS

    trainer = Trainer()
    learning_rates = []
    for epoch in range(cfg.SOLVER.MAX_EPOCH):
        optimizer, _ = VehicleTrainer.build_optimizer(cfg, torch.nn.Linear(1, 1))
        optimizer.step()
        trainer.optimizer = optimizer
        trainer.scheduler = VehicleTrainer.build_lr_scheduler(cfg, optimizer, 3)
        replay_schedule(trainer, 3 * epoch)
        assert {group["weight_decay"] for group in optimizer.param_groups} == {0}
        learning_rates.append(optimizer.param_groups[0]["lr"])
    return learning_rates


def test_build_schedule_matches_paper_at_every_epoch():
    branches = get_recipe(load_config("gmbff_veri.yml")).networks().values()
    for cfg, full_rate_epochs in zip(branches, (5, 5, 3, 3, 2, 2, 2, 2, 1, 1), strict=True):
        assert list_learning_rates(cfg) == pytest.approx(
            [1e-4] * full_rate_epochs + [1e-5] * (25 - full_rate_epochs)
        )
    assert list_learning_rates(load_config("baseline_veri.yml")) == pytest.approx(
        [1e-4] * 10 + [1e-5] * 15 + [1e-6] * 15
    )
    for cfg in (
        load_config("baseline_vehicleid.yml"),
        get_recipe(load_config("gmbff_vehicleid.yml")).networks()["branch_768"],
    ):
        assert list_learning_rates(cfg) == pytest.approx(
            [epoch * 1e-5 for epoch in range(1, 11)] + [1e-5] * 10 + [1e-6] * 10
        )


def test_build_backbone_matches_torchvision_resnet(tmp_path):
    reference = torchvision.models.resnet18().eval()
    torch.save(reference.state_dict(), tmp_path / "w.pth")
    cfg = load_config("gmbff_veri.yml", ["MODEL.BACKBONE.PRETRAIN_PATH", tmp_path / "w.pth"])
    cfg.MODEL.BACKBONE.DEPTH = "18x"
    images = torch.randn(2, 3, 64, 64)
    reference.fc = torch.nn.Identity()
    torch.testing.assert_close(build_backbone(cfg).eval()(images).mean((2, 3)), reference(images))


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        ("gmbff_veri.yml", [(128, 2048), (9, 128)]),
        ("gmbff_vehicleid.yml", [(128, 2048), (256, 128), (9, 256)]),
    ],
)
def test_branch_head_feature_is_bn1_output(config, shapes):
    head = build_heads(
        load_config(config, ["MODEL.HEADS.EMBEDDING_DIM", 128, "MODEL.HEADS.NUM_CLASSES", 9])
    )
    assert [
        tuple(parameter.shape) for parameter in head.parameters() if parameter.ndim == 2
    ] == shapes
    features = head(torch.rand(16, 2048, 2, 2))["features"]
    assert features.shape == (16, 128) and features.mean(0).abs().max() < 1e-4


def test_gmbff_forward_does_not_modify_input():
    model = build_network(
        load_config("gmbff_veri.yml", [*TINY, "MODEL.GMBFF.DIMS", [128, 256]])
    ).eval()
    images = 255 * torch.rand(2, 3, 32, 32)
    original = images.clone()
    fused = model({"images": images})
    assert images.equal(original)
    torch.testing.assert_close(fused[:, 128:], 16**0.5 * model.branches[1](original))


def test_load_model_concatenates_weighted_branches(gmbff_run, manifest):
    saved = [
        load_features(gmbff_run / f"branch_{size}" / "features_Manifest.npz") for size in (16, 32)
    ]
    expected = np.hstack(
        [(4096 / branch.dimension) ** 0.5 * branch.query.features for branch in saved]
    )
    actual = load_model(gmbff_run).embed(manifest.parent / path for path in saved[0].query.paths)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_vehicle_trainer_applies_schedule_per_branch(manifest, tmp_path):
    overrides = [
        "DATASETS.NAMES",
        "Manifest",
        "DATASETS.TESTS",
        "Manifest",
        "MODEL.GMBFF.DIMS",
        [128, 4096],
    ]
    trainer = VehicleTrainer(
        load_config("gmbff_veri.yml", build_tiny_overrides(tmp_path, manifest, *overrides))
    )
    assert trainer.train()["mAP"] == pytest.approx(evaluate(tmp_path, data=manifest)["mAP"])
    assert {
        group["branch"]: group["lr"] for group in trainer.optimizer.param_groups
    } == pytest.approx({0: 1e-4, 1: 1e-5})


def test_default_trainer_updates_every_branch(manifest, tmp_path):
    cfg = load_config(
        "gmbff_custom.yml", build_tiny_overrides(tmp_path, manifest, "MODEL.GMBFF.DIMS", [16, 32])
    )
    trainer = DefaultTrainer(cfg)
    initial_parameters = [parameter.clone() for parameter in trainer.model.parameters()]
    trainer.train()
    assert not any(
        old.equal(new) for old, new in zip(initial_parameters, trainer.model.parameters())
    )
