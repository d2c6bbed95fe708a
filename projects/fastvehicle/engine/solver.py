"""Optimizers, learning-rate schedules and the default number of epochs.

The optimizers use ordinary parameters, since fast-reid's contiguous buffer does not update the
weights on torch 2.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from yacs.config import CfgNode

from fastvehicle.utils.errors import UserError

COSINE_BY_STEP = "CosineSteps"
# The value of SOLVER.MAX_EPOCH that derives the number of epochs from the dataset size.
AUTO_EPOCHS = -1
# Datasets of 480 to 1000 images get 15 epochs. Smaller ones get as many steps as 480 images, up to
# 45 epochs. For larger ones, the number of steps grows with the square root of the size.
_BASE_EPOCHS = 15
_SMALL_DATASET_SIZE = 480
_LARGE_DATASET_SIZE = 1000
_MAX_AUTO_EPOCHS = 45
_FASTREID_WEIGHT_DECAY = 0.0005


def build_optimizer(cfg: CfgNode, model: torch.nn.Module, contiguous: bool = False) -> tuple:
    """Return (optimizer, parameter groups) as fast-reid does, with a fused update if torch has one."""
    solver = cfg.SOLVER
    optimizer_class: Any = getattr(torch.optim, solver.OPT, None)
    if not hasattr(optimizer_class, "step"):
        raise UserError(f"SOLVER.OPT {solver.OPT!r} is not an optimizer in torch.optim.")
    options: dict[str, Any] = {}
    if solver.OPT == "SGD":
        options.update(momentum=solver.MOMENTUM, nesterov=solver.NESTEROV)
    if solver.OPT in ("SGD", "Adam", "AdamW") and cfg.MODEL.DEVICE.startswith(("cpu", "cuda")):
        options.update(fused=True)
    groups = _build_parameter_groups(cfg, model)
    optimizer = optimizer_class(groups, **options)
    optimizer.register_step_pre_hook(_drop_frozen_gradients)
    if solver.OPT == "SGD" and solver.MOMENTUM:
        optimizer.register_step_pre_hook(_initialize_momentum)
    if solver.CLIP_GRADIENTS.ENABLED:
        optimizer.register_step_pre_hook(_build_clipping_hook(solver.CLIP_GRADIENTS))
    return optimizer, groups


def _build_parameter_groups(cfg: CfgNode, model: torch.nn.Module) -> list[dict[str, Any]]:
    """Merge fast-reid's single-tensor groups by their options, so that fused updates batch them."""
    from fastreid.solver.build import get_default_optimizer_params

    solver = cfg.SOLVER

    def resolve_decay(value: float) -> float:
        """Return 0 for a norm or bias decay at its default, if SOLVER.WEIGHT_DECAY is 0."""
        return 0.0 if solver.WEIGHT_DECAY == 0 and value == _FASTREID_WEIGHT_DECAY else value

    tensor_groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=resolve_decay(solver.WEIGHT_DECAY_NORM),
        weight_decay_bias=resolve_decay(solver.WEIGHT_DECAY_BIAS),
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        heads_lr_factor=solver.HEADS_LR_FACTOR,
        freeze_layers=cfg.MODEL.FREEZE_LAYERS,
    )
    names = {parameter: name for name, parameter in model.named_parameters()}
    merged_groups: dict[tuple, dict[str, Any]] = {}
    for options in tensor_groups:
        (parameter,) = options.pop("params")
        # The counter is checkpointed with the group, so a resumed run does not freeze again.
        options["frozen_steps"] = solver.FREEZE_ITERS if options["freeze_status"] == "freeze" else 0
        branch_match = re.match(r"branches\.(\d+)", names[parameter])
        options["branch"] = int(branch_match[1]) if branch_match else 0
        group = merged_groups.setdefault(tuple(options.items()), {**options, "params": []})
        group["params"].append(parameter)
    return list(merged_groups.values())


def _drop_frozen_gradients(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        if group.get("frozen_steps", 0) > 0:
            group["frozen_steps"] -= 1
            for parameter in group["params"]:
                parameter.grad = None


def _initialize_momentum(optimizer: Any, *_: Any) -> None:
    """Zero new momentum buffers. Fused SGD leaves them uninitialized if its first step overflows."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter.grad)


def _build_clipping_hook(clip_cfg: Any) -> Callable[..., None]:
    def clip_gradients(optimizer: Any, *_: Any) -> None:
        parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # A fused update unscales later. The scale stays a tensor, since reading it waits for a GPU.
        scale = getattr(optimizer, "grad_scale", None)
        if clip_cfg.CLIP_TYPE == "norm":
            norm = torch.nn.utils.get_total_norm(gradients, clip_cfg.NORM_TYPE)
            norm = norm if scale is None else norm / scale
            torch.nn.utils.clip_grads_with_norm_(parameters, clip_cfg.CLIP_VALUE, norm)
        elif scale is None:
            torch.nn.utils.clip_grad_value_(parameters, clip_cfg.CLIP_VALUE)
        else:
            lower_bound = -clip_cfg.CLIP_VALUE * scale
            upper_bound = clip_cfg.CLIP_VALUE * scale
            for gradient in gradients:
                gradient.clamp_(lower_bound, upper_bound)

    return clip_gradients


def resolve_max_epoch(cfg: CfgNode, steps_per_epoch: int) -> None:
    """If SOLVER.MAX_EPOCH is `AUTO_EPOCHS`, set it in place from the dataset size."""
    if cfg.SOLVER.MAX_EPOCH != AUTO_EPOCHS:
        return
    image_count = max(steps_per_epoch * cfg.SOLVER.IMS_PER_BATCH, 1)
    small_dataset_factor = _SMALL_DATASET_SIZE / image_count
    large_dataset_factor = min(1, math.sqrt(_LARGE_DATASET_SIZE / image_count))
    epoch_count = round(_BASE_EPOCHS * max(small_dataset_factor, large_dataset_factor))
    cfg.SOLVER["MAX_EPOCH"] = min(max(epoch_count, 1), _MAX_AUTO_EPOCHS)


def _build_cosine_step_scheduler(cfg: CfgNode, optimizer: Any, step_count: int) -> dict[str, Any]:
    """Build a per-step cosine schedule. fast-reid's is per epoch, too coarse for short runs."""
    solver = cfg.SOLVER
    warmup_steps = min(solver.WARMUP_ITERS, step_count // 4)
    decay_steps = max(step_count - warmup_steps, 1)

    def compute_lr_factor(step: int) -> float:
        if step < warmup_steps:
            return solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * step / warmup_steps
        return 0.5 + 0.5 * math.cos(math.pi * (step - warmup_steps) / decay_steps)

    return {"step_sched": LambdaLR(optimizer, compute_lr_factor)}


def patch_lr_scheduler_hook(hook_class: Any) -> None:
    """Make fast-reid's LRScheduler hook advance a "step_sched" scheduler after every step."""
    original_after_step = hook_class.after_step
    original_after_epoch = hook_class.after_epoch

    def after_step(self: Any) -> None:
        if "step_sched" not in self._scheduler:
            original_after_step(self)
            return
        learning_rate = self._optimizer.param_groups[self._best_param_group_id]["lr"]
        self.trainer.storage.put_scalar("lr", learning_rate, smoothing_hint=False)
        self._scheduler["step_sched"].step()

    def after_epoch(self: Any) -> None:
        if "step_sched" not in self._scheduler:
            original_after_epoch(self)

    hook_class.after_step = after_step
    hook_class.after_epoch = after_epoch


def wrap_scheduler_builder(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap fast-reid's scheduler builder, which divides by zero for short runs and tiny datasets."""

    def build_lr_scheduler(cfg: CfgNode, optimizer: Any, iters_per_epoch: int) -> Any:
        solver = cfg.SOLVER
        if iters_per_epoch < 1:
            raise UserError(
                f"The training split has fewer images than one batch of {solver.IMS_PER_BATCH}. "
                "Add images, or reduce SOLVER.IMS_PER_BATCH. A batch needs at least two identities."
            )
        # This modifies `cfg`, from which the trainer reads SOLVER.MAX_EPOCH next.
        resolve_max_epoch(cfg, iters_per_epoch)
        if solver.SCHED == COSINE_BY_STEP:
            return _build_cosine_step_scheduler(cfg, optimizer, solver.MAX_EPOCH * iters_per_epoch)
        warmup_epochs = math.ceil(solver.WARMUP_ITERS / iters_per_epoch)
        decay_start_epoch = max(warmup_epochs, solver.DELAY_EPOCHS)
        if decay_start_epoch >= solver.MAX_EPOCH:  # The run ends before the decay would begin.
            cfg = cfg.clone()
            cfg.defrost()
            cfg.SOLVER.MAX_EPOCH = decay_start_epoch + 1
        return build(cfg, optimizer, iters_per_epoch)

    return build_lr_scheduler
