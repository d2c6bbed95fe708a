"""`load_model` on timm models and in-memory modules, against direct calls to them."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import fastvehicle
from fastvehicle import UserError
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.build import build_network
from fastvehicle.modeling.weights import load_weights
from fastvehicle.utils.image import Preprocess

IMAGE = render_vehicle(1, 0, 0).resize((200, 150))


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """A function that serves random weights as the hub's, and returns timm's model with them."""

    def create_model(name):
        model = timm.create_model(name)
        file = tmp_path / "weights.safetensors"
        save_file(model.state_dict(), file)
        monkeypatch.setattr(
            "fastvehicle.modeling.pretrained.fetch_hub_weights", lambda _: str(file)
        )
        model.reset_classifier(0)
        return model.eval()

    return create_model


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_resnet"])
@torch.no_grad()
def test_load_timm_model_matches_timm_features(name, mock_hub):
    model = mock_hub(name)
    settings = timm.data.resolve_data_config(model=model, use_test_size=True)
    expected = model(timm.data.create_transform(**settings)(IMAGE)[None])
    actual = fastvehicle.load_model(f"timm:{name}", precision="float32").embed(IMAGE)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_preprocess_repr_is_stable_for_digests():
    assert ascii(Preprocess((8,), (4, 4))) == "Preprocess(size=(8,), crop=(4, 4))"
    assert ascii(Preprocess((8, 8), (), "bilinear")) != ascii(Preprocess((8, 8)))


def test_timm_model_rejects_border_crop_mode():
    module = timm.create_model("test_vit", pretrained_cfg_overlay={"crop_mode": "border"})
    with pytest.raises(UserError, match="crop_mode 'border'"):
        fastvehicle.load_model(module)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_index_of_bilinear_timm_model_keeps_its_interpolation(interpolation, mock_hub, tmp_path):
    mock_hub("test_resnet")
    IMAGE.save(tmp_path / "car.png")
    name = "timm:test_resnet@bicubic" if interpolation == "bicubic" else "timm:test_resnet"
    model = fastvehicle.load_model(name)
    model.source = "timm:test_resnet"  # Earlier releases stored this name with bicubic features.
    fastvehicle.open_index(tmp_path / "index", model).add(tmp_path / "car.png")
    reopened = fastvehicle.open_index(tmp_path / "index").model
    assert reopened.card.preprocess.interpolation == interpolation
    assert reopened.card.digest == model.card.digest


def test_wrap_module_applies_size_and_normalization_to_copy():
    module = nn.Conv2d(3, 5, 3).train()
    mean = [0.1, 0.2, 0.3]
    std = [0.5, 0.4, 0.3]
    actual = fastvehicle.load_model(module, size=(20, 30), mean=mean, std=std).embed(IMAGE)
    pixels = (np.asarray(IMAGE.resize((30, 20))) / 255 - mean) / std
    expected = module(torch.tensor(pixels).float().permute(2, 0, 1)).mean((1, 2))
    np.testing.assert_allclose(actual[0], expected.detach(), atol=1e-5)
    assert module.training and module.weight.requires_grad


def test_wrap_module_does_not_reuse_cached_features(manifest):
    class Scaled(nn.Module):
        def forward(self, images):
            return self.factor * images

    results = []
    for factor in (1, 2):
        Scaled.factor = factor
        results.append(fastvehicle.embed(fastvehicle.load_model(Scaled(), size=8), manifest))
    np.testing.assert_allclose(2 * results[0].query.features, results[1].query.features)


def test_wrap_module_rejects_token_output():
    with pytest.raises(UserError, match="picks or pools"):
        fastvehicle.load_model(nn.Flatten(2), size=8).embed(IMAGE)


def build_timm_network(name, feature_dimension):
    cfg = fastvehicle.get_cfg()
    cfg.MODEL.BACKBONE.update(NAME="build_timm_backbone", TIMM=name, FEAT_DIM=feature_dimension)
    cfg.INPUT.SIZE_TEST = [32, 32]
    return build_network(cfg).eval()


@torch.no_grad()
def test_timm_backbone_uses_pretrained_normalization_and_patch_pooling():
    network = build_timm_network("test_vit2", 64)
    pixels = 255 * torch.rand(2, 3, 32, 32)
    model = network.backbone.model
    assert model.pretrained_cfg["mean"] == (0.5,) * 3 and model.cls_token is None
    expected = model(pixels / 127.5 - 1)
    torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_load_weights_of_first_release_uses_imagenet_normalization_and_first_token(tmp_path):
    network = build_timm_network("test_vit2", 64)
    pixels = 255 * torch.rand(2, 3, 32, 32)
    added = ("backbone.own_input", "backbone.timm_pooling")
    old = {name: tensor for name, tensor in network.state_dict().items() if name not in added}
    torch.save({"model": old}, tmp_path / "old.pth")
    load_weights(network, tmp_path / "old.pth")
    expected = network.backbone.model.forward_features(network.preprocess_image(pixels))[:, 0]
    torch.testing.assert_close(network(pixels), expected)
    assert network.state_dict().keys() == old.keys()
