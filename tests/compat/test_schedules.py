import math
import signal

import pytest

from fastvehicle import VehicleTrainer, get_cfg
from fastvehicle.engine.solver import resolve_max_epoch
from tests.support import load_single_config, run_python, train_single

from fastreid.engine import DefaultTrainer
from fastreid.engine.hooks import CallbackHook

BY_STEP = ["SOLVER.SCHED", "CosineSteps", "SOLVER.WARMUP_ITERS", 99, "SOLVER.MAX_EPOCH", 2]


@pytest.mark.parametrize(
    ("images", "epochs"),
    [(64, 45), (320, 22), (494, 15), (1000, 15), (10_000, 5), (50_000, 2), (10**6, 1)],
)
def test_resolve_max_epoch_depends_on_the_image_count(images, epochs):
    cfg = get_cfg()
    cfg.SOLVER.update(MAX_EPOCH=-1, IMS_PER_BATCH=32)
    resolve_max_epoch(cfg, images // 32)
    assert epochs == cfg.SOLVER.MAX_EPOCH


@pytest.mark.slow
def test_resume_accepts_a_finished_run_with_automatic_epochs(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("fastvehicle.engine.solver._MAX_AUTO_EPOCHS", 2)
    first, again = (
        train_single(tmp_path, manifest, "SOLVER.MAX_EPOCH", -1, resume=True) for _ in "ab"
    )
    assert first.rows[0].digest == again.rows[0].digest


def get_relative_rates(trainer):
    return [rate / 3e-4 for rate, _ in trainer.storage.history("lr").values()]


EXPECTED = [0.1, 0.4, 0.7, *(0.5 + 0.5 * math.cos(math.pi * step / 9) for step in range(9))]


def test_cosine_steps_warms_up_then_decays_at_every_step(manifest, tmp_path):
    (trainer := DefaultTrainer(load_single_config(tmp_path, manifest, *BY_STEP))).train()
    assert get_relative_rates(trainer) == pytest.approx(EXPECTED)


def test_cosine_steps_continues_after_resume(manifest, tmp_path):
    trainer = VehicleTrainer(cfg := load_single_config(tmp_path, manifest, *BY_STEP))
    stop = CallbackHook(after_step=lambda t: t.iter == 7 and signal.raise_signal(signal.SIGINT))
    trainer.register_hooks([stop])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    (trainer := VehicleTrainer(cfg)).resume_or_load()
    trainer.train(evaluate=False)
    assert get_relative_rates(trainer) == pytest.approx(EXPECTED[8:])


@pytest.mark.slow
def test_importing_the_trainer_does_not_import_faiss():
    code = "import sys; from fastvehicle.workflows import train; print('faiss' in sys.modules)"
    assert run_python("-c", code) == "False\n"
