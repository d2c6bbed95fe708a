"""The config, recipe, datasets and output directory of one training."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fastvehicle.data.dataset import ImageTable
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.engine.checkpointer import read_training_hashes
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.engine.fastreid_interop import find_teacher_weights
from fastvehicle.engine.recipes import Recipe, get_recipe, parse_scoring
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.directory import RunDirectory

from fastreid.config import CfgNode


@dataclass(frozen=True)
class TrainingContext:
    """The inputs of every stage of a run. Each network has a separate `cfg`; all share `data`.

    The recipe is not a field because a worker process unpickles the context before it imports the
    user's code.
    """

    cfg: CfgNode
    data: DataModule

    @classmethod
    def from_config(cls, cfg: CfgNode, network_configs: Iterable[CfgNode]) -> "TrainingContext":
        """Build the context for training `network_configs`.

        If one of them has a checkpoint, its recorded split is reused. Otherwise the generated
        splits exclude the identities that the initial weights and teachers were trained on.
        """
        weight_files = []
        for network_cfg in network_configs:
            run = RunDirectory(network_cfg.OUTPUT_DIR)
            training = run.training if run.has_weights else None
            if training:
                trained_identities = dict(training.retained_identities)
                return cls(cfg, DataModule(cfg, trained_identities=trained_identities))
            if network_cfg.MODEL.WEIGHTS:
                weight_files.append(network_cfg.MODEL.WEIGHTS)
        source_files = {*weight_files, *find_teacher_weights(cfg)}
        inherited_hashes = TrainingImageHashes.union(map(read_training_hashes, source_files))
        return cls(cfg, DataModule(cfg, inherited_hashes))

    @property
    def recipe(self) -> Recipe:
        """The recipe that `cfg` selects."""
        return get_recipe(self.cfg)

    @property
    def run(self) -> RunDirectory:
        """The run directory, OUTPUT_DIR."""
        return RunDirectory(self.cfg.OUTPUT_DIR)

    def with_config(self, cfg: CfgNode) -> "TrainingContext":
        """Return the context of another config that uses the same datasets."""
        return replace(self, cfg=cfg)

    def build_scoring(self, for_members: bool = False) -> ScoringOptions:
        """Return `parse_scoring`'s options, with the training images for TEST.TRAVEL_TIMES."""
        scoring = parse_scoring(self.cfg, for_members)
        if not self.cfg.TEST.TRAVEL_TIMES:
            return scoring
        images = ImageTable.concatenate(dataset.train for dataset in self.data.training_datasets)
        return replace(scoring, travel_times=images)


def bind_context(cfg: CfgNode, data: DataModule | None = None) -> TrainingContext:
    """Return the context of `cfg`, for code to which fast-reid passes nothing but `cfg`.

    That code is the trainer's class methods and FusionEvaluator's constructor. Everything else
    takes a context as an argument. The trainer passes `data`, which is stored on `cfg` and shared by
    its clones. Without `data`, the stored datasets are used if `cfg` still has their paths.
    """
    if data is not None:
        vars(cfg)["run_data"] = data
    data = vars(cfg).get("run_data")
    path_keys = ("ROOT", "MANIFEST")
    if data is None or any(data.datasets_cfg[key] != cfg.DATASETS[key] for key in path_keys):
        data = DataModule(cfg)
    return TrainingContext(cfg, data)
