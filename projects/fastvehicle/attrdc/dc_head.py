"""The distance-control (DC) operator, a DC head for any fast-reid backbone, and its network.

The operator compares a target map A with a contrast map B in 3 x 3 windows of stride 2.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fastvehicle.utils.errors import UserError, check_choice

from fastreid.config import CfgNode
from fastreid.modeling.heads import REID_HEADS_REGISTRY
from fastreid.modeling.losses.triplet_loss import hard_example_mining
from fastreid.modeling.meta_arch import META_ARCH_REGISTRY, Baseline

MODES = ("feature_set", "pairwise", "off")
TRAIN_ENTRY_CHOICES = ("own", "nearest")
MAX_FEATURE_SET_BYTES = 2 << 30
_ENTRY_CHUNK_SIZE = 1024


def extract_windows(maps: torch.Tensor) -> torch.Tensor:
    """Unfold (N, C, H, W) maps into (N, C, H', W', 9) windows, each in row-major order."""
    height, width = maps.shape[2:]
    shifted_maps = [
        maps[..., y : height - 2 + y : 2, x : width - 2 + x : 2] for y in range(3) for x in range(3)
    ]
    return torch.stack(shifted_maps, -1)


def apply_distance_control(
    target: torch.Tensor, contrast: torch.Tensor, temperature: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return B's value where |A - B| is smallest (similarity) and largest (difference) per window.

    Ties resolve to the first position. A `temperature` above 0 blends the positions instead, by the
    softmax of |A - B| relative to its mean in the window. Gradients flow to B's values.
    """
    differences = extract_windows((target - contrast.detach()).abs())
    values = extract_windows(contrast)
    if temperature:
        logits = differences / (temperature * differences.mean(-1, keepdim=True) + 1e-9)
        return (values * (-logits).softmax(-1)).sum(-1), (values * logits.softmax(-1)).sum(-1)
    nearest = differences.argmin(-1, keepdim=True)
    farthest = differences.argmax(-1, keepdim=True)
    return values.gather(-1, nearest)[..., 0], values.gather(-1, farthest)[..., 0]


def compute_pairwise_distances(maps: torch.Tensor) -> torch.Tensor:
    """Return the (N, N) DC distances between (N, C, H, W) maps.

    Each is the mean of the norms of A - B at the similarity and at the difference positions.
    """
    differences = (maps[:, None] - maps).abs().flatten(0, 1)
    negated_minima = functional.max_pool2d(-differences, 3, 2).flatten(1)
    similarity = torch.linalg.vector_norm(negated_minima, dim=1)
    maxima = functional.max_pool2d(differences, 3, 2).flatten(1)
    difference = torch.linalg.vector_norm(maxima, dim=1)
    return ((similarity + difference) / 2).view(len(maps), len(maps))


@REID_HEADS_REGISTRY.register()
class DCHead(nn.Module):
    """Pools the backbone's map to MODEL.DC.MAP_SIZE and L2-normalizes it.

    In mode "feature_set" the feature is the mean of the similarity and difference outputs against
    a stored map: in training that of the image's identity (or, with TRAIN_ENTRY "nearest", of the
    nearest other identity), and at test time the nearest. In other modes it is the map itself.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        dc_cfg = cfg.MODEL.DC
        in_channels = cfg.MODEL.BACKBONE.FEAT_DIM
        embedding_dim = cfg.MODEL.HEADS.EMBEDDING_DIM
        check_choice("MODEL.DC.MODE", dc_cfg.MODE, MODES)
        check_choice("MODEL.DC.TRAIN_ENTRY", dc_cfg.TRAIN_ENTRY, TRAIN_ENTRY_CHOICES)
        if dc_cfg.MAP_SIZE < 3:
            raise UserError(
                f"MODEL.DC.MAP_SIZE must be at least 3, the size of a window, got {dc_cfg.MAP_SIZE}."
            )
        self.size = dc_cfg.MAP_SIZE
        self.mode = dc_cfg.MODE
        self.train_entry = dc_cfg.TRAIN_ENTRY
        self.temperature = dc_cfg.TEMPERATURE
        self.reduce = nn.Conv2d(in_channels, embedding_dim, 1) if embedding_dim else nn.Identity()
        if self.mode == "feature_set":
            channels = embedding_dim or in_channels
            shape = torch.Size((cfg.MODEL.HEADS.NUM_CLASSES, channels, self.size, self.size))
            byte_count = 2 * shape.numel()
            if byte_count > MAX_FEATURE_SET_BYTES:
                raise UserError(
                    f"The DC feature set would take {byte_count / 2**30:.1f} GB. Reduce MODEL.DC.MAP_SIZE "
                    f"({self.size}), or the channels ({channels}) with MODEL.HEADS.EMBEDDING_DIM."
                )
            self.register_buffer("entries", torch.zeros(shape, dtype=torch.float16))

    def compute_unit_maps(self, maps: torch.Tensor) -> torch.Tensor:
        """Pool the backbone's maps, reduce their channels and L2-normalize each."""
        pooled = self.reduce(functional.adaptive_avg_pool2d(maps, self.size))
        return functional.normalize(pooled.flatten(1)).reshape(pooled.shape)

    def compute_features(
        self, maps: torch.Tensor, targets: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return (N, D) unit-length features of unit `maps`. `targets` is None at test time."""
        if self.mode != "feature_set":
            return maps.flatten(1)
        if targets is not None and self.train_entry == "own":
            entry_indices = targets
        else:
            entry_indices = self._find_nearest_entries(maps.detach(), targets)
        entries = self.entries[entry_indices].float()
        similarity, difference = apply_distance_control(entries, maps, self.temperature)
        return functional.normalize(((similarity + difference) / 2).flatten(1))

    def _find_nearest_entries(
        self, maps: torch.Tensor, excluded: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the (N,) index of each map's most similar entry, other than its `excluded` one."""
        chunks = self.entries.flatten(1).split(_ENTRY_CHUNK_SIZE)
        similarities = torch.cat([maps.flatten(1) @ chunk.float().T for chunk in chunks], dim=1)
        if excluded is not None:
            similarities = similarities.scatter(1, excluded[:, None], -torch.inf)
        return similarities.argmax(1)

    def forward(self, maps: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        maps = self.compute_unit_maps(maps)
        if not self.training:
            return self.compute_features(maps)
        return {"features": self.compute_features(maps, targets), "maps": maps}


def compute_triplet_loss(
    squared_distances: torch.Tensor, targets: torch.Tensor, margin: float
) -> torch.Tensor:
    """Return the batch-hard triplet loss on (N, N) `squared_distances`. fast-reid's takes roots."""
    is_positive = (targets[:, None] == targets).float()
    positive, negative = hard_example_mining(squared_distances, is_positive, 1 - is_positive)
    return functional.relu(positive - negative + margin).mean()


@META_ARCH_REGISTRY.register()
class DCReid(Baseline):
    """Any backbone with a DCHead, trained by the batch-hard triplet loss."""

    pair_losses = ("TripletLoss",)

    def losses(self, outputs: dict[str, torch.Tensor], targets: torch.Tensor) -> dict[str, Any]:
        """Return the triplet loss of a batch, on DC distances in the pairwise mode."""
        if self.heads.mode == "pairwise":
            squared_distances = compute_pairwise_distances(outputs["maps"]) ** 2
        else:
            squared_distances = 2 - 2 * outputs["features"] @ outputs["features"].T
        margin = self.loss_kwargs["tri"]["margin"]
        return {"loss_triplet": compute_triplet_loss(squared_distances, targets, margin)}

    def compute_unit_maps(self, images: torch.Tensor) -> torch.Tensor:
        """Return the head's unit maps of (N, 3, H, W) images."""
        return self.heads.compute_unit_maps(self.backbone(self.preprocess_image(images)))

    def outputs(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return `features`, and in the pairwise mode the (N, H, W, C) `dc_map`."""
        maps = self.compute_unit_maps(images)
        results = {"features": self.heads.compute_features(maps)}
        if self.heads.mode == "pairwise":
            results["dc_map"] = maps.permute(0, 2, 3, 1)
        return results
