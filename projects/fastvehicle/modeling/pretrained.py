"""Build fast-reid backbones and timm models with verified pretrained weights, from the hub or a file."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from fastvehicle.modeling.weights import load_state_dict_strictly, read_tensors, redirect_torch_load
from fastvehicle.utils.errors import UserError, check_choice, format_suggestion

RESNET_BUILDERS = (
    "build_resnet_backbone",
    "build_torchvision_resnet_backbone",
    "build_multistage_resnet_backbone",
)
# The values of MODEL.BACKBONE.DEPTH that each builder accepts. fast-reid raises a bare KeyError.
DEPTHS = {
    **dict.fromkeys(RESNET_BUILDERS, "18x 34x 50x 101x"),
    "build_effnet_backbone": "b0 b1 b2 b3 b4 b5",
    "build_mobilenetv2_backbone": "1.0x 0.75x 0.5x 0.35x 0.25x 0.1x",
    "build_mobilenetv3_backbone": "Large Small",
    "build_osnet_backbone": "x1_0 x0_75 x0_5 x0_25",
    "build_regnet_backbone": "200x 200y 400x 400y 800x 800y 1600x 1600y 3200x 3200y 4000x 4000y 6400x 6400y",
    "build_repvgg_backbone": "A0 A1 A2 B0 B1 B1g2 B1g4 B2 B2g2 B2g4 B3 B3g2 B3g4",
    "build_resnest_backbone": "50x 101x 200x 269x",
    "build_resnext_backbone": "50x 101x",
    "build_shufflenetv2_backbone": "0.5x 1.0x 1.5x 2.0x",
    "build_vit_backbone": "small base",
}
NORMS = ("BN", "syncBN", "GhostBN", "FrozenBN", "GN")
MAX_UNFUSED_ATTENTION_PIXELS = 256 * 256


def fetch_hub_weights(repository: str) -> str:
    """Return the path of a model's weights. The hub is contacted only if they are not in its cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached_path, str):
        return cached_path
    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's client raises many types for connection failures.
        raise UserError(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
            "Fetch its model.safetensors yourself and set MODEL.BACKBONE.PRETRAIN_PATH."
        ) from None


def wrap_build_backbone(build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Add validation to fast-reid's `build_backbone`, which accepts weights that match no layer."""

    def build_backbone(cfg: CfgNode) -> torch.nn.Module:
        backbone_cfg = cfg.MODEL.BACKBONE
        if backbone_cfg.NAME in DEPTHS:
            depths = DEPTHS[backbone_cfg.NAME].split()
            check_choice(f"MODEL.BACKBONE.DEPTH of {backbone_cfg.NAME}", backbone_cfg.DEPTH, depths)
            if backbone_cfg.NAME != "build_vit_backbone":  # It ignores NORM.
                check_choice("MODEL.BACKBONE.NORM", backbone_cfg.NORM, NORMS)
        if not backbone_cfg.PRETRAIN:
            return build(cfg)
        path = backbone_cfg.PRETRAIN_PATH
        if backbone_cfg.NAME in RESNET_BUILDERS and (
            path or not (backbone_cfg.WITH_IBN or backbone_cfg.WITH_SE)
        ):
            return _build_pretrained_resnet(build, cfg)
        tensors = read_tensors(path).values() if path else ()
        try:
            with redirect_torch_load():
                backbone = build(cfg)
        except KeyError as error:
            if backbone_cfg.NAME not in DEPTHS:
                raise
            if path:
                raise UserError(
                    f"MODEL.BACKBONE.PRETRAIN_PATH {path} lacks the entry {error} that {backbone_cfg.NAME} reads."
                ) from None
            raise UserError(
                f"fast-reid has no pretrained weights for {backbone_cfg.NAME} {backbone_cfg.DEPTH}. "
                "Set MODEL.BACKBONE.PRETRAIN_PATH, or MODEL.BACKBONE.PRETRAIN False."
            ) from None
        except Exception as error:
            # gdown's errors have no base class in common with network errors.
            if not (isinstance(error, OSError) or type(error).__module__.startswith("gdown")):
                raise
            raise UserError(
                f"Cannot download the backbone's pretrained weights ({type(error).__name__}). "
                "Fetch them yourself and set MODEL.BACKBONE.PRETRAIN_PATH."
            ) from None
        first_weight = next(parameter for parameter in backbone.parameters() if parameter.ndim > 1)
        if path and not _has_equal_tensor(tensors, first_weight):
            raise UserError(
                f"{path} does not fit {backbone_cfg.NAME}: its first layer was not loaded."
            )
        return backbone

    return build_backbone


def _has_equal_tensor(tensors: Iterable[torch.Tensor], expected: torch.Tensor) -> bool:
    return any(
        tensor.shape == expected.shape and tensor.to(expected).equal(expected) for tensor in tensors
    )


def _build_pretrained_resnet(build: Callable[[Any], Any], cfg: CfgNode) -> torch.nn.Module:
    backbone_cfg = cfg.MODEL.BACKBONE
    repository = f"timm/resnet{backbone_cfg.DEPTH[:-1]}.tv_in1k"
    path = backbone_cfg.PRETRAIN_PATH or fetch_hub_weights(repository)
    state_dict = {
        name: tensor for name, tensor in read_tensors(path).items() if not name.startswith("fc.")
    }
    untrained_cfg = cfg.clone()
    untrained_cfg.defrost()
    untrained_cfg.MODEL.BACKBONE.PRETRAIN = False
    backbone = build(untrained_cfg)
    # ImageNet networks have no non-local or squeeze blocks, and some norms have no running statistics.
    model_keys = backbone.state_dict().keys()
    added_keys = {name for name in model_keys if name.startswith("NL_") or ".se." in name}
    statistics_keys = {name for name in state_dict if "running_" in name or "num_batches" in name}
    optional_keys = added_keys | (statistics_keys - model_keys)
    load_state_dict_strictly(backbone, state_dict, path, optional_keys)
    return backbone


def get_pretrained_config(name: str, parameter_name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`. Errors give `parameter_name` as the name's origin."""
    import timm

    try:
        pretrained_cfg = None if ":" in name else timm.get_pretrained_cfg(name)
    except RuntimeError:  # An unknown tag.
        pretrained_cfg = None
    if pretrained_cfg is None:
        suggestion = format_suggestion(name, timm.list_models(include_tags=True))
        raise UserError(f"{parameter_name} {name!r} is not a timm model.{suggestion}")
    return pretrained_cfg


def create_timm_model(
    name: str, image_size: tuple[int, ...] | None, pretrained: bool, weights_path: str = ""
) -> nn.Module:
    """Create the timm model `name` without its classifier. `weights_path` overrides the hub's file."""
    import timm

    pretrained_cfg = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {}
    if image_size and pretrained_cfg.fixed_input_size:
        options["img_size"] = image_size
    if pretrained:
        file = weights_path or fetch_hub_weights(pretrained_cfg.hf_hub_id or f"timm/{name}")
        options["pretrained_cfg_overlay"] = {"file": file, "custom_load": False}
    try:
        with redirect_torch_load():
            return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except (RuntimeError, KeyError) as error:
        raise UserError(f"{weights_path or name} does not fit {name}: {str(error)[:200]}") from None


def choose_attention(model: nn.Module, images: torch.Tensor) -> None:
    """Set `fused_attn` on timm's attention layers for the device and size of (N, 3, H, W) `images`.

    On a CPU, unfused matrix products are two to four times as fast as torch's fused attention. They
    materialize the attention matrix, though, which is quadratic in the number of pixels.
    """
    use_fused = images.is_cuda or images.shape[2:].numel() > MAX_UNFUSED_ATTENTION_PIXELS
    for layer in model.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = bool(use_fused)
