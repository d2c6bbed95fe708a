"""Interactions of partial labels, tracks, linking, ranking and fine-tuning."""

import csv
from operator import itemgetter

import pytest

import fastvehicle
from fastvehicle import UserError
from fastvehicle.config.loading import load_config
from fastvehicle.data.manifest import load_manifest
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.runs.directory import RunDirectory
from tests.support import build_tiny_overrides, train_single, train_tiny_run


def write_manifest(manifest, file, **columns):
    """Write a manifest of the synthetic images. Each of `columns` maps a source row to a cell."""
    cells = []
    for row in csv.DictReader(manifest.read_text().splitlines()):
        cells.append(
            [manifest.parent / row["path"], *(get_cell(row) for get_cell in columns.values())]
        )
    with open(file, "w", newline="") as stream:
        csv.writer(stream).writerows([["path", *columns], *cells])
    return file


def test_link_reports_trained_identities_with_tracks(gmbff_run, manifest, tmp_path):
    columns = {
        "id": itemgetter("id"),
        "camera": itemgetter("camera"),
        "track": lambda row: f"t{row['id']}",
    }
    linked = fastvehicle.link(gmbff_run, write_manifest(manifest, tmp_path / "m.csv", **columns))
    assert linked.trained == load_manifest(manifest).train.identities


def test_data_module_holds_out_only_labeled_identities(manifest, tmp_path):
    partial_manifest = write_manifest(
        manifest, tmp_path / "m.csv", id=lambda row: row["id"] if row["id"] < "v0010" else ""
    )
    cfg = load_config(
        "unlabelled_custom.yml",
        build_tiny_overrides(tmp_path, partial_manifest, "DATASETS.VAL_FRACTION", 0.3),
    )
    dataset = DataModule(cfg)["Manifest"]
    assert (len(dataset.train), len(dataset.val), dataset.val.labels.count("")) == (84, 9, 0)


def test_load_manifest_propagates_identity_within_track(manifest, tmp_path):
    columns = {
        "id": lambda row: row["id"] if row["camera"] == "cam1" else "",
        "track": itemgetter("id"),
    }
    images = load_manifest(write_manifest(manifest, tmp_path / "m.csv", **columns)).images
    assert images.labels == images.tracks


@pytest.mark.parametrize("command", [["rank", "a.npz"], ["leaderboard", "more.csv"]])
def test_cli_output_does_not_overwrite_manifest(command, workspace, cli):
    assert "is a manifest" in cli(*command, "-o", "cars.csv", fails=True)
    cli(*command, "-o", "results.csv")
    cli(*command, "-o", "results.csv")


def test_fine_tuning_error_suggests_empty_tests_if_all_identities_are_trained(manifest, tmp_path):
    file = write_manifest(
        manifest, tmp_path / "m.csv", id=itemgetter("id"), camera=itemgetter("camera")
    )
    train_tiny_run("unlabelled_custom.yml", tmp_path / "first", file)
    with pytest.raises(UserError, match=r"DATASETS\.TESTS \[\]"):
        train_tiny_run(
            "strong_custom.yml", tmp_path / "next", file, "MODEL.WEIGHTS", tmp_path / "first"
        )


def test_travel_times_without_times_fail_before_training(manifest, tmp_path):
    with pytest.raises(UserError, match="has no times"):
        train_single(tmp_path, manifest, "TEST.TRAVEL_TIMES", True)
    assert not RunDirectory(tmp_path).has_weights


def test_travel_times_improve_map_and_get_separate_leaderboard_table(manifest, tmp_path):
    columns = {name: itemgetter(name) for name in ("id", "camera", "split")}
    columns["time"] = lambda row: 100 * int(row["id"][1:]) + 7 * int(row["camera"][3:])
    file = write_manifest(manifest, tmp_path / "m.csv", **columns)
    (row,) = train_single(tmp_path / "run", file, "TEST.TRAVEL_TIMES", True).rows
    assert row["mAP"] > row.unrefined_scores["mAP"] + 10
    assert "with travel times" in str(fastvehicle.leaderboard(tmp_path / "run"))
