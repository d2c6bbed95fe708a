"""Registries for losses and samplers, for which fast-reid has none."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fastvehicle.compat.internals import get_registry_entries

from fastreid.utils.registry import Registry

FASTREID_LOSSES = ("CrossEntropyLoss", "TripletLoss", "CircleLoss", "Cosface")

LOSS_REGISTRY = Registry("LOSS")
LOSS_REGISTRY.__doc__ = """Additional names for MODEL.LOSSES.NAME, in any model that builds on Baseline.

A loss is an `nn.Module` that is constructed from the config. It is called with the head's outputs and the
targets, and returns a scalar. Its parameters are trained and saved with the network.
"""

SAMPLER_REGISTRY = Registry("SAMPLER")
SAMPLER_REGISTRY.__doc__ = """Additional names for DATALOADER.SAMPLER_TRAIN.

A sampler is constructed like fast-reid's identity samplers, from the (path, identity, camera) items,
the per-process batch size, DATALOADER.NUM_INSTANCE and a seed. It yields row indices, and a new
instance is constructed for each epoch.
"""


def wrap_build_model(build: Callable[[Any], nn.Module]) -> Callable[[Any], nn.Module]:
    """Wrap `build_model`, so that a model's `losses` include those of LOSS_REGISTRY."""

    def build_model(cfg: Any) -> nn.Module:
        model = build(cfg)
        loss_classes = get_registry_entries(LOSS_REGISTRY)
        names = [name for name in cfg.MODEL.LOSSES.NAME if name in loss_classes]
        if names and hasattr(model, "loss_kwargs"):
            losses = nn.ModuleDict({name: loss_classes[name](cfg) for name in names})
            model.own_losses = losses.to(cfg.MODEL.DEVICE)
        return model

    return build_model


def wrap_baseline_losses(original_losses: Callable[..., dict]) -> Callable[..., dict]:
    """Wrap `Baseline.losses`, so that it also returns the losses that `wrap_build_model` attached."""

    def losses(self: Any, outputs: Any, gt_labels: Any) -> dict:
        loss_dict = dict(original_losses(self, outputs, gt_labels))
        for name, loss in getattr(self, "own_losses", {}).items():
            loss_dict[f"loss_{name}"] = loss(outputs, gt_labels)
        return loss_dict

    return losses
