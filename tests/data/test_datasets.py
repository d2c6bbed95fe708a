import itertools
import json
import shutil

import pytest

from fastvehicle import UserError
from fastvehicle.data.catalog import load_named_dataset
from fastvehicle.data.dataset import TEN_DRAWS
from tests import layouts


def test_read_veri_takes_labels_from_file_names(benchmarks):
    dataset = load_named_dataset("VeRi", benchmarks)
    assert [len(dataset.train), len(dataset.query), len(dataset.gallery)] == [32, 10, 20]
    assert dataset.train.paths == sorted(dataset.train.paths) and len(dataset.train.identities) == 8
    assert dataset.train.colors[:2] == ["", "orange"]  # The XML lacks the first image.
    assert dataset.train.types[1::4] == ["sedan", "suv", "van", ""] * 2


def test_read_vehicleid_samples_one_gallery_image_per_identity_deterministically(benchmarks):
    dataset = load_named_dataset("SmallVehicleID", benchmarks)
    assert (
        dataset == load_named_dataset("SmallVehicleID", benchmarks)
        and dataset.protocol == TEN_DRAWS
    )
    assert dataset.gallery.labels == ["20", "21", "22", "23", "24"] and len(dataset.query) == 12
    assert dataset.train.colors[0] == "silver"


def test_read_veriwild_reads_both_releases_identically(benchmarks, tmp_path):
    layouts.write_veriwild(tmp_path / "VERI-Wild", new_release=False)
    old, new = (load_named_dataset("SmallVeRiWild", root) for root in (tmp_path, benchmarks))
    assert old.splits == new.splits
    assert [column[0] for column in old.train.columns] == [
        "images/00001/000010.jpg",
        "00001",
        "0",
        "white",
        "sedan",
    ]


@pytest.mark.parametrize(
    ("name", "file", "original_separator"),
    [
        ("SmallVehicleID", "VehicleID_V1.0/train_test_split/test_list_800.txt", " "),
        ("SmallVeRiWild", "VERI-Wild/train_test_split/test_3000_id.txt", " "),
        ("SmallVeRiWild", "VERI-Wild/train_test_split/vehicle_info.txt", ";"),
    ],
)
def test_load_named_dataset_accepts_reformatted_list_files(
    name, file, original_separator, benchmarks, tmp_path
):
    directory = file.partition("/")[0]
    shutil.copytree(
        benchmarks / directory, tmp_path / directory, ignore=shutil.ignore_patterns("*.jpg")
    )
    expected = load_named_dataset(name, tmp_path)
    lines = (tmp_path / file).read_text().splitlines()
    transforms = (
        lambda rows: rows,
        lambda rows: ["Test list", "", *rows],
        lambda rows: [*rows[:2], "", *rows[2:], " "],
        lambda rows: map(str.upper, rows),
    )
    for transform, separator, line_ending, encoding in itertools.product(
        transforms, (original_separator, ",", "\t"), ("\n", "\r\n"), ("utf-8", "utf-8-sig")
    ):
        (tmp_path / file).write_bytes(
            line_ending.join(transform(lines))
            .replace(original_separator, separator)
            .encode(encoding)
        )
        assert load_named_dataset(name, tmp_path) == expected
    (tmp_path / file).write_text("\n".join([*lines[:2], "12 oops", *lines[2:]]))
    with pytest.raises(UserError, match="line 3"):
        load_named_dataset(name, tmp_path)


def test_load_named_dataset_loads_other_fastreid_datasets(tmp_path):
    for split, name in (
        ("bounding_box_train", "0002_c1s1_1"),
        ("query", "0003_c1s1_1"),
        ("bounding_box_test", "0003_c2s1_1"),
    ):
        directory = tmp_path / "Market-1501-v15.09.15" / split
        directory.mkdir(parents=True)
        (directory / f"{name}.jpg").touch()
    dataset = load_named_dataset("Market1501", tmp_path)
    assert (dataset.query.labels, dataset.gallery.cameras, len(dataset.train)) == (["3"], ["1"], 1)


def test_check_reports_counts_with_official_sizes(cli, benchmarks):
    report = json.loads(cli("check", "VeRi", "--root", benchmarks, "--json"))
    assert report["train"] == {"images": 32, "ids": 8, "cameras": 4, "official": 37_778}
    assert {issue["kind"] for issue in report["problems"]} == {"count"}


def test_check_reports_each_issue_type(cli, manifest, tmp_path):
    shutil.copytree(manifest.parent, tmp_path, dirs_exist_ok=True)
    images = sorted((tmp_path / "images").iterdir())
    images[0].unlink()
    images[1].write_text("not an image")
    shutil.copy(images[2], images[-1])
    text = manifest.read_text().replace("v0020,cam1", "v0003,cam1")
    (tmp_path / "manifest.csv").write_text(text)
    report = json.loads(cli("check", tmp_path, "--json", fails=True))
    items = {issue["kind"]: issue["items"] for issue in report["problems"]}
    assert items == {
        "missing": [str(images[0])],
        "unreadable": [str(images[1])],
        "duplicate": [f"{images[2]} = {images[-1]}"],
        "identity-overlap": ["v0003"],
        "unmatched": ["images/synthetic_0020_cam1.jpg"],
    }
