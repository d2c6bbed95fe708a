"""The commands `check`, `crops` and `link`."""

import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from fastvehicle.cli.arguments import DATA_HELP, add_common_arguments, print_json

_LINK_SCORE_NAMES = ("precision", "recall", "F1")


def add_check_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle check`."""
    add = add_common_arguments(parser, "--root", "--json")
    add("data", metavar="DATA", help=DATA_HELP)
    add("--quick", action="store_true", help="do not open the images")


def run_check(args: Namespace) -> int:
    """Count a dataset's images and find its problems. Exits with 1 if any is fatal.

    example: fastvehicle check cars.csv
    """
    from fastvehicle.workflows.data import check

    report = check(args.data, args.root, args.quick)
    if args.json:
        print_json(report)
    else:
        _print_check_report(args.data, report)
    return int(any(problem["fatal"] for problem in report["problems"]))


def _print_check_report(data: str, report: dict[str, Any]) -> None:
    from fastvehicle.utils.logging import print_table

    splits = [name for name in ("train", "val", "query", "gallery") if name in report]
    columns = list(report["train"])
    rows = [[name, *(report[name].get(column) or "-" for column in columns)] for name in splits]
    notes = []
    if report["reading"]:
        notes.append(report["reading"])
    if report["made_split"]:
        notes.append("No split is given, so half of the identities are held out for testing.")
    for problem in report["problems"]:
        severity = "error" if problem["fatal"] else "warning"
        notes.append(f"{severity}: {problem['message']}")
    if not report["problems"]:
        notes.append("No problems found.")
    print_table(f"{data}: {report['protocol']} protocol", ["split", *columns], rows, notes)


def add_crops_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle crops`."""
    add = add_common_arguments(parser, "--json")
    add("video", metavar="VIDEO")
    add("tracks", metavar="TRACKS", help="a tracker's output for it, as MOTChallenge text")
    add("--camera", required=True, metavar="NAME")
    add("-o", "--output", required=True, metavar="DIR", help="more videos may be added to it")
    add("--start", metavar="TIME", help="the first frame's time: seconds or ISO 8601 (default: 0)")
    add("--per-track", type=int, metavar="N", help="maximum crops per track (default: 8)")
    add(
        "--min-size",
        type=int,
        metavar="N",
        help="skip boxes with a side below N pixels (default: 8)",
    )
    add(
        "--first-frame", type=int, metavar="N", help="the tracker's first frame number (default: 1)"
    )
    add("--unrotated", action="store_true", help="the tracker ignored the video's rotation")


def run_crops(args: Namespace) -> None:
    """Cut a few crops of each track from a video, and list them in a manifest.

    example: fastvehicle crops north.mp4 north.txt --camera north -o crops
    """
    from fastvehicle.utils.logging import escape_control_characters
    from fastvehicle.workflows.data import crops

    names = ("start", "unrotated", "per_track", "min_size", "first_frame")
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    result = crops(args.video, args.tracks, args.camera, args.output, **options)
    if args.json:
        print_json(result)
        return
    status = "already there"
    if result["added"]:
        status = f"{result['added']} crops of {result['tracks']} tracks"
    message = f"{args.video}: {status}. {result['manifest']} lists {result['images']} images."
    print(escape_control_characters(message))


def add_link_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle link`."""
    add = add_common_arguments(parser, "members", "--root", "--device", "--json")
    add("--data", required=True, help=DATA_HELP)
    add("-o", "--output", type=Path, required=True, metavar="F.csv", help="F.html is written too")
    add("--fusion", default="mean", help="mean (unit-length members; default), sfm or mfm")
    add("--weights", type=float, nargs="+", metavar="W", help="one weight per member")
    add("--leniency", type=float, default=0.0, help="1 for clearly more links, -1 for fewer")
    add(
        "--repeats",
        action=BooleanOptionalAction,
        help="a vehicle has several tracks or untracked images per camera (default: estimated)",
    )


def run_link(args: Namespace) -> None:
    """Group tracks or images into vehicles across cameras. No labels are needed.

    It writes the manifest with model-labelled identities, and a page of the links to check. Both show
    where and when vehicles, and so people, went.

    example: fastvehicle link logs/unlabelled_custom --data crops -o linked.csv
    """
    from fastvehicle.report.link_review import get_review_page_path
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.link import link

    content = link(
        args.members,
        args.data,
        args.output,
        root=args.root,
        fusion=args.fusion,
        weights=args.weights,
        leniency=args.leniency,
        repeats=args.repeats,
        device=args.device,
    ).to_dict()
    review_page = get_review_page_path(args.output)
    if args.json:
        print_json({**content, "manifest": str(args.output), "page": str(review_page)})
    else:
        print(*_format_link_summary(content), sep="\n")
    if args.repeats is None and content["repeats"]:
        logger.info(
            "Vehicles seem to appear several times in a camera. If they do not, add --no-repeats."
        )
    elif args.repeats is None and content["tracks"] == content["images"]:
        logger.info(
            "Vehicles seem to have one image in a camera. If they have several, add --repeats."
        )
    logger.info(f"Saved {args.output}. Check its least certain links in {review_page}")


def _format_link_summary(content: dict[str, Any]) -> list[str]:
    """Return the lines that summarize `content`, the dict form of a `LinkResult`."""
    unit = "tracks" if content["tracks"] < content["images"] else "images"
    lines = [
        f"{content['tracks']:,} {unit} are {content['vehicles']:,} model-labelled vehicles, "
        f"{content['seen_once']:,} of them seen once."
    ]
    if "F1" not in content:
        return lines
    scores = []
    for name in _LINK_SCORE_NAMES:
        value = "none" if math.isnan(content[name]) else f"{content[name]:.1f}"
        scores.append(f"{name} {value}")
    lines.append(
        f"Pairs of {unit} of {content['scored_vehicles']:,} given identities: {', '.join(scores)}."
    )
    if content["scored_on_trained"]:
        lines.append("The model was trained on these vehicles, so expect lower scores on new ones.")
    elif content["trained_vehicles"]:
        lines.append(
            f"That leaves out the {content['trained_vehicles']:,} that the model was trained on."
        )
    return lines
