"""The interface through which a paper extends the engine. Every `*/recipe.py` is auto-imported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import fastvehicle.engine.manifest_dataset  # noqa: F401
from fastvehicle.config.compatibility import KeyScope
from fastvehicle.config.recipe_registry import RECIPE_REGISTRY as RECIPE_REGISTRY
from fastvehicle.config.recipe_registry import find_recipe, load_recipes
from fastvehicle.data.dataset import ImageTable
from fastvehicle.evaluation.weight_search import learn_weights
from fastvehicle.inference.model import Model
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import Fusion
from fastvehicle.ranking.options import QueryExpansionConfig, Rerank, ScoringOptions
from fastvehicle.runs.rows import EvaluationTask, build_comparison_tasks

from fastreid.config import CfgNode


class Recipe:
    """Defines which networks a config trains, how they are fused, and which rows are reported.

    This base class trains a single network. A paper subclasses it in its package, and registers
    the subclass in `RECIPE_REGISTRY`. The attributes `effects` and `schedules` and the static
    methods extend every config. The other methods are used only if `applies` returns True.

    Args:
        cfg: The run's config.

    Attributes:
        effects: The `KeyScope` of each of the paper's config keys that differs from its section's.
        schedules: Builders of learning-rate schedulers, as additional values for SOLVER.SCHED.
        fuses: Whether TEST.FUSION.METHOD and WEIGHTS apply to the recipe's networks.
        learns_attributes: Whether it trains on colors and types instead of identities.
        needs_identities: False if it also trains on images without an identity. It then generates
            no test split, and scores one only if the dataset defines it.

    Example:
        >>> list(Recipe(fastvehicle.get_cfg()).networks())
        ['.']
    """

    effects: Mapping[str, KeyScope] = {}
    schedules: Mapping[str, Callable[[CfgNode, Any], dict[str, Any]]] = {}
    fuses = False
    learns_attributes = False
    needs_identities = True

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        """Add the paper's config keys."""

    @staticmethod
    def augmentations(cfg: CfgNode) -> list[Callable[[Any], Any]]:
        """Return additional training transforms, each from a PIL image to a PIL image."""
        return []

    @staticmethod
    def hooks(network: Any) -> list[Any]:
        """Return additional fast-reid hooks for training `network`."""
        return []

    def applies(self) -> bool:
        """Return whether the config selects this recipe."""
        return False

    def networks(self) -> dict[str, CfgNode]:
        """Return the config of each network to train, keyed by its subdirectory of the run."""
        return {".": self.cfg}

    def fill_in(self, images: ImageTable) -> None:
        """Set the config keys that are derived from a network's training `images`."""

    def identities(self, model: Model, images: ImageTable) -> list[str]:
        """Return the identity of each training image, for whitening. Every process calls this."""
        return images.labels

    def classes(self) -> Mapping[str, Sequence[str]]:
        """Return the names of the colors and types that a network predicts."""
        return {}

    def options(self) -> dict[str, Any]:
        """Return the scoring options that the model requires."""
        return {}

    def fusion(self, scoring: ScoringOptions, validation: Sequence[FeatureSet]) -> Fusion:
        """Return the fusion of the networks. For "learned", `validation` has their features."""
        weights = learn_weights(validation) if validation else scoring.weights
        model_cfgs = [cfg.MODEL for cfg in self.networks().values()]
        dimensions = [
            model_cfg.HEADS.EMBEDDING_DIM or model_cfg.BACKBONE.FEAT_DIM for model_cfg in model_cfgs
        ]
        return Fusion.from_scoring(dimensions, replace(scoring, weights=weights))

    def rows(self, networks: Sequence[FeatureSet], scoring: ScoringOptions) -> list[EvaluationTask]:
        """Return the result rows to evaluate on the aligned `networks`. The fused model is last.

        `scoring.weights` are the model's fusion weights, if they were learned.
        """
        rows = build_comparison_tasks(networks, scoring)
        return [*rows[:-1], replace(rows[-1], paper=self.cfg.PAPER or None)]


def get_recipe(cfg: CfgNode) -> Recipe:
    """Return the recipe that `cfg` selects, or the single-network default."""
    return find_recipe(cfg) or Recipe(cfg)


def get_recipe_schedules() -> dict[str, Any]:
    """Return the scheduler builders of all registered recipes, by SOLVER.SCHED value."""
    schedules: dict[str, Any] = {}
    for recipe_class in load_recipes():
        schedules.update(recipe_class.schedules)
    return schedules


def parse_scoring(cfg: CfgNode, for_members: bool = False) -> ScoringOptions:
    """Parse the TEST keys for the recipe's rows, or for TEST.FUSION.MEMBERS if `for_members`.

    METHOD and WEIGHTS apply to the recipe's networks if it fuses them, and otherwise to the members.
    No dataset is read, so `travel_times` is unset.
    """
    test_cfg = cfg.TEST
    aqe_cfg = test_cfg.AQE
    rerank_cfg = test_cfg.RERANK
    recipe = get_recipe(cfg)
    scoring = ScoringOptions.from_options(
        fusion=test_cfg.FUSION.METHOD,
        weights=list(test_cfg.FUSION.WEIGHTS) or None,
        centre_cameras=test_cfg.CENTRE_CAMERAS,
        expansion=aqe_cfg.ENABLED
        and QueryExpansionConfig(aqe_cfg.QE_K, aqe_cfg.ALPHA, aqe_cfg.QE_TIME),
        rerank=rerank_cfg.ENABLED and Rerank(rerank_cfg.K1, rerank_cfg.K2, rerank_cfg.LAMBDA),
        filter=test_cfg.FUSION.FILTER,
        attributes=test_cfg.FUSION.ATTRIBUTES,
        tracks=test_cfg.TRACKS,
        refine=test_cfg.REFINE,
        ap=test_cfg.AP,
        roc=test_cfg.ROC.ENABLED,
        **recipe.options(),
    )
    uses_fusion = not for_members if recipe.fuses else test_cfg.FUSION.MEMBERS
    return scoring if uses_fusion else scoring.without_fusion()
