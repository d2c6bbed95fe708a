"""The commands `leaderboard` and `report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastvehicle.cli.arguments import RUN_HELP, add_common_arguments, print_json


def _add_source_arguments(parser: ArgumentParser, nargs: str) -> None:
    """Add the arguments that select the runs and the split of a report or a leaderboard."""
    add = parser.add_argument
    add("runs", nargs=nargs, metavar="RUN", help=f"{RUN_HELP}; or a directory with runs below it")
    add("--on", choices=["test", "val"], help="show test scores (default) or validation scores")


def add_report_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle report`."""
    _add_source_arguments(parser, "+")
    add = add_common_arguments(parser, "--json")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="F.html",
        help="default: report.html",
    )
    add("--plots", type=Path, metavar="DIR", help="also save each figure here")
    add("--plot-format", choices=["pdf", "svg"], default="pdf")
    add("--no-images", action="store_true", help="omit the images and their paths")


def run_report(args: Namespace) -> None:
    """Write one offline HTML file: a summary, the leaderboard, figures and the failing queries.

    example: fastvehicle report logs -o report.html --plots figures
    """
    from fastvehicle.utils.logging import escape_control_characters, logger
    from fastvehicle.workflows.reports import write_report

    report = write_report(
        args.runs,
        args.output,
        on=args.on,
        images=not args.no_images,
        plots=args.plots,
        plot_format=args.plot_format,
    )
    if args.json:
        print_json(report)
    else:
        print(*map(escape_control_characters, report.summary), sep="\n")
    message = f"Saved {args.output}"
    if args.plots:
        message += f" and {len(report.figures)} figures in {args.plots}"
    logger.info(message)


def add_leaderboard_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle leaderboard`."""
    _add_source_arguments(parser, "*")
    add = add_common_arguments(parser, "--json")
    add("--against", metavar="NAME", help="take differences from this row or setting, not the best")
    list_option = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
    add("--rows", **list_option, help="keep only these rows or settings; * matches any text")
    add("--columns", **list_option, help="show only these columns or config keys, in this order")
    add("--settings", action="store_true", help="add the config keys in which the runs differ")
    pair_option = {"nargs": 2, "action": "append", "default": [], "metavar": ("OLD", "NEW")}
    add("--rename", **pair_option, help="rename a row, a setting or a column; may be repeated")
    published_option = {"action": "store_const", "dest": "published", "default": "headline"}
    add(
        "--all-published",
        const="all",
        **published_option,
        help="also show published methods' variants",
    )
    add("--no-published", const="none", **published_option, help="omit the published rows")
    add("--format", choices=["terminal", "markdown", "latex", "csv", "json"])
    add("-o", "--output", type=Path, metavar="FILE", help=".md, .tex, .csv or .json")
    add(
        "--bib",
        type=Path,
        metavar="F.bib",
        help="cite sources in LaTeX, and write their entries here",
    )


def run_leaderboard(args: Namespace) -> None:
    """Rank runs beside published results, with intervals and paired tests.

    Without a RUN, shows the published results alone.

    example: fastvehicle leaderboard logs more_rows.csv --settings -o table.tex --bib table.bib
    """
    from fastvehicle.leaderboards.writers import print_tables
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.reports import leaderboard

    result = leaderboard(
        args.runs,
        on=args.on,
        against=args.against,
        rows=args.rows,
        columns=args.columns,
        settings=args.settings,
        rename=dict(args.rename),
        published=args.published,
    )
    output_format = args.format
    if args.json:
        output_format = "json"
    elif output_format is None and args.bib and not args.output:
        output_format = "latex"
    if args.output:
        result.save(args.output, output_format, args.bib)
    elif output_format in (None, "terminal") and not args.bib:
        print_tables(result.tables)
    else:
        print(result.text(output_format or "", cite=bool(args.bib)), end="")
        if args.bib:
            result.save_bib(args.bib)
    saved_files = [str(file) for file in (args.output, args.bib) if file]
    if saved_files:
        logger.info(f"Saved {' and '.join(saved_files)}")
