"""The hook that recomputes the DC head's feature set."""

import numpy as np
import torch

from fastvehicle.backends.device import derive_seed
from fastvehicle.backends.precision import autocast_backbones, use_eval_mode
from fastvehicle.config.defaults import build_preprocess
from fastvehicle.utils.parallel import make_slices

from fastreid.engine import HookBase

_BATCH_SIZE = 32


class FeatureSetRefreshHook(HookBase):
    """Stores the map of one random image per identity, before each epoch and after the last."""

    def before_epoch(self) -> None:
        if self.trainer.iter % self.trainer.iters_per_epoch == 0:  # Not when resuming within one.
            self._refresh_entries(self.trainer.epoch)

    def after_epoch(self) -> None:
        if self.trainer.epoch + 1 == self.trainer.max_epoch:
            self._refresh_entries(self.trainer.max_epoch)

    @torch.no_grad()
    def _refresh_entries(self, epoch: int) -> None:
        trainer = self.trainer
        model = trainer.network
        dataset = trainer.data_loader.dataset
        preprocess = build_preprocess(trainer.cfg)
        generator = np.random.default_rng(derive_seed(trainer.cfg.SEED, epoch))
        row_by_class = {}
        for row in generator.permutation(len(dataset)).tolist():
            identity = dataset.img_items[row][1]
            row_by_class[dataset.pid_dict[identity]] = row
        with use_eval_mode(model), autocast_backbones(model, trainer.dtype, model.device):
            for batch in make_slices(len(row_by_class), _BATCH_SIZE):
                rows = [row_by_class[index] for index in range(batch.start, batch.stop)]
                images = np.stack([preprocess(dataset.load_image(row)) for row in rows])
                pixels = torch.from_numpy(images).to(model.device)
                model.heads.entries[batch] = model.compute_unit_maps(pixels.permute(0, 3, 1, 2))
