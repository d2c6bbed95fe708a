"""FusionEvaluator, a replacement for fast-reid's ReidEvaluator, and its rank correlation hook."""

import json
import logging
import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvehicle.backends.device import resolve_device_name
from fastvehicle.compat.internals import get_event_storage, get_process_group
from fastvehicle.config.defaults import make_editable_copy
from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.data.dataset import CROSS_CAMERA, NO_IMAGES, Dataset, ImageTable
from fastvehicle.engine.checkpointer import read_training_hashes
from fastvehicle.engine.context import bind_context
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.evaluation.correlation import CORRELATION_SUBSETS, compute_rank_correlation
from fastvehicle.evaluation.metrics import compute_attribute_scores
from fastvehicle.evaluation.scores import Scores, evaluate_features
from fastvehicle.inference.model import Model
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.features import FeatureSet, Split
from fastvehicle.ranking.kernels.dispatch import use_device
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import METHOD_LOG_PREFIX, EvaluationTask, build_ranking_row
from fastvehicle.utils.errors import UserError, format_truncated_list
from fastvehicle.utils.logging import logger
from fastvehicle.utils.memory import stack_rows

from fastreid.config import CfgNode
from fastreid.engine import HookBase
from fastreid.evaluation import DatasetEvaluator

_FASTREID_METRIC_ORDER = ("Rank-1", "Rank-5", "Rank-10", "mAP", "mINP")


def report_members(members: Sequence[FeatureSet]) -> None:
    """Pass the aligned `members` to the current trainer's RankCorrelationHook, if it has one.

    fast-reid builds an evaluator from `cfg` alone, so the evaluator has no reference to the trainer.
    The event storage is the only per-training object that both it and the hook can reach.
    """
    hook = getattr(get_event_storage(), "rank_correlation_hook", None)
    if hook:
        hook.log(members)


class RankCorrelationHook(HookBase):
    """Logs `rank_correlation/{overall,positive,negative}` whenever a FusionEvaluator scores.

    Each value is the mean over all pairs of members. A single model is compared with its previous
    evaluation. fast-reid's writers send the values to TensorBoard and metrics.json. VehicleTrainer
    registers this hook automatically.

    Example:
        >>> cfg = fastvehicle.get_cfg()
        >>> cfg.merge_from_file("stock.yml")
        >>> cfg.TEST.EVAL_PERIOD = 1
        >>> trainer = fastvehicle.VehicleTrainer(cfg)
        >>> trainer.register_hooks([fastvehicle.RankCorrelationHook()])
        >>> _ = trainer.train()
        >>> "rank_correlation/overall" in trainer.storage.latest()
        True
    """

    def before_train(self) -> None:
        """Attach this hook to the trainer's event storage, where FusionEvaluator looks it up."""
        self._previous: dict[tuple[str, str], FeatureSet] = {}
        self.trainer.storage.rank_correlation_hook = self

    def log(self, members: Sequence[FeatureSet]) -> None:
        """Write the rank correlation of one evaluation's aligned `members` to the event storage."""
        dataset_name = members[0].dataset
        if len(members) == 1:
            key = (dataset_name, members[0].on)
            previous = self._previous.get(key)
            self._previous[key] = members[0]
            if previous is None:
                return
            members = align_members([members[0], previous])
        result = compute_rank_correlation(members, ScoringOptions())
        values = {subset: result.mean(subset) for subset in CORRELATION_SUBSETS}
        if len(members) > 2:
            for (i, first_name), (j, second_name) in combinations(enumerate(result.members), 2):
                values[f"overall/{first_name} and {second_name}"] = result.overall[i, j]
        prefix = f"{dataset_name}/" if len(self.trainer.cfg.DATASETS.TESTS) > 1 else ""
        for name, value in values.items():
            if not math.isnan(value):
                self.trainer.storage.put_scalar(f"{prefix}rank_correlation/{name}", value, False)


def build_member_loader(cfg: CfgNode) -> MemberLoader:
    """Build the loader of TEST.FUSION.MEMBERS and TEST.FUSION.ATTRIBUTES."""
    return MemberLoader(cfg.TEST.FUSION.MEMBERS, cfg.TEST.FUSION.ATTRIBUTES, cfg.MODEL.DEVICE)


def _convert_labels_to_strings(labels: Any) -> list[str]:
    """Convert a batch's labels, which fast-reid collates into a tensor or a list of strings."""
    return list(map(str, labels.tolist() if hasattr(labels, "tolist") else labels))


def _evaluate_attributes(features: FeatureSet) -> OrderedDict[str, float]:
    """Return the defined attribute scores of `features`, and their mean under "metric"."""
    scores = compute_attribute_scores(features).scores
    results = OrderedDict((name, value) for name, value in scores.items() if value is not None)
    if results:
        results["metric"] = sum(results.values()) / len(results)
    return results


class FusionEvaluator(DatasetEvaluator):
    """Scores the evaluated model, fused with TEST.FUSION.MEMBERS, under fast-reid's TEST keys.

    It replaces fast-reid's ReidEvaluator and returns the same keys. Members are extracted
    from the batches' `img_paths` with their own preprocessing, and cached.

    Args:
        cfg: A fast-reid config. fastvehicle's keys get their defaults if it lacks them.
        num_query: The number of query images, which precede the gallery images.
        output_dir: If set, results are saved to `output_dir`/DATASET_NAME/results.json.
        dataset_name: The entry of DATASETS.TESTS to score. Required if there are several.

    Example:
        >>> evaluator = fastvehicle.FusionEvaluator(fastvehicle.get_cfg(), num_query=1)
        >>> labels = {"targets": torch.tensor([1, 2, 1]), "camids": torch.tensor([0, 1, 1])}
        >>> features = torch.tensor([[1.0, 0.0], [1.0, 0.1], [1.0, 1.0]])
        >>> evaluator.process({"img_paths": ["q.jpg", "a.jpg", "b.jpg"], **labels}, features)
        >>> evaluator.evaluate()["mAP"]
        50.0
    """

    def __init__(
        self,
        cfg: CfgNode,
        num_query: int,
        output_dir: str | None = None,
        *,
        dataset_name: str | None = None,
    ) -> None:
        self.cfg = make_editable_copy(cfg)
        self._num_query = num_query
        self._output_dir = output_dir
        test_names = self.cfg.DATASETS.TESTS
        if dataset_name is None and len(test_names) != 1:
            raise UserError(
                f"DATASETS.TESTS is {test_names}, so FusionEvaluator needs dataset_name=."
            )
        self.dataset_name = dataset_name or test_names[0]
        self._context = bind_context(self.cfg)
        self.scoring = self._context.build_scoring(for_members=True)
        self._member_loader = build_member_loader(self.cfg)
        self._member_loader.load(self.dataset_name)
        self.reset()

    def reset(self) -> None:
        """Discard the accumulated batches."""
        self._features: list[np.ndarray] = []
        self._images: list[ImageTable] = []
        self._precision = ""

    def process(self, inputs: dict[str, Any], outputs: torch.Tensor) -> None:
        """Add a batch: `img_paths`, `targets` and `camids` in `inputs`, and (N, D) `outputs`."""
        self._features.append(outputs.detach().to("cpu", torch.float32, copy=True).numpy())
        self._precision = str(outputs.dtype).removeprefix("torch.")
        ids = _convert_labels_to_strings(inputs["targets"])
        cameras = _convert_labels_to_strings(inputs["camids"])
        paths = [os.path.abspath(path) for path in inputs["img_paths"]]
        self._images.append(ImageTable.from_paths(paths, labels=ids, cameras=cameras))

    def evaluate(self) -> OrderedDict[str, float]:
        """Score the accumulated batches. The result is empty on every rank but 0."""
        process_group = get_process_group()
        tables_by_rank = process_group.all_gather(self._images)
        images = ImageTable.concatenate(table for tables in tables_by_rank for table in tables)
        batches_by_rank = process_group.gather(self._features)
        batches = [batch for rank_batches in batches_by_rank for batch in rank_batches]
        dataset = self._build_dataset(images)
        if os.path.isfile(self.cfg.MODEL.WEIGHTS):
            training_hashes = read_training_hashes(self.cfg.MODEL.WEIGHTS)
            self._member_loader.check_leakage(dataset, process_group, training_hashes)
        if not batches:
            return self.score([], dataset)
        query_features, gallery_features = np.split(stack_rows(batches), [self._num_query])
        features = FeatureSet(
            query=Split.from_outputs(dataset.query, {"features": query_features}),
            gallery=Split.from_outputs(dataset.gallery, {"features": gallery_features}),
            name="model",
            source="The evaluated model",
            dataset=dataset.name,
            protocol=dataset.protocol,
            metric=self.cfg.TEST.METRIC,
            root=str(dataset.root),
            precision=self._precision,
        )
        return self.score([features], dataset)

    def _build_dataset(self, images: ImageTable) -> Dataset:
        """Split `images` into queries and gallery, with paths relative to their common directory."""
        query_count = self._num_query
        if not 0 < query_count < len(images):
            raise UserError(
                f"`num_query` must be positive and less than the {len(images)} evaluated images, "
                f"got {query_count}."
            )
        root = Path(os.path.commonpath({os.path.dirname(path) for path in images.paths}))
        prefix_length = len(os.path.join(root, ""))
        images = replace(images, paths=[path[prefix_length:] for path in images.paths])
        images = self._add_tracks_and_times(images, root)
        query = images.take(range(query_count))
        gallery = images.take(range(query_count, len(images)))
        benchmark = BENCHMARKS.get(self.dataset_name)
        protocol = benchmark.protocol if benchmark else CROSS_CAMERA
        return Dataset(self.dataset_name, root, root, NO_IMAGES, query, gallery, protocol=protocol)

    def _add_tracks_and_times(self, images: ImageTable, root: Path) -> ImageTable:
        """Copy tracks and timestamps from the dataset, since fast-reid's batches have neither."""
        if not self.scoring.tracks and self.scoring.travel_times is None:
            return images
        dataset = self._context.data[self.dataset_name]
        test_images = dataset.query + dataset.gallery
        test_files = dataset.get_files(test_images)
        row_by_file = {os.path.abspath(file): row for row, file in enumerate(test_files)}
        files = [os.path.join(root, path) for path in images.paths]
        missing = [file for file in files if file not in row_by_file]
        if missing:
            raise UserError(
                f"{dataset.source} has no track or time for {format_truncated_list(missing)}."
            )
        # Cameras are copied too, since the travel times were fitted with the dataset's camera names.
        matches = test_images.take(row_by_file[file] for file in files)
        return replace(images, cameras=matches.cameras, tracks=matches.tracks, times=matches.times)

    def score(
        self, models: list[FeatureSet | Model], dataset: Dataset, on: str = "test"
    ) -> OrderedDict[str, float]:
        """Score `models`, fused with TEST.FUSION.MEMBERS, on `dataset`. Every process calls this.

        `on="val"` scores the validation split. The configured members are then skipped unless all
        of them can be scored on it. The result is empty on every rank but 0.
        """
        loader = replace(self._member_loader, split=on)
        scoring = self.scoring
        if on == "val":
            if not loader.can_score_validation(dataset, get_process_group()):
                logger.warning(
                    f"Skipping TEST.FUSION.MEMBERS: not every member can be scored on "
                    f"{dataset.name}'s validation images."
                )
                loader = replace(loader, members=[], attributes=None)
                scoring = replace(scoring.without_fusion(), filter=None)
            scoring = scoring.for_validation(any(dataset.val.tracks))
        loader = replace(loader, members=[*models, *loader.members])
        scores_attributes = self._context.recipe.learns_attributes and not self._features
        members = prepare_features(
            loader, dataset, get_process_group(), align=not scores_attributes
        )
        if not members:
            return OrderedDict()
        if scores_attributes:
            return _evaluate_attributes(members[0])
        has_dc_maps = any("dc_map" in member.query.extras for member in members)
        with use_device(resolve_device_name(self.cfg.MODEL.DEVICE)):
            scores = evaluate_features(members, replace(scoring, dc=scoring.dc and has_dc_maps))
            report_members(members)
            return self._report_scores(scores)

    def _report_scores(self, scores: Scores) -> OrderedDict[str, float]:
        """Log and save `scores` with their scoring method, and return them under fast-reid's keys."""
        members = scores.members
        dataset_name = self.dataset_name
        if scores.unmatched:
            logger.warning(
                f"{dataset_name}: {scores.unmatched} queries without a true match are not scored."
            )
        if scores.choice:
            logger.info(f"Refining on {dataset_name}: {scores.choice}.")
        if scores.scoring.has_reranking:
            logger.info(
                f"{dataset_name}: mAP is {scores['mAP']:.2f}, and plain {scores.plain['mAP']:.2f}."
            )
        task = EvaluationTask("fusion" if len(members) > 1 else "model", members, None)
        method = build_ranking_row(task, scores, "").method
        logging.getLogger("fastreid").info(METHOD_LOG_PREFIX + json.dumps(method))
        if self._output_dir:
            results = Results()
            results.add(task, scores)
            results.save(RunDirectory(Path(self._output_dir, dataset_name)))
        metrics = OrderedDict((name, scores[name]) for name in _FASTREID_METRIC_ORDER)
        metrics["metric"] = (scores["mAP"] + scores["Rank-1"]) / 2
        metrics.update((name, value) for name, value in scores.items() if name.startswith("TPR"))
        return metrics
