"""Combine trained networks into the final model, using only training and validation images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from fastvehicle.backends.device import derive_seed
from fastvehicle.compat.internals import get_process_group
from fastvehicle.config.compatibility import get_model_settings
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.engine.context import TrainingContext
from fastvehicle.engine.loader.build import TrainDataset
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.engine.model_loading import assemble_model
from fastvehicle.inference.model import run_models
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.kernels.dispatch import use_device
from fastvehicle.ranking.projection import LinearProjection
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.runs.directory import ModelSpec, RunDirectory
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import track_progress
from fastvehicle.utils.memory import stack_rows
from fastvehicle.utils.parallel import make_slices

from fastreid.config import CfgNode

MAX_FIT_VIEWS = 10_000
_IMAGES_PER_IDENTITY = 8
_VIEW_BATCH_SIZE = 512


def finalize_model(
    context: TrainingContext, networks: Mapping[str, TorchModel], run: RunDirectory
) -> tuple[TorchModel, ModelSpec]:
    """Fit the fusion weights and the projection, and return the final model and its spec.

    `networks` is keyed by subdirectory of `run`. Every process calls this. Rank 0 fits, and sends
    the result to the other ranks.
    """
    cfg = context.cfg
    process_group = get_process_group()
    members = list(networks.values())
    validation_features = []
    if len(members) > 1:
        validation_features = _extract_validation_features(context, members)
    fusion = None
    if "." not in networks and process_group.rank == 0:
        with use_device(cfg.MODEL.DEVICE):
            fusion = context.recipe.fusion(context.build_scoring(), validation_features)
    fusion = process_group.all_gather(fusion)[0]
    spec = ModelSpec(list(networks), fusion, None, get_model_settings(cfg))
    model = assemble_model(members, spec, cfg, run)
    if cfg.TEST.PCA.DIM:
        projection = process_group.all_gather(_fit_projection(context, model))[0]
        spec = replace(spec, projection=projection)
        model = assemble_model(members, spec, cfg, run)
        fit_hashes = context.data.compute_training_hashes(cfg)
        all_hashes = TrainingImageHashes.union([model.card.seen, fit_hashes])
        model.card = replace(model.card, seen=all_hashes)
    return model, replace(spec, digest=model.card.digest)


def require_validation(context: TrainingContext) -> None:
    """Raise a UserError if the config learns weights or penalties but has no validation split."""
    cfg = context.cfg
    needs_validation = cfg.TEST.FUSION.METHOD == "learned" or cfg.TEST.FUSION.FILTER == "soft"
    if needs_validation and not all(
        len(dataset.val.identities) > 1 for dataset in context.data.training_datasets
    ):
        raise UserError("To learn weights or penalties, add a val split or DATASETS.VAL_FRACTION.")


def _extract_validation_features(
    context: TrainingContext, networks: Sequence[TorchModel]
) -> list[FeatureSet]:
    cfg = context.cfg
    if cfg.TEST.FUSION.METHOD != "learned" or cfg.TEST.FUSION.WEIGHTS:
        return []
    require_validation(context)
    loader = MemberLoader(networks, split="val")
    return prepare_features(loader, context.data.training_datasets[0], get_process_group())


def _sample_fit_rows(identities: Sequence[str], max_count: int) -> list[int]:
    """Sample at most `max_count` rows, with several per identity for within-class whitening."""
    if len(identities) <= max_count:
        return list(range(len(identities)))
    rows_by_identity = defaultdict(list)
    for row in np.random.default_rng(0).permutation(len(identities)).tolist():
        rows_by_identity[identities[row]].append(row)
    count_per_identity = max(_IMAGES_PER_IDENTITY, max_count // len(rows_by_identity))
    sampled_rows = [row for rows in rows_by_identity.values() for row in rows[:count_per_identity]]
    return sampled_rows[:max_count]


def should_use_pca(cfg: CfgNode, dimension: int) -> bool:
    """Return whether features of length `dimension` are reduced by PCA.

    Features within TEST.PCA.DIM are only whitened, since PCA would drop the directions that the
    training images do not span.
    """
    return bool(dimension > cfg.TEST.PCA.DIM or not cfg.TEST.PCA.VIEWS)


def _fit_projection(context: TrainingContext, model: TorchModel) -> LinearProjection | None:
    """Fit TEST.PCA on training images and their augmented views. Returns None except on rank 0."""
    cfg = context.cfg
    pca_cfg = cfg.TEST.PCA
    images = context.data.get_training_images(cfg)
    process_group = get_process_group()
    train_dataset = TrainDataset(cfg, images)
    view_count = 1 + pca_cfg.VIEWS if train_dataset.has_augmentation else 1
    labels = context.recipe.identities(model, images)
    rows = _sample_fit_rows(labels, max(MAX_FIT_VIEWS // view_count, _IMAGES_PER_IDENTITY))

    feature_batches = []
    total = view_count * len(rows)
    row_slices = make_slices(len(rows), _VIEW_BATCH_SIZE)
    is_main_process = process_group.rank == 0
    with track_progress("extracting training views", total, show=is_main_process) as advance:
        for view, row_slice in product(range(view_count), row_slices):
            batch: list[Any]
            if view == 0:
                batch = [images.paths[row] for row in rows[row_slice]]
            else:
                seed = derive_seed(cfg.SEED, view, row_slice.start)
                batch = list(train_dataset.load_pixels(rows[row_slice], seed).numpy())
            results = run_models(model.networks, batch, process_group, show_progress=False)
            if results:
                outputs = model.combine_outputs([result.outputs for result in results])
                feature_batches.append(outputs["features"])
            advance(len(batch))
    if not is_main_process:
        return None

    features = stack_rows(feature_batches)
    identities = np.tile([labels[row] for row in rows], view_count)
    if model.card.metric == "cosine":
        features = ConcatenatedFeatures.from_array(features).normalize().to_dense()
    if not should_use_pca(cfg, features.shape[1]):
        return LinearProjection.fit_within_class(features, identities, pca_cfg.TOTAL)
    pca = LinearProjection.fit(features, pca_cfg.DIM, pca_cfg.WHITEN)
    if not pca_cfg.VIEWS:
        return pca
    return pca.compose(LinearProjection.fit_within_class(pca(features), identities, pca_cfg.TOTAL))
