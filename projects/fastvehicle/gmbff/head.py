"""A GMBFF branch's head, and its backbone: torchvision's ResNet, built from fast-reid's."""

from typing import Any

import torch
from torch import nn

from fastreid.config import CfgNode
from fastreid.layers import pooling
from fastreid.modeling.backbones import BACKBONE_REGISTRY, build_resnet_backbone
from fastreid.modeling.heads import REID_HEADS_REGISTRY


def _build_fc_bn(in_features: int, out_features: int) -> nn.Module:
    """Build a linear layer and batch norm, or the identity if `out_features` is 0."""
    if not out_features:
        return nn.Identity()
    linear = nn.Linear(in_features, out_features, bias=False)  # Batch norm would cancel a bias.
    return nn.Sequential(linear, nn.BatchNorm1d(out_features))


@REID_HEADS_REGISTRY.register()
class BranchHead(nn.Module):
    """A GMBFF branch's head: pooling, FC1, BN1 and a classifier. The feature is BN1's output.

    MODEL.HEADS.EMBEDDING_DIM is the feature's length. With 0 there is no FC1 or BN1, as in the
    paper's baseline. MODEL.GMBFF.BOTTLENECK is the width of FC2 and BN2 before the classifier.

    Args:
        cfg: A config with fastvehicle's keys.

    Example:
        >>> cfg = fastvehicle.get_cfg()
        >>> cfg.merge_from_list(["MODEL.BACKBONE.FEAT_DIM", 8, "MODEL.HEADS.EMBEDDING_DIM", 4])
        >>> BranchHead(cfg).eval()(torch.zeros(2, 8, 7, 7)).shape
        torch.Size([2, 4])
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        head_cfg = cfg.MODEL.HEADS
        channels = cfg.MODEL.BACKBONE.FEAT_DIM
        feature_dim = head_cfg.EMBEDDING_DIM or channels
        bottleneck_dim = cfg.MODEL.GMBFF.BOTTLENECK
        class_count = max(head_cfg.NUM_CLASSES, 1)
        self.pool_layer = getattr(pooling, head_cfg.POOL_LAYER)()
        self.embedding = _build_fc_bn(channels, head_cfg.EMBEDDING_DIM)
        self.classifier = nn.Sequential(
            _build_fc_bn(feature_dim, bottleneck_dim),
            nn.Linear(bottleneck_dim or feature_dim, class_count),
        )

    def forward(self, maps: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        """Map (N, C, H, W) to (N, D) features, or in training to the dict for fast-reid's losses."""
        features = self.embedding(self.pool_layer(maps).flatten(1))
        if not self.training:
            return features
        logits = self.classifier(features)
        return {"cls_outputs": logits, "pred_class_logits": logits, "features": features}


@BACKBONE_REGISTRY.register()
def build_torchvision_resnet_backbone(cfg: CfgNode) -> nn.Module:
    """Build fast-reid's ResNet with torchvision's padded max-pool.

    fast-reid's is unpadded, which shifts the feature maps that ImageNet weights expect.
    """
    backbone = build_resnet_backbone(cfg)
    backbone.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
    return backbone
