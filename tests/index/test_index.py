import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fastvehicle import load_model, open_index
from tests.support import compute_reference_distances, train_tiny_run


@pytest.fixture
def image_files(manifest, tmp_path):
    shutil.copytree(manifest.parent / "images", tmp_path / "photos")
    return sorted((tmp_path / "photos").iterdir())


def test_search_equals_brute_force_and_applies_filters(cli, gmbff_run, manifest, tmp_path):
    cli("index", gmbff_run, manifest, "-o", tmp_path / "index")
    files = sorted(manifest.parent.glob("images/*"))
    features = load_model(gmbff_run).embed(files)
    expected = np.sqrt(compute_reference_distances(features[:1], features, "euclidean")[0])
    stdout = cli("search", tmp_path / "index", files[0], "--json", "--sheet", tmp_path / "s.png")
    result = json.loads(stdout)["results"][0]
    assert [match["distance"] for match in result["matches"]] == pytest.approx(
        np.sort(expected)[:10], abs=0.02 * expected.mean()
    )
    assert result["matches"][0]["identity"] == "v0000" and result["match"] is None
    assert Image.open(tmp_path / "s.png").width > 11 * 128

    gallery = open_index(tmp_path / "index")
    (matches,) = gallery.search(
        files[:3], top=500, same_vehicle=True, camera="CAM2", color=["red", "blue"]
    )
    rows = [
        line
        for line in manifest.read_text().splitlines()
        if ",cam2," in line and (",red," in line or ",blue," in line)
    ]
    assert {match.identity for match in matches} == {row.split(",")[1] for row in rows}
    assert "Did you mean red" in cli(
        "search", tmp_path / "index", files[0], "--color", "redd", fails=True
    )


@pytest.mark.slow
def test_index_command_keeps_index_consistent_across_add_and_remove(
    cli, gmbff_run, attrdc_run, image_files, tmp_path
):
    def run_index_command(*images, model=gmbff_run, **options):
        return cli("index", model, *images, "-o", tmp_path / "index", **options)

    assert "2 added" in run_index_command(
        image_files[0], image_files[0], image_files[1], "--attributes", attrdc_run
    )
    assert "2 already there" in run_index_command(image_files[0], image_files[1])
    (tmp_path / "empty").mkdir()
    assert "contains no images" in run_index_command(tmp_path / "empty", fails=True)
    assert "another model" in run_index_command(
        image_files[2], model=gmbff_run / "branch_16", fails=True
    )
    image_files[-1].write_text("broken")
    assert image_files[-1].name in run_index_command(tmp_path / "photos", fails=True)
    gallery = open_index(tmp_path / "index")
    assert len(gallery) == 2 and gallery.search(image_files[0])[0][0].color

    shutil.copy(image_files[50], image_files[1])
    assert "1 updated" in run_index_command(image_files[1])
    assert (
        gallery.search(image_files[50])[0][0].distance
        < 0.05 * gallery.search(image_files[50])[0][1].distance
    )
    image_files[1].unlink()
    assert "1 removed" in run_index_command(image_files[1], "--remove")
    assert [match.path for match in gallery.search(image_files[50])[0]] == [str(image_files[0])]
    assert len(list((tmp_path / "index").glob("*.faiss"))) == 1


def test_search_reports_no_match_after_calibration(cli, gmbff_run, manifest, image_files, tmp_path):
    lines = [f"{path},{path.name[10:14]},{path.name[-5]}" for path in image_files[48:]]
    held_out = tmp_path / "val.csv"
    held_out.write_text("\n".join(["path,id,camera", *lines]))
    index = tmp_path / "index"
    cli("index", gmbff_run, *image_files[:3], "-o", index)
    assert "too few" in cli("calibrate", index, held_out, "--false-match-rate", 0.01, fails=True)
    assert "no validation identities" in cli("calibrate", index, manifest, fails=True)
    assert "95% interval" in cli("calibrate", index, held_out, "--false-match-rate", 0.25)
    Image.new("RGB", (64, 64), "magenta").save(tmp_path / "other.png")
    stdout = cli("search", index, image_files[0], tmp_path / "other.png", "--json")
    results = json.loads(stdout)["results"]
    assert [result["match"] for result in results] == [True, False]
    cli("index", gmbff_run, image_files[4], "-o", index)
    assert open_index(index).search(image_files[0])[0][0].accepted is None


@pytest.mark.slow
def test_calibrate_excludes_training_identities(manifest, tmp_path):
    rows = [line.split(",") for line in manifest.read_text().splitlines()[1:]]
    data = tmp_path / "all.csv"
    lines = [f"{manifest.parent / row[0]},{row[1]}\n" for row in rows]
    data.write_text("path,id\n" + "".join(lines))
    train_tiny_run("gmbff_custom.yml", tmp_path / "run", data, "MODEL.GMBFF.DIMS", [16])
    gallery = open_index(tmp_path / "index", tmp_path / "run")
    gallery.add(manifest.parent / rows[0][0])
    assert gallery.calibrate(data, 0.3).identities == 16


def test_load_model_digest_ignores_unloaded_classifier(gmbff_run, tmp_path):
    for name in ("config.yaml", "model_final.pth"):
        shutil.copy(gmbff_run / "branch_16" / name, tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("NUM_CLASSES: 16", "NUM_CLASSES: 3"))
    assert load_model(tmp_path).card.digest == load_model(gmbff_run / "branch_16").card.digest
