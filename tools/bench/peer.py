"""fast-reid, shimmed only enough to run. This runs in a process that never imports fastvehicle."""

import collections
import collections.abc
import itertools
import shutil
import subprocess
import sys
import time
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def time_call(function: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """Call `function` `repeats` times. Returns the minimum seconds and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
    return min(times), result


def initialize_process(fastreid_directory: Path, scratch_directory: Path) -> None:
    """Make a private copy of `fastreid_directory` importable in this process."""
    shutil.copytree(fastreid_directory, scratch_directory / "unpatched" / "fastreid")
    sys.path.insert(0, str(scratch_directory / "unpatched"))
    sys.modules["torch._six"] = types.SimpleNamespace(string_classes=str)
    collections.Mapping = collections.abc.Mapping
    warnings.simplefilter("ignore")
    assert "fastvehicle" not in sys.modules


def get_gpu_name() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else ""


def compile_cython_ranking() -> Callable[..., Any]:
    """Compile fast-reid's Cython ranking if necessary, and return its `evaluate_cy`."""
    source_directory = Path(sys.path[0], "fastreid", "evaluation", "rank_cylib")
    if not list(source_directory.glob("rank_cy.*.so")):
        setup_script = (
            "from setuptools import setup, Extension; import numpy; setup(ext_modules=[Extension("
            "'rank_cy', ['rank_cy.pyx'], include_dirs=[numpy.get_include()])], py_modules=[])"
        )
        subprocess.run(
            [sys.executable, "-c", setup_script, "build_ext", "-i"],
            cwd=source_directory,
            check=True,
            capture_output=True,
        )
    from fastreid.evaluation.rank_cylib.rank_cy import evaluate_cy

    return evaluate_cy


def load_inputs(path: Path) -> tuple[Any, Any, list[np.ndarray]]:
    """Return the query and gallery tensors, and the four label arrays that `evaluate_cy` takes."""
    import torch

    with np.load(path) as data:
        labels = [data[name] for name in ("query_id", "gallery_id", "query_cam", "gallery_cam")]
        return torch.from_numpy(data["query_f"]), torch.from_numpy(data["gallery_f"]), labels


def time_scoring(
    path: Path, metric: str, repeats: int, copies: list[tuple[int, int]] | None = None
) -> tuple[float, float]:
    """Return the seconds and the mAP of `build_dist` and the ranking.

    `copies` holds each member's (dimension, repeat count), to build the explicit MFM vector.
    """
    import torch

    evaluate = compile_cython_ranking()
    from fastreid.utils.compute_dist import build_dist

    query, gallery, labels = load_inputs(path)
    if copies:
        dimensions, counts = zip(*copies)

        def repeat_members(features: torch.Tensor) -> torch.Tensor:
            members = zip(features.split(dimensions, 1), counts)
            return torch.cat([member for member, count in members for _ in range(count)], 1)

        query = repeat_members(query)
        gallery = repeat_members(gallery)
    seconds, result = time_call(
        lambda: evaluate(build_dist(query, gallery, metric), *labels, 50, False), repeats
    )
    return seconds, 100 * float(np.mean(result[1]))


def time_evaluator(
    evaluator_class: type, cfg: Any, path: Path, repeats: int
) -> tuple[float, float]:
    """Return the seconds and the mAP of an evaluator, fed the features in batches of 128."""
    import torch

    query, gallery, labels = load_inputs(path)
    features = torch.cat([query, gallery])
    ids = torch.from_numpy(np.concatenate(labels[:2]))
    cameras = torch.from_numpy(np.concatenate(labels[2:]))
    names = [f"images/{row}.jpg" for row in range(len(features))]

    def run_evaluator() -> float:
        evaluator = evaluator_class(cfg, len(query))
        for start in range(0, len(names), 128):
            rows = slice(start, start + 128)
            batch = {"targets": ids[rows], "camids": cameras[rows], "img_paths": names[rows]}
            evaluator.process(batch, features[rows])
        return evaluator.evaluate()["mAP"]

    return time_call(run_evaluator, repeats)


def time_reid_evaluator(path: Path, settings: list[Any]) -> tuple[float, float]:
    compile_cython_ranking()
    from fastreid.config import get_cfg
    from fastreid.evaluation import ReidEvaluator

    cfg = get_cfg()
    cfg.merge_from_list(settings)
    return time_evaluator(ReidEvaluator, cfg, path, 1 if settings else 2)


def time_torch_product(path: Path) -> float:
    """Return the seconds of the faster of MKL's and oneDNN's float32 products."""
    import torch

    query, gallery, _ = load_inputs(path)
    out = torch.empty(len(query), len(gallery))
    packed = (query.to_mkldnn(), gallery.to_mkldnn())
    mkl_seconds = time_call(lambda: torch.mm(query, gallery.T, out=out), 1)[0]
    onednn_seconds = time_call(lambda: torch.nn.functional.linear(*packed), 2)[0]
    return min(mkl_seconds, onednn_seconds)


def time_jaccard(path: Path) -> float:
    import torch

    from fastreid.utils.compute_dist import compute_jaccard_distance

    features = torch.nn.functional.normalize(torch.cat(load_inputs(path)[:2]))
    return time_call(lambda: compute_jaccard_distance(features, k1=20, k2=6, search_option=3), 1)[0]


def time_veriwild_listing(root: Path) -> float:
    from fastreid.data.datasets import VeRiWild

    return time_call(lambda: VeRiWild(str(root)))[0]


def time_loader(files: list[str], input_yaml: str) -> float:
    """Return the single-core seconds per image of fast-reid's loader, with INPUT `input_yaml`.

    fast-reid lacks our LOW_RESOLUTION and TONE, so it is spared their cost.
    """
    import torch

    from fastreid.config import CfgNode, get_cfg
    from fastreid.data import CommDataset, build
    from fastreid.data.transforms import build_transforms

    cfg = get_cfg()
    thread_count = torch.get_num_threads()
    cfg.INPUT = CfgNode.load_cfg(input_yaml)
    dataset = CommDataset([(file, 0, 0) for file in files], build_transforms(cfg, True))
    loader = torch.utils.data.DataLoader(dataset, 64, collate_fn=build.fast_batch_collator)
    torch.set_num_threads(1)
    seconds = time_call(lambda: sum(1 for _ in loader), 2)[0]
    torch.set_num_threads(thread_count)
    return seconds / len(files)


def _build_model_and_loader(
    items: list[tuple], batch_size: int, is_train: bool
) -> tuple[Any, Any, Any]:
    import torch

    from fastreid.config import get_cfg
    from fastreid.data import CommDataset, build
    from fastreid.data.transforms import build_transforms
    from fastreid.modeling import build_model

    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.LAST_STRIDE", 2])
    cfg.merge_from_list(["INPUT.SIZE_TRAIN", [224, 224], "INPUT.SIZE_TEST", [224, 224]])
    cfg.MODEL.HEADS.NUM_CLASSES = 64
    dataset = CommDataset(items, build_transforms(cfg, is_train), relabel=is_train)
    # fast-reid's DataLoaderX requires CUDA.
    loader = torch.utils.data.DataLoader(dataset, batch_size, collate_fn=build.fast_batch_collator)
    return cfg, build_model(cfg).train(is_train), loader


def time_cpu_extraction(items: list[tuple], batch_size: int) -> float:
    """Return the seconds per image, from JPEG files."""
    import torch

    _, model, loader = _build_model_and_loader(items, batch_size, is_train=False)
    with torch.no_grad():
        model(torch.zeros(batch_size, 3, 224, 224, device=model.device))
        return time_call(lambda: [model(batch).cpu() for batch in loader], 1)[0] / len(items)


def time_cpu_training(items: list[tuple], warm_up_steps: int, steps: int) -> float:
    """Return the seconds per step of 64 images. With contiguous parameters nothing is learned."""
    from fastreid.engine.train_loop import SimpleTrainer
    from fastreid.solver import build_optimizer
    from fastreid.utils.events import EventStorage

    batch_items = list(itertools.islice(itertools.cycle(items), 64 * (warm_up_steps + steps + 1)))
    cfg, model, loader = _build_model_and_loader(batch_items, 64, is_train=True)
    trainer = SimpleTrainer(model, loader, *build_optimizer(cfg, model, contiguous=False))
    with EventStorage():
        time_call(trainer.run_step, warm_up_steps)
        return time_call(lambda: time_call(trainer.run_step, steps), 1)[0] / steps


def time_gpu_training(items: list[tuple], embedding_dim: int, worker_count: int) -> float:
    """Return the seconds per step of a GMBFF branch in AMPTrainer, from JPEG files.

    Adam gets one parameter group, which is faster than fast-reid's group for each tensor.
    """
    import torch

    from fastreid.config import get_cfg
    from fastreid.data import CommDataset, build
    from fastreid.data.transforms import build_transforms
    from fastreid.engine.train_loop import AMPTrainer
    from fastreid.modeling import build_model
    from fastreid.utils.events import EventStorage

    warm_up_steps = 30
    timed_steps = 100
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.BACKBONE.LAST_STRIDE", 2, "INPUT.SIZE_TRAIN", [224, 224]])
    cfg.MODEL.HEADS.merge_from_list(["EMBEDDING_DIM", embedding_dim, "WITH_BNNECK", True])
    cfg.MODEL.HEADS.NUM_CLASSES = len({item[1] for item in items})
    torch.backends.cudnn.benchmark = True
    items = list(itertools.islice(itertools.cycle(items), 64 * (warm_up_steps + timed_steps)))
    loader = build.DataLoaderX(
        0,
        dataset=CommDataset(items, build_transforms(cfg, True)),
        batch_size=64,
        shuffle=True,
        collate_fn=build.fast_batch_collator,
        num_workers=worker_count,
        multiprocessing_context="fork",
        pin_memory=True,
    )
    model = build_model(cfg).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    trainer = AMPTrainer(model, loader, optimizer, None)
    with EventStorage():
        time_call(trainer.run_step, warm_up_steps)
        return time_call(lambda: time_call(trainer.run_step, timed_steps), 1)[0] / timed_steps
