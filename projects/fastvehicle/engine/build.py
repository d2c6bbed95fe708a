"""Validate a config and build its network.

`check_backbones` runs each backbone on a blank image, so that a shape error names the config key.
"""

import torch
from torch import nn

from fastvehicle.backends.device import check_device
from fastvehicle.backends.precision import iterate_backbones, use_eval_mode
from fastvehicle.compat.internals import get_registry_entries
from fastvehicle.config.defaults import add_import_hint, build_preprocess, make_editable_copy
from fastvehicle.engine.loader.samplers import get_sampler_classes
from fastvehicle.engine.recipes import get_recipe_schedules, parse_scoring
from fastvehicle.engine.solver import AUTO_EPOCHS, COSINE_BY_STEP
from fastvehicle.modeling.registry import FASTREID_LOSSES, LOSS_REGISTRY
from fastvehicle.ranking.fusion import RULES
from fastvehicle.ranking.options import METRICS
from fastvehicle.utils.constants import PRECISIONS
from fastvehicle.utils.errors import UserError, check_choice

from fastreid.config import CfgNode
from fastreid.layers import pooling
from fastreid.modeling.backbones import BACKBONE_REGISTRY
from fastreid.modeling.heads import REID_HEADS_REGISTRY
from fastreid.modeling.meta_arch import META_ARCH_REGISTRY, build_model

MAX_PCA_DIMENSIONS = 8192
_FASTREID_SCHEDULES = ("MultiStepLR", "CosineAnnealingLR")


def check_config(cfg: CfgNode, training: bool = True) -> None:
    """Raise a UserError for a setting that would otherwise fail late or be silently ignored."""
    with add_import_hint(cfg.NEEDS_CODE):
        _check_names(cfg)
        if training:
            _check_training(cfg)
    check_device(cfg.MODEL.DEVICE)
    pca_cfg = cfg.TEST.PCA
    _check_non_negative("SEED", cfg.SEED)
    _check_non_negative("TEST.PCA.DIM", pca_cfg.DIM)
    _check_non_negative("TEST.PCA.VIEWS", pca_cfg.VIEWS)
    if not 0 <= pca_cfg.TOTAL <= 1:
        raise UserError(f"TEST.PCA.TOTAL must be in [0, 1], got {pca_cfg.TOTAL}.")
    if pca_cfg.DIM > MAX_PCA_DIMENSIONS:
        raise UserError(f"TEST.PCA.DIM must be at most {MAX_PCA_DIMENSIONS}, got {pca_cfg.DIM}.")
    parse_scoring(cfg)
    build_preprocess(cfg)


def _check_non_negative(key: str, value: int) -> None:
    if value < 0:
        raise UserError(f"{key} must be non-negative, got {value}.")


def _check_names(cfg: CfgNode) -> None:
    model = cfg.MODEL
    architectures = get_registry_entries(META_ARCH_REGISTRY)
    for key, value, valid_names in (
        ("MODEL.META_ARCHITECTURE", model.META_ARCHITECTURE, architectures),
        ("MODEL.BACKBONE.NAME", model.BACKBONE.NAME, get_registry_entries(BACKBONE_REGISTRY)),
        ("MODEL.HEADS.NAME", model.HEADS.NAME, get_registry_entries(REID_HEADS_REGISTRY)),
        ("MODEL.HEADS.POOL_LAYER", model.HEADS.POOL_LAYER, pooling.__all__),
        ("MODEL.PRECISION", model.PRECISION or "auto", PRECISIONS),
        ("TEST.METRIC", cfg.TEST.METRIC, METRICS),
        ("fusion", cfg.TEST.FUSION.METHOD, RULES),
    ):
        check_choice(key, value, list(valid_names))


def _check_training(cfg: CfgNode) -> None:
    solver = cfg.SOLVER
    schedules = (*_FASTREID_SCHEDULES, COSINE_BY_STEP, *get_recipe_schedules())
    check_choice("SOLVER.SCHED", solver.SCHED, schedules)
    if str(cfg.MODEL.COMPILE).lower() not in ("auto", "true", "false"):
        raise UserError(f"MODEL.COMPILE must be auto, True or False, got {cfg.MODEL.COMPILE!r}.")
    samplers = list(get_sampler_classes())
    check_choice("DATALOADER.SAMPLER_TRAIN", cfg.DATALOADER.SAMPLER_TRAIN, samplers)
    if cfg.MODEL.META_ARCHITECTURE in ("Baseline", "Distiller"):
        for loss in cfg.MODEL.LOSSES.NAME:
            check_choice("loss", loss, (*FASTREID_LOSSES, *get_registry_entries(LOSS_REGISTRY)))
    has_teacher = cfg.KD.MODEL_CONFIG or cfg.KD.MODEL_WEIGHTS or cfg.KD.EMA.ENABLED
    if cfg.MODEL.META_ARCHITECTURE == "Distiller" and not has_teacher:
        raise UserError("Distiller needs a teacher. Add a run directory to KD.MODEL_CONFIG.")
    if solver.MAX_EPOCH < AUTO_EPOCHS:
        raise UserError(
            f"SOLVER.MAX_EPOCH must be non-negative, or {AUTO_EPOCHS} to derive it from the "
            f"dataset size, got {solver.MAX_EPOCH}."
        )
    _check_non_negative("SOLVER.PATIENCE", solver.PATIENCE)
    if solver.IMS_PER_BATCH < 1:
        raise UserError(f"SOLVER.IMS_PER_BATCH must be at least 1, got {solver.IMS_PER_BATCH}.")


def adapt_config_to_device(cfg: CfgNode) -> CfgNode:
    """Return an editable copy of `cfg`, with BN in place of SyncBN if the device is not CUDA."""
    cfg = make_editable_copy(cfg)
    if not cfg.MODEL.DEVICE.startswith("cuda"):
        for section in (cfg.MODEL.BACKBONE, cfg.MODEL.HEADS):
            section.NORM = section.NORM.replace("syncBN", "BN")
    return cfg


def build_network(cfg: CfgNode, pretrained: bool = True) -> torch.nn.Module:
    """Build the network of `cfg` on its device. If `pretrained` is False, nothing is downloaded."""
    cfg = adapt_config_to_device(cfg)
    cfg.MODEL.BACKBONE.PRETRAIN = cfg.MODEL.BACKBONE.PRETRAIN and pretrained
    return build_model(cfg)


def _is_builtin(definition: object) -> bool:
    """Return False for a custom class or builder, which may redefine FEAT_DIM and the input."""
    return definition.__module__.partition(".")[0] in ("fastreid", "fastvehicle")


def _get_training_size(cfg: CfgNode) -> tuple[str, list[int]]:
    """Return the key that sets the size of training images, and its value."""
    # fast-reid's padding crops to SIZE_TRAIN again, after the random resized crop.
    if cfg.INPUT.CROP.ENABLED and not cfg.INPUT.PADDING.ENABLED:
        return "INPUT.CROP.SIZE", list(cfg.INPUT.CROP.SIZE)
    return "INPUT.SIZE_TRAIN", list(cfg.INPUT.SIZE_TRAIN)


def _get_test_size(cfg: CfgNode) -> tuple[str, list[int]]:
    """Return the key that sets the size of test images, and its value."""
    key = "INPUT.CROP.SIZE" if cfg.INPUT.CROP.ENABLED else "INPUT.SIZE_TEST"
    return key, list(build_preprocess(cfg).shape)


def _run_backbone(backbone: nn.Module, cfg: CfgNode, key: str, size: list[int]) -> torch.Tensor:
    images = torch.zeros(1, 3, size[0], size[-1], device=next(backbone.parameters()).device)
    try:
        return backbone(images)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{cfg.MODEL.BACKBONE.NAME} cannot run on {key} {size}: {str(error)[:200].rstrip('.')}. "
            "A backbone with a fixed input size needs equal INPUT.SIZE_TRAIN and INPUT.SIZE_TEST."
        ) from None


def _check_feature_dimension(head: nn.Module | None, maps: torch.Tensor, cfg: CfgNode) -> None:
    if head is None or not _is_builtin(type(head)):
        return
    channel_count = getattr(head, "pool_layer", nn.Identity())(maps).shape[1]
    if channel_count != cfg.MODEL.BACKBONE.FEAT_DIM:
        raise UserError(
            f"MODEL.BACKBONE.FEAT_DIM is {cfg.MODEL.BACKBONE.FEAT_DIM}, but {cfg.MODEL.BACKBONE.NAME} "
            f"outputs {channel_count} channels. Set MODEL.BACKBONE.FEAT_DIM {channel_count}."
        )


@torch.no_grad()
def check_backbones(model: nn.Module, cfg: CfgNode, training: bool) -> None:
    """Raise a UserError if a backbone of `model` rejects the test size.

    With `training`, also check the training size and MODEL.BACKBONE.FEAT_DIM.
    """
    if not _is_builtin(BACKBONE_REGISTRY.get(cfg.MODEL.BACKBONE.NAME)):
        return
    test_key, test_size = _get_test_size(cfg)
    training_key, training_size = _get_training_size(cfg)
    with use_eval_mode(model):
        for parent, backbone in iterate_backbones(model):
            if not _is_builtin(type(parent)):
                continue
            maps = _run_backbone(backbone, cfg, test_key, test_size)
            if not training:
                continue
            if training_size != test_size and min(training_size) > 0:
                maps = _run_backbone(backbone, cfg, training_key, training_size)
            _check_feature_dimension(getattr(parent, "heads", None), maps, cfg)
