"""`embed`, `evaluate`, `rank_correlation` and `select`, and the scoring steps that they use.

`train`, `--eval-only` and `evaluate` all score with `score_tables` and save with `publish_results`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.checks import validate_test_split
from fastvehicle.data.dataset import NO_IMAGES, ImageTable
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.engine.model_factory import Member, Members, Module, load_model, normalize_members
from fastvehicle.evaluation.correlation import Correlation, compute_rank_correlation
from fastvehicle.evaluation.scores import Scores, evaluate_features
from fastvehicle.evaluation.selection import (
    FeaturesByDataset,
    Selection,
    WeightEvaluator,
    build_weight_evaluator,
    select_members,
)
from fastvehicle.evaluation.weight_search import FusionWeightEvaluator
from fastvehicle.inference.model import Model, extract_features
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import get_fusion_rule
from fastvehicle.ranking.kernels.dispatch import use_device, validate_device
from fastvehicle.ranking.options import QueryExpansionConfig, Rerank, ScoringOptions
from fastvehicle.ranking.protocol import require_validation_view
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import (
    EvaluationTask,
    build_attribute_row,
    build_comparison_tasks,
    format_table_name,
)
from fastvehicle.utils.errors import ScoringError, UserError
from fastvehicle.utils.io import OptionalPath, PathLike
from fastvehicle.utils.logging import logger

# The number of top results stored per query, for the report's error analysis.
PREVIEW_COUNT = 10
# Larger fusions get no rank correlation and no greedy selection in the report.
MAX_MEMBERS_TO_ANALYZE = 16
# Above this, the final selection is skipped if it has to rescore the test set for each candidate.
MAX_MEMBERS_TO_RESCORE = 4
# Above this many query-gallery pairs, resolving near-ties would double the greedy selection's time
# and change no displayed digit.
MAX_PAIRS_TO_RESOLVE_TIES = 10**7


def embed(
    model: PathLike | Model | Module,
    data: PathLike,
    output: OptionalPath = None,
    root: OptionalPath = None,
    *,
    device: str | None = None,
) -> FeatureSet:
    """Extract a model's features of a dataset's test and validation images.

    For data without splits, the test images are those that `evaluate` would hold out, or all of
    them if there are no identities.

    Args:
        model: A loaded model, or any argument that `load_model` accepts.
        data: A registered dataset's name, a manifest or a directory.
        output: An .npz file to save the features in.
        root: The named datasets' directory. The default is $FASTREID_DATASETS, else "datasets".
        device: The device for a model that is not loaded yet, as for `evaluate`.

    Example:
        >>> features = fastvehicle.embed("logs/a", "cars.csv", "cars.npz")
        >>> features.query.features.shape
        (45, 48)
    """
    device = validate_device(device)
    dataset = open_dataset(data, root)
    if not isinstance(model, Model):
        model = load_model(model, device=device)
    if dataset.is_auto_split and not dataset.gallery.identities:
        dataset = replace(dataset.with_test(NO_IMAGES, dataset.images), is_auto_split=False)
    validate_test_split(dataset, identities=False)
    (features,) = extract_features([model], model.card.seen.exclude_trained_vehicles(dataset))
    if output is not None:
        save_features(features, output)
    return replace(features, networks=())


def evaluate(
    members: Members,
    *,
    data: OptionalPath = None,
    root: OptionalPath = None,
    on: str = "test",
    fusion: str = "mean",
    weights: Sequence[float] | None = None,
    metric: str | None = None,
    rerank: bool | Rerank = False,
    refine: bool = False,
    tracks: str | None = None,
    travel_times: bool | OptionalPath = False,
    expansion: bool | QueryExpansionConfig = False,
    centre_cameras: bool = False,
    attributes: Member | None = None,
    filter: str | None = None,
    dc: bool = False,
    dc_shortlist: int = 100,
    ap: str = "step",
    roc: bool = False,
    device: str | None = None,
) -> Scores:
    """Score one member, or the fusion of several. Their training vehicles are never scored.

    Args:
        members: Run directories, exports, "timm:NAME", "CONFIG.yml:WEIGHTS.pth", loaded models,
            `nn.Module`s, feature sets, feature files, or dicts of arrays or tensors with a feature
            file's keys: `query_f`, `query_label`, `query_cam` and their `gallery_` counterparts. A
            matrix of `distances` may replace the features.
        data: A dataset's name, a manifest or a directory to run the models on. Without it, a run
            directory is scored from its saved features.
        root: The named datasets' directory. The default is $FASTREID_DATASETS, else "datasets".
        on: "test", or "val" to score the validation identities, which needs no test image or label.
        fusion: "mean" of unit-length members, GMBFF's "sfm" or "mfm", or "learned" on validation
            identities.
        weights: One weight per member, which replaces the fusion rule's weights.
        metric: "cosine" or "euclidean". The default is Euclidean for "sfm" and "mfm", else the one
            recorded with the features, else cosine.
        rerank: True for k-reciprocal re-ranking, or a `Rerank` with its settings.
        refine: Re-rank in a way that is chosen on validation identities, or else from the unlabelled
            features. The result's `choice` names the method, and `plain` has the unrefined scores.
        tracks: Rank the gallery's tracks instead of its images, by their "nearest" image or their
            "mean" feature.
        travel_times: Add a prior on the time between cameras. It is learned from the training images
            of the dataset named here, or with True of `data`.
        expansion: True for query expansion over five neighbors.
        centre_cameras: Subtract each test camera's mean feature.
        attributes: An attribute model, or its features, whose predictions filter the gallery.
        filter: "hard" (the default with `attributes`) or "soft", whose weights are fitted on validation.
        dc: Re-score each query's nearest images with the maps of a pairwise DC member.
        dc_shortlist: How many images `dc` re-scores.
        ap: "step", or "trapezoid" as in VeRi's MATLAB code.
        roc: Also give true-positive rates at fixed false-positive rates.
        device: "cpu", "cuda" or "cuda:N", for extraction and ranking. The default is a GPU if there
            is one. Small jobs are ranked on the CPU, and a loaded model stays on its device.

    Example:
        >>> fused = fastvehicle.evaluate(["a.npz", "b.npz"])
        >>> fused["mAP"] > fastvehicle.evaluate("a.npz")["mAP"]
        True
    """
    options = {
        "fusion": fusion,
        "weights": weights,
        "metric": metric,
        "rerank": rerank,
        "refine": refine,
        "tracks": tracks,
        "travel_times": travel_times,
        "expansion": expansion,
        "centre_cameras": centre_cameras,
        "attributes": attributes,
        "filter": filter,
        "dc": dc,
        "dc_shortlist": dc_shortlist,
        "ap": ap,
        "roc": roc,
    }
    device = validate_device(device)
    features_by_dataset, scoring = _prepare_evaluation(
        members, options, _list_datasets(data), root, on, device
    )
    with use_device(device):
        return evaluate_features(require_single_dataset(features_by_dataset), scoring)


def evaluate_members(
    members: Members,
    options: Mapping[str, Any],
    *,
    data: Sequence[PathLike] = (),
    root: OptionalPath = None,
    split: str = "test",
    device: str | None = None,
    output: Path | None = None,
) -> Results:
    """Like `evaluate`, with a row for each member and for their fusion, on each test set.

    `options` holds the scoring keywords of `evaluate`. The results are saved in `output`.
    """
    device = validate_device(device)
    features_by_dataset, scoring = _prepare_evaluation(members, options, data, root, split, device)
    with use_device(device):
        return tabulate_members(features_by_dataset, scoring, output)


def rank_correlation(
    members: Members,
    *,
    metric: str | None = None,
    data: OptionalPath = None,
    root: OptionalPath = None,
    on: str = "test",
    device: str | None = None,
) -> Correlation:
    """Correlate the members' rankings. Less correlated members gain more from fusion.

    Args:
        members: As for `evaluate`. A multi-branch run, given alone, expands to its branches.
        metric: "cosine" or "euclidean". The default is each member's recorded metric.
        data: As for `evaluate`.
        root: As for `evaluate`.
        on: As for `evaluate`.
        device: As for `evaluate`.

    Example:
        >>> fastvehicle.rank_correlation("logs/a").members
        ['branch_16', 'branch_32']
    """
    scoring = ScoringOptions(metric=metric)
    loader = MemberLoader(normalize_members(members), device=validate_device(device), split=on)
    with use_device(loader.device):
        features_by_dataset = collect_features_per_network(loader, _list_datasets(data), root)
        return compute_rank_correlation(require_single_dataset(features_by_dataset), scoring)


def correlate_members(
    members: Members,
    *,
    metric: str | None = None,
    data: Sequence[PathLike] = (),
    root: OptionalPath = None,
    split: str = "test",
    device: str | None = None,
) -> Correlation:
    """Like `rank_correlation`, but require two members, and use the first of several test sets."""
    loader = MemberLoader(normalize_members(members), device=validate_device(device), split=split)
    features, *other_datasets = collect_features_per_network(loader, data, root)
    if len(features) < 2:
        raise UserError(
            f"A correlation needs two members or more, or a multi-branch run, got {len(features)}."
        )
    if other_datasets:
        logger.info(f"Using {features[0].dataset}. Choose another test set with --data.")
    with use_device(loader.device):
        return compute_rank_correlation(features, ScoringOptions(metric=metric))


def select(
    members: Members,
    *,
    fusion: str = "mean",
    on: str = "auto",
    data: OptionalPath | list[PathLike] = None,
    root: OptionalPath = None,
    device: str | None = None,
) -> Selection:
    """Select members greedily: start from the best, and keep adding the one that gains most.

    Args:
        members: As for `evaluate`. A multi-branch run, given alone, expands to its branches.
        fusion: As for `evaluate`.
        on: The selection split. "val" is the validation identities. "folds" scores each half of the
            test identities with the choice made on the other half. "test" is the test set itself,
            as in GMBFF's paper, which inflates the scores. "auto" is "val" if possible, else "folds".
        data: As for `evaluate`, or a list of several datasets.
        root: As for `evaluate`.
        device: As for `evaluate`.

    Example:
        >>> fastvehicle.select(["a.npz", "b.npz"]).weights
        [1.0, 1.0]
    """
    loader = MemberLoader(normalize_members(members), device=validate_device(device))
    features_by_dataset = _collect_selection_features(loader, on, _list_datasets(data), root)
    with use_device(loader.device):
        return select_members(features_by_dataset, ScoringOptions(fusion), on)


def _list_datasets(data: OptionalPath | list[PathLike]) -> list[PathLike]:
    if isinstance(data, list):
        return data
    return [data] if data else []


def _prepare_evaluation(
    members: Members,
    options: Mapping[str, Any],
    data: Sequence[PathLike],
    root: OptionalPath,
    split: str,
    device: str | None,
) -> tuple[FeaturesByDataset, ScoringOptions]:
    """Validate the scoring `options`, then collect the members' features."""
    loader = MemberLoader(normalize_members(members), options["attributes"], device, split=split)
    scoring = build_scoring_options(options, data, root)
    return collect_features(loader, data, root), scoring


def build_scoring_options(
    options: Mapping[str, Any], data: Sequence[PathLike], root: OptionalPath
) -> ScoringOptions:
    """Validate the scoring keywords of `evaluate` or `rank`, before any features are extracted.

    `options["travel_times"]` names the dataset to learn the prior from, or is True for `data`.
    """
    keywords = dict(options)
    get_fusion_rule(keywords["fusion"])  # Raises for an unknown rule.
    travel_times = keywords.pop("travel_times")
    if travel_times:
        is_explicit = travel_times is not True
        sources = [travel_times] if is_explicit else data
        if not sources:
            raise UserError(
                "Travel times are learned from training images. Name their dataset with --data, "
                "or as --travel-times DATA."
            )
        datasets = [open_dataset(source, root) for source in sources]
        # The ranked vehicles are excluded later, so all of an explicit file without splits is used.
        keywords["travel_times"] = ImageTable.concatenate(
            dataset.images if dataset.is_auto_split and is_explicit else dataset.train
            for dataset in datasets
        )
    return ScoringOptions.from_options(**keywords)


def require_single_dataset(features_by_dataset: FeaturesByDataset) -> Sequence[FeatureSet]:
    """Return the members' features of the only test set. Raises UserError if there are several."""
    if len(features_by_dataset) > 1:
        names = ", ".join(members[0].dataset for members in features_by_dataset)
        raise UserError(f"These runs were tested on {names}. Choose one with data= or --data.")
    return features_by_dataset[0]


def collect_features(
    loader: MemberLoader, data: Sequence[PathLike] = (), root: OptionalPath = None
) -> FeaturesByDataset:
    """Return the aligned members of each dataset in `data`, or without `data` the saved features."""
    datasets = [open_dataset(source, root) for source in data]
    if not datasets:
        return loader.load_saved_features()
    names = [dataset.name for dataset in datasets]
    if len(set(names)) < len(names):
        raise UserError(
            f"`data` may name one manifest at most, and each dataset once, got {', '.join(names)}."
        )
    if loader.split == "test":
        for dataset in datasets:
            validate_test_split(dataset)
    return [prepare_features(loader, dataset) for dataset in datasets]


def collect_features_per_network(
    loader: MemberLoader, data: Sequence[PathLike] = (), root: OptionalPath = None
) -> FeaturesByDataset:
    """Like `collect_features`, but expand a single fused run into its non-attribute networks."""
    network_loader = loader.expand_ensemble()
    features_by_dataset = collect_features(network_loader, data, root)
    if network_loader is loader:
        return features_by_dataset
    return [[member for member in members if not member.classes] for members in features_by_dataset]


def _collect_selection_features(
    loader: MemberLoader, split: str, data: Sequence[PathLike] = (), root: OptionalPath = None
) -> FeaturesByDataset:
    """Like `collect_features_per_network`, but fall back to validation if the test cannot be scored."""
    try:
        return collect_features_per_network(loader, data, root)
    except UserError as error:
        if split not in ("auto", "val"):
            raise
        try:
            features_by_dataset = collect_features_per_network(
                replace(loader, split="val"), data, root
            )
        except UserError:
            raise error from None  # Neither split can be scored, so report the test split's cause.
        logger.warning(f"Only validation scores are shown. {error}")
        return features_by_dataset


def tabulate_members(
    features_by_dataset: FeaturesByDataset, scoring: ScoringOptions, output: Path | None = None
) -> Results:
    """Score each member and their fusion, and save the results in `output` if it is given.

    Saved results also include the validation scores, if the validation images can be scored.
    """
    results = Results()
    if output:
        for members in features_by_dataset:
            validation = members[0].val
            if validation is None:
                continue
            with suppress(ScoringError):
                validation_scoring = scoring.for_validation(validation.tracks is not None)
                validation_members = require_validation_view(members, "Scoring on val")
                table = build_comparison_tasks(validation_members, validation_scoring)
                score_tables([table], analyze=False, results=results)
    tables = (build_comparison_tasks(members, scoring) for members in features_by_dataset)
    score_tables(tables, analyze=bool(output), results=results)
    if output:
        publish_results(results, RunDirectory(output))
    return results


def score_tables(
    tables: Iterable[Sequence[EvaluationTask]], analyze: bool = True, results: Results | None = None
) -> Results:
    """Score one table of tasks per dataset and split. Returns `results` with the rows appended.

    With `analyze`, also run `analyze_fusion` on the last fusion of each table.
    """
    results = results or Results()
    for table in tables:
        fusions = [task for task in table if 1 < len(task.members) <= MAX_MEMBERS_TO_ANALYZE]
        analyzed_task = fusions[-1] if analyze and fusions else None
        evaluator = None
        if analyzed_task and analyzed_task.scoring:
            # The members' rows and the analyses reuse this evaluator's distances.
            evaluator = _build_table_evaluator(analyzed_task.members, analyzed_task.scoring)
        # The last row is scored first, because a fusion may be invalid where its members are not.
        reversed_scores = [_score_task(task, evaluator) for task in reversed(table)]
        for task, scores in zip(table, reversed(reversed_scores)):
            if not scores:
                results.rows.append(build_attribute_row(task))
                continue
            results.add(task, scores)
            if task is analyzed_task:
                analyze_fusion(results, scores, evaluator)
    return results


def _build_table_evaluator(
    members: Sequence[FeatureSet], scoring: ScoringOptions
) -> WeightEvaluator:
    pair_count = len(members[0].query) * len(members[0].gallery)
    resolve_ties = pair_count <= MAX_PAIRS_TO_RESOLVE_TIES
    return build_weight_evaluator(members, scoring, resolve_ties=resolve_ties)


def _score_task(task: EvaluationTask, evaluator: WeightEvaluator | None) -> Scores | None:
    """Return the task's retrieval scores, or None for an attribute model."""
    if not task.scoring:
        return None
    if isinstance(evaluator, FusionWeightEvaluator) and len(task.members) == 1:
        cached_distance = evaluator.get_cached_distance(task.members[0], task.scoring)
        return evaluate_features(task.members, task.scoring, PREVIEW_COUNT, cached_distance)
    return evaluate_features(task.members, task.scoring, PREVIEW_COUNT)


def analyze_fusion(
    results: Results, fusion: Scores, evaluator: WeightEvaluator | None = None
) -> None:
    """Add the members' rank correlation and greedy selection to `results`, under `fusion.scoring`."""
    members = fusion.members
    table_name = format_table_name(members[0].dataset, members[0].on)
    selection_split = "folds" if members[0].on == "val" else "auto"
    evaluator = evaluator or _build_table_evaluator(members, fusion.scoring)
    distance_cache = evaluator if isinstance(evaluator, FusionWeightEvaluator) else None
    results.correlation[table_name] = compute_rank_correlation(
        members, fusion.scoring, distance_cache
    )
    # Without cached distances, a final selection would rescore the test set for every candidate.
    recommend = bool(distance_cache) or len(members) <= MAX_MEMBERS_TO_RESCORE
    with suppress(ScoringError):  # With too few identities to hold any out, there is no selection.
        results.selection[table_name] = select_members(
            [members], fusion.scoring, selection_split, recommend, [evaluator]
        )


def publish_results(
    results: Results,
    run: RunDirectory,
    features: Sequence[FeatureSet] = (),
    is_run_model: bool = False,
) -> RunDirectory:
    """Write `results`, a model's `features` and the report. Returns the directory written to.

    A run with weights stores only its model's scores (`is_run_model`). Scores of any other model
    go to a new subdirectory of its `evaluations/`.
    """
    from fastvehicle.report.html import write_report

    with run.make_results_lock():
        is_run_model = is_run_model and all(
            run.read_spec().digest in ("", feature_set.digest) for feature_set in features
        )
        if run.has_weights and not is_run_model:
            run = RunDirectory(run.get_next_numbered_path("evaluations"))
        paths = [run.get_features_path(feature_set.dataset) for feature_set in features]
        results.save(run, paths if is_run_model else run.list_feature_files().values())
        for path, feature_set in zip(paths, features):
            save_features(feature_set, path)
        write_report({run.name: results}, run.report)
    return run
