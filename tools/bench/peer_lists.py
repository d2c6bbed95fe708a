"""fast-reid baselines for distance matrices, tracks and ranked lists. Runs in the peer's process."""

from pathlib import Path

import numpy as np

from bench.peer import compile_cython_ranking, load_inputs, time_call


def time_matrix_scoring(path: Path) -> tuple[float, float]:
    """Return the seconds and the mAP of ranking a precomputed distance matrix."""
    evaluate = compile_cython_ranking()
    from fastreid.utils.compute_dist import build_dist

    query, gallery, labels = load_inputs(path)
    distances = build_dist(query, gallery, "cosine")
    seconds, result = time_call(lambda: evaluate(distances, *labels, 50, False))
    return seconds, 100 * float(np.mean(result[1]))


def time_track_scoring(path: Path, codes: np.ndarray, pooling: str) -> tuple[float, float]:
    """Return the seconds and the mAP of image-to-track scoring, for 0-based track `codes`."""
    import torch

    evaluate = compile_cython_ranking()
    from fastreid.utils.compute_dist import build_dist

    query, gallery, (query_ids, ids, query_cameras, cameras) = load_inputs(path)

    def score_tracks() -> tuple[np.ndarray, ...]:
        first_rows = np.unique(codes, return_index=True)[1]
        index = torch.from_numpy(codes)
        if pooling == "mean":
            normalized = torch.nn.functional.normalize(gallery)
            sums = torch.zeros(len(first_rows), normalized.shape[1]).index_add_(
                0, index, normalized
            )
            distances = build_dist(query, sums, "cosine")
        else:
            image_distances = torch.from_numpy(build_dist(query, gallery, "cosine"))
            minima = torch.full((len(query), len(first_rows)), torch.inf)
            distances = minima.scatter_reduce_(
                1, index.expand_as(image_distances), image_distances, "amin"
            ).numpy()
        return evaluate(
            distances, query_ids, ids[first_rows], query_cameras, cameras[first_rows], 50, False
        )

    seconds, result = time_call(score_tracks)
    return seconds, 100 * float(np.mean(result[1]))


def time_ranked_lists(path: Path, top: int) -> tuple[float, float]:
    """Return the seconds for top-k lists by a full sort, as in fast-reid, and by `torch.topk`."""
    import torch

    from fastreid.utils.compute_dist import build_dist

    query, gallery, _ = load_inputs(path)
    sort_seconds = time_call(lambda: np.argsort(build_dist(query, gallery, "cosine"))[:, :top])[0]
    normalize = torch.nn.functional.normalize
    topk_seconds = time_call(lambda: (normalize(query) @ normalize(gallery).T).topk(top))[0]
    return sort_seconds, topk_seconds
