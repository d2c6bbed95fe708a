"""The `fastvehicle` command."""

import argparse
import gc
import inspect
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from fastvehicle.cli.data import (
    add_check_arguments,
    add_crops_arguments,
    add_link_arguments,
    run_check,
    run_crops,
    run_link,
)
from fastvehicle.cli.deploy import (
    add_calibrate_arguments,
    add_export_arguments,
    add_index_arguments,
    add_search_arguments,
    run_calibrate,
    run_export,
    run_index,
    run_search,
)
from fastvehicle.cli.evaluate import (
    add_correlate_arguments,
    add_embed_arguments,
    add_evaluate_arguments,
    add_rank_arguments,
    add_select_arguments,
    run_correlate,
    run_embed,
    run_evaluate,
    run_rank,
    run_select,
)
from fastvehicle.cli.report import (
    add_leaderboard_arguments,
    add_report_arguments,
    run_leaderboard,
    run_report,
)
from fastvehicle.cli.train import add_demo_arguments, add_train_arguments, run_demo, run_train
from fastvehicle.utils import plugins
from fastvehicle.utils.constants import VERSION
from fastvehicle.utils.errors import UserError

# For each command, the function that adds its arguments and the function that runs it.
COMMANDS = {
    "demo": (add_demo_arguments, run_demo),
    "check": (add_check_arguments, run_check),
    "train": (add_train_arguments, run_train),
    "embed": (add_embed_arguments, run_embed),
    "evaluate": (add_evaluate_arguments, run_evaluate),
    "rank": (add_rank_arguments, run_rank),
    "correlate": (add_correlate_arguments, run_correlate),
    "select": (add_select_arguments, run_select),
    "leaderboard": (add_leaderboard_arguments, run_leaderboard),
    "report": (add_report_arguments, run_report),
    "crops": (add_crops_arguments, run_crops),
    "link": (add_link_arguments, run_link),
    "export": (add_export_arguments, run_export),
    "index": (add_index_arguments, run_index),
    "calibrate": (add_calibrate_arguments, run_calibrate),
    "search": (add_search_arguments, run_search),
}
_IMPORT_ARGUMENT: dict[str, Any] = {
    "action": "append",
    "default": [],
    "dest": "code",
    "metavar": "FILE_OR_MODULE",
    "help": "custom heads, losses, datasets, config keys or fusion rules",
}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. A `run_*` function's docstring is its help: a summary, then an example."""
    parser = argparse.ArgumentParser(
        prog="fastvehicle",
        description="Train, fuse, score, compare and deploy vehicle re-identification models.",
        epilog="example: fastvehicle demo",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (add_arguments, run_command) in COMMANDS.items():
        description, _, example = (inspect.getdoc(run_command) or "").partition("\nexample")
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"example{example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_arguments(command)
        command.add_argument("--import", **_IMPORT_ARGUMENT)
        command.set_defaults(run=run_command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. A UserError or OSError is printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may lack some characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(arguments)
    try:
        plugins.load_plugins(args.code)
        return args.run(args) or 0
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        message = f"error: {error}"
        status = 1
    except KeyboardInterrupt as interrupt:
        message = str(interrupt) or "Stopped."
        status = 130
    from fastvehicle.utils.logging import logger

    logger.error(" ".join(message.splitlines()))
    return status


def program(arguments: Sequence[str] | None = None) -> None:
    """Run `main` as the process's entry point, and exit with its status.

    Importing torch creates half a million long-lived objects, so the collector runs less often.
    The final collection must still run: after `gc.freeze()`, extensions built with nanobind, such
    as triton, report their objects as leaked at exit.
    """
    gc.set_threshold(100_000)
    sys.exit(main(arguments))
