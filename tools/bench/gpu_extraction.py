"""JPEG files to features on a GPU, beside fast-reid. Weights are random."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench.harness import Bench
from bench.peer import time_call
from bench.peer_extraction import time_extraction
from fastvehicle.config.loading import load_config
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.build import build_network
from fastvehicle.engine.model_loading import wrap_network
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.inference.model import run_models
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.utils.image import read_image
from fastvehicle.utils.parallel import get_core_count, map_in_threads

from fastreid.config import CfgNode

IMAGE_COUNT = 13_312  # VeRi's 13,257 query and gallery images, rounded up to whole batches.
DISTINCT_IMAGE_COUNT = 512
PEER_BATCH_SIZES = (128, 256)


def encode_jpeg(seed: int) -> bytes:
    """Return a textured JPEG of 100 to 500 px a side. The mean size is about 245 x 215."""
    random = np.random.default_rng(seed)
    width = np.clip(random.lognormal(np.log(225), 0.38), 100, 500)
    height = np.clip(width * random.uniform(0.73, 1.03), 100, 500)
    pixels = np.asarray(render_vehicle(seed, seed % 8, 0).resize((int(width), int(height))))
    noise = random.normal(0, 4, (*pixels.shape[:2], 1))
    stream = io.BytesIO()
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(stream, "JPEG", quality=90)
    return stream.getvalue()


def write_jpeg_files(directory: Path) -> list[str]:
    """Write `IMAGE_COUNT` files and return their paths. Contents repeat, which no reader exploits."""
    directory.mkdir()
    contents = list(map_in_threads(encode_jpeg, range(DISTINCT_IMAGE_COUNT)))
    paths = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    for index, path in enumerate(paths):
        path.write_bytes(contents[index % len(contents)])
    return [str(path) for path in paths]


def build_calibrated_network(cfg: CfgNode, files: list[str]) -> TorchModel:
    """Return a random network whose batch norm statistics keep activations in range on `files`."""
    module = build_network(cfg, pretrained=False)
    size = tuple(cfg.INPUT.SIZE_TEST)
    pixels = torch.from_numpy(np.stack([read_image(file).resize(size) for file in files]))
    for layer in module.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        module.backbone.train()(module.preprocess_image(pixels.permute(0, 3, 1, 2)))
    return wrap_network(module.eval(), cfg, "model", "model")


def find_best_peer_settings(bench: Bench, files: list[str]) -> tuple[float, int, int]:
    """Return the peer's best (seconds, batch size, worker count) for one ResNet-50."""

    def measure(batch_size: int, worker_count: int) -> tuple[float, int, int]:
        seconds = bench.run_in_peer(time_extraction, files, [0], batch_size, worker_count)
        return seconds, batch_size, worker_count

    first_count, *other_counts = dict.fromkeys(max(1, get_core_count() * n // 4) for n in (3, 2, 4))
    best = min(measure(batch_size, first_count) for batch_size in PEER_BATCH_SIZES)
    return min([best, *(measure(best[1], worker_count) for worker_count in other_counts)])


def benchmark_gpu_extraction(bench: Bench) -> None:
    """Each time is one whole call, after a first call that builds kernels and starts our workers."""
    if not torch.cuda.is_available():
        bench.record_value("JPEG to features on a GPU", "skipped: torch finds no GPU")
        return
    files = write_jpeg_files(bench.scratch_directory / "gpu_extraction")

    def compare(work: str, peer_seconds: float, seconds: float, note: str) -> None:
        rates = f"{len(files) / seconds:.0f} images/s against {len(files) / peer_seconds:.0f}"
        bench.record_comparison(work, peer_seconds, seconds, f"{rates}; {note}")

    configs = list(get_recipe(load_config("gmbff_veri.yml")).networks().values())
    dimensions = [cfg.MODEL.HEADS.EMBEDDING_DIM for cfg in configs]
    single_config = configs[0].clone()
    single_config.MODEL.HEADS.EMBEDDING_DIM = 0
    single, *branches = (
        build_calibrated_network(cfg, files[:8]) for cfg in (single_config, *configs)
    )

    peer_seconds, batch_size, worker_count = find_best_peer_settings(bench, files)
    extract_single = partial(run_models, [single], files, show_progress=False)
    first_seconds = time_call(extract_single, 1)[0]
    note = f"peer's batch size {batch_size}, {worker_count} workers"
    compare("ResNet-50, JPEG to features", peer_seconds, time_call(extract_single)[0], note)
    bench.record_value("the same, our first call in the process", f"{first_seconds:.2f} s")

    # Ten models are bound by the GPU, where the largest batch is the fastest.
    batch_size = max(PEER_BATCH_SIZES)
    peer_seconds = bench.run_in_peer(time_extraction, files, dimensions, batch_size, worker_count)
    run_models(branches, files[:2048], show_progress=False)
    seconds = time_call(partial(run_models, branches, files, show_progress=False), 1)[0]
    note = f"peer's batch size {batch_size}, {worker_count} workers"
    compare("ten branches, JPEG to features", peer_seconds, seconds, note)
