"""A finished model never changes, and every score records the model that produced it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from fastvehicle import (
    UserError,
    VehicleTrainer,
    embed,
    evaluate,
    load_features,
    load_model,
    open_index,
)
from fastvehicle.config import loading
from fastvehicle.engine import datamodule
from fastvehicle.leaderboards.readers import read_sources
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.workflows.train import run
from tests.support import (
    FASTREID_CONFIG,
    SINGLE,
    build_tiny_overrides,
    draw_vehicles,
    load_single_config,
    read_file_contents,
    run_python,
    train_single,
    train_tiny_run,
)

from fastreid.engine import DefaultTrainer

PCA = ["TEST.PCA.DIM", 8, "TEST.PCA.VIEWS", 1]
BRANCHES = ["MODEL.GMBFF.DIMS", [16, 32], "SOLVER.MAX_EPOCH", 4]


@pytest.fixture(scope="module")
def _projected_run(manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a"
    train_single(directory, manifest, *PCA)
    return directory


@pytest.fixture
def projected_run(_projected_run, tmp_path):
    return shutil.copytree(_projected_run, tmp_path / "a")


@pytest.fixture
def fused_run(gmbff_run, tmp_path):
    return shutil.copytree(gmbff_run, tmp_path / "gmbff")


def read_files_except_evaluations(directory):
    return {
        file: content
        for file, content in read_file_contents(directory).items()
        if "evaluations" not in file.parts
    }


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["eval_only", "resume"])
@pytest.mark.parametrize(
    "change",
    [
        ["TEST.PCA.DIM", 0],
        ["TEST.PCA.DIM", 4],
        ["TEST.PCA.WHITEN", 1.0],
        ["INPUT.SIZE_TEST", [48, 48]],
        ["TEST.FLIP.ENABLED", True],
        ["TEST.METRIC", "cosine"],
        ["MODEL.PRECISION", "float32"],
    ],
)
def test_run_stores_changed_settings_as_separate_evaluation(flag, change, projected_run, manifest):
    before = read_file_contents(projected_run)
    results = train_single(projected_run, manifest, *PCA, *change, **{flag: True})
    assert read_files_except_evaluations(projected_run) == before
    assert results.rows[-1].model.endswith(f"({change[0]} {change[1]})")
    assert evaluate(results.saved_in.path)["mAP"] == results.rows[-1]["mAP"]


@pytest.mark.parametrize("change", [["TEST.FUSION.METHOD", "mean"], ["MODEL.GMBFF.DIMS", [16]]])
def test_resume_with_other_fusion_leaves_run_unchanged(change, fused_run, manifest):
    before = read_file_contents(fused_run)
    results = train_tiny_run(
        "gmbff_custom.yml", fused_run, manifest, *BRANCHES, *change, resume=True
    )
    assert (
        read_files_except_evaluations(fused_run) == before and change[0] in results.rows[-1].model
    )


@pytest.mark.slow
def test_eval_only_names_row_after_external_weights(projected_run, manifest, tmp_path, cli):
    expected = train_single(tmp_path / "b", manifest, *PCA, "SEED", 1).rows[-1]
    before = read_file_contents(projected_run)
    overrides = ["MODEL.WEIGHTS", tmp_path / "b", "OUTPUT_DIR", projected_run]
    row = run(projected_run / "config.yaml", overrides, eval_only=True).rows[-1]
    assert (row["mAP"], row.digest) == (expected["mAP"], expected.digest)
    assert (
        str(tmp_path / "b") in row.model and read_files_except_evaluations(projected_run) == before
    )


def test_evaluate_output_does_not_replace_run_results(projected_run, gmbff_run, cli):
    before = read_file_contents(projected_run)
    cli("evaluate", gmbff_run, "-o", projected_run)
    assert read_files_except_evaluations(projected_run) == before
    assert (projected_run / "evaluations" / "1" / "results.json").exists()


def test_read_sources_names_evaluation_after_its_run(projected_run, gmbff_run, cli):
    cli("evaluate", gmbff_run, "-o", projected_run)
    names, _ = read_sources([projected_run / "evaluations" / "1", gmbff_run])
    assert list(names) == [f"{projected_run.name}/evaluations/1", gmbff_run.name]


def test_eval_only_does_not_treat_weights_directory_as_run(projected_run, manifest, tmp_path):
    weights = shutil.copy(projected_run / "model_final.pth", tmp_path / "downloaded.pth")
    results = train_single(tmp_path, manifest, "MODEL.WEIGHTS", weights, eval_only=True)
    assert (results.saved_in.path, results.rows[-1].model) == (tmp_path, "downloaded")


def test_evaluate_ignores_features_of_another_model(projected_run, gmbff_run, manifest):
    embed(gmbff_run, manifest, projected_run / "features_Manifest.npz")
    with pytest.raises(UserError, match="no saved features"):
        evaluate(projected_run)


def test_eval_only_archives_results_when_scoring_options_change(projected_run, manifest):
    before = (projected_run / "results.json").read_text()
    train_single(projected_run, manifest, *PCA, "TEST.RERANK.ENABLED", True, eval_only=True)
    assert json.loads((projected_run / "results.json").read_text())["rows"][-1]["options"]["rerank"]
    assert (projected_run / "earlier" / "1" / "results.json").read_text() == before


def test_load_model_ignores_edited_config(projected_run, manifest):
    image = next(manifest.parent.glob("images/*"))
    before = load_model(projected_run).embed(image)
    config = projected_run / "config.yaml"
    config.write_text(config.read_text().replace("- 32\n", "- 48\n"))
    np.testing.assert_array_equal(load_model(projected_run).embed(image), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compression.npz", "model_final.pth"])
def test_load_model_rejects_replaced_files(name, projected_run, manifest, tmp_path):
    train_single(tmp_path / "b", manifest, *PCA, "SEED", 1)
    shutil.copy(tmp_path / "b" / name, projected_run)
    with pytest.raises(UserError, match=f"{name} is not the file"):
        load_model(projected_run)


@pytest.fixture
def stopped_run(manifest, tmp_path, monkeypatch):
    """A run that was killed just after its final weights appeared."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("fastvehicle.workflows.evaluate_run.finalize_model", lambda *_: sys.exit(143))
        train_single(tmp_path / "stopped", manifest, *PCA)
    assert (tmp_path / "stopped" / "model_final.pth").exists()
    return tmp_path / "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "evaluate {run}",
        "leaderboard {run}",
        "export {run} -o {run}_export",
        "embed {run}/config.yaml {data} -o {run}.npz",
        "train --config-file {run}/config.yaml --eval-only",
        "train --config-file {run}/config.yaml MODEL.WEIGHTS {run} OUTPUT_DIR {run}_tuned",
    ],
)
def test_command_rejects_run_stopped_before_finalization(command, stopped_run, manifest, cli):
    arguments = command.format(run=stopped_run, data=manifest).split()
    assert "finish it with --resume" in cli(*arguments, fails=True)


@pytest.mark.slow
def test_run_stopped_before_finalization_resumes_to_same_model(
    stopped_run, projected_run, manifest
):
    train_single(stopped_run, manifest, *PCA, resume=True)
    assert load_model(stopped_run).card.digest == load_model(projected_run).card.digest


PAUSED_TRAIN_SCRIPT = """import sys
from fastvehicle.cli.main import main
from fastvehicle import VehicleTrainer
VehicleTrainer.{method} = lambda *_, **__: (print("paused", flush=True), input())
main(sys.argv[1:])"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_overrides", "method"), [(SINGLE, "run_step"), (BRANCHES, "__init__")]
)
def test_run_writes_nothing_to_locked_directory(first_overrides, method, manifest, tmp_path):
    arguments = [
        "train",
        "--config-file",
        "gmbff_custom.yml",
        *build_tiny_overrides(tmp_path, manifest, *first_overrides),
    ]
    command = [
        sys.executable,
        "-c",
        PAUSED_TRAIN_SCRIPT.format(method=method),
        *map(str, arguments),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            before = read_file_contents(tmp_path), sorted(tmp_path.rglob("*"))
            attempts = [
                (second_overrides, resume)
                for second_overrides in (SINGLE, BRANCHES)
                for resume in (False, True)
            ]
            for second_overrides, resume in [*attempts, (["MODEL.GMBFF.DIMS", [8]], False)]:
                with pytest.raises(UserError, match=r"Another process|already holds"):
                    train_tiny_run(
                        "gmbff_custom.yml",
                        tmp_path,
                        manifest,
                        *second_overrides,
                        "SOLVER.BASE_LR",
                        1,
                        resume=resume,
                    )
            assert (read_file_contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
        finally:
            process.kill()


@pytest.mark.slow
def test_resume_with_more_branches_keeps_previous_model_for_index(fused_run, manifest, tmp_path):
    image = next(manifest.parent.glob("images/*"))
    open_index(tmp_path / "index", fused_run).add(image)
    overrides = [*BRANCHES, "MODEL.GMBFF.DIMS", [8, 16, 32]]
    train_tiny_run("gmbff_custom.yml", fused_run, manifest, *overrides, resume=True)
    assert load_model(fused_run).embed(image).shape == (1, 56)
    assert open_index(tmp_path / "index").search(image)[0][0].distance == pytest.approx(0, abs=1e-3)


def test_run_finalizes_model_without_test_set(projected_run, manifest, tmp_path):
    assert not train_single(tmp_path / "b", manifest, *PCA, "DATASETS.TESTS", []).rows
    assert load_model(tmp_path / "b").card.digest == load_model(projected_run).card.digest


@pytest.mark.slow
def test_zero_epoch_run_keeps_model_digest(fused_run, manifest, tmp_path):
    overrides = [*BRANCHES, "SOLVER.MAX_EPOCH", 0, "MODEL.WEIGHTS", fused_run]
    train_tiny_run("gmbff_custom.yml", tmp_path / "b", manifest, *overrides)
    assert load_model(tmp_path / "b").card.digest == load_model(fused_run).card.digest


@pytest.mark.slow
def test_load_model_matches_saved_features_of_flipped_fusion(fused_run, manifest, tmp_path):
    overrides = [
        *BRANCHES,
        "SOLVER.MAX_EPOCH",
        0,
        "MODEL.WEIGHTS",
        fused_run,
        "MODEL.PRECISION",
        "float32",
    ]
    overrides += ["TEST.FLIP.ENABLED", True, "TEST.FUSION.METHOD", "mean"]
    train_tiny_run("gmbff_custom.yml", tmp_path / "b", manifest, *overrides)
    saved = load_features(tmp_path / "b" / "features_Manifest.npz").query
    actual = load_model(tmp_path / "b").embed(manifest.parent / path for path in saved.paths)
    np.testing.assert_allclose(actual, saved.features, atol=1e-5)


def test_results_and_features_record_digest_and_precision(fused_run):
    model = load_model(fused_run)
    row = json.loads((fused_run / "results.json").read_text())["rows"][-1]
    features = load_features(fused_run / "features_Manifest.npz")
    assert (row["digest"], row["precision"]) == (model.card.digest, model.precision)
    assert (features.digest, features.precision) == (model.card.digest, model.precision)


@pytest.mark.slow
def test_run_scores_fastreid_config_like_default_trainer(benchmarks, tmp_path, cli):
    config = tmp_path / "stock.yml"
    config.write_text(FASTREID_CONFIG)
    (tmp_path / "veri").symlink_to(benchmarks / "VeRi")
    overrides = ["DATASETS.ROOT", tmp_path, "OUTPUT_DIR", tmp_path / "run"]
    (row,) = run(config, overrides).rows
    model = load_model(tmp_path / "run").pipeline.model
    fastreid_scores = DefaultTrainer.test(loading.load_config(config, overrides), model)
    assert row["mAP"] == pytest.approx(fastreid_scores["mAP"], abs=1e-3)
    assert row.precision == "float32" and "float32" in cli("leaderboard", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_load_model_uses_precision_of_run_and_export(precision, manifest, tmp_path, cli):
    train_single(tmp_path / "run", manifest, "MODEL.PRECISION", precision)
    cli("export", tmp_path / "run", "-o", tmp_path / "export")
    assert {load_model(tmp_path / name).precision for name in ("run", "export")} == {precision}


@pytest.mark.slow
def test_run_names_rows_of_each_test_set(gmbff_run, benchmarks, tmp_path):
    overrides = [*PCA, "TEST.FUSION.MEMBERS", [str(gmbff_run)], "DATASETS.ROOT", benchmarks]
    results = train_tiny_run("baseline_vehicleid.yml", tmp_path / "run", "", *overrides)
    names = ["run", "run + PCA 8 + WCCN", "gmbff", "mean fusion"]
    expected = [(dataset, name) for dataset in results.datasets for name in names]
    assert (
        len(results.datasets) == 3
        and [(row.dataset, row.model) for row in results.rows] == expected
    )


@pytest.mark.slow
def test_train_loads_dataset_and_config_once(manifest, tmp_path, monkeypatch, cli):
    load_dataset = Mock(wraps=datamodule.load_named_dataset)
    read_yaml = Mock(wraps=loading.read_yaml)
    monkeypatch.setattr(datamodule, "load_named_dataset", load_dataset)
    monkeypatch.setattr(loading, "read_yaml", read_yaml)
    overrides = build_tiny_overrides(
        tmp_path, manifest, "MODEL.GMBFF.DIMS", [16, 32], "TEST.EVAL_PERIOD", 1, *PCA
    )
    cli("train", "--config-file", "gmbff_custom.yml", *overrides)
    file_names = [Path(call.args[0]).name for call in read_yaml.call_args_list]
    assert load_dataset.call_count == file_names.count("gmbff_custom.yml") == 1


def test_vehicle_trainer_finalizes_its_run(manifest, tmp_path):
    scores = VehicleTrainer(load_single_config(tmp_path, manifest)).train()
    assert RunDirectory(tmp_path).is_finished
    assert evaluate(tmp_path, data=manifest)["mAP"] == pytest.approx(scores["mAP"])


@pytest.mark.slow
def test_package_reload_keeps_fastreid_importable():
    code = (
        "import importlib, fastvehicle; importlib.reload(fastvehicle); import fastreid; print('ok')"
    )
    assert run_python("-c", code) == "ok\n"


@pytest.mark.slow
def test_zero_epoch_run_keeps_attribute_classes(attrdc_run, manifest, tmp_path):
    text = manifest.read_text().replace("images/", f"{manifest.parent}/images/")
    renamed = tmp_path / "renamed.csv"
    renamed.write_text(text.replace(",red,", ",amber,"))
    overrides = ["DATASETS.VAL_FRACTION", 0.3, "SOLVER.MAX_EPOCH", 0, "MODEL.WEIGHTS", attrdc_run]
    train_tiny_run("attrdc_custom.yml", tmp_path / "b", renamed, *overrides)
    before, after = (load_model(directory).card for directory in (attrdc_run, tmp_path / "b"))
    assert (after.digest, after.classes) == (before.digest, before.classes)


def test_run_names_explicitly_weighted_fusion_separately(fused_run, manifest, tmp_path):
    overrides = [
        *BRANCHES,
        "MODEL.WEIGHTS",
        fused_run,
        "SOLVER.MAX_EPOCH",
        0,
        "TEST.FUSION.WEIGHTS",
        [1, 0],
    ]
    rows = train_tiny_run("gmbff_custom.yml", tmp_path / "b", manifest, *overrides).rows
    assert [row.model for row in rows[2:]] == ["SFM", "MFM", "weighted MFM"]


def test_resume_rejects_new_branch_with_other_data(fused_run, tmp_path):
    other_images = draw_vehicles(tmp_path / "other", range(20))
    with pytest.raises(UserError, match="other images or labels"):
        train_tiny_run(
            "gmbff_custom.yml", fused_run, other_images, "MODEL.GMBFF.DIMS", [8], resume=True
        )
