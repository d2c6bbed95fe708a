import json

import numpy as np
import pytest

from fastvehicle import evaluate
from fastvehicle.cli.main import COMMANDS, main
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.workflows import train
from tests.support import make_feature_set, run_python


@pytest.fixture
def files(tmp_path):
    for seed in range(3):
        save_features(make_feature_set(seed, noise=2), tmp_path / f"m{seed}.npz")
    return sorted(tmp_path.glob("*.npz"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example: fastvehicle {command}" in capsys.readouterr().out


@pytest.mark.slow
def test_evaluate_prints_the_saved_results(cli, files, tmp_path):
    printed = json.loads(
        cli("evaluate", *files, "--rerank", "--roc", "--json", "-o", tmp_path / "out")
    )
    assert printed == json.loads((tmp_path / "out" / "results.json").read_text())
    assert printed["format"] == 1 and printed["rows"][-1]["members"] == ["m0", "m1", "m2"]
    assert printed["rows"][-1]["mAP"] == evaluate(files, rerank=True)["mAP"]
    assert printed["rows"][-1]["rerank"] == "k-reciprocal (k1 20, k2 6, lambda 0.3)"
    assert "Uses test cameras: every row" in cli("evaluate", *files, "--centre-cameras")


@pytest.mark.slow
def test_evaluate_feature_files_does_not_import_torch(files, tmp_path):
    code = "import sys; from fastvehicle.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    stdout = run_python("-c", code, "evaluate", *files, "--rerank", "-o", tmp_path / "out")
    assert stdout.endswith("False\n")


@pytest.mark.slow
def test_correlate_and_select_expand_run_to_branches(cli, gmbff_run):
    correlation = json.loads(cli("correlate", gmbff_run, "--json"))
    assert correlation["members"] == ["branch_16", "branch_32"]
    assert np.shape(correlation["overall"]) == (2, 2)
    steps = json.loads(cli("select", gmbff_run, "--fusion", "mfm", "--json"))["steps"]
    assert 0 < steps[0]["ms_per_image"] < steps[1]["ms_per_image"] and steps[1]["gain"] is not None
    assert "cross-validated" in cli("select", gmbff_run)
    assert "negative" in cli("correlate", gmbff_run)


def test_correlate_rejects_a_single_member(cli, files):
    assert "two members or more" in cli("correlate", files[0], fails=True)


def test_evaluate_filters_embedded_features_by_attributes(
    cli, gmbff_run, attrdc_run, manifest, files, tmp_path
):
    saved = tmp_path / "f.npz"
    cli("embed", gmbff_run, manifest, "-o", saved)
    attributes = attrdc_run / "attribute"
    filter_arguments = ["--filter", "hard", "--attributes", attributes, "--data", manifest]
    (row,) = json.loads(cli("evaluate", saved, *filter_arguments, "--json"))["rows"]
    assert row["mAP"] == evaluate(saved, attributes=attributes, filter="hard")["mAP"]
    assert row["mAP"] != evaluate(saved)["mAP"]
    assert "cover different" in cli("evaluate", files[0], "--data", manifest, fails=True)
    assert "--attributes" in cli("evaluate", saved, "--filter", "hard", fails=True)


@pytest.mark.slow
def test_demo_prints_same_table_when_rerun(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "DEMO_TRAIN_VEHICLE_COUNT", 8)
    monkeypatch.setattr(train, "DEMO_TEST_VEHICLE_COUNT", 6)
    table = cli("demo", "--output", tmp_path)
    assert "MFM" in table and cli("demo", "--output", tmp_path) == table
