"""What commit c43aefc stored opens with the answers that it gave, and is written with its keys."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import fastvehicle
from fastvehicle.workflows.train import run
from tests.released import queries
from tests.support import run_python

# Indexes, results and leaderboards store these digests. Never update one to make a test pass.
MODEL_DIGESTS = {
    "single": "59e7c2d549c6b63c868e",
    "gmbff": "d110eb66eef55addab96",
    "gmbff/branch_8": "bd2d84d8ce96aa274b33",
    "attrdc": "78a6c525639610e49cb3",
    "attrdc/attribute": "75e395936aefaf6d2167",
    "attrdc/dc": "5d120dfef3cd73d7fcc7",
    "timm": "34191fa328a6fe3cb711",
    "unlabelled": "ad91613ecf7891071a4d",
    "export": "aeeb33ee771da8b2e913",
    queries.STOCK_MODEL: "a07ff7bea07d778137b8",
}
RECIPE_DIGESTS = {
    "single": "3e6ef584b38bb179fe5d",
    "gmbff": "ddbb7bbd4d80a58ab2a7+c78c263e55ad8d3af293[8, 0.5, 4, 'mfm', []]",
    "attrdc": "2b7356e5e8d9b3c2c1b9+efa948eb5f40e8e071c1+4e5fabec00e32dc8fa82"
    "[0, 0.5, 4, 'learned', []]",
    "timm": "3aa12100275d3016ae02[16, 0.5, 2, 0.25, 'mean', []]",
}
FUSED_ROW_DIGESTS = {
    "digest": "52bb7fa1c191ccb89d95",
    "recipe": "af844c5ade8702c99424",
    "split": "11eadba8e1fa4b17e851",
}
TIMING_KEYS = ("ms_per_image", "images_per_second", "costs")


def assert_contains(actual, expected, location="", ignored=()):
    """Check JSON values recursively. `actual` may have more keys, and floats may differ slightly."""
    if isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), location
        for key in expected.keys() - set(ignored):
            assert_contains(actual[key], expected[key], f"{location}/{key}", ignored)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, f"{location}/{index}", ignored)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3), location
    else:
        assert actual == expected, location


def assert_embeddings_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def read_json(path):
    return json.loads(Path(path).read_text())


def read_npz(path):
    with np.load(path) as arrays:
        content = {key: arrays[key].tolist() for key in arrays}
    return content | {"meta": json.loads(content["meta"])}


def read_index_state(name):
    with closing(sqlite3.connect(f"{name}/index.sqlite")) as connection:
        return json.loads(connection.execute("SELECT content FROM state").fetchone()[0])


@pytest.mark.parametrize("model", queries.MODELS)
def test_load_model_gives_the_same_embeddings(model, answers):
    assert_embeddings_close(queries.embed_images(model), answers["embeddings"][model])


@pytest.mark.parametrize("model", MODEL_DIGESTS)
def test_recomputed_model_digest_is_pinned(model, private_answers):
    for path in Path().rglob("model.json"):
        path.write_text(json.dumps(read_json(path) | {"digest": ""}))
    assert queries.load_float32(model).card.digest == MODEL_DIGESTS[model]


@pytest.mark.parametrize("network", queries.NETWORKS)
def test_weights_outside_their_run_give_the_same_digest(network, private_answers):
    assert queries.compute_network_digest(network) == private_answers["network_digests"][network]


@pytest.mark.parametrize("model", RECIPE_DIGESTS)
def test_recipe_digest_is_pinned(model, answers):
    assert queries.load_float32(model).card.recipe == RECIPE_DIGESTS[model]


def test_fused_row_digests_are_pinned(answers):
    row = queries.run_json_command(queries.JSON_COMMANDS["fusion"])["rows"][-1]
    assert {key: row[key] for key in FUSED_ROW_DIGESTS} == FUSED_ROW_DIGESTS


@pytest.mark.parametrize("member", [*queries.RUNS, "features.npz"])
def test_evaluate_gives_the_same_scores(member, answers):
    assert dict(fastvehicle.evaluate(member)) == pytest.approx(answers["scores"][member])


@pytest.mark.parametrize("name", queries.JSON_COMMANDS)
def test_command_prints_the_same_json(name, answers):
    actual = queries.run_json_command(queries.JSON_COMMANDS[name])
    ignored = ("message", "reading", "query") if name in ("check", "search") else ()
    assert_contains(actual, answers["commands"][name], ignored=ignored)


@pytest.mark.parametrize("name", queries.INDEXES)
def test_index_accepts_its_model_and_returns_the_same_matches(name, answers):
    assert_contains(queries.search_index(name), answers["searches"][name])


@pytest.mark.parametrize("name", queries.INDEXES)
def test_calibrate_writes_the_same_index_state(name, private_answers):
    expected = read_index_state(name)
    index = fastvehicle.open_index(name, queries.load_float32(queries.INDEXES[name]))
    index.calibrate("tracked.csv", 0.4)
    assert_contains(read_index_state(name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", queries.UNFINISHED_RUNS)
def test_unfinished_run_resumes_to_the_same_model(name, private_answers):
    run(f"{name}/config.yaml", resume=True)
    expected = private_answers["embeddings"][f"resumed/{name}"]
    assert_embeddings_close(queries.embed_images(name), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", queries.RUNS)
def test_rescoring_a_run_writes_the_same_results(name, private_answers):
    expected = read_json(f"{name}/results.json")
    expected_outcomes = read_npz(f"{name}/outcomes.npz")
    Path(name, "results.json").unlink()
    Path(name, "outcomes.npz").unlink()
    run(f"{name}/config.yaml", resume=True)
    ignored = (*TIMING_KEYS, "folder", "data0_root", "data1_root", "data0_paths", "data1_paths")
    assert_contains(read_json(f"{name}/results.json"), expected, ignored=ignored)
    assert_contains(read_npz(f"{name}/outcomes.npz"), expected_outcomes, ignored=ignored)


@pytest.mark.slow
def test_report_draws_stored_outcomes_and_analyses(private_answers, cli):
    cli("report", "gmbff", "attrdc", "-o", "report.html", "--plots", "plots")
    plots = {path.stem.rpartition("-")[2] for path in Path("plots").iterdir()}
    assert {"cmc", "greedy", "correlation", "confusion_type"} <= plots


def test_training_writes_the_same_keys(private_answers):
    run("single/config.yaml", ["OUTPUT_DIR", "new"])
    assert_contains(read_json("new/training.json"), read_json("single/training.json"))
    ignored = ("digest", "model_final.pth")
    assert_contains(read_json("new/model.json"), read_json("single/model.json"), ignored=ignored)
    actual = torch.load("new/model_final.pth", weights_only=True)
    expected = torch.load("single/model_final.pth", weights_only=True)
    assert actual.keys() >= expected.keys()
    assert actual["model"].keys() == expected["model"].keys()
    assert actual["seen"] == expected["seen"]


def test_embed_writes_the_same_feature_file(private_answers, cli):
    cli("embed", "gmbff", "cars.csv", "-o", "new.npz")
    assert_contains(read_npz("new.npz"), read_npz("features.npz"), ignored=(*TIMING_KEYS, "root"))


@pytest.mark.slow
def test_export_writes_the_same_description(private_answers):
    fastvehicle.export("single", "new")
    expected = read_json("export/export.json")
    assert_contains(read_json("new/export.json"), expected, ignored=("graph", "input"))


@pytest.mark.parametrize("model", ["single", "export"])
def test_model_recognizes_its_training_images(model, private_answers):
    Path("all.csv").write_text(Path("cars.csv").read_text().replace("train", "test"))
    with pytest.raises(fastvehicle.UserError, match="trained on"):
        fastvehicle.evaluate(model, data="all.csv")


def test_crops_appends_to_a_stored_directory(private_answers):
    # An empty MP4 box gives the copy another digest.
    Path("footage/east.mp4").write_bytes(Path("footage/north.mp4").read_bytes() + b"\0\0\0\x08free")
    counts = fastvehicle.crops(
        "footage/east.mp4",
        "footage/north.txt",
        "east",
        "crops",
        start="2024-05-01T09:00Z",
        per_track=2,
    )
    assert (counts["added"], counts["images"]) == (10, 30)


def test_link_replaces_its_stored_output_with_the_same_identities(private_answers):
    expected = [line.split(",")[:2] for line in Path("linked.csv").read_text().splitlines()]
    fastvehicle.link("export", "crops/manifest.csv", "linked.csv")
    actual = [line.split(",")[:2] for line in Path("linked.csv").read_text().splitlines()]
    assert actual == expected


def test_run_with_user_code_names_the_missing_import(answers):
    with pytest.raises(fastvehicle.UserError, match=r"INPUT_SCALE.*my_code\.py.*--import"):
        fastvehicle.load_model("custom")


@pytest.mark.slow
def test_run_with_user_code_keeps_its_embeddings_and_digests(private_answers):
    # In a subprocess, because importing my_code changes fast-reid's registries.
    script = f"""
import json, my_code, fastvehicle
from fastvehicle.workflows.train import run
run("custom/config.yaml", ["OUTPUT_DIR", "new"])
model = fastvehicle.load_model("custom", precision="float32")
print(json.dumps([model.embed({queries.IMAGES}).tolist(), model.card.recipe]))
"""
    embeddings, recipe = json.loads(run_python("-c", script).splitlines()[-1])
    assert_embeddings_close(embeddings, private_answers["embeddings"]["custom"])
    assert recipe == "7e9d39272b723188452a"
    assert read_json("new/training.json")["code"] == read_json("custom/training.json")["code"]
    state_dict = torch.load("new/model_final.pth", weights_only=True)["model"]
    assert "own_losses.OffsetLoss.offset" in state_dict
