"""Arrays in memory, matrices of distances, tracks and ranked lists, at VeRi's size."""

from dataclasses import replace
from functools import partial

import numpy as np

import fastvehicle
from bench import peer_lists
from bench.harness import QUALITIES, VERI, Bench, copy_without_caches, make_synthetic_features
from bench.peer import time_call
from fastvehicle.ranking.feature_io import save_features

DIMENSION = 2048


def benchmark_arrays(bench: Bench) -> None:
    import torch

    features = make_synthetic_features(VERI, DIMENSION, QUALITIES["strong"])
    path = bench.scratch_directory / "arrays.npz"
    save_features(features, path)
    loaded = fastvehicle.load_features(path)
    array_dict = {key: values for key, values in np.load(path).items() if key != "meta"}
    tensor_dict = {key: torch.from_numpy(values) for key, values in array_dict.items()}
    file_seconds = time_call(lambda: fastvehicle.evaluate(copy_without_caches(loaded)), 7)[0]
    for label, member in (("arrays", array_dict), ("tensors", tensor_dict)):
        seconds = time_call(partial(fastvehicle.evaluate, member), 7)[0]
        bench.record_comparison(f"a dict of {label}, against a loaded file", file_seconds, seconds)

    query, gallery = (
        split.features / split.lengths[:, None].astype("f4") for split in features.splits.values()
    )
    peer_inputs = bench.save_peer_inputs(features)
    peer_seconds, peer_map = bench.run_in_peer(peer_lists.time_matrix_scoring, peer_inputs)
    matrix_dict = {key: values for key, values in array_dict.items() if not key.endswith("_f")}
    matrix_dict["distances"] = 1 - query @ gallery.T
    seconds, scores = time_call(partial(fastvehicle.evaluate, matrix_dict))
    note = f"mAP {peer_map:.2f} and {scores['mAP']:.2f}"
    bench.record_comparison("a matrix of distances", peer_seconds, seconds, note)


def benchmark_lists(bench: Bench) -> None:
    features = make_synthetic_features(VERI, DIMENSION, QUALITIES["weak"])
    gallery = features.gallery
    path = bench.save_peer_inputs(features)
    # A track is a vehicle's images from one camera.
    codes = np.unique(gallery.labels * 100 + gallery.cameras, return_inverse=True)[1]
    tracked = replace(features, gallery=replace(gallery, extras={"track": codes}))

    def evaluate_tracks(pooling: str) -> float:
        return fastvehicle.evaluate(copy_without_caches(tracked), tracks=pooling)["mAP"]

    def rank_gallery(top: int) -> None:
        fastvehicle.rank(copy_without_caches(features), top=top)

    for pooling in ("nearest", "mean"):
        peer_seconds, peer_map = bench.run_in_peer(
            peer_lists.time_track_scoring, path, codes, pooling
        )
        seconds, mean_ap = time_call(partial(evaluate_tracks, pooling))
        label = f"{codes.max() + 1} tracks, by {pooling}"
        note = f"mAP {peer_map:.2f} and {mean_ap:.2f}"
        bench.record_comparison(label, peer_seconds, seconds, note)
    for top in (10, 100):
        sort_seconds, topk_seconds = bench.run_in_peer(peer_lists.time_ranked_lists, path, top)
        seconds = time_call(partial(rank_gallery, top))[0]
        note = f"torch.topk in float32: {topk_seconds:.3f} s"
        bench.record_comparison(f"lists of {top}, against a sort", sort_seconds, seconds, note)
