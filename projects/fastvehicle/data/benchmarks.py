"""Readers for VeRi-776, VehicleID, VERI-Wild and AI City's CityFlow-ReID, as they are distributed.

Both releases of VERI-Wild are supported, and CityFlow-ReID's releases of 2019 and 2021.
"""

import re
from pathlib import Path

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.data.dataset import (
    CROSS_CAMERA,
    NO_CAMERAS,
    TEN_DRAWS,
    Dataset,
    ImageTable,
    sample_gallery_mask,
    split_by_vehicle,
)
from fastvehicle.data.image_folder import VERI_NAME
from fastvehicle.data.labels import find_junk_labels, has_cameras
from fastvehicle.data.list_files import (
    attach_tracks,
    find_dataset_directory,
    find_list_file,
    list_image_names,
    read_xml_labels,
)
from fastvehicle.utils.errors import DatasetError, format_truncated_list
from fastvehicle.utils.tables import FIELD_GAP, read_list

VERI_COLORS = (
    "yellow",
    "orange",
    "green",
    "gray",
    "red",
    "blue",
    "white",
    "golden",
    "brown",
    "black",
)
VERI_TYPES = ("sedan", "suv", "van", "hatchback", "mpv", "pickup", "bus", "truck", "estate")
_VERI_FRAME = re.compile(r"_0*(\d{1,15})_")

VEHICLEID_COLORS = ("black", "blue", "gray", "red", "silver", "white", "yellow")

# Patterns for VERI-Wild's list files.
_IMAGE_STEM = r"(\d+[/\\]\d+)(?:\.jpg)?"
_SEPARATOR = r"""["']? *[;,\t|] *["']?"""
_TEXT = r"""[^;,\t|\n"]*"""
_BRAND = rf'(?:"[^"\n]*|{_TEXT})'  # Quoted if it contains a separator.
# A spreadsheet may have rewritten the time in an ambiguous format, which is read as unknown.
_TIME = rf"(?:(20\d\d-\d\d-\d\d \d\d:\d\d:\d\d)|{_TEXT})"
# Image, camera, time, brand, type, color.
_INFO_ROW = _SEPARATOR.join([_IMAGE_STEM, r"0*(\d+)", _TIME, _BRAND, f"({_TEXT})", f"({_TEXT})"])

CITYFLOW = "CityFlow"
CITYFLOW_VAL = "CityFlowVal"
CITYFLOW_VAL_FRACTION = 0.2
_CITYFLOW_DIRECTORY_NAMES = (
    "CityFlow",
    "AIC21_Track2_ReID",
    "AIC20_ReID",
    "aic19-track2-reid",
    "CityFlow-ReID",
)


def read_veri(name: str, root: Path) -> Dataset:
    """List VeRi below `root`, with its colors, types and gallery tracks if their files exist.

    An image's time is the frame number in its name.
    """
    url = "https://github.com/JDAI-CV/VeRidataset"
    directory_names = ("VeRi", "veri", "VeRi_with_plate", "VeRi-776")
    split_directories = ("image_train", "image_query", "image_test")
    directory = find_dataset_directory(root, directory_names, split_directories, url)
    xml_labels = read_xml_labels(directory / "train_label.xml")
    xml_labels |= read_xml_labels(directory / "test_label.xml")
    train, query, gallery = (
        _list_veri_images(directory / split, xml_labels) for split in split_directories
    )
    gallery = attach_tracks(gallery, directory, "test_track_VeRi.txt", "test_track.txt")
    train, query, gallery = map(_remove_junk, (train, query, gallery))
    return Dataset(name, directory, directory, train, query, gallery)


def _list_veri_images(directory: Path, xml_labels: dict[str, dict[str, str]]) -> ImageTable:
    color_names = {str(number): name for number, name in enumerate(VERI_COLORS, 1)}
    type_names = {str(number): name for number, name in enumerate(VERI_TYPES, 1)}
    rows = []
    for name in list_image_names(directory):
        name_match = VERI_NAME.match(name)
        if not name_match:
            raise DatasetError(
                f"{directory / name} is not named like 0123_c004_00012345_0.jpg. Move it."
            )
        identity = str(int(name_match[1]))
        camera = str(int(name_match[2]))
        attributes = xml_labels.get(name, {})
        color = color_names.get(attributes.get("colorID", ""), "")
        vehicle_type = type_names.get(attributes.get("typeID", ""), "")
        frame_match = _VERI_FRAME.match(name, name_match.end())
        time = frame_match[1] if frame_match else ""
        rows.append((f"{directory.name}/{name}", identity, camera, color, vehicle_type, "", time))
    return ImageTable(*map(list, zip(*rows))) if rows else ImageTable.from_paths([])


def _remove_junk(images: ImageTable) -> ImageTable:
    junk_labels = find_junk_labels(images.labels)
    return images.exclude_vehicles(junk_labels) if junk_labels else images


def read_vehicleid(name: str, root: Path) -> Dataset:
    """List VehicleID below `root`, with the test list that `name` selects.

    Query and gallery are the first of the ten draws. Evaluation derives the others from them.
    """
    url = "https://www.pkuml.org/resources/pku-vehicleid.html"
    expected_entries = ("train_test_split", "image", "attribute")
    directory = find_dataset_directory(root, ("VehicleID_V1.0", "vehicleid"), expected_entries, url)
    colors_by_identity = {}
    color_file = directory / "attribute" / "color_attr.txt"
    if color_file.exists():
        color_names = {str(number): color for number, color in enumerate(VEHICLEID_COLORS)}
        labels, color_numbers = read_list(color_file, rf"0*(\d+){FIELD_GAP}(\d+)", "5678 3")
        colors_by_identity = {
            label: color_names.get(number, "") for label, number in zip(labels, color_numbers)
        }

    def read_split(file_name: str) -> ImageTable:
        path = find_list_file(directory / "train_test_split", file_name)
        stems, labels = read_list(path, rf"(\d+)(?:\.jpg)?{FIELD_GAP}0*(\d+)", "0001234 5678")
        # Spreadsheets drop the leading zeros.
        paths = [f"image/{stem.zfill(7)}.jpg" for stem in stems]
        colors = [colors_by_identity.get(label, "") for label in labels]
        return ImageTable.from_paths(paths, labels=labels, colors=colors)

    test = read_split(f"test_list_{BENCHMARKS[name].size}.txt")
    test = test.take(sorted(range(len(test)), key=test.paths.__getitem__))
    gallery_mask = sample_gallery_mask(test.labels, 0)
    query = test.filter(~gallery_mask)
    gallery = test.filter(gallery_mask)
    train = read_split("train_list.txt")
    return Dataset(name, directory, directory, train, query, gallery, protocol=TEN_DRAWS)


def read_veriwild(name: str, root: Path) -> Dataset:
    """List VERI-Wild below `root`, with the test list that `name` selects."""
    url = "https://github.com/PKU-IMRE/VERI-Wild"
    directory_names = ("VERI-Wild", "veriwild", "VERI_Wild")
    directory = find_dataset_directory(root, directory_names, ("train_test_split", "images"), url)
    list_directory = directory / "train_test_split"
    size = BENCHMARKS[name].size
    info_file = find_list_file(list_directory, "vehicle_info.txt")
    example = "00012/000345;57;2018-03-01 08:00:00;Brand;SUV;white"
    info_stems, cameras, times, types, colors = read_list(info_file, _INFO_ROW, example)
    rows_by_stem = dict(zip(_replace_backslashes(info_stems), range(len(info_stems))))

    def read_split(*file_names: str) -> ImageTable:
        path = find_list_file(list_directory, *file_names)
        # The new release appends a zero-based label and the camera. The identity is the directory.
        row_pattern = rf"{_IMAGE_STEM}(?:{FIELD_GAP}\d+{FIELD_GAP}\d+)?"
        (stems,) = read_list(path, row_pattern, "00012/000345")
        stems = _replace_backslashes(stems)
        try:
            rows = [rows_by_stem[stem] for stem in stems]
        except KeyError as error:
            raise DatasetError(
                f"{path} lists {error.args[0]}, which is missing from {info_file.name}."
            ) from None

        def select_rows(column: list[str]) -> list[str]:
            return [column[row] or "" for row in rows]

        return ImageTable(
            paths=[f"images/{stem}.jpg" for stem in stems],
            labels=[stem.partition("/")[0] for stem in stems],
            cameras=select_rows(cameras),
            colors=_normalize_class_names(select_rows(colors)),
            types=_normalize_class_names(select_rows(types)),
            times=select_rows(times),
        )

    train = read_split("train_list_start0.txt", "train_list.txt")
    query = read_split(f"test_{size}_id_query.txt", f"test_{size}_query.txt")
    gallery = read_split(f"test_{size}_id.txt", f"test_{size}.txt")
    return Dataset(name, directory, directory, train, query, gallery)


def _replace_backslashes(stems: list[str]) -> list[str]:
    return [stem.replace("\\", "/") for stem in stems] if "\\" in stems[0] else stems


def _normalize_class_names(names: list[str]) -> list[str]:
    normalized = {name: name.strip(" '").lower() for name in set(names)}
    return [normalized[name] for name in names]


def read_cityflow(name: str, root: Path) -> Dataset:
    """List CityFlow-ReID below `root`. Queries and gallery are in the order of their numbers.

    The test identities are not published, so a fixed fraction of the training identities is held
    out. They are the validation split of CITYFLOW, and the test split of CITYFLOW_VAL.
    """
    url = "https://www.aicitychallenge.org"
    expected_entries = ("image_train", "image_query", "image_test", "train_label.xml")
    directory = find_dataset_directory(root, _CITYFLOW_DIRECTORY_NAMES, expected_entries, url)
    label_file = find_list_file(directory, "train_label.xml")
    labeled = _list_cityflow_images(directory, "train")
    unlabeled_paths = labeled.filter(not identity for identity in labeled.labels).paths
    if unlabeled_paths:
        raise DatasetError(
            f"{label_file} has no vehicleID for {format_truncated_list(unlabeled_paths)}. "
            "Unpack it again."
        )
    labeled = attach_tracks(labeled, directory, "train_track.txt")
    train, held_out = split_by_vehicle(labeled, CITYFLOW_VAL_FRACTION)
    counts = f"{len(held_out.identities)} of its {len(labeled.identities)} training identities"
    if name == CITYFLOW_VAL:
        description = f"CityFlow's test identities are secret, so {counts} are held out and scored."
        return Dataset(
            name, directory, directory, train, held_out, held_out, description=description
        )
    query = _list_cityflow_images(directory, "query")
    gallery = attach_tracks(_list_cityflow_images(directory, "test"), directory, "test_track.txt")
    description = (
        f"CityFlow's test identities are secret, and {counts} are held out for validation."
    )
    return Dataset(
        name=name,
        source=directory,
        root=directory,
        train=train,
        query=query,
        gallery=gallery,
        val=held_out,
        protocol=CROSS_CAMERA if has_cameras(gallery.cameras) else NO_CAMERAS,
        is_auto_val=True,
        description=description,
    )


def _list_cityflow_images(directory: Path, split: str) -> ImageTable:
    image_directory = directory / f"image_{split}"
    names = list_image_names(image_directory)
    xml_labels = read_xml_labels(directory / f"{split}_label.xml")
    missing = sorted(xml_labels.keys() - set(names))
    if missing:
        raise DatasetError(
            f"{image_directory} is missing {format_truncated_list(missing)}. "
            "Unpack the complete dataset."
        )
    attributes = [xml_labels.get(name, {}) for name in names]
    return ImageTable.from_paths(
        [f"image_{split}/{name}" for name in names],
        labels=[item.get("vehicleID", "") if split == "train" else "" for item in attributes],
        cameras=[item.get("cameraID", "") for item in attributes],
    )
