"""The report's glossary and its summary: the best model, and the significance of its lead."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.evaluation.statistics import CONFIDENCE_LEVEL, compute_welch_p_value
from fastvehicle.leaderboards.build import LeaderboardTable, compute_entry_difference
from fastvehicle.leaderboards.entries import LeaderboardEntry, describe_scored_data
from fastvehicle.leaderboards.tables import format_interval, format_p_value
from fastvehicle.runs.results import Results

_SCORE_DESCRIPTIONS = {
    "mAP": "mean average precision (mAP)",
    "Rank-1": "right first results (Rank-1)",
}
GLOSSARY = {
    "mAP": "Mean average precision. A query's average precision (AP) is 100 if all images of its "
    "vehicle rank before any other image, and falls as they slip.",
    "Rank-1": "The share of queries whose first result is right. Rank-5 allows five results.",
    "95% interval": "Where the score would probably lie with other test vehicles of the same kind.",
    "p": "The chance of so large a difference between two equally good models.",
    "CMC": "Cumulative matching characteristic: Rank-1, Rank-2 and so on, as a curve.",
    "TPR": "True-positive rate, at a threshold that lets in a given false-positive rate (FPR).",
    "ROC": "Receiver operating characteristic: those two rates, as a curve.",
    "dim": "How many numbers describe an image.",
    "params": "The model's parameters, in millions.",
    "ms/image": "Milliseconds to embed one image, on the machine that scored it.",
    "bfloat16": "A 16-bit number type that runs faster than float32.",
    "GMBFF": "Generated multi-branch feature fusion: networks that differ in their feature's size.",
    "SFM": "Single fusion method: the branches' features, joined as they are.",
    "MFM": "Multi fusion method: the same, with small branches repeated so that all weigh alike.",
    "PCA": "Principal component analysis, which shortens and whitens the feature.",
    "WCCN": "Within-class covariance normalisation, which mutes what varies within one vehicle.",
    "DC": "Distance control: a module that compares two images' feature maps place by place.",
    "cross-camera": "A query ignores the images of its own vehicle from its own camera.",
    "no-cameras": "A query ignores only its own image.",
    "ten-draws": "One random image of each vehicle is the gallery. Scores are means of ten draws.",
    "one-draw": "One random image of each vehicle is the gallery, drawn once.",
    "re-ranked": "The ranking also used the other test images, not only the query and its match.",
}


def select_glossary_terms(text: str) -> dict[str, str]:
    """Return the definition of each glossary term that occurs in `text`."""
    return {
        term: definition
        for term, definition in GLOSSARY.items()
        if re.search(rf"\b{re.escape(term)}\b", text)
    }


def build_summary(
    tables: Sequence[LeaderboardTable], runs: Mapping[str, Results], splits: Sequence[str]
) -> list[str]:
    """Return a paragraph for each table with a measured entry, and for each attribute model.

    If no table has a measured entry, every table gets a paragraph.
    """
    measured_tables = [
        table for table in tables if any(entry.is_measured for entry in table.entries)
    ]
    paragraphs = [" ".join(_describe_table(table)) for table in measured_tables or tables]
    for run_name, results in runs.items():
        for row in results.rows:
            if not row.confusion or row.on not in splits:
                continue
            accuracies = []
            for attribute in row.confusion:
                accuracy = row.scores[f"{attribute}_accuracy"]
                accuracies.append(f"the {attribute} of {accuracy:.1f}%")
            paragraphs.append(
                f"On {describe_scored_data(row)}, “{run_name}” predicts "
                f"{' and '.join(accuracies)} of the images."
            )
    return paragraphs


def _describe_table(table: LeaderboardTable) -> Iterator[str]:
    """Yield sentences about the best measured entry and the best reported entry."""
    score_name = table.score_name
    entries = [entry for entry in table.entries if score_name in entry.row.scores]
    measured_entries = [entry for entry in entries if entry.is_measured]
    reported_entries = [entry for entry in entries if not entry.is_measured]
    if measured_entries:
        yield from _describe_best_entry(table, measured_entries)
    if reported_entries:
        row = reported_entries[0].row
        score = f"{row.scores[score_name]:.1f}%"
        if measured_entries:
            yield f"The best reported score is {score}, by {row.model}."
        else:
            score += f" {_SCORE_DESCRIPTIONS[score_name]}"
            yield f"The best reported score on {table.title} is {score}, by {row.model}."


def _describe_best_entry(
    table: LeaderboardTable, measured_entries: Sequence[LeaderboardEntry]
) -> Iterator[str]:
    """Yield sentences that compare the first of `measured_entries` with the runner-up."""
    best, *remaining = measured_entries
    score_name = table.score_name
    protocol = table.protocol
    score = f"{best.row.scores[score_name]:.1f}% {_SCORE_DESCRIPTIONS[score_name]}"
    context = f"On {describe_scored_data(best.row)}"
    if protocol.split == "test" and protocol.dataset in BENCHMARKS and protocol.split_id:
        context += " (not known to be the official one)"
    context += protocol.variant_suffix

    if not remaining:
        interval = best.row.intervals.get(score_name)
        if interval:
            score += f", with a 95% interval of {format_interval(interval)}"
        yield f"{context}, “{best.row.model}” scores {score}."
        yield "No other model was measured in the same way."
        return

    # A run's other rows are its members, so one is the runner-up only if there is no other run.
    runner_up = next((entry for entry in remaining if entry.setting != best.setting), remaining[0])
    scope = " the measured models" if len(measured_entries) < len(table.entries) else ""
    margin = best.row.scores[score_name] - runner_up.row.scores[score_name]
    digits = 1 if margin >= 0.1 else 2
    relation = f"{margin:.{digits}f} points ahead of" if margin > 1e-9 else "level with"
    yield (
        f"{context}, “{best.row.model}” leads{scope} with {score}, "
        f"{relation} “{runner_up.row.model}”."
    )
    yield from _describe_significance(best, runner_up, score_name)


def _describe_significance(
    best: LeaderboardEntry, runner_up: LeaderboardEntry, score_name: str
) -> Iterator[str]:
    """Yield whether the lead is significant over identities and, if both have several, seeds."""
    significance_level = 1 - CONFIDENCE_LEVEL
    difference = compute_entry_difference(best, runner_up, score_name)
    if difference is None or math.isnan(difference.p):
        yield "Whether the lead is real cannot be tested without both models' results for each query."
        return

    identity_p_text = _format_p_expression(difference.p)
    if difference.p >= significance_level:
        yield f"The lead may be chance: with other test vehicles it could vanish ({identity_p_text})."
        return
    identity_result = f"it would hold for other test vehicles ({identity_p_text})"
    if not (best.seed_entries and runner_up.seed_entries):
        yield f"The lead is real: {identity_result}."
        if best.setting != runner_up.setting:
            yield "Only several seeds of each can show whether it would survive training again."
        return

    seed_p_value = compute_welch_p_value(
        best.get_seed_scores(score_name), runner_up.get_seed_scores(score_name)
    )
    seed_p_text = _format_p_expression(seed_p_value)
    if seed_p_value < significance_level:
        yield f"The lead is real: {identity_result} and seeds ({seed_p_text})."
    else:
        yield (
            f"The lead may be chance: {identity_result}, but with other seeds it could vanish "
            f"({seed_p_text}, from {len(best.seed_entries)} and {len(runner_up.seed_entries)} seeds)."
        )


def _format_p_expression(p_value: float) -> str:
    """Return text such as "p = 0.012" or "p < 0.001"."""
    return f"p = {format_p_value(p_value)}".replace("= <", "< ")
