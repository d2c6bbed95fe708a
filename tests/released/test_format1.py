"""Files that release 0.1.0 stored load with the results that it computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastvehicle import UserError, evaluate, load_model, open_index
from fastvehicle.utils.io import compute_digest
from fastvehicle.workflows.train import run

IMAGES = ["photos/v20/1.png", "photos/v23/2.png"]


def assert_embeddings_match(model, expected, tolerance=1e-4):
    actual = load_model(model, precision="float32").embed(IMAGES)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    "model", ["single", "fusion", "fusion/branch_16", "attrdc", "attrdc/dc", "export"]
)
def test_load_model_gives_the_same_embeddings(model, released):
    assert_embeddings_match(model, released["embeddings"][model])


@pytest.mark.parametrize("member", ["single", "fusion", "attrdc", "features.npz"])
def test_evaluate_gives_the_same_scores(member, released):
    assert dict(evaluate(member)) == pytest.approx(released["scores"][member])


def test_leaderboard_gives_the_same_rows(released, cli):
    rows = json.loads(cli("leaderboard", "single", "fusion", "attrdc", "--json"))["rows"]
    for row, expected in zip(rows, released["leaderboard"], strict=True):
        assert row.keys() - expected.keys() == {"precision", "on", "tracks"}
        for key, value in expected.items():
            assert row[key] == (value if key == "intervals" else pytest.approx(value)), key


@pytest.mark.slow
def test_report_draws_stored_results(released, cli):
    cli("report", "fusion", "attrdc", "-o", "report.html", "--plots", "plots")
    plot_names = {file.stem.rpartition("-")[2] for file in Path("plots").iterdir()}
    assert {"cmc", "greedy", "correlation", "confusion_type"} <= plot_names


@pytest.mark.parametrize("model", ["fusion", "export"])
def test_index_accepts_its_model_and_returns_the_same_matches(model, released):
    matches_by_query = open_index(f"{model}_index", load_model(model, precision="float32")).search(
        IMAGES
    )
    for matches, expected in zip(matches_by_query, released["searches"][model], strict=True):
        paths, distances, accepted = zip(*expected)
        assert tuple(match.path.removeprefix("/tmp/format1/") for match in matches) == paths
        assert [match.distance for match in matches] == pytest.approx(distances, abs=1e-3)
        assert tuple(match.accepted for match in matches) == accepted


def test_load_model_rejects_unfinished_run(released):
    with pytest.raises(UserError, match="finish it with --resume"):
        load_model("unfinished")


def test_unfinished_run_resumes_to_the_same_model(released):
    run("unfinished/config.yaml", resume=True)
    assert_embeddings_match("unfinished", released["embeddings"]["resumed"], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single", "fusion", "attrdc"])
def test_resume_rescores_finished_run_and_keeps_its_model(name, released):
    expected = json.loads(Path(name, "results.json").read_text())["rows"]
    rows = run(f"{name}/config.yaml", resume=True).rows
    assert [row.model for row in rows] == [row["model"] for row in expected]
    assert rows[-1]["mAP"] == pytest.approx(expected[-1]["mAP"], abs=0.01)
    assert_embeddings_match(name, released["embeddings"][name])


def test_load_model_rejects_run_without_its_projection(released):
    for name in ("compression.npz", "results.json"):
        Path("fusion", name).unlink()
    with pytest.raises(UserError, match="finish it with --resume"):
        load_model("fusion")


@pytest.mark.parametrize("name", ["single", "fusion"])
def test_evaluate_recognizes_copies_of_training_images(name, released):
    shutil.copytree("photos", "copy")
    Path("all.csv").write_text(
        Path("cars.csv").read_text().replace("photos/", "copy/").replace("train", "test")
    )
    with pytest.raises(UserError, match="trained on"):
        evaluate(name, data="all.csv")


def test_calibrate_excludes_training_vehicles_of_export(released):
    description = json.loads(Path("export/export.json").read_text())
    description["trained_on"] = compute_digest(
        str(Path("photos").resolve())
    )  # The directory has moved.
    Path("export/export.json").write_text(json.dumps(description))
    assert (
        open_index("export_index", "export").calibrate("photos", 0.4).identities
        == released["calibrated_on"]
    )


@pytest.mark.parametrize("model", ["single", "export"])
def test_evaluate_warns_if_training_images_are_missing(model, released, capsys):
    Path("photos").rename("moved")
    evaluate(model, data="moved")
    assert "training images cannot be found" in capsys.readouterr().err


def test_zero_epoch_run_keeps_training_hashes(released):
    run(
        "single/config.yaml",
        ["MODEL.WEIGHTS", "single", "SOLVER.MAX_EPOCH", 0, "OUTPUT_DIR", "new"],
    )
    expected = load_model("single").card.seen
    shutil.rmtree("photos")
    assert expected.trained and load_model("new").card.seen == expected
