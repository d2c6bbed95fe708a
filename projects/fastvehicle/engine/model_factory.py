"""Resolve a user's model or member argument to a Model or a FeatureSet.

torch is imported only for arguments that need it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fastvehicle.inference.model import Model
from fastvehicle.inference.openvino_model import METADATA_FILE, OpenVINOModel
from fastvehicle.ranking.feature_io import REQUIRED_KEYS_HINT, parse_feature_mapping, read_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import (
    ARCHIVE_FILE,
    FEATURE_FILE,
    MEMBER_ROLE,
    MODEL_ROLE,
    TORCH_FILE,
    FileRole,
    UserError,
    check_file_type,
    get_file_type,
    is_torch_file,
)
from fastvehicle.utils.io import PathLike

TIMM_PREFIX = "timm:"


@runtime_checkable
class Module(Protocol):
    """A structural type for `torch.nn.Module`, which avoids importing torch."""

    def named_modules(self) -> Any:
        """Iterate over the (name, submodule) pairs."""


# A path, "timm:NAME", a (config, weights) pair, features, named arrays, or a model.
Member = PathLike | Sequence[str] | FeatureSet | Mapping[str, Any] | Model | Module
Members = Sequence[Member] | Member


def normalize_members(members: Members) -> list[Member]:
    """Convert a single member or a sequence of members to a list."""
    is_single = isinstance(members, str | os.PathLike | FeatureSet | Mapping | Model | Module)
    if is_single or hasattr(members, "shape"):
        return [members]  # type: ignore[list-item]
    return list(members)  # type: ignore[arg-type]


def load_model(
    path: PathLike | Module,
    *,
    device: str | None = None,
    precision: str | None = None,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    """Load a finished run, an export, a fast-reid config with weights, or a pretrained model.

    Args:
        path: A run directory, an export directory, "CONFIG.yml:WEIGHTS.pth", a config that sets
            MODEL.WEIGHTS, "timm:NAME" (or "timm:NAME@224", at that size), or any `nn.Module` that
            maps images to features.
        device: Such as "cpu" or "cuda:1". The default is a GPU if there is one. An export always
            runs on the CPU.
        precision: "float32", "bfloat16", "float16", or "auto" for the 16-bit type that the hardware
            is fast in. The default is the model's own MODEL.PRECISION: "auto" for timm's models,
            and float32 for any other that sets none.
        size: For a module: the height and width that images are resized to, or one number for both.
        mean: For a module: the RGB means to subtract, for pixels in [0, 1].
        std: For a module: the RGB standard deviations to divide by.

    Example:
        >>> model = fastvehicle.load_model("logs/a", precision="float32")
        >>> model.embed(["car.jpg"]).shape, model.precision
        ((1, 48), 'float32')
    """
    if isinstance(path, Module):
        from fastvehicle.engine.model_loading import wrap_module

        return wrap_module(path, size, mean, std, device, precision)
    if not isinstance(path, str | os.PathLike):
        raise UserError(
            f"`path` must be a path, timm:NAME or an nn.Module, got {type(path).__name__}."
        )
    name = os.path.expanduser(path)
    if not (size is None and mean is None and std is None):
        raise UserError(
            f"{name} has its own preprocessing. size, mean and std are for an nn.Module."
        )
    if name.startswith(TIMM_PREFIX):
        from fastvehicle.engine.model_loading import load_timm_model

        return load_timm_model(name.removeprefix(TIMM_PREFIX), device, precision)
    if get_file_type(name) is FEATURE_FILE:
        raise UserError(f"{name} contains features, but a model is needed here.")
    directory = Path(name).parent if name.endswith(".onnx") else Path(name)
    if (directory / METADATA_FILE).exists():
        return OpenVINOModel(directory, precision)
    _check_model_file_type(name, MODEL_ROLE)
    if not os.path.exists(name) and ".yml" not in name and ".yaml" not in name:
        raise UserError(f"{name} does not exist. Expected a run directory, an export or a config.")
    from fastvehicle.engine.model_loading import load_torch_model

    return load_torch_model(name, device, precision)


def _check_model_file_type(name: str, role: FileRole) -> None:
    """Reject any file but a config, an exported graph, or weights next to a config."""
    directory = Path(name).parent
    is_export = name.endswith(".onnx") and (directory / METADATA_FILE).exists()
    if is_export or name.endswith((".yml", ".yaml")):
        return
    # Old checkpoints are named .pth.tar, so archives are accepted too.
    allowed_types = (TORCH_FILE, ARCHIVE_FILE) if RunDirectory(directory).config.exists() else ()
    check_file_type(name, role, allowed_types)


def _is_feature_file(name: str) -> bool:
    """Return whether `name` is a feature file.

    A torch file next to a config counts as weights, unless it has the keys of a feature file.
    """
    if not is_torch_file(name):
        return get_file_type(name) is FEATURE_FILE
    if not RunDirectory(Path(name).parent).config.exists():
        return True
    from fastvehicle.modeling.weights import read_checkpoint

    return any(str(key).startswith(("gallery_", "val_label")) for key in read_checkpoint(name))


def get_member_name(member: Member) -> str | None:
    """Return the path or name of `member`, or None if it is an in-memory object."""
    if isinstance(member, str | os.PathLike):
        return os.fspath(member)
    is_pair = isinstance(member, Sequence) and all(isinstance(item, str) for item in member)
    return ":".join(member) if is_pair else None  # type: ignore[arg-type]


def load_member(
    member: Member, default_name: str, device: str | None = None, require_labels: bool = True
) -> FeatureSet | Model:
    """Load `member` as features or as a model.

    `default_name` names an in-memory member. If `require_labels` is False, features need no test
    labels.
    """
    if isinstance(member, FeatureSet | Model):
        return member
    if isinstance(member, Mapping):
        return parse_feature_mapping(member, default_name, require_labels)
    if isinstance(member, Module):
        return load_model(member, device=device)
    name = get_member_name(member)
    if name is None:
        raise UserError(
            f"{default_name} is a bare {type(member).__name__}. "
            f"Give a dict with {REQUIRED_KEYS_HINT}."
        )
    name = os.path.expanduser(name)
    if _is_feature_file(name):
        return read_features(Path(name), require_labels)
    _check_model_file_type(name, MEMBER_ROLE)
    return load_model(name, device=device)
