"""Read leaderboard entries from the log.txt or metrics.json in a fast-reid output directory.

Every launch appends to the log and overwrites config.yaml, so the log is split into one segment per
launch, and each evaluation uses the config of its segment.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastvehicle.data.benchmark_sizes import BENCHMARKS, is_official_split
from fastvehicle.data.dataset import CROSS_CAMERA, TEN_DRAWS
from fastvehicle.leaderboards.entries import (
    EvaluationProtocol,
    LeaderboardEntry,
    normalize_benchmark_name,
)
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.rows import METHOD_LOG_PREFIX, SCORE_NAMES, ResultRow
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import compute_digest, parse_config_dict

SINGLE_DRAW = "one-draw"
_CONFIG_HEADER = "Running with full config:\n"
_SEGMENT_START_PATTERN = rf"(?=Rank of current process|Command line arguments|{_CONFIG_HEADER})"
# ANSI color codes, and the timestamp and logger name at the start of a line.
_DECORATION_PATTERN = r"(?m)\x1b\[[\d;]*m|^\[\d\d/\d\d [\d:]+(?:\] \S+ [A-Z]+| \S+\]): ?"
_TABLE_PATTERN = r"\| *Datasets? *\|(?P<head>.*)\n.*\n(?P<rows>(?:\|.*\n)+)"
# Releases before 1.0 wrote a line for each dataset, and the earliest two lines for each score.
_LINES_PATTERN = r"^Metric: (?P<names>.*)\n(?P<lines>(?:\S+: .*%\n)+)"
_TASKS_PATTERN = r"(?P<tasks>(?:^Task: .*\n.*%\n)+)"
_RESULT_PATTERN = f"(?m){_TABLE_PATTERN}|{_LINES_PATTERN}|{_TASKS_PATTERN}"


@dataclass(frozen=True)
class LoggedTestConfig:
    """The config keys that affect a launch's scores.

    Only fastvehicle's evaluator reads the keys behind `ap` and the fields after it.
    """

    datasets: tuple[str, ...] = ()
    uses_reranking: bool = False
    uses_query_expansion: bool = False
    ap: str = "step"
    uses_camera_centering: bool = False
    uses_fusion: bool = False
    manifest: str = ""

    @classmethod
    def from_yaml(cls, text: str) -> "LoggedTestConfig | None":
        """Parse a config as fast-reid saves or logs it. Return None if `text` is not a config."""
        config = parse_config_dict(text)
        try:
            dataset_names = config["DATASETS"]["TESTS"]
            test_config = config.get("TEST") or {}
            fusion_members = test_config.get("FUSION", {}).get("MEMBERS", "")
            return cls(
                datasets=tuple(re.findall(r"[\w.-]+", str(dataset_names))),
                uses_reranking=_is_true(test_config.get("RERANK", {}).get("ENABLED", "")),
                uses_query_expansion=_is_true(test_config.get("AQE", {}).get("ENABLED", "")),
                ap=test_config.get("AP", "step"),
                uses_camera_centering=_is_true(test_config.get("CENTRE_CAMERAS", "")),
                uses_fusion=bool(re.search(r"\w", str(fusion_members))),
                manifest=str(config["DATASETS"].get("MANIFEST", "")),
            )
        except (KeyError, TypeError, AttributeError):
            return None


@dataclass(frozen=True)
class LoggedEvaluation:
    """The scores on one dataset, in percent.

    Attributes:
        sizes: The numbers of queries, gallery images and gallery identities. Empty if not logged.
        method: The `ResultRow.method` that fastvehicle's evaluator logged, if any.
    """

    dataset: str
    scores: Mapping[str, float]
    config: LoggedTestConfig
    sizes: Sequence[int] = ()
    method: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LogSegment:
    """The text that one launch logged. `config` is None if it logged no config."""

    text: str
    config: LoggedTestConfig | None

    def parse_sizes(self, dataset: str) -> list[int]:
        """Return the numbers of queries, gallery images and gallery identities, or `[]`."""
        matches = re.findall(
            rf"Loaded {re.escape(dataset)}\b.*\n(?:(?!.*Loaded).*\n){{0,6}}?"
            r"[| ]*query +\| +\d+ +\| +(\d+) .*\n[| ]*gallery +\| +(\d+) +\| +(\d+) ",
            self.text,
        )
        if not matches:
            return []
        query_count, identity_count, gallery_count = map(int, matches[-1])
        return [query_count, gallery_count, identity_count]

    def parse_method(self, dataset: str) -> dict[str, Any]:
        """Return the last scoring method that fastvehicle logged for `dataset`, or `{}`."""
        for line in reversed(re.findall(rf"{METHOD_LOG_PREFIX}(\{{.*)", self.text)):
            with suppress(ValueError):  # A killed process can leave a truncated line.
                method = json.loads(line)
                if method.get("dataset") == dataset:
                    return method
        return {}

    def iter_evaluations(self, default_config: LoggedTestConfig) -> Iterator[LoggedEvaluation]:
        """Yield the evaluations in order. `default_config` applies if no config was logged."""
        config = self.config or default_config
        if "Test with rerank setting" in self.text:
            config = replace(config, uses_reranking=True)
        if "Test with AQE setting" in self.text:
            config = replace(config, uses_query_expansion=True)
        for result_match in re.finditer(_RESULT_PATTERN, self.text):
            for dataset, cells in _iter_result_rows(result_match, config):
                scores = _parse_scores(cells)
                if scores:
                    sizes = self.parse_sizes(dataset)
                    method = self.parse_method(dataset)
                    yield LoggedEvaluation(dataset, scores, config, sizes, method)


def read_fastreid_entries(run_name: str, run: RunDirectory) -> list[LeaderboardEntry]:
    """Return each dataset's last evaluation, from the run's log or else from its metrics.json."""
    saved_config = LoggedTestConfig.from_yaml(_read_text(run.config))
    if saved_config is None:
        raise UserError(f"{run.config} is not a fast-reid config: it has no DATASETS.TESTS.")
    segments = split_log(_read_text(run.log))
    # config.yaml describes only the last launch. Earlier ones inherit only its datasets.
    earlier_config = LoggedTestConfig(saved_config.datasets, manifest=saved_config.manifest)
    evaluations: list[LoggedEvaluation] = []
    for segment in segments:
        default_config = saved_config if segment is segments[-1] else earlier_config
        evaluations += segment.iter_evaluations(default_config)
    if not evaluations:
        evaluations = list(_iter_metrics_evaluations(run, segments, saved_config))
    if not evaluations:
        raise UserError(
            f"{run.path} has no scores yet in {run.log.name} or {run.metrics.name}. "
            "Evaluate it with --eval-only."
        )
    last_evaluations = {evaluation.dataset: evaluation for evaluation in evaluations}
    return [_build_entry(run_name, run, evaluation) for evaluation in last_evaluations.values()]


def split_log(log_text: str) -> list[LogSegment]:
    """Split a log into one segment per launch, oldest first."""
    segments = []
    for text in re.split(_SEGMENT_START_PATTERN, re.sub(_DECORATION_PATTERN, "", log_text) + "\n"):
        config = None
        if text.startswith(_CONFIG_HEADER):
            # Other sections contain unquoted paths and names, which need not be valid YAML.
            sections = re.findall(r"(?m)^(?:DATASETS|TEST):\n(?: .*\n)+", text)
            config = LoggedTestConfig.from_yaml("".join(sections[:2]))
        segments.append(LogSegment(text, config))
    return segments


def _is_true(value: str) -> bool:
    return value.lower() == "true"


def _read_text(path: Path) -> str:
    """Read `path`, or return "" if it does not exist.

    fast-reid writes in the system encoding, but the parsed text is ASCII, so errors are replaced.
    """
    try:
        return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _iter_result_rows(
    result_match: re.Match[str], config: LoggedTestConfig
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (dataset name, cells by column name) for each row of a `_RESULT_PATTERN` match."""
    if result_match["tasks"]:
        preceding_text = result_match.string[: result_match.start()]
        logged_datasets = re.findall(r"(?:results for|Loaded) (\S+)", preceding_text)
        datasets = logged_datasets[-1:] or config.datasets[:1]
        if datasets:
            yield datasets[0], dict(re.findall(r"Task: (.*)\n(.*)", result_match["tasks"]))
        return
    column_names = re.findall(r"[^|,\s]+", result_match["head"] or result_match["names"])
    for line in (result_match["rows"] or result_match["lines"]).splitlines():
        dataset, *cells = re.split(r" *[|,:] *", line.strip("| "))
        yield dataset, dict(zip(column_names, cells))


def _parse_scores(cells: Mapping[str, str]) -> dict[str, float]:
    scores = {}
    for name in SCORE_NAMES:
        number_match = re.fullmatch(r"(\d+(?:\.\d*)?)%?", cells.get(name, ""))
        if number_match:
            scores[name] = float(number_match[1])
    return scores


def _iter_metrics_evaluations(
    run: RunDirectory, segments: Sequence[LogSegment], saved_config: LoggedTestConfig
) -> Iterator[LoggedEvaluation]:
    """Yield the evaluations in metrics.json, which does not record the launch that wrote them."""
    configs = {segment.config for segment in segments if segment.config} or {saved_config}
    config = next(iter(configs))
    is_epoch_based = "MAX_EPOCH" in _read_text(run.config)
    for line in _read_text(run.metrics).splitlines():
        if 'mAP"' not in line:
            continue
        try:
            record = json.loads(line)
        except ValueError:  # A killed process can leave a truncated line.
            continue
        for key in record:
            if not key.endswith("mAP") or key.startswith("val/"):
                continue
            prefix = key.removesuffix("mAP")
            dataset = prefix.removesuffix("/") or next(iter(config.datasets), "")
            if len(configs) > 1 or not dataset or (not prefix and len(config.datasets) > 1):
                raise UserError(
                    f"{run.metrics} has scores, but {run.log.name} does not show which dataset and "
                    "settings produced them. Evaluate the run again with --eval-only."
                )
            scores = _extract_scores(record, prefix)
            if not scores:
                continue
            # Releases before 1.0 wrote fractions. Later ones have MAX_EPOCH and a "metric" key.
            is_percent = run.training or (is_epoch_based and f"{prefix}metric" in record)
            if not is_percent and max(scores.values()) <= 1:
                scores = {name: 100 * value for name, value in scores.items()}
            sizes: list[int] = []
            method: dict[str, Any] = {}
            for segment in reversed(segments):
                sizes = sizes or segment.parse_sizes(dataset)
                method = method or segment.parse_method(dataset)
            yield LoggedEvaluation(dataset, scores, config, sizes, method)


def _extract_scores(record: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Return the non-negative scores of a metrics.json record whose keys begin with `prefix`."""
    scores = {}
    for name in SCORE_NAMES:
        value = record.get(prefix + name)
        if isinstance(value, int | float) and value >= 0:
            scores[name] = value
    return scores


def _build_entry(
    run_name: str, run: RunDirectory, evaluation: LoggedEvaluation
) -> LeaderboardEntry:
    method = evaluation.method or _infer_method(evaluation, None if run.training else "float32")
    row = ResultRow.from_dict({**method, "model": run_name, **evaluation.scores})
    if row.members:
        row = replace(row, uses=[*row.uses, "fusion with other models"])
    if evaluation.sizes:
        row = replace(row, queries=evaluation.sizes[0], gallery=evaluation.sizes[1])
    # A log has no image paths, so only the dataset name and the counts identify the split.
    if evaluation.sizes and is_official_split(row.dataset, *evaluation.sizes):
        protocol = EvaluationProtocol.from_row(row, normalize_benchmark_name(row.dataset), "")
    else:
        split_id = compute_digest(row.dataset, list(evaluation.sizes), evaluation.config.manifest)
        protocol = EvaluationProtocol.from_row(row, row.dataset, split_id)
    return LeaderboardEntry(protocol, row, f"{run_name} (fast-reid)", setting=run_name, runs=[run])


def _infer_method(evaluation: LoggedEvaluation, precision: str | None) -> dict[str, Any]:
    """Derive the `ResultRow.method` fields from the config, if the log does not state them.

    fastvehicle's keys in such a config imply the evaluator of release 0.1.0.
    """
    dataset = evaluation.dataset
    config = evaluation.config
    has_gallery_draws = dataset in BENCHMARKS and BENCHMARKS[dataset].protocol == TEN_DRAWS
    flags = {
        "test cameras": config.uses_camera_centering,
        "query expansion": config.uses_query_expansion,
        "fusion with other models": config.uses_fusion,
    }
    return {
        "dataset": dataset,
        "protocol": SINGLE_DRAW if has_gallery_draws else CROSS_CAMERA,
        "ap": config.ap,
        "rerank": "fast-reid's variant" if config.uses_reranking else "",
        "uses": [label for label, is_set in flags.items() if is_set],
        "precision": precision,
    }
