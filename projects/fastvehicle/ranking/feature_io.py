"""Read and write feature sets: our .npz files, other toolboxes' files, and dicts of arrays.

Every input has its label columns normalized in the same way.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastvehicle.data.dataset import CROSS_CAMERA, PROTOCOLS
from fastvehicle.data.labels import find_junk_labels, normalize_spellings, parse_times
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.ranking.features import ROW_COLUMN, FeatureSet, Split, get_matrix_rows
from fastvehicle.utils.errors import (
    FEATURE_FILE,
    FEATURES_ROLE,
    TORCH_FILE,
    UserError,
    check_file_type,
    format_truncated_list,
    is_torch_file,
)
from fastvehicle.utils.io import PathLike
from fastvehicle.utils.npz import read_arrays, split_metadata, write_arrays

EXTRA_COLUMNS = ("color", "type", "color_prob", "type_prob", "dc_map", "track", "time")
REQUIRED_KEYS_HINT = (
    "query_f and gallery_f (or distances), query_label and gallery_label, "
    "and query_cam and gallery_cam if there are cameras"
)
_TEST_ROLES = ("query", "gallery")
# The key suffix in a feature file for each label column of `Split`.
_COLUMN_SUFFIXES = {"labels": "label", "cameras": "cam", "paths": "path"}
_SPLIT_KEYS = {
    f"{role}_{suffix}"
    for role in (*_TEST_ROLES, "val")
    for suffix in ("f", "label", "cam", "path", *EXTRA_COLUMNS)
}


def load_features(path: PathLike) -> FeatureSet:
    """Load a feature file: ours, or an .npz, .mat or .pt file from another toolbox.

    The file needs `query_f`, `query_label`, `query_cam` and the same keys for `gallery_`. A matrix
    of `distances` may replace the features. `query_path` and `gallery_path` are optional, and let
    members be listed in different orders. Images with the label -1 are dropped, as in Market-1501.
    Loading never runs code.

    Args:
        path: The file.

    Example:
        >>> features = fastvehicle.load_features("a.npz")
        >>> features.query.features.shape, len(features.gallery)
        ((30, 16), 120)
    """
    return read_features(Path(path))


def read_features(path: Path, require_labels: bool = True) -> FeatureSet:
    """Like `load_features`. With `require_labels` False, the test labels are optional."""
    metadata: dict[str, Any] = {}
    if is_torch_file(path):
        check_file_type(path, FEATURES_ROLE, [FEATURE_FILE, TORCH_FILE])
        arrays = _read_torch_file(path)
    else:
        check_file_type(path, FEATURES_ROLE, [FEATURE_FILE])
        if path.suffix.lower() == ".mat":
            arrays = _read_mat_file(path)
        else:
            arrays, metadata = read_arrays(path)
    return _build_feature_set(arrays, {"name": path.stem, **metadata}, str(path), require_labels)


def parse_feature_mapping(
    content: Mapping[str, Any], name: str, require_labels: bool = True
) -> FeatureSet:
    """Build a feature set from a mapping with a feature file's keys. `name` is the default name."""
    arrays, metadata = split_metadata(dict(content), name)
    provided_name = arrays.get("name")
    if isinstance(provided_name, str):
        name = provided_name
        metadata["name"] = name
    return _build_feature_set(arrays, {"name": name, **metadata}, name, require_labels)


def save_features(features: FeatureSet, path: PathLike) -> None:
    """Write a feature set as an .npz file that `load_features` reads."""
    arrays: dict[str, Any] = {}
    splits = {"val": features.gallery} if features.on == "val" else features.splits
    for role, split in splits.items():
        columns = {"label": split.labels, "cam": split.cameras, "path": split.paths, **split.extras}
        columns["f"] = split.features if features.distances is None else None
        for suffix, values in columns.items():
            if values is not None and suffix != ROW_COLUMN:
                arrays[f"{role}_{suffix}"] = values
    if features.distances is not None:
        arrays["distances"] = get_matrix_rows(features, slice(None))
    write_arrays(path, arrays, encode_metadata(features))


def encode_metadata(features: FeatureSet) -> dict[str, Any]:
    """Return the `meta` entry of a feature file."""
    return {
        "name": features.name,
        "dataset": features.dataset,
        "protocol": features.protocol,
        "metric": features.metric,
        "root": features.root,
        "parameters": features.parameters,
        "ms_per_image": features.ms_per_image,
        "recipe": features.recipe,
        "seed": features.seed,
        "classes": features.classes,
        "digest": features.digest,
        "precision": features.precision,
        "seen": features.seen.to_dict(),
        "trained_vehicles": features.trained_vehicles,
        "on": features.on,
    }


def apply_metadata(features: FeatureSet, metadata: Mapping[str, Any]) -> FeatureSet:
    """Invert `encode_metadata`. A missing or null key gets its default."""
    stored = {key: value for key, value in metadata.items() if value is not None}
    return replace(
        features,
        name=stored.get("name", "features"),
        dataset=stored.get("dataset", "features"),
        protocol=stored.get("protocol", CROSS_CAMERA),
        metric=stored.get("metric"),
        root=stored.get("root", ""),
        parameters=stored.get("parameters", 0),
        ms_per_image=stored.get("ms_per_image", math.nan),
        recipe=stored.get("recipe", ""),
        seed=stored.get("seed"),
        classes=stored.get("classes", {}),
        digest=stored.get("digest", ""),
        precision=stored.get("precision", ""),
        seen=TrainingImageHashes.from_dict(stored.get("seen", {})),
        trained_vehicles=stored.get("trained_vehicles", ()),
        on=stored.get("on", "test"),
    )


def _read_torch_file(path: Path) -> dict[str, Any]:
    from fastvehicle.modeling.weights import read_checkpoint

    try:
        content = read_checkpoint(path)
    except UserError as error:
        raise UserError(f"{error} A feature file is a dict with {REQUIRED_KEYS_HINT}.") from None
    has_weights = any(
        key in ("model", "state_dict") or str(key).endswith(".weight") for key in content
    )
    has_features = any(str(key).startswith(("query", "val_f")) for key in content)
    if has_weights and not has_features:
        raise UserError(f"{path} holds weights. Give them as CONFIG.yml:{path}.")
    return content


def _read_mat_file(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat

    try:
        content = loadmat(str(path))
    except NotImplementedError:
        raise UserError(f"{path} is a MATLAB 7.3 file. Save it again with -v7.") from None
    except Exception as error:  # SciPy raises arbitrary exception types for a corrupt file.
        raise UserError(f"Cannot read {path} as a .mat file: {error}.") from None
    arrays: dict[str, Any] = {}
    for name, values in content.items():
        if isinstance(values, np.ndarray):
            if values.dtype == object:  # A cell array of strings.
                values = np.array(["".join(map(str, np.ravel(cell))) for cell in values.ravel()])
            # MATLAB pads the rows of a character matrix with spaces.
            arrays[name] = np.char.rstrip(values) if values.dtype.kind == "U" else values
    return arrays


def _build_feature_set(
    content: Mapping[str, Any], metadata: Mapping[str, Any], source: str, require_labels: bool
) -> FeatureSet:
    """Build a feature set from arrays or tensors under a feature file's keys, avoiding copies.

    `metadata` has keys of `encode_metadata`. `source` names the input in error messages.
    """
    provided_keys = [str(key) for key in content]
    arrays = {
        key: _convert_to_array(content[key], f"{source}: {key}")
        for key in provided_keys
        if key in _SPLIT_KEYS or key == "distances"
    }
    is_val_only = "val_f" in arrays and all(key.startswith("val") for key in arrays)
    roles = [] if is_val_only else list(_TEST_ROLES)
    if "val_f" in arrays:
        roles.append("val")
    _check_keys(source, provided_keys, roles, require_labels)

    matrix = arrays.get("distances")
    if matrix is not None:
        _check_matrix_shape(source, matrix, arrays)
        for role, image_count in zip(_TEST_ROLES, matrix.shape):
            arrays[f"{role}_f"] = np.empty((image_count, 0), np.float32)
            arrays[f"{role}_{ROW_COLUMN}"] = np.arange(image_count)
        roles = list(_TEST_ROLES)
    splits = {role: _build_split(source, arrays, role) for role in roles}
    if is_val_only:
        splits = dict.fromkeys(_TEST_ROLES, splits["val"])
        metadata = {**metadata, "on": "val"}
    features = FeatureSet(
        splits["query"], splits["gallery"], splits.get("val"), source=source, distances=matrix
    )
    features = apply_metadata(features, metadata)
    if features.protocol not in PROTOCOLS:
        raise UserError(f"{source} names the unknown protocol {features.protocol!r}.")
    return normalize_label_columns(features)


def _convert_to_array(values: Any, location: str) -> np.ndarray:
    """Convert `values` to NumPy. Tensors are detected by duck typing, to avoid importing torch."""
    try:
        if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
            return np.stack([_convert_to_array(value, location) for value in values])
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            # NumPy has no bfloat16 or float8.
            if values.is_floating_point() and values.element_size() < 4:
                values = values.float()
            return values.numpy()
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{location} is not one dense array. Concatenate its batches.") from None


def _check_keys(source: str, keys: list[str], roles: list[str], require_labels: bool) -> None:
    """Raise UserError if `keys` conflict, or lack one that the splits `roles` need."""
    has_matrix = "distances" in keys
    if has_matrix and "query_f" in keys:
        raise UserError(f"{source} has both distances and query_f. Keep the one to be scored.")
    required_keys = []
    if not has_matrix:
        required_keys += [f"{role}_f" for role in roles]
    required_keys += [f"{role}_label" for role in roles if require_labels or role == "val"]
    missing_keys = [repr(key) for key in required_keys if key not in keys]
    if missing_keys:
        raise UserError(
            f"{source} has no {format_truncated_list(missing_keys, 4)}. "
            f"It holds: {format_truncated_list(keys, 12) or 'nothing'}. "
            f"It needs: {REQUIRED_KEYS_HINT}."
        )
    # Cameras under another name would silently change the protocol.
    camera_keys = [key for key in keys if "cam" in key.lower()]
    for role in roles:
        if camera_keys and f"{role}_cam" not in keys:
            raise UserError(
                f"{source} has {format_truncated_list(camera_keys)} but no {role}_cam. "
                "Add or rename it."
            )


def _check_numeric_2d(location: str, values: np.ndarray, layout: str) -> None:
    if values.ndim != 2 or values.dtype.kind not in "fiub" or not values.size:
        raise UserError(
            f"{location} must be numbers with {layout}, not {values.dtype} of shape {values.shape}."
        )


def _check_matrix_shape(source: str, matrix: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
    layout = "a row for each query and a column for each gallery image"
    _check_numeric_2d(f"{source}: distances", matrix, layout)
    image_counts = []
    for role, axis_length in zip(_TEST_ROLES, matrix.shape):
        labels = arrays.get(f"{role}_label")
        image_counts.append(axis_length if labels is None else labels.size)
    expected_shape = tuple(image_counts)
    if expected_shape != matrix.shape:
        hint = " Transpose it." if expected_shape == matrix.shape[::-1] else ""
        raise UserError(
            f"{source}: distances has shape {matrix.shape}, but the labels require "
            f"{expected_shape}: {layout}.{hint}"
        )


def _build_split(source: str, arrays: Mapping[str, np.ndarray], role: str) -> Split:
    features = arrays[f"{role}_f"]
    if f"{role}_{ROW_COLUMN}" not in arrays:
        _check_numeric_2d(f"{source}: {role}_f", features, "one row per image")
    empty_column = np.full(len(features), "")
    labels = arrays.get(f"{role}_label", empty_column)
    cameras = arrays.get(f"{role}_cam", empty_column)
    extras = {
        name: arrays[f"{role}_{name}"]
        for name in (*EXTRA_COLUMNS, ROW_COLUMN)
        if f"{role}_{name}" in arrays
    }
    return Split(features, labels, cameras, arrays.get(f"{role}_path"), extras)


def normalize_label_columns(features: FeatureSet) -> FeatureSet:
    """Return `features` with 1-D integer or text columns, one spelling per label, and no junk.

    Splits that are already normalized are reused without a copy.
    """
    splits = {
        role: _drop_junk_images(_convert_columns(f"{features.source}: {role}", split))
        for role, split in features.splits.items()
    }
    splits = _normalize_column(splits, "labels")
    splits = _normalize_column(splits, "cameras")
    return features.with_splits(splits)


def _convert_columns(location: str, split: Split) -> Split:
    """Validate and convert the columns of `split`. `location` prefixes error messages."""
    for name, convert in (("track", _convert_tracks), ("time", _convert_times)):
        values = split.extras.get(name)
        if values is None:
            continue
        column_location = f"{location}_{name}"
        column = convert(column_location, _flatten_column(column_location, values, len(split)))
        if column is not values:
            split = replace(split, extras={**split.extras, name: column})
    for name, values in split.extras.items():
        if values.shape[:1] != (len(split),):
            raise UserError(
                f"{location}_{name} does not have one row per image: it has shape {values.shape}, "
                f"but there are {len(split)} features."
            )
    for name, suffix in _COLUMN_SUFFIXES.items():
        values = getattr(split, name)
        if values is None:
            continue
        column = _convert_labels(f"{location}_{suffix}", values, len(split))
        if column is not values:
            split = replace(split, **{name: column})  # type: ignore[arg-type]
    return split


def _flatten_column(location: str, values: np.ndarray, row_count: int) -> np.ndarray:
    """Reshape a row or column vector to (row_count,)."""
    values = np.asarray(values)
    if values.shape == (row_count,):
        return values
    if values.size != row_count or max(values.shape, default=1) != row_count:
        raise UserError(f"{location} has shape {values.shape}, but there are {row_count} features.")
    return values.reshape(row_count)


def _convert_tracks(location: str, values: np.ndarray) -> np.ndarray:
    """Convert tracks to text. The numbers -1 (trackers) and NaN (pandas) mean no track."""
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), -1, values)
    column = _convert_labels(location, values, len(values))
    if column.dtype.kind == "U":
        return column
    return np.where(column == -1, "", column.astype(str))


def _convert_times(location: str, values: np.ndarray) -> np.ndarray:
    """Convert times to float64 seconds."""
    if values.dtype.kind == "M":
        return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if values.dtype.kind in "fiu" and not np.isinf(values).any():
        return values.astype(np.float64, copy=False)
    if values.dtype.kind == "S":
        values = values.astype(str)
    try:
        return parse_times(str(value) if _is_present(value) else "" for value in values.tolist())
    except UserError as error:
        raise UserError(f"{location}: {error}") from None


def _convert_labels(location: str, values: np.ndarray, row_count: int) -> np.ndarray:
    """Convert a column to (row_count,) int64 or text."""
    values = _flatten_column(location, values, row_count)
    # pandas stores text as objects, with None or NaN for a missing value. "T" is StringDType.
    if values.dtype.kind in "OT":
        values = np.array([value if _is_present(value) else "" for value in values.tolist()])
    if values.dtype.kind == "U":
        return values
    if values.dtype.kind == "S":
        return np.char.decode(values, errors="replace")
    is_integral = values.dtype.kind in "iub"
    if values.dtype.kind == "f":
        is_integral = bool((np.isfinite(values) & (values == values.round())).all())
    if not is_integral:
        raise UserError(f"{location} must hold integers or strings, got {values.dtype}.")
    return values.astype(np.int64, copy=False)


def _is_present(value: object) -> bool:
    """Return whether `value` is neither None nor NaN."""
    return value is not None and value == value


def _drop_junk_images(split: Split) -> Split:
    labels = list(set(split.labels.tolist()))
    junk_spellings = find_junk_labels(map(str, labels))
    junk_labels = [label for label in labels if str(label) in junk_spellings]
    if not junk_labels:
        return split
    if len(junk_labels) == len(labels):
        # Toolboxes label every image as junk if a test set's identities are withheld.
        return replace(split, labels=np.full(len(split), ""))
    if split.paths is None:
        # Ranked lists identify images without paths by their input rows.
        split = replace(split, extras={ROW_COLUMN: np.arange(len(split)), **split.extras})
    return split.take(np.flatnonzero(~np.isin(split.labels, junk_labels)))


def _normalize_column(splits: Mapping[str, Split], column_name: str) -> dict[str, Split]:
    """Apply `normalize_spellings` to one column, across all of `splits`."""
    normalized_splits = dict(splits)
    columns = [getattr(split, column_name) for split in splits.values()]
    if all(column.dtype.kind != "U" for column in columns):
        return normalized_splits
    values = [value for column in columns for value in column.astype(str).tolist()]
    normalized_values = normalize_spellings(column_name, values)
    if normalized_values is values:
        return normalized_splits
    start = 0
    for role, split in splits.items():
        column = np.array(normalized_values[start : start + len(split)])
        normalized_splits[role] = replace(split, **{column_name: column})  # type: ignore[arg-type]
        start += len(split)
    return normalized_splits
