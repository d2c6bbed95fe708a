import json
import os
import re
import unicodedata

import pytest

from fastvehicle import UserError
from fastvehicle.data.checks import find_metadata_issues, validate_dataset, validate_test_split
from fastvehicle.data.dataset import CROSS_CAMERA
from fastvehicle.data.manifest import list_source_images, load_manifest

LOCATIONS = ("north", "south", "gate")
PLATES = [f"{letters} {n}" for letters in ("CAM", "KLM", "XYZ", "BCD") for n in (17, 42)]


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def fill_template(template, vehicle, camera_index):
    """Fill in {v} (vehicle), {c} (camera), {n} (image number), {location} and {plate}."""
    return template.format(
        v=vehicle,
        c=camera_index,
        location=LOCATIONS[camera_index],
        plate=PLATES[vehicle],
        n=3 * vehicle + camera_index,
    )


def create_tree(directory, template, vehicles=range(8)):
    return touch_files(
        directory,
        *(
            fill_template(template, vehicle, camera_index)
            for vehicle in vehicles
            for camera_index in range(3)
        ),
    )


def load_labels(source):
    images = load_manifest(source).images
    return set(zip(images.paths, images.labels, images.cameras))


def build_expected_labels(*templates):
    return {
        tuple(fill_template(template, vehicle, camera_index) for template in templates)
        for vehicle in range(8)
        for camera_index in range(3)
    }


@pytest.mark.parametrize(
    ("path", "identity", "camera"),
    [
        # Layouts that the first release also read.
        ("car{v}/{c}.png", "car{v}", ""),
        ("car{v}/cam{c}.jpg", "car{v}", ""),
        ("{plate}/{c}.jpg", "{plate}", ""),
        ("c{v}/{c}.jpg", "c{v}", ""),
        ("track{v}/{c}.jpg", "track{v}", ""),
        ("{v}/day{c}/0.jpg", "{v}", ""),
        ("{plate}/2024-03-0{c}/0.jpg", "{plate}", ""),
        ("{plate}/track{n}/0.jpg", "{plate}", ""),
        ("{plate}/images/{c}.jpg", "{plate}", ""),
        ("car{v}/x{n}/0.jpg", "car{v}", ""),
        ("000{v}_c00{c}_0.jpg", "000{v}", "{c}"),
        ("{plate}/000{v}_c00{c}_0.jpg", "{plate}", "{c}"),
        ("car{v}/000{c}_c00{c}.jpg", "car{v}", "{c}"),
        ("{v}/{location}/000{v}_c00{c}_0.jpg", "{v}", "{c}"),
        ("{plate}/{n}_c00{c}.jpg", "{plate}", "{c}"),
        ("{plate}/20240301_c00{c}.jpg", "{plate}", "{c}"),
        ("{plate}/{plate}/{c}.jpg", "{plate}", ""),
        ("{plate}/2024031{c}/0.jpg", "{plate}", ""),
        # Layouts that it did not read.
        ("images/{n}.jpg", "", ""),
        ("cam{c}_{location}/{plate}/0.jpg", "{plate}", "cam{c}_{location}"),
        ("images/000{v}_c00{c}_0.jpg", "000{v}", "{c}"),
        ("export/images/000{v}_c00{c}_0.jpg", "000{v}", "{c}"),
        ("{location}/000{v}_c00{c}_0.jpg", "000{v}", "{c}"),
        ("cam{c}/000{v}_c00{c}_0.jpg", "000{v}", "{c}"),
        ("images/{plate}/{c}.jpg", "{plate}", ""),
        ("cam{c}/car{v}/0.jpg", "car{v}", "cam{c}"),
        ("car{v}/cam{c}/0.jpg", "car{v}", "cam{c}"),
        ("Camera {c}/{plate}/0.jpg", "{plate}", "Camera {c}"),
        ("data/{v}/cam_{location}/0.jpg", "{v}", "cam_{location}"),
        ("{v}/{location}_camera/day{c}/0.jpg", "{v}", "{location}_camera"),
        ("cam{c}/{c}_{v}.jpg", "", "cam{c}"),
    ],
)
def test_load_manifest_infers_unambiguous_layout(path, identity, camera, tmp_path):
    assert load_labels(create_tree(tmp_path, path)) == build_expected_labels(path, identity, camera)


@pytest.mark.parametrize(
    ("path", "layout", "identity", "camera"),
    [
        ("{location}/car{v}/0.jpg", "{camera}/{id}", "car{v}", "{location}"),
        ("car{v}/{location}/0.jpg", "{id}/{camera}", "car{v}", "{location}"),
        ("{v}/{c}/0.jpg", "{id}", "{v}", ""),
        ("c00{c}/000{v}/0.jpg", "{camera}/{id}", "000{v}", "c00{c}"),
        ("day{c}/{plate}/0.jpg", "{any}/{id}", "{plate}", ""),
        ("cam{c}/track{v}/0.jpg", "{camera}/{id}", "track{v}", "cam{c}"),
        ("{location}/cam{c}/car{v}/0.jpg", "{any}/{camera}/{id}", "car{v}", "cam{c}"),
        ("car{v}_cam{c}/0.jpg", "{id}", "car{v}_cam{c}", ""),
        ("2024-03-0{c}/{v}.jpg", "{camera}", "", "2024-03-0{c}"),
        ("x{n}/000{v}_c00{c}.jpg", "{id}_c{camera}", "000{v}", "{c}"),
    ],
)
def test_load_manifest_rejects_ambiguous_layout_and_suggests_valid_one(
    path, layout, identity, camera, tmp_path
):
    choice = create_tree(tmp_path, path) / layout
    with pytest.raises(UserError, match=f'ambiguous.*"{re.escape(str(choice))}"'):
        load_manifest(tmp_path)
    assert load_labels(choice) == build_expected_labels(path, identity, camera)


def test_list_source_images_omits_identities_for_ambiguous_layout(tmp_path, capsys):
    root, images, _ = list_source_images(create_tree(tmp_path, "{location}/car{v}/0.jpg"))
    assert (root, images.labels) == (tmp_path, [""] * 24) and "ambiguous" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["{vehicle}", "{id}/{id}", "{any}/{any}/{id}"])
def test_load_manifest_rejects_invalid_layout(layout, tmp_path):
    with pytest.raises(UserError, match=r"not a valid layout|No image.*has an identity"):
        load_manifest(create_tree(tmp_path, "car{v}/{c}.jpg") / layout)


def test_load_manifest_assigns_extra_subdirectory_to_its_vehicle(tmp_path):
    touch_files(create_tree(tmp_path, "{plate}/{c}.jpg"), "KLM 17/more/0.jpg", "XYZ 42/old/0.jpg")
    assert load_manifest(tmp_path).images.identities == set(PLATES)


def test_load_manifest_names_outlier_among_veri_style_names(tmp_path):
    with pytest.raises(UserError, match=r"preview\.jpg is not named like"):
        load_manifest(touch_files(create_tree(tmp_path, "000{v}_c00{c}.jpg"), "preview.jpg"))


def test_load_manifest_auto_split_matches_first_release(tmp_path):
    dataset = load_manifest(create_tree(tmp_path, "car{v}/cam{c}.jpg"))
    assert dataset.gallery.paths == [
        f"car{vehicle}/cam{camera_index}.jpg"
        for vehicle in (1, 2, 4, 5)
        for camera_index in range(3)
    ]


@pytest.mark.parametrize("wrapper", ["", "Market-1501/"])
@pytest.mark.parametrize(
    "directories",
    [
        ("bounding_box_train", "query", "bounding_box_test"),
        ("image_train", "image_query", "image_gallery"),
        ("image_train", "image_query", "image_test"),
        ("Train/images", "test/query", "test/gallery"),
        ("train_images", "probe", "gallery_set"),
    ],
)
def test_load_manifest_recognizes_common_split_directory_names(directories, wrapper, tmp_path):
    names = ("0001_c1s1_0.jpg", "0002_c1s1_0.jpg", "0002_c2s1_0.jpg", "-1_c2s1_0.jpg")
    paths = [
        f"{wrapper}{directory}/{name}"
        for directory, name in zip((*directories, directories[2]), names)
    ]
    dataset = load_manifest(touch_files(tmp_path, *paths))
    assert (dataset.train.labels, dataset.query.labels) == (["0001"], ["0002"])
    assert (dataset.gallery.paths, dataset.protocol) == ([paths[2]], CROSS_CAMERA)


def test_load_manifest_reports_market1501_gt_bbox_as_skipped(tmp_path):
    touch_files(tmp_path, "bounding_box_train/0001_c1_0.jpg", "gt_bbox/0001_c1_1.jpg")
    assert list(load_manifest(tmp_path).skipped.values()) == [["gt_bbox/0001_c1_1.jpg"]]


def test_load_manifest_rejects_image_outside_split_directories(tmp_path):
    with pytest.raises(UserError, match=r"extra/1\.jpg is in none"):
        load_manifest(touch_files(tmp_path, "train/a/0.jpg", "extra/1.jpg"))


def test_validate_dataset_detects_overlap_across_unicode_forms(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "Škoda") for form in ("NFC", "NFD"))
    touch_files(
        tmp_path, f"train/{composed}/0.jpg", f"test/{decomposed}/1.jpg", f"test/{decomposed}/2.jpg"
    )
    with pytest.raises(UserError, match="Identities in both train and test"):
        validate_dataset(load_manifest(tmp_path))


def test_load_manifest_preserves_single_unicode_form(tmp_path):
    name = unicodedata.normalize("NFD", "Škoda")
    assert load_manifest(touch_files(tmp_path, f"train/{name}/0.jpg")).train.labels == [name]


def test_validate_test_split_rejects_single_vehicle(tmp_path):
    with pytest.raises(UserError, match="only one vehicle"):
        validate_test_split(load_manifest(create_tree(tmp_path, "car{v}/{c}.jpg", range(2))))


def test_check_reports_dataset_description(cli, tmp_path):
    create_tree(tmp_path, "cam{c}/car{v}/0.jpg")
    description = json.loads(cli("check", tmp_path, "--quick", "--json"))["reading"]
    assert description.endswith(
        '{camera}/{id}": cam0/car0/0.jpg has identity car0 and camera cam0.'
    )
    assert description in cli("check", tmp_path, "--quick")


def test_check_lists_skipped_possible_images(cli, tmp_path):
    unsupported_files = ["car0/a.HEIC", "car0/b.jxl", "car1/no suffix"]
    touch_files(
        create_tree(tmp_path, "car{v}/{c}.avif"),
        *unsupported_files,
        "notes.txt",
        "car0/Thumbs.db",
        ".DS_Store",
    )
    (tmp_path / "car9").symlink_to(tmp_path / "car1")
    report = json.loads(cli("check", tmp_path, "--quick", "--json"))
    assert [issue["items"] for issue in report["problems"]] == [unsupported_files, ["car9/"]]


@pytest.mark.parametrize("read", [load_manifest, list_source_images])
def test_scan_directory_reports_unreadable_subdirectory(read, tmp_path, monkeypatch, capsys):
    def scandir(path, original_scandir=os.scandir):  # File permissions do not apply to root.
        if path.endswith("car3"):
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    create_tree(tmp_path, "car{v}/{c}.jpg")
    monkeypatch.setattr(os, "scandir", scandir)
    read(tmp_path)
    assert re.search("permissions.*car3/", capsys.readouterr().err)


def test_load_manifest_explains_directory_of_heic_images(tmp_path):
    with pytest.raises(UserError, match=r"no images.*converted to JPEG.*a\.HEIC"):
        load_manifest(touch_files(tmp_path, "car/a.HEIC"))


def test_load_manifest_rejects_camera_level_deeper_than_images(tmp_path):
    with pytest.raises(UserError, match="as deep as"):
        load_manifest(create_tree(tmp_path, "car{v}/{c}.jpg") / "{id}/{camera}")


def test_load_manifest_reads_dashcam_directories_as_cameras(tmp_path):
    assert load_labels(create_tree(tmp_path, "Dashcam{c}/{v}.jpg")) == build_expected_labels(
        "Dashcam{c}/{v}.jpg", "", "Dashcam{c}"
    )


def test_validate_test_split_reports_queries_without_identities(tmp_path):
    touch_files(create_tree(tmp_path, "gallery/car{v}/{c}.jpg"), "query/a.jpg")
    with pytest.raises(UserError, match="no query with an identity"):
        validate_test_split(load_manifest(tmp_path / "{id}"))


def test_find_metadata_issues_reports_single_training_identity(tmp_path):
    touch_files(create_tree(tmp_path, "test/car{v}/{c}.jpg"), "train/car9/0.jpg")
    assert [issue.code for issue in find_metadata_issues(load_manifest(tmp_path))] == [
        "one-identity"
    ]
