"""The HTML report of ten members at VeRi's size, and the leaderboard and report of an ablation."""

from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from bench.harness import QUALITIES, VERI, Bench, copy_without_caches, make_synthetic_features
from bench.peer import time_call
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import MFM_REPEATS
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import build_comparison_tasks
from fastvehicle.workflows.evaluate import analyze_fusion, publish_results, score_tables
from fastvehicle.workflows.reports import leaderboard, write_report


def _add_image_paths(bench: Bench, member: FeatureSet) -> FeatureSet:
    splits = {
        role: replace(split, paths=np.array([f"{role}{row}.jpg" for row in range(len(split))]))
        for role, split in member.splits.items()
    }
    return replace(member.with_splits(splits), root=str(bench.scratch_directory), ms_per_image=2.0)


def _score_members(members: list[FeatureSet], run: RunDirectory | None) -> None:
    """Do the work of the `evaluate` command, with `-o` if `run` is not None."""
    tasks = build_comparison_tasks(list(map(copy_without_caches, members)), ScoringOptions("mfm"))
    results = score_tables([tasks], bool(run))
    if run:
        publish_results(results, run)


def _benchmark_ten_members(bench: Bench, label: str, quality: float) -> None:
    members = [
        _add_image_paths(bench, make_synthetic_features(VERI, dimension, quality / 2.5))
        for dimension in MFM_REPEATS
    ]
    run = RunDirectory(bench.scratch_directory / label)
    scoring_seconds = time_call(partial(_score_members, members, None), 2)[0]
    total_seconds = time_call(partial(_score_members, members, run), 2)[0]
    bench.record_value(
        f"page, correlation and selection, {label}",
        f"{total_seconds - scoring_seconds:.1f} s beyond scoring's {scoring_seconds:.1f} s; "
        f"{run.report.stat().st_size / 1e6:.1f} MB",
    )
    scores = evaluate_features(members, ScoringOptions("mfm"))
    analysis_seconds = time_call(partial(analyze_fusion, Results(), scores), 1)[0]
    report_seconds = time_call(partial(write_report, run.path, run.report), 1)[0]
    bench.record_value(
        f"the same apart from scoring, {label}",
        f"{analysis_seconds:.1f} s for the analyses without cached distances, "
        f"{report_seconds:.1f} s for the page",
    )


def benchmark_page(bench: Bench) -> None:
    # Noise compresses worse than any photograph.
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).resize((256, 224)).save(bench.scratch_directory / "noise.jpg")
    for role, count in zip(("query", "gallery"), VERI):
        for row in range(count):
            (bench.scratch_directory / f"{role}{row}.jpg").symlink_to("noise.jpg")
    for label, quality in QUALITIES.items():
        _benchmark_ten_members(bench, label, quality)

    runs_directory = bench.scratch_directory / "ablation"
    for seed in range(9):
        setting = seed // 3
        member = _add_image_paths(
            bench, make_synthetic_features(VERI, 256, 2.5 + setting / 2, seed)
        )
        member = replace(
            member, name=f"setting{setting}_seed{seed}", recipe=str(setting), seed=seed
        )
        results = score_tables([build_comparison_tasks([member], ScoringOptions())])
        results.save(RunDirectory(runs_directory / member.name))
    seconds = time_call(partial(leaderboard, runs_directory))[0]
    bench.record_value("leaderboard of nine runs", f"{seconds:.2f} s")
    report_path = runs_directory / "all.html"
    seconds = time_call(partial(write_report, runs_directory, report_path), 1)[0]
    megabytes = report_path.stat().st_size / 1e6
    bench.record_value("page of nine runs", f"{seconds:.1f} s; {megabytes:.1f} MB")
