"""The `leaderboard` command: grouping, seeds, external sources and escaping."""

import csv
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import evaluate
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import EvaluationTask
from tests.support import make_feature_set

UNSAFE_NAME = r"=1+1 <img src=x onerror=alert(1)> [red]a_b|&%$#{}~^\input" + "\x1b[31m"


def write_single_row_run(directory, member, options=None, **task_fields):
    scores = evaluate(member, **(options or {}))
    results = Results()
    results.add(EvaluationTask(member.name, [member], scores.scoring, **task_fields), scores)
    results.save(RunDirectory(directory))
    return directory


def get_rows(cli, *arguments):
    return json.loads(cli("leaderboard", *arguments, "--json"))["rows"]


def test_leaderboard_adds_published_rows_only_to_official_test_set(cli, tmp_path):
    for name, features in {
        "official": make_feature_set(queries=1678, gallery=11_579, identities=200),
        "subset": make_feature_set(),
    }.items():
        write_single_row_run(tmp_path / name, replace(features, dataset="VeRi"), paper="GMBFF MFM")
    rows = get_rows(cli, tmp_path / "official", tmp_path / "subset", "--all-published")
    official_row = next(row for row in rows if row["source"] == "official")
    subset_row = next(row for row in rows if row["source"] == "subset")
    official_table = {row["model"]: row for row in rows if row["board"] == official_row["board"]}
    assert official_table["GMBFF MFM"]["status"] == "reported"
    assert official_table["GMBFF greedy 9 (+384)"]["Rank-1"] == 94.58
    assert official_row["from_paper"]["mAP"] == pytest.approx(official_row["mAP"] - 75.99)
    assert not any(row["rerank"] for row in official_table.values())
    assert any(row["rerank"] for row in rows)
    assert [row for row in rows if row["board"] == subset_row["board"]] == [subset_row]
    assert "from_paper" not in subset_row


def test_leaderboard_ranks_protocols_and_splits_separately(cli, tmp_path):
    variants = [({}, 0), ({"ap": "trapezoid"}, 0), ({"rerank": True}, 0), ({}, 1)]
    runs = []
    for index, (options, labels_seed) in enumerate(variants):
        features = make_feature_set(labels_seed=labels_seed)
        runs.append(write_single_row_run(tmp_path / str(index), features, options))
    assert [row["rank"] for row in get_rows(cli, *runs)] == [1, 1, 1, 1]
    published = {(row["dataset"], row["protocol"]) for row in get_rows(cli) if row["rank"] == 1}
    assert {("SmallVehicleID", "one-draw"), ("SmallVehicleID", "ten-draws")} < published


def test_leaderboard_merges_seeds_and_pairs_differences(cli, tmp_path):
    seed_members = [
        replace(make_feature_set(seed), name="net", recipe="r", seed=seed) for seed in range(3)
    ]
    noisy_member = make_feature_set(9, noise=3)
    reversed_member = replace(noisy_member, query=noisy_member.query.take(np.arange(30)[::-1]))
    runs = [
        write_single_row_run(tmp_path / f"run{index}", member)
        for index, member in enumerate([*seed_members, reversed_member])
    ]
    merged_row, noisy_row = get_rows(cli, *runs)
    scores = [evaluate(member)["mAP"] for member in seed_members]
    assert merged_row["mAP"] == pytest.approx(np.mean(scores))
    assert merged_row["seed_spread"]["mAP"] == pytest.approx(np.std(scores, ddof=1))
    assert noisy_row["difference"]["value"] == pytest.approx(noisy_row["mAP"] - merged_row["mAP"])
    assert noisy_row["difference"]["p"] < 0.001

    original_order_run = write_single_row_run(tmp_path / "original_order", noisy_member)
    difference = get_rows(cli, runs[3], original_order_run)[1]["difference"]
    assert (difference["low"], difference["high"], difference["p"]) == (0, 0, 1)


def test_leaderboard_reads_fastreid_runs_and_csv_rows(cli, tmp_path):
    run = tmp_path / "sbs"
    run.mkdir()
    (run / "config.yaml").write_text("DATASETS:\n  TESTS: [VeRi]\n")
    (run / "metrics.json").write_text('{"mAP": 70.0, "Rank-1": 90.0}\n{"total_loss": 1}\n')
    (unverified_row,) = get_rows(cli, run)
    assert unverified_row["mAP"] == 70
    assert "unverified" in unverified_row["board"]

    (run / "log.txt").write_text(
        "INFO: => Loaded VeRi in csv format: \n\x1b[36m| subset | # ids | # images | # cameras |\n|:-|\n"
        "| query    | 200     | 1678       | 19 |\n| gallery  | 200     | 11579      | 19 |\x1b[0m\n"
        "\x1b[36m| Dataset   | Rank-1   | mAP   |\n|:-|\n| VeRi      | 96.50    | 80.10 |\x1b[0m\n"
    )
    csv_path = tmp_path / "more.csv"
    csv_path.write_text("My rows\nDataset;Method;MAP;R1\nVeRi-776;mine;99,5;99 %\n")
    rows = {row["model"]: row for row in get_rows(cli, run, csv_path)}
    assert (rows["sbs"]["mAP"], rows["mine"]["mAP"], rows["mine"]["rank"]) == (80.1, 99.5, 1)
    assert rows["sbs"]["board"] == rows["mine"]["board"] == rows["VehicleNet"]["board"]

    csv_path.write_text("dataset,model,mAP\nVeRi,mine,0.8\n")
    assert "line 2" in cli("leaderboard", csv_path, fails=True)


def test_leaderboard_escapes_names_in_every_format(cli, tmp_path):
    csv_path = tmp_path / "rows.csv"
    csv_path.write_text(f"dataset,model,mAP\nmine,{UNSAFE_NAME},50\n")
    outputs = {
        output_format: cli("leaderboard", csv_path, "--format", output_format)
        for output_format in ("terminal", "markdown", "latex", "csv", "json")
    }
    assert not any("\x1b" in text for text in outputs.values())
    assert "[red]a_b" in outputs["terminal"]
    assert json.loads(outputs["json"])["rows"][0]["model"] == UNSAFE_NAME
    assert r"&lt;img src=x onerror=alert(1)&gt; \[red\]a\_b\|" in outputs["markdown"]
    assert (
        r"a\_b\textbar{}\&\%\$\#\{\}\textasciitilde{}\textasciicircum{}\textbackslash{}input"
        in outputs["latex"]
    )
    assert next(csv.DictReader(outputs["csv"].splitlines()))["model"].startswith("'=1+1")


def test_leaderboard_merges_seeds_of_networks_named_after_directories(cli, tmp_path):
    runs = []
    for seed in range(2):
        member = replace(make_feature_set(seed), name=f"run{seed} + PCA 8", recipe="r", seed=seed)
        runs.append(write_single_row_run(tmp_path / f"run{seed}", member))
    (row,) = get_rows(cli, *runs)
    assert (row["model"], row["seed_count"]) == ("run + PCA 8", 2)


def test_leaderboard_merges_seeds_within_single_evaluation(cli, tmp_path):
    files = []
    for index, (setting, seed) in enumerate(itertools.product(("a", "b"), range(2)), 1):
        member = replace(make_feature_set(index), name=f"seed{seed}", recipe=setting, seed=seed)
        file = tmp_path / setting / f"seed{seed}" / "features.npz"
        save_features(member, file)
        files.append(file)
    cli("evaluate", *files, "-o", tmp_path / "all")
    names = {row["model"] for row in get_rows(cli, tmp_path / "all")}
    assert names == {"all: a", "all: b", "all: mean fusion"}


def test_leaderboard_includes_reference_excluded_by_rows_option(cli, tmp_path):
    for seed, name in enumerate("abc"):
        write_single_row_run(tmp_path / name, replace(make_feature_set(seed), name=name))
    rows = get_rows(cli, tmp_path, "--rows", "a", "--against", "b")
    assert {row["model"] for row in rows} == {"a", "b"}


def test_leaderboard_converts_greek_letters_to_latex_commands(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("dataset,model,mAP\nmine,λ≥1 --fast,80\n", encoding="utf-8")
    latex = cli("leaderboard", tmp_path / "rows.csv", "--format", "latex")
    assert latex.isascii()
    assert r"$\lambda$$\geq$1 -{}-fast" in latex
