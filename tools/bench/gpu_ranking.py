"""Ranking on the default device against fast-reid, from features in host memory to scores."""

from functools import partial
from pathlib import Path

import numpy as np

import fastvehicle
from bench import peer_ranking
from bench.harness import (
    QUALITIES,
    VERI,
    WILD_10000,
    Bench,
    copy_without_caches,
    make_synthetic_features,
)
from bench.peer import time_call
from fastvehicle.backends.device import get_default_device
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import MFM_REPEATS

# fast-reid ranks float32 distances, so near ties may fall differently.
MAP_TOLERANCE = 0.01


def save_inputs(directory: Path, members: list[FeatureSet], repeats: list[int]) -> Path:
    """Write the members' features side by side, each repeated, for the peer's process."""
    for role in ("query", "gallery"):
        arrays = [m.splits[role].features for m, n in zip(members, repeats) for _ in range(n)]
        np.save(directory / f"{role}.npy", np.hstack(arrays))
    query, gallery = members[0].query, members[0].gallery
    np.savez(directory / "labels.npz", query.labels, gallery.labels, query.cameras, gallery.cameras)
    return directory


def time_evaluate(
    members: list[FeatureSet], peer_map: float, **options: object
) -> tuple[float, str]:
    """Return our best seconds and a note on both scores. Raises if the scores differ."""
    evaluate = partial(fastvehicle.evaluate, device=get_default_device(), **options)
    seconds, scores = time_call(
        lambda: evaluate([copy_without_caches(member) for member in members]), 4
    )
    note = f"mAP {peer_map:.3f} and {scores['mAP']:.3f}"
    if abs(scores["mAP"] - peer_map) > MAP_TOLERANCE:
        raise RuntimeError(f"The scores differ: {note}.")
    return seconds, note


def compare_scoring(
    bench: Bench, work: str, members: list[FeatureSet], peer: dict[str, float], **options: object
) -> None:
    seconds, note = time_evaluate(members, peer["mAP"], **options)
    evaluator_seconds = peer["cpu"] + peer["ranking"]
    note += f"; {evaluator_seconds / seconds:.1f}x with the peer's distances on the CPU, as its"
    note += f" evaluator has them ({evaluator_seconds:.2f} s)"
    bench.record_comparison(work, min(peer["cpu"], peer["gpu"]) + peer["ranking"], seconds, note)


def compare_fusion(bench: Bench) -> None:
    members = [
        make_synthetic_features(VERI, size, QUALITIES["strong"] / 2.5) for size in MFM_REPEATS
    ]
    inputs = save_inputs(bench.scratch_directory, members, list(MFM_REPEATS.values()))
    peer = bench.run_in_peer(peer_ranking.time_scoring, inputs, "euclidean", 2)
    compare_scoring(bench, "ten-branch MFM at VeRi's size", members, peer, fusion="mfm")


def compare_large_gallery(bench: Bench) -> None:
    members = [make_synthetic_features(WILD_10000, 2048, QUALITIES["strong"])]
    inputs = save_inputs(bench.scratch_directory, members, [1])
    peer = bench.run_in_peer(peer_ranking.time_scoring, inputs, "cosine", 1)
    compare_scoring(bench, "VERI-Wild 10000, 2048 dimensions", members, peer)


def compare_reranking(bench: Bench) -> None:
    members = [make_synthetic_features(VERI, 2048, QUALITIES["strong"] / 2)]
    peer = bench.run_in_peer(
        peer_ranking.time_reranking, save_inputs(bench.scratch_directory, members, [1])
    )
    # compute_jaccard_distance is a variant of the algorithm, so only re_ranking's score is ours.
    seconds, note = time_evaluate(members, peer["re_ranking"][1], rerank=True)
    note += "".join(f"; {name} {result[0]:.1f} s" for name, result in peer.items())
    peer_seconds = min(result[0] for result in peer.values())
    bench.record_comparison("re-ranking at VeRi's size", peer_seconds, seconds, note)


def benchmark_gpu_ranking(bench: Bench) -> None:
    compare_fusion(bench)
    compare_large_gallery(bench)
    compare_reranking(bench)
