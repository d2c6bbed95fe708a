"""VehicleTrainer: determinism, interruption, resuming and fine-tuning."""

import errno
import os
import shutil
import signal

import numpy as np
import pytest

from fastvehicle import UserError, VehicleTrainer, evaluate
from fastvehicle.engine.loader import build
from fastvehicle.engine.loader.samplers import SAMPLERS
from fastvehicle.modeling.weights import read_checkpoint, read_tensors
from fastvehicle.runs.directory import RunDirectory
from tests.support import load_single_config, run_python

from fastreid.engine.hooks import CallbackHook


def run_trainer(cfg, resume=False, action_step=None, action=None):
    def run_action(trainer):
        if trainer.iter == action_step:
            action(trainer)

    trainer = VehicleTrainer(cfg)
    trainer.resume_or_load(resume)
    trainer.register_hooks([CallbackHook(after_step=run_action)])
    trainer.train(evaluate=False)
    return trainer


def has_same_weights(first_directory, second_directory):
    first = read_tensors(first_directory / "model_final.pth")
    second = read_tensors(second_directory / "model_final.pth")
    return all(first[name].equal(second[name]) for name in first)


def send_sigint(_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_train_reduces_loss_and_retains_only_final_weights(manifest, tmp_path):
    overrides = [
        "SOLVER.MAX_EPOCH",
        8,
        "SOLVER.BASE_LR",
        0.002,
        "TEST.EVAL_PERIOD",
        4,
        "SOLVER.CHECKPOINT_SECONDS",
        0,
    ]
    trainer = VehicleTrainer(load_single_config(tmp_path, manifest, *overrides))
    checkpoint_counts = []

    def count_checkpoints(_):
        checkpoint_counts.append(len(RunDirectory(tmp_path).checkpoints))

    trainer.register_hooks([CallbackHook(after_epoch=count_checkpoints)])
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    assert trainer.train()["mAP"] == pytest.approx(evaluate(tmp_path, data=manifest)["mAP"])
    assert not any(old.equal(new) for old, new in zip(before, trainer.model.parameters()))
    losses = [value for value, _ in trainer.storage.history("total_loss").values()]
    assert np.mean(losses[-6:]) < 0.8 * np.mean(losses[:6])
    assert max(checkpoint_counts) == 2 and [file.name for file in tmp_path.glob("*.pth")] == [
        "model_final.pth"
    ]
    assert (tmp_path / "metrics.json").read_text().count('"rank_correlation/overall"') == 1


def test_train_depends_on_seed_but_not_worker_count(manifest, tmp_path, monkeypatch):
    run_trainer(load_single_config(tmp_path / "a", manifest))
    run_trainer(load_single_config(tmp_path / "other", manifest, "SEED", 1))
    monkeypatch.setattr(build, "get_worker_count", lambda *_: 2)
    run_trainer(load_single_config(tmp_path / "b", manifest))
    assert has_same_weights(tmp_path / "a", tmp_path / "b")
    assert not has_same_weights(tmp_path / "a", tmp_path / "other")


DC = ["MODEL.META_ARCHITECTURE", "DCReid", "MODEL.HEADS.NAME", "DCHead"]
FROZEN = [
    "MODEL.FREEZE_LAYERS",
    ["backbone"],
    "SOLVER.FREEZE_ITERS",
    9,
    "TEST.EVAL_PERIOD",
    1,
    "SOLVER.WARMUP_ITERS",
    8,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "overrides"),
    [
        (2, FROZEN),
        (10, FROZEN),
        (5, DC),
        (7, DC),
        *((7, ["DATALOADER.SAMPLER_TRAIN", sampler]) for sampler in SAMPLERS[::2]),
    ],
)
def test_resume_after_sigint_gives_same_weights(step, overrides, manifest, tmp_path):
    interrupted_cfg, reference_cfg = (
        load_single_config(tmp_path / name, manifest, "SOLVER.MAX_EPOCH", 4, *overrides)
        for name in ("a", "b")
    )
    with pytest.raises(KeyboardInterrupt, match=f"model_step_{step + 1:09d}.pth.*--resume"):
        run_trainer(interrupted_cfg, action_step=step, action=send_sigint)
    assert run_trainer(interrupted_cfg, resume=True).start_iter == step + 1
    run_trainer(reference_cfg)
    assert has_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_resume_after_random_kills_gives_same_weights():
    assert "4 kills" in run_python("tools/kill_test.py", "--kills", 4)


def test_evaluation_keeps_backbone_frozen(manifest, tmp_path):
    trainer = run_trainer(
        load_single_config(
            tmp_path, manifest, *FROZEN, "SOLVER.FREEZE_ITERS", 99, "SOLVER.MAX_EPOCH", 2
        )
    )
    assert not trainer.model.backbone[0][1].running_mean.any()


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_resume_after_unreadable_image_gives_same_weights(
    worker_count, manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "get_worker_count", lambda *_: worker_count)
    shutil.copytree(manifest.parent, tmp_path / "data")
    image = tmp_path / "data" / "images" / "synthetic_0005_cam2.jpg"
    content = image.read_bytes()
    image.write_bytes(content[:700])
    cfg = load_single_config(tmp_path / "a", tmp_path / "data", "SOLVER.MAX_EPOCH", 3)
    with pytest.raises(UserError, match=r"^Cannot read the image .*0005_cam2\.jpg.*--resume"):
        run_trainer(cfg)
    image.write_bytes(content)
    run_trainer(cfg, resume=True)
    run_trainer(load_single_config(tmp_path / "b", manifest, "SOLVER.MAX_EPOCH", 3))
    assert has_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_resume_after_nan_loss_accepts_lower_learning_rate(manifest, tmp_path):
    with pytest.raises(UserError, match=r"NaN.*model_step_\d+\.pth"):
        run_trainer(load_single_config(tmp_path, manifest, "SOLVER.BASE_LR", 1e30))
    trainer = run_trainer(load_single_config(tmp_path, manifest), resume=True)
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 3e-4


def test_save_checkpoint_preserves_previous_checkpoint_if_disk_is_full(
    manifest, tmp_path, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cfg = load_single_config(tmp_path, manifest, "SOLVER.CHECKPOINT_SECONDS", 0)
    with pytest.raises(UserError, match=r"No space left.*model_step_000000003\.pth"):
        run_trainer(
            cfg, action_step=3, action=lambda _: monkeypatch.setattr(os, "fsync", raise_disk_full)
        )
    monkeypatch.undo()
    assert read_checkpoint(RunDirectory(tmp_path).checkpoints[-1])["iteration"] == 3
    assert not list(tmp_path.glob("*.partial"))
    assert run_trainer(cfg, resume=True).start_iter == 3


def test_resume_or_load_rejects_overwrite_and_incompatible_resume(manifest, tmp_path):
    run_trainer(load_single_config(tmp_path / "run", manifest))
    before = {file: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    shutil.copytree(manifest.parent, tmp_path / "data")
    (tmp_path / "data" / "manifest.csv").write_text(
        manifest.read_text().replace("v0001,", "v0002,")
    )
    for cfg, resume, cause in (
        (load_single_config(tmp_path / "run", manifest), False, "already holds a run"),
        (
            load_single_config(
                tmp_path / "run", manifest, "MODEL.HEADS.POOL_LAYER", "GlobalMaxPool"
            ),
            True,
            "POOL_LAYER was",
        ),
        (load_single_config(tmp_path / "run", tmp_path / "data"), True, "other images or labels"),
    ):
        with pytest.raises(UserError, match=cause):
            run_trainer(cfg, resume)
    assert before == {file: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    assert run_trainer(load_single_config(tmp_path / "run", manifest), resume=True).start_iter == 6


def test_resume_or_load_loads_all_weights_except_classifier(manifest, tmp_path):
    run_trainer(
        load_single_config(
            tmp_path / "a", manifest, "MODEL.HEADS.NUM_CLASSES", 99, "SOLVER.IMS_PER_BATCH", 24
        )
    )
    trainer = VehicleTrainer(
        load_single_config(
            tmp_path / "b", manifest, "MODEL.WEIGHTS", tmp_path / "a" / "model_final.pth"
        )
    )
    trainer.resume_or_load(resume=False)
    source = read_tensors(tmp_path / "a" / "model_final.pth")
    assert all(
        tensor.equal(source[name]) != ("classifier" in name)
        for name, tensor in trainer.model.state_dict().items()
    )
