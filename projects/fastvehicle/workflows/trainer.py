"""`VehicleTrainer`: fast-reid's DefaultTrainer with a faster loop that can be interrupted safely.

The loop saves before it evaluates, so that a failed evaluation never loses a checkpoint.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from inspect import getattr_static
from pathlib import Path
from typing import Any

import torch

from fastvehicle.backends.cpu import keep_freed_memory
from fastvehicle.backends.device import describe_training_device, seed_everything
from fastvehicle.backends.memory_format import convert_to_channels_last, guard_convolutions
from fastvehicle.backends.precision import resolve_dtype
from fastvehicle.compat import internals
from fastvehicle.config.compatibility import (
    TRAINING_SCOPES,
    check_output_directory,
    compute_code_digest,
    dump_config,
    get_model_settings,
    get_settings,
)
from fastvehicle.config.defaults import list_config_components, make_editable_copy
from fastvehicle.config.loading import apply_settings
from fastvehicle.config.recipe_registry import load_recipes
from fastvehicle.data.leakage import TrainingImageHashes, bind_training_hashes
from fastvehicle.engine.build import (
    adapt_config_to_device,
    build_network,
    check_backbones,
    check_config,
)
from fastvehicle.engine.checkpointer import (
    RunCheckpointer,
    load_weights_and_hashes,
    read_training_hashes,
)
from fastvehicle.engine.context import TrainingContext, bind_context
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.engine.evaluator import FusionEvaluator, RankCorrelationHook, build_member_loader
from fastvehicle.engine.events import (
    AsyncEventStorage,
    format_epoch_summary,
    format_scores,
    log_environment,
)
from fastvehicle.engine.fastreid_interop import find_teacher_weights
from fastvehicle.engine.hooks import ValidationHook, wrap_training_model
from fastvehicle.engine.launch import WorkerContext
from fastvehicle.engine.loader.build import TrainLoader
from fastvehicle.engine.manifest_dataset import build_test_items
from fastvehicle.engine.model_loading import restore_data_settings, wrap_network
from fastvehicle.engine.signals import handle_stop_signals
from fastvehicle.engine.step import TrainingStep
from fastvehicle.modeling.weights import adapt_to_checkpoint, read_checkpoint, read_tensors
from fastvehicle.runs.directory import ModelSpec, RunDirectory, TrainingMetadata
from fastvehicle.runs.rows import ResultRow
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import write_text
from fastvehicle.utils.logging import logger, track_progress, training_logger
from fastvehicle.workflows.evaluate_run import finalize_run, load_test_datasets, score_and_record

from fastreid.config import CfgNode
from fastreid.data import CommDataset, build_reid_test_loader
from fastreid.data.transforms import build_transforms
from fastreid.engine import DefaultTrainer, hooks
from fastreid.utils import comm
from fastreid.utils.events import JSONWriter, TensorboardXWriter

# Losses are copied from the GPU at this interval in steps, and before every checkpoint.
LOSS_FETCH_PERIOD = 50
# Metrics are written at this interval in steps, and after every epoch.
METRICS_WRITE_PERIOD = 200
# The approximate limit on the time spent saving, however small SOLVER.CHECKPOINT_SECONDS is.
MAX_CHECKPOINT_TIME_FRACTION = 0.05


def _adapt_to_initial_weights(model: torch.nn.Module, cfg: CfgNode) -> None:
    """Freeze pooling parameters that the initial weights did not train, before the optimizer is built."""
    if not any(getattr(layer, "pooling_parameters", None) for layer in model.modules()):
        return
    for path in [*reversed(RunDirectory(cfg.OUTPUT_DIR).checkpoints), cfg.MODEL.WEIGHTS]:
        try:
            adapt_to_checkpoint(model, read_tensors(path))
            return
        except UserError:
            continue  # `resume_or_load` reports an unreadable file.


def _update_scores(scores: dict[str, float], row: ResultRow) -> dict[str, float]:
    """Return `scores` with the values of `row`, and fast-reid's `metric` recomputed from them."""
    metric = (row["mAP"] + row["Rank-1"]) / 2
    return OrderedDict({**scores, **row.scores, "metric": metric})


class VehicleTrainer(DefaultTrainer):
    """fast-reid's DefaultTrainer for one network: call `resume_or_load(resume)`, then `train()`.

    It keeps the last weights or the best on validation identities, never the best on the test set.
    On a CPU, a run that is killed and resumed ends with the same weights as one that is not.

    The run is finished with its TEST.PCA, results and report, as by `fastvehicle train`. A subclass
    that overrides `build_model` gets none of those, since nothing else could build its network. One
    that overrides the test loader or evaluator gets no results or report.

    Args:
        cfg: A fast-reid config, which is not changed.
        data: The run's datasets, if they have been listed already.
        worker: The launcher's state for this process, if `fastvehicle train` started it.
        network_count: The number of networks that this process trains with one compilation.

    Example:
        >>> cfg = fastvehicle.get_cfg()
        >>> cfg.merge_from_file("stock.yml")
        >>> cfg.OUTPUT_DIR = "logs/mine"
        >>> trainer = fastvehicle.VehicleTrainer(cfg)
        >>> trainer.resume_or_load(resume=False)
        >>> list(trainer.train())
        ['Rank-1', 'Rank-5', 'Rank-10', 'mAP', 'mINP', 'metric']
        >>> fastvehicle.load_model("logs/mine").embed("car.jpg").shape
        (1, 512)
    """

    iter: int
    storage: AsyncEventStorage

    def __init__(
        self,
        cfg: CfgNode,
        data: DataModule | None = None,
        *,
        worker: WorkerContext | None = None,
        network_count: int = 1,
    ) -> None:
        cfg = adapt_config_to_device(cfg)
        check_config(cfg)
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.dtype = resolve_dtype(cfg.MODEL.PRECISION or "auto", self.device)
        self.worker = worker or WorkerContext(cfg.MODEL.DEVICE)
        self.training_step = TrainingStep(self, network_count)
        cfg.SOLVER.AMP.ENABLED = False  # TrainingStep runs mixed precision, not AMPTrainer.
        if self.device.type == "cpu":
            keep_freed_memory()
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK

        context = bind_context(cfg, data or TrainingContext.from_config(cfg, [cfg]).data)
        self._data_digest = context.data.digest
        context.recipe.fill_in(context.data.get_training_images(cfg))
        if not cfg.SOLVER.MAX_EPOCH:
            source_run = RunDirectory(Path(cfg.MODEL.WEIGHTS).parent)
            if source_run.training:  # Without training, the weights keep their previous classes.
                cfg = restore_data_settings(cfg, source_run)
        seed_everything(cfg.SEED)
        self.start_iter = 0
        self._is_loaded = False
        super().__init__(cfg)
        self.context = context.with_config(self.cfg)  # Now with MODEL.HEADS.NUM_CLASSES.
        self.training_hashes = bind_training_hashes(self.network)
        guard_convolutions(self.network)  # A subclass may override `build_model`.
        self.validation_hook = ValidationHook(self.context)
        training_items = getattr(self.data_loader.dataset, "img_items", ())
        self.validation_hook.check_validation_excluded(training_items)
        # Besides the optimizer, a checkpoint holds the state of each of these.
        self._checkpointables = {
            getattr(hook, "checkpoint_key", type(hook).__name__): hook
            for hook in self._hooks
            if hasattr(hook, "state_dict")
        }
        if self.training_step.scaler.is_enabled():
            self._checkpointables["grad_scaler"] = self.training_step.scaler
        self.checkpointer = RunCheckpointer(
            self.model,
            cfg.OUTPUT_DIR,
            lambda: self.training_hashes,
            save_to_disk=comm.is_main_process(),
            optimizer=self.optimizer,
            **self._checkpointables,
        )

    @property
    def network(self) -> Any:
        """The model without its distributed wrapper."""
        return getattr(self.model, "module", self.model)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> torch.nn.Module:
        """Build the network. Pretrained weights are skipped if a checkpoint will replace them."""
        has_checkpoint = cfg.MODEL.WEIGHTS or RunDirectory(cfg.OUTPUT_DIR).has_weights
        model = build_network(cfg, pretrained=not has_checkpoint)
        _adapt_to_initial_weights(model, cfg)
        check_backbones(model, cfg, training=True)
        return convert_to_channels_last(model)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> TrainLoader:
        """Build a loader whose batches depend only on the seed and the step."""
        cfg = make_editable_copy(cfg)
        data = bind_context(cfg).data
        return TrainLoader(cfg, data.get_training_images(cfg), data.resident_images)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> tuple[Any, int]:
        """Return fast-reid's test loader and the query count, for the dataset as the run lists it."""
        dataset = bind_context(make_editable_copy(cfg)).data[dataset_name]
        images = CommDataset(build_test_items(dataset), build_transforms(cfg, False), relabel=False)
        return build_reid_test_loader(
            images,
            test_batch_size=cfg.TEST.IMS_PER_BATCH,
            num_query=len(dataset.query),
            num_workers=cfg.DATALOADER.NUM_WORKERS,
        )

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str, output_dir: str | None = None) -> Any:
        """Return the test loader and a FusionEvaluator for it."""
        loader, num_query = cls.build_test_loader(cfg, dataset_name)
        return loader, FusionEvaluator(cfg, num_query, output_dir, dataset_name=dataset_name)

    @classmethod
    def has_override(cls, *names: str) -> bool:
        """Return whether a subclass overrides any of the class methods `names`."""
        return any(getattr_static(cls, name) is not vars(VehicleTrainer)[name] for name in names)

    @classmethod
    def test(cls, cfg: CfgNode, model: torch.nn.Module) -> Any:
        """Score `model` on the test sets. Returns the scores, keyed by dataset if there are several.

        fast-reid's evaluation loop is used only if a subclass overrides the loader or evaluator.
        """
        if cls.has_override("build_evaluator", "build_test_loader"):
            return super().test(cfg, model)
        cfg = make_editable_copy(cfg)
        data = bind_context(cfg).data
        training_hashes = bind_training_hashes(getattr(model, "module", model))
        member = wrap_training_model(model, cfg, training_hashes)
        results = OrderedDict[str, Any]()
        for name in data.get_test_dataset_names(cfg):
            evaluator = FusionEvaluator(cfg, 0, dataset_name=name)
            scores = results.setdefault(name, evaluator.score([member], data[name]))
            if scores:
                training_logger.info(f"{name} test: {format_scores(scores)}")
        return next(iter(results.values())) if len(results) == 1 else results

    @staticmethod
    def auto_scale_hyperparams(cfg: CfgNode, num_classes: int) -> Any:
        """Set NUM_CLASSES in a copy. Unlike fast-reid, write nothing: OUTPUT_DIR may hold another run."""
        cfg = make_editable_copy(cfg)
        cfg.MODEL.HEADS.NUM_CLASSES = max(cfg.MODEL.HEADS.NUM_CLASSES, num_classes)
        return cfg

    def build_hooks(self) -> list[Any]:
        """Return fast-reid's hooks, except those that the loop replaces, and the recipes' hooks."""
        # The loop saves, evaluates and writes in an order in which no failure loses a checkpoint.
        replaced_types = (hooks.PeriodicCheckpointer, hooks.EvalHook, hooks.PeriodicWriter)
        all_hooks = [hook for hook in super().build_hooks() if not isinstance(hook, replaced_types)]
        for recipe in load_recipes():
            all_hooks += recipe.hooks(self.network)
        if self.cfg.TEST.FUSION.CORRELATION and self.cfg.TEST.EVAL_PERIOD > 0:
            all_hooks.append(RankCorrelationHook())
        return all_hooks

    def build_writers(self) -> list[Any]:
        """Return the metrics.json and TensorBoard writers, or none until OUTPUT_DIR is validated."""
        if not self._is_loaded:
            return []
        run = self.context.run
        return [JSONWriter(str(run.metrics)), TensorboardXWriter(str(run.path))]

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the newest checkpoint if `resume`; else start from MODEL.WEIGHTS, if set."""
        run = self.context.run
        check_output_directory(self.cfg, self._data_digest, resume)
        if run.weights.exists():
            self._add_training_hashes(load_weights_and_hashes(self.network, run.weights))
            self.start_iter = self.max_iter
        elif run.checkpoints:
            self._restore_checkpoint(run.checkpoints)
        elif self.cfg.MODEL.WEIGHTS:
            inherited_hashes = load_weights_and_hashes(
                self.network, self.cfg.MODEL.WEIGHTS, fine_tune=self.max_iter > 0
            )
            self._add_training_hashes(inherited_hashes)
        elif not self.max_iter:
            raise UserError("With SOLVER.MAX_EPOCH 0 nothing is trained, so set MODEL.WEIGHTS.")
        self.start_epoch = self.start_iter // self.iters_per_epoch
        self._is_loaded = True
        comm.synchronize()

    def _restore_checkpoint(self, checkpoints: list[Path]) -> None:
        """Restore the training state from the last readable file of `checkpoints`."""
        try:
            state = read_checkpoint(checkpoints[-1])
        except UserError as error:
            if len(checkpoints) == 1:
                raise
            logger.warning(f"{error} Falling back to {checkpoints[-2].name}.")
            self._restore_checkpoint(checkpoints[:-1])
            return
        if state["iteration"] >= self.max_iter:
            raise UserError(
                f"{checkpoints[-1]} is already past SOLVER.MAX_EPOCH={self.max_epoch}. "
                "Increase SOLVER.MAX_EPOCH."
            )
        self.start_iter = state["iteration"]
        self.network.load_state_dict(state["model"])
        self._add_training_hashes(read_training_hashes(checkpoints[-1], state))
        internals.replay_schedule(self, self.start_iter)
        param_groups = self.optimizer.state_dict()["param_groups"]
        for group in param_groups:
            group["frozen_steps"] = max(group.get("frozen_steps", 0) - self.start_iter, 0)
        for name in self._checkpointables.keys() & state.keys():
            self._checkpointables[name].load_state_dict(state[name])
        self.optimizer.load_state_dict({**state["optimizer"], "param_groups": param_groups})
        if isinstance(self.data_loader, TrainLoader):
            self.data_loader.seek(self.start_iter)

    def _add_training_hashes(self, *hashes: TrainingImageHashes) -> None:
        """Add `hashes` to the images that the network is recorded as trained on."""
        self.training_hashes = TrainingImageHashes.union([self.training_hashes, *hashes])
        bind_training_hashes(self.network, self.training_hashes)

    def train(self, evaluate: bool = True, seal: bool = True) -> Any:
        """Train to the end, and return the test scores if `evaluate`.

        Without `seal`, the run is not finalized, so that the caller can assemble its model.
        """
        if not seal or self.has_override("build_model"):
            return self.train_network(evaluate, finalize=seal)
        if not evaluate or self.has_override("build_evaluator", "build_test_loader", "test"):
            return self._run_training(evaluate, self._finalize_model)
        test_datasets = load_test_datasets(self.context)
        scores = self._run_training(evaluate, self._finalize_model)
        validation_datasets = self.context.data.get_validation_datasets(self.cfg)
        loader = build_member_loader(self.cfg)
        results = score_and_record(
            self.context, self._evaluation_target, loader, test_datasets, validation_datasets
        )
        if not (scores and self._evaluation_target.spec.projection):
            return scores
        # `scores` are the network's. The last row of each dataset is the projected model's.
        last_rows = list({row.dataset: row for row in results.rows}.values())
        if len(test_datasets) == 1:
            return _update_scores(scores, last_rows[0])
        return OrderedDict(
            (name, _update_scores(scores[name], row)) for name, row in zip(scores, last_rows)
        )

    def train_network(self, evaluate: bool, finalize: bool) -> Any:
        """Like `train`, but finalize only the network: no TEST.PCA, results or report."""
        return self._run_training(evaluate, self._finalize_network if finalize else None)

    def _run_training(self, evaluate: bool, finalize: Callable[[], None] | None) -> Any:
        """Lock the run directory and record the training's inputs, then run the loop."""
        if not self._is_loaded:
            self.resume_or_load(resume=False)
        run = self.context.run
        is_main = comm.is_main_process()
        with run.lock_for_writing() if is_main else nullcontext():
            if not run.weights.exists():
                teacher_hashes = map(read_training_hashes, find_teacher_weights(self.cfg))
                dataset_hashes = self.context.data.compute_training_hashes(self.cfg)
                self._add_training_hashes(dataset_hashes, *teacher_hashes)
                if is_main:
                    self._write_training_inputs()
            elif self.start_iter < self.max_iter:
                raise UserError(f"Another trainer has finished {run.path} meanwhile.")
            return self._run_loop(evaluate, finalize)

    def _write_training_inputs(self) -> None:
        """Write the run's config, training metadata and dataset split."""
        run = self.context.run
        data = self.context.data
        previous = run.training if run.checkpoints else None
        initial_weights = previous.initial_weights if previous else self.cfg.MODEL.WEIGHTS
        write_text(run.config, dump_config(self.cfg))
        settings = get_settings(self.cfg, *TRAINING_SCOPES)
        code_digest = compute_code_digest(list_config_components(self.cfg))
        metadata = TrainingMetadata(
            self._data_digest, initial_weights, settings, data.trained_identities, code_digest
        )
        run.write_training_metadata(metadata)
        data.save_split(run)

    def _run_loop(self, evaluate: bool, finalize: Callable[[], None] | None) -> Any:
        """Train, call `finalize`, then return the test scores if `evaluate`."""
        self.iter = self.start_iter
        self.epoch = self.start_epoch
        self._writers = self.build_writers() if comm.is_main_process() else []
        if comm.is_main_process() and self.iter < self.max_iter:
            log_environment(self.context.data.get_used_datasets(self.cfg))
            worker_count = getattr(self.data_loader, "worker_count", 0)
            training_logger.info(describe_training_device(self.device, self.dtype, worker_count))
            if getattr(self.data_loader, "is_resident", False):
                training_logger.debug("The training images stay in GPU memory.")
        show_progress = bool(self._writers) and self.worker.is_first
        title = f"training {self.context.run.name}"
        progress = track_progress(title, self.max_iter, self.iter, show_progress)
        with AsyncEventStorage(self.start_iter) as self.storage:
            self.before_train()
            try:
                with progress as advance, handle_stop_signals(self.worker.stop) as self._stop_event:
                    self._train_epochs(advance)
                if finalize:
                    finalize()
                if evaluate and self.context.data.get_test_dataset_names(self.cfg):
                    return self._evaluate_test_sets()
                return None
            except FloatingPointError:
                step = self.storage.diverged_iteration
                if step is None:
                    step = self.iter
                raise UserError(
                    f"The loss became NaN or infinite at step {step + 1}. "
                    f"{self.describe_last_checkpoint()} Lower SOLVER.BASE_LR and add --resume."
                ) from None
            finally:
                self.after_train()
                for writer in self._writers:
                    writer.close()

    def _train_epochs(self, advance: Callable[..., None]) -> None:
        """Run the remaining steps, and report each to the progress callback `advance`."""
        run = self.context.run
        self._next_save_time = time.monotonic() + self.cfg.SOLVER.CHECKPOINT_SECONDS
        if self.iter == 0 and not run.checkpoints and not run.weights.exists():
            # An initial checkpoint detects a full disk early, and allows resuming after a NaN loss.
            self.save_checkpoint(None if self.max_iter else run.weights)
        # The process may have stopped between a checkpoint and the validation that follows it.
        validation_pending = (
            0 < self.iter < self.max_iter
            and self.validation_hook.keeps_best
            and self._is_period_end(self.validation_hook.period)
        )
        if validation_pending and self._run_validation():
            self._finish_training()
            return
        for epoch in range(self.start_epoch, self.max_epoch):
            self.epoch = epoch
            self.before_epoch()
            end_iteration = (self.epoch + 1) * self.iters_per_epoch
            while self.iter < end_iteration:
                self.before_step()
                self.run_step()
                self.after_step()
                self.iter += 1
                advance(1, f"epoch {self.epoch + 1}/{self.max_epoch}  loss {self.storage.loss:.3f}")
                if self.iter == end_iteration:
                    self.after_epoch()
                    summary = format_epoch_summary(
                        self.storage, epoch, self.max_epoch, self.iters_per_epoch
                    )
                    training_logger.debug(summary)
                if self._run_periodic_tasks():
                    self._finish_training()
                    return

    def run_step(self) -> None:
        """Train on one batch."""
        self.training_step.run()

    def _is_period_end(self, period: int) -> bool:
        """Return whether the last step ended an epoch whose number is a multiple of `period`."""
        return period > 0 and self.iter % (period * self.iters_per_epoch) == 0

    def _run_periodic_tasks(self) -> bool:
        """Save, evaluate and write metrics if they are due. Returns True if training is complete."""
        run = self.context.run
        validation = self.validation_hook
        is_last_step = self.iter == self.max_iter
        should_evaluate = self._is_period_end(validation.period) or (
            is_last_step and validation.period > 0
        )
        is_interrupted = any(comm.all_gather(self._stop_event.is_set())) and not is_last_step
        if self.iter % LOSS_FETCH_PERIOD == 0 or self.device.type != "cuda":
            self._check_losses()

        if not is_last_step:
            is_checkpoint_epoch = self._is_period_end(self.cfg.SOLVER.CHECKPOINT_PERIOD)
            if is_checkpoint_epoch:
                self.save_checkpoint(run.get_epoch_checkpoint_path(self.epoch))
            is_save_due = is_checkpoint_epoch or time.monotonic() >= self._next_save_time
            if is_interrupted or should_evaluate or is_save_due:
                self.save_checkpoint()
        if is_interrupted:
            raise KeyboardInterrupt(
                f"Stopped. {self.describe_last_checkpoint()} Continue with --resume."
            )
        if is_last_step and not validation.keeps_best:
            self.save_checkpoint(run.weights)  # Before the evaluation, which may fail.

        if should_evaluate and validation.datasets:
            return self._run_validation() or is_last_step
        if (
            should_evaluate
            and not is_last_step
            and self.context.data.get_test_dataset_names(self.cfg)
        ):
            self._evaluate_test_sets()
        elif self._is_period_end(1) or self.iter % METRICS_WRITE_PERIOD == 0:
            self._write_events()
        return is_last_step

    def _run_validation(self) -> bool:
        """Score the validation split. Returns True if training should stop early."""
        self._check_losses()
        should_stop = self.validation_hook.evaluate_epoch(self.iter // self.iters_per_epoch, self)
        self._write_events()
        return should_stop

    def _finish_training(self) -> None:
        """With SOLVER.KEEP_BEST, restore the best weights and save them as the final ones."""
        if self.iter < self.max_iter and comm.is_main_process():
            training_logger.info(
                "Stopping early: the validation score has not improved for "
                f"SOLVER.PATIENCE={self.cfg.SOLVER.PATIENCE} evaluations."
            )
        if self.validation_hook.keeps_best:
            self.validation_hook.restore_best(self.network)
            self._add_training_hashes(TrainingImageHashes(tuned=True))
            self.save_checkpoint(self.context.run.weights)

    def _check_losses(self) -> None:
        """Fetch the pending losses. Raises FloatingPointError if any is NaN or infinite."""
        self.storage.flush()
        if self.storage.diverged_iteration is not None:
            raise FloatingPointError

    def save_checkpoint(self, file: Path | None = None) -> None:
        """Save as `file`, or else as a checkpoint to resume from."""
        self._check_losses()
        start_time = time.monotonic()
        epoch = self.iter // self.iters_per_epoch - 1
        name = (file or self.context.run.get_step_checkpoint_path(self.iter)).stem
        try:
            self.checkpointer.save(name, iteration=self.iter, epoch=epoch)
        except UserError as error:
            raise UserError(
                f"{error} {self.describe_last_checkpoint()} Free disk space, then add --resume."
            ) from None
        if not file:
            interval = self.cfg.SOLVER.CHECKPOINT_SECONDS
            if interval:  # 0 saves after every step.
                save_seconds = time.monotonic() - start_time
                interval = max(interval, save_seconds / MAX_CHECKPOINT_TIME_FRACTION)
            self._next_save_time = time.monotonic() + interval

    def describe_last_checkpoint(self) -> str:
        """Return a sentence that names the newest checkpoint, or "" if there is none."""
        run = self.context.run
        files = [file for file in (*run.checkpoints, run.weights) if file.exists()]
        return f"The last complete checkpoint is {files[-1]}." if files else ""

    def _evaluate_test_sets(self) -> Any:
        """Call `test`, and write its scores as metrics. Returns the result of `test`."""
        results = self.test(self.cfg, self.model)
        dataset_count = len(self.context.data.get_test_dataset_names(self.cfg))
        scores_by_dataset = {"": results} if dataset_count == 1 else results
        for name, scores in scores_by_dataset.items():
            for key, value in scores.items():
                if not isinstance(value, str):  # fast-reid adds the dataset's name.
                    self.storage.put_scalar(
                        f"{name}/{key}".lstrip("/"), value, smoothing_hint=False
                    )
        self._write_events()
        comm.synchronize()
        return results

    def _write_events(self) -> None:
        for writer in self._writers:
            internals.force_write(writer, self.storage.iter)

    def _finalize_network(self) -> None:
        """Finalize the run with the network alone, without TEST.PCA. Every process calls this."""
        if not comm.is_main_process() or self.context.run.is_finished:
            return
        cfg = apply_settings(self.cfg, {"TEST.PCA.DIM": 0})
        digest = wrap_network(
            self.network, cfg, "", "", training_hashes=self.training_hashes
        ).card.digest
        spec = ModelSpec(settings=get_model_settings(cfg), digest=digest)
        self.context.run.finalize(spec, dump_config(cfg, finished=True))

    def _finalize_model(self) -> None:
        """Finalize the run as `fastvehicle train` does, with TEST.PCA. Every process calls this."""
        self._evaluation_target = finalize_run(self.context, {".": self.cfg})
