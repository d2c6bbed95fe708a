"""Checkpoints in the format of torch before 1.6."""

import os

import numpy as np
import pytest
import timm
import torch

from fastvehicle import UserError, get_cfg
from fastvehicle.modeling.pretrained import create_timm_model
from fastvehicle.modeling.weights import read_checkpoint

from fastreid.modeling.backbones import build_backbone


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)[1:],
        torch.tensor(7),
        torch.zeros(0, 3),
        torch.tensor([True, False]),
        torch.arange(3, dtype=torch.float16),
        torch.arange(3, dtype=torch.bfloat16),
        torch.nn.Parameter(torch.arange(3.0)),
    ],
)
def test_read_checkpoint_restores_legacy_tensor(tensor, tmp_path):
    path = save_legacy({"first": torch.ones(5), "tensor": tensor}, tmp_path / "old.pth")
    torch.testing.assert_close(read_checkpoint(path)["tensor"], tensor, rtol=0, atol=0)


def test_read_checkpoint_restores_legacy_numpy_scalar(tmp_path):
    path = save_legacy({"metric": np.float32(0.5)}, tmp_path / "old.pth")
    assert read_checkpoint(path) == {"metric": 0.5}


def test_read_checkpoint_does_not_run_legacy_pickled_code(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    path = save_legacy({"model": MakesDirectory()}, tmp_path / "old.pth")
    with pytest.raises(UserError, match=r"pickled \w+\.mkdir"):
        read_checkpoint(path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("missing_bytes", [1, 390, 420])
def test_read_checkpoint_rejects_truncated_legacy_file(missing_bytes, tmp_path):
    path = save_legacy({"weight": torch.ones(100)}, tmp_path / "old.pth")
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(UserError, match="is damaged"):
        read_checkpoint(path)


def test_build_backbone_loads_legacy_pretrain_path(tmp_path):
    cfg = get_cfg()
    cfg.MODEL.BACKBONE.update(NAME="build_osnet_backbone", DEPTH="x0_25")
    expected = build_backbone(cfg).state_dict()
    path = save_legacy(expected, tmp_path / "old.pth")
    cfg.MODEL.BACKBONE.update(PRETRAIN=True, PRETRAIN_PATH=str(path))
    torch.testing.assert_close(build_backbone(cfg).state_dict(), expected)


def test_timm_model_loads_legacy_weights_file(tmp_path):
    expected = timm.create_model("test_resnet")
    path = save_legacy(expected.state_dict(), tmp_path / "old.pth")
    assert (
        create_timm_model("test_resnet", None, True, str(path))
        .conv1[0]
        .weight.equal(expected.conv1[0].weight)
    )
