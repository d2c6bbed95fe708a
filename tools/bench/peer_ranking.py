"""fast-reid's fastest ways to score on a machine with a GPU. These run in the peer's process."""

from pathlib import Path

import numpy as np

from bench.peer import compile_cython_ranking, time_call


def load_inputs(directory: Path) -> tuple:
    import torch

    query, gallery = (
        torch.from_numpy(np.load(directory / f"{role}.npy")) for role in ("query", "gallery")
    )
    with np.load(directory / "labels.npz") as labels:
        return query, gallery, list(labels.values())


def time_scoring(directory: Path, metric: str, repeats: int) -> dict[str, float]:
    """Return mAP, and the seconds of the ranking and of `build_dist` on CPU and on GPU tensors.

    ReidEvaluator passes CPU tensors. The GPU's time includes the upload and the download.
    """
    import torch

    evaluate = compile_cython_ranking()
    from fastreid.utils.compute_dist import build_dist

    query, gallery, labels = load_inputs(directory)
    cpu_seconds, distances = time_call(lambda: build_dist(query, gallery, metric), repeats)
    gpu_seconds = np.inf
    if torch.cuda.is_available():
        build_dist(query[:64].cuda(), gallery[:64].cuda(), metric)
        gpu_seconds = time_call(lambda: build_dist(query.cuda(), gallery.cuda(), metric), repeats)[
            0
        ]
        torch.cuda.empty_cache()
    rank_seconds, result = time_call(lambda: evaluate(distances, *labels, 50, False), repeats)
    mean_ap = 100 * float(np.mean(result[1], dtype=np.float64))
    return {"cpu": cpu_seconds, "gpu": gpu_seconds, "ranking": rank_seconds, "mAP": mean_ap}


def time_reranking(directory: Path) -> dict[str, tuple[float, float]]:
    """Return the seconds and mAP of each re-ranker that runs here, with distances and ranking."""
    import faiss
    import torch

    evaluate = compile_cython_ranking()
    from fastreid.evaluation.rerank import re_ranking
    from fastreid.utils.compute_dist import build_dist, compute_jaccard_distance

    query, gallery, labels = load_inputs(directory)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    build_dist(query[:64].to(device), gallery[:64].to(device), "euclidean")

    def run_re_ranking() -> np.ndarray:
        features = torch.nn.functional.normalize(torch.cat([query, gallery]).to(device))
        distances = np.sqrt(build_dist(features, features, "euclidean").clip(min=0))
        count = len(query)
        blocks = (distances[:count, count:], distances[:count, :count], distances[count:, count:])
        return re_ranking(*blocks)

    def run_jaccard() -> np.ndarray:
        features = torch.nn.functional.normalize(torch.cat([query, gallery]))
        search_option = 2 if faiss.get_num_gpus() else 3
        jaccard = compute_jaccard_distance(features, k1=20, k2=6, search_option=search_option)
        cosine = build_dist(query.to(device), gallery.to(device), "cosine")
        return 0.7 * jaccard[: len(query), len(query) :] + 0.3 * cosine

    results = {}
    for name, rerank in {"re_ranking": run_re_ranking, "jaccard": run_jaccard}.items():
        seconds, result = time_call(lambda run=rerank: evaluate(run(), *labels, 50, False), 1)
        results[name] = (seconds, 100 * float(np.mean(result[1], dtype=np.float64)))
    return results
