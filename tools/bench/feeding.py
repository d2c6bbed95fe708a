"""The training loader's time on the host, and the run time of the strong recipe."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import torch

from bench import peer
from bench.harness import Bench
from bench.peer import time_call
from fastvehicle.config.loading import load_config
from fastvehicle.data.dataset import ImageTable
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.loader.build import TrainDataset
from fastvehicle.runs.directory import RunDirectory

VERI_TRAINING_IMAGES = 37_778
BATCH_SIZE = 64
SAMPLED_EPOCHS = 6


def _copy_images(bench: Bench, count: int) -> list[str]:
    """Return `count` distinct files, which are copies of the manifest's images."""
    sources = itertools.cycle(sorted(bench.manifest.parent.glob("*.jpg")))
    directory = bench.scratch_directory / f"copies{count}"
    directory.mkdir()
    return [str(shutil.copy(next(sources), directory / f"{index}.jpg")) for index in range(count)]


def _time_loader_epochs(config: str, files: list[str]) -> list[float]:
    """Return the single-core milliseconds per image in epochs 2 to 4, of batches for a GPU."""
    images = ImageTable.from_paths(files, labels=[str(row % 576) for row in range(len(files))])
    dataset = TrainDataset(load_config(config), images, on_device=True)
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
    image_count = len(files) // BATCH_SIZE * BATCH_SIZE
    batches = list(enumerate(order[:image_count].view(-1, BATCH_SIZE).tolist()))

    def load_epoch() -> None:
        for batch in batches:
            dataset[batch]

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    load_epoch()
    epoch_seconds = [time_call(load_epoch, 1)[0] for _ in range(3)]
    torch.set_num_threads(thread_count)
    return [1000 * seconds / image_count for seconds in epoch_seconds]


def benchmark_loader(bench: Bench) -> None:
    """Compare the single-core milliseconds per image."""
    files = _copy_images(bench, VERI_TRAINING_IMAGES)
    config = "gmbff_veri.yml"
    second_epoch_ms, *later_epochs_ms = _time_loader_epochs(config, files)
    input_yaml = load_config(config).INPUT.dump()
    peer_ms = 1000 * bench.run_in_peer(peer.time_loader, files[:1024], input_yaml)
    label = "no augmentation, VeRi's size: second epoch"
    bench.record_comparison(label, peer_ms, second_epoch_ms, unit="ms")
    bench.record_comparison("the same in later epochs", peer_ms, min(later_epochs_ms), unit="ms")


def _time_training(bench: Bench, config: object, run_name: str, *overrides: object) -> float:
    """Return the seconds of `fastvehicle train` in a new process with an empty cache."""
    command = [
        *(sys.executable, "-m", "fastvehicle", "train", "--config-file", config),
        *("MODEL.BACKBONE.PRETRAIN", False),
        *("MODEL.DEVICE", "cpu"),
        *("OUTPUT_DIR", bench.scratch_directory / run_name),
        *overrides,
    ]
    cache_directory = bench.scratch_directory / f"{run_name}_cache"
    started = time.perf_counter()
    subprocess.run(
        list(map(str, command)),
        env={**os.environ, "FASTVEHICLE_CACHE": str(cache_directory)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - started


def benchmark_recipe(bench: Bench) -> None:
    """Train on 494 images and test on 520, the sizes of the real dataset in docs/results.md."""
    lines = ["path,id,camera,split"]
    for index in range(1014):
        identity, camera = divmod(index, 2)
        file = bench.scratch_directory / f"recipe_{index}.jpg"
        render_vehicle(identity, camera, 0).save(file)
        lines.append(f"{file},{identity},{camera},{'train' if index < 494 else 'test'}")
    manifest = bench.scratch_directory / "recipe.csv"
    manifest.write_text("\n".join(lines))
    data = ["DATASETS.MANIFEST", manifest]
    short_seconds = _time_training(bench, "strong_custom.yml", "short", *data)

    # The long recipe is extrapolated from its first epochs.
    config = Path(__file__).with_name("strong_long.yml")
    long_seconds = _time_training(bench, config, "long", *data, "SOLVER.MAX_EPOCH", SAMPLED_EPOCHS)
    log_text = RunDirectory(bench.scratch_directory / "long").log.read_text()
    end_times = list(map(datetime.fromisoformat, re.findall(r"\[(.*)\] Epoch ", log_text)))
    epoch_duration = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
    epoch_count = load_config(config).SOLVER.MAX_EPOCH
    long_seconds += (epoch_count - SAMPLED_EPOCHS) * epoch_duration.total_seconds()
    note = f"the peer is {config.name}, from {SAMPLED_EPOCHS} of its {epoch_count} epochs"
    bench.record_comparison("strong_custom.yml, to its report", long_seconds, short_seconds, note)
