"""Read the sources of a leaderboard: run directories, CSV files of reported scores, and configs.

Configs are read as text, without importing fast-reid.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.leaderboards.entries import (
    EvaluationProtocol,
    LeaderboardEntry,
    normalize_benchmark_name,
)
from fastvehicle.leaderboards.fastreid_logs import read_fastreid_entries
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import SCORE_NAMES, ResultRow
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import PathLike, flatten_config, parse_config_dict
from fastvehicle.utils.logging import logger
from fastvehicle.utils.tables import MISSING_VALUES, read_table

PUBLISHED_CSV = Path(__file__).with_name("published.csv")
MAX_SEARCH_DEPTH = 6
_COLUMN_ALIASES = {
    **dict.fromkeys(("dataset", "protocol", "ap", "split", "source", *SCORE_NAMES), ()),
    **dict.fromkeys(("on", "tracks", "headline", "quoted in"), ()),
    "cite": ("bibtex", "citation key"),
    **{f"Rank-{k}": (f"R{k}", f"CMC{k}", f"top{k}") for k in (1, 5, 10)},
    "model": ("method", "name"),
    "rerank": ("re-ranking", "re-ranked"),
    "uses": ("extra", "extra labels"),
}
# The spellings of False in a cell, as in "w/o re-ranking".
_FALSE_PATTERN = re.compile(
    r"(?:no|not|without|w/o)(?:[ _-].*)?|n|off|false|0(?:[.,]0*)?|[✗✘\N{MULTIPLICATION SIGN}]"
)
# An `EvaluationProtocol.split_id`, as a leaderboard writes it to CSV.
_SPLIT_ID_PATTERN = re.compile(r"[0-9a-f]{20}|of .+")
# Prefixes of the config keys that set only a run's paths, its speed or its seed.
_IGNORED_KEY_PREFIXES = (
    "OUTPUT_DIR",
    "SEED",
    "MODEL.DEVICE",
    "DATASETS.ROOT",
    "DATALOADER.NUM_WORKERS",
    "MODEL.HEADS.NUM_CLASSES",
    "SOLVER.CHECKPOINT_",
    "TEST.IMS_PER_BATCH",
    "TEST.EVAL_PERIOD",
)

FlatConfig = dict[str, str]


def read_sources(paths: Sequence[PathLike]) -> tuple[dict[str, Results], list[LeaderboardEntry]]:
    """Read run directories, results.json files and CSV files.

    A directory that is not a run is searched for runs. Those without scores are skipped with a
    warning, so that a sweep can be inspected during training.

    Returns:
        The results of fastvehicle's runs by name, and the entries of fast-reid runs and CSV files.
    """
    requested_paths = [_resolve_source_path(path) for path in paths]
    depth_by_path: dict[Path, int] = {}
    for root in requested_paths:
        source_paths = list(_iter_run_directories(root)) if root.is_dir() else [root]
        if not source_paths:
            run = RunDirectory(root)
            raise UserError(
                f"{root} is not a run directory, and no subdirectory contains "
                f"{run.results.name} or {run.config.name}."
            )
        for path in source_paths:
            depth_by_path.setdefault(path.resolve(), len(path.relative_to(root).parts))

    native_runs = {}
    external_entries = []
    skip_messages = []
    for path, depth in depth_by_path.items():
        name = _make_unique_name(path, list(depth_by_path), depth)
        try:
            source = _read_source(name, path)
        except UserError as error:
            if path in requested_paths:
                raise
            skip_messages.append(f"Skipped {name}: {error}")
            continue
        if isinstance(source, Results):
            native_runs[name] = source
        else:
            external_entries += source
    for message in skip_messages:
        logger.warning(message)
    if skip_messages and not (native_runs or external_entries):
        raise UserError(f"No run below {', '.join(map(str, paths))} has scores yet.")
    return native_runs, external_entries


def _resolve_source_path(path: PathLike) -> Path:
    """Return the absolute path, replacing a run's results.json by its directory."""
    resolved = Path(path).expanduser().resolve()
    return resolved.parent if resolved == RunDirectory(resolved.parent).results else resolved


def _iter_run_directories(directory: Path, max_depth: int = MAX_SEARCH_DEPTH) -> Iterator[Path]:
    """Yield the runs in `directory`, recursively.

    A run's subdirectories contain its networks and earlier scores, so they are not searched.
    """
    run = RunDirectory(directory)
    if os.path.exists(run.results) or os.path.exists(run.config):
        yield directory
    elif max_depth and os.access(directory, os.R_OK):
        names = [
            child.name
            for child in os.scandir(directory)
            if child.is_dir() and not child.name.startswith(".")
        ]
        for name in sorted(names):
            yield from _iter_run_directories(directory / name, max_depth - 1)


def _read_source(name: str, path: Path) -> Results | list[LeaderboardEntry]:
    run = RunDirectory(path)
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Expected a run directory, a results.json or a CSV file."
        )
    if path.suffix == ".json" or run.results.exists():
        results = Results.load(run.results if path.is_dir() else path)
        results.saved_in = run if path.is_dir() else None
        return results
    if path.is_file():
        return read_reported_entries(path)
    if run.training or run.networks:
        spec = run.read_spec()
        if spec.fusion or spec.projection:
            # The log has only scores from before the fusion or the projection was fitted.
            raise UserError(
                f"{path} has no scores. Evaluate it with --resume if its dataset has a "
                "test set, or else on labelled data with `evaluate --data`."
            )
    return read_fastreid_entries(name, run)


def _make_unique_name(path: Path, all_paths: Sequence[Path], min_depth: int) -> str:
    """Return the shortest suffix of `path`, of `min_depth` or more components, that is unique."""
    run_name_depth = len(Path(RunDirectory(path).name).parts)
    for depth in range(max(run_name_depth, min_depth), len(path.parts)):
        suffix = path.parts[-depth:]
        if sum(other.parts[-depth:] == suffix for other in all_paths) == 1:
            return "/".join(suffix)
    return str(path)


def read_reported_entries(path: Path) -> list[LeaderboardEntry]:
    """Read a CSV file of scores in percent. An empty `protocol` means the benchmark's default."""
    table = read_table(path, _COLUMN_ALIASES, required=["dataset", "model"])
    entries = []
    for row_index, line_number in enumerate(table.lines):
        cells = {name: table.get_column(name)[row_index] for name in _COLUMN_ALIASES}
        entries.append(_parse_entry(cells, path, line_number))
    return entries


def _parse_entry(cells: Mapping[str, str], path: Path, line_number: int) -> LeaderboardEntry:
    location = f"{path}, line {line_number}"
    scores = {
        name: _parse_percentage(cells[name], f"{location}: {name}")
        for name in SCORE_NAMES
        if _normalize_cell(cells[name]) not in MISSING_VALUES
    }
    if not (scores and cells["dataset"] and cells["model"]):
        raise UserError(f"{location}: a row requires a dataset, a model, and mAP or Rank-1.")
    max_score = max(scores.values())
    if 0 < max_score <= 1 and not any("%" in cells[name] for name in scores):
        raise UserError(
            f"{location}: the scores appear to be fractions (maximum {max_score:g}); "
            "expected percentages."
        )
    protocol = _parse_protocol(cells)
    row = ResultRow(
        protocol.dataset,
        cells["model"],
        scores,
        on=protocol.split,
        ap=protocol.ap,
        rerank=cells["rerank"] if protocol.is_reranked else "",
        uses=[cells["uses"]] if cells["uses"] else [],
        tracks=cells["tracks"] if protocol.uses_tracks else None,
    )
    return LeaderboardEntry(
        protocol,
        row,
        source=cells["source"] or path.name,
        is_measured=False,
        is_headline=not _FALSE_PATTERN.fullmatch(_normalize_cell(cells["headline"])),
        citation_key=_parse_citation_key(cells["cite"], location),
        quoting_citation_key=_parse_citation_key(cells["quoted in"], location),
    )


def _parse_protocol(cells: Mapping[str, str]) -> EvaluationProtocol:
    dataset = normalize_benchmark_name(cells["dataset"])
    name = re.sub(r"[\s_]+", "-", _normalize_cell(cells["protocol"]))
    if name in MISSING_VALUES:
        name = BENCHMARKS[dataset].protocol if dataset in BENCHMARKS else "unstated"
    split_names = {_normalize_cell(cells["on"]), _normalize_cell(cells["split"])}
    return EvaluationProtocol(
        dataset=dataset,
        name=name,
        ap="trapezoid" if _normalize_cell(cells["ap"]) == "trapezoid" else "step",
        is_reranked=_parse_flag(cells["rerank"]),
        split_id=cells["split"] if _SPLIT_ID_PATTERN.fullmatch(cells["split"]) else "",
        split="val" if split_names & {"val", "validation"} else "test",
        uses_tracks=_parse_flag(cells["tracks"]),
    )


def _parse_flag(cell: str) -> bool:
    """Return False for a missing value or a spelling of False, and True for any other text."""
    text = _normalize_cell(cell)
    return not (text in MISSING_VALUES or _FALSE_PATTERN.fullmatch(text))


def _parse_citation_key(cell: str, location: str) -> str:
    """Validate a BibTeX key. It is written to LaTeX unescaped, so special characters are errors."""
    if _normalize_cell(cell) in MISSING_VALUES:
        return ""
    if not re.fullmatch(r"[\w:./+-]+", cell, re.ASCII):
        raise UserError(
            f"{location}: {cell!r} is not a valid BibTeX key. Use letters, digits and _ : . / + -"
        )
    return cell


def _parse_percentage(cell: str, location: str) -> float:
    pattern = r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*%?"
    number_match = re.fullmatch(pattern, _normalize_cell(cell))
    if number_match:
        value = float(number_match[1].replace(",", "."))
        if value <= 100:
            return value
    raise UserError(f"{location} must be a percentage in [0, 100] or empty, got {cell!r}.")


def _normalize_cell(cell: str) -> str:
    """Apply NFKC normalization and lower case. A cell that contains only dashes becomes empty."""
    text = unicodedata.normalize("NFKC", cell).lower()
    return text if text.strip("-\N{EN DASH}\N{EM DASH}") else ""


def read_entry_config(entry: LeaderboardEntry) -> FlatConfig:
    """Return the config keys that are equal in all of the entry's runs, or `{}` if it has none."""
    configs = [_read_run_config(run) for run in entry.runs]
    if not configs:
        return {}
    return {
        key: value
        for key, value in configs[0].items()
        if all(config.get(key) == value for config in configs[1:])
    }


def find_differing_keys(configs: Sequence[FlatConfig]) -> list[str]:
    """Return the sorted keys whose values differ between the configs that contain them."""
    keys = {key for config in configs for key in config}
    differing_keys = []
    for key in sorted(keys):
        values = {config[key] for config in configs if key in config}
        if len(values) > 1 and not key.startswith(_IGNORED_KEY_PREFIXES):
            differing_keys.append(key)
    return differing_keys


def _read_run_config(run: RunDirectory) -> FlatConfig:
    with suppress(OSError):
        return _parse_flat_config(run.config.read_text("utf-8-sig", errors="replace"))
    return {}


@lru_cache(maxsize=256)  # Every row of a run parses the same text.
def _parse_flat_config(text: str) -> FlatConfig:
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else value
        for key, value in flatten_config(parse_config_dict(text))
    }
