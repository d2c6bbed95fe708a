"""Load custom data: a manifest (a table with one row per image), or a directory of images."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fastvehicle.data.dataset import Dataset, ImageTable
from fastvehicle.data.image_folder import read_image_directory, scan_directory, split_layout
from fastvehicle.data.labels import find_junk_labels, has_time_zone, parse_time, replace_labels
from fastvehicle.data.splitting import SPLITS, UnsplitDataset
from fastvehicle.utils.errors import (
    DATASET_ROLE,
    TEXT_FILE,
    DatasetError,
    UserError,
    check_file_type,
    format_suggestion,
    format_truncated_list,
)
from fastvehicle.utils.io import PathLike, write_text
from fastvehicle.utils.logging import logger
from fastvehicle.utils.tables import MISSING_VALUES, Table, format_csv_rows, read_table

# The canonical names of the columns in `ImageTable.all_columns`.
HEADER = ("path", "id", "camera", "color", "type", "track", "time")
# These are separate columns, not aliases, because `id` next to another may be the row number.
_IDENTITY_COLUMNS = ("id", "identity", "vehicle_id", "car_id", "pid", "vid")
_FLAG_COLUMNS = ("is_query", "is_gallery")
COLUMNS = {
    "path": ("image", "file", "filename", "filepath", "image_path", "img_path", "image_name"),
    **dict.fromkeys((*_IDENTITY_COLUMNS, "label", *_FLAG_COLUMNS), ()),
    "camera": ("cam", "camera_id", "camid"),
    "split": ("subset", "set", "partition"),
    "color": ("colour",),
    "type": ("vehicle_type",),
    "track": ("track_id", "tracklet", "tracklet_id"),
    "time": ("timestamp",),
    "confidence": (),
}
_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
    **dict.fromkeys(MISSING_VALUES),
}
# Maps (is_query, is_gallery) to the split.
_SPLITS_BY_FLAGS = {(True, True): "test", (True, False): "query", (False, True): "gallery"}


def load_manifest(source: PathLike, quiet: bool = False) -> Dataset:
    """Load a manifest or an image directory. If it has no splits, hold out half of its vehicles.

    Logs a warning for skipped files, unless `quiet` is set by a caller that reports them itself.
    """
    unsplit = _read_source(Path(source), quiet)
    if unsplit.ambiguity_message:
        raise DatasetError(unsplit.ambiguity_message)
    return replace(unsplit.to_dataset("Manifest"), source=split_layout(Path(source))[0])


def list_source_images(source: PathLike) -> tuple[Path, ImageTable, list[str]]:
    """Return the root, all images, and each image's split, for callers that need no labels.

    Junk images are included. No image has an identity if the layout of a directory is ambiguous.
    """
    unsplit = _read_source(Path(source))
    if unsplit.ambiguity_message:
        logger.warning(f"No identities are read. {unsplit.ambiguity_message}")
    return unsplit.root, unsplit.images.normalize_labels(), unsplit.splits


def save_manifest(dataset: Dataset, path: Path) -> None:
    """Write the splits of `dataset`, with absolute paths, to a file that `load_manifest` reads."""
    images = ImageTable.concatenate(dataset.splits.values())
    columns = dict(zip(HEADER, [dataset.get_files(images), *images.all_columns[1:]]))
    for name in ("track", "time"):
        if not any(columns[name]):
            del columns[name]
    columns["split"] = [name for name, table in dataset.splits.items() for _ in table.paths]
    write_text(path, format_csv_rows([list(columns), *zip(*columns.values())]))


def check_output_is_not_manifest(output_path: PathLike) -> None:
    """Raise DatasetError if `output_path` is a manifest, which may contain manual corrections."""
    try:
        table = read_table(output_path, {**COLUMNS, "rank": ()}, required=["path"])
    except UserError:
        return
    if "rank" not in table.columns:  # Ranked lists also have a path column.
        raise DatasetError(
            f"{output_path} is a manifest, which would be overwritten. Choose another output path."
        )


def find_manifest(directory: PathLike) -> Path | None:
    """Return the path of manifest.csv, in any letter case, in `directory`, or None."""
    with suppress(OSError):
        names = [name for name in os.listdir(directory) if name.lower() == "manifest.csv"]
        return Path(directory, max(names)) if names else None
    return None


def _read_source(source: Path, quiet: bool = False) -> UnsplitDataset:
    """Read a manifest, a directory that contains one, or a directory with an optional layout."""
    source, layout = split_layout(source)
    if not os.path.exists(source):
        raise DatasetError(
            f"{source} does not exist. Expected a manifest (CSV) or a directory of images."
        )
    if not (layout or source.is_dir()):
        return read_manifest(source)
    manifest = None if layout else find_manifest(source)
    if manifest:
        unsplit = read_manifest(manifest)
        manifest_files = {os.path.join(unsplit.root, path) for path in unsplit.images.paths}
        unlisted = [
            path
            for path in scan_directory(source).images
            if os.path.join(unsplit.root, path) not in manifest_files
        ]
        reason = f"Images skipped because {manifest.name} does not list them"
        unsplit = replace(unsplit, skipped={reason: unlisted} if unlisted else {})
    else:
        unsplit = read_image_directory(source, layout)
    if not quiet:
        for reason, paths in unsplit.skipped.items():
            logger.warning(f"{source}: {reason} ({len(paths)}): {format_truncated_list(paths)}.")
    return unsplit


def read_manifest(source: Path) -> UnsplitDataset:
    """Read and validate the rows of the manifest `source`, preserving their order."""
    check_file_type(source, DATASET_ROLE, [TEXT_FILE])
    table = read_table(source, COLUMNS, required=["path"])
    paths = [
        posixpath.normpath(path.replace("\\", "/")) if path else ""
        for path in table.get_column("path")
    ]
    identity_column = _find_identity_column(source, table)
    flag_columns = [name for name in _FLAG_COLUMNS if any(table.columns.get(name, ()))]
    splits = _read_splits(source, table)
    if flag_columns:
        splits = _apply_flag_columns(source, table, splits, flag_columns)
    _check_paths(source, table, paths, splits)
    images = ImageTable(
        paths=paths,
        labels=table.get_column(identity_column),
        cameras=table.get_column("camera"),
        colors=[label.lower() for label in table.get_column("color")],
        types=[label.lower() for label in table.get_column("type")],
        tracks=_read_tracks(table),
        times=_read_times(source, table),
    )
    contents = _describe_columns(images, identity_column, flag_columns)
    description = f"{source} is read as a table with {contents}."
    if identity_column and any(table.get_column("confidence")):
        description += (
            " It has a confidence, as `link` writes one. If its identities are model-labelled, scores "
            "on it measure agreement with that model, and not accuracy."
        )
    return UnsplitDataset(source, source.absolute().parent, images, splits, description)


def _describe_columns(images: ImageTable, identity_column: str, flag_columns: list[str]) -> str:
    """Return a phrase such as "cameras, tracks and no identities"."""
    phrases = []
    if identity_column:
        phrases.append(f"identities from the column {identity_column!r}")
    phrases += [name for name in ("cameras", "tracks", "times") if any(getattr(images, name))]
    if flag_columns:
        phrases.append(f"test images marked by {' and '.join(flag_columns)}")
    if not identity_column:
        phrases.append("no identities")
    if not any(images.cameras):
        phrases.append("no cameras")
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def _find_identity_column(source: Path, table: Table) -> str:
    """Return the name of the identity column, or "". The generic `label` is only a fallback."""
    candidates = [
        name for name in (*_IDENTITY_COLUMNS, "label") if any(table.columns.get(name, ()))
    ]
    if not candidates:
        return ""
    labels = table.get_column(candidates[0])
    for other_name in candidates[1:]:
        if other_name == "label":
            continue
        other_labels = table.get_column(other_name)
        pair_count = len(set(zip(labels, other_labels)))
        if not len(set(labels)) == len(set(other_labels)) == pair_count:
            raise DatasetError(
                f"{source} is ambiguous: columns {candidates[0]!r} and {other_name!r} could both "
                "be the identity, and they group the images differently. Rename the one that is not."
            )
    return candidates[0]


def _read_splits(source: Path, table: Table) -> list[str]:
    """Return each row's canonical split name. All are "" if the column is absent or empty."""
    cells = table.get_column("split")
    splits = [SPLITS.get(cell.lower(), "") for cell in cells]
    if any(cells) and not all(splits):
        row = splits.index("")
        message = (
            f"{source}, line {table.lines[row]}: the split {cells[row]!r} is not one of train, val, "
            f"query, gallery and test.{format_suggestion(cells[row], SPLITS)}"
        )
        if not cells[row]:
            message += " Give every row a split, such as train."
        raise DatasetError(message)
    return splits


def _read_tracks(table: Table) -> list[str]:
    """Return the track column, with "" for a tracker's -1 and a data frame's missing values."""
    tracks = table.get_column("track")
    placeholders = find_junk_labels(tracks)
    placeholders |= {name for name in set(tracks) if name.lower() in MISSING_VALUES}
    return replace_labels(tracks, dict.fromkeys(placeholders - {""}, ""))


def _read_times(source: Path, table: Table) -> list[str]:
    """Return the validated time column, or [] if it has no digit, as with "day" and "night"."""
    cells = table.get_column("time")
    if not any(re.search(r"\d", cell) for cell in set(cells)):
        return []
    times = ["" if cell.lower() in MISSING_VALUES else cell for cell in cells]
    time_with_zone = ""
    time_without_zone = ""
    for time in dict.fromkeys(times):
        try:
            parse_time(time)
        except UserError as error:
            line_number = table.lines[times.index(time)]
            raise DatasetError(
                f"{source}, line {line_number}: {error} Or rename the column."
            ) from None
        has_zone = has_time_zone(time)
        if has_zone:
            time_with_zone = time
        elif has_zone is not None:
            time_without_zone = time
    if time_with_zone and time_without_zone:
        line_number = table.lines[times.index(time_without_zone)]
        raise DatasetError(
            f"{source}, line {line_number}: {time_without_zone} names no time zone, and "
            f"{time_with_zone} does. Give every time a zone, or none."
        )
    return times


def _apply_flag_columns(
    source: Path, table: Table, splits: list[str], flag_columns: list[str]
) -> list[str]:
    """Return `splits` as refined by the columns `is_query` and `is_gallery`.

    Such tables often call their test split `validation`, so the flags override `val` unless another
    row is in a test split.
    """
    has_test_split = bool({"test", "query", "gallery"} & set(splits))
    fixed_splits = ("train", "val") if has_test_split else ("train",)
    flag_names = " and ".join(flag_columns)
    refined_splits = []
    for line_number, split, *cells in zip(
        table.lines, splits, *map(table.get_column, _FLAG_COLUMNS)
    ):
        try:
            is_query = _BOOLEAN_VALUES[cells[0].lower()]
            is_gallery = _BOOLEAN_VALUES[cells[1].lower()]
        except KeyError as error:
            raise DatasetError(
                f"{source}, line {line_number}: {flag_names} must be true, false or empty, "
                f"not {error.args[0]!r}."
            ) from None
        is_flagged = is_query or is_gallery
        # With a single flag column, False selects the other half of the test split.
        if len(flag_columns) == 1 and False in (is_query, is_gallery):
            is_query = is_query is None
            is_gallery = is_gallery is None
        flag_split = _SPLITS_BY_FLAGS.get((bool(is_query), bool(is_gallery)))
        if (split == "train" and is_flagged) or (split == "test" and not flag_split and any(cells)):
            raise DatasetError(
                f"{source}, line {line_number}: the split {split!r} contradicts {flag_names}. "
                "Correct one of them."
            )
        refined_splits.append(split if split in fixed_splits else flag_split or split or "train")
    return refined_splits


def _check_paths(source: Path, table: Table, paths: list[str], splits: list[str]) -> None:
    """Raise DatasetError for an empty path, or a duplicate that is not a query-gallery pair."""
    rows_by_path: dict[str, int] = {}
    for row, (line_number, path, split) in enumerate(zip(table.lines, paths, splits)):
        if not path:
            raise DatasetError(f"{source}, line {line_number}: the path is empty.")
        previous_row = rows_by_path.get(path)
        if previous_row is not None and {splits[previous_row], split} != {"query", "gallery"}:
            raise DatasetError(
                f"{source}, line {line_number}: {path} is already on line "
                f"{table.lines[previous_row]}. Only a query may be listed again, for the gallery."
            )
        rows_by_path[path] = row
