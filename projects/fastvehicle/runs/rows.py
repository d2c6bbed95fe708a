"""Rows of a result table: `EvaluationTask` defines what to score, and `ResultRow` stores the scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastvehicle.data.benchmark_sizes import is_official_split
from fastvehicle.evaluation.metrics import compute_attribute_scores
from fastvehicle.evaluation.scores import Scores
from fastvehicle.ranking.features import (
    SPLIT_DISPLAY_NAMES,
    FeatureSet,
    Tracks,
    list_matrix_sources,
)
from fastvehicle.ranking.fusion import Fusion, derive_member_scoring, resolve_metric
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.protocol import resolve_protocol
from fastvehicle.utils.io import compute_digest

if TYPE_CHECKING:
    from fastvehicle.ranking.postprocess.refine import RefinementSelection

SCORE_NAMES = ("mAP", "Rank-1", "Rank-5", "Rank-10", "mINP")
# The evaluator writes this prefix to fast-reid's log, followed by a row's `method` as JSON.
METHOD_LOG_PREFIX = "Scored by fastvehicle as "
FITTED_ON_SCORED_SPLIT = "weights fitted on these identities"


def format_table_name(dataset: str, split: str) -> str:
    """Return the name of `dataset`, with a suffix unless `split` is "test"."""
    return dataset if split == "test" else f"{dataset} ({SPLIT_DISPLAY_NAMES[split]})"


@dataclass(frozen=True)
class EvaluationTask:
    """A row that is yet to be scored.

    Attributes:
        name: The row's model name.
        members: The aligned feature sets to fuse.
        scoring: The options. If None, the single member's colors and types are scored instead.
        paper: The published row that this one reproduces.
        auxiliary_members: Other models that must run too, which add to the row's cost.
        digest: The digest of the fused model, if it has one.
    """

    name: str
    members: Sequence[FeatureSet]
    scoring: ScoringOptions | None
    paper: str | None = None
    auxiliary_members: Sequence[FeatureSet] = ()
    digest: str = ""


def build_fusion_task(members: Sequence[FeatureSet], scoring: ScoringOptions) -> EvaluationTask:
    """Return the task that scores the fusion of `members`, named after its rule."""
    rule = scoring.fusion
    name = rule.upper() if rule in ("sfm", "mfm") else f"{rule} fusion"
    if scoring.weights and rule != "learned":
        name = f"weighted {name}"
    return EvaluationTask(name.replace("weighted mean", "weighted"), members, scoring)


def build_comparison_tasks(
    members: Sequence[FeatureSet], scoring: ScoringOptions
) -> list[EvaluationTask]:
    """Return a task for each member and, if there are several, one for their fusion."""
    if len(members) == 1:
        return [EvaluationTask(members[0].name, members, replace(scoring, weights=None))]
    member_tasks = [
        EvaluationTask(member.name, [member], derive_member_scoring(member, scoring))
        for member in members
    ]
    return [*member_tasks, build_fusion_task(members, scoring)]


@dataclass(frozen=True)
class ResultRow:
    """A row of results.json, whose fields docs/formats.md describes. `row["mAP"]` reads any key."""

    dataset: str
    model: str
    scores: Mapping[str, float]
    intervals: Mapping[str, Sequence[float]] = field(default_factory=dict)
    digest: str | None = None
    precision: str | None = None
    parameters: int | None = None
    ms_per_image: float | None = None
    on: str = "test"
    queries: int | None = None
    unmatched: int = 0
    gallery: int | None = None
    dataset_directory: str = ""
    split: str = ""
    official: bool = False
    protocol: str = "unstated"
    ap: str = "step"
    distance: str | None = None
    rerank: str | None = None
    uses: Sequence[str] = ()
    options: Mapping[str, Any] | None = None
    dimension: int | None = None
    recipe: str | None = None
    seeds: Sequence[int | None] = ()
    # The fields below are written only if they are not None.
    paper: str | None = None
    tracks: str | None = None
    gallery_tracks: int | None = None
    refine: str | None = None
    unrefined_scores: Mapping[str, float] | None = None
    members: Sequence[str] | None = None
    fusion: str | None = None
    weights: Sequence[float] | None = None
    draw_spread: Mapping[str, float] | None = None
    penalties: Mapping[str, float] | None = None
    dc_weight: float | None = None
    confusion: Mapping[str, Any] | None = None
    images_per_second: float | None = None

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def to_dict(self) -> dict[str, Any]:
        """Return the row as results.json stores it."""
        content: dict[str, Any] = {
            "dataset": self.dataset,
            "model": self.model,
            **self.scores,
            "intervals": self.intervals,
            "digest": self.digest,
            "precision": self.precision,
            "parameters": self.parameters,
            "ms_per_image": self.ms_per_image,
            "on": self.on,
        }
        if self.confusion is None:
            content |= {
                "queries": self.queries,
                "unmatched": self.unmatched,
                "gallery": self.gallery,
                "folder": self.dataset_directory,
                "split": self.split,
                "official": self.official,
                "protocol": self.protocol,
                "ap": self.ap,
                "distance": self.distance,
                "rerank": self.rerank,
                "uses": self.uses,
                "options": self.options,
                "dimension": self.dimension,
                "recipe": self.recipe,
                "seeds": self.seeds,
            }
        optional = {
            "paper": self.paper,
            "tracks": self.tracks,
            "gallery_tracks": self.gallery_tracks,
            "refine": self.refine,
            "plain": self.unrefined_scores,
            "members": self.members,
            "fusion": self.fusion,
            "weights": self.weights,
            "draw_spread": self.draw_spread,
            "penalties": self.penalties,
            "dc_weight": self.dc_weight,
            "confusion": self.confusion,
            "images_per_second": self.images_per_second,
        }
        return content | {key: value for key, value in optional.items() if value is not None}

    @property
    def table(self) -> str:
        """The name of the table that the row is in."""
        return format_table_name(self.dataset, self.on)

    @property
    def method(self) -> dict[str, Any]:
        """The scoring settings, which fast-reid's table of scores omits."""
        return {
            "dataset": self.dataset,
            "on": self.on,
            "protocol": self.protocol,
            "ap": self.ap,
            "rerank": self.rerank,
            "refine": self.refine,
            "tracks": self.tracks,
            "uses": self.uses,
            "plain": self.unrefined_scores,
            "members": self.members,
            "precision": self.precision,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "ResultRow":
        """Invert `to_dict`."""
        stored = {key: value for key, value in content.items() if value is not None}
        scores = {
            key: value
            for key, value in content.items()
            if key in SCORE_NAMES or "TPR" in key or "_accuracy" in key
        }
        return cls(
            dataset=stored["dataset"],
            model=stored["model"],
            scores=scores,
            intervals=stored.get("intervals", {}),
            digest=stored.get("digest"),
            precision=stored.get("precision"),
            parameters=stored.get("parameters"),
            ms_per_image=stored.get("ms_per_image"),
            on=stored.get("on", "test"),
            queries=stored.get("queries"),
            unmatched=stored.get("unmatched", 0),
            gallery=stored.get("gallery"),
            dataset_directory=stored.get("folder", ""),
            split=stored.get("split", ""),
            official=stored.get("official", False),
            protocol=stored.get("protocol", "unstated"),
            ap=stored.get("ap", "step"),
            distance=stored.get("distance"),
            rerank=stored.get("rerank"),
            uses=stored.get("uses", ()),
            options=stored.get("options"),
            dimension=stored.get("dimension"),
            recipe=stored.get("recipe"),
            seeds=stored.get("seeds", ()),
            paper=stored.get("paper"),
            tracks=stored.get("tracks"),
            gallery_tracks=stored.get("gallery_tracks"),
            refine=stored.get("refine"),
            unrefined_scores=stored.get("plain"),
            members=stored.get("members"),
            fusion=stored.get("fusion"),
            weights=stored.get("weights"),
            draw_spread=stored.get("draw_spread"),
            penalties=stored.get("penalties"),
            dc_weight=stored.get("dc_weight"),
            confusion=stored.get("confusion"),
            images_per_second=stored.get("images_per_second"),
        )


def _build_base_row(task: EvaluationTask, active_members: Sequence[FeatureSet]) -> ResultRow:
    """Return a row without scores, with the total cost of the active and auxiliary members."""
    first_member = active_members[0]
    members = [*active_members, *task.auxiliary_members]
    parameter_counts = [member.parameters for member in members]
    precisions = sorted({member.precision for member in members} - {""})
    return ResultRow(
        dataset=first_member.dataset,
        model=task.name,
        scores={},
        digest=task.digest or first_member.digest or None,
        precision=", ".join(precisions) or None,
        parameters=sum(parameter_counts) if all(parameter_counts) else None,
        ms_per_image=math.fsum(member.ms_per_image for member in members),
        on=first_member.on,
        paper=task.paper,
    )


def build_attribute_row(task: EvaluationTask) -> ResultRow:
    """Score the color and type accuracy of the single member of `task`, and return its row."""
    (features,) = task.members
    accuracy = compute_attribute_scores(features)
    return replace(
        _build_base_row(task, [features]),
        scores=accuracy.scores,
        intervals=accuracy.intervals,
        confusion=accuracy.confusion,
        images_per_second=1000 / features.ms_per_image,
    )


def list_auxiliary_inputs(
    scoring: ScoringOptions, refinement: "RefinementSelection | None"
) -> list[str]:
    """Return the stored labels of what a ranking used besides the two images of each pair."""
    refinement_inputs = refinement.uses if refinement else ()
    uses_cameras = scoring.centre_cameras or "cameras" in refinement_inputs or scoring.travel_times
    usage = {
        "other test images": "other test images" in refinement_inputs,
        "test cameras": uses_cameras,
        "tracks": "tracks" in refinement_inputs,
        "times": scoring.travel_times,
        str(scoring.expansion): scoring.expansion,
        f"{scoring.filter} attribute filter": scoring.filter,
    }
    return [label for label, is_used in usage.items() if is_used]


def build_ranking_row(task: EvaluationTask, scores: Scores, split_digest: str) -> ResultRow:
    """Return the row of an evaluated `task`. `split_digest` identifies its test images."""
    members = scores.members
    scoring = scores.scoring
    first_member = members[0]
    gallery = first_member.gallery
    fusion = Fusion.from_scoring([member.dimension for member in members], scoring)
    active_members = [member for member, weight in zip(members, fusion.weights) if weight > 0]

    auxiliary_inputs = list_auxiliary_inputs(scoring, scores.choice)
    if first_member.on == "val" and _is_fitted_on_validation(scores, active_members):
        auxiliary_inputs.append(FITTED_ON_SCORED_SPLIT)
    is_official = (
        first_member.on == "test"
        and is_official_split(
            first_member.dataset, scores.queries, len(gallery), len(np.unique(gallery.labels))
        )
        and not scores.unmatched
    )
    dimension = None
    if not list_matrix_sources(active_members):
        dimension = sum(member.dimension for member in active_members)

    row = replace(
        _build_base_row(task, active_members),
        scores=dict(scores),
        intervals=scores.intervals,
        queries=scores.queries,
        unmatched=scores.unmatched,
        gallery=len(gallery),
        dataset_directory=Path(first_member.root).name,
        split=split_digest,
        official=is_official,
        protocol=resolve_protocol(first_member),
        ap=scoring.ap,
        distance=resolve_metric(members, scoring),
        rerank=str(scoring.rerank) if scoring.rerank else None,
        uses=auxiliary_inputs,
        tracks=scoring.tracks,
        gallery_tracks=len(Tracks.from_features(first_member).sizes) if scoring.tracks else None,
        refine=str(scores.choice) if scores.choice else None,
        unrefined_scores=dict(scores.plain) if scoring.has_reranking else None,
        options=scoring.to_dict(),
        dimension=dimension,
        recipe=_compute_recipe_digest(members, scoring),
        seeds=[member.seed for member in members],
        draw_spread=scores.draw_spread or None,
        penalties=scoring.penalties or None,
        dc_weight=scoring.dc_weight if scoring.dc else None,
    )
    if len(members) == 1:
        return row
    member_digests = [member.digest for member in members]
    fusion_digest = compute_digest(member_digests, fusion) if all(member_digests) else None
    return replace(
        row,
        digest=task.digest or fusion_digest,
        members=[member.name for member in members],
        fusion=scoring.fusion,
        weights=fusion.weights,
    )


def _is_fitted_on_validation(scores: Scores, active_members: Sequence[FeatureSet]) -> bool:
    """Return whether any weight that affects `scores` was fitted on validation identities."""
    scoring = scores.scoring
    if scoring.fusion == "learned" and len(scores.members) > 1:
        return True
    if any(member.seen.tuned for member in active_members):
        return True
    return bool(scoring.penalties or scoring.dc)


def _compute_recipe_digest(members: Sequence[FeatureSet], scoring: ScoringOptions) -> str | None:
    """Hash the members' recipes and the options that are equal across seeds.

    Returns None if a member has no recipe.
    """
    recipes = [member.recipe for member in members]
    if not all(recipes):
        return None
    excluded_keys = {"penalties", "dc_weight", "roc"}
    if scoring.fusion == "learned":
        excluded_keys.add("weights")
    options = {key: value for key, value in scoring.to_dict().items() if key not in excluded_keys}
    return compute_digest(recipes, options)
