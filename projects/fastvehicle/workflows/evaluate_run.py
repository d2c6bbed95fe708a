"""Finalize a trained run, and score the model that a config builds from a run's weights.

That model need not be the run's finalized one. If it is not, its scores are stored separately.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastvehicle.backends.device import resolve_device_name
from fastvehicle.compat.internals import get_process_group, redirect_log
from fastvehicle.config.compatibility import (
    dump_config,
    find_changed_settings,
    get_model_settings,
    record_probe,
)
from fastvehicle.config.defaults import list_required_code
from fastvehicle.data.checks import validate_test_split
from fastvehicle.data.dataset import Dataset
from fastvehicle.data.labels import parse_times
from fastvehicle.engine.context import TrainingContext
from fastvehicle.engine.events import record_results
from fastvehicle.engine.finalize import finalize_model, should_use_pca
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.engine.model_loading import (
    load_finalized_config,
    load_finalized_model,
    load_trained_network,
    restore_data_settings,
)
from fastvehicle.engine.recipes import Recipe, get_recipe
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.kernels.dispatch import use_device
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.attribute_filter import attach_predictions
from fastvehicle.ranking.postprocess.travel_time import TravelTimePrior
from fastvehicle.runs.directory import ModelSpec, RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import EvaluationTask, build_comparison_tasks
from fastvehicle.utils.errors import (
    ConfigError,
    FileError,
    UnknownNameError,
    UserError,
    format_truncated_list,
)
from fastvehicle.utils.io import write_text
from fastvehicle.utils.logging import logger
from fastvehicle.workflows.evaluate import publish_results, score_tables

from fastreid.config import CfgNode
from fastreid.utils import comm


@dataclass(frozen=True)
class EvaluationTarget:
    """A model to score.

    `origin` is the run that contains its weights. `changes` lists how the model differs from that
    run's finalized model, and is appended to the names of the result rows.
    """

    model: TorchModel
    spec: ModelSpec
    origin: RunDirectory
    changes: Sequence[str] = ()


def load_test_datasets(context: TrainingContext) -> list[Dataset]:
    """Return the test datasets. Raises now, before training, if any of them cannot be scored."""
    cfg = context.cfg
    data = context.data
    datasets = [data[name] for name in data.get_test_dataset_names(cfg)]
    for dataset in datasets:
        if (
            dataset.is_auto_split
            and data.trained_identities.get(dataset.name)
            and not dataset.gallery
        ):
            raise UserError(
                f"MODEL.WEIGHTS was trained on every vehicle of {dataset.source}, so the test split "
                "is empty. Add DATASETS.TESTS [] to train without a test."
            )
        validate_test_split(dataset, identities=not context.recipe.learns_attributes)
        if cfg.TEST.TRACKS and not any(dataset.gallery.tracks):
            raise UserError(
                f"TEST.TRACKS is set, but {dataset.source} names no tracks of its gallery."
            )
        if cfg.TEST.TRAVEL_TIMES and not any(dataset.query.times):
            raise UserError(f"TEST.TRAVEL_TIMES is set, but {dataset.source} has no times.")
    images = context.build_scoring().travel_times
    if images is not None:  # Raises if the prior cannot be fitted on the training images.
        TravelTimePrior.fit(
            np.array(images.labels), np.array(images.cameras), parse_times(images.times)
        )
    return datasets


def finalize_run(context: TrainingContext, network_cfgs: Mapping[str, CfgNode]) -> EvaluationTarget:
    """Assemble the trained networks into the run's model, and mark the run as finished.

    A finished run is only loaded, unless `network_cfgs` adds networks. Every process calls this.
    """
    cfg = context.cfg
    run = context.run
    is_main = comm.is_main_process()
    with run.make_results_lock() if is_main else nullcontext():
        adds_networks = run.is_finished and set(run.read_spec().networks) < set(network_cfgs)
        # All processes follow rank 0's decision.
        if get_process_group().all_gather(run.is_finished and not adds_networks)[0]:
            return load_evaluation_target(context, run.path)
        networks = {
            name: load_trained_network(network_cfg, (run / name).weights)
            for name, network_cfg in network_cfgs.items()
        }
        model, spec = finalize_model(context, networks, run)
        if is_main:
            if adds_networks:
                archive = run.get_next_numbered_path("earlier")
                logger.info(
                    f"Added networks make a new model. The previous one moves to {archive}."
                )
            if list_required_code(cfg):
                for name, network in networks.items():
                    record_probe(run / name, network)
            context.data.save_split(run)
            run.finalize(spec, dump_config(restore_data_settings(cfg, run), finished=True))
            logger.info(f"The model in {run.path} is finished.")
    comm.synchronize()
    return EvaluationTarget(model, spec, run)


def load_evaluation_target(context: TrainingContext, weights: Path) -> EvaluationTarget:
    """Build the config's model from `weights`, a file or a run directory. No run is modified."""
    cfg = context.cfg
    is_file = weights.is_file()
    origin = RunDirectory(weights)
    if is_file:
        parent = RunDirectory(weights.parent)
        origin = parent if weights == parent.weights else RunDirectory(weights.with_suffix(""))
    changes = []
    if origin.has_weights and not (origin.is_finished or is_file):
        changes = ["an unfinished run"]
    finalized_cfg = None
    try:
        if origin.is_finished:
            finalized_cfg = load_finalized_config(origin)
    except (ConfigError, FileError, UnknownNameError):
        # `cfg` describes a fast-reid weights file, so the config beside it need not be valid.
        if origin.training or not is_file:
            raise
    if finalized_cfg is not None:
        cfg = cfg.clone()
        finalized_cfg.MODEL.DEVICE = cfg.MODEL.DEVICE
        cfg.SEED = finalized_cfg.SEED
        cfg.MODEL.PRECISION = cfg.MODEL.PRECISION or finalized_cfg.MODEL.PRECISION
        changed = find_changed_settings(get_model_settings(finalized_cfg), get_model_settings(cfg))
        if not changed:
            model = load_finalized_model(origin, finalized_cfg)
            return EvaluationTarget(model, origin.read_spec(), origin)
        changes = [f"{key} {value}" for key, value in changed.items()]

    network_cfgs = {".": cfg} if is_file or origin.weights.exists() else get_recipe(cfg).networks()
    files = {name: weights if is_file else (origin / name).weights for name in network_cfgs}
    missing = [file for file in files.values() if not file.exists()]
    if missing:
        raise UserError(
            f"Nothing to evaluate: {format_truncated_list(missing)} not found. Set MODEL.WEIGHTS, "
            "or OUTPUT_DIR to a finished run. If the run has stopped, finish it with --resume."
        )
    if "." in files and not is_file:
        origin.read_spec()  # Raises for a run that stopped before it was finalized.
    networks = {
        name: load_trained_network(network_cfgs[name], file) for name, file in files.items()
    }
    model, spec = finalize_model(context.with_config(cfg), networks, origin)
    return EvaluationTarget(model, spec, origin, changes)


def score_and_record(
    context: TrainingContext,
    target: EvaluationTarget,
    loader: MemberLoader,
    test_datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset],
) -> Results:
    """Call `score_run`, and write new scores of the run's model to its log and TensorBoard.

    Returns the test rows, with the validation rows in `Results.validation`.
    """
    run = context.run
    previous_scores = _read_saved_scores(run)
    results = score_run(context, target, loader, test_datasets, validation_datasets)
    is_run_model = results.saved_in and results.saved_in.path == run.path and run.has_weights
    if is_run_model and _read_saved_scores(run) != previous_scores:
        with redirect_log(run.log):
            record_results(results, run)
    if is_run_model and target.spec.projection:
        logger.info(
            f"The run's model is the row with PCA or WCCN. Other commands call it {run.name}."
        )
    return results.split_validation()


def _read_saved_scores(run: RunDirectory) -> list[tuple]:
    """Return (table, model, scores) of each saved row, or [] if the results cannot be read."""
    with suppress(FileError):
        return [(row.table, row.model, row.scores) for row in Results.load(run.results).rows]
    return []


def score_run(
    context: TrainingContext,
    target: EvaluationTarget,
    loader: MemberLoader,
    test_datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset] = (),
) -> Results:
    """Score `target` and the members of `loader`, and publish the results in OUTPUT_DIR.

    Every process calls this. Returns the results on rank 0, and empty results on the other ranks.
    """
    cfg = context.cfg
    run = context.run
    changes = list(target.changes)
    is_external = target.origin.path.resolve() != run.path.resolve()
    if is_external and run.has_weights:
        changes.insert(0, f"weights of {target.origin.path}")
    features_by_table = _extract_table_features(
        context, target.model, loader, test_datasets, validation_datasets
    )
    if not features_by_table:
        return Results()

    suffix = f" ({', '.join(changes)})" if changes else ""
    tables = (_build_task_table(context, target.spec, members) for members in features_by_table)
    with use_device(resolve_device_name(cfg.MODEL.DEVICE)):
        results = score_tables(
            [replace(task, name=task.name + suffix) for task in table] for table in tables
        )

    # A dataset's test features include its validation images, so they replace its earlier entry.
    by_dataset = {members[0].dataset: members[0] for members in features_by_table}
    model_features = [
        replace(features, name=features.name + suffix) for features in by_dataset.values()
    ]
    is_run_model = run.is_finished and not (changes or is_external)
    destination = publish_results(results, run, model_features, is_run_model)
    if destination is not run:
        logger.info(f"These are not the scores of the model in {run.path}, which is unchanged.")
    if not destination.config.exists():
        write_text(destination.config, dump_config(cfg))
    if is_run_model and destination is run and target.spec.fusion:
        for features in model_features:
            for name, network_features in zip(target.spec.networks, features.networks):
                save_features(network_features, (run / name).get_features_path(features.dataset))
    return results


def _extract_table_features(
    context: TrainingContext,
    model: TorchModel,
    loader: MemberLoader,
    test_datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset],
) -> list[list[FeatureSet]]:
    """Extract the features of `model` and of the members of `loader`, in that order.

    Returns one list per validation dataset that can be scored, then one per test dataset. Ranks
    other than 0 get `[]`.
    """
    process_group = get_process_group()
    align = not context.recipe.learns_attributes
    test_loader = replace(loader, members=[model, *loader.members])
    features_by_table = []
    for dataset in validation_datasets:
        validation_loader = replace(test_loader, split="val")
        model_loader = replace(validation_loader, members=[model])
        # The other members may have been trained on these validation images, or lack them.
        for candidate in (validation_loader, model_loader):
            if candidate.can_score_validation(dataset, process_group):
                features_by_table.append(
                    prepare_features(candidate, dataset, process_group, align=align)
                )
                break
    for dataset in test_datasets:
        features_by_table.append(prepare_features(test_loader, dataset, process_group, align=align))
    return [members for members in features_by_table if members]


def _build_task_table(
    context: TrainingContext, spec: ModelSpec, members: Sequence[FeatureSet]
) -> list[EvaluationTask]:
    """Return the recipe's tasks, then the projected model's, then those of TEST.FUSION.MEMBERS.

    `members[0]` holds the features of the model that `spec` describes.
    """
    cfg = context.cfg
    features = members[0]
    scoring = _build_split_scoring(context, features)
    if context.recipe.learns_attributes:
        return [EvaluationTask(features.name, [features], None)]
    networks = align_members(features.networks) if features.networks else [features]
    if cfg.TEST.FUSION.ATTRIBUTES:
        networks = attach_predictions(networks, features)
    if spec.fusion and scoring.fusion == "learned":
        scoring = replace(scoring, weights=spec.fusion.weights)
    recipe = context.recipe if spec.fusion else Recipe(cfg)
    tasks = recipe.rows(networks, scoring)
    if spec.projection:
        name = tasks[-1].name
        if should_use_pca(cfg, len(spec.projection.mean)):
            name += f" + PCA {features.dimension}"
        if cfg.TEST.PCA.VIEWS:
            name += " + WCCN"
        tasks.append(EvaluationTask(name, [features], scoring.without_fusion()))
    tasks[-1] = replace(tasks[-1], digest=features.digest)
    member_scoring = _build_split_scoring(context, features, for_members=True)
    return tasks + build_comparison_tasks(members, member_scoring)[1:]


def _build_split_scoring(
    context: TrainingContext, features: FeatureSet, for_members: bool = False
) -> ScoringOptions:
    """Return the config's scoring options, adapted to the split of `features`."""
    scoring = context.build_scoring(for_members)
    if features.on == "val":
        return scoring.for_validation(features.gallery.tracks is not None)
    return scoring
