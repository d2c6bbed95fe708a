"""Validation during training: the evaluation schedule, best-weight selection and early stopping."""

import json
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastvehicle import FusionEvaluator, UserError, VehicleTrainer, evaluate, load_model
from fastvehicle.modeling.weights import read_checkpoint, read_tensors
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from tests.support import load_single_config, train_single, train_tiny_run

from fastreid.engine import DefaultTrainer
from fastreid.engine.hooks import CallbackHook

VAL = ["DATASETS.VAL_FRACTION", 0.3]


def read_metric_values(directory, key):
    lines = map(json.loads, RunDirectory(directory).metrics.read_text().splitlines())
    return [line[key] for line in lines if key in line]


def test_train_validates_periodically_and_tests_once(manifest, tmp_path):
    train_single(tmp_path, manifest, *VAL, "TEST.EVAL_PERIOD", 1, "SOLVER.MAX_EPOCH", 3)
    log = RunDirectory(tmp_path).log.read_text()
    assert len(read_metric_values(tmp_path, "val/mAP")) == 3 and not read_metric_values(
        tmp_path, "mAP"
    )
    assert log.count("Manifest test") == 1 and log.count("Manifest validation, epoch") == 3


def test_run_without_test_set_scores_validation(manifest, tmp_path):
    (row,) = train_single(tmp_path, manifest, *VAL, "DATASETS.TESTS", []).rows
    assert row.on == "val" and row["mAP"] == pytest.approx(evaluate(tmp_path, on="val")["mAP"])


@pytest.fixture
def train_with_scores(monkeypatch):
    """A function that trains with fixed validation `scores`, and returns each epoch's weights."""

    def train(cfg, scores, stop_step=None, resume=False):
        trainer = VehicleTrainer(cfg)
        weights = {}

        def get_fixed_score(*_, on):
            epoch = trainer.iter // trainer.iters_per_epoch
            state = trainer.model.state_dict()
            weights[epoch] = {name: tensor.clone() for name, tensor in state.items()}
            return {"mAP": scores[epoch - 1], "metric": 0.0}

        def interrupt_training(_):
            if trainer.iter + 1 == stop_step:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(FusionEvaluator, "score", get_fixed_score)
        trainer.register_hooks([CallbackHook(after_step=interrupt_training)])
        trainer.resume_or_load(resume)
        trainer.train(evaluate=False)
        return weights

    return train


def has_final_weights(directory, expected):
    actual = read_tensors(RunDirectory(directory).weights)
    return all(tensor.equal(expected[name]) for name, tensor in actual.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "scores", "last_epoch", "best_epoch"),
    [
        (["SOLVER.KEEP_BEST", True], [1, 5, 2, 5, 3], 5, 2),
        (["SOLVER.KEEP_BEST", True], [1, 2, 3, 4, 5], 5, 5),
        (["SOLVER.PATIENCE", 2], [1, 5, 2, 3, 9], 4, 2),
        (["SOLVER.PATIENCE", 1, "TEST.EVAL_PERIOD", 2], [9, 5, 9, 3, 9], 4, 2),
        (["TEST.EVAL_PERIOD", 1], [1, 5, 2, 5, 3], 5, 5),
    ],
)
def test_validation_hook_selects_final_weights(
    setting, scores, last_epoch, best_epoch, train_with_scores, manifest, tmp_path
):
    weights = train_with_scores(
        load_single_config(tmp_path, manifest, *VAL, "SOLVER.MAX_EPOCH", 5, *setting), scores
    )
    assert max(weights) == last_epoch and has_final_weights(tmp_path, weights[best_epoch])
    assert [file.name for file in tmp_path.glob("*.pth")] == ["model_final.pth"]


@pytest.mark.slow
@pytest.mark.parametrize("stop_step", [6, 8, 12, 16])
def test_validation_hook_preserves_best_epoch_and_early_stop_after_resume(
    stop_step, train_with_scores, manifest, tmp_path
):
    overrides = [*VAL, "SOLVER.MAX_EPOCH", 5, "SOLVER.PATIENCE", 2]
    scores = [1, 5, 2, 3, 9]
    reference_cfg = load_single_config(tmp_path / "reference", manifest, *overrides)
    expected_weights = train_with_scores(reference_cfg, scores)
    cfg = load_single_config(tmp_path / "interrupted", manifest, *overrides)
    with pytest.raises(KeyboardInterrupt):
        train_with_scores(cfg, scores, stop_step)
    assert max(train_with_scores(cfg, scores, resume=True)) == 4
    assert has_final_weights(tmp_path / "interrupted", expected_weights[2])


def test_validation_hook_keep_best_requires_validation_split(manifest, tmp_path):
    with pytest.raises(UserError, match="VAL_FRACTION"):
        train_single(tmp_path, manifest, "SOLVER.KEEP_BEST", True)


def test_keep_best_marks_validation_hashes_as_tuned(manifest, tmp_path):
    train_single(tmp_path, manifest, *VAL, "SOLVER.KEEP_BEST", True)
    assert load_model(tmp_path).card.seen.tuned


def test_checkpoint_period_retains_epoch_checkpoints(manifest, tmp_path):
    train_single(tmp_path, manifest, "SOLVER.MAX_EPOCH", 5, "SOLVER.CHECKPOINT_PERIOD", 2)
    file_names = sorted(file.name for file in tmp_path.glob("*.pth"))
    assert file_names == ["model_0001.pth", "model_0003.pth", "model_final.pth"]
    assert read_checkpoint(tmp_path / file_names[1])["epoch"] == 3


def test_train_logs_environment_and_epoch_summaries(gmbff_run):
    run_log, branch_log = (
        RunDirectory(directory).log.read_text()
        for directory in (gmbff_run, gmbff_run / "branch_16")
    )
    for fragment in (
        "Command: ",
        "fastvehicle 0.",
        "Manifest train: 48 images, 16 identities, 3 cameras",
    ):
        assert fragment in run_log and fragment in branch_log
    assert "branch_32 took" in run_log and "Final, Manifest test, MFM: " in run_log
    assert branch_log.count("total_loss") == branch_log.count("  lr ") == 4


def test_record_results_writes_scores_and_correlation_to_tensorboard(manifest, tmp_path):
    results = train_tiny_run("gmbff_custom.yml", tmp_path, manifest, "MODEL.GMBFF.DIMS", [16, 32])
    events = EventAccumulator(str(tmp_path)).Reload()
    for row in results.rows:
        (event,) = events.Scalars(f"final/Manifest/test/{row.model}/mAP")
        assert event.value == pytest.approx(row["mAP"])
    (event,) = events.Scalars("final/Manifest/rank_correlation/overall")
    assert event.value == pytest.approx(results.correlation["Manifest"].mean("overall"))


@pytest.mark.slow
def test_finalize_model_learns_fusion_weights_with_keep_best(manifest, tmp_path):
    overrides = [*VAL, "SOLVER.KEEP_BEST", True, "TEST.FUSION.METHOD", "learned"]
    results = train_tiny_run(
        "gmbff_custom.yml", tmp_path, manifest, *overrides, "MODEL.GMBFF.DIMS", [16, 32]
    )
    assert results.rows[-1].weights == RunDirectory(tmp_path).read_spec().fusion.weights


@pytest.mark.slow
def test_validation_excludes_member_trained_on_val_identities(gmbff_run, manifest, tmp_path):
    overrides = [*VAL, "SOLVER.KEEP_BEST", True, "TEST.FUSION.MEMBERS", [str(gmbff_run)]]
    (row,) = train_single(tmp_path, manifest, *overrides).validation.rows
    assert read_metric_values(tmp_path, "val/mAP") == [pytest.approx(row["mAP"])]


def test_check_validation_excluded_rejects_custom_loader(manifest, tmp_path):
    class CustomTrainer(VehicleTrainer):
        build_train_loader = DefaultTrainer.build_train_loader

    with pytest.raises(UserError, match="trains on the validation images"):
        CustomTrainer(load_single_config(tmp_path, manifest, *VAL))


@pytest.mark.slow
def test_vehicle_trainer_matches_train_command_results(manifest, tmp_path):
    overrides = [*VAL, "SOLVER.KEEP_BEST", True, "TEST.PCA.DIM", 8]
    scores = VehicleTrainer(load_single_config(tmp_path / "script", manifest, *overrides)).train()
    row = train_single(tmp_path / "command", manifest, *overrides).rows[-1]
    saved = Results.load(RunDirectory(tmp_path / "script").results).split_validation().rows[-1]
    assert (scores["mAP"], saved.digest, saved.split) == (row["mAP"], row.digest, row.split)


def test_run_rejects_missing_tracks_before_training(manifest, tmp_path):
    with pytest.raises(UserError, match="names no tracks"):
        train_single(tmp_path, manifest, "TEST.TRACKS", "mean")
    assert not RunDirectory(tmp_path).has_weights
