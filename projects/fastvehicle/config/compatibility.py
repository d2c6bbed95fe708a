"""Check that a config and the user's code are compatible with an existing run.

`KEY_SCOPES` defines which settings change a model, and how. A source digest detects code edits
between seeds, and a probe feature detects edits after a run has finished.
"""

import ast
import inspect
import json
import linecache
import os
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import torch

from fastvehicle.backends.precision import disable_tf32
from fastvehicle.config.defaults import (
    find_unused_plugin_keys,
    get_cfg,
    get_import_source,
    list_required_code,
    make_editable_copy,
)
from fastvehicle.config.recipe_registry import find_recipe, load_recipes
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.modeling.ensemble import compute_outputs
from fastvehicle.runs.directory import RunDirectory, TrainingMetadata
from fastvehicle.utils.errors import UserError, format_truncated_list
from fastvehicle.utils.io import compute_digest, encode_json, flatten_config, read_json, write_json

from fastreid.config import CfgNode


class KeyScope(Enum):
    """What a config key affects."""

    # Only file locations, the device, the speed or the scoring.
    NONE = auto()
    # Set by training from the dataset, and read back from the run.
    FROM_DATA = auto()
    # The weights, but an unfinished run may change the key, as it must after a NaN loss.
    SCHEDULE = auto()
    # The weights.
    TRAINING = auto()
    # The weights, and the features that fixed weights produce.
    NETWORK = auto()
    # As NETWORK, but no tensor shape depends on the key, so a wrong value loads without an error.
    PARAMETER_FREE = auto()
    # The model that is assembled from trained networks.
    ASSEMBLY = auto()
    # As ASSEMBLY, but only if the recipe fuses its networks.
    FUSION = auto()


# A key without an entry inherits the scope of its nearest parent section. A custom section may
# affect anything, so its scope is NETWORK.
_KEYS_BY_SCOPE = {
    KeyScope.NONE: "MODEL.DEVICE MODEL.WEIGHTS MODEL.BACKBONE.PRETRAIN_PATH DATALOADER.NUM_WORKERS "
    "SOLVER.CHECKPOINT_PERIOD SOLVER.CHECKPOINT_SECONDS SOLVER.AMP "
    "MODEL.COMPILE DATASETS TEST OUTPUT_DIR CUDNN_BENCHMARK PAPER NEEDS_CODE",
    KeyScope.FROM_DATA: "MODEL.HEADS.NUM_CLASSES",
    KeyScope.SCHEDULE: "SOLVER",
    KeyScope.TRAINING: "SEED INPUT DATALOADER KD DATASETS.NAMES DATASETS.COMBINEALL SOLVER.OPT "
    "SOLVER.IMS_PER_BATCH MODEL.LOSSES MODEL.FREEZE_LAYERS MODEL.BACKBONE.PRETRAIN "
    "SOLVER.KEEP_BEST",
    KeyScope.NETWORK: "MODEL INPUT.CROP.ENABLED INPUT.CROP.SIZE",
    KeyScope.PARAMETER_FREE: "MODEL.BACKBONE.NAME MODEL.BACKBONE.LAST_STRIDE MODEL.HEADS.POOL_LAYER "
    "MODEL.PIXEL_MEAN MODEL.PIXEL_STD",
    KeyScope.ASSEMBLY: "INPUT.SIZE_TEST MODEL.PRECISION TEST.FLIP TEST.METRIC TEST.PCA",
    KeyScope.FUSION: "TEST.FUSION.METHOD TEST.FUSION.WEIGHTS",
}
KEY_SCOPES = {key: scope for scope, keys in _KEYS_BY_SCOPE.items() for key in keys.split()}
NETWORK_SCOPES = (KeyScope.NETWORK, KeyScope.PARAMETER_FREE)
TRAINING_SCOPES = (*NETWORK_SCOPES, KeyScope.SCHEDULE, KeyScope.TRAINING)
# The maximum relative change of the probe feature, far above float32 rounding on any device.
_PROBE_TOLERANCE = 0.005

Settings = Mapping[str, Any]


def get_settings(cfg: CfgNode, *scopes: KeyScope) -> dict[str, Any]:
    """Return the values of the keys in `scopes` by dotted name, after a JSON round trip."""
    key_scopes = dict(KEY_SCOPES)
    for recipe_class in load_recipes():
        key_scopes.update(recipe_class.effects)

    def get_scope(key: str) -> KeyScope:
        while key and key not in key_scopes:
            key = key.rpartition(".")[0]
        return key_scopes.get(key, KeyScope.NETWORK)

    unused_keys = find_unused_plugin_keys(cfg)
    settings = {
        key: value
        for key, value in flatten_config(cfg)
        if get_scope(key) in scopes and key not in unused_keys
    }
    return json.loads(encode_json(settings).replace('"syncBN"', '"BN"'))


def get_model_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return the settings that determine which model `cfg` builds from fixed weights."""
    recipe = find_recipe(cfg)
    fusion_scopes = [KeyScope.FUSION] if recipe and recipe.fuses else []
    settings = get_settings(cfg, *NETWORK_SCOPES, KeyScope.ASSEMBLY, *fusion_scopes)
    unused_keys = (
        () if cfg.TEST.PCA.DIM else ("TEST.PCA.WHITEN", "TEST.PCA.VIEWS", "TEST.PCA.TOTAL")
    )
    return {key: value for key, value in settings.items() if key not in unused_keys}


def find_changed_settings(previous: Settings, current: Settings) -> dict[str, Any]:
    """Return the entries of `current` that have a different value in `previous`."""
    return {key: value for key, value in current.items() if previous.get(key, value) != value}


def check_output_directory(cfg: CfgNode, data_digest: str, resume: bool) -> None:
    """Raise a UserError if OUTPUT_DIR contains a run that `cfg` may not resume.

    `data_digest` is the digest of the training datasets.
    """
    run = RunDirectory(cfg.OUTPUT_DIR)
    if not run.has_weights and run.results.exists():
        raise UserError(f"{run.path} holds the results of other models. Set another OUTPUT_DIR.")
    if not run.has_weights:
        return
    if not resume:
        raise UserError(f"{run.path} already holds a run. Add --resume, or change OUTPUT_DIR.")
    training = run.training
    if not training:
        raise UserError(
            f"Cannot resume: OUTPUT_DIR={run.path} has weights but no training.json. "
            "To fine-tune them, set MODEL.WEIGHTS and a new OUTPUT_DIR."
        )
    is_trained = run.weights.exists()
    fixed_scopes = TRAINING_SCOPES if is_trained else (*NETWORK_SCOPES, KeyScope.TRAINING)
    # Keys that were added after the release that started the run count as having their defaults.
    previous = {**get_settings(get_cfg(), *fixed_scopes), **training.settings}
    changes = []
    for key in find_changed_settings(previous, get_settings(cfg, *fixed_scopes)):
        # A branch's seed is derived from the user's SEED, so the user would not recognize it.
        previous_value = "different" if key == "SEED" else previous[key]
        changes.append(f"{key} was {previous_value}")
    if training.data_digest != data_digest:
        changes.append("the dataset lists other images or labels")
    if not changes:
        return
    message = (
        f"Cannot resume {run.path}: {format_truncated_list(changes)}. "
        "Revert the change, or set another OUTPUT_DIR."
    )
    if is_trained:
        message += f" To fine-tune in the new directory, add MODEL.WEIGHTS {run.path}."
    raise UserError(message)


def check_network_settings(run: RunDirectory, training: TrainingMetadata, cfg: CfgNode) -> None:
    """Raise a UserError if `cfg` would silently load the run's weights into a different network."""
    changed = find_changed_settings(training.settings, get_settings(cfg, KeyScope.PARAMETER_FREE))
    if changed:
        expected = format_truncated_list([f"{key} {training.settings[key]}" for key in changed])
        raise UserError(
            f"{run.path} was trained with {expected}. Set the same values to use its weights."
        )


def dump_config(cfg: CfgNode, finished: bool = False) -> str:
    """Return the text of a run's config.yaml, which fast-reid can also read on any machine.

    Dataset paths become absolute and a CUDA device is omitted. `finished` clears MODEL.WEIGHTS.
    """
    cfg = make_editable_copy(cfg)
    for key in ("ROOT", "MANIFEST"):
        if cfg.DATASETS[key]:
            cfg.DATASETS[key] = os.path.abspath(cfg.DATASETS[key])
    if finished:
        cfg.MODEL.WEIGHTS = ""
    cfg.NEEDS_CODE = list_required_code(cfg)
    scale = cfg.MODEL.HEADS.SCALE
    if scale == int(scale):
        cfg.MODEL.HEADS.SCALE = int(scale)  # fast-reid declares this key as an int.
    omitted_keys = list(find_unused_plugin_keys(cfg))
    if cfg.MODEL.DEVICE.startswith("cuda"):
        omitted_keys.append("MODEL.DEVICE")
    for key in omitted_keys:
        _delete_key(cfg, *key.split("."))
    return cfg.dump()


def _delete_key(node: CfgNode, name: str, *child_names: str) -> None:
    """Delete a nested key from `node`, and every section that becomes empty."""
    if child_names:
        _delete_key(node[name], *child_names)
    if not (child_names and node[name]):
        del node[name]


def compute_recipe_digest(training: TrainingMetadata, cfg: CfgNode) -> str:
    """Return a digest that is equal for networks that differ only in their seed."""
    assembly_settings = get_settings(cfg, KeyScope.ASSEMBLY)
    test_settings = {key: value for key, value in assembly_settings.items() if "PCA" not in key}
    settings = {**training.settings, **test_settings, "SEED": 0, "MODEL.PRECISION": ""}
    # Keys at their defaults are omitted, so that a release with more keys gives the same digest.
    changed = find_changed_settings(get_settings(get_cfg(), *KeyScope), settings)
    inputs = [training.data_digest, training.initial_weights, sorted(changed.items())]
    if training.code_digest:
        inputs.append(training.code_digest)
    return compute_digest(*inputs)


def compute_code_digest(components: Iterable[Any]) -> str:
    """Return a digest of the source of the user-defined `components`, or "" if there are none."""
    sources = sorted(
        _extract_source(component) for component in components if get_import_source(component)
    )
    return compute_digest(sources) if sources else ""


@cache  # The file may be edited while its imported code still trains.
def _extract_source(component: Any) -> str:
    """Return the source of `component` and of all that it references in its file.

    Comments and formatting are removed.
    """
    file = getattr(inspect.getmodule(component), "__file__", None) or ""
    statements = ast.parse("".join(linecache.getlines(file))).body
    required_names = {getattr(component, "__qualname__", "").partition(".")[0]}
    selected: list[ast.stmt] = []
    while True:
        dependencies = [
            statement
            for statement in statements
            if statement not in selected and required_names & _list_defined_names(statement)
        ]
        if not dependencies:
            return "\n".join(sorted(map(ast.unparse, selected)))
        selected += dependencies
        for statement in dependencies:
            required_names |= {
                node.id for node in ast.walk(statement) if isinstance(node, ast.Name)
            }


def _list_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _compute_probe_feature(network: TorchModel) -> np.ndarray:
    """Return the (D,) feature of a fixed image of 7x7 colored tiles."""
    tiles = torch.tensor(np.random.RandomState(0).randint(0, 256, (1, 3, 7, 7))).float()
    image = torch.nn.functional.interpolate(tiles, network.card.preprocess.shape)
    with torch.no_grad(), disable_tf32():
        outputs = compute_outputs(network.pipeline.model, image.to(network.device))
    return outputs["features"].float().cpu().numpy().ravel()


def _has_probe_changed(expected: np.ndarray, actual: np.ndarray) -> bool:
    tolerance = _PROBE_TOLERANCE * np.linalg.norm(expected)
    return expected.shape != actual.shape or bool(np.linalg.norm(actual - expected) > tolerance)


def record_probe(run: RunDirectory, network: TorchModel) -> None:
    """Save the probe feature of `network` to `run`, unless the network is nondeterministic."""
    feature = _compute_probe_feature(network)
    if not _has_probe_changed(feature, _compute_probe_feature(network)):
        write_json(run.probe, {"features": feature.tolist()})


def check_probe(run: RunDirectory, network: TorchModel) -> None:
    """Raise a UserError if `network` no longer computes the feature that `record_probe` saved."""
    if not run.probe.exists():
        return
    expected = np.array(read_json(run.probe)["features"], float)
    if _has_probe_changed(expected, _compute_probe_feature(network)):
        raise UserError(
            f"{run.path} computes different features than after training, so its own code has "
            "changed. Restore that code, or create a new run from these weights and the new code: "
            f"train with MODEL.WEIGHTS {run.path} SOLVER.MAX_EPOCH 0 and another OUTPUT_DIR."
        )
