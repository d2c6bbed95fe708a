"""Reading and writing results.json, and the per-query results in outcomes.npz."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastvehicle.data.dataset import ImageTable
from fastvehicle.evaluation.correlation import Correlation
from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.evaluation.scores import Scores
from fastvehicle.evaluation.selection import Selection
from fastvehicle.ranking.features import select_columns
from fastvehicle.ranking.protocol import compute_split_digest, encode_identities
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.migration import upgrade_per_query_results, upgrade_results
from fastvehicle.runs.rows import (
    SCORE_NAMES,
    EvaluationTask,
    ResultRow,
    build_ranking_row,
    format_table_name,
)
from fastvehicle.utils.errors import FileError
from fastvehicle.utils.io import FORMAT_VERSION, compute_digest, read_json, write_json
from fastvehicle.utils.npz import read_arrays, write_arrays

_SAVED_COLUMNS = ("paths", "labels", "cameras", "colors", "types")


@dataclass
class Results:
    """Result rows, and the data that a report needs in addition.

    `per_query_results` is keyed by row index, and the other mappings by the names in `tables`.
    `images` and `identity_codes` list the queries and then the gallery, as the per-query results
    index them. Image paths are relative to `image_roots`. `saved_in` is the directory that the
    results were written to, if any.
    """

    rows: list[ResultRow] = field(default_factory=list)
    per_query_results: dict[int, PerQueryResults] = field(default_factory=dict)
    images: dict[str, ImageTable] = field(default_factory=dict)
    identity_codes: dict[str, np.ndarray] = field(default_factory=dict)
    image_roots: dict[str, str] = field(default_factory=dict)
    correlation: dict[str, Correlation] = field(default_factory=dict)
    selection: dict[str, Selection] = field(default_factory=dict)
    saved_in: RunDirectory | None = None
    validation: "Results | None" = None  # Only `split_validation` sets this.

    @property
    def datasets(self) -> list[str]:
        """The datasets that have rows, in the table's order."""
        return list(dict.fromkeys(row.dataset for row in self.rows))

    @property
    def tables(self) -> list[str]:
        """The distinct `table` names. A dataset has separate tables for validation and test."""
        return list(dict.fromkeys(row.table for row in self.rows))

    def get_ranked_rows(self, table: str) -> dict[int, ResultRow]:
        """Return the rows of `table` that have per-query results, by row index."""
        return {
            index: self.rows[index]
            for index in self.per_query_results
            if self.rows[index].table == table
        }

    def add(self, task: EvaluationTask, scores: Scores) -> None:
        """Append the row and the per-query results of an evaluated `task`."""
        member = scores.members[0]
        table = format_table_name(member.dataset, member.on)
        existing_rows = list(self.get_ranked_rows(table).values())
        if existing_rows:
            split_digest = existing_rows[0].split
        else:
            split_digest = compute_split_digest(member)
            self.images[table] = select_columns([member.query, member.gallery], _SAVED_COLUMNS)
            self.identity_codes[table] = encode_identities(member)
            self.image_roots[table] = member.root
        self.per_query_results[len(self.rows)] = scores.outcomes
        self.rows.append(build_ranking_row(task, scores, split_digest))

    def split_validation(self) -> "Results":
        """Return the test rows in `rows` and the others in `validation`, if both splits have rows."""
        if len({row.on for row in self.rows}) < 2:
            return self
        return replace(self._select_split("test"), validation=self._select_split("val"))

    def _select_split(self, split: str) -> "Results":
        """Return a copy with only the rows of `split`, reindexed from 0."""
        rows: list[ResultRow] = []
        per_query_results = {}
        for index, row in enumerate(self.rows):
            if row.on != split:
                continue
            if index in self.per_query_results:
                per_query_results[len(rows)] = self.per_query_results[index]
            rows.append(row)
        return replace(self, rows=rows, per_query_results=per_query_results)

    def merge_validation(self) -> "Results":
        """Return the rows of both splits in `rows`, validation first, as `load` does."""
        test = self.split_validation()
        validation = test.validation
        if validation is None:
            return self
        per_query_results = dict(validation.per_query_results)
        for index, per_query in test.per_query_results.items():
            per_query_results[len(validation.rows) + index] = per_query
        rows = validation.rows + test.rows
        return replace(test, rows=rows, per_query_results=per_query_results, validation=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json.

        If there are test rows, validation rows have a separate list, so that a program which reads
        `rows` cannot mistake one for a test score.
        """
        results = self.split_validation()
        content = {"format": FORMAT_VERSION, "rows": [row.to_dict() for row in results.rows]}
        if results.validation:
            content["validation_rows"] = [row.to_dict() for row in results.validation.rows]
        if self.correlation:
            content["correlation"] = {
                table: correlation.to_dict() for table, correlation in self.correlation.items()
            }
        if self.selection:
            content["selection"] = {
                table: selection.to_dict() for table, selection in self.selection.items()
            }
        return content

    def save(self, run: RunDirectory, features: Iterable[Path] = ()) -> None:
        """Write to `run`. If its stored results differ, archive them and the files in `features`."""
        merged = self.merge_validation()
        scores_digest = _compute_scores_digest(merged.rows)
        stored_digest = None
        with suppress(FileError):
            stored_digest = _compute_scores_digest(_parse_rows(read_json(run.results), run.results))
        if stored_digest != scores_digest:
            run.archive_results(features)

        arrays: dict[str, Any] = {}
        for index, per_query in merged.per_query_results.items():
            for key, values in _encode_per_query_results(per_query).items():
                arrays[f"row{index}_{key}"] = _downcast_integers(values)
        for index, (table, images) in enumerate(self.images.items()):
            for key, values in _encode_images(images).items():
                arrays[f"data{index}_{key}"] = values
            arrays[f"data{index}_identities"] = self.identity_codes[table]
            arrays[f"data{index}_root"] = self.image_roots[table]
        metadata = {"datasets": list(self.images), "scores": scores_digest}
        write_arrays(run.per_query_file, arrays, metadata)
        write_json(run.results, self.to_dict())
        self.saved_in = run

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read a results.json, and the adjacent outcomes.npz if its digest matches the rows."""
        content = upgrade_results(read_json(path))
        results = cls(_parse_rows(content, path))
        for table, stored in content.get("correlation", {}).items():
            results.correlation[table] = Correlation.from_dict(stored)
        for table, stored in content.get("selection", {}).items():
            results.selection[table] = Selection.from_dict(stored)

        per_query_file = RunDirectory(path.parent).per_query_file
        arrays, metadata = read_arrays(per_query_file) if per_query_file.exists() else ({}, {})
        if metadata.get("scores") != _compute_scores_digest(results.rows):
            return results
        for index, table in enumerate(metadata["datasets"]):
            results.images[table] = _decode_images(_select_prefix(arrays, f"data{index}_"))
            results.identity_codes[table] = arrays[f"data{index}_identities"]
            results.image_roots[table] = str(arrays[f"data{index}_root"])
        for index in range(len(results.rows)):
            row_arrays = _select_prefix(arrays, f"row{index}_")
            if row_arrays:
                upgraded = upgrade_per_query_results(row_arrays)
                results.per_query_results[index] = _decode_per_query_results(upgraded)
        return results


def _select_prefix(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the arrays whose keys start with `prefix`, keyed by the rest of the key."""
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _encode_per_query_results(per_query: PerQueryResults) -> dict[str, np.ndarray]:
    return {
        "queries": per_query.queries,
        "draws": per_query.draws,
        "counts": per_query.match_counts,
        "matches": per_query.matches,
        "ranks": per_query.ranks,
        "wrong": per_query.nearest_negatives,
        "kept": per_query.stored_counts,
        "last_ranks": per_query.last_ranks,
        "step": per_query.step_ap,
        "trapezoid": per_query.trapezoid_ap,
    }


def _decode_per_query_results(stored: Mapping[str, np.ndarray]) -> PerQueryResults:
    return PerQueryResults(
        queries=stored["queries"],
        draws=stored["draws"],
        match_counts=stored["counts"],
        matches=stored["matches"],
        ranks=stored["ranks"],
        nearest_negatives=stored["wrong"],
        stored_counts=stored["kept"],
        last_ranks=stored["last_ranks"],
        step_ap=stored["step"],
        trapezoid_ap=stored["trapezoid"],
    )


def _encode_images(images: ImageTable) -> dict[str, Any]:
    return {
        "paths": images.paths,
        "labels": images.labels,
        "camera": images.cameras,
        "color": images.colors,
        "type": images.types,
    }


def _decode_images(stored: Mapping[str, np.ndarray]) -> ImageTable:
    return ImageTable(
        paths=stored["paths"].tolist(),
        labels=stored["labels"].tolist(),
        cameras=stored["camera"].tolist(),
        colors=stored["color"].tolist(),
        types=stored["type"].tolist(),
    )


def _downcast_integers(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int32) if values.dtype.kind == "i" else values


def _parse_rows(content: Mapping[str, Any], path: Path) -> list[ResultRow]:
    try:
        stored_rows = [*content.get("validation_rows", ()), *content["rows"]]
        return [ResultRow.from_dict(stored) for stored in stored_rows]
    except (KeyError, TypeError, AttributeError):
        raise FileError(f'{path} has no "rows", each with a "dataset" and a "model".') from None


def _compute_scores_digest(rows: list[ResultRow]) -> str:
    """Return the digest that ties an outcomes.npz to the rows of its results.json."""
    keys = ("dataset", "model", "split", *SCORE_NAMES, "color_accuracy", "type_accuracy")
    return compute_digest([list(map(row.to_dict().get, keys)) for row in rows])
