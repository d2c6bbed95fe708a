"""Training on a real GPU."""

import json
import signal

import pytest
import torch

from fastvehicle import UserError, VehicleTrainer, evaluate
from fastvehicle.engine.loader import image_cache
from fastvehicle.modeling.weights import read_checkpoint, read_tensors
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.workflows.train import run
from tests import recipes
from tests.recipes import VIT, get_losses, run_steps, start_trainer
from tests.support import (
    FASTREID_CONFIG,
    SINGLE,
    build_tiny_overrides,
    load_single_config,
    run_python,
    train_single,
    train_tiny_run,
)

from fastreid.engine import DefaultTrainer
from fastreid.engine.hooks import CallbackHook

GPU = ["MODEL.DEVICE", "cuda"]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
RECIPES = {
    "gmbff_custom.yml": ["MODEL.GMBFF.DIMS", [16, 32], "TEST.PCA.DIM", 8],
    "strong_custom.yml": VIT,
    "attrdc_custom.yml": ["DATASETS.VAL_FRACTION", 0.3],
    "attribute_custom.yml": [],
    "unlabelled_custom.yml": [],
}


@pytest.mark.parametrize("config", RECIPES)
def test_recipe_trained_on_a_gpu_scores_the_same_on_the_cpu(config, manifest, tmp_path):
    settings = [*RECIPES[config], "MODEL.PRECISION", "float32"]
    on_gpu = train_tiny_run(config, tmp_path, manifest, *settings, *GPU).rows[-1]
    assert "Training on cuda" in "".join(log.read_text() for log in tmp_path.rglob("log.txt"))
    on_cpu = train_tiny_run(config, tmp_path, manifest, *settings, eval_only=True).rows[-1]
    assert dict(on_gpu.scores) == pytest.approx(dict(on_cpu.scores), abs=0.5)


def write_fastreid_config(benchmarks, directory):
    (directory / "stock.yml").write_text(FASTREID_CONFIG)
    return [*GPU, "DATASETS.ROOT", str(benchmarks), "OUTPUT_DIR", str(directory / "run")]


def test_float16_training_recovers_from_an_initial_overflow(benchmarks, tmp_path):
    settings = [
        "MODEL.PRECISION",
        "float16",
        "SOLVER.OPT",
        "SGD",
        "SOLVER.CLIP_GRADIENTS.ENABLED",
        True,
    ]
    (row,) = run(
        tmp_path / "stock.yml", [*write_fastreid_config(benchmarks, tmp_path), *settings]
    ).rows
    weights = read_tensors(tmp_path / "run" / "model_final.pth")
    assert row.precision == "float16" and all(t.isfinite().all() for t in weights.values())


def test_default_trainer_learns_on_a_gpu(manifest, tmp_path):
    cfg = load_single_config(
        tmp_path, manifest, *GPU, "SOLVER.AMP.ENABLED", True, "SOLVER.MAX_EPOCH", 2
    )
    trainer = DefaultTrainer(cfg)
    before = next(trainer.model.parameters()).clone()
    trainer.train()
    assert not before.equal(next(trainer.model.parameters()))


def test_resume_restores_the_loss_scale(manifest, tmp_path):
    cfg = load_single_config(tmp_path, manifest, *GPU, "MODEL.PRECISION", "float16")
    stop = CallbackHook(after_step=lambda t: t.iter == 2 and signal.raise_signal(signal.SIGINT))
    (trainer := VehicleTrainer(cfg)).register_hooks([stop])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    saved = read_checkpoint(RunDirectory(tmp_path).checkpoints[-1])["grad_scaler"]
    (trainer := VehicleTrainer(cfg)).resume_or_load()
    assert trainer.start_iter == 3 and trainer.training_step.scaler.state_dict() == saved
    assert trainer.train()["mAP"] == pytest.approx(evaluate(tmp_path, data=manifest)["mAP"])


def test_deferred_nan_loss_is_never_saved(manifest, tmp_path):
    with pytest.raises(UserError, match=r"NaN or infinite at step [23]\. .*step_000000000"):
        train_single(tmp_path, manifest, *GPU, "SOLVER.BASE_LR", 1e30)


@two_gpus
def test_branches_are_distributed_over_the_gpus(python_module, manifest, tmp_path):
    settings = build_tiny_overrides(tmp_path, manifest, *GPU, "MODEL.GMBFF.DIMS", [16, 32])
    printed = run_python(
        "-m", python_module, "train", "--config-file", "gmbff_custom.yml", "--json", *settings
    )
    log = RunDirectory(tmp_path).log.read_text()
    assert len(json.loads(printed)["rows"]) == 4 and log.count(" took ") == 2
    assert "on cuda:0, cuda:1" in log


@two_gpus
def test_ddp_trains_on_two_gpus(python_module, manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = [*SINGLE, *GPU, "DATASETS.VAL_FRACTION", 0.3, "SOLVER.KEEP_BEST", True]
    start = [
        "-m",
        python_module,
        "train",
        "--config-file",
        "gmbff_custom.yml",
        "--json",
        "--num-gpus",
        2,
    ]
    rows = json.loads(run_python(*start, *build_tiny_overrides(tmp_path, manifest, *settings)))[
        "rows"
    ]
    assert rows[-1]["mAP"] == pytest.approx(evaluate(tmp_path, data=manifest)["mAP"], abs=0.5)


@pytest.mark.real_gpu
def test_cpu_run_allocates_nothing_on_the_gpu(manifest, tmp_path):
    expected = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    train_single(tmp_path, manifest, "MODEL.DEVICE", "cpu", "TEST.EVAL_PERIOD", 1)
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == expected


@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_no_step_waits_for_the_gpu(recipe, precision, manifest, tmp_path):
    with start_trainer(recipe, tmp_path, manifest, *GPU, "MODEL.PRECISION", precision) as trainer:
        run_steps(trainer, 2)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_steps(trainer, 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(get_losses(trainer)) == 4


def test_resident_batches_equal_those_of_the_workers(manifest, tmp_path, monkeypatch):
    with start_trainer("strong", tmp_path, manifest, *GPU) as trainer:
        loader = trainer.data_loader
    assert loader.is_resident
    actual = next(iter(loader))["images"]
    trainer.context.data.resident_images.release()
    monkeypatch.setattr(image_cache, "MAX_MEMORY_FRACTION", 0)
    assert not loader.is_resident and next(iter(loader))["images"].equal(actual)


@pytest.mark.parametrize("recipe", ["joint branches", "strong"])
@pytest.mark.real_gpu
def test_cuda_graphs_give_the_eager_losses(recipe, manifest, tmp_path, announcements):
    losses = []
    for should_compile in (True, False):
        settings = [*GPU, "MODEL.PRECISION", "float32", "MODEL.COMPILE", should_compile]
        with start_trainer(recipe, tmp_path, manifest, *settings) as trainer:
            run_steps(trainer, 6)
        losses.append(get_losses(trainer))
    assert "without compilation" not in "".join(announcements)
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


@pytest.mark.real_gpu
def test_compiled_branches_train_in_turn_with_frozen_steps_and_validation(
    manifest, tmp_path, announcements
):
    settings = ["MODEL.GMBFF.DIMS", [16, 32], "MODEL.COMPILE", True, "MODEL.PRECISION", "float16"]
    settings += ["MODEL.FREEZE_LAYERS", ["backbone"], "SOLVER.FREEZE_ITERS", 4]
    settings += ["SOLVER.MAX_EPOCH", 3, "TEST.EVAL_PERIOD", 1]
    assert len(train_tiny_run("gmbff_custom.yml", tmp_path, manifest, *GPU, *settings).rows) == 4
    assert "without compilation" not in "".join(announcements)


@pytest.mark.real_gpu
def test_training_continues_when_the_activations_do_not_fit(manifest, tmp_path, announcements):
    settings = ["MODEL.BACKBONE.NAME", "build_resnet_backbone", "MODEL.BACKBONE.DEPTH", "50x"]
    settings += ["MODEL.BACKBONE.FEAT_DIM", 2048, "INPUT.SIZE_TRAIN", [256, 256]]
    settings += ["SOLVER.IMS_PER_BATCH", 32, "CUDNN_BENCHMARK", False]
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 1.3 * 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with start_trainer("branch", tmp_path, manifest, *GPU, *settings) as trainer:
            run_steps(trainer, 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "activations go to host memory" in "".join(announcements)
    assert len(get_losses(trainer)) == 2
