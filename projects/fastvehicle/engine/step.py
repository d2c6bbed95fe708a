"""One optimizer step, with compilation and the fallbacks for when GPU memory runs out."""

import time
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu

from fastvehicle.backends.compilation import CompiledAugmentation, CompiledBackbone
from fastvehicle.backends.device import derive_seed, is_out_of_memory, seed_everything
from fastvehicle.backends.precision import autocast_backbones, disable_tf32, iterate_backbones
from fastvehicle.compat import internals
from fastvehicle.engine.loader.build import TrainLoader
from fastvehicle.engine.loader.transforms import apply_transforms
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import training_logger

from fastreid.utils import comm

# A first compilation can take minutes, which a shorter run is unlikely to recover.
MIN_COMPILED_STEPS = 5000


class TrainingStep:
    """Runs the steps of a `VehicleTrainer`, as fast-reid's SimpleTrainer does for DefaultTrainer.

    Args:
        trainer: Supplies the model, optimizer, loader, event storage and current iteration.
        network_count: The number of networks that this process trains with one compilation.
    """

    def __init__(self, trainer: Any, network_count: int) -> None:
        self.trainer = trainer
        self.network_count = network_count
        needs_scaling = trainer.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(trainer.device.type, enabled=needs_scaling)
        self._offloads_activations = False

    def _should_compile(self) -> bool:
        trainer = self.trainer
        setting = str(trainer.cfg.MODEL.COMPILE).lower()
        if setting != "auto":
            return setting == "true"
        is_long = trainer.max_iter * self.network_count >= MIN_COMPILED_STEPS
        if not (is_long and trainer.device.type == "cuda"):
            return False
        if comm.get_world_size() > 1 and comm.is_main_process():
            training_logger.info(
                "Training without compilation: several processes share each batch."
            )
        return comm.get_world_size() == 1

    @cached_property
    def compiled_backbones(self) -> dict[torch.nn.Module, CompiledBackbone]:
        """Each backbone's graph, if MODEL.COMPILE applies. The augmentation is compiled with them."""
        if not self._should_compile():
            return {}
        trainer = self.trainer
        loader = trainer.data_loader
        if isinstance(loader, TrainLoader) and loader.dataset.batch_transforms:
            loader.dataset.apply_transforms = CompiledAugmentation(
                apply_transforms, training_logger.info
            )
        modules = [backbone for _, backbone in iterate_backbones(trainer.network)]
        if modules:
            training_logger.info("Compiling the backbone, which can take minutes the first time.")
        else:
            training_logger.info(
                "Training without compilation: the model has no module named backbone."
            )
        return {
            module: CompiledBackbone(module, trainer.dtype, training_logger.info)
            for module in modules
        }

    def run(self) -> None:
        """Train on one batch. On an out-of-memory error, reduce memory use and retry the step."""
        while True:
            try:
                # Heads, losses and augmentation stay in float32, regardless of the backbone dtype.
                with disable_tf32():
                    return self._train_batch()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback keeps the step's tensors alive.
            self._reduce_memory_use()

    def _train_batch(self) -> None:
        trainer = self.trainer
        trainer.optimizer.zero_grad()  # A CUDA graph reuses the memory of the last gradients.
        graphs = self.compiled_backbones
        for graph in graphs.values():
            graph.compile_pending()
        start_time = time.perf_counter()
        try:
            batch = internals.get_next_batch(trainer)
        except UserError as error:
            trainer.save_checkpoint()
            raise UserError(
                f"{error} Saved a checkpoint at iteration {trainer.iter}. "
                "Replace the file and rerun with --resume."
            ) from None
        trainer.storage.put_scalar("data_time", time.perf_counter() - start_time)
        # Dropout then depends on the seed and the step alone, so that a run resumes exactly.
        seed_everything(derive_seed(trainer.cfg.SEED, trainer.iter, comm.get_rank(), 2))
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        offloading = save_on_cpu() if self._offloads_activations else nullcontext()
        with offloading, autocast_backbones(trainer.network, trainer.dtype, trainer.device, graphs):
            losses = trainer.model(batch)
        self.scaler.scale(sum(losses.values())).backward()
        self.scaler.step(trainer.optimizer)
        self.scaler.update()
        trainer.storage.put_losses(losses)

    def _reduce_memory_use(self) -> None:
        """Apply the next fallback: free resident images, disable CUDA graphs, offload activations."""
        trainer = self.trainer
        graphs = [graph for graph in self.compiled_backbones.values() if graph.is_enabled]
        advice = (
            f"Lower SOLVER.IMS_PER_BATCH ({trainer.cfg.SOLVER.IMS_PER_BATCH}) or INPUT.SIZE_TRAIN"
        )
        if self._offloads_activations or comm.get_world_size() > 1:
            raise UserError(
                f"{trainer.device} ran out of memory at step {trainer.iter + 1}. "
                f"{trainer.describe_last_checkpoint()} "
                f"Free the GPU and add --resume. Or: {advice}, in a new OUTPUT_DIR."
            )
        trainer.optimizer.zero_grad()
        if getattr(trainer.data_loader, "is_resident", False):
            training_logger.warning(
                "GPU memory ran out, so the training images are read from the disk cache."
            )
            trainer.context.data.resident_images.release()
            trainer.context.data.resident_images.is_enabled = False
        elif graphs:
            for graph in graphs:
                graph.disable("GPU memory ran out")
            torch.compiler.reset()  # Frees the memory of the CUDA graphs.
        else:
            training_logger.warning(
                f"GPU memory ran out, so activations go to host memory. {advice} for speed."
            )
            self._offloads_activations = True
        if isinstance(trainer.data_loader, TrainLoader):
            trainer.data_loader.seek(trainer.iter)
            internals.restart_batches(trainer)  # The error may have ended its generator.
        torch.cuda.empty_cache()
