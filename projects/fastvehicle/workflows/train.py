"""`run`: train every network of a config, finalize the model, then score it. Also the demo."""

import gc
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from fastvehicle.backends.device import list_usable_gpus
from fastvehicle.compat.internals import get_process_group, redirect_log
from fastvehicle.config.compatibility import check_output_directory, dump_config
from fastvehicle.config.defaults import get_cfg, make_editable_copy
from fastvehicle.config.loading import load_config
from fastvehicle.data.checks import validate_dataset
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.data.synthetic import generate_dataset
from fastvehicle.engine.build import build_network, check_config
from fastvehicle.engine.context import TrainingContext
from fastvehicle.engine.evaluator import build_member_loader
from fastvehicle.engine.events import log_environment
from fastvehicle.engine.fastreid_interop import find_teacher_weights
from fastvehicle.engine.finalize import require_validation
from fastvehicle.engine.hooks import ValidationHook
from fastvehicle.engine.launch import (
    DistributedConfig,
    WorkerContext,
    distribute_jobs,
    is_torchrun_process,
)
from fastvehicle.engine.loader.build import TrainLoader
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.engine.solver import resolve_max_epoch
from fastvehicle.modeling.weights import load_weights
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import PathLike, write_text
from fastvehicle.utils.logging import logger, training_logger
from fastvehicle.workflows.evaluate_run import (
    finalize_run,
    load_evaluation_target,
    load_test_datasets,
    score_and_record,
)
from fastvehicle.workflows.trainer import VehicleTrainer

from fastreid.config import CfgNode
from fastreid.utils import comm

# Each network's config, by its subdirectory of the run. A run's only network is named ".".
NetworkConfigs = Mapping[str, CfgNode]
DEMO_TRAIN_VEHICLE_COUNT = 200
DEMO_TEST_VEHICLE_COUNT = 100
# The remaining time is shown only if the previous network trained for longer than this.
MIN_SECONDS_FOR_ETA = 5


def run(
    config: PathLike | CfgNode,
    overrides: Sequence[Any] = (),
    *,
    eval_only: bool = False,
    resume: bool = False,
    devices: Sequence[str] = (),
) -> Results:
    """Train, finalize and score a config's model, as `fastvehicle train` does.

    With several processes, all of them call this, and only rank 0 gets result rows.

    Args:
        config: A config file, the name of a shipped one, or a loaded config.
        overrides: Alternating keys and values, which replace those of a file.
        eval_only: Score MODEL.WEIGHTS, or the run in OUTPUT_DIR, without training.
        resume: Continue the run in OUTPUT_DIR. A finished one is only scored.
        devices: Several devices, such as "cuda:0" and "cuda:1", over which to distribute the networks.
            Each gets a new process, so a script that gives this needs a `__main__` guard.

    Example:
        >>> results = run("demo.yml", ["DATASETS.MANIFEST", "cars.csv", "SOLVER.MAX_EPOCH", 1])
        >>> [row.model for row in results.rows]
        ['branch_128', 'branch_256', 'branch_512', 'SFM', 'MFM']
    """
    is_loaded = isinstance(config, CfgNode)
    cfg = make_editable_copy(config) if is_loaded else load_config(config, overrides)
    check_config(cfg)
    network_cfgs = {} if eval_only else _build_network_configs(cfg)
    context = TrainingContext.from_config(cfg, network_cfgs.values())
    data = context.data
    loader = build_member_loader(cfg)
    test_datasets = load_test_datasets(context)
    for dataset in test_datasets:
        if eval_only or dataset.name not in cfg.DATASETS.NAMES:
            validate_dataset(dataset)
    _log_dataset_descriptions(context, eval_only)

    if eval_only:
        validation_datasets = data.get_validation_datasets(_drop_training_only_datasets(cfg))
        if not (test_datasets or validation_datasets):
            raise UserError("--eval-only needs a dataset in DATASETS.TESTS, or validation images.")
        target = load_evaluation_target(context, Path(cfg.MODEL.WEIGHTS or cfg.OUTPUT_DIR))
        return score_and_record(context, target, loader, test_datasets, validation_datasets)

    for network_cfg in (cfg, *network_cfgs.values()):
        image_count = len(data.get_training_images(network_cfg))
        resolve_max_epoch(network_cfg, image_count // network_cfg.SOLVER.IMS_PER_BATCH)
    _check_before_training(context, network_cfgs, resume)
    training_hashes = TrainingImageHashes.union(
        [data.inherited_hashes, *map(data.compute_training_hashes, network_cfgs.values())]
    )
    for dataset in test_datasets:  # Leakage is reported now, not after the training.
        loader.check_leakage(dataset, get_process_group(), training_hashes)
    with ExitStack() as locks:
        if comm.is_main_process():
            _acquire_run_directories(
                context, network_cfgs, locks, resume, lock_networks=not devices
            )
        _train_networks(context, network_cfgs, resume, devices)
        data.resident_images.release()
        target = finalize_run(context, network_cfgs)
        validation_datasets = data.get_validation_datasets(cfg)
        return score_and_record(context, target, loader, test_datasets, validation_datasets)


def train_demo(output_directory: Path) -> Results:
    """Generate a synthetic dataset and run demo.yml on it. A second call resumes the first."""
    manifest = output_directory / "synthetic" / "manifest.csv"
    if not manifest.exists():
        vehicle_count = DEMO_TRAIN_VEHICLE_COUNT + DEMO_TEST_VEHICLE_COUNT
        logger.info(f"Generating {vehicle_count} synthetic vehicles in {manifest.parent}")
        generate_dataset(manifest.parent, DEMO_TRAIN_VEHICLE_COUNT, DEMO_TEST_VEHICLE_COUNT)
    overrides = ["DATASETS.MANIFEST", manifest, "OUTPUT_DIR", output_directory]
    return run("demo.yml", overrides, resume=True)


def select_network_devices(cfg: CfgNode, distributed: DistributedConfig) -> list[str]:
    """Return the devices that each train separate networks, or [] to train them sequentially.

    The default is every usable GPU, unless MODEL.DEVICE names one or --num-gpus sets a count. With
    fewer networks than --num-gpus, or with several machines, the processes split each batch instead.
    """
    network_count = len(get_recipe(cfg).networks())
    process_count = distributed.processes
    if distributed.machines > 1 or is_torchrun_process() or process_count > network_count:
        return []
    if cfg.MODEL.DEVICE == "cuda":
        devices = list_usable_gpus()
    elif cfg.MODEL.DEVICE == "cpu":
        devices = ["cpu"] * process_count
    else:
        return []
    max_count = network_count if process_count == 1 else process_count
    devices = devices[:max_count]
    return devices if len(devices) >= max(2, process_count) else []


def _build_network_configs(cfg: CfgNode) -> NetworkConfigs:
    """Return the recipe's network configs, each with its OUTPUT_DIR and MODEL.WEIGHTS resolved."""
    recipe_cfgs = get_recipe(cfg).networks()
    network_cfgs = {name: network_cfg.clone() for name, network_cfg in recipe_cfgs.items()}
    for name, network_cfg in network_cfgs.items():
        network_cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR, name))
        if name != ".":
            network_cfg.TEST.FUSION = get_cfg().TEST.FUSION
            network_cfg.TEST.PCA.DIM = 0
        if RunDirectory(network_cfg.OUTPUT_DIR).has_weights:
            continue
        if network_cfg.MODEL.WEIGHTS and Path(network_cfg.MODEL.WEIGHTS).is_dir():
            source_run = RunDirectory(network_cfg.MODEL.WEIGHTS) / name
            source_run.read_spec()  # Raises for an unfinished run.
            network_cfg.MODEL.WEIGHTS = str(source_run.weights)
    return network_cfgs


def _log_dataset_descriptions(context: TrainingContext, eval_only: bool) -> None:
    """Log how the labels of each dataset in use were parsed."""
    cfg = context.cfg
    names = cfg.DATASETS.TESTS if eval_only else [*cfg.DATASETS.NAMES, *cfg.DATASETS.TESTS]
    datasets = [context.data[name] for name in dict.fromkeys(names)]
    for dataset in datasets:
        if dataset.description and comm.is_main_process():
            message = dataset.description
            if dataset.is_auto_split:
                message += " It names no splits, so half of it is held out for testing."
            logger.info(message)


def _drop_training_only_datasets(cfg: CfgNode) -> CfgNode:
    """Return a copy whose DATASETS.NAMES has only test datasets, unless DATASETS.TESTS is empty."""
    cfg = cfg.clone()
    test_names = cfg.DATASETS.TESTS
    cfg.DATASETS.NAMES = [
        name for name in cfg.DATASETS.NAMES if name in test_names or not test_names
    ]
    return cfg


def _check_before_training(
    context: TrainingContext, network_cfgs: NetworkConfigs, resume: bool
) -> None:
    """Raise now any error that a later network or the finalization would raise."""
    cfg = context.cfg
    data = context.data
    run = context.run
    if not resume or run.training or run.has_network:
        check_output_directory(cfg, data.digest, resume and "." in network_cfgs)
    if run.is_finished:
        metadata = [(run / name).training for name in run.read_spec().networks]
        if any(training and training.data_digest != data.digest for training in metadata):
            raise UserError(f"Cannot resume {run.path}: the dataset lists other images or labels.")
    require_validation(context)
    weight_count = len(cfg.TEST.FUSION.WEIGHTS)
    member_count = 1 + len(cfg.TEST.FUSION.MEMBERS)
    if context.recipe.fuses:
        context.recipe.fusion(context.build_scoring(), [])
    elif weight_count not in (0, member_count):
        raise UserError(
            f"TEST.FUSION.WEIGHTS must have {member_count} entries, one for each member, "
            f"got {weight_count}."
        )
    # The objects below are built only for the checks that building them performs.
    for network_cfg in network_cfgs.values():
        check_config(network_cfg)
        find_teacher_weights(network_cfg)
        check_output_directory(network_cfg, data.digest, resume)
        ValidationHook(context.with_config(network_cfg))
        if (
            len(network_cfgs) > 1
            and network_cfg.SOLVER.MAX_EPOCH
            and not RunDirectory(network_cfg.OUTPUT_DIR).has_weights
        ):
            weights = network_cfg.MODEL.WEIGHTS
            if weights:
                load_weights(build_network(network_cfg, pretrained=False), weights, fine_tune=True)
            TrainLoader(network_cfg, data.get_training_images(network_cfg), data.resident_images)
    comm.synchronize()


def _acquire_run_directories(
    context: TrainingContext,
    network_cfgs: NetworkConfigs,
    locks: ExitStack,
    resume: bool,
    lock_networks: bool,
) -> None:
    """Lock the networks' directories in `locks`. If any is locked already, raise and write nothing.

    Only with `resume` may other processes train other networks of the same run concurrently.
    Without `lock_networks`, the worker processes that train the networks acquire the locks.
    """
    run = context.run
    run.check_not_locked(networks=not resume or "." in network_cfgs)
    for name in network_cfgs:
        (run / name).check_not_locked()
    if lock_networks:
        for name in network_cfgs:
            locks.enter_context((run / name).lock_for_writing())
    if "." not in network_cfgs and not run.has_weights:
        write_text(run.config, dump_config(context.cfg))


def _train_networks(
    context: TrainingContext, network_cfgs: NetworkConfigs, resume: bool, devices: Sequence[str]
) -> None:
    """Train the unfinished networks: in parallel on `devices`, or else sequentially."""
    cfg = context.cfg
    run = context.run
    parent_run = None if "." in network_cfgs else run
    process_group = get_process_group()
    # All processes follow rank 0's view of which networks are finished.
    pending_names = [
        name for name in network_cfgs if not process_group.all_gather((run / name).is_finished)[0]
    ]
    if pending_names and parent_run is not None:
        with redirect_log(run.log):
            log_environment(context.data.get_used_datasets(cfg))
            training_logger.debug(
                f"Training {', '.join(pending_names)} on {', '.join(devices) or cfg.MODEL.DEVICE}."
            )
    if comm.is_main_process():
        for name in network_cfgs.keys() - pending_names:
            network_run = run / name
            logger.info(f"{network_run.path} is finished already.")
            # The process may have been killed between the last save and its pruning.
            network_run.prune_checkpoints()

    networks_per_device = math.ceil(len(network_cfgs) / max(len(devices), 1))
    jobs = []
    for name in pending_names:
        network_context = context.with_config(network_cfgs[name])
        jobs.append(
            partial(_train_network, network_context, resume, parent_run, networks_per_device)
        )
    if devices and len(jobs) > 1:
        logger.info(
            f"Training {len(jobs)} networks on {', '.join(devices)}. The first device shows progress."
        )
        distribute_jobs(jobs, devices[: len(jobs)])
        return

    previous_seconds = 0.0
    for index, (name, job) in enumerate(zip(pending_names, jobs)):
        start_time = time.monotonic()
        if len(network_cfgs) > 1 and comm.is_main_process():
            message = f"Network {list(network_cfgs).index(name) + 1} of {len(network_cfgs)}"
            if previous_seconds > MIN_SECONDS_FOR_ETA:
                remaining = timedelta(seconds=round(previous_seconds * (len(jobs) - index)))
                message += f", about {remaining} remaining in total"
            logger.info(message)
        job(WorkerContext(cfg.MODEL.DEVICE))
        comm.synchronize()
        previous_seconds = time.monotonic() - start_time


def _train_network(
    context: TrainingContext,
    resume: bool,
    parent_run: RunDirectory | None,
    network_count: int,
    worker: WorkerContext,
) -> None:
    """Train one network. `parent_run` is the run that contains it, or None if it is the run.

    `network_count` is the number of the run's networks that this process is expected to train.
    """
    run = context.run
    cfg = context.cfg.clone()
    start_time = time.monotonic()
    cfg.MODEL.DEVICE = worker.device
    with redirect_log(run.log):
        trainer = VehicleTrainer(cfg, context.data, worker=worker, network_count=network_count)
        trainer.resume_or_load(resume)
        # With validation images, the test set is scored only once, after the model is finalized.
        should_test = cfg.TEST.EVAL_PERIOD > 0 and not trainer.validation_hook.datasets
        trainer.train_network(evaluate=should_test, finalize=parent_run is not None)
    if parent_run is not None:
        duration = timedelta(seconds=round(time.monotonic() - start_time))
        loss = trainer.storage.loss
        with redirect_log(parent_run.log):
            training_logger.debug(
                f"{run.name} took {duration} on {worker.device}, to a loss of {loss:.4g}. See {run.log}."
            )
    if comm.is_main_process():
        run.prune_checkpoints()
    del trainer
    gc.collect()  # A trainer has reference cycles, which would keep its network in GPU memory.
