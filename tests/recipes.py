"""Each shipped recipe as one tiny network, for tests that drive a trainer step by step."""

from contextlib import contextmanager

from fastvehicle import VehicleTrainer
from fastvehicle.config.loading import load_config
from fastvehicle.engine.events import AsyncEventStorage
from tests.support import SINGLE, build_tiny_overrides

VIT = ["MODEL.BACKBONE.NAME", "build_timm_backbone", "MODEL.BACKBONE.TIMM", "test_vit"]
VIT += ["MODEL.BACKBONE.FEAT_DIM", 64]
SBS = ["MODEL.HEADS.NAME", "EmbeddingHead", "MODEL.HEADS.CLS_LAYER", "CircleSoftmax"]
SBS += ["MODEL.LOSSES.TRI.MARGIN", 0.0, "SOLVER.CLIP_GRADIENTS.ENABLED", True]
RECIPES = {
    "branch": ("gmbff_custom.yml", SINGLE),
    "joint branches": ("gmbff_custom.yml", ["MODEL.GMBFF.DIMS", [16, 32]]),
    "strong": ("strong_custom.yml", VIT),
    "strong small": ("strong_small_custom.yml", []),
    "distance control": ("attrdc_custom.yml", ["MODEL.DC.ABLATION", False]),
    "attributes": ("attribute_custom.yml", []),
    "unlabelled": ("unlabelled_custom.yml", VIT),
    "fast-reid's SBS": ("gmbff_custom.yml", [*SINGLE, *SBS]),
}


@contextmanager
def start_trainer(recipe, output_directory, manifest, *settings):
    config, recipe_settings = RECIPES[recipe]
    cfg = load_config(
        config, build_tiny_overrides(output_directory, manifest, *recipe_settings, *settings)
    )
    trainer = VehicleTrainer(cfg)
    trainer.iter = 0
    with AsyncEventStorage() as trainer.storage:
        yield trainer


def run_steps(trainer, step_count):
    for _ in range(step_count):
        trainer.run_step()
        trainer.iter += 1


def get_losses(trainer):
    return [loss for loss, _ in trainer.storage.history("total_loss").values()]
