"""The patches to each fast-reid module, with which its DefaultTrainer runs and learns.

A patch runs while fast-reid is still being imported, so neither this module nor those that it
imports may import fast-reid at their top. engine/fastreid_interop.py needs all of fast-reid, so the
wrappers that delegate to it import it when they are called.
"""

import random
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import yacs.config
from PIL import Image

from fastvehicle.backends.precision import use_eval_mode
from fastvehicle.engine import solver
from fastvehicle.engine.loader import samplers
from fastvehicle.engine.loader.samplers import BatchConfig
from fastvehicle.engine.loader.workers import DeviceLoader
from fastvehicle.modeling import pretrained, weights
from fastvehicle.utils.image import read_image
from fastvehicle.utils.logging import logger

Patch = Callable[[Any], None]
_PATCHES: dict[str, Patch] = {}
# The main process may score for a long time while the others wait.
DISTRIBUTED_TIMEOUT = timedelta(hours=6)


def apply_patches(module: ModuleType) -> None:
    """Patch a fast-reid module that has just been imported, if it needs that."""
    if patch := _PATCHES.get(module.__name__):
        patch(module)


def _register_patch(*names: str) -> Callable[[Patch], Patch]:
    def register(patch: Patch) -> Patch:
        _PATCHES.update({f"fastreid.{name}": patch for name in names})
        return patch

    return register


def _replace_attribute(module: Any, name: str, replacement: object) -> None:
    """Rebind a name, also in the fast-reid modules that have imported it already."""
    original = getattr(module, name)
    for module_name, loaded_module in list(sys.modules.items()):
        if module_name.startswith("fastreid") and vars(loaded_module).get(name) is original:
            setattr(loaded_module, name, replacement)


@_register_patch("data.data_utils")
def _patch_data_utils(module: Any) -> None:
    """Read every image as RGB, and load batches without CUDA."""
    original_read_image = module.read_image

    def read_rgb_image(file_name: str, format: str | None = None) -> Image.Image:
        return read_image(file_name) if format is None else original_read_image(file_name, format)

    _replace_attribute(module, "read_image", read_rgb_image)
    _replace_attribute(module, "DataLoaderX", DeviceLoader)


@_register_patch("data.build")
def _patch_loader_builders(module: Any) -> None:
    """Make the loaders obey the config's root, manifest, worker count and device."""

    def wrap_builder(build: Callable[..., Any], is_test: bool) -> Callable[..., Any]:
        def build_from_config(*args: Any, **kwargs: Any) -> Any:
            cfg = args[0] if args else kwargs.get("cfg")
            if not (isinstance(cfg, dict) and "DATASETS" in cfg):
                return build(*args, **kwargs)
            datasets = cfg["DATASETS"]
            module._root = datasets.get("ROOT", module._root)
            dataset_names = [kwargs.get("dataset_name")] if is_test else datasets.NAMES
            if "Manifest" in dataset_names:
                kwargs.setdefault("manifest", datasets.get("MANIFEST", ""))
            if is_test:
                workers = kwargs.pop("num_workers", cfg["DATALOADER"].NUM_WORKERS)
                arguments = module._test_loader_from_config(*args, **kwargs)
                result = build(**arguments, num_workers=workers)
            else:
                if datasets.get("VAL_FRACTION"):
                    logger.warning(
                        "fast-reid's loader ignores DATASETS.VAL_FRACTION. VehicleTrainer reads it."
                    )
                result = build(*args, **kwargs)
                if kwargs.get("sampler") is None and hasattr(result.dataset, "img_items"):
                    identities = (item[1] for item in result.dataset.img_items)
                    BatchConfig.from_config(cfg, identities, module.comm.get_world_size()).check()
            if cfg["MODEL"].DEVICE != "cuda":  # "cuda" means the GPU of the local rank.
                loader = result[0] if is_test else result
                loader.device = cfg["MODEL"].DEVICE
            return result

        return build_from_config

    _replace_attribute(
        module, "build_reid_train_loader", wrap_builder(module.build_reid_train_loader, False)
    )
    _replace_attribute(
        module, "build_reid_test_loader", wrap_builder(module.build_reid_test_loader, True)
    )


@_register_patch("data.transforms.build")
def _patch_random_affine(module: Any) -> None:
    """Translate the arguments that torchvision's RandomAffine has removed."""
    transforms = module.T

    def build_affine(*, resample: Any = None, fillcolor: int = 0, **kwargs: Any) -> Any:
        return transforms.RandomAffine(**{"fill": fillcolor, **kwargs})

    module.T = SimpleNamespace(**{**vars(transforms), "RandomAffine": build_affine})


@_register_patch("data.samplers.triplet_sampler")
def _patch_identity_samplers(module: Any) -> None:
    """Reject batch sizes on which the samplers would loop forever."""
    for sampler in (module.NaiveIdentitySampler, module.BalancedIdentitySampler):
        sampler.__init__ = samplers.add_batch_check(sampler.__init__)
    module.SetReWeightSampler._infinite_indices = samplers.generate_reweighted_indices


@_register_patch("data.datasets.vehicleid")
def _patch_vehicleid_shuffle(module: Any) -> None:
    """Seed the gallery draw, so that every process gets the same split."""
    module.random = SimpleNamespace(shuffle=lambda items: random.Random(0).shuffle(items))


@_register_patch("solver.build")
def _patch_solver_builders(module: Any) -> None:
    """Replace the optimizer, whose contiguous buffer changes no weight on torch 2."""
    original_build_lr_scheduler = module.build_lr_scheduler

    @wraps(original_build_lr_scheduler)
    def build_lr_scheduler(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.build_lr_scheduler(original_build_lr_scheduler, *args, **kwargs)

    _replace_attribute(module, "build_optimizer", solver.build_optimizer)
    _replace_attribute(
        module, "build_lr_scheduler", solver.wrap_scheduler_builder(build_lr_scheduler)
    )


@_register_patch("modeling.meta_arch.baseline", "modeling.meta_arch.mgn")
def _patch_meta_architecture(module: Any) -> None:
    """Normalize a copy of the input, and add the registered losses."""
    model = vars(module).get("MGN") or module.Baseline
    preprocess_in_place = model.preprocess_image

    def preprocess_image(self: Any, inputs: Any) -> torch.Tensor:
        images = inputs["images"] if isinstance(inputs, dict) else inputs
        return preprocess_in_place(self, images.to(self.device, torch.float32, copy=True))

    model.preprocess_image = preprocess_image
    if model.__name__ == "Baseline":
        from fastvehicle.modeling.registry import wrap_baseline_losses

        model.losses = wrap_baseline_losses(model.losses)


@_register_patch("modeling.meta_arch.build")
def _patch_build_model(module: Any) -> None:
    from fastvehicle.modeling.registry import wrap_build_model

    _replace_attribute(module, "build_model", wrap_build_model(module.build_model))


@_register_patch("config.config")
def _patch_config(module: Any) -> None:
    """Add fastvehicle's keys to `get_cfg`."""
    original_get_cfg = module.get_cfg

    @wraps(original_get_cfg)
    def get_cfg(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.get_cfg(original_get_cfg, *args, **kwargs)

    _replace_attribute(module, "get_cfg", get_cfg)
    coerce_type = yacs.config._check_and_coerce_cfg_value_type

    def coerce_value(replacement: Any, original: Any, key: str, full_key: str) -> Any:
        """yacs gives each key one type, but MODEL.COMPILE is "auto" or a boolean."""
        if full_key == "MODEL.COMPILE":
            return str(replacement)
        return coerce_type(replacement, original, key, full_key)

    yacs.config._check_and_coerce_cfg_value_type = coerce_value


@_register_patch("modeling.meta_arch.distiller")
def _patch_distiller(module: Any) -> None:
    """Accept our runs as teachers."""
    original_init = module.Distiller.__init__

    @wraps(original_init)
    def init_distiller(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.init_distiller(original_init, *args, **kwargs)

    module.Distiller.__init__ = init_distiller


@_register_patch("modeling.backbones.build")
def _patch_build_backbone(module: Any) -> None:
    _replace_attribute(
        module, "build_backbone", pretrained.wrap_build_backbone(module.build_backbone)
    )


@_register_patch("modeling.backbones.regnet.config")
def _patch_regnet_config(module: Any) -> None:
    """Resolve RegNet's config files in fast-reid's checkout, not in the working directory."""
    checkout = Path(module.__file__).parents[4]
    merge = module.cfg.merge_from_file
    vars(module.cfg)["merge_from_file"] = lambda file: merge(str(checkout / file))


@_register_patch("utils.checkpoint")
def _patch_checkpointer(module: Any) -> None:
    """Load checkpoints without running code, and keep their training-image hashes."""
    original_save = module.Checkpointer.save
    original_periodic_init = module.PeriodicCheckpointer.__init__
    original_load = module.Checkpointer.load

    def load_file(self: Any, file: str) -> dict[str, Any]:
        content = weights.read_checkpoint(file)
        # The fingerprints of the training images stay with every model that starts from these.
        self.inherited = {"seen": content["seen"]} if "seen" in content else {}
        return content

    def save_with_hashes(self: Any, name: str, **kwargs: Any) -> None:
        original_save(self, name, **{**getattr(self, "inherited", {}), **kwargs})

    @wraps(original_load)
    def load(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.load_checkpoint(original_load, *args, **kwargs)

    @wraps(original_save)
    def save(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.save_checkpoint(save_with_hashes, *args, **kwargs)

    def init_periodic(self: Any, checkpointer: Any, period: int, *args: Any, **kwargs: Any) -> None:
        original_periodic_init(self, checkpointer, period or sys.maxsize, *args, **kwargs)

    module.Checkpointer._load_file = load_file
    module.Checkpointer.load = load
    module.Checkpointer.save = save
    module.PeriodicCheckpointer.__init__ = init_periodic


@_register_patch("utils.comm")
def _patch_gloo_timeout(module: Any) -> None:
    @cache
    def get_gloo_group() -> Any:
        if module.dist.get_backend() != "nccl":
            return module.dist.group.WORLD
        return module.dist.new_group(backend="gloo", timeout=DISTRIBUTED_TIMEOUT)

    module._get_global_gloo_group = get_gloo_group


@_register_patch("evaluation.evaluator")
def _patch_inference_context(module: Any) -> None:
    _replace_attribute(module, "inference_context", use_eval_mode)


@_register_patch("evaluation.reid_evaluation")
def _patch_cython_build(module: Any) -> None:
    module.ReidEvaluator._compile_dependencies = lambda self: None


@_register_patch("evaluation.rank")
def _patch_evaluate_rank(module: Any) -> None:
    """Pad galleries that are shorter than the CMC curve."""
    original_evaluate_rank = module.evaluate_rank

    def evaluate_rank(
        distmat: Any, q_pids: Any, g_pids: Any, q_camids: Any, g_camids: Any, *args: Any, **kw: Any
    ) -> Any:
        if (
            len(g_pids) < 1000
        ):  # Infinitely distant impostors fill the CMC curve and change no rank.
            distmat = np.pad(distmat, ((0, 0), (0, 50)), constant_values=np.inf)
            g_pids = np.pad(g_pids, (0, 50), constant_values=np.min(q_pids) - 1)
            g_camids = np.pad(g_camids, (0, 50))
        return original_evaluate_rank(distmat, q_pids, g_pids, q_camids, g_camids, *args, **kw)

    _replace_attribute(module, "evaluate_rank", evaluate_rank)


@_register_patch("engine.hooks")
def _patch_hooks(module: Any) -> None:
    """Evaluate and write at the end of a training, for any period."""

    def evaluate_at_the_end(self: Any) -> None:
        trainer = self.trainer
        just_evaluated = self._period > 0 and trainer.max_epoch % self._period == 0
        resumed_at_the_end = trainer.iter == trainer.start_iter
        if trainer.iter >= trainer.max_iter and (resumed_at_the_end or not just_evaluated):
            self._do_eval()
        del self._func

    def write_within_epochs(self: Any) -> None:
        # Writers skip an iteration that they have written, which would lose an epoch's evaluation.
        step_count = self.trainer.iter + 1
        steps_per_epoch = getattr(self.trainer, "iters_per_epoch", step_count + 1)
        if step_count % self._period == 0 and step_count % steps_per_epoch:
            self.after_epoch()

    def write_and_close(self: Any) -> None:
        for writer in self._writers:
            if hasattr(writer, "close") and not hasattr(writer, "_max_iter"):  # Not the printer.
                writer.write()
            writer.close()

    solver.patch_lr_scheduler_hook(module.LRScheduler)
    module.EvalHook.after_train = evaluate_at_the_end
    module.PeriodicWriter.after_step = write_within_epochs
    module.PeriodicWriter.after_train = write_and_close


@_register_patch("engine.train_loop")
def _patch_write_metrics(module: Any) -> None:
    original_write_metrics = module.SimpleTrainer._write_metrics

    def write_metrics(self: Any, loss_dict: dict[str, torch.Tensor], data_time: float) -> None:
        # fast-reid copies them on a new CUDA stream, which does not wait for them to be computed.
        host_losses = {name: loss.detach().cpu() for name, loss in loss_dict.items()}
        original_write_metrics(self, host_losses, data_time)

    module.SimpleTrainer._write_metrics = write_metrics


@_register_patch("engine.defaults")
def _patch_default_trainer(module: Any) -> None:
    """Let DefaultTrainer run without CUDA, and keep it out of our runs' directories."""
    original_ddp = module.DistributedDataParallel
    original_amp_trainer = module.AMPTrainer

    def is_on_cuda(model: torch.nn.Module) -> bool:
        return next(model.parameters()).is_cuda

    def build_ddp(model: torch.nn.Module, device_ids: list[int], **kwargs: Any) -> Any:
        return original_ddp(model, device_ids=device_ids if is_on_cuda(model) else None, **kwargs)

    def build_amp_trainer(model: torch.nn.Module, *args: Any) -> Any:
        cls = original_amp_trainer if is_on_cuda(model) else module.SimpleTrainer
        return cls(model, *args)

    original_default_setup = module.default_setup

    @wraps(original_default_setup)
    def default_setup(*args: Any, **kwargs: Any) -> Any:
        from fastvehicle.engine import fastreid_interop

        return fastreid_interop.run_default_setup(original_default_setup, *args, **kwargs)

    _replace_attribute(module, "default_setup", default_setup)
    module.DistributedDataParallel = build_ddp
    module.AMPTrainer = build_amp_trainer
