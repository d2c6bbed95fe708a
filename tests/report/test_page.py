"""The content of the HTML report, checked without a browser."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fastvehicle.evaluation.statistics import compute_confidence_interval
from fastvehicle.leaderboards.readers import read_sources
from fastvehicle.ranking.options import Rerank
from fastvehicle.report import html, thumbnails
from fastvehicle.report.plot_utils import shorten_labels
from fastvehicle.report.plots import read_curves
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from tests.report.support import (
    make_member,
    read_page_data,
    write_ablation,
    write_images,
    write_run,
)
from tests.support import compute_member_distances, iter_reference_rankings


@pytest.fixture
def write_page(tmp_path, monkeypatch):
    """Write `tmp_path / "page.html"` for some sources. Figures are not rendered, to save time."""
    monkeypatch.setattr(html, "_make_data_url", lambda plot: "")

    def write_sources(*sources):
        runs, external_entries = read_sources(sources)
        return html.write_report(runs, tmp_path / "page.html", external_entries)

    return write_sources


def get_plot_texts(plot):
    artists = plot.figure.findobj(lambda artist: hasattr(artist, "get_text"))
    return [artist.get_text() for artist in artists]


def test_get_top_results_agrees_with_saved_scores(gmbff_run):
    results = Results.load(gmbff_run / "results.json")
    for row_index, row in enumerate(results.rows):
        per_query_results = results.per_query_results[row_index]
        top_results = [per_query_results.get_top_results(index) for index in range(row["queries"])]
        for k in (1, 5, 10):
            hits = [any(is_match for _, is_match in ranking[:k]) for ranking in top_results]
            assert 100 * sum(hits) / len(hits) == pytest.approx(row[f"Rank-{k}"])


def test_error_analysis_queries_match_reference_ranking(write_page, tmp_path):
    member = make_member()
    write_page(write_run(tmp_path / "run", member))
    (analysis,) = read_page_data(tmp_path / "page.html")["explorers"]
    rankings = list(iter_reference_rankings(compute_member_distances(member), member))
    gallery_offset = 30  # The image table lists the queries first.
    assert len(analysis["queries"]) > 20
    for query in analysis["queries"].values():
        order, hits = rankings[query["image"][0]]
        image_indices = order + gallery_offset
        match_index, match_rank, match_number, match_count = query["match"]
        assert match_index == image_indices[match_rank - 1]
        assert match_number == hits[:match_rank].sum()
        assert match_count == hits.sum()
        assert query["negative"] == [image_indices[~hits][0], np.argmin(hits) + 1]
        expected = [[index, is_match] for index, is_match in zip(image_indices[:10], hits)]
        assert query["topResults"]["0"] == expected


def test_error_analysis_finds_only_mislabeled_query(write_page, tmp_path):
    members = [make_member(seed, noise=0.1) for seed in range(3)]
    labels = members[0].query.labels.copy()
    labels[7] = (labels[7] + 1) % 12
    members = [replace(member, query=replace(member.query, labels=labels)) for member in members]
    write_page(write_run(tmp_path / "run", *members))
    (analysis,) = read_page_data(tmp_path / "page.html")["explorers"]
    queries_by_subset = {subset["name"]: subset["queries"] for subset in analysis["subsets"]}
    assert queries_by_subset["Likely label errors"] == [7]


def test_write_report_keeps_worst_queries_within_byte_limit(write_page, tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_BYTES", 200_000)
    monkeypatch.setattr(thumbnails, "LARGE_BUDGET", (30, (256, 112, 64)))
    monkeypatch.setattr(thumbnails, "SMALL_BUDGET", (20, (128, 64)))
    member = make_member(root=tmp_path, noise=9)
    for path in (*member.query.paths, *member.gallery.paths):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        Image.effect_noise((256, 256), 80).save(tmp_path / path)
    write_page(write_run(tmp_path / "run", member))
    data = read_page_data(tmp_path / "page.html")
    (analysis,) = data["explorers"]
    first_ranks = Results.load(tmp_path / "run/results.json").per_query_results[0].first_ranks
    failing_subset = analysis["subsets"][0]
    query_indices = failing_subset["queries"]
    assert failing_subset["total"] == (first_ranks > 1).sum() > len(query_indices) >= 8
    assert first_ranks[query_indices[:8]].tolist() == sorted(first_ranks, reverse=True)[:8]
    assert 50_000 < sum(map(len, data["thumbnails"])) <= 200_000
    assert all(image[-1] is not None for image in analysis["images"].values())


def test_write_report_reuses_thumbnails_to_list_all_failures(write_page, tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "LARGE_BUDGET", (150, (64,)))
    write_page(write_ablation(tmp_path, (9, 9), seed_count=2))
    analyses = read_page_data(tmp_path / "page.html")["explorers"]
    failing_subsets = [analysis["subsets"][0] for analysis in analyses]
    included_counts = [len(subset["queries"]) for subset in failing_subsets]
    assert included_counts == [subset["total"] for subset in failing_subsets]


@pytest.mark.parametrize(
    ("deleted_file", "notice"),
    [
        ("run/outcomes.npz", "outcomes.npz is missing"),
        ("query/3.jpg", "have moved or cannot be read"),
    ],
)
def test_write_report_explains_missing_file(deleted_file, notice, write_page, tmp_path):
    member = make_member(root=tmp_path, noise=9)
    write_images(member, tmp_path)
    write_run(tmp_path / "run", member)
    (tmp_path / deleted_file).unlink()
    write_page(tmp_path / "run")
    assert notice in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_report_command_saves_plots_and_omits_images(cli, attrdc_run, tmp_path):
    cli("report", attrdc_run, "-o", tmp_path / "r.html", "--plots", tmp_path, "--no-images")
    assert (tmp_path / "attrdc-Manifest-confusion_color.pdf").read_bytes().startswith(b"%PDF")
    assert "synthetic_00" not in (tmp_path / "r.html").read_text()


def test_write_report_gives_similar_run_names_distinct_plot_files(write_page, tmp_path):
    run_names = ("run 5", "run_5", "Run+5", "run.5")
    page = write_page(*(write_run(tmp_path / name, make_member()) for name in run_names))
    assert len({name.lower() for name in page.plots if name.endswith("by_camera")}) == 4


def test_plot_run_comparison_draws_every_seed(write_page, tmp_path):
    page = write_page(write_ablation(tmp_path, (1.0, 2.0)))
    plots = {
        name.rpartition("-")[2]: plot
        for name, plot in page.plots.items()
        if name.startswith("compared")
    }
    assert {"settings_mAP", "cmc", "loss", "validation"} < plots.keys()
    seed_scores = [line.get_xdata() for line in plots["settings_mAP"].figure.axes[0].lines[1::3]]
    files = sorted(tmp_path.glob("*/results.json"))
    assert np.ravel(seed_scores).tolist() == [Results.load(file).rows[0]["mAP"] for file in files]
    assert len(plots["loss"].figure.axes[0].lines) == 6


@pytest.mark.parametrize(
    ("noise_levels", "seed_count", "expected"),
    [
        ((1.0, 3.0), 3, "“noise0” leads with .* ahead of “noise1”. The lead is real: .* and seeds"),
        ((1.0, 3.0), 1, "The lead is real: .* Only several seeds"),
        ((2.0, 2.0), 1, "The lead may be chance"),
        ((2.0,), 1, "scores .* No other model"),
    ],
)
def test_build_summary_states_significance(
    noise_levels, seed_count, expected, write_page, tmp_path
):
    (summary,) = write_page(write_ablation(tmp_path, noise_levels, seed_count)).summary
    assert re.search(expected, summary)


def test_build_summary_rejects_lead_from_outlier_seed(write_page, tmp_path):
    for name, noise_levels in {"outlier": (0.1, 3.0), "baseline": (3.0, 3.0)}.items():
        for seed, noise in enumerate(noise_levels):
            member = replace(make_member(seed, noise=noise, name="net"), recipe=name, seed=seed)
            write_run(tmp_path / f"{name}_s{seed}", member)
    summary = write_page(tmp_path).summary[0]
    assert "may be chance" in summary
    assert "with other seeds it could vanish" in summary


def test_plot_cmc_labels_reranked_rows_and_keeps_member_colors(write_page, tmp_path):
    members = [make_member(seed) for seed in range(3)]
    base_run = write_run(tmp_path / "base", *members, roc=True)
    reranked_run = write_run(tmp_path / "reranked", members[2], members[1], rerank=Rerank())
    plots = write_page(base_run, reranked_run).plots
    base_plot = next(plot for name, plot in plots.items() if re.match("base.*cmc", name))
    reranked_plot = next(plot for name, plot in plots.items() if re.match("reranked.*cmc", name))
    assert "m2" in get_plot_texts(base_plot)
    assert "m2 (re-ranked)" in get_plot_texts(reranked_plot)
    expected_color = base_plot.figure.axes[0].lines[2].get_color()
    assert reranked_plot.figure.axes[0].lines[0].get_color() == expected_color
    assert any(name.endswith("-roc") for name in plots)
    assert "TPR@FPR=1e-02" in (tmp_path / "page.html").read_text()


def test_plot_map_by_attribute_sorts_worst_first_and_counts_unlabeled(write_page, tmp_path):
    member = make_member(queries=200, noise=0.1)
    cameras = np.arange(200) % 49 + 3
    cameras[0] = 99
    features = member.query.features.copy()
    features[0] = -features[0]
    query = replace(member.query, cameras=cameras, features=features)
    plots = write_page(write_run(tmp_path, replace(member, query=query))).plots
    camera_plot, color_plot = (plot for name, plot in plots.items() if "-by_" in name)
    assert camera_plot.figure.axes[0].get_yticklabels()[0].get_text() == "99 (1)"
    assert "100.0" in get_plot_texts(camera_plot)
    assert "best 10 of 50 are left out" in camera_plot.caption
    assert f"{(member.query.labels % 3 == 2).sum()} queries have no color" in color_plot.caption


@pytest.mark.parametrize(
    "template",
    ["resnet50_veri_256x256_seed{}_final_averaged", "{0}" + "x" * 70, "x" * 40 + "{}" + "x" * 40],
)
def test_shorten_labels_keeps_long_names_distinct(template):
    names = [template.format(index) for index in range(7)]
    labels = shorten_labels([*names, "mean fusion"], 24)
    assert len(set(labels)) == 8
    assert max(map(len, labels)) <= 28
    assert labels[-1] == "mean fusion"


def test_read_curves_deduplicates_iterations_after_resume(tmp_path):
    lines = [
        f'{{"iteration": {iteration}, "total_loss": {loss}}}'
        for iteration, loss in ((0, 3), (5, 9), (5, 2), (9, "NaN"))
    ]
    run = RunDirectory(tmp_path)
    run.metrics.write_text("\n".join([*lines, '{"iteration": 12, "tot']))
    assert read_curves(run) == {"total_loss": {0: 3, 5: 2}}


def test_confidence_interval_lower_bound_is_nearly_monotonic():
    rng = np.random.default_rng(0)
    for identity_count in (10, 13, 40, 200):
        for _ in range(20):
            identities = np.repeat(np.arange(identity_count), rng.integers(1, 9, identity_count))
            difficulty = rng.random(len(identities))
            difficulty += rng.random() * rng.random(identity_count)[identities]
            lower_bounds = [
                compute_confidence_interval(1.0 * (difficulty <= threshold), identities)[0]
                for threshold in np.sort(difficulty)[-40:]
            ]
            assert (np.maximum.accumulate(lower_bounds) - lower_bounds).max() < 0.05


def test_confidence_interval_of_perfect_score_has_highest_lower_bound():
    identities = np.arange(72) // 6
    single_miss_bound = compute_confidence_interval(1.0 * (np.arange(72) >= 1), identities)[0]
    perfect_bound = compute_confidence_interval(np.ones(72), identities)[0]
    assert single_miss_bound == perfect_bound == pytest.approx(0.712, abs=0.001)


def test_build_summary_claims_no_lead_for_reported_rows(write_page, tmp_path):
    (tmp_path / "rows.csv").write_text("dataset,model,mAP\nDepot,external,80\n")
    (summary,) = write_page(tmp_path / "rows.csv").summary
    assert re.fullmatch(r"The best reported score on Depot.* is 80.0% .*, by external.", summary)


@pytest.mark.parametrize(("max_columns", "has_column"), [(1, True), (0.5, False)])
def test_write_report_replaces_excess_config_columns_with_note(
    max_columns, has_column, write_page, tmp_path, monkeypatch
):
    monkeypatch.setattr(html, "MAX_CONFIG_COLUMNS", max_columns)
    write_page(write_ablation(tmp_path, (1.0, 2.0), seed_count=1))
    text = (tmp_path / "page.html").read_text("utf-8")
    assert ('data-label="INPUT.NOISE"' in text) == has_column
    assert ("differ in 1 config keys" in text) != has_column
