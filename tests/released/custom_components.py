"""The user code of the `custom` run in c43aefc.tar.xz. Its source is hashed, so do not edit it."""

import torch

import fastvehicle

from fastreid.modeling.heads import REID_HEADS_REGISTRY, EmbeddingHead


@fastvehicle.register_config
def add_scale_key(cfg):
    cfg.MODEL.HEADS.INPUT_SCALE = 1.0


@REID_HEADS_REGISTRY.register()
class ScaledHead(EmbeddingHead):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.input_scale = cfg.MODEL.HEADS.INPUT_SCALE

    def forward(self, maps, targets=None):
        return super().forward(self.input_scale * maps, targets)


@fastvehicle.LOSS_REGISTRY.register()
class OffsetLoss(torch.nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(1))

    def forward(self, outputs, targets):
        return 0.01 * (outputs["features"] - self.offset).square().mean()
