"""`leaderboard`: run discovery, setting names, row and column selection, and LaTeX output."""

import csv
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fastvehicle import UserError, leaderboard
from fastvehicle.evaluation.statistics import compute_welch_p_value
from fastvehicle.ranking.options import Rerank, ScoringOptions
from fastvehicle.ranking.protocol import require_validation_view
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.rows import build_comparison_tasks
from fastvehicle.workflows.evaluate import score_tables
from tests.report.support import make_member, write_ablation, write_fastreid_run, write_run


@pytest.fixture(scope="module")
def ablation_directory(tmp_path_factory):
    return write_ablation(tmp_path_factory.mktemp("sweep") / "logs")


def get_model_names(*runs, **options):
    return [row["model"] for row in leaderboard(runs, **options).rows]


def test_leaderboard_finds_runs_recursively(ablation_directory):
    rows = leaderboard(ablation_directory.parent).rows
    assert [(row["model"], row["seed_count"]) for row in rows] == [
        (f"logs/noise{index}", 3) for index in range(3)
    ]


def test_leaderboard_ignores_network_subdirectories(gmbff_run):
    assert get_model_names(gmbff_run.parent) == get_model_names(gmbff_run)


def test_leaderboard_skips_unscored_run_unless_requested(tmp_path, capsys):
    write_run(tmp_path / "done", make_member())
    write_fastreid_run(tmp_path / "training", score_row="")
    assert get_model_names(tmp_path) == ["done: m0"]
    assert "Skipped training" in capsys.readouterr().err
    with pytest.raises(UserError, match="no scores yet"):
        get_model_names(tmp_path, tmp_path / "training")


@pytest.mark.parametrize(
    ("directories", "setting"),
    [
        ("lr0.1_s0 lr0.1_s1", "lr0.1"),
        ("seed=9-vit seed=10-vit", "vit"),
        ("big/seed0 big/seed1", "big"),
        ("cars cars_seed1", "cars"),
        ("cars1 cars2", "cars"),
        ("seed0/small seed1/small", "small"),
        ("first again", "first, again"),
    ],
)
def test_merge_seeds_infers_setting_name(directories, setting, tmp_path):
    runs = [tmp_path / directory for directory in directories.split()]
    for seed, run in enumerate(runs):
        write_run(run, replace(make_member(seed, name=run.name), recipe="r", seed=seed))
    assert get_model_names(*runs) == [setting]


def test_merge_seeds_disambiguates_numbered_directories(tmp_path):
    for seed in range(4):
        member = replace(make_member(seed, name=f"run{seed}"), recipe=f"r{seed // 2}", seed=seed)
        write_run(tmp_path / member.name, member)
    assert sorted(get_model_names(tmp_path)) == ["run0, run1", "run2, run3"]


@pytest.mark.parametrize("name", ["noise1", "noise1_seed2"])
def test_leaderboard_against_accepts_setting_or_run_name(name, ablation_directory):
    best, reference, _ = leaderboard(ablation_directory, against=name).rows
    assert best["difference"]["from"] == "noise1"
    assert best["difference"]["value"] == pytest.approx(best["mAP"] - reference["mAP"])


def test_leaderboard_against_fusion_run_uses_fusion_row(tmp_path):
    write_run(tmp_path / "a", make_member(0), make_member(1))
    write_run(tmp_path / "b", make_member(2, noise=0.1))
    assert leaderboard(tmp_path, against="a").rows[0]["difference"]["from"] == "a: mean fusion"


def test_leaderboard_against_unpaired_row_has_no_p_value(tmp_path):
    write_fastreid_run(tmp_path / "bot")
    write_fastreid_run(tmp_path / "sbs", "| Depot | 95.00 | 80.00 |")
    text = leaderboard(tmp_path, against="bot").text("json")
    difference = json.loads(text)["rows"][0]["difference"]
    assert (difference["value"], difference["p"]) == (10, None)


@pytest.mark.parametrize(
    ("option", "choice"),
    [
        ("--against nose", "noise2"),
        ("--rows nose", "noise2"),
        ("--columns nose", "Rank-5"),
        ("--rename nose x", "noise2"),
    ],
)
def test_leaderboard_unknown_name_error_lists_choices(option, choice, ablation_directory, cli):
    assert f"'{choice}'" in cli("leaderboard", ablation_directory, *option.split(), fails=True)


def test_leaderboard_settings_adds_differing_config_keys(ablation_directory):
    configs = [row["config"] for row in leaderboard(ablation_directory, settings=True).rows]
    assert configs == [{"INPUT.NOISE": noise} for noise in ("1.0", "1.5", "2.0")]


def test_leaderboard_selects_and_renames_rows_and_columns(ablation_directory, cli):
    options = ["--rows", "*0", "noise2", "--columns", "input.size", "mAP"]
    options += ["--rename", "noise0", "ours", "--rename", "INPUT.SIZE", "size", "--against", "ours"]
    text = cli("leaderboard", ablation_directory, *options, "--format", "csv")
    rows = list(csv.DictReader(text.splitlines()))
    assert list(rows[0]) == ["table", "model", "size", "mAP", "mAP seed sd", "notes"]
    assert [(row["model"], row["size"]) for row in rows] == [("ours", "8, 8"), ("noise2", "8, 8")]


@pytest.mark.parametrize(
    ("output_format", "bold_pattern"),
    [("markdown", r"\*\*([\d.]+) "), ("latex", r"\\textbf\{([\d.]+) ")],
)
def test_leaderboard_text_bolds_best_scores(output_format, bold_pattern, ablation_directory):
    table = leaderboard(ablation_directory, columns=["mAP", "dim", "Rank-1"])
    expected = [f"{max(row[score] for row in table.rows):.2f}" for score in ("mAP", "Rank-1")]
    assert re.findall(bold_pattern, table.text(output_format)) == expected


def test_leaderboard_notes_replace_hidden_columns(tmp_path):
    write_run(tmp_path, make_member(), rerank=Rerank(), centre_cameras=True)
    text = repr(leaderboard(tmp_path, columns=["mAP"]))
    assert "Uses test cameras: every row." in text
    assert "Re-ranked (k-reciprocal" in text


def test_leaderboard_ranks_track_and_refined_rows_separately(tmp_path):
    member = make_member()
    extras = {**member.gallery.extras, "track": member.gallery.labels.astype(str)}
    member = replace(member, gallery=replace(member.gallery, extras=extras))
    options_by_run = {
        "plain": {},
        "near": {"tracks": "nearest"},
        "mean": {"tracks": "mean"},
        "refined": {"refine": True},
    }
    for name, options in options_by_run.items():
        tasks = build_comparison_tasks([member], ScoringOptions.from_options(**options))
        score_tables([tasks]).save(RunDirectory(tmp_path / name))
    sources_by_variant = {}
    for row in leaderboard(tmp_path).rows:
        variant_suffix = row["board"].partition("protocol")[2]
        sources_by_variant.setdefault(variant_suffix, set()).add(row["source"])
    assert sources_by_variant == {
        "": {"plain"},
        ", image-to-track": {"near", "mean"},
        ", re-ranked": {"refined"},
    }


def test_leaderboard_shows_validation_scores_only_on_request(tmp_path, cli):
    member = make_member(val=60)
    results = score_tables(
        build_comparison_tasks(members, ScoringOptions())
        for members in (require_validation_view([member], "This"), [member])
    )
    results.save(RunDirectory(tmp_path))
    for row, title in zip(results.rows, ("Validation", "Test")):
        options = ["--on", "val"] if row.on == "val" else []
        output = cli("leaderboard", tmp_path, *options)
        output += cli("report", tmp_path, *options, "-o", tmp_path / "r.html")
        assert output.startswith(f"{title} scores on")
        assert output.count("\n1 ") == 1
        assert f"{row['mAP']:.2f}" in output
        assert f"On the {title.lower()} set" in output


def test_leaderboard_missing_validation_error_names_config_key(ablation_directory, cli):
    assert "DATASETS.VAL_FRACTION" in cli(
        "leaderboard", ablation_directory, "--on", "val", fails=True
    )


def test_leaderboard_groups_fastreid_runs_by_image_counts(tmp_path):
    write_run(tmp_path / "native", replace(make_member(), dataset="Depot"))
    write_fastreid_run(tmp_path / "same")
    write_fastreid_run(tmp_path / "smaller", gallery_count=100)
    titles = {row["source"].split()[0]: row["board"] for row in leaderboard(tmp_path).rows}
    assert titles["native"] == titles["same"] != titles["smaller"]


def test_leaderboard_shows_headline_published_rows_by_default():
    veri_models = [
        row["model"] for row in leaderboard().rows if row["board"] == "VeRi, cross-camera protocol"
    ]
    assert len(veri_models) == len(set(veri_models))
    assert "CLIP-ReID" in veri_models
    assert [name for name in veri_models if "GMBFF" in name] == ["GMBFF MFM"]
    assert set(get_model_names(rows=["GMBFF SFM"])) == {"GMBFF SFM"}


@pytest.fixture
def latex_directory(ablation_directory, tmp_path, cli):
    """A directory with table.tex and table.bib: all published rows, and names that need escaping."""
    lines = [
        "dataset,model,mAP,source,cite",
        r"VeRi,* [a]_%&---λ,80,a } b @ 50% \input{x},",
        "VeRi,own,70,,mine",
    ]
    (tmp_path / "rows.csv").write_text("\n".join(lines), "utf-8")
    options = ["--all-published", "--settings", "-o", tmp_path / "table.tex"]
    cli(
        "leaderboard",
        ablation_directory,
        tmp_path / "rows.csv",
        *options,
        "--bib",
        tmp_path / "table.bib",
    )
    return tmp_path


def test_format_bibtex_covers_all_citations_except_user_keys(latex_directory):
    keys = set(re.findall(r"\\cite\{(.*?)\}", (latex_directory / "table.tex").read_text()))
    entries = set(re.findall(r"(?m)^@\w+\{(.*),", (latex_directory / "table.bib").read_text()))
    assert keys - entries == {"mine"}
    assert entries < keys
    assert len(entries) == 10


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_format_latex_compiles_with_citations(latex_directory):
    (latex_directory / "own.bib").write_text("@misc{mine, title={Mine}, key={mine}}")
    (latex_directory / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}"
        r"\bibliographystyle{plain}\bibliography{table,own}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "paper"]
    for command in (latex, ["bibtex", "paper"], latex, latex):
        process = subprocess.run(
            command, cwd=latex_directory, capture_output=True, stdin=subprocess.DEVNULL
        )
        assert process.returncode == 0, process.stdout[-2000:]
    assert b"undefined" not in process.stdout
    assert (latex_directory / "paper.bbl").read_text().count("bibitem") == 11


def test_save_bib_does_not_overwrite_user_file(ablation_directory, tmp_path):
    bib_path = tmp_path / "user.bib"
    bib_path.write_text("@misc{mine}")
    with pytest.raises(UserError, match="was not written by fastvehicle"):
        leaderboard(ablation_directory).save(tmp_path / "table.tex", bib=bib_path)
    assert list(tmp_path.iterdir()) == [bib_path]
    assert bib_path.read_text() == "@misc{mine}"


def test_leaderboard_rejects_latex_in_citation_key(tmp_path):
    (tmp_path / "rows.csv").write_text("dataset,model,mAP,cite\nVeRi,x,80,a}\\input{b\n")
    with pytest.raises(UserError, match=r"line 2.*not a valid BibTeX key"):
        leaderboard(tmp_path / "rows.csv")


def test_compute_welch_p_value_matches_scipy():
    first, second = np.split(np.random.default_rng(0).normal(size=8), [3])
    expected = stats.ttest_ind(first, 2 * second, equal_var=False)[1]
    assert compute_welch_p_value(first, 2 * second) == pytest.approx(expected)
