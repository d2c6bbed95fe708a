import csv
import io
import itertools

import pytest

from fastvehicle import UserError
from fastvehicle.data.dataset import NO_CAMERAS
from fastvehicle.data.manifest import load_manifest, save_manifest

ROWS = [
    ["path", "id", "camera", "split", "color"],
    ["a [1]/车, 1.jpg", "007", "north", "train", "red"],
    ["a [1]/2.jpg", "7", "south", "train", ""],
    ["b/3.jpg", "NA", "north", "test", "blue"],
    ["b/4.jpg", "NA", "south", "test", "blue"],
    ["b/5.jpg", "", "south", "gallery", ""],
]
FLAGS = ("True,False", "TRUE,TRUE", "False,True")
VARIANTS = {
    "unchanged": lambda rows: rows,
    "capitals": lambda rows: [
        [cell.upper() for cell in rows[0]],
        *([*row[:3], row[3].title(), row[4].upper()] for row in rows[1:]),
    ],
    "a title": lambda rows: [["Vehicles, by camera"], [], *rows],
    "empty rows": lambda rows: [rows[0], [""] * 5, *rows[1:3], [], *rows[3:], [""] * 5],
    "padding": lambda rows: [[f" {cell} " for cell in row] for row in rows],
    "more columns": lambda rows: [[str(n or ""), *row[::-1], ""] for n, row in enumerate(rows)],
    "backslashes": lambda rows: [[row[0].replace("/", "\\"), *row[1:]] for row in rows],
}


def write_csv(path, rows, separator=",", line_ending="\n", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def test_load_manifest_keeps_text_labels_and_unlabeled_distractors(tmp_path):
    dataset = load_manifest(write_csv(tmp_path / "m.csv", ROWS))
    assert dataset.train.labels == ["007", "7"]
    assert (dataset.query.labels, dataset.gallery.labels) == (["NA", "NA"], ["NA", "NA", ""])


@pytest.mark.parametrize("variant", VARIANTS)
def test_load_manifest_accepts_reformatted_file(variant, tmp_path):
    expected = load_manifest(write_csv(tmp_path / "m.csv", ROWS))
    for csv_format in itertools.product(",;\t|", ("\n", "\r\n", "\r"), ("utf-8", "utf-8-sig")):
        assert (
            load_manifest(write_csv(tmp_path / "m.csv", VARIANTS[variant](ROWS), *csv_format))
            == expected
        ), csv_format


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"a.jpg,1\n", "no header"),
        (b"path,id\n", "no rows"),
        ("path,id\né.jpg,1".encode("cp1252"), "Save it again as UTF-8"),
        ("path,id\na.jpg,1".encode("utf-16-le"), "Save it again as UTF-8"),
        (b"path,id,split\na.jpg,1,trian\n", "line 2.*Did you mean train"),
        (b"path,id\na,b.jpg,1\n", "line 2.*Quote"),
        (b"path,id\na.jpg,1\n./a.jpg,2\n", "line 3.*already on line 2"),
        (b"path,id,ID\na.jpg,1,2\n", "could both be"),
        (b"id,image,vehicle_id\n1,a.jpg,7\n2,b.jpg,7", "ambiguous.*'id' and 'vehicle_id'"),
        (b"path,is_query\na.jpg,maybe", "line 2.*not 'maybe'"),
        (b"path,split,is_query\na.jpg,train,1", "line 2.*contradicts"),
        (b'path,id\na.jpg,"1\nb.jpg,2\n', "quot"),
    ],
)
def test_load_manifest_error_names_cause(text, cause, tmp_path):
    (tmp_path / "m.csv").write_bytes(text)
    with pytest.raises(UserError, match=f"m.csv.*{cause}"):
        load_manifest(tmp_path / "m.csv")


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_save_manifest_round_trips_auto_split_of_directory(tmp_path):
    touch_files(tmp_path / "cars", *(f"car {n}/{shot}.JPG" for n in range(6) for shot in "ab"))
    touch_files(
        tmp_path / "cars",
        "car 0/._a.JPG",
        "car 0/Thumbs.db",
        "__MACOSX/car 0/a.JPG",
        ".cache/a.jpg",
    )
    dataset = load_manifest(tmp_path / "cars")
    assert (len(dataset.train), len(dataset.gallery), dataset.protocol) == (6, 6, NO_CAMERAS)
    assert not dataset.train.identities & dataset.gallery.identities
    save_manifest(dataset, tmp_path / "split.csv")
    reloaded = load_manifest(tmp_path / "split.csv")
    assert (
        reloaded.get_files(reloaded.query) == dataset.get_files(dataset.query)
        and reloaded.train.labels == dataset.train.labels
    )


def test_load_manifest_reads_split_directories_with_veri_names(tmp_path):
    touch_files(
        tmp_path, "train/0001_c001_1.jpg", "query/0002_c001_1.jpg", "gallery/0002_c002_1.jpg"
    )
    dataset = load_manifest(tmp_path)
    assert (dataset.train.labels, dataset.query.cameras, dataset.gallery.cameras) == (
        ["0001"],
        ["1"],
        ["2"],
    )


def load_lines(directory, *lines):
    (directory / "m.csv").write_text("\n".join(lines))
    return load_manifest(directory / "m.csv")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("id,image,vehicle_id", ["7,a.jpg,x", "7,b.jpg,x"]),
        ("id,image,label", ["7,a.jpg,suv", "7,b.jpg,van"]),
        ("id,image,Vehicle ID", [",a.jpg,7", ",b.jpg,7"]),
        ("Label,image", ["7,a.jpg", "7,b.jpg"]),
    ],
)
def test_load_manifest_detects_identity_column(header, rows, tmp_path):
    assert load_lines(tmp_path, header, *rows).images.labels == ["7", "7"]


@pytest.mark.parametrize(
    "rows",
    [
        ["split,is_query,is_gallery", "train,,", *(f"validation,{flags}" for flags in FLAGS)],
        ["is_query,is_gallery", "0,0", "1.0,0.0", "yes,yes", ",1"],
    ],
)
def test_load_manifest_applies_query_and_gallery_flags(rows, tmp_path):
    prefixes = ["label,path", "1,a.jpg", "2,b.jpg", "2,c.jpg", "2,d.jpg"]
    dataset = load_lines(tmp_path, *map(",".join, zip(prefixes, rows)))
    paths = [images.paths for images in dataset.splits.values()]
    assert paths == [["a.jpg"], [], ["b.jpg", "c.jpg"], ["c.jpg", "d.jpg"]]


@pytest.mark.parametrize(
    ("first", "second"), [("AB 1", "AB\xa01"), ("12", "\uff112"), ("7", "7.0")]
)
def test_load_manifest_normalizes_label_and_camera_spellings(first, second, tmp_path):
    rows = [f"a.jpg,{first},{first}", f"b.jpg,{second},{second}", "c.jpg,x,x"]
    images = load_lines(tmp_path, "path,id,camera", *rows).images
    assert images.labels == images.cameras == [first, first, "x"]


def test_load_manifest_splits_test_by_single_flag(tmp_path):
    rows = ["a.jpg,1,train,False", "b.jpg,2,test,True", "c.jpg,2,test,False"]
    dataset = load_lines(tmp_path, "path,id,split,is_query", *rows)
    assert [images.paths for images in dataset.splits.values()] == [
        ["a.jpg"],
        [],
        ["b.jpg"],
        ["c.jpg"],
    ]


@pytest.mark.parametrize("name", ["manifest.csv", "Manifest.CSV"])
def test_load_manifest_prefers_manifest_in_directory_and_reports_unlisted_images(name, tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg", "more/c.jpg")
    (tmp_path / name).write_text("path,id\na.jpg,1\nb.jpg,2")
    dataset = load_manifest(tmp_path)
    assert dataset.images.labels == ["1", "2"]
    assert list(dataset.skipped.values()) == [["more/c.jpg"]]
