"""The commands `train` and `train_demo`."""

from argparse import REMAINDER, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastvehicle.cli.arguments import add_common_arguments, show_results
from fastvehicle.utils import plugins

if TYPE_CHECKING:
    from fastreid.config import CfgNode


def add_train_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle train`."""
    add = add_common_arguments(parser, "--json")
    add("--config-file", required=True, metavar="FILE", help="a file, or a shipped config's name")
    add("--resume", action="store_true", help="continue the run in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, or the run in OUTPUT_DIR")
    add("--num-gpus", type=int, default=1, help="processes on each machine, also on a CPU")
    add("--num-machines", type=int, default=1, help="machines that train together (default: 1)")
    add("--machine-rank", type=int, default=0, help="this machine's index, from 0 (default: 0)")
    add("--dist-url", default="auto", help="tcp://HOST:PORT of the first machine")
    add("opts", nargs=REMAINDER, metavar="KEY VALUE", help="config overrides")


def run_train(args: Namespace) -> None:
    """Train a config's networks, then score them and write a report.

    Takes fast-reid's flags, and runs its configs too.

    example: fastvehicle train --config-file gmbff_custom.yml DATASETS.MANIFEST cars.csv
    """
    from fastvehicle.config.loading import load_config
    from fastvehicle.engine.launch import DistributedConfig, launch_job
    from fastvehicle.workflows.train import select_network_devices

    _extract_trailing_flags(args)
    cfg = load_config(args.config_file, args.opts)
    distributed = DistributedConfig(
        args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
    )
    devices = [] if args.eval_only else select_network_devices(cfg, distributed)
    if devices:  # `run` starts one process per device itself.
        distributed = DistributedConfig()
    job = partial(_run_training_job, args, cfg, devices, plugins.get_imported_plugins())
    launch_job(job, distributed, cfg.MODEL.DEVICE.startswith("cuda"))


def _extract_trailing_flags(args: Namespace) -> None:
    """Apply and remove the flags that follow the overrides, which argparse puts in `args.opts`."""
    for flag in ("json", "resume", "eval-only"):
        if f"--{flag}" in args.opts:
            args.opts.remove(f"--{flag}")
            setattr(args, flag.replace("-", "_"), True)
    while "--import" in args.opts[:-1]:
        index = args.opts.index("--import")
        plugins.load_plugins([args.opts[index + 1]])
        del args.opts[index : index + 2]


def _run_training_job(
    args: Namespace, cfg: "CfgNode", devices: list[str], plugin_names: list[str]
) -> None:
    """Train in one of the launched processes, which must import the user's plugins again."""
    from fastvehicle.workflows import train

    plugins.load_plugins(plugin_names)
    results = train.run(cfg, eval_only=args.eval_only, resume=args.resume, devices=devices)
    if results.rows:
        show_results(results, args.json)


def add_demo_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle demo`."""
    add = add_common_arguments(parser, "--json")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("logs/demo"),
        metavar="DIR",
        help="default: logs/demo",
    )


def run_demo(args: Namespace) -> None:
    """Train, fuse and report on generated images. Needs no dataset, no download and no GPU.

    example: fastvehicle demo --output logs/demo
    """
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.train import train_demo

    show_results(train_demo(args.output), args.json)
    logger.info("These scores are on synthetic images, and say nothing of accuracy on real ones.")
