"""GMBFF's recipe: one branch for each feature size, trained separately and then concatenated.

The schedules return the paper's learning rates as multiples of SOLVER.BASE_LR (1e-4). Their
`epoch` is 1-based.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from fastvehicle.backends.device import derive_seed
from fastvehicle.engine.recipes import RECIPE_REGISTRY, Recipe, parse_scoring
from fastvehicle.gmbff import head  # noqa: F401 (registration)
from fastvehicle.modeling.ensemble import EnsembleModule
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.fusion import MFM_REPEATS
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.rows import EvaluationTask, build_comparison_tasks, build_fusion_task
from fastvehicle.utils.errors import UserError

from fastreid.config import CfgNode
from fastreid.modeling.meta_arch import META_ARCH_REGISTRY, build_model

# The last epoch at the full learning rate, by branch size. Larger branches overfit sooner.
VERI_LAST_FULL_RATE_EPOCH = dict(zip(MFM_REPEATS, (5, 5, 3, 3, 2, 2, 2, 2, 1, 1)))


def get_veri_lr_factor(dimension: int, epoch: int) -> float:
    """Return the VeRi factor of the paper's branch size nearest to `dimension`, on a log scale."""
    nearest_size = min(
        VERI_LAST_FULL_RATE_EPOCH, key=lambda size: abs(math.log(size / max(dimension, 1)))
    )
    return 1.0 if epoch <= VERI_LAST_FULL_RATE_EPOCH[nearest_size] else 0.1


def get_vehicleid_lr_factor(dimension: int, epoch: int) -> float:
    """Return the VehicleID factor for any `dimension`: a ten-epoch warmup, then two 10x decays."""
    if epoch <= 10:
        return epoch / 10
    return 0.1 if epoch <= 20 else 0.01


SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "GMBFFVeRi": get_veri_lr_factor,
    "GMBFFVehicleID": get_vehicleid_lr_factor,
}


def build_schedule(cfg: CfgNode, optimizer: Any) -> dict[str, Any]:
    """Build a scheduler dict like fast-reid's `build_lr_scheduler`, with a schedule per branch."""
    solver_cfg = cfg.SOLVER
    if solver_cfg.WARMUP_ITERS or solver_cfg.DELAY_EPOCHS:
        raise UserError(
            f"SOLVER.SCHED {solver_cfg.SCHED} requires SOLVER.WARMUP_ITERS and DELAY_EPOCHS to be 0, "
            f"got {solver_cfg.WARMUP_ITERS} and {solver_cfg.DELAY_EPOCHS}."
        )
    has_all_branches = cfg.MODEL.META_ARCHITECTURE == "GMBFF"
    sizes = cfg.MODEL.GMBFF.DIMS if has_all_branches else [cfg.MODEL.HEADS.EMBEDDING_DIM]
    schedule = SCHEDULES[solver_cfg.SCHED]

    def get_factor(dimension: int, completed_epochs: int) -> float:
        return schedule(dimension, completed_epochs + 1)

    lr_lambdas = [partial(get_factor, sizes[group["branch"]]) for group in optimizer.param_groups]
    return {"lr_sched": LambdaLR(optimizer, lr_lambdas)}


@RECIPE_REGISTRY.register()
class GMBFFRecipe(Recipe):
    """Evaluates each branch, SFM and MFM, with the configured fusion as the last row."""

    schedules = dict.fromkeys(SCHEDULES, build_schedule)
    fuses = True

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        # One branch for each size in DIMS. BOTTLENECK is the width of FC2, or 0 for none.
        cfg.MODEL.GMBFF = CfgNode({"DIMS": list(MFM_REPEATS), "BOTTLENECK": 0})

    def applies(self) -> bool:
        return bool(self.cfg.MODEL.META_ARCHITECTURE == "GMBFF")

    def networks(self) -> dict[str, CfgNode]:
        """Return a config per branch. Its seed derives from its size, not from its position."""
        sizes = self.cfg.MODEL.GMBFF.DIMS
        is_valid = bool(sizes) and all(type(size) is int and size > 0 for size in sizes)
        if not is_valid or len(set(sizes)) < len(sizes):
            raise UserError(f"MODEL.GMBFF.DIMS must list distinct positive integers, got {sizes}.")
        configs = {}
        for size in sizes:
            branch_cfg = self.cfg.clone()
            branch_cfg.defrost()
            branch_cfg.MODEL.META_ARCHITECTURE = "Baseline"
            branch_cfg.SEED = derive_seed(self.cfg.SEED, size)
            branch_cfg.MODEL.HEADS.EMBEDDING_DIM = size
            branch_cfg.MODEL.GMBFF.DIMS = [size]
            configs[f"branch_{size}"] = branch_cfg
        return configs

    def rows(self, networks: Sequence[FeatureSet], scoring: ScoringOptions) -> list[EvaluationTask]:
        tasks = build_comparison_tasks(networks, scoring)
        if len(networks) > 1:
            for rule in ("sfm", "mfm"):
                if rule != scoring.fusion or scoring.weights:
                    rule_scoring = replace(scoring, fusion=rule, weights=None)
                    tasks.insert(-1, build_fusion_task(networks, rule_scoring))
        if self.cfg.PAPER:
            has_paper_sizes = set(self.cfg.MODEL.GMBFF.DIMS) == set(MFM_REPEATS)
            for index, task in enumerate(tasks):
                if len(task.members) == 1 or (has_paper_sizes and task.name in ("SFM", "MFM")):
                    tasks[index] = replace(task, paper=f"{self.cfg.PAPER} {task.name}")
        return tasks


@META_ARCH_REGISTRY.register()
class GMBFF(EnsembleModule):
    """One branch for each of MODEL.GMBFF.DIMS, fused by TEST.FUSION.METHOD.

    `fastvehicle train` trains the branches sequentially, as the paper does. If this model is passed
    directly to a trainer, they train jointly on the same batches.
    """

    def __init__(self, cfg: CfgNode) -> None:
        recipe = GMBFFRecipe(cfg)
        branches = [build_model(branch_cfg) for branch_cfg in recipe.networks().values()]
        super().__init__(branches, recipe.fusion(parse_scoring(cfg), []))
