"""The commands `export`, `index`, `calibrate` and `search`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastvehicle.cli.arguments import DATA_HELP, MODEL_HELP, add_common_arguments, print_json
from fastvehicle.utils.errors import UserError

if TYPE_CHECKING:
    from fastvehicle.workflows.index import Index, Match


def add_export_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle export`."""
    add = add_common_arguments(parser, "--root", "--json")
    add("model", metavar="MODEL", help="a run directory, timm:NAME, or CONFIG.yml:WEIGHTS.pth")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the export's directory")
    add("--data", help=f"{DATA_HELP}, to compare and calibrate on (default: the model's dataset)")
    add("--int8", action="store_true", help="quantize the backbone to eight bits")
    trackers = ["ultralytics", "boxmot", "deepstream"]
    add("--for", dest="tracker", choices=trackers, help="use this tracker's input format")


def run_export(args: Namespace) -> None:
    """Write a model as ONNX with its preprocessing, after checking it against PyTorch.

    example: fastvehicle export logs/gmbff_custom -o exported --int8 --data cars.csv
    """
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.export import export

    checks = export(args.model, args.output, args.data, args.int8, args.root, tracker=args.tracker)
    if args.json:
        print_json(checks)
    else:
        _print_export_checks(checks, args.int8, args.tracker)
    logger.info(f"Saved {args.output}")


def _print_export_checks(checks: dict[str, Any], int8: bool, tracker: str | None) -> None:
    from fastvehicle.utils.logging import escape_control_characters

    print(f"Lowest cosine with float32 PyTorch on {checks['compared_on']}: {checks['cosine']:.6f}")
    if int8:
        print(f"After quantizing to int8: {checks['int8_cosine']:.4f}")
        if "accuracy" not in checks:
            print("The data has no test of new vehicles, so the change in accuracy is unknown.")
    for name, before in checks.get("accuracy", {}).get("float32", {}).items():
        after = checks["accuracy"]["int8"][name]
        print(f"{name}: {before:.2f} in float32, {after:.2f} in int8 ({after - before:+.2f})")
    if tracker:
        print(f"\nTo use it in {tracker}:\n\n{escape_control_characters(checks['config'])}\n")


def add_index_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle index`."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add = add_common_arguments(parser, "images", "--device", "--json")
    add("-o", "--output", required=True, metavar="DIR", help="the index")
    add("--attributes", metavar="MODEL", help="predict colors and types with this model")
    add("--remove", action="store_true", help="remove the images instead")


def run_index(args: Namespace) -> None:
    """Build a searchable gallery, or add images to one, or remove them.

    example: fastvehicle index logs/strong_custom photos -o gallery
    """
    from fastvehicle.utils.logging import escape_control_characters, logger
    from fastvehicle.workflows.index import Index

    index = Index(args.output, args.model, args.attributes, args.device)
    counts = {"removed": index.remove(args.images)} if args.remove else index.add(args.images)
    index.store.wait_for_compaction()
    metadata = index.store.metadata
    if args.json:
        print_json({**counts, "images": metadata.image_count, "exact": metadata.is_exact})
    else:
        changes = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        changes = changes.replace("unchanged", "already there")
        search_mode = "exact" if metadata.is_exact else "approximate"
        status = f"It holds {metadata.image_count} images; search is {search_mode}."
        print(escape_control_characters(f"{args.output}: {changes}. {status}"))
    if metadata.threshold and not metadata.valid_threshold:
        logger.warning(
            "The gallery has outgrown its threshold, so searches give no verdict. Calibrate it again."
        )


def add_calibrate_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle calibrate`."""
    add = add_common_arguments(parser, "index", "--model", "--device", "--json")
    add("data", metavar="DATA", help="a manifest or directory of vehicles not trained on")
    add("--false-match-rate", type=float, default=0.05, metavar="RATE")
    add("--gallery-size", type=int, metavar="N", help="allow for growth to N images")


def run_calibrate(args: Namespace) -> None:
    """Set an index's threshold, so that a search can answer "no match".

    The rate is the chance that a search for a vehicle that is not in the gallery finds a match.

    example: fastvehicle calibrate gallery validation.csv --false-match-rate 0.05
    """
    from fastvehicle.workflows.index import open_index

    index = open_index(args.index, args.model, device=args.device)
    threshold = index.calibrate(args.data, args.false_match_rate, args.gallery_size)
    if args.json:
        print_json(threshold)
        return
    print(f"Threshold {threshold.distance:.4f}, from {threshold.identities} identities.")
    print(
        f"False matches: {threshold.rate:.1%} of searches "
        f"(95% interval {threshold.low:.1%} to {threshold.high:.1%}) "
        f"in a gallery of up to {threshold.gallery_size} images."
    )
    if threshold.has_group_limit:
        print(f"It is made for video: those images may form about {threshold.passes:.0f} passes.")
    if threshold.true_match_rate is not None:
        print(f"True matches that pass: {threshold.true_match_rate:.1%}.")


def add_search_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fastvehicle search`."""
    add = add_common_arguments(parser, "index", "images", "--model", "--device", "--json")
    add("-k", "--top", type=int, default=10, help="matches for each query (default: 10)")
    add("--same-vehicle", action="store_true", help="the images form one query")
    for name in ("camera", "color", "type"):
        add(f"--{name}", action="append", default=[], help=f"only this {name}; may be repeated")
    add("--since", metavar="TIME", help="only images of this time or later: seconds or ISO 8601")
    add("--until", metavar="TIME", help="only images of this time or earlier")
    add("--per-track", action="store_true", help="only the nearest image of each track")
    add("--sheet", type=Path, metavar="F.png", help="also draw a contact sheet")


def run_search(args: Namespace) -> None:
    """Find the gallery images nearest to one or more images.

    example: fastvehicle search gallery car.jpg --top 5 --color red --sheet found.png
    """
    from fastvehicle.index.records import list_records
    from fastvehicle.report.thumbnails import write_contact_sheet
    from fastvehicle.utils.logging import logger
    from fastvehicle.workflows.index import open_index

    index = open_index(args.index, args.model, device=args.device)
    files = [record.path for record in list_records(args.images)]
    if args.sheet:
        _check_sheet_path(args.sheet, files, index)
    matches_by_query = index.search(
        files,
        args.top,
        same_vehicle=args.same_vehicle,
        camera=args.camera,
        color=args.color,
        type=args.type,
        since=args.since,
        until=args.until,
        per_track=args.per_track,
    )
    queries = [files] if args.same_vehicle else [[file] for file in files]
    metadata = index.store.metadata
    threshold = metadata.valid_threshold
    results: list[dict[str, Any]] = []
    for query, matches in zip(queries, matches_by_query):
        has_match = any(match.accepted for match in matches) if threshold else None
        results.append({"query": query, "match": has_match, "matches": matches})
    if args.json:
        print_json({"threshold": threshold, "results": results})
    else:
        for result in results:
            _print_matches(result["query"], result["match"], result["matches"])
    if metadata.image_count and not any(matches_by_query):
        logger.warning("No image in the gallery passes the filters.")
    if threshold is None and metadata.threshold:
        logger.warning(
            "The gallery has outgrown its threshold, so none was applied. Calibrate it again."
        )
    if args.sheet:
        rows = [(query[0], matches) for query, matches in zip(queries, matches_by_query)]
        write_contact_sheet(args.sheet, rows)
        logger.info(f"Saved {args.sheet}")


def _check_sheet_path(sheet: Path, query_files: list[str], index: "Index") -> None:
    """Raise UserError if `sheet` is not an image path, or is a query or an indexed image."""
    resolved_path = str(sheet.resolve())
    if resolved_path in query_files:
        raise UserError(f"--sheet would replace the query {sheet}. Choose another name.")
    if index.store.read_signatures([resolved_path])[1] != [None]:
        raise UserError(f"--sheet would replace the indexed image {sheet}. Choose another name.")
    if sheet.suffix.lower() not in (".png", ".jpg"):
        raise UserError(f"--sheet must be a .png or .jpg file, got {sheet}.")


def _print_matches(query: list[str], has_match: bool | None, matches: list["Match"]) -> None:
    """Print one query's matches as a table. `has_match` is None without a threshold."""
    from fastvehicle.utils.logging import print_table

    columns = {"distance": [f"{match.distance:.4f}" for match in matches]}
    if has_match is not None:
        columns["match"] = ["yes" if match.accepted else "no" for match in matches]
    for name in ("identity", "camera", "track", "time", "color", "type", "path"):
        cells = [getattr(match, name) for match in matches]
        if any(cells):
            columns[name] = cells
    title = ", ".join(query)
    if has_match is not None:
        title += ": match" if has_match else ": no match"
    rows = zip(range(1, len(matches) + 1), *columns.values())
    print_table(title, ["#", *columns], rows, left_columns=range(2, 10))
