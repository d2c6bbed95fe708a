"""Arguments and output helpers that several commands use."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastvehicle.utils.errors import UserError

if TYPE_CHECKING:
    from fastvehicle.runs.results import Results

MODEL_HELP = "a run directory, an export, timm:NAME, or CONFIG.yml:WEIGHTS.pth"
DATA_HELP = "a registered dataset name, a manifest or a directory"
RUN_HELP = (
    "a run directory (fastvehicle's or fast-reid's), a results.json, or a CSV of further rows"
)
FUSION_HELP = "mean (default), sfm, mfm, learned (on validation identities), or a custom rule"
_COMMON_ARGUMENTS: dict[str, dict[str, Any]] = {
    "members": {
        "nargs": "+",
        "metavar": "MEMBER",
        "help": f"a feature file (.npz, .mat, .pt), {MODEL_HELP}",
    },
    "images": {"nargs": "+", "metavar": "IMAGE", "help": "image files, directories or manifests"},
    "index": {"metavar": "INDEX", "help": "the directory of an index"},
    "--model": {"help": "the index's model, if it has moved"},
    "--data": {"action": "append", "default": [], "help": f"{DATA_HELP} (default: saved features)"},
    "--root": {"help": "directory of named datasets (default: $FASTREID_DATASETS, else datasets)"},
    "--on": {"choices": ["test", "val"], "default": "test", "help": "the split (default: test)"},
    "--fusion": {"default": "mean", "help": FUSION_HELP},
    "--metric": {"choices": ["cosine", "euclidean"], "help": "default: saved with the features"},
    "--device": {"help": "cpu, cuda or cuda:N (default: a GPU if there is one)"},
    "--json": {"action": "store_true", "help": "print JSON, and nothing else, on stdout"},
}


def add_common_arguments(parser: ArgumentParser, *names: str) -> Callable[..., object]:
    """Add the entries `names` of `_COMMON_ARGUMENTS`. Returns `parser.add_argument`."""
    for name in names:
        parser.add_argument(name, **_COMMON_ARGUMENTS[name])
    return parser.add_argument


def add_scoring_arguments(parser: ArgumentParser) -> None:
    """Add the options that control fusion and post-processing."""
    add = add_common_arguments(parser, "--metric", "--fusion")
    add("--weights", type=float, nargs="+", metavar="W", help="one weight per member")
    add(
        "--tracks",
        choices=["nearest", "mean"],
        help="rank tracks, by nearest image or mean feature",
    )
    add("--refine", action="store_true", help="re-rank with a method selected for the data")
    add("--rerank", action="store_true", help="standard k-reciprocal re-ranking")
    add("--k1", type=int, default=20, help="neighborhood size of --rerank (default: 20)")
    add("--k2", type=int, default=6, help="neighbors that --rerank averages (default: 6)")
    add(
        "--lambda",
        type=float,
        default=0.3,
        dest="lambda_value",
        metavar="L",
        help="weight of the original distance in --rerank (default: 0.3)",
    )
    add(
        "--travel-times",
        nargs="?",
        const=True,
        default=False,
        metavar="DATA",
        help="add a prior on travel times, learned from DATA's training images (default: --data's)",
    )
    add(
        "--expand",
        type=int,
        nargs="?",
        const=5,
        metavar="K",
        help="query expansion over K neighbors (default: 5)",
    )
    add("--centre-cameras", action="store_true", help="subtract each test camera's mean feature")
    add("--filter", choices=["hard", "soft"], help="rank by predicted color and type, too")
    add("--attributes", metavar="MEMBER", help="an attribute model to --filter by (default: hard)")
    add("--dc", action="store_true", help="re-score the top results with a DC member's maps")


def parse_scoring_arguments(args: Namespace) -> dict[str, Any]:
    """Convert the arguments of `add_scoring_arguments` to keywords of `evaluate` and `rank`."""
    from fastvehicle.ranking.options import QueryExpansionConfig, Rerank

    rerank = Rerank(args.k1, args.k2, args.lambda_value)
    if not args.rerank and rerank != Rerank():
        raise UserError("--k1, --k2 and --lambda are settings of --rerank. Add that, or drop them.")
    return {
        "metric": args.metric,
        "fusion": args.fusion,
        "weights": args.weights,
        "tracks": args.tracks,
        "refine": args.refine,
        "travel_times": args.travel_times,
        "centre_cameras": args.centre_cameras,
        "filter": args.filter,
        "attributes": args.attributes,
        "dc": args.dc,
        "rerank": rerank if args.rerank else False,
        "expansion": False if args.expand is None else QueryExpansionConfig(args.expand),
    }


def print_json(value: object) -> None:
    """Print a value as strict JSON on stdout."""
    from fastvehicle.utils.io import encode_json

    print(encode_json(value))


def show_results(results: "Results", as_json: bool) -> None:
    """Print results as tables or as JSON, and log where they were saved."""
    from fastvehicle.leaderboards.tables import print_results
    from fastvehicle.utils.logging import logger

    if as_json:
        print_json(results.to_dict())
    else:
        print_results(results)
    run = results.saved_in
    if run:
        logger.info(f"Saved {run.results} and {run.report}")
