"""The recipe and meta-architecture that train one network on images without identities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastvehicle.clustering.pseudo_labels import (
    PseudoLabels,
    assign_pseudo_labels,
    compute_color_histograms,
)
from fastvehicle.compat.internals import get_process_group
from fastvehicle.data.dataset import ImageTable, encode_tracks
from fastvehicle.engine.recipes import RECIPE_REGISTRY, Recipe
from fastvehicle.inference.model import Model, embed_images
from fastvehicle.modeling.registry import wrap_baseline_losses
from fastvehicle.modeling.weights import is_identity_classifier
from fastvehicle.ranking.kernels.dispatch import use_device
from fastvehicle.utils.errors import UserError

from fastreid.config import CfgNode
from fastreid.modeling.losses import pairwise_cosface
from fastreid.modeling.meta_arch import META_ARCH_REGISTRY, Baseline

MIN_TRAINING_TRACKLETS = 40


@META_ARCH_REGISTRY.register()
class Unlabelled(Baseline):
    """fast-reid's Baseline, for pseudo-labels whose count and meaning change every epoch.

    It trains with the contrastive loss of MODEL.LOSSES.COSFACE. Its classifier is frozen and unused.
    """

    pair_losses = ()  # An image without a positive is paired with another augmentation of itself.

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        for name, parameter in self.named_parameters():
            if is_identity_classifier(name):
                parameter.requires_grad_(False)

    def forward(self, inputs: Any) -> Any:
        if not self.training:
            return super().forward(inputs)
        maps = self.backbone(self.preprocess_image(inputs))
        targets = inputs["targets"]
        return self.losses(self.heads(maps, torch.zeros_like(targets)), targets)

    @wrap_baseline_losses
    def losses(self, outputs: dict[str, torch.Tensor], targets: torch.Tensor) -> dict:
        options = self.loss_kwargs["cosface"]
        loss = pairwise_cosface(outputs["features"], targets, options["margin"], options["gamma"])
        return {"loss_cosface": options["scale"] * loss}


def compute_pseudo_labels(
    model: Model,
    images: ImageTable,
    get_histograms: Callable[[], np.ndarray],
    seed: int,
    device: str,
) -> PseudoLabels | None:
    """Embed `images` with `model` and cluster them.

    Every rank must call this. Only rank 0 calls `get_histograms`, and other ranks return None.
    """
    results = list(embed_images([model], images.paths, get_process_group(), use_cache=False))
    if not results:
        return None
    extracted, _ = results[0]
    features = extracted.outputs["features"]
    with use_device(device):
        return assign_pseudo_labels(features, get_histograms(), images, seed)


@RECIPE_REGISTRY.register()
class UnlabelledRecipe(Recipe):
    """Enabled by MODEL.META_ARCHITECTURE Unlabelled, in any config of one Baseline network."""

    needs_identities = False

    @staticmethod
    def hooks(network: Any) -> list[Any]:
        # This imports fastreid.engine, which is slow to import.
        from fastvehicle.unlabelled.hooks import PseudoLabelHook

        return [PseudoLabelHook(compute_pseudo_labels)] if isinstance(network, Unlabelled) else []

    def applies(self) -> bool:
        return bool(self.cfg.MODEL.META_ARCHITECTURE == "Unlabelled")

    def fill_in(self, images: ImageTable) -> None:
        solver_cfg = self.cfg.SOLVER
        count = int(encode_tracks(images.cameras, images.tracks).max()) + 1
        required = max(MIN_TRAINING_TRACKLETS, solver_cfg.IMS_PER_BATCH)
        if solver_cfg.MAX_EPOCH and count < required:
            unit = "tracks" if any(images.tracks) else "images"
            raise UserError(
                f"The training set has {count} {unit}, but training without identities with "
                f"SOLVER.IMS_PER_BATCH={solver_cfg.IMS_PER_BATCH} requires at least {required}. "
                "Add footage; a few hundred vehicles work well."
            )

    def identities(self, model: Model, images: ImageTable) -> list[str]:
        pseudo_labels = compute_pseudo_labels(
            model,
            images,
            lambda: compute_color_histograms(images.paths),
            self.cfg.SEED,
            self.cfg.MODEL.DEVICE,
        )
        local_codes = None if pseudo_labels is None else pseudo_labels.codes.tolist()
        codes = get_process_group().all_gather(local_codes)[0]
        return [str(code) for code in codes]
