"""Scores on validation identities: correct, labeled, and computed without the test set."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import UserError, evaluate, select
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.feature_io import load_features, save_features
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import build_validation_view
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import FITTED_ON_SCORED_SPLIT, build_comparison_tasks
from fastvehicle.workflows.evaluate import score_tables
from tests.support import compute_member_distances, compute_reference_map, make_feature_set


@pytest.fixture
def files(tmp_path):
    for seed in range(2):
        save_features(make_feature_set(seed, noise=2, val=60), tmp_path / f"m{seed}.npz")
    return sorted(tmp_path.glob("*.npz"))


def test_evaluate_on_val_searches_each_image_among_all_others():
    member = make_feature_set(noise=2, val=60)
    view = replace(member, query=member.val, gallery=member.val)
    assert evaluate(member, on="val")["mAP"] == pytest.approx(
        compute_reference_map(compute_member_distances(view), view)
    )


def test_evaluate_on_val_needs_no_test_labels():
    member = make_feature_set(noise=2, val=60)
    unlabeled_splits = {
        role: replace(split, labels=np.full(len(split), ""))
        for role, split in member.splits.items()
    }
    unlabeled_member = member.with_splits({**unlabeled_splits, "val": member.val})
    assert dict(evaluate(unlabeled_member, on="val")) == dict(evaluate(member, on="val"))


def test_evaluate_on_val_reads_no_test_images(attrdc_run, manifest, tmp_path):
    shutil.copytree(manifest.parent, tmp_path / "data")
    saved = load_features(RunDirectory(attrdc_run).get_features_path("Manifest"))
    for path in {*saved.query.paths, *saved.gallery.paths}:
        (tmp_path / "data" / path).write_bytes(b"not an image")
    scores = evaluate(attrdc_run, data=tmp_path / "data" / manifest.name, on="val")
    assert sorted(scores.members[0].gallery.paths) == sorted(saved.val.paths)
    assert scores["mAP"] == pytest.approx(evaluate(attrdc_run, on="val")["mAP"], abs=0.5)


def test_evaluate_on_val_rejects_member_without_validation():
    with pytest.raises(UserError, match=r"m0\.npz has none.*VAL_FRACTION"):
        evaluate(make_feature_set(), on="val")


def test_evaluate_on_test_rejects_validation_features(tmp_path):
    save_features(make_feature_set(val=60).to_validation_view(), tmp_path / "val.npz")
    assert evaluate(tmp_path / "val.npz", on="val") == evaluate(make_feature_set(val=60), on="val")
    with pytest.raises(UserError, match="validation images only"):
        evaluate(tmp_path / "val.npz")


@pytest.mark.parametrize("command", ["evaluate", "correlate"])
@pytest.mark.parametrize(("split", "name"), [("val", "validation split"), ("test", "test split")])
def test_printed_table_names_its_split(command, split, name, files, cli):
    assert name in cli(command, *files, "--on", split).splitlines()[0]


def test_evaluate_marks_weights_fitted_on_scored_split(files, cli):
    rows = json.loads(cli("evaluate", *files, "--on", "val", "--fusion", "learned", "--json"))
    assert [row["uses"] for row in rows["rows"]] == [[], [], [FITTED_ON_SCORED_SPLIT]]


@pytest.mark.parametrize("step", [1, -1])
def test_results_save_keeps_validation_and_test_rows(step, tmp_path):
    members = align_members([make_feature_set(seed, noise=2, val=60) for seed in range(2)])
    tables = [
        build_comparison_tasks(view, ScoringOptions())
        for view in (build_validation_view(members), members)
    ]
    score_tables(tables[::step]).save(RunDirectory(tmp_path))
    stored_rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert {row["on"] for row in stored_rows} == {"test"}
    results = Results.load(tmp_path / "results.json")
    assert [row.on for row in results.rows] == ["val"] * 3 + ["test"] * 3
    assert [len(results.images[table]) for table in results.tables] == [120, 150]
    assert [len(results.per_query_results[index].queries) for index in (0, 3)] == [
        row.queries for row in results.rows[::3]
    ]
    assert [list(results.get_ranked_rows(table)) for table in results.tables] == [
        [0, 1, 2],
        [3, 4, 5],
    ]


def test_select_returns_scores_of_both_splits(files, cli):
    last_step = select(files).steps[-1]
    assert last_step.val_scores == pytest.approx(dict(evaluate(files, on="val")))
    assert last_step.scores == pytest.approx(dict(evaluate(files)))
    header = cli("select", *files).splitlines()[1]
    assert "val mAP" in header and "test mAP" in header


def test_evaluate_output_includes_validation_scores(files, cli, tmp_path):
    saved = json.loads(cli("evaluate", *files, "-o", tmp_path / "out", "--json"))
    actual = [saved[key][-1]["mAP"] for key in ("rows", "validation_rows")]
    assert actual == [evaluate(files, on=split)["mAP"] for split in ("test", "val")]


def test_split_validation_round_trips_through_merge():
    members = [make_feature_set(noise=2, val=60)]
    combined = score_tables(
        [
            build_comparison_tasks(view, ScoringOptions())
            for view in (build_validation_view(members), members)
        ]
    )
    separated = combined.split_validation()
    assert (separated.rows, separated.validation.rows) == (combined.rows[1:], combined.rows[:1])
    assert separated.per_query_results == {0: combined.per_query_results[1]}
    assert separated.merge_validation() == combined
