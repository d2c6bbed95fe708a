"""Read checkpoints without executing code, and load them strictly: every required tensor or none."""

import io
import pickle
import re
import tarfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from fastvehicle.modeling.legacy_checkpoints import is_legacy_checkpoint, read_legacy_checkpoint
from fastvehicle.utils.errors import UserError, format_truncated_list
from fastvehicle.utils.io import PathLike, write_atomically

Tensors = dict[str, torch.Tensor]

# Only training reads an identity classifier or a loss's tensors, so their size may differ from the model's.
_IDENTITY_CLASSIFIER = re.compile(
    r"(^|\.)((heads|\w+_head)\.(weight$|classifier\.|cls_layer\.)|own_losses\.)"
)
# These affect the output, but depend on the classes of the training data.
_CLASS_DEPENDENT_TENSOR = re.compile(r"(^|\.)(entries$|classifiers\.)")
_TORCH_LOAD_LOCK = threading.RLock()


def is_identity_classifier(name: str) -> bool:
    """Return whether the tensor `name` belongs to a classifier that only training reads."""
    return _IDENTITY_CLASSIFIER.search(name) is not None


def _get_numpy_globals() -> dict[str, Any]:
    """Return what NumPy scalars and arrays pickle as, under NumPy 1's names and NumPy 2's."""
    builders: list[Any] = [np.float32(0).__reduce__()[0], np.zeros(1).__reduce__()[0]]
    builders_by_name = {
        f"numpy.{core}.multiarray.{builder.__name__}": builder
        for builder in builders
        for core in ("core", "_core")
    }
    return {**builders_by_name, "numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}


def _load_pickled_checkpoint(path: PathLike) -> Any:
    numpy_globals = _get_numpy_globals()
    if is_legacy_checkpoint(path):
        return read_legacy_checkpoint(path, numpy_globals)
    allowed: list[Any] = [(value, name) for name, value in numpy_globals.items()]
    allowed += {type(np.dtype(code)) for code in "?bhilqBHILQefdUSM"}
    with torch.serialization.safe_globals(allowed):
        return torch.serialization.load(path, map_location="cpu", weights_only=True)


def _is_tar_archive(path: PathLike) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return archive.next() is not None  # A file of zeros opens as an empty archive.
    except tarfile.TarError:
        return False


@contextmanager
def redirect_torch_load() -> Iterator[None]:
    """Make this thread's `torch.load` calls read pre-1.6 checkpoints with `read_checkpoint`.

    fast-reid's backbones and timm call `torch.load` on pretrained weights, many of which have that
    format.
    """
    thread_id = threading.get_ident()
    with _TORCH_LOAD_LOCK:
        original_load = torch.load

        def load(file: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = isinstance(file, str | Path) and Path(file).is_file()
            if threading.get_ident() == thread_id and is_file and is_legacy_checkpoint(file):
                return read_checkpoint(file)
            return original_load(file, *args, **kwargs)

        torch.load = load
        try:
            yield
        finally:
            torch.load = original_load


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Return the content of a .pth or .safetensors file, without executing code from it."""
    if not Path(path).is_file():
        raise UserError(f"The weights file {path} does not exist.")
    try:
        if str(path).endswith(".safetensors"):
            return {"model": load_file(path)}
        content = _load_pickled_checkpoint(path)
    except Exception as error:  # A damaged pickle can raise any exception type.
        global_match = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and global_match:
            raise UserError(
                f"{path} holds a pickled {global_match[1]}, which could run code and is never loaded. "
                "Save it again with tensors only."
            ) from None
        if _is_tar_archive(path):
            raise UserError(
                f"{path} is a tar archive, as the first PyTorch releases wrote. That format could "
                "run code and is never loaded. Use a newer file of these weights, or save it again."
            ) from None
        raise UserError(f"{path} is damaged, or is not a weights file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named tensors.")
    return content


def write_checkpoint(path: PathLike, content: Mapping[str, Any]) -> None:
    """Save atomically. Raises FloatingPointError if a tensor of `content["model"]` is not finite."""
    if not all(map(is_finite, content["model"].values())):
        raise FloatingPointError("the weights are no longer finite")
    buffer = io.BytesIO()  # With a file, torch would report a full disk as an internal error.
    torch.save(content, buffer)
    with write_atomically(path) as stream:
        stream.write(buffer.getbuffer())


def read_tensors(path: PathLike, content: dict[str, Any] | None = None) -> Tensors:
    """Return a model's tensors from a checkpoint or a bare state dict, without any DDP prefix.

    `content` is the result of `read_checkpoint(path)`, if the caller already has it.
    """
    content = content or read_checkpoint(path)
    for key in ("model", "state_dict", "model_state"):
        if isinstance(content.get(key), Mapping):
            content = content[key]
    return {
        str(name).removeprefix("module."): torch.as_tensor(value)
        for name, value in content.items()
        if isinstance(value, torch.Tensor | np.ndarray | np.generic)
    }


def adapt_to_checkpoint(model: torch.nn.Module, tensors: Tensors) -> None:
    """Switch each layer that has changed between releases to the version that saved `tensors`."""
    for prefix, layer in model.named_modules():
        if hasattr(layer, "adapt_to_checkpoint"):
            layer.adapt_to_checkpoint(tensors, f"{prefix}.")


def load_weights(model: torch.nn.Module, path: PathLike, fine_tune: bool = False) -> dict[str, Any]:
    """Load every tensor that affects the embedding, or raise UserError naming the mismatches.

    With `fine_tune`, tensors that depend on the training classes may keep their initial values.
    Returns the checkpoint's content.
    """
    content = read_checkpoint(path)
    tensors = read_tensors(path, content)
    adapt_to_checkpoint(model, tensors)
    model_state = model.state_dict()
    state_dict = {_upgrade_key(name, model_state): tensor for name, tensor in tensors.items()}
    for name in ("pixel_mean", "pixel_std"):  # Older checkpoints hold these, too.
        if name in state_dict and name not in model_state:
            expected = getattr(model, name).cpu().flatten()
            stored = state_dict.pop(name).flatten().float()
            if not torch.allclose(stored, expected, rtol=1e-3):
                raise UserError(f"{path} was trained with another MODEL.{name.upper()}.")

    def is_optional(name: str) -> bool:
        is_class_dependent = _CLASS_DEPENDENT_TENSOR.search(name) is not None
        return is_identity_classifier(name) or (fine_tune and is_class_dependent)

    optional_keys = {name for name in (*model_state, *state_dict) if is_optional(name)}
    load_state_dict_strictly(model, state_dict, path, optional_keys)
    return content


def load_state_dict_strictly(
    model: torch.nn.Module, state_dict: Tensors, path: PathLike, optional_keys: set[str]
) -> None:
    """Load `state_dict`, which was read from `path`, into `model`.

    Raises UserError for any missing, unexpected, mismatched or non-finite tensor whose name is not
    in `optional_keys`.
    """
    model_state = model.state_dict()
    compatible = {
        name: tensor
        for name, tensor in state_dict.items()
        if name in model_state and tensor.shape == model_state[name].shape
    }
    required_keys = [
        name
        for name in model_state
        if name not in optional_keys and not name.endswith("num_batches_tracked")
    ]
    names_by_problem = {
        "lacks": [name for name in required_keys if name not in state_dict],
        "has another shape for": [
            f"{name} ({list(state_dict[name].shape)}, not {list(model_state[name].shape)})"
            for name in required_keys
            if name in state_dict and name not in compatible
        ],
        "has unexpected tensors:": [
            name for name in state_dict if name not in model_state and name not in optional_keys
        ],
        "has NaN or infinity in": [
            name for name in required_keys if name in compatible and not is_finite(compatible[name])
        ],
    }
    causes = [
        f"{problem} {format_truncated_list(names)}"
        for problem, names in names_by_problem.items()
        if names
    ]
    if causes:
        remedy = "Use the config that it was trained with."
        if "heads.pool_layer.p" in state_dict.keys() - model_state.keys():
            remedy = "Set MODEL.HEADS.POOL_LAYER to GeneralizedMeanPoolingP."
        raise UserError(f"{path} does not fit the model: it {'; it '.join(causes)}. {remedy}")
    model.load_state_dict({**model_state, **compatible})


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` contains neither NaN nor infinity."""
    return not tensor.numel() or all(torch.isfinite(bound) for bound in torch.aminmax(tensor))


def _upgrade_key(name: str, model_state: Tensors) -> str:
    """Map `bnneck` and `classifier`, as older fast-reid releases named them, to the model's keys."""
    if name in model_state:
        return name
    if name == "heads.classifier.weight":
        return "heads.weight"
    neck_index = "1" if "heads.bottleneck.1.running_mean" in model_state else "0"
    return re.sub(r"^heads\.bnneck\.", f"heads.bottleneck.{neck_index}.", name)
