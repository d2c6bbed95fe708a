"""Validation during training, best-weight selection and early stopping."""

import os
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from fastvehicle.compat.internals import get_process_group
from fastvehicle.config.defaults import get_cfg
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.engine.context import TrainingContext
from fastvehicle.engine.evaluator import FusionEvaluator
from fastvehicle.engine.events import format_scores
from fastvehicle.engine.model_loading import wrap_network
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.modeling.weights import read_checkpoint
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import training_logger

from fastreid.config import CfgNode
from fastreid.utils import comm


def wrap_training_model(
    model: torch.nn.Module, cfg: CfgNode, training_hashes: TrainingImageHashes
) -> TorchModel:
    """Wrap the trainer's `model` for evaluation. Every process calls this."""
    if comm.get_world_size() > 1:
        # Batch statistics differ between processes. Use those of rank 0, which are saved.
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
    network = getattr(model, "module", model)
    return wrap_network(network, cfg, "model", "The model in training", "", training_hashes)


def _disable_postprocessing(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` without fusion or re-ranking, so that only the network is scored."""
    cfg = cfg.clone()
    defaults = get_cfg().TEST
    for key in ("FUSION", "AQE", "RERANK", "REFINE", "TRACKS", "TRAVEL_TIMES", "CENTRE_CAMERAS"):
        cfg.TEST[key] = defaults[key]
    return cfg


class ValidationHook:
    """Validates one network. Its state is stored with the best weights, so it survives a resume.

    Attributes:
        datasets: The training datasets whose validation images can be scored.
        keeps_best: Whether the run ends with its best weights instead of its last.
        period: The number of epochs between evaluations, or 0 to disable them.
    """

    def __init__(self, context: TrainingContext) -> None:
        cfg = context.cfg
        self.cfg = cfg
        self.run = context.run
        self.datasets = context.data.get_validation_datasets(cfg)
        self.keeps_best = bool(cfg.SOLVER.KEEP_BEST or cfg.SOLVER.PATIENCE)
        self.period = max(cfg.TEST.EVAL_PERIOD, int(self.keeps_best))
        self._best: Mapping[str, Any] | None = None
        if self.keeps_best and not self.datasets:
            raise UserError(
                "SOLVER.KEEP_BEST and SOLVER.PATIENCE require validation identities, and never use "
                "the test set. Add a val split or DATASETS.VAL_FRACTION, with at least two vehicles "
                "that each have a match."
            )

    def check_validation_excluded(self, items: Iterable[Sequence[Any]]) -> None:
        """Raise a UserError if a custom loader's (path, ...) `items` include a validation image."""
        val_files = {file for dataset in self.datasets for file in dataset.get_files(dataset.val)}
        if val_files and any(os.path.abspath(item[0]) in val_files for item in items):
            raise UserError(
                "The custom build_train_loader trains on the validation images. Use "
                "VehicleTrainer.build_train_loader, or set DATASETS.VAL_FRACTION 0."
            )

    def evaluate_epoch(self, epoch: int, trainer: Any) -> bool:
        """Evaluate `trainer.model` on the validation split after the one-based `epoch`.

        Returns True if the score has not improved for SOLVER.PATIENCE evaluations.
        """
        model = wrap_training_model(trainer.model, self.cfg, trainer.training_hashes)
        dataset_scores = []
        for dataset in self.datasets:
            evaluation_cfg = _disable_postprocessing(self.cfg)
            evaluator = FusionEvaluator(evaluation_cfg, 0, dataset_name=dataset.name)
            scores = evaluator.score([model], dataset, on="val")
            if not scores:  # Only rank 0 receives them.
                continue
            training_logger.info(
                f"{dataset.name} validation, epoch {epoch}: {format_scores(scores)}"
            )
            prefix = f"val/{dataset.name}/" if len(self.datasets) > 1 else "val/"
            for name, value in scores.items():
                trainer.storage.put_scalar(prefix + name, value, False)
            dataset_scores.append(scores.get("mAP", scores["metric"]))
        should_stop = False
        if self.keeps_best and dataset_scores:
            should_stop = self._update_best(fmean(dataset_scores), epoch, trainer)
        return get_process_group().all_gather(should_stop)[0]

    def _update_best(self, score: float, epoch: int, trainer: Any) -> bool:
        """Save the weights if `score` is the best so far, and return whether to stop early."""
        if self._best is None and self.run.best_weights.exists():
            self._best = read_checkpoint(self.run.best_weights)["best"]
        if self._best is None or score > self._best["score"]:
            self._best = {"score": float(score), "epoch": epoch}
            trainer.checkpointer.save(self.run.best_weights.stem, best=self._best)
        evaluations_since_best = (epoch - self._best["epoch"]) // self.period
        return bool(0 < self.cfg.SOLVER.PATIENCE <= evaluations_since_best)

    def restore_best(self, network: torch.nn.Module) -> None:
        """Load the best weights into `network` if `keeps_best`. Every process calls this."""
        if not self.keeps_best:
            return
        if self._best:
            network.load_state_dict(read_checkpoint(self.run.best_weights)["model"])
            epoch = self._best["epoch"]
            score = self._best["score"]
            training_logger.info(f"Keeping the weights of epoch {epoch} (validation: {score:.2f}).")
        if comm.get_world_size() > 1:
            for tensor in network.state_dict().values():
                torch.distributed.broadcast(tensor, 0)
