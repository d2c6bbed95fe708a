import json
import shutil
from collections import Counter

import numpy as np
import pytest

from fastvehicle import embed, evaluate, get_cfg, load_features, load_model
from fastvehicle.config.loading import SHIPPED_CONFIG_DIRECTORY, load_config
from fastvehicle.engine.finalize import _sample_fit_rows
from fastvehicle.workflows.train import run
from tests.support import (
    FASTREID_CONFIG,
    QUICK,
    SMALL_INPUT,
    build_tiny_overrides,
    draw_vehicles,
    train_single,
    train_tiny_run,
)

CONFIGS = sorted(
    path.name for path in SHIPPED_CONFIG_DIRECTORY.glob("*.yml") if path.name != "base.yml"
)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_shipped_config_trains_scores_and_reloads(name, manifest, benchmarks, tmp_path):
    """Keep the architecture, but use small images and at most two branches."""
    uses_manifest = "custom" in name or name == "demo.yml"
    data = ["DATASETS.MANIFEST", manifest] if uses_manifest else ["DATASETS.ROOT", benchmarks]
    sizes = [128, 256] if name == "gmbff_veri.yml" else [128]
    overrides = ["MODEL.GMBFF.DIMS", sizes, "SOLVER.IMS_PER_BATCH", 16, "OUTPUT_DIR", tmp_path]
    last_row = run(name, [*SMALL_INPUT, *QUICK, *data, *overrides]).rows[-1]
    assert (tmp_path / "report.html").exists() and (tmp_path / "config.yaml").exists()
    features = embed(tmp_path, manifest if uses_manifest else last_row["dataset"], root=benchmarks)
    if "attribute" in name:
        assert set(features.classes) == {"color", "type"} and last_row["type_accuracy"] is not None
    saved = load_features(tmp_path / f"features_{last_row['dataset']}.npz")
    np.testing.assert_allclose(
        features.gallery.features, saved.gallery.features, rtol=1e-3, atol=1e-4
    )
    if "mAP" in last_row.scores:
        options = {"filter": "soft" if uses_manifest else "hard"} if "attrdc" in name else {}
        assert evaluate(saved, **options)["mAP"] == pytest.approx(last_row["mAP"])


@pytest.mark.slow
def test_train_resumes_with_more_branches_and_reevaluates(gmbff_run, manifest, tmp_path, cli):
    def run_train_command(sizes, *flags, **options):
        overrides = build_tiny_overrides(
            tmp_path, manifest, "MODEL.GMBFF.DIMS", sizes, "SOLVER.MAX_EPOCH", 4
        )
        return cli("train", "--config-file", "gmbff_custom.yml", *flags, *overrides, **options)

    run_train_command([32])
    mtime = (tmp_path / "branch_32" / "model_final.pth").stat().st_mtime_ns
    assert "already holds a run" in run_train_command([16], fails=True)
    assert "branch_16/model_final.pth" in run_train_command([16, 32], "--eval-only", fails=True)
    table = run_train_command([16, 32], "--resume")
    model_names = [line.split()[0] for line in table.splitlines()[2:6]]
    assert model_names == ["branch_16", "branch_32", "SFM", "MFM"]
    assert (tmp_path / "branch_32" / "model_final.pth").stat().st_mtime_ns == mtime
    expected = json.loads((gmbff_run / "results.json").read_text())["rows"]
    rows = json.loads(run_train_command([16, 32], "--eval-only", "--json"))["rows"]
    assert [row["mAP"] for row in rows] == [row["mAP"] for row in expected]
    assert ["members" in row for row in rows] == [False, False, True, True]
    assert len(json.loads((tmp_path / "earlier" / "1" / "results.json").read_text())["rows"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gmbff_veri.yml"], "image_train, image_query, image_test"),
        (["gmbff_very.yml"], "Did you mean gmbff_veri.yml"),
        (["gmbff_veri.yml", "SOLVER.MAX_EPOCHS", 3], "Did you mean SOLVER.MAX_EPOCH"),
        (["gmbff_veri.yml", "SOLVER.MAX_EPOCH", "many"], "must be of type int"),
        (["gmbff_custom.yml"], "Set DATASETS.MANIFEST"),
        (
            ["gmbff_custom.yml", "DATASETS.MANIFEST", "{manifest}", "SOLVER.IMS_PER_BATCH", 40],
            "20 identities",
        ),
        (
            ["gmbff_custom.yml", "DATASETS.MANIFEST", "{manifest}", "MODEL.WEIGHTS", "{weights}"],
            "lacks backbone.conv1",
        ),
        (
            ["strong_custom.yml", "--eval-only", "DATASETS.MANIFEST", "{manifest}"],
            "Set MODEL.WEIGHTS",
        ),
    ],
)
def test_train_reports_invalid_arguments_before_training(
    arguments, message, cli, manifest, gmbff_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    paths = {"manifest": manifest, "weights": gmbff_run / "branch_16" / "model_final.pth"}
    assert message in cli(
        "train",
        "--config-file",
        *(str(argument).format(**paths) for argument in arguments),
        fails=True,
    )
    assert not list(tmp_path.rglob("*.pth"))


def test_train_rejects_identity_in_train_and_test(cli, manifest, tmp_path):
    shutil.copytree(manifest.parent, tmp_path / "data")
    (tmp_path / "data" / "manifest.csv").write_text(
        manifest.read_text().replace("v0020,", "v0003,")
    )
    assert "v0003" in cli(
        "train",
        "--config-file",
        "gmbff_custom.yml",
        *build_tiny_overrides(tmp_path, tmp_path / "data"),
        fails=True,
    )


@pytest.mark.slow
def test_train_runs_and_fuses_fastreid_config_with_overrides(cli, benchmarks, gmbff_run, tmp_path):
    config = tmp_path / "stock.yml"
    config.write_text(FASTREID_CONFIG)
    common = ["train", "--config-file", config, "--json", "DATASETS.ROOT", benchmarks]
    (single_row,) = json.loads(cli(*common, "OUTPUT_DIR", tmp_path / "a"))["rows"]
    weights = tmp_path / "a" / "model_final.pth"
    fusion_overrides = [
        "MODEL.WEIGHTS",
        weights,
        "TEST.FUSION.MEMBERS",
        f"[{gmbff_run}]",
        "OUTPUT_DIR",
        tmp_path / "b",
    ]
    rows = json.loads(cli(*common, *fusion_overrides, "--eval-only"))["rows"]
    assert rows[0]["mAP"] == single_row["mAP"] and rows[2]["members"] == ["a", "gmbff"]
    assert load_model(f"{config}:{weights}").card.digest == load_model(tmp_path / "a").card.digest


@pytest.mark.slow
@pytest.mark.parametrize(("views", "name"), [(0, "MFM + PCA 10"), (1, "MFM + PCA 10 + WCCN")])
def test_run_stores_projected_fusion(views, name, gmbff_run, manifest, tmp_path):
    overrides = ["MODEL.GMBFF.DIMS", [16, 32], "SOLVER.MAX_EPOCH", 0, "MODEL.WEIGHTS", gmbff_run]
    overrides += ["TEST.PCA.DIM", 10, "TEST.PCA.VIEWS", views]
    last_row = train_tiny_run("gmbff_custom.yml", tmp_path / "run", manifest, *overrides).rows[-1]
    assert (last_row["model"], last_row["dimension"]) == (name, 10)
    assert evaluate(tmp_path / "run", data=manifest)["mAP"] == pytest.approx(
        last_row["mAP"], abs=0.01
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_merge_from_file_matches_load_config(name):
    cfg = get_cfg()
    cfg.merge_from_file(str(SHIPPED_CONFIG_DIRECTORY / name))
    assert cfg == load_config(name)


def test_eval_only_rejects_weights_of_other_pooling_layer(cli, gmbff_run, manifest, tmp_path):
    overrides = [
        "MODEL.GMBFF.DIMS",
        [16],
        "MODEL.WEIGHTS",
        gmbff_run,
        "MODEL.HEADS.POOL_LAYER",
        "GlobalMaxPool",
    ]
    arguments = [
        "--config-file",
        "gmbff_custom.yml",
        "--eval-only",
        *build_tiny_overrides(tmp_path, manifest, *overrides),
    ]
    assert "POOL_LAYER GeneralizedMeanPooling" in cli("train", *arguments, fails=True)


def test_sample_fit_rows_samples_equally_per_identity():
    identities = [str(row // 20) for row in range(2000)]
    rows = _sample_fit_rows(identities, 400)
    assert len(set(rows)) == 400 and set(Counter(identities[row] for row in rows).values()) == {8}


def test_run_logs_how_directory_was_parsed(tmp_path, capsys):
    train_single(tmp_path / "run", draw_vehicles(tmp_path / "photos", range(20)))
    assert "v000/1.png has identity v000" in capsys.readouterr().err


def test_eval_only_reproduces_scores_of_layout_pattern(tmp_path):
    draw_vehicles(tmp_path / "photos" / "north", range(10))
    draw_vehicles(tmp_path / "photos" / "south", range(10, 20))
    results = train_single(tmp_path / "run", tmp_path / "photos" / "{any}" / "{id}")
    rescored = run(tmp_path / "run" / "config.yaml", eval_only=True)
    assert rescored.rows[-1]["mAP"] == results.rows[-1]["mAP"]
