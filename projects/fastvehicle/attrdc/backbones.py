"""The densely connected TCBR block, and the paper's two backbones that use it."""

import torch
from torch import nn

from fastreid.config import CfgNode
from fastreid.modeling.backbones import BACKBONE_REGISTRY


def build_cbr_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    """Build a CBR block: a 3 x 3 convolution, batch norm and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class TCBR(nn.Module):
    """`x + a + b`, where `a = CBR(x)` and `b = CBR(x + a)`. Without `dense`, `CBR(CBR(x))`."""

    def __init__(self, channels: int, dense: bool = True) -> None:
        super().__init__()
        self.first = build_cbr_block(channels, channels)
        self.second = build_cbr_block(channels, channels)
        self.dense = dense

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.dense:
            return self.second(self.first(x))
        x = x + self.first(x)
        return x + self.second(x)


class AttributeBackbone(nn.Module):
    """Three blocks with a convolution and pooling between them. Returns each block's map.

    The stem has a total stride of 4, as in a ResNet.
    """

    WIDTHS = (32, 64, 128)

    def __init__(self, dense: bool = True) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                build_cbr_block(in_channels, out_channels, stride),
                nn.MaxPool2d(2),
                TCBR(out_channels, dense),
            )
            for in_channels, out_channels, stride in zip((3, *self.WIDTHS), self.WIDTHS, (2, 1, 1))
        )

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


@BACKBONE_REGISTRY.register()
def build_tcbr_backbone(cfg: CfgNode) -> nn.Module:
    """Build a convolution to 50 channels, a TCBR block, a convolution to 100 and a TCBR block.

    MODEL.TCBR.STRIDES downsamples at each convolution: up to 2 by its stride, and the remainder by
    max-pooling. [1, 1] is the network exactly as the paper describes it.
    """
    layers = []
    for in_channels, out_channels, stride in zip((3, 50), (50, 100), cfg.MODEL.TCBR.STRIDES):
        pool = nn.MaxPool2d(stride // 2) if stride > 2 else nn.Identity()
        layers += [
            build_cbr_block(in_channels, out_channels, min(stride, 2)),
            pool,
            TCBR(out_channels),
        ]
    return nn.Sequential(*layers)
