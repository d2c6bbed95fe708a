"""Refining and linking."""

from functools import partial
from pathlib import Path

import numpy as np

import fastvehicle
from bench import peer
from bench.harness import (
    QUALITIES,
    VERI,
    WILD_10000,
    Bench,
    copy_without_caches,
    make_synthetic_features,
    run_in_new_process,
)
from bench.peer import time_call
from bench.size import format_peak_memory
from fastvehicle.ranking.features import FeatureSet, Split
from fastvehicle.utils.tables import format_csv_rows

TRACK_COUNT = 100_000
CAMERA_COUNT = 20


def _evaluate_refinement(features: FeatureSet) -> str:
    """Score with refinement, and return a summary of its effect."""
    scores = fastvehicle.evaluate(copy_without_caches(features), refine=True)
    assert scores.choice is not None
    stage = scores.choice.method.last_stage
    return f"mAP {scores.plain['mAP']:.1f} to {scores['mAP']:.1f} by {stage}"


def benchmark_refine(bench: Bench) -> None:
    # At this quality the k-reciprocal stage is selected, which is the slowest choice.
    features = make_synthetic_features(VERI, 2048, QUALITIES["strong"])
    peer_seconds = bench.run_in_peer(peer.time_jaccard, bench.save_peer_inputs(features))
    seconds, summary = time_call(partial(_evaluate_refinement, features), 2)
    note = f"{summary}; ours includes the scoring"
    bench.record_comparison("VeRi, 2048 dimensions", peer_seconds, seconds, note)


def _measure_large_refinement() -> str:
    features = make_synthetic_features(WILD_10000, 512, 5.0)
    seconds, summary = time_call(partial(_evaluate_refinement, features), 1)
    return f"{seconds:.0f} s, {format_peak_memory()}; {summary}"


def benchmark_refine_large(bench: Bench) -> None:
    measurement = run_in_new_process(_measure_large_refinement)
    bench.record_value("VERI-Wild 10000, 512 dimensions", measurement)


def _measure_linking(directory: Path, dimension: int) -> str:
    """Link vehicles that pass one to six cameras. The time includes writing the report."""
    random = np.random.default_rng(0)
    rows = np.arange(TRACK_COUNT)
    track_counts = random.integers(1, 7, TRACK_COUNT)
    ids = np.repeat(rows, track_counts)[:TRACK_COUNT]
    cameras = rows % CAMERA_COUNT
    paths = np.char.add(rows.astype(str), ".jpg")
    # Like a network's, these features have a far lower rank than their dimension.
    latents = random.standard_normal((ids[-1] + 1, 128), np.float32)[ids]
    latents += 0.6 * random.standard_normal(latents.shape, np.float32)
    features = latents @ random.standard_normal((128, dimension), np.float32)
    images = Split(features, ids, cameras, paths)
    records = zip(paths, ids, cameras, range(TRACK_COUNT), random.uniform(0, 86_400, TRACK_COUNT))
    manifest = directory / "tracks.csv"
    manifest.write_text(format_csv_rows([("path", "id", "camera", "track", "time"), *records]))
    seconds, linked = time_call(
        lambda: fastvehicle.link(FeatureSet(images, images), manifest, directory / "linked.csv"), 1
    )
    return f"{seconds:.0f} s, {format_peak_memory()}; F1 {linked.scores['F1']:.1f}"


def benchmark_link(bench: Bench) -> None:
    measurement = run_in_new_process(_measure_linking, bench.scratch_directory, 2048)
    label = f"{TRACK_COUNT:,} tracks from {CAMERA_COUNT} cameras, 2048 dimensions"
    bench.record_value(label, measurement)
