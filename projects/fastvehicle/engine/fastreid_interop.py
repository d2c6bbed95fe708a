"""Let fast-reid's scripts and its Distiller read fastvehicle runs, without modifying them.

compat/patches.py delegates some of fast-reid's functions here, and passes each one as `original`.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

from fastvehicle.config.defaults import add_vehicle_config
from fastvehicle.engine.recipes import get_recipe_schedules
from fastvehicle.modeling.ensemble import EnsembleModule, InferencePipeline
from fastvehicle.modeling.weights import load_weights, read_tensors
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import write_text

from fastreid.config import CfgNode
from fastreid.utils import comm

OriginalFunction = Callable[..., Any]


def resolve_teachers(cfg: CfgNode) -> list[tuple[Path, Path]]:
    """Return each teacher's (config, weights). A run directory expands to all of its networks."""
    teachers = []
    for config, weights in zip_longest(cfg.KD.MODEL_CONFIG, cfg.KD.MODEL_WEIGHTS, fillvalue=""):
        directories = [path for path in (config, weights) if path and Path(path).is_dir()]
        if directories:
            run = RunDirectory(directories[0])
            for name in run.read_spec().networks:
                network_run = run / name
                teachers.append((network_run.config, network_run.weights))
        elif Path(config).is_file() and Path(weights).is_file():
            teachers.append((Path(config), Path(weights)))
        else:
            raise UserError(
                f"The teacher {config!r} or its weights {weights!r} do not exist. Set "
                "KD.MODEL_CONFIG to a run directory, or to a config with its KD.MODEL_WEIGHTS."
            )
    return teachers


def find_teacher_weights(cfg: CfgNode) -> list[Path]:
    """Return the teachers' weight files, whose training images count as the student's too."""
    if cfg.MODEL.META_ARCHITECTURE != "Distiller":
        return []
    return [weights for _, weights in resolve_teachers(cfg)]


def get_cfg(original: OriginalFunction) -> CfgNode:
    """Return fast-reid's defaults with fastvehicle's keys, so that a run's config.yaml merges."""
    cfg = original()
    add_vehicle_config(cfg)
    return cfg


def build_lr_scheduler(
    original: OriginalFunction, cfg: CfgNode, optimizer: Any, iters_per_epoch: int
) -> Any:
    """Build SOLVER.SCHED with a recipe's builder if there is one, otherwise with fast-reid's."""
    build_recipe_scheduler = get_recipe_schedules().get(cfg.SOLVER.SCHED)
    if build_recipe_scheduler:
        return build_recipe_scheduler(cfg, optimizer)
    return original(cfg, optimizer, iters_per_epoch)


def run_default_setup(original: OriginalFunction, cfg: CfgNode, args: Any) -> None:
    """Call `default_setup`, then restore the config.yaml that it overwrites in a fastvehicle run.

    The run cannot be loaded without its original config.
    """
    run = RunDirectory(cfg.OUTPUT_DIR)
    config_text = ""
    if comm.is_main_process() and run.is_native_run and run.config.exists():
        config_text = run.config.read_text("utf-8")
    try:
        original(cfg, args)
    finally:
        if config_text:
            write_text(run.config, config_text)


def save_checkpoint(
    original: OriginalFunction, checkpointer: Any, name: str, **kwargs: Any
) -> None:
    """Call `Checkpointer.save`, or raise a UserError if it would write into a fastvehicle run."""
    if checkpointer.save_dir:
        run = RunDirectory(checkpointer.save_dir)
        if run.is_native_run and run.has_weights:
            raise UserError(f"{run.path} contains a fastvehicle run. Set another OUTPUT_DIR.")
    original(checkpointer, name, **kwargs)


def load_checkpoint(
    original: OriginalFunction, checkpointer: Any, path: str, *args: Any, **kwargs: Any
) -> Any:
    """Call `Checkpointer.load`. If `path` is a finalized run directory, load its complete model."""
    model = checkpointer.model
    if path and os.path.isdir(path):
        _load_run(model, RunDirectory(path))
        return {}
    is_native_run = path and os.path.isfile(path) and RunDirectory(Path(path).parent).is_native_run
    if is_native_run and not read_tensors(path).keys() & model.state_dict().keys():
        raise UserError(
            f"No tensor of {path} matches the model. Use the config.yaml in its directory."
        )
    return original(checkpointer, path, *args, **kwargs)


def _load_run(model: nn.Module, run: RunDirectory) -> None:
    spec = run.read_spec(verify=True)
    networks = list(model.branches) if isinstance(model, EnsembleModule) else [model]
    if len(networks) != len(spec.networks):
        raise UserError(
            f"{run.path} contains {', '.join(spec.networks)}, but this config builds {len(networks)} "
            "network. Use the config.yaml and model_final.pth of one of those directories."
        )
    for network, name in zip(networks, spec.networks):
        load_weights(network, (run / name).weights)
    if spec.fusion and isinstance(model, EnsembleModule):
        model.weights = list(spec.fusion.weights)
        model.unit = spec.fusion.unit
    if spec.projection:
        unit = spec.fusion.unit if spec.fusion else run.settings.get("TEST.METRIC") != "euclidean"
        pipeline = InferencePipeline(nn.Module(), False, unit, spec.projection)
        model.register_forward_hook(partial(_project_features, pipeline))


def _project_features(pipeline: InferencePipeline, model: nn.Module, _: Any, features: Any) -> Any:
    if model.training:
        return features
    # Projected features use cosine distance. At unit length, both TEST.METRIC values rank as it does.
    outputs = pipeline.to(features.device).combine_outputs([{"features": features}])
    return functional.normalize(outputs["features"])


def init_distiller(original: OriginalFunction, student: Any, cfg: CfgNode) -> None:
    """Initialize a Distiller whose teachers use the student's device and their own input sizes."""
    cfg = cfg.clone()
    cfg.defrost()
    distiller_module = sys.modules[original.__module__]
    build_model = distiller_module.build_model
    teachers = resolve_teachers(cfg)
    cfg.KD.MODEL_CONFIG = [str(config) for config, _ in teachers]
    cfg.KD.MODEL_WEIGHTS = [str(weights) for _, weights in teachers]
    config_files = iter(cfg.KD.MODEL_CONFIG)

    def build_teacher(teacher_cfg: CfgNode) -> nn.Module:
        config_file = next(config_files, None)
        if config_file is None:  # This teacher is the student's moving average.
            return build_model(teacher_cfg)
        teacher_cfg.MODEL.DEVICE = cfg.MODEL.DEVICE
        teacher_cfg.MODEL.BACKBONE.PRETRAIN = False
        teacher_class_count = teacher_cfg.MODEL.HEADS.NUM_CLASSES
        student_class_count = cfg.MODEL.HEADS.NUM_CLASSES
        if student_class_count and teacher_class_count != student_class_count:
            raise UserError(
                f"MODEL.HEADS.NUM_CLASSES is {teacher_class_count} in the teacher {config_file} "
                f"and {student_class_count} in the student. Distiller compares their classifiers, "
                "so train both on the same training and validation split."
            )
        teacher = build_model(teacher_cfg)
        if RunDirectory(Path(config_file).parent).is_native_run:
            input_cfg = teacher_cfg.INPUT
            size = input_cfg.CROP.SIZE if input_cfg.CROP.ENABLED else input_cfg.SIZE_TEST
            teacher.backbone.register_forward_pre_hook(partial(_resize_input, tuple(size)))
        return teacher

    with patch.object(distiller_module, "build_model", build_teacher):
        original(student, cfg)


def _resize_input(size: tuple[int, ...], _: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    images = inputs[0]
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bicubic", antialias=True)
