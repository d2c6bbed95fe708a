"""Scoring, fusion, selection, correlation, re-ranking and startup time."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import fastvehicle
from bench import peer
from bench.harness import (
    QUALITIES,
    VERI,
    WILD_3000,
    Bench,
    copy_without_caches,
    make_synthetic_features,
)
from bench.peer import time_call
from fastvehicle.ranking.distances import EmbeddingDistance
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import MFM_REPEATS
from fastvehicle.ranking.knn import find_neighbors
from fastvehicle.ranking.vectors import ConcatenatedFeatures

MAIN_SCRIPT = "import sys; from fastvehicle.cli.main import main; main(sys.argv[1:]); "
SCIPY_QUERY_COUNT = 100


def _compute_map(members: list[FeatureSet], **options: Any) -> float:
    return fastvehicle.evaluate(list(map(copy_without_caches, members)), **options)["mAP"]


def _make_branch_features(quality: float) -> list[FeatureSet]:
    return [make_synthetic_features(VERI, dimension, quality / 2.5) for dimension in MFM_REPEATS]


def _time_peer_mfm(bench: Bench, members: list[FeatureSet]) -> tuple[float, float]:
    """Return the peer's seconds and mAP on the explicit MFM concatenation of `members`."""
    copies = [(member.dimension, MFM_REPEATS[member.dimension]) for member in members]
    splits = {
        role: split.with_features(np.hstack([member.splits[role].features for member in members]))
        for role, split in members[0].splits.items()
    }
    path = bench.save_peer_inputs(replace(members[0].with_splits(splits), metric="euclidean"))
    return bench.run_in_peer(peer.time_scoring, path, "euclidean", 1, copies)


def _time_fastest_product(bench: Bench, features: FeatureSet, peer_inputs: Path) -> float:
    """Return the seconds of the query-gallery product, in the faster of NumPy and torch."""
    query = features.query.features
    gallery = features.gallery.features
    out = np.empty((len(query), len(gallery)), np.float32)
    numpy_seconds = time_call(partial(np.matmul, query, gallery.T, out=out))[0]
    return min(numpy_seconds, bench.run_in_peer(peer.time_torch_product, peer_inputs))


def benchmark_scoring(bench: Bench) -> None:
    datasets = (("VeRi", VERI, 3, 5), ("VERI-Wild 3000", WILD_3000, 1, 3))
    for name, size, peer_repeats, repeats in datasets:
        for dimension in (512, 2048):
            for quality_name, quality in QUALITIES.items():
                features = make_synthetic_features(size, dimension, quality)
                path = bench.save_peer_inputs(features)
                peer_seconds, peer_map = bench.run_in_peer(
                    peer.time_scoring, path, "cosine", peer_repeats
                )
                seconds, mean_ap = time_call(partial(_compute_map, [features]), repeats)
                note = f"mAP {peer_map:.2f} and {mean_ap:.2f}"
                if dimension == 2048:
                    product_seconds = _time_fastest_product(bench, features, path)
                    note += f"; {seconds / product_seconds:.2f}x the bare product"
                label = f"{name}, {dimension} dimensions, {quality_name}"
                bench.record_comparison(label, peer_seconds, seconds, note)

    _benchmark_many_matches(bench)


def _benchmark_many_matches(bench: Bench) -> None:
    if sys.platform != "linux":
        return
    path = bench.scratch_directory / "many.npz"
    save_features(make_synthetic_features((20_000, 20_000, 5), 128, 1.2), path)
    # A child's ru_maxrss starts at its parent's size, so the peak is read from /proc.
    script = MAIN_SCRIPT + "print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", script, "evaluate", str(path)]
    seconds, output = time_call(lambda: subprocess.check_output(command, text=True), 1)
    peak_megabytes = int(output.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    bench.record_value(
        "20,000 x 20,000 of five identities", f"{seconds:.0f} s; peak {peak_megabytes:.0f} MB"
    )


def benchmark_fusion(bench: Bench) -> None:
    for quality_name, quality in QUALITIES.items():
        members = _make_branch_features(quality)
        fused_seconds, peer_map = _time_peer_mfm(bench, members)
        seconds, mean_ap = time_call(partial(_compute_map, members, fusion="mfm"), 2)
        note = f"mAP {peer_map:.2f} and {mean_ap:.2f}"
        bench.record_comparison(f"ten-branch MFM, {quality_name}", fused_seconds, seconds, note)
        # Every branch is about 4096 wide once repeated, so a candidate's cost is linear in its size.
        single_seconds = _time_peer_mfm(bench, members[3:4])[0]
        peer_seconds = sum(
            (10 - step) * (single_seconds + (fused_seconds - single_seconds) * step / 9)
            for step in range(10)
        )
        note = "peer: 55 candidates, from a sample of 2"
        for split in ("test", "folds"):
            seconds = time_call(partial(fastvehicle.select, members, fusion="mfm", on=split), 1)[0]
            label = f"greedy selection on {split}, {quality_name}"
            bench.record_comparison(label, peer_seconds, seconds, note)


def _compute_negative_products(members: list[FeatureSet]) -> list[np.ndarray]:
    return [-member.query.features @ member.gallery.features.T for member in members]


def _correlate_with_scipy(features: FeatureSet, matrices: list[np.ndarray]) -> None:
    """Compute the rank correlations of the first `SCIPY_QUERY_COUNT` rows of `matrices`."""
    for row in range(SCIPY_QUERY_COUNT):
        is_match = features.gallery.labels == features.query.labels[row]
        keep_mask = ~is_match | (features.gallery.cameras != features.query.cameras[row])
        ranks = stats.rankdata([matrix[row, keep_mask] for matrix in matrices], "ordinal", axis=1)
        for subset in (slice(None), is_match[keep_mask], ~is_match[keep_mask]):
            np.corrcoef(ranks[:, subset])


def benchmark_correlation(bench: Bench) -> None:
    for quality_name, quality in QUALITIES.items():
        members = _make_branch_features(quality)
        product_seconds, matrices = time_call(partial(_compute_negative_products, members), 1)
        sample_seconds = time_call(partial(_correlate_with_scipy, members[0], matrices), 1)[0]
        peer_seconds = product_seconds + sample_seconds * VERI[0] / SCIPY_QUERY_COUNT
        seconds = time_call(partial(fastvehicle.rank_correlation, members), 2)[0]
        label = f"ten members against SciPy, {quality_name}"
        note = f"peer: from {SCIPY_QUERY_COUNT} queries"
        bench.record_comparison(label, peer_seconds, seconds, note)


def benchmark_rerank(bench: Bench) -> None:
    import faiss

    for quality_name, quality in QUALITIES.items():
        features = make_synthetic_features(VERI, 2048, quality)
        peer_seconds = bench.run_in_peer(peer.time_jaccard, bench.save_peer_inputs(features))
        seconds = time_call(partial(_compute_map, [features], rerank=True), 2)[0]
        label = f"VeRi, 2048 dimensions, {quality_name}"
        bench.record_comparison(label, peer_seconds, seconds, "ours includes the scoring")
    gallery = features.gallery.features
    metric = EmbeddingDistance(
        ConcatenatedFeatures.from_array(gallery),
        ConcatenatedFeatures.from_array(gallery),
        "euclidean",
    )
    peer_seconds = time_call(lambda: faiss.knn(gallery, gallery, 21), 1)[0]
    seconds = time_call(lambda: find_neighbors(metric, 21), 1)[0]
    bench.record_comparison("neighbours against faiss", peer_seconds, seconds)


def benchmark_startup(bench: Bench) -> None:
    path = bench.scratch_directory / "small.npz"
    save_features(make_synthetic_features((50, 300, 25), 128, 3), path)
    script = MAIN_SCRIPT + "print('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "evaluate", str(path)]
    seconds, output = time_call(lambda: subprocess.check_output(command, text=True))
    bench.record_value(
        "evaluate on a small file, whole process",
        f"{seconds:.2f} s; imports torch: {output.split()[-1]}",
    )
