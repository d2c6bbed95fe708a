"""The commands `embed`, `evaluate`, `rank`, `correlate` and `select`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastvehicle.cli.arguments import (
    DATA_HELP,
    MODEL_HELP,
    add_common_arguments,
    add_scoring_arguments,
    parse_scoring_arguments,
    print_json,
    show_results,
)
from fastvehicle.utils.errors import UserError


def add_embed_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle embed`."""
    add = add_common_arguments(parser, "--root", "--device", "--json")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("data", metavar="DATA", help=DATA_HELP)
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="F.npz",
        help="the feature file to write",
    )


def run_embed(args: Namespace) -> None:
    """Save a model's features of a dataset's test and validation images.

    example: fastvehicle embed logs/gmbff_custom cars.csv -o features.npz
    """
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.evaluate import embed

    if args.output.suffix != ".npz":
        raise UserError(f"--output must be an .npz file, got {args.output}.")
    features = embed(args.model, args.data, args.output, args.root, device=args.device)
    counts = {role: len(split) for role, split in features.splits.items()}
    if args.json:
        print_json(dict(counts, dimension=features.dimension, ms_per_image=features.ms_per_image))
    if features.trained_vehicles:
        logger.warning(
            f"The model is trained on {len(features.trained_vehicles)} of these vehicles, "
            "so they cannot be scored."
        )
    summary = ", ".join(f"{count} {role}" for role, count in counts.items())
    logger.info(f"Saved {args.output}: {summary} features of {features.dimension} dimensions.")


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle evaluate`."""
    add = add_common_arguments(parser, "members", "--data", "--root", "--on", "--device", "--json")
    add_scoring_arguments(parser)
    add("--ap", choices=["step", "trapezoid"], default="step", help="VeRi's MATLAB uses trapezoid")
    add("--roc", action="store_true", help="add true-positive rates at fixed false-positive rates")
    add("-o", "--output", type=Path, metavar="DIR", help="save results.json and report.html here")


def run_evaluate(args: Namespace) -> None:
    """Score each member, and their fusion.

    example: fastvehicle evaluate a.npz logs/b --data VeRi --refine -o logs/fused
    """
    from fastvehicle.workflows.evaluate import evaluate_members

    options = {**parse_scoring_arguments(args), "ap": args.ap, "roc": args.roc}
    results = evaluate_members(
        args.members,
        options,
        data=args.data,
        root=args.root,
        split=args.on,
        device=args.device,
        output=args.output,
    )
    show_results(results, args.json)


def add_rank_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle rank`."""
    add = add_common_arguments(parser, "members", "--root", "--device", "--json")
    add("--data", help=f"{DATA_HELP} (default: saved features)")
    add("--top", type=int, metavar="K", help="length of each list (default: 10; aicity: 100)")
    add("-o", "--output", type=Path, metavar="F.csv", help="write the lists here, not on stdout")
    add("--format", choices=["csv", "aicity"], default="csv", help="aicity: a submission")
    add_scoring_arguments(parser)


def run_rank(args: Namespace) -> None:
    """List each query's best matches. No labels are needed.

    The lists come from the distances that `evaluate` scores with the same options. The query image
    is excluded. In data without splits, every image is searched among the others.

    example: fastvehicle rank logs/a logs/b --data cars.csv --refine --top 20 -o matches.csv
    """
    from fastvehicle.evaluation.ranked_lists import format_csv
    from fastvehicle.runs.rows import list_auxiliary_inputs
    from fastvehicle.utils.logging import escape_control_characters, logger
    from fastvehicle.workflows.rank import rank

    if args.format == "aicity" and not args.output:
        raise UserError("--format aicity writes a submission file. Name it with -o.")
    ranking = rank(
        args.members,
        data=args.data,
        root=args.root,
        top=args.top,
        output=args.output,
        format=args.format,
        device=args.device,
        **parse_scoring_arguments(args),
    )
    refinement = str(ranking.choice) if ranking.choice else None
    auxiliary_inputs = list_auxiliary_inputs(ranking.scoring, ranking.choice)
    if args.json:
        print_json(
            {
                "rows": ranking.rows(),
                "options": ranking.scoring.to_dict(),
                "refine": refinement,
                "uses": auxiliary_inputs,
            }
        )
    elif not args.output:
        print(escape_control_characters(format_csv(ranking)), end="")
    if refinement:
        logger.info(f"Refining: {refinement}.")
    if auxiliary_inputs:
        logger.info(f"Uses {', '.join(auxiliary_inputs)}.")
    if args.output:
        query_count, top = ranking.images.shape
        logger.info(f"Saved {args.output}: the top {top} for each of {query_count} queries.")


def add_correlate_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle correlate`."""
    add_common_arguments(
        parser, "members", "--data", "--root", "--on", "--metric", "--device", "--json"
    )


def run_correlate(args: Namespace) -> None:
    """Correlate the members' rankings. Less correlated members gain more from fusion.

    A multi-branch run, given alone, expands to its branches.

    example: fastvehicle correlate a.npz b.npz c.npz
    """
    from fastvehicle.leaderboards.tables import print_correlation
    from fastvehicle.workflows.evaluate import correlate_members

    correlation = correlate_members(
        args.members,
        metric=args.metric,
        data=args.data,
        root=args.root,
        split=args.on,
        device=args.device,
    )
    if args.json:
        print_json(correlation)
    else:
        print_correlation(correlation)


def add_select_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle select`."""
    add = add_common_arguments(
        parser, "members", "--data", "--root", "--fusion", "--device", "--json"
    )
    add(
        "--on", choices=["auto", "val", "folds", "test"], default="auto", help="the selection split"
    )


def run_select(args: Namespace) -> None:
    """Select members greedily, and show each one's gain and inference time.

    A multi-branch run, given alone, expands to its branches. --on val chooses on validation
    identities, and is the default if there are any. It shows their scores and the test set's.
    Otherwise --on folds cross-validates on the test identities.
    --on test chooses on the test set itself, as GMBFF's paper does.

    example: fastvehicle select logs/gmbff_veri --fusion mfm
    """
    from fastvehicle.leaderboards.tables import print_selection
    from fastvehicle.workflows.evaluate import select

    selection = select(
        args.members,
        fusion=args.fusion,
        on=args.on,
        data=args.data,
        root=args.root,
        device=args.device,
    )
    if args.json:
        print_json(selection)
    else:
        print_selection(selection)
