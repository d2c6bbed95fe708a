"""Extraction, training, exports and the papers' timing tables. Weights are random."""

from functools import partial
from typing import Any

import numpy as np
import torch

import fastvehicle
from bench import peer
from bench.harness import VERI, Bench, make_synthetic_features
from bench.peer import time_call
from fastvehicle.attrdc.attribute_net import NETWORKS
from fastvehicle.config.loading import load_config
from fastvehicle.data.manifest import load_manifest
from fastvehicle.engine.build import build_network
from fastvehicle.engine.events import AsyncEventStorage
from fastvehicle.engine.model_loading import wrap_network
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.inference.model import Model, run_models
from fastvehicle.ranking.postprocess.dc import compute_dc_distances
from fastvehicle.utils.image import read_image
from fastvehicle.workflows.export import export

HAS_GPU = torch.cuda.is_available()


def _build_baseline_config(bench: Bench) -> Any:
    """Return the config of the model that the peer builds."""
    cfg = fastvehicle.get_cfg()
    cfg.merge_from_list(
        ["INPUT.SIZE_TRAIN", [224, 224], "INPUT.SIZE_TEST", [224, 224], "CUDNN_BENCHMARK", True]
    )
    cfg.MODEL.PRECISION = "auto"
    cfg.merge_from_list(
        ["MODEL.BACKBONE.LAST_STRIDE", 2, "OUTPUT_DIR", str(bench.scratch_directory / "run")]
    )
    cfg.DATASETS.merge_from_list(
        ["NAMES", ["Manifest"], "TESTS", ["Manifest"], "MANIFEST", str(bench.manifest)]
    )
    return cfg


def _list_train_items(bench: Bench) -> list[tuple[str, int, int]]:
    """Return the manifest's training images as fast-reid's (path, identity, camera) tuples."""
    dataset = load_manifest(bench.manifest)
    files = dataset.get_files(dataset.train)
    return [(file, int(label), 0) for file, label in zip(files, dataset.train.labels)]


def _measure_ms_per_image(model: Model, files: list[str]) -> float:
    warm_up_files = files if model.is_on_gpu else files[:16]
    run_models([model], warm_up_files, show_progress=False)
    seconds = time_call(partial(run_models, [model], files, show_progress=False), 1)[0]
    return 1000 * seconds / len(files)


def _build_random_model(cfg: Any) -> Model:
    return wrap_network(build_network(cfg, pretrained=False).eval(), cfg, "model", "model")


def _save_calibrated_model(bench: Bench, cfg: Any, image_file: str) -> str:
    """Save a network and its config, and return their `CONFIG:WEIGHTS` name.

    The batch-norm statistics come from `image_file`, so that the features stay in range.
    """
    network = build_network(cfg).train()
    with torch.no_grad():
        image = _build_random_model(cfg).card.preprocess(read_image(image_file))
        pixels = np.stack([np.asarray(image)] * 2)
        for layer in network.modules():
            layer.momentum = 1.0
        network.backbone(network.preprocess_image(torch.from_numpy(pixels).permute(0, 3, 1, 2)))
    weights_path = bench.scratch_directory / "model.pth"
    torch.save({"model": network.state_dict()}, weights_path)
    config_path = bench.scratch_directory / "model.yml"
    config_path.write_text(cfg.dump())
    return f"{config_path}:{weights_path}"


def benchmark_extraction(bench: Bench) -> None:
    """Compare extraction on the CPU. `gpu_extraction` does so on a GPU."""
    items = _list_train_items(bench)
    cfg = _build_baseline_config(bench)
    cfg.MODEL.DEVICE = "cpu"
    files = [item[0] for item in items]
    batch_sizes = (2, 4, 8, 16, 64)
    sample = items[:64]
    peer_ms, best_batch_size = min(
        (1000 * bench.run_in_peer(peer.time_cpu_extraction, sample, batch_size), batch_size)
        for batch_size in batch_sizes
    )
    source = _save_calibrated_model(bench, cfg, files[0])
    default_ms = _measure_ms_per_image(fastvehicle.load_model(source, device="cpu"), files)
    note = f"peer's best batch: {best_batch_size}"
    bench.record_comparison("ResNet-50, JPEG to features", peer_ms, default_ms, note, "ms")
    untuned_ms = min(
        1000 * bench.run_in_untuned_peer(peer.time_cpu_extraction, sample, batch_size)
        for batch_size in batch_sizes
    )
    bench.record_comparison("the same against glibc's defaults", untuned_ms, default_ms, unit="ms")
    float32_model = fastvehicle.load_model(source, device="cpu", precision="float32")
    float32_ms = _measure_ms_per_image(float32_model, files)
    bench.record_comparison("the same in float32", peer_ms, float32_ms, unit="ms")
    for name, int8 in (("export", False), ("int8 export", True)):
        export_directory = bench.scratch_directory / name
        export(source, export_directory, int8=int8)
        export_ms = _measure_ms_per_image(fastvehicle.load_model(export_directory), files)
        bench.record_comparison(f"the same from its {name}", peer_ms, export_ms, unit="ms")


def benchmark_training(bench: Bench) -> None:
    """Compare training steps on the CPU. `gpu_training` does so on a GPU."""
    warm_up_steps = 1
    timed_steps = 3
    peer_arguments = (_list_train_items(bench), warm_up_steps, timed_steps)
    peer_seconds = bench.run_in_peer(peer.time_cpu_training, *peer_arguments)
    cfg = _build_baseline_config(bench)
    cfg.MODEL.DEVICE = "cpu"
    trainer = fastvehicle.VehicleTrainer(cfg)
    trainer.iter = 0

    def run_steps(count: int) -> None:
        for _ in range(count):
            trainer.run_step()

    with AsyncEventStorage() as trainer.storage:
        run_steps(warm_up_steps)
        seconds = time_call(partial(run_steps, timed_steps), 1)[0] / timed_steps
    bench.record_comparison("ResNet-50, a step of 64 images", peer_seconds, seconds)
    untuned_seconds = bench.run_in_untuned_peer(peer.time_cpu_training, *peer_arguments)
    bench.record_comparison("the same against glibc's defaults", untuned_seconds, seconds)


def benchmark_branches(bench: Bench) -> None:
    """Measure GMBFF's Tables 1, 9 and 10."""
    for dimension in (128, 13824, 41088):
        features = make_synthetic_features(VERI, dimension, 3)
        seconds = time_call(partial(fastvehicle.evaluate, features, metric="euclidean"), 1)[0]
        label = f"Table 1: matching at {dimension} dimensions"
        bench.record_value(label, f"{VERI[0] / seconds:.0f} queries/s")
    configs = get_recipe(load_config("gmbff_veri.yml")).networks()
    models = [_build_random_model(cfg) for cfg in configs.values()]
    files = [item[0] for item in _list_train_items(bench)]
    if not HAS_GPU:
        files = files[:32]
    for name, model in zip(configs, models):
        milliseconds = _measure_ms_per_image(model, files)
        bench.record_value(f"Table 9: {name}", f"{milliseconds:.2f} ms/image")
    for count in range(2, 11):
        seconds = time_call(partial(run_models, models[:count], files, show_progress=False), 1)[0]
        milliseconds = 1000 * seconds / len(files)
        bench.record_value(f"Table 10: {count} branches", f"{milliseconds:.2f} ms/image")


def benchmark_attributes(bench: Bench) -> None:
    """Measure the speeds of the attribute paper's Table 3, with both streams."""
    files = [item[0] for item in _list_train_items(bench)]
    times = {}
    for name in NETWORKS:
        overrides = [
            *("MODEL.ATTRIBUTES.NETWORK", name),
            *("MODEL.ATTRIBUTES.COLORS", list("abcdefghij")),
            *("MODEL.ATTRIBUTES.TYPES", list("abcdefgh")),
        ]
        cfg = load_config("attribute_custom.yml", overrides)
        times[name] = _measure_ms_per_image(_build_random_model(cfg), files)
        bench.record_value(f"{name} with HSV at 96 px", f"{1000 / times[name]:.0f} images/s")
    bench.record_comparison("dense against ResNet-50", times["resnet50"], times["dense"], unit="ms")


def benchmark_dc(bench: Bench) -> None:
    random = np.random.default_rng(0)
    query = random.standard_normal((200, 7, 7, 100), np.float32)
    gallery = random.standard_normal((VERI[1], 7, 7, 100), np.float32)
    shortlists = random.integers(len(gallery), size=(len(query), 100))
    query_maps = torch.from_numpy(query).permute(0, 3, 1, 2).contiguous()
    gallery_maps = torch.from_numpy(gallery).permute(0, 3, 1, 2).contiguous()

    def compute_reference_distances() -> np.ndarray:
        rows = []
        for query_map, shortlist in zip(query_maps, shortlists):
            windows = (
                (query_map - gallery_maps[shortlist]).unfold(2, 3, 2).unfold(3, 3, 2).flatten(4)
            )
            extrema = (windows.abs().argmin(4, True), windows.abs().argmax(4, True))
            norms = [windows.gather(4, indices).flatten(1).norm(dim=1) for indices in extrema]
            rows.append((norms[0] + norms[1]) / 2)
        return torch.stack(rows).numpy()

    peer_seconds, expected = time_call(compute_reference_distances)
    seconds, actual = time_call(partial(compute_dc_distances, query, gallery, shortlists))
    note = f"differ by {abs(expected - actual).max():.0e}"
    bench.record_comparison("pairwise DC against unfold and gather", peer_seconds, seconds, note)
