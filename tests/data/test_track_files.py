"""The benchmarks' tracks and times, and CityFlow, whose test identities are secret."""

import pytest

from fastvehicle import UserError
from fastvehicle.data.catalog import load_named_dataset
from fastvehicle.data.checks import validate_test_split
from fastvehicle.data.dataset import encode_tracks
from fastvehicle.workflows.data import check
from tests import layouts

IMAGE_A = "0009_c001_00000100_0.jpg"
IMAGE_B = "0009_c001_00000105_0.jpg"
IMAGE_C = "0010_c001_00000700_1.jpg"


@pytest.fixture
def veri_directory(tmp_path):
    for split, names in {
        "train": ["0001_c001_00000000_0.jpg"],
        "query": [IMAGE_A],
        "test": [IMAGE_A, IMAGE_B, IMAGE_C],
    }.items():
        directory = tmp_path / "VeRi" / f"image_{split}"
        directory.mkdir(parents=True)
        for name in names:
            (directory / name).touch()
    return tmp_path / "VeRi"


@pytest.fixture(scope="module", params=["aic19-track2-reid", "AIC21_Track2_ReID"])
def cityflow_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("aicity") / request.param
    layouts.write_cityflow(directory, new_release="21" in request.param)
    return directory


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("test_track.txt", f"{IMAGE_A} {IMAGE_B} \r\n{IMAGE_C} \r\n"),
        ("test_track.txt", f'Test tracks\n\n"{IMAGE_A.upper()}",{IMAGE_B}\n{IMAGE_C},\n'),
        ("test_track.txt", f"{IMAGE_A} {IMAGE_B}"),
        ("test_track_VeRi.txt", f"0009_c001_t1 {IMAGE_A} {IMAGE_B}\n0010_c001_t7 {IMAGE_C}\n"),
        ("test_track_VeRi.txt", f"same {IMAGE_A} {IMAGE_B}\nsame {IMAGE_C}\n"),
    ],
)
def test_read_veri_attaches_gallery_tracks(veri_directory, file, text):
    (veri_directory / file).write_text(text)
    gallery = load_named_dataset("VeRi", veri_directory).gallery
    assert encode_tracks(gallery.cameras, gallery.tracks).tolist() == [0, 0, 1]


def test_read_veri_uses_frame_numbers_as_times(veri_directory):
    dataset = load_named_dataset("VeRi", veri_directory)
    assert dataset.train.times + dataset.gallery.times == ["0", "100", "105", "700"]


def test_read_veriwild_reads_times(benchmarks):
    assert set(load_named_dataset("SmallVeRiWild", benchmarks).query.times) == {
        "2018-03-01 08:00:00"
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{IMAGE_A}\n{IMAGE_B} other.jpg", "line 2: the split has no image named other.jpg"),
        (f"{IMAGE_A} {IMAGE_C}", "line 1: one track has the identities 10, 9"),
        (f"{IMAGE_A} {IMAGE_B}\n{IMAGE_B}", "line 2: .* also in the track on line 1"),
        ("1 2 3", "names no images"),
    ],
)
def test_check_names_cause_of_invalid_track_file(veri_directory, text, message):
    (veri_directory / "test_track.txt").write_text(text)
    with pytest.raises(UserError, match=f"test_track.txt.*{message}"):
        check("VeRi", veri_directory, quick=True)


def test_check_accepts_both_cityflow_releases(cityflow_directory):
    report = check("CityFlow", cityflow_directory.parent)
    assert report["val"] == {"images": 12, "ids": 3, "cameras": 2, "tracks": 6}
    camera_count = 2 if "21" in cityflow_directory.name else 0
    assert report["gallery"] == {"images": 16, "ids": 0, "cameras": camera_count, "tracks": 8}
    assert report["problems"] == check("CityFlowVal", cityflow_directory.parent)["problems"] == []


def test_read_cityflow_orders_gallery_by_image_number(cityflow_directory):
    paths = load_named_dataset("CityFlow", cityflow_directory).gallery.paths
    assert paths == [f"image_test/{number:06d}.jpg" for number in range(1, 17)]


def test_read_cityflow_val_tests_on_validation_split(cityflow_directory):
    cityflow = load_named_dataset("CityFlow", cityflow_directory)
    cityflow_val = load_named_dataset("CityFlowVal", cityflow_directory)
    assert (cityflow_val.train, cityflow_val.gallery) == (cityflow.train, cityflow.val)
    assert not cityflow_val.train.identities & cityflow_val.gallery.identities


def test_validate_test_split_suggests_cityflow_val(cityflow_directory):
    with pytest.raises(UserError, match="Score CityFlowVal"):
        validate_test_split(load_named_dataset("CityFlow", cityflow_directory))
