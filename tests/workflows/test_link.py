"""`link`, from a manifest to the files that it writes."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fastvehicle
from fastvehicle.data.manifest import load_manifest
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.tables import format_csv_rows
from tests.ranking.vehicles import generate_vehicle_split

IMAGES = replace(
    generate_vehicle_split([2] * 20 + [1] * 8, noise=0.3, nuisance=0),
    paths=np.array([f"{index}.jpg" for index in range(48)]),
)
COMMAND = ("link", "f.npz", "--data", "data/m.csv", "-o", "out/linked.csv")


def write_manifest(**columns):
    columns = {"path": IMAGES.paths, "camera": IMAGES.cameras, **columns}
    Path("data/m.csv").write_text(format_csv_rows([list(columns), *zip(*columns.values())]))


def read_linked_rows():
    return list(csv.DictReader(Path("out/linked.csv").read_text().splitlines()))


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    write_manifest()
    shuffled = IMAGES.take(np.random.default_rng(0).permutation(48))
    save_features(FeatureSet(shuffled, shuffled), "f.npz")


def test_link_preserves_row_order_and_writes_identities(cli):
    assert cli(*COMMAND) == "48 images are 28 model-labelled vehicles, 8 of them seen once.\n"
    assert [row["id"] for row in read_linked_rows()] == [
        f"v{label + 1:02}" for label in IMAGES.labels
    ]


def test_link_output_resolves_images_from_another_directory(cli):
    cli(*COMMAND)
    dataset = load_manifest("out/linked.csv")
    image_files = {Path(file).resolve() for file in dataset.get_files(dataset.images)}
    assert image_files == {Path("data", path).resolve() for path in IMAGES.paths}


def test_link_output_is_described_as_model_labelled(cli):
    cli(*COMMAND)
    assert "model-labelled" in load_manifest("out/linked.csv").description
    assert "model-labelled" not in load_manifest("data/m.csv").description


def test_link_scores_and_preserves_input_identities_without_using_them(cli):
    write_manifest(id=np.minimum(IMAGES.labels, 26))  # Two singletons get the same identity.
    summary = json.loads(cli(*COMMAND, "--json"))
    assert (summary["precision"], summary["recall"]) == (100, pytest.approx(100 * 20 / 21))
    assert [(row["id"], row["given_id"]) for row in read_linked_rows()[-2:]] == [
        ("v27", "26"),
        ("v28", "26"),
    ]


def test_link_excludes_trained_identities_from_scores(gmbff_run, manifest):
    summary = fastvehicle.link(gmbff_run, manifest).to_dict()
    assert (summary["trained_vehicles"], summary["scored_vehicles"]) == (16, 15)


def test_link_separates_tracks_with_overlapping_times(cli):
    write_manifest(camera=["a"] * 48, track=range(48), time=[0, 0, *range(2, 48)])
    cli(*COMMAND)
    ids = [row["id"] for row in read_linked_rows()]
    assert ids[0] != ids[1] and ids[2] == ids[3]


def test_link_overwrites_output_unless_edited(cli):
    cli(*COMMAND)
    cli(*COMMAND)
    corrected = Path("out/linked.csv").read_text().replace("v01", "v99", 1)
    Path("out/linked.csv").write_text(corrected)
    assert "may hold corrections" in cli(*COMMAND, fails=True)
    assert Path("out/linked.csv").read_text() == corrected


def test_link_does_not_overwrite_input(cli):
    assert "data/m.csv exists" in cli(*COMMAND[:-1], "data/m.csv", fails=True)


def test_link_page_sorts_by_ascending_confidence(cli):
    cli(*COMMAND)
    page_vehicles = re.findall(r"Vehicle (v\d+)", Path("out/linked.html").read_text())
    confidences = {row["id"]: float(row["confidence"]) for row in read_linked_rows()}
    page_confidences = [confidences[vehicle] for vehicle in page_vehicles]
    assert len(page_vehicles) == 20
    assert page_confidences == sorted(page_confidences)


def test_link_page_escapes_camera_names(cli):
    write_manifest(camera=[f"<script>{camera}" for camera in IMAGES.cameras])
    cli(*COMMAND)
    page = Path("out/linked.html").read_text()
    assert "&lt;script&gt;1" in page and "<script" not in page


def test_link_rejects_features_of_other_images():
    subset = IMAGES.take(np.arange(30))
    with pytest.raises(UserError, match="features of 30 images, but there are 48"):
        fastvehicle.link(FeatureSet(subset, subset), "data/m.csv")


def test_link_rejects_unordered_features_without_paths():
    shuffled = replace(IMAGES.take(np.random.default_rng(0).permutation(48)), paths=None)
    with pytest.raises(UserError, match="not in the manifest's order"):
        fastvehicle.link(FeatureSet(shuffled, shuffled), "data/m.csv")
