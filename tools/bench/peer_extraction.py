"""fast-reid's extraction on a GPU. This runs in the peer's process, which never imports fastvehicle."""

import multiprocessing
import time
from functools import cache
from typing import Any


@cache
def _build_config() -> Any:
    from fastreid.config import get_cfg

    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.BACKBONE.LAST_STRIDE", 2, "INPUT.SIZE_TEST", [224, 224]])
    cfg.MODEL.HEADS.NUM_CLASSES = 64
    return cfg


@cache
def _build_model(embedding_dimension: int) -> Any:
    from fastreid.modeling import build_model

    cfg = _build_config().clone()
    cfg.MODEL.HEADS.EMBEDDING_DIM = embedding_dimension
    return build_model(cfg).eval()


def time_extraction(
    files: list[str], embedding_dimensions: list[int], batch_size: int, worker_count: int
) -> float:
    """Return the seconds for one pass over `files`, which feeds one ResNet-50 for each dimension.

    The models run in mixed precision, and cuDNN has benchmarked every batch shape beforehand.
    """
    import torch

    from fastreid.data import CommDataset, build
    from fastreid.data.transforms import build_transforms

    torch.backends.cudnn.benchmark = True
    models = [_build_model(dimension) for dimension in embedding_dimensions]
    transforms = build_transforms(_build_config(), is_train=False)
    loader = build.DataLoaderX(
        0,
        dataset=CommDataset([(file, 0, 0) for file in files], transforms, relabel=False),
        batch_size=batch_size,
        collate_fn=build.fast_batch_collator,
        num_workers=worker_count,
        pin_memory=True,
        multiprocessing_context=multiprocessing.get_context("fork"),  # The quickest to start.
    )
    with torch.no_grad(), torch.autocast("cuda"):
        for size in {batch_size, len(files) % batch_size or batch_size}:
            for model in models:
                model(torch.zeros(size, 3, 224, 224, device="cuda")).cpu()
        started = time.perf_counter()
        # A model normalizes its input in place, so each gets a copy.
        features = [model(batch["images"].clone()) for batch in loader for model in models]
        for batch_features in features:
            batch_features.cpu()
        return time.perf_counter() - started
