"""Build a TorchModel from a run directory, a config with weights, a timm name or an `nn.Module`."""

import copy
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastvehicle.backends.device import check_device, get_default_device
from fastvehicle.config.compatibility import (
    NETWORK_SCOPES,
    KeyScope,
    check_network_settings,
    check_probe,
    compute_recipe_digest,
    find_changed_settings,
    get_settings,
)
from fastvehicle.config.defaults import build_preprocess
from fastvehicle.config.loading import apply_settings, load_config
from fastvehicle.data.leakage import NO_TRAINING_HASHES, TrainingImageHashes, bind_training_hashes
from fastvehicle.engine.build import build_network, check_backbones, check_config
from fastvehicle.engine.checkpointer import load_weights_and_hashes
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.inference.model import ModelCard
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.modeling.ensemble import EnsembleModule, InferencePipeline
from fastvehicle.modeling.pretrained import (
    choose_attention,
    create_timm_model,
    get_pretrained_config,
)
from fastvehicle.runs.directory import ModelSpec, RunDirectory
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import Preprocess
from fastvehicle.utils.logging import logger

from fastreid.config import CfgNode

# The preprocessing of a module that specifies none.
_IMAGENET_SIZE = (224, 224)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def load_finalized_config(run: RunDirectory) -> CfgNode:
    """Load the config of `run`, with the settings that its model was finalized with."""
    settings = run.settings
    return apply_settings(load_config(run.config, for_inference=True), settings)


def restore_data_settings(cfg: CfgNode, run: RunDirectory) -> CfgNode:
    """Return a copy of `cfg` with the values that `run` derived from its training data."""
    saved_cfg = load_config(run.config, for_inference=True)
    return apply_settings(cfg, get_settings(saved_cfg, KeyScope.FROM_DATA))


def resolve_model_name(name: str) -> tuple[CfgNode, Path, str]:
    """Resolve a model name to (config, run directory or weights file, absolute name)."""
    pair_match = re.fullmatch(r"(.+\.ya?ml):(.+)", name)
    path = Path(pair_match[1] if pair_match else name)
    parent_run = RunDirectory(path.parent)
    is_run_config = path == parent_run.config and parent_run.has_weights and not pair_match
    if is_run_config and (parent_run.training or parent_run.networks):
        path = parent_run.path
    if path.is_dir():
        return load_finalized_config(RunDirectory(path)), path, str(path.resolve())
    if path.suffix in (".yml", ".yaml"):
        cfg = load_config(path, for_inference=True)
        weights = pair_match[2] if pair_match else cfg.MODEL.WEIGHTS
        if not weights:
            raise UserError(f"{path} sets no MODEL.WEIGHTS. Give them as {path}:WEIGHTS.pth.")
        config_name = path.absolute() if path.exists() else path
        return cfg, Path(weights), f"{config_name}:{Path(weights).absolute()}"
    if not parent_run.config.exists():
        raise UserError(
            f"{path} has no {parent_run.config.name} in its directory. Give CONFIG.yml:{path}."
        )
    return load_config(parent_run.config, for_inference=True), path, str(path.absolute())


def load_torch_model(
    name: str, device: str | None = None, precision: str | None = None
) -> TorchModel:
    """Load the model that `name` resolves to. `precision` defaults to its MODEL.PRECISION."""
    cfg, weights, source = resolve_model_name(name)
    cfg.MODEL.DEVICE = device or get_default_device()
    cfg.MODEL.PRECISION = precision or cfg.MODEL.PRECISION
    if weights.is_dir():
        return load_finalized_model(RunDirectory(weights), cfg)
    return load_trained_network(cfg, weights, source)


def load_finalized_model(run: RunDirectory, cfg: CfgNode) -> TorchModel:
    """Load the final model of `run`. `cfg` is its config, with the device and precision to use."""
    spec = run.read_spec(verify=True)
    shared_settings = {**get_settings(cfg, KeyScope.ASSEMBLY), "MODEL.DEVICE": cfg.MODEL.DEVICE}
    networks = []
    for name in spec.networks:
        network_run = run / name
        network_cfg = cfg
        if network_run.path != run.path:
            network_cfg = apply_settings(load_finalized_config(network_run), shared_settings)
        networks.append(load_trained_network(network_cfg, network_run.weights))
    return assemble_model(networks, spec, cfg, run)


def load_trained_network(cfg: CfgNode, weights: Path, source: str = "") -> TorchModel:
    """Build the network of `cfg` and load `weights` into it.

    Settings that were derived from the training data are read from the run that contains `weights`.
    """
    run = RunDirectory(weights.parent)
    recipe_digest = ""
    has_training_settings = False
    training = run.training
    if training:
        saved_cfg = load_config(run.config, for_inference=True)
        check_network_settings(run, training, cfg)
        size = list(cfg.INPUT.SIZE_TEST)
        is_same_size = size == list(saved_cfg.INPUT.SIZE_TEST)
        if not is_same_size:
            logger.warning(
                f"Testing at {size} px; {run.path} was run at {saved_cfg.INPUT.SIZE_TEST}."
            )
        data_settings = get_settings(saved_cfg, KeyScope.FROM_DATA)
        cfg = apply_settings(cfg, {**data_settings, "SEED": saved_cfg.SEED})
        if weights == run.weights:
            recipe_digest = compute_recipe_digest(training, cfg)
            changed = find_changed_settings(training.settings, get_settings(cfg, *NETWORK_SCOPES))
            has_training_settings = not changed and is_same_size
    check_config(cfg, training=False)
    if cfg.MODEL.META_ARCHITECTURE == "Distiller":  # A trained student needs no teacher.
        cfg = apply_settings(cfg, {"KD.MODEL_CONFIG": [], "KD.MODEL_WEIGHTS": []})
    module = build_network(cfg, pretrained=False).eval()
    training_hashes = load_weights_and_hashes(module, weights)
    bind_training_hashes(module, training_hashes)
    if not has_training_settings:
        check_backbones(module, cfg, training=False)
    name = run.name if weights == run.weights else weights.stem
    source = source or str(weights.absolute())
    network = wrap_network(module, cfg, name, source, recipe_digest, training_hashes)
    if has_training_settings:
        check_probe(run, network)
    return network


def wrap_network(
    module: nn.Module,
    cfg: CfgNode,
    name: str,
    source: str,
    recipe_digest: str = "",
    training_hashes: TrainingImageHashes = NO_TRAINING_HASHES,
) -> TorchModel:
    """Wrap a `module` that was built from `cfg`. `training_hashes` identify its training images."""
    card = ModelCard(name, build_preprocess(cfg), cfg.TEST.METRIC, cfg.MODEL.PRECISION or "float32")
    card = replace(card, recipe=recipe_digest, seed=cfg.SEED if recipe_digest else None)
    card = replace(card, classes=get_recipe(cfg).classes(), seen=training_hashes)
    pipeline = InferencePipeline(module, cfg.TEST.FLIP.ENABLED, cfg.TEST.METRIC == "cosine")
    return TorchModel(pipeline, card, source, get_settings(cfg, *NETWORK_SCOPES))


def assemble_model(
    networks: Sequence[TorchModel], spec: ModelSpec, cfg: CfgNode, run: RunDirectory
) -> TorchModel:
    """Combine `networks` with the fusion and projection of `spec`, into a model named after `run`."""
    first = networks[0]
    cards = [network.card for network in networks]
    is_composite = bool(spec.fusion or spec.projection)
    module = first.pipeline.model
    unit = first.pipeline.unit
    if spec.fusion:
        branches = [network.pipeline.model for network in networks]
        module = EnsembleModule(branches, spec.fusion).eval()
        unit = spec.fusion.unit
    recipe = "+".join(card.recipe for card in cards) if first.card.recipe else ""
    if recipe and is_composite:
        settings = get_settings(cfg, KeyScope.ASSEMBLY, KeyScope.FUSION)
        if not cfg.TEST.PCA.TOTAL:  # Runs that predate this key keep their recipe digest.
            del settings["TEST.PCA.TOTAL"]
        recipe += str([value for key, value in settings.items() if "PCA" in key or "FUSION" in key])
    is_tuned = len(networks) > 1 and cfg.TEST.FUSION.METHOD == "learned"
    network_hashes = [card.seen for card in cards]
    card = replace(
        first.card,
        name=run.name,
        digest=spec.digest or ("" if is_composite else first.card.digest),
        metric="cosine" if unit or spec.projection else "euclidean",
        recipe=recipe,
        seed=cfg.SEED if recipe else None,
        classes={name: classes for card in cards for name, classes in card.classes.items()},
        seen=TrainingImageHashes.union([*network_hashes, TrainingImageHashes(tuned=is_tuned)]),
    )
    pipeline = InferencePipeline(module, first.pipeline.flip, unit, spec.projection)
    network_settings = get_settings(cfg, *NETWORK_SCOPES)
    components = networks if is_composite else ()
    return TorchModel(pipeline, card, str(run.path.resolve()), network_settings, components)


class _NormalizedModule(nn.Module):
    """Normalizes [0, 255] images for a module, and average-pools its (N, C, H, W) outputs."""

    def __init__(self, module: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.backbone = module
        self.register_buffer("mean", 255 * torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std, dtype=torch.float32).view(3, 1, 1))

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        choose_attention(self.backbone, inputs["images"])
        outputs = self.backbone((inputs["images"] - self.mean) / self.std)
        if not isinstance(outputs, torch.Tensor) or outputs.ndim not in (2, 4):
            actual = (
                list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            )
            raise UserError(
                f"The module returns {actual}, but (N, D) features or (N, C, H, W) maps are needed. "
                "Wrap it in a module that picks or pools the feature."
            )
        return outputs.mean((2, 3)) if outputs.ndim == 4 else outputs


class _InMemoryModel(TorchModel):
    """An in-memory module. Edits to its code are undetectable, so it has a unique cache key."""

    def get_runtime_key(self) -> str:
        return str(vars(self).setdefault("_runtime_key", uuid.uuid4()))


def _build_torch_model(
    model_class: type[TorchModel], module: nn.Module, card: ModelCard, source: str, device: Any
) -> TorchModel:
    device = str(device or get_default_device())
    check_device(device)
    pipeline = InferencePipeline(module.eval().to(device), flip=False, unit=True)
    return model_class(pipeline, card, source, {"MODEL.HEADS.POOL_LAYER": "its own"})


def _get_timm_preprocess(pretrained_cfg: dict[str, Any]) -> Preprocess:
    """Return the resize and center crop that timm evaluates with."""
    if pretrained_cfg.get("crop_mode") == "border":
        raise UserError(
            "This model's timm config has crop_mode 'border', which is not supported. Resize the "
            "whole image instead, with timm:NAME@224 or `size`."
        )
    crop = tuple((pretrained_cfg.get("test_input_size") or pretrained_cfg["input_size"])[1:])
    crop_fraction = pretrained_cfg.get("test_crop_pct") or pretrained_cfg.get("crop_pct") or 1
    size = tuple(int(side / crop_fraction) for side in crop)
    if pretrained_cfg.get("crop_mode") != "squash":
        size = (max(size),)
    return Preprocess(size, crop, pretrained_cfg.get("interpolation") or "bicubic")


def load_timm_model(
    name: str, device: str | None = None, precision: str | None = None
) -> TorchModel:
    """Load a pretrained timm model with its normalization and pooling. "timm:" is optional.

    NAME uses timm's resize and center crop. NAME@224 and NAME@252x126 resize the full image to that
    size. NAME@bicubic is NAME with bicubic interpolation, regardless of timm's config.
    """
    name, separator, suffix = name.removeprefix("timm:").partition("@")
    if separator and not re.fullmatch(r"bicubic|[1-9]\d{0,3}(x[1-9]\d{0,3})?", suffix):
        raise UserError(f"timm:{name}@{suffix} needs a size in pixels, such as @224 or @252x126.")
    pretrained_cfg = get_pretrained_config(name, "The model")
    size = tuple(map(int, re.findall(r"\d+", suffix)))
    timm_settings = pretrained_cfg.to_dict()
    preprocess = Preprocess((size[0], size[-1])) if size else _get_timm_preprocess(timm_settings)
    if suffix == "bicubic":
        preprocess = replace(preprocess, interpolation="bicubic")
    backbone = create_timm_model(name, preprocess.shape, pretrained=True)
    module = _NormalizedModule(backbone, pretrained_cfg.mean, pretrained_cfg.std)
    card = ModelCard(f"{name}{separator}{suffix}", preprocess, "cosine", precision or "auto")
    return _build_torch_model(TorchModel, module, card, f"timm:{card.name}", device)


def wrap_module(
    module: nn.Module,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> TorchModel:
    """Wrap a copy of `module`, which maps normalized (N, 3, H, W) images to features or maps.

    `mean` and `std` are for pixels in [0, 1]. A timm model supplies their defaults, and a fast-reid
    model normalizes its input itself.
    """
    preprocess = Preprocess(_IMAGENET_SIZE)
    default_mean = _IMAGENET_MEAN
    default_std = _IMAGENET_STD
    pretrained_cfg = getattr(module, "pretrained_cfg", None)
    if isinstance(pretrained_cfg, dict) and "mean" in pretrained_cfg:
        default_mean = pretrained_cfg["mean"]
        default_std = pretrained_cfg["std"]
        if size is None:
            preprocess = _get_timm_preprocess(pretrained_cfg)
    if size is not None:
        preprocess = Preprocess((size, size) if isinstance(size, int) else tuple(size))
    card = ModelCard(type(module).__name__, preprocess, "cosine", precision or "float32")
    card = replace(card, seen=bind_training_hashes(module))
    module = copy.deepcopy(module)
    normalizes_input = hasattr(module, "preprocess_image") and mean is None and std is None
    if not normalizes_input:
        mean = default_mean if mean is None else mean
        std = default_std if std is None else std
        if len(mean) != 3 or len(std) != 3 or not 0 < min(std) <= max(*std, *mean) <= 1:
            raise UserError(
                "mean and std must be three numbers each, for pixels in [0, 1], "
                f"got mean={mean} and std={std}."
            )
        module = _NormalizedModule(module, mean, std)
    return _build_torch_model(_InMemoryModel, module, card, f"The module {card.name}", device)
