"""Locate a benchmark's directory, list files and images, and read its XML labels and track files."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from fastvehicle.data.dataset import ImageTable
from fastvehicle.utils.errors import DatasetError, format_truncated_list
from fastvehicle.utils.image import is_image_name
from fastvehicle.utils.io import read_text
from fastvehicle.utils.tables import iterate_lines, split_fields

_TRACK_FILE_ADVICE = "Correct the file, or move it elsewhere to load the dataset without tracks."


def find_dataset_directory(
    root: Path, directory_names: Sequence[str], expected_entries: Sequence[str], download_url: str
) -> Path:
    """Return the absolute path of a child or grandchild of `root`, or `root`, that is the dataset.

    It has one of `directory_names` in any letter case, and contains `expected_entries[0]`. The other
    entries and `download_url` appear only in the error message.
    """
    lowercase_names = [name.lower() for name in directory_names]
    marker = expected_entries[0]

    def list_matching_children(parent: Path) -> list[Path]:
        children = sorted(parent.iterdir()) if parent.is_dir() else []
        return [child for child in children if child.name.lower() in lowercase_names]

    children = list_matching_children(root)
    grandchildren = [path for child in children for path in list_matching_children(child)]
    for directory in children + grandchildren:
        if (directory / marker).exists():
            return directory.absolute()
    if root.absolute().name.lower() in lowercase_names and (root / marker).exists():
        return root.absolute()
    name, *alternative_names = directory_names
    entries = ", ".join(expected_entries)
    raise DatasetError(
        f"{name} is not in {root.absolute()}. Expected {root / name}/{{{entries}}} (the "
        f"directory may also be named {' or '.join(alternative_names)}). Set DATASETS.ROOT or "
        f"$FASTREID_DATASETS. The dataset is available on request: {download_url}"
    )


def find_list_file(directory: Path, *file_names: str) -> Path:
    """Return the path of the first of `file_names` that exists in `directory`."""
    for name in file_names:
        if (directory / name).is_file():
            return directory / name
    raise DatasetError(
        f"{directory} has no {' or '.join(file_names)}. Unpack the dataset's lists into it."
    )


def list_image_names(directory: Path) -> list[str]:
    """Return the sorted names of the images in one of a benchmark's directories."""
    if not directory.is_dir():
        raise DatasetError(f"{directory} is missing. Unpack the complete dataset.")
    return sorted(filter(is_image_name, os.listdir(directory)))


def read_xml_labels(path: Path) -> dict[str, dict[str, str]]:
    """Map image names to their attributes in a VeRi-style label file. Returns {} if it is absent."""
    if not path.exists():
        return {}
    # ElementTree rejects the declared gb2312. Every value is ASCII, so any superset decodes it.
    text = re.sub(r"\A[^<]*(<\?xml[^>]*>)?", "", path.read_text(encoding="latin-1"))
    try:
        items = ElementTree.fromstring(text).iter("Item")
    except ElementTree.ParseError as error:
        raise DatasetError(f"{path} is not readable XML: {error}. Unpack it again.") from None
    return {item.get("imageName", ""): item.attrib for item in items}


def attach_tracks(images: ImageTable, directory: Path, *file_names: str) -> ImageTable:
    """Return `images` with the tracks from the first of `file_names` that exists in `directory`.

    Each line of a VeRi or CityFlow track file names the images of one track. An image that the file
    does not list is in no track.
    """
    path = next((directory / name for name in file_names if (directory / name).is_file()), None)
    if path is None:
        return images
    rows_by_name = {_normalize_file_name(name): row for row, name in enumerate(images.paths)}
    tracks = [""] * len(images)
    line_numbers_by_row: dict[int, int] = {}
    for line_number, track, image_names in _read_track_file(path):
        location = f"{path}, line {line_number}"
        unknown = [name for name in image_names if _normalize_file_name(name) not in rows_by_name]
        if unknown:
            raise DatasetError(
                f"{location}: the split has no image named {format_truncated_list(unknown)}. "
                f"{_TRACK_FILE_ADVICE}"
            )
        rows = [rows_by_name[_normalize_file_name(name)] for name in image_names]
        identities = sorted({images.labels[row] for row in rows} - {""})
        if len(identities) > 1:
            raise DatasetError(
                f"{location}: one track has the identities {format_truncated_list(identities)}. "
                f"{_TRACK_FILE_ADVICE}"
            )
        for name, row in zip(image_names, rows):
            first_line_number = line_numbers_by_row.setdefault(row, line_number)
            if first_line_number != line_number:
                raise DatasetError(
                    f"{location}: {name} is also in the track on line {first_line_number}. "
                    f"{_TRACK_FILE_ADVICE}"
                )
            tracks[row] = track
    return replace(images, tracks=tracks)


def _normalize_file_name(path: str) -> str:
    return posixpath.basename(path.replace("\\", "/")).lower()


def _read_track_file(path: Path) -> list[tuple[int, str, list[str]]]:
    """Return each track's line number, name and image names. Leading title lines are skipped."""
    tracks: list[tuple[int, str, list[str]]] = []
    used_names = set()
    split = path.name.partition("_")[0]
    for line_number, line in iterate_lines(read_text(path)):
        fields = split_fields(line)
        if any(map(is_image_name, fields)) or (tracks and len(fields) > 1):
            name = "" if is_image_name(fields[0]) else fields.pop(0)
            # Two lines are two tracks, even if they have the same name.
            if not name or name in used_names:
                name = f"{name or split}_{line_number}"
            used_names.add(name)
            tracks.append((line_number, name, fields))
    if not tracks:
        raise DatasetError(
            f"{path} names no images. Each line must list the images of one track. "
            f"{_TRACK_FILE_ADVICE}"
        )
    return tracks
