"""Every feature through each interface, on a small and a large input that no other section uses."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fastvehicle
from bench import peer
from bench.harness import Bench
from bench.peer import time_call
from bench.sweep_inputs import LARGE, SMALL, Inputs, write_inputs
from fastvehicle.config.loading import load_config

# The command-line arguments, and the equivalent Python call if the API has one. OUT in an argument
# is replaced with a new output path, and the call receives such a path.
Job = tuple[list[Any], Callable[[Path], Any] | None]
OUT = "<out>"


@contextmanager
def _use_empty_cache(bench: Bench) -> Iterator[Path]:
    """Point FASTVEHICLE_CACHE at a new directory, and yield an unused output path in it."""
    directory = tempfile.mkdtemp(dir=bench.scratch_directory)
    os.environ["FASTVEHICLE_CACHE"] = directory
    yield Path(directory, "out")
    os.environ["FASTVEHICLE_CACHE"] = str(bench.scratch_directory)


def _time_job(bench: Bench, label: str, job: Job) -> Path:
    """Record the time of `job` through each interface. Returns the command's output path."""
    arguments, call = job
    with _use_empty_cache(bench) as command_output:
        command = [sys.executable, "-m", "fastvehicle"]
        command += [str(argument).replace(OUT, str(command_output)) for argument in arguments]
        seconds = time_call(lambda: subprocess.run(command, check=True, capture_output=True), 1)[0]
    timings = f"command {seconds:6.2f} s"
    if call:
        with _use_empty_cache(bench) as call_output:
            seconds = time_call(lambda: call(call_output), 1)[0]
        timings += f"  Python {seconds:6.2f} s"
    bench.record_value(label, timings)
    return command_output


def _build_ranking_jobs(inputs: Inputs) -> dict[str, Job]:
    files = inputs.members

    def make_scoring_job(members: list[Path], *flags: Any, **options: Any) -> Job:
        return ["evaluate", *members, *flags], lambda _: fastvehicle.evaluate(members, **options)

    return {
        "evaluate": make_scoring_job(files[:1]),
        "evaluate, ten draws": make_scoring_job([inputs.draws]),
        "fuse three": make_scoring_job(files),
        "learned weights": make_scoring_job(files, "--fusion", "learned", fusion="learned"),
        "re-ranking": make_scoring_job(files[:1], "--rerank", rerank=True),
        "refining": make_scoring_job(files[:1], "--refine", refine=True),
        "travel times": make_scoring_job(
            files[:1], "--travel-times", inputs.travel_manifest, travel_times=inputs.travel_manifest
        ),
        "tracks": make_scoring_job(files[:1], "--tracks", "nearest", tracks="nearest"),
        "validation scores": make_scoring_job(files[:1], "--on", "val", on="val"),
        "a distance matrix": make_scoring_job([inputs.matrix]),
        "rank, ten each": (
            ["rank", files[0], "--top", 10, "-o", f"{OUT}.csv"],
            lambda _: fastvehicle.rank(files[0], top=10),
        ),
        "query expansion": make_scoring_job(files[:1], "--expand", expansion=True),
        "camera centring": make_scoring_job(files[:1], "--centre-cameras", centre_cameras=True),
        "ROC": make_scoring_job(files[:1], "--roc", roc=True),
        "hard filter": make_scoring_job(files[:1], "--filter", "hard", filter="hard"),
        "soft filter": make_scoring_job(files[:1], "--filter", "soft", filter="soft"),
        "pairwise DC": make_scoring_job([inputs.maps], "--dc", dc=True),
        "correlate": (["correlate", *files], lambda _: fastvehicle.rank_correlation(files)),
        "select": (["select", *files], lambda _: fastvehicle.select(files)),
    }


def _benchmark_ranking(bench: Bench, size_name: str, inputs: Inputs) -> None:
    for name, job in _build_ranking_jobs(inputs).items():
        _time_job(bench, f"{size_name}: {name}", job)
    fusion_job = (["evaluate", *inputs.members, "-o", OUT], None)
    run = _time_job(bench, f"{size_name}: fuse three, with a report", fusion_job)
    leaderboard_job = (["leaderboard", run], lambda _: fastvehicle.leaderboard(run))
    _time_job(bench, f"{size_name}: leaderboard", leaderboard_job)
    report_job = (
        ["report", run, "-o", f"{OUT}.html"],
        lambda out: fastvehicle.write_report(run, f"{out}.html"),
    )
    _time_job(bench, f"{size_name}: report", report_job)


def _benchmark_models(bench: Bench, size_name: str, inputs: Inputs) -> None:
    def time_job(
        name: str, arguments: list[Any], call: Callable[[Path], Any] | None = None
    ) -> Path:
        return _time_job(bench, f"{size_name}: {name}", (arguments, call))

    config = "strong_small_custom.yml"
    data = inputs.manifest
    image_directory = inputs.image_directory
    overrides = ["DATASETS.MANIFEST", data, "MODEL.BACKBONE.PRETRAIN", False, "SOLVER.MAX_EPOCH", 1]
    time_job("check", ["check", data])
    run = time_job(
        "train an epoch, and score",
        ["train", "--config-file", config, *overrides, "OUTPUT_DIR", OUT],
        lambda out: fastvehicle.VehicleTrainer(
            load_config(config, [*overrides, "OUTPUT_DIR", out])
        ).train(),
    )
    time_job(
        "embed", ["embed", run, data, "-o", f"{OUT}.npz"], lambda _: fastvehicle.embed(run, data)
    )
    unlabeled_overrides = [
        *overrides,
        "MODEL.META_ARCHITECTURE",
        "Unlabelled",
        "DATASETS.TESTS",
        [],
    ]
    time_job(
        "train an epoch without identities",
        ["train", "--config-file", config, *unlabeled_overrides, "OUTPUT_DIR", OUT],
        lambda out: fastvehicle.VehicleTrainer(
            load_config(config, [*unlabeled_overrides, "OUTPUT_DIR", out])
        ).train(),
    )
    time_job(
        "link",
        ["link", run, "--data", data, "-o", f"{OUT}.csv"],
        lambda out: fastvehicle.link(run, data, f"{out}.csv"),
    )
    video = inputs.footage / "north.mp4"
    tracks = inputs.footage / "north.txt"
    time_job(
        "crops",
        ["crops", video, tracks, "--camera", "north", "-o", OUT],
        lambda out: fastvehicle.crops(video, tracks, "north", out),
    )
    time_job("export for a tracker", ["export", run, "-o", OUT, "--for", "ultralytics"])
    exported = time_job("export", ["export", run, "-o", OUT])
    time_job("export to int8", ["export", run, "-o", OUT, "--int8"])
    query = next(image_directory.rglob("*.jpg"))
    for model_type, model in (("run", run), ("export", exported)):
        index = time_job(
            f"index, from the {model_type}",
            ["index", model, image_directory, "-o", OUT],
            lambda out, model=model: fastvehicle.open_index(out, model).add(image_directory),
        )
        time_job(
            f"search, from the {model_type}",
            ["search", index, query],
            lambda _, index=index: fastvehicle.open_index(index).search(query),
        )
    time_job(
        "calibrate, from the export",
        ["calibrate", index, image_directory, "--false-match-rate", 0.3],
        lambda _: fastvehicle.open_index(index).calibrate(image_directory, 0.3),
    )


def _benchmark_evaluator(bench: Bench, size_name: str, inputs: Inputs) -> None:
    """Call the evaluator as a trainer does: `process` for each batch, then `evaluate`."""
    path = bench.save_peer_inputs(inputs.integer_labeled)
    for name, settings in (("evaluator", []), ("evaluator with AQE", ["TEST.AQE.ENABLED", True])):
        cfg = fastvehicle.get_cfg()
        cfg.merge_from_list([*settings, "DATASETS.TESTS", ["Sweep"]])
        seconds, mean_ap = peer.time_evaluator(fastvehicle.FusionEvaluator, cfg, path, 2)
        peer_seconds, peer_map = bench.run_in_peer(peer.time_reid_evaluator, path, settings)
        note = f"mAP {peer_map:.2f} and {mean_ap:.2f}"
        bench.record_comparison(f"{size_name}: {name}, in a trainer", peer_seconds, seconds, note)


def benchmark_sweep(bench: Bench) -> None:
    logging.getLogger("fastreid").setLevel(logging.INFO)  # Stops trainers logging to the terminal.
    for modules in ("numpy", "torch", "torch, torchvision"):
        command = [sys.executable, "-c", f"import {modules}"]
        seconds = time_call(partial(subprocess.run, command, check=True), 2)[0]
        bench.record_value(f"a process that only imports {modules}", f"{seconds:.2f} s")
    for size_name, sizes in (("small", SMALL), ("large", LARGE)):
        inputs = write_inputs(bench.scratch_directory / size_name, sizes)
        if sizes is SMALL:  # Kernels compile once after an install, and load once in a process.
            for _, call in _build_ranking_jobs(inputs).values():
                call(bench.scratch_directory)
        _benchmark_ranking(bench, size_name, inputs)
        _benchmark_evaluator(bench, size_name, inputs)
        _benchmark_models(bench, size_name, inputs)
