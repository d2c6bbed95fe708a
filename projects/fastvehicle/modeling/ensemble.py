"""Modules for fusion, flip averaging and projection, shared by scoring, `load_model` and exports."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fastvehicle.ranking.fusion import Fusion
from fastvehicle.ranking.projection import LinearProjection

Tensors = dict[str, torch.Tensor]


def compute_outputs(model: nn.Module, images: torch.Tensor) -> Tensors:
    """Return the model's `features`, and any other tensors from its optional `outputs` method."""
    if hasattr(model, "outputs"):
        return model.outputs(images)
    return {"features": model({"images": images})}


class EnsembleModule(nn.Module):
    """Independent networks whose features are fused. In training, it returns all of their losses.

    A network of weight 0 adds only its other outputs, such as attribute probabilities.
    """

    def __init__(self, branches: Sequence[nn.Module], fusion: Fusion) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.weights = list(fusion.weights)
        self.unit = fusion.unit

    @property
    def device(self) -> torch.device:
        """The device of the parameters. fast-reid requires this property."""
        return next(self.parameters()).device

    def combine_outputs(self, outputs: Sequence[Tensors]) -> Tensors:
        """Concatenate the branches' weighted `features`, and merge their other outputs."""
        weighted_features = []
        for branch_outputs, weight in zip(outputs, self.weights):
            if weight:
                features = branch_outputs["features"]
                if self.unit:
                    features = functional.normalize(features)
                weighted_features.append(weight**0.5 * features)
        combined: Tensors = {}
        for branch_outputs in outputs:
            combined.update(branch_outputs)
        combined["features"] = torch.cat(weighted_features, dim=1)
        return combined

    def forward(self, inputs: Any) -> Any:
        if not self.training:
            images = inputs["images"] if isinstance(inputs, dict) else inputs
            outputs = [compute_outputs(branch, images) for branch in self.branches]
            return self.combine_outputs(outputs)["features"]
        losses = {}
        for index, branch in enumerate(self.branches):
            for name, loss in branch(inputs).items():
                losses[f"{name}_{index}"] = loss
        return losses


class InferencePipeline(nn.Module):
    """Maps resized pixels to a model's outputs. An export contains this module's graph.

    With `flip`, each network's outputs are averaged with those of the mirrored image. With `unit`,
    features are L2-normalized before `projection`.
    """

    def __init__(
        self, model: nn.Module, flip: bool, unit: bool, projection: LinearProjection | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.flip = flip
        self.unit = unit
        self.register_buffer("mean", torch.tensor(projection.mean) if projection else None)
        self.register_buffer("matrix", torch.tensor(projection.matrix) if projection else None)

    def combine_outputs(self, outputs: Sequence[Tensors]) -> Tensors:
        """Fuse the networks' `outputs`, and project the resulting `features`."""
        combined = dict(outputs[0])
        if type(self.model) is EnsembleModule:
            combined = self.model.combine_outputs(outputs)
        if self.matrix is not None:
            features = combined["features"]
            if self.unit:
                features = functional.normalize(features)
            combined["features"] = (features - self.mean) @ self.matrix
        return combined

    def forward(self, pixels: torch.Tensor) -> Tensors:
        """Return the outputs for (N, H, W, 3) uint8 `pixels`."""
        networks = self.model.branches if type(self.model) is EnsembleModule else [self.model]
        network_outputs = []
        for network in networks:
            outputs = compute_outputs(network, pixels.permute(0, 3, 1, 2).float())
            if self.flip:
                mirrored = compute_outputs(network, pixels.permute(0, 3, 1, 2).float().flip(3))
                outputs = {name: (values + mirrored[name]) / 2 for name, values in outputs.items()}
            network_outputs.append(outputs)
        return self.combine_outputs(network_outputs)
