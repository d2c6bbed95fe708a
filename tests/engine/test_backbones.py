"""Every backbone takes a training step, or raises an error that names the config key."""

import shutil

import pytest
import torch

from fastvehicle import UserError, VehicleTrainer, get_cfg, load_model
from fastvehicle.compat.internals import get_registry_entries
from fastvehicle.engine.build import build_network
from fastvehicle.modeling.pretrained import DEPTHS
from fastvehicle.modeling.weights import load_weights
from tests.support import run_python, train_single

from fastreid.modeling.backbones import BACKBONE_REGISTRY
from fastreid.utils.events import EventStorage

# Each builder's smallest DEPTH, with its FEAT_DIM.
BACKBONES = {
    "build_effnet_backbone": ("b0", 1280),
    "build_mobilenetv2_backbone": ("0.1x", 1280),
    "build_mobilenetv3_backbone": ("Small", 1024),
    "build_multistage_resnet_backbone": ("18x", 768),
    "build_osnet_backbone": ("x0_25", 128),
    "build_regnet_backbone": ("200x", 368),
    "build_repvgg_backbone": ("A0", 1280),
    "build_resnest_backbone": ("50x", 2048),
    "build_resnet_backbone": ("18x", 512),
    "build_resnext_backbone": ("50x", 2048),
    "build_shufflenetv2_backbone": ("0.5x", 1024),
    "build_tcbr_backbone": ("", 100),
    "build_timm_backbone": ("", 64),
    "build_torchvision_resnet_backbone": ("18x", 512),
    "build_vit_backbone": ("small", 768),
}
# One small model of each family, with its FEAT_DIM and an input size that it accepts.
TIMM_MODELS = {
    "coat_lite_tiny": (320, 64),
    "coat_tiny": (152, 64),
    "crossvit_tiny_240": (288, 240),
    "efficientvim_m1": (960, 64),
    "levit_128s": (384, 64),
    "mobileone_s0": (1024, 64),
    "swin_tiny_patch4_window7_224": (768, 64),
    "test_convnext": (64, 64),
    "test_efficientnet": (256, 64),
    "test_mambaout": (64, 64),
    "test_vit2": (64, 64),
    "test_vit3": (96, 64),
    "xcit_nano_12_p16_224": (128, 64),
}


def make_config(name, feature_dimension, size=64, **backbone_keys):
    cfg = get_cfg()
    cfg.MODEL.DEVICE = "cpu"
    cfg.MODEL.HEADS.NUM_CLASSES = 2
    cfg.MODEL.BACKBONE.update(NAME=name, FEAT_DIM=feature_dimension, TIMM="test_vit")
    cfg.MODEL.BACKBONE.update(backbone_keys)
    cfg.INPUT.update(SIZE_TRAIN=[size, size], SIZE_TEST=[size, size])
    return cfg


def make_timm_config(name):
    return make_config("build_timm_backbone", *TIMM_MODELS[name], TIMM=name)


def find_parameters_without_gradient(cfg):
    """Run one training step, and return the trainable backbone parameters without a gradient."""
    model = VehicleTrainer.build_model(cfg).train()
    images = 255 * torch.rand(4, 3, *cfg.INPUT.SIZE_TRAIN)
    batch = {
        "images": images.contiguous(memory_format=torch.channels_last),
        "targets": torch.tensor([0, 0, 1, 1]),
    }
    with EventStorage():
        loss = sum(model(batch).values())
    loss.backward()
    assert loss.isfinite()
    parameters = model.backbone.named_parameters()
    return [name for name, tensor in parameters if tensor.requires_grad and tensor.grad is None]


def test_backbone_table_covers_registry():
    get_cfg()
    builders = get_registry_entries(BACKBONE_REGISTRY).items()
    builtin = {name for name, build in builders if build.__module__.startswith("fast")}
    assert builtin == BACKBONES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_registered_backbone_takes_training_step(name):
    depth, feature_dimension = BACKBONES[name]
    assert not find_parameters_without_gradient(make_config(name, feature_dimension, DEPTH=depth))


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM_MODELS)
def test_timm_backbone_takes_training_step(name):
    assert not find_parameters_without_gradient(make_timm_config(name))


@pytest.mark.parametrize("name", DEPTHS)
def test_build_network_unknown_depth_error_names_key(name):
    with pytest.raises(
        UserError, match=rf"MODEL\.BACKBONE\.DEPTH .* use {DEPTHS[name].split()[0]}"
    ):
        build_network(make_config(name, 2048, DEPTH="7x"))


def test_build_network_unknown_norm_error_names_key():
    with pytest.raises(UserError, match=r"MODEL\.BACKBONE\.NORM 'bn'"):
        build_network(make_config("build_resnet_backbone", 2048, NORM="bn"))


@pytest.mark.parametrize(
    "name", ["build_resnet_backbone", "build_tcbr_backbone", "build_timm_backbone"]
)
def test_check_backbones_error_names_expected_feature_dimension(name):
    depth, expected = BACKBONES[name]
    with pytest.raises(UserError, match=rf"MODEL\.BACKBONE\.FEAT_DIM {expected}\b"):
        VehicleTrainer.build_model(make_config(name, 2048, DEPTH=depth))


@pytest.mark.parametrize(
    ("name", "feature_dimension", "key"),
    [
        ("build_vit_backbone", 768, "INPUT.SIZE_TEST"),
        ("build_timm_backbone", 192, "INPUT.SIZE_TRAIN"),
    ],
)
def test_check_backbones_rejects_transformer_with_two_input_sizes(name, feature_dimension, key):
    cfg = make_config(name, feature_dimension, DEPTH="small", TIMM="vit_tiny_patch16_224")
    cfg.INPUT.SIZE_TEST = [32, 32]
    with pytest.raises(UserError, match=f"cannot run on {key}"):
        VehicleTrainer.build_model(cfg)


def test_build_network_too_small_input_error_names_key():
    with pytest.raises(UserError, match=r"cannot run on INPUT\.SIZE_TEST \[4, 4\]"):
        build_network(make_config("build_timm_backbone", 64, size=4))


NARROW_CONVOLUTIONS = """
import torch
import fastvehicle
from fastvehicle.backends.memory_format import convert_to_channels_last

for channels in range(1, 18):
    model = convert_to_channels_last(torch.nn.Sequential(torch.nn.Conv2d(channels, 48, 1, 2)))
    images = torch.rand(8, channels, 64, 64).contiguous(memory_format=torch.channels_last)
    model(images).square().sum().backward()
"""


@pytest.mark.slow
def test_convert_to_channels_last_avoids_pointwise_convolution_crash():
    # This runs in a subprocess, since the failure is a segmentation fault.
    run_python("-c", NARROW_CONVOLUTIONS)


@pytest.mark.parametrize(
    "name", ["coat_tiny", "crossvit_tiny_240", "efficientvim_m1", "test_vit2", "test_vit3"]
)
@torch.no_grad()
def test_timm_backbone_without_maps_returns_timm_pooled_feature(name):
    cfg = make_timm_config(name)
    network = build_network(cfg).eval()
    model = network.backbone.model
    pixels = torch.rand(2, 3, *cfg.INPUT.SIZE_TEST)
    mean = torch.tensor(model.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(model.pretrained_cfg["std"]).view(3, 1, 1)
    expected = model((pixels - mean) / std)
    torch.testing.assert_close(network(255 * pixels), expected, atol=1e-4, rtol=0)


def test_load_weights_without_timm_pooling_uses_patch_mean(tmp_path):
    network = build_network(make_timm_config("test_vit3")).eval()
    state = network.state_dict()
    del state["backbone.timm_pooling"]
    torch.save({"model": state}, tmp_path / "old.pth")
    load_weights(network, tmp_path / "old.pth")
    pixels = 255 * torch.rand(2, 3, 64, 64)
    model = network.backbone.model
    expected = model.forward_features(pixels / 127.5 - 1)[:, model.num_prefix_tokens :].mean(1)
    torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=0)


def test_optimizer_omits_pooling_parameters_of_weights_without_timm_pooling(tmp_path):
    cfg = make_timm_config("test_vit3")
    state = build_network(cfg).state_dict()
    del state["backbone.timm_pooling"]
    torch.save({"model": state}, tmp_path / "old.pth")
    cfg.MODEL.WEIGHTS = str(tmp_path / "old.pth")
    attention_pool = VehicleTrainer.build_model(cfg).backbone.model.attn_pool
    assert not any(parameter.requires_grad for parameter in attention_pool.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["Baseline", "GMBFF"])
def test_load_model_with_travel_times_reads_no_dataset(architecture, manifest, tmp_path):
    dataset_directory = shutil.copytree(manifest.parent, tmp_path / "data")
    options = ["MODEL.META_ARCHITECTURE", architecture, "MODEL.GMBFF.DIMS", [8, 16]]
    train_single(tmp_path / "run", dataset_directory / manifest.name, *options)
    for config_file in (tmp_path / "run").rglob("config.yaml"):
        text = config_file.read_text()
        assert "TRAVEL_TIMES: false" in text
        config_file.write_text(text.replace("TRAVEL_TIMES: false", "TRAVEL_TIMES: true"))
    shutil.rmtree(dataset_directory)
    assert len(load_model(tmp_path / "run").embed(next(manifest.parent.glob("images/*")))) == 1
