"""The hook that recomputes the pseudo-labels before each epoch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fastvehicle.backends.device import derive_seed
from fastvehicle.clustering.linking import count_pairs
from fastvehicle.clustering.pseudo_labels import PseudoLabels, compute_color_histograms
from fastvehicle.compat import internals
from fastvehicle.engine.hooks import wrap_training_model
from fastvehicle.utils.logging import training_logger

from fastreid.engine import HookBase
from fastreid.utils import comm


class PseudoLabelHook(HookBase):
    """Relabels the training loader. Checkpoints store the labels, so a run resumes mid-epoch.

    Args:
        compute_pseudo_labels: The function of that name in recipe.py, which imports this module.
    """

    checkpoint_key = "Regroup"  # Stored in checkpoints, so it must never change.

    def __init__(self, compute_pseudo_labels: Callable[..., PseudoLabels | None]) -> None:
        self._compute_pseudo_labels = compute_pseudo_labels
        self.codes = np.zeros(0, np.int64)

    def state_dict(self) -> dict[str, Any]:
        """Return the current epoch's pseudo-labels."""
        return {"codes": torch.from_numpy(self.codes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the pseudo-labels from a checkpoint."""
        self.codes = state["codes"].numpy()

    def before_epoch(self) -> None:
        trainer = self.trainer
        if trainer.iter % trainer.iters_per_epoch == 0:
            self.codes = internals.get_process_group().all_gather(self._compute_codes())[0]
        trainer.data_loader.relabel(self.codes.tolist(), trainer.iter)

    @cached_property
    def _histograms(self) -> np.ndarray:
        images = self.trainer.context.data.get_training_images(self.trainer.cfg)
        return compute_color_histograms(images.paths)

    def _compute_codes(self) -> np.ndarray | None:
        """Return the (N,) new pseudo-labels on rank 0, and None on other ranks."""
        trainer = self.trainer
        cfg = trainer.cfg
        model = wrap_training_model(trainer.model, cfg, trainer.training_hashes)
        images = trainer.context.data.get_training_images(cfg)
        seed = derive_seed(cfg.SEED, trainer.iter)
        pseudo_labels = self._compute_pseudo_labels(
            model, images, lambda: self._histograms, seed, cfg.MODEL.DEVICE
        )
        if pseudo_labels is None or not comm.is_main_process():
            return None
        self._log_statistics(pseudo_labels)
        return pseudo_labels.codes

    def _log_statistics(self, pseudo_labels: PseudoLabels) -> None:
        """Write the label-free quality indicators to the log and to TensorBoard."""
        scalars = {
            "agreement": 100 * pseudo_labels.mutual_fraction,
            "grouped": 100 * pseudo_labels.clustered_fraction,
        }
        message = (
            f"Before epoch {self.trainer.epoch + 1}: {scalars['agreement']:.1f}% of the nearest matches "
            f"are mutual, and {scalars['grouped']:.1f}% of the sightings are grouped with another."
        )
        if len(self.codes):
            scalars["kept"] = 100 * _compute_pair_retention(self.codes, pseudo_labels.codes)
            message += f" {scalars['kept']:.1f}% of the last epoch's pairs are kept."
        training_logger.info(message)
        for name, value in scalars.items():
            self.trainer.storage.put_scalar(f"unlabelled/{name}", value, False)


def _compute_pair_retention(previous: np.ndarray, current: np.ndarray) -> float:
    """Return the fraction of the same-label pairs in `previous` that are also such in `current`."""
    pair_count, _, retained_count = count_pairs(previous, current)
    return retained_count / max(pair_count, 1)
