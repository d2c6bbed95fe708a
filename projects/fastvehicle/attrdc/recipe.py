"""The paper's recipes: the attribute network, the DC network, and the six rows of its Table 2."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastvehicle.attrdc import attribute_net, backbones, dc_head  # noqa: F401 (registration)
from fastvehicle.config.compatibility import KeyScope
from fastvehicle.data.dataset import ImageTable
from fastvehicle.engine.recipes import RECIPE_REGISTRY, Recipe
from fastvehicle.evaluation.weight_search import learn_weights
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import Fusion
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.attribute_filter import attach_predictions
from fastvehicle.runs.rows import EvaluationTask

from fastreid.config import CfgNode

# Each row's filter attributes, and whether it uses the DC network.
ABLATION_ROWS = {
    "backbone": ((), False),
    "+color": (("color",), False),
    "+type": (("type",), False),
    "+color+DC": (("color",), True),
    "+type+DC": (("type",), True),
    "all": (("color", "type"), True),
}


@RECIPE_REGISTRY.register()
class AblationRecipe(Recipe):
    """The attribute network, and the re-identification network without and with DC.

    In the paper, the DC network replaces the one without DC. With the "learned" fusion the two are
    fused, if that improves the validation score.
    """

    fuses = True

    def applies(self) -> bool:
        return bool(self.cfg.MODEL.DC.ABLATION)

    def networks(self) -> dict[str, CfgNode]:
        configs = {name: self.cfg.clone() for name in ("attribute", "plain", "dc")}
        for network_cfg in configs.values():
            network_cfg.MODEL.DC.ABLATION = False
        configs["plain"].MODEL.DC.MODE = "off"
        attribute_cfg = configs["attribute"]
        attribute_cfg.MODEL.META_ARCHITECTURE = "AttributeNet"
        attribute_cfg.DATALOADER.SAMPLER_TRAIN = "TrainingSampler"
        max_epoch = self.cfg.SOLVER.MAX_EPOCH
        if max_epoch:  # Only a run that trains nothing needs the classes of MODEL.WEIGHTS.
            attribute_cfg.MODEL.WEIGHTS = ""
        attribute_cfg.SOLVER.MAX_EPOCH = min(max_epoch, self.cfg.MODEL.ATTRIBUTES.MAX_EPOCH)
        return configs

    def options(self) -> dict[str, Any]:
        return DCRecipe(self.cfg).options()

    def fusion(self, scoring: ScoringOptions, validation: Sequence[FeatureSet]) -> Fusion:
        weights = learn_weights(validation[1:], [1.0, 0.0]) if validation else scoring.weights
        reid_fusion = Fusion.from_scoring([0, 0], ScoringOptions(weights=weights or [0, 1]))
        return Fusion([0.0, *reid_fusion.weights], True)  # The attribute network has no weight.

    def rows(self, networks: Sequence[FeatureSet], scoring: ScoringOptions) -> list[EvaluationTask]:
        attribute_member, *reid_members = networks
        tasks = [EvaluationTask(attribute_member.name, [attribute_member], None)]
        reid_members = attach_predictions(reid_members, attribute_member)
        for name, (requested_attributes, uses_dc) in ABLATION_ROWS.items():
            if uses_dc and scoring.weights:
                members = reid_members
                rule = "learned" if scoring.fusion == "learned" else "mean"
                row_scoring = replace(scoring, fusion=rule, weights=scoring.weights[-2:])
            else:
                members = reid_members[1:] if uses_dc else reid_members[:1]
                row_scoring = scoring.without_fusion()
            # Data with only one attribute still gets six rows; the other filter has no effect.
            attributes = [key for key in requested_attributes if key in attribute_member.classes]
            row_scoring = replace(
                row_scoring,
                filter=(scoring.filter or "hard") if attributes else None,
                attributes=attributes,
                dc=scoring.dc and uses_dc,
            )
            paper = f"{self.cfg.PAPER} {name}" if self.cfg.PAPER else None
            auxiliary_members = [attribute_member] if attributes else []
            tasks.append(EvaluationTask(name, members, row_scoring, paper, auxiliary_members))
        return tasks


@RECIPE_REGISTRY.register()
class AttributeRecipe(Recipe):
    """The attribute network alone."""

    learns_attributes = True
    effects = {
        "MODEL.ATTRIBUTES.COLORS": KeyScope.FROM_DATA,
        "MODEL.ATTRIBUTES.TYPES": KeyScope.FROM_DATA,
        "MODEL.ATTRIBUTES.MAX_EPOCH": KeyScope.TRAINING,
        "MODEL.ATTRIBUTES.HSV": KeyScope.PARAMETER_FREE,
    }

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        defaults = {"NETWORK": "dense", "HSV": True, "COLORS": [], "TYPES": [], "MAX_EPOCH": 100}
        cfg.MODEL.ATTRIBUTES = CfgNode(defaults)

    def applies(self) -> bool:
        return bool(self.cfg.MODEL.META_ARCHITECTURE == "AttributeNet")

    def fill_in(self, images: ImageTable) -> None:
        self.cfg.MODEL.ATTRIBUTES.COLORS = images.list_classes("color")
        self.cfg.MODEL.ATTRIBUTES.TYPES = images.list_classes("type")

    def classes(self) -> Mapping[str, Sequence[str]]:
        attribute_cfg = self.cfg.MODEL.ATTRIBUTES
        classes = {"color": attribute_cfg.COLORS, "type": attribute_cfg.TYPES}
        return {attribute: list(names) for attribute, names in classes.items() if names}


@RECIPE_REGISTRY.register()
class DCRecipe(Recipe):
    """Any backbone with the DC head."""

    effects = {
        "MODEL.DC.TEMPERATURE": KeyScope.PARAMETER_FREE,
        "MODEL.TCBR.STRIDES": KeyScope.PARAMETER_FREE,
        "MODEL.DC.TRAIN_ENTRY": KeyScope.TRAINING,
    }

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        defaults = {"MODE": "feature_set", "MAP_SIZE": 7, "TEMPERATURE": 0.0, "TRAIN_ENTRY": "own"}
        cfg.MODEL.DC = CfgNode(defaults | {"ABLATION": False})
        cfg.MODEL.TCBR = CfgNode({"STRIDES": [4, 2]})

    @staticmethod
    def hooks(network: Any) -> list[Any]:
        # This imports fastreid.engine, which is slow to import.
        from fastvehicle.attrdc.hooks import FeatureSetRefreshHook

        has_feature_set = hasattr(getattr(network, "heads", None), "entries")
        return [FeatureSetRefreshHook()] if has_feature_set else []

    def applies(self) -> bool:
        return bool(self.cfg.MODEL.HEADS.NAME == "DCHead")

    def options(self) -> dict[str, Any]:
        return {"dc": self.applies() and self.cfg.MODEL.DC.MODE == "pairwise"}
