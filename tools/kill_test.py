#!/usr/bin/env python
"""Kill and resume a training run at random times, and compare its weights with a reference run's.

A checkpoint is written at every step, so many of the kills interrupt a save.

example: python tools/kill_test.py --kills 30
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from fastvehicle.data.synthetic import generate_dataset
from fastvehicle.modeling.weights import read_tensors
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.workflows.train import run

BRANCH_NAMES = ("branch_16", "branch_32")


def train_model(run_directory: Path, manifest: Path, epoch_count: int) -> None:
    overrides = [
        *("MODEL.GMBFF.DIMS", [16, 32]),
        *("MODEL.BACKBONE.NAME", "build_tcbr_backbone"),
        *("MODEL.BACKBONE.FEAT_DIM", 100),
        *("SOLVER.MAX_EPOCH", epoch_count),
        *("SOLVER.IMS_PER_BATCH", 8),
        *("SOLVER.WARMUP_ITERS", 7),
        *("DATASETS.MANIFEST", manifest),
        *("OUTPUT_DIR", run_directory),
        *("MODEL.DEVICE", "cpu"),
        *("SOLVER.CHECKPOINT_SECONDS", 0),
    ]
    run("demo.yml", overrides, resume=True)


def get_progress(run_directory: Path) -> list[str]:
    """Return each branch's newest checkpoint name, or "z" if it is finished. Later sorts higher."""
    newest_names = []
    for branch in (run_directory / name for name in BRANCH_NAMES):
        names = [path.name for path in RunDirectory(branch).checkpoints]
        is_finished = (branch / "model_final.pth").exists()
        newest_names.append("z" if is_finished else max(names, default=""))
    return newest_names


def run_kill_test(scratch_directory: Path, max_kill_count: int, seed: int = 0) -> tuple[int, int]:
    """Return the number of kills, and how many of them left a partially written file."""
    # The server imports torch once, and each attempt is a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fastvehicle.workflows.train", "torch._dynamo", "torch.utils.tensorboard"]
    )
    manifest = generate_dataset(scratch_directory / "data", 12, 4)
    generator = random.Random(seed)
    killed_run = scratch_directory / "killed"
    reference_run = scratch_directory / "reference"

    def start_training(run_directory: Path) -> multiprocessing.process.BaseProcess:
        arguments = (run_directory, manifest, 1 + max_kill_count)
        process = context.Process(target=train_model, args=arguments)
        process.start()
        return process

    kill_count = 0
    partial_save_count = 0
    while kill_count < max_kill_count:
        previous_progress = get_progress(killed_run)
        process = start_training(killed_run)
        # Three kills in four wait for a new checkpoint. The fourth may interrupt the startup.
        if kill_count % 4 != 3:
            while get_progress(killed_run) == previous_progress and process.is_alive():
                time.sleep(0.005)
        time.sleep(generator.uniform(0, 0.25))
        if not process.is_alive():
            break
        process.kill()
        process.join()
        kill_count += 1
        partial_save_count += any(killed_run.rglob("*.partial"))
        progress = get_progress(killed_run)
        if any(current < previous for current, previous in zip(progress, previous_progress)):
            raise AssertionError(f"A kill lost a checkpoint: {previous_progress} -> {progress}.")
    for run_directory in (killed_run, reference_run):
        process = start_training(run_directory)
        process.join()
        if process.exitcode:
            raise AssertionError(f"The run in {run_directory} exited with {process.exitcode}.")
    for weights in (f"{name}/model_final.pth" for name in BRANCH_NAMES):
        expected = read_tensors(reference_run / weights)
        actual = read_tensors(killed_run / weights)
        for name, tensor in expected.items():
            if not tensor.equal(actual[name]):
                raise AssertionError(f"{weights} differs from the reference run's in {name}.")
    return kill_count, partial_save_count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        kill_count, partial_save_count = run_kill_test(Path(directory), args.kills, args.seed)
    print(f"{kill_count} kills, {partial_save_count} during a save: the weights are identical.")
    sys.exit(kill_count < args.kills)


if __name__ == "__main__":
    main()
