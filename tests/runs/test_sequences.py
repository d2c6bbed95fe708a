"""Random sequences of operations on runs, checked against a record of their expected state."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fastvehicle import UserError, evaluate, load_features, load_model, open_index
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.loader.build import TrainDataset
from fastvehicle.workflows.export import export
from tests.support import SINGLE, draw_vehicles, train_tiny_run

PROBE = [render_vehicle(999, 1, 0)]
MODEL_OVERRIDES = st.sampled_from(
    [[*SINGLE, "TEST.PCA.DIM", 8], ["MODEL.GMBFF.DIMS", [8, 16]], SINGLE]
)
OTHER_SETTINGS = st.sampled_from(
    [["TEST.PCA.DIM", 4], ["INPUT.SIZE_TEST", [40, 40]], ["TEST.FUSION.METHOD", "mean"], []]
)
# The file that the run is killed just before writing.
KILL_POINTS = st.sampled_from(
    [None, "compression.npz", "model.json", None, "model_final.pth", "results.json", None]
)
INDEXES = st.integers(0, 9)
# Fragments of the errors that an edited dataset or a killed run may legitimately raise.
ALLOWED_ERRORS = (
    "other images or labels",
    "Every vehicle",
    "--resume",
    "no test images",
    "identit",
)


class Killed(BaseException):
    """No `except` of the package catches this, and no file is replaced after it."""


@dataclass
class ExpectedRun:
    """The expected state of a run.

    `data` is set if it trains on other images than the common ones. `features` are of PROBE, from
    when it first loaded.
    """

    directory: Path
    settings: list
    trained: set = field(default_factory=set)
    data: Path | None = None
    is_finalized: bool = False
    features: np.ndarray | None = None


def is_allowed_error(error):
    return any(fragment in str(error) for fragment in ALLOWED_ERRORS)


class Runs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.path_count = 100
        # A subdirectory's name ends with its vehicle's number, also after it is renamed.
        self.image_directory = draw_vehicles(self.root / "photos", range(20))
        self.runs = []
        self.exports = []
        self.indexes = []

    def teardown(self):
        shutil.rmtree(self.root)

    def make_path(self):
        self.path_count += 1
        return self.root / str(self.path_count)

    def pick_run(self, number, finished=False):
        runs = [run for run in self.runs if run.features is not None or not finished]
        return runs[number % len(runs)]

    def launch_training(self, run, *overrides, kill_before=None, **flags):
        """Train, recording each vehicle that is trained on. Returns whether it completed."""
        rename = os.replace
        load_pixels = TrainDataset.load_pixels

        def rename_or_kill(source, target):
            if Path(target).name == kill_before:
                raise Killed
            rename(source, target)
            run.is_finalized |= Path(target) == run.directory / "model.json"

        def record_and_load(images, rows, seed):
            if not flags.get("eval_only") and run.features is None:
                run.trained |= {Path(images.img_items[row][0]).parent.name[-3:] for row in rows}
            return load_pixels(images, rows, seed)

        with (
            patch("os.replace", rename_or_kill),
            patch.object(TrainDataset, "load_pixels", record_and_load),
        ):
            try:
                train_tiny_run(
                    "gmbff_custom.yml",
                    run.directory,
                    run.data or self.image_directory,
                    *run.settings,
                    *overrides,
                    **flags,
                )
            except Killed:
                return False
            except UserError as error:
                assert is_allowed_error(error), error
                return False
        return True

    @initialize(model_overrides=MODEL_OVERRIDES, kill_before=KILL_POINTS)
    def train_first(self, model_overrides, kill_before):
        self.train_new(model_overrides, kill_before)

    @precondition(lambda self: len(self.runs) < 3)
    @rule(model_overrides=MODEL_OVERRIDES, kill_before=KILL_POINTS)
    def train_new(self, model_overrides, kill_before):
        self.runs.append(ExpectedRun(self.make_path(), [*model_overrides, "SEED", len(self.runs)]))
        self.launch_training(self.runs[-1], kill_before=kill_before)

    @rule(number=INDEXES, overrides=OTHER_SETTINGS, kill_before=KILL_POINTS)
    def resume(self, number, overrides, kill_before):
        run = self.pick_run(number)
        if self.launch_training(run, *overrides, kill_before=kill_before, resume=True):
            load_model(run.directory)

    @rule(number=INDEXES, overrides=OTHER_SETTINGS, other=INDEXES)
    def eval_only(self, number, overrides, other):
        run = self.pick_run(number)
        source = self.pick_run(other)
        weights = ["MODEL.WEIGHTS", source.directory, "OUTPUT_DIR", run.directory]
        if list(run.directory.rglob("*.pth")):  # Else it would be a results directory, not a run.
            self.launch_training(source, *overrides, *weights, eval_only=True)

    @precondition(lambda self: len(self.runs) < 4)
    @rule(number=INDEXES)
    def copy(self, number):
        run = self.pick_run(number)
        if run.directory.exists():
            directory = shutil.copytree(run.directory, self.make_path())
            self.runs.append(replace(run, directory=directory, trained=set(run.trained)))

    @rule(number=INDEXES)
    def move(self, number):
        run = self.pick_run(number)
        if run.directory.exists():
            run.directory = run.directory.rename(self.make_path())

    def has_finished_run(self):
        return any(run.features is not None for run in self.runs)

    @precondition(lambda self: self.has_finished_run() and len(self.runs) < 4)
    @rule(number=INDEXES, uses_other_data=st.sampled_from([True, False]), kill_before=KILL_POINTS)
    def fine_tune(self, number, uses_other_data, kill_before):
        parent = self.pick_run(number, finished=True)
        # A copy, because the parent may move.
        initial_weights = shutil.copytree(parent.directory, self.make_path())
        overrides = [*parent.settings, "MODEL.WEIGHTS", initial_weights]
        data = draw_vehicles(self.make_path(), range(500, 520)) if uses_other_data else None
        self.runs.append(ExpectedRun(self.make_path(), overrides, set(parent.trained), data))
        self.launch_training(self.runs[-1], kill_before=kill_before)

    @precondition(lambda self: self.has_finished_run() and not self.exports)
    @rule(number=INDEXES)
    def export_run(self, number):
        run = self.pick_run(number, finished=True)
        directory = self.make_path()
        export(run.directory, directory)
        self.exports.append(replace(run, directory=directory))

    @precondition(lambda self: self.has_finished_run() and not self.indexes)
    @rule(number=INDEXES)
    def build_index(self, number):
        run = self.pick_run(number, finished=True)
        directory = self.make_path()
        open_index(directory, run.directory).add(min(self.image_directory.iterdir()))
        self.indexes.append((directory, run))

    @rule(edit=st.sampled_from(["add", "rename", "remove", "copy"]), number=INDEXES)
    def edit_dataset(self, edit, number):
        vehicle = sorted(self.image_directory.iterdir())[number]
        if edit == "add":
            draw_vehicles(self.image_directory, [int(self.make_path().name)])
        elif edit == "rename":
            vehicle.rename(vehicle.with_name(f"z{vehicle.name}"))
        elif edit == "remove":
            shutil.rmtree(vehicle)
        else:
            self.image_directory = shutil.copytree(self.image_directory, self.make_path())

    @invariant()
    def check_models_and_scores_are_unchanged(self):
        for run in self.runs:
            try:
                model = load_model(run.directory)
            except UserError:
                assert not run.is_finalized and not (run.directory / "results.json").exists()
                continue
            assert run.is_finalized
            if run.features is None:
                run.features = model.embed(PROBE)
            np.testing.assert_array_equal(model.embed(PROBE), run.features)
            self.check_scored_vehicles_are_untrained(model, run.trained)
            saved = run.directory / "features_Manifest.npz"
            if saved.exists():
                self.check_saved_features(model, run, load_features(saved))

    def check_saved_features(self, model, run, saved):
        files = [Path(saved.root, path) for path in saved.gallery.paths]
        if all(file.exists() for file in files):
            features = saved.gallery.features
            np.testing.assert_allclose(
                model.embed(files), features, atol=0.02 * abs(features).max()
            )
        with suppress(FileNotFoundError):
            headline = json.loads((run.directory / "results.json").read_text())["rows"][-1]
            assert headline["digest"] == model.card.digest
            assert headline["mAP"] == pytest.approx(evaluate(run.directory)["mAP"])

    def check_scored_vehicles_are_untrained(self, model, trained):
        try:
            (member,) = evaluate(model, data=self.image_directory).members
        except UserError as error:
            assert is_allowed_error(error), error
        else:
            assert not {label[-3:] for label in member.gallery.labels} & trained

    @invariant()
    def check_saved_features_are_untrained(self):
        for run in self.runs:
            for file in [
                *run.directory.glob("features_*"),
                *run.directory.glob("earlier/*/features_*"),
            ]:
                assert (
                    not {label[-3:] for label in load_features(file).gallery.labels} & run.trained
                )

    @invariant()
    def check_exports_and_indexes(self):
        for exported in self.exports:
            self.check_scored_vehicles_are_untrained(
                load_model(exported.directory), exported.trained
            )
        for directory, run in self.indexes:
            assert len(open_index(directory, run.directory).search(PROBE)[0]) == 2


# Shrinking would train for hours.
Runs.TestCase.settings = settings(
    max_examples=int(os.environ.get("RUN_SEQUENCES", 6)),
    stateful_step_count=14,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
TestRuns = pytest.mark.slow(Runs.TestCase)
