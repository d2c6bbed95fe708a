import csv
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from fastvehicle import UserError, VehicleTrainer, load_model
from fastvehicle.clustering.pseudo_labels import assign_pseudo_labels
from fastvehicle.config.loading import load_config
from fastvehicle.data.dataset import ImageTable
from fastvehicle.modeling.weights import read_tensors
from fastvehicle.runs.directory import RunDirectory
from tests.support import build_tiny_overrides, train_tiny_run

from fastreid.engine.hooks import CallbackHook

CONFIG = "unlabelled_custom.yml"


def generate_tracklets(vehicle_count, tracklets_per_vehicle, seed=0, noise=0.5):
    """Return features, histograms, identities and cameras. Each of two cameras has a large bias."""
    generator = np.random.default_rng(seed)
    ground_truth = np.repeat(np.arange(vehicle_count), tracklets_per_vehicle)
    cameras = np.arange(len(ground_truth)) % 2
    features, histograms = [
        generator.normal(size=(vehicle_count, width))[ground_truth]
        + 2 * generator.normal(size=(2, width))[cameras]
        + noise * generator.normal(size=(len(ground_truth), width))
        for width in (48, 24)
    ]
    return features, histograms, ground_truth, [f"cam{camera}" for camera in cameras]


def make_image_table(cameras, **columns):
    return ImageTable.from_paths(
        [f"{index}.jpg" for index in range(len(cameras))], cameras=cameras, **columns
    )


def test_assign_pseudo_labels_pairs_tracklets_across_cameras():
    features, histograms, ground_truth, cameras = generate_tracklets(60, 2)
    pseudo_labels = assign_pseudo_labels(features, histograms, make_image_table(cameras), 0)
    assert (
        adjusted_rand_score(ground_truth, pseudo_labels.codes)
        == pseudo_labels.mutual_fraction
        == pseudo_labels.clustered_fraction
        == 1
    )


def test_assign_pseudo_labels_finds_pure_clusters_of_many_tracklets():
    features, histograms, ground_truth, cameras = generate_tracklets(25, 20)
    codes = assign_pseudo_labels(features, histograms, make_image_table(cameras), 0).codes
    assert len(set(zip(codes, ground_truth))) == len(set(codes)) < 2 * 25


def test_assign_pseudo_labels_leaves_unmatched_single_camera_tracks_unclustered():
    features, histograms, ground_truth, _ = generate_tracklets(80, 2, noise=1)
    images = make_image_table([""] * 80, tracks=list(map(str, ground_truth[::2])))
    assert not assign_pseudo_labels(features[::2], histograms[::2], images, 0).clustered_fraction


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([(30, 4), (12, 24)]), st.integers(1, 2))
def test_assign_pseudo_labels_respects_tracks_identities_and_times(seed, shape, camera_count):
    features, histograms, _, _ = generate_tracklets(*shape, seed)
    generator = np.random.default_rng(seed)
    count = len(features)
    tracks = np.arange(count) // 2
    cameras = tracks % camera_count
    start_times = generator.integers(15, size=count)[tracks]
    identities = np.where(generator.random(count) < 0.3, generator.integers(5, size=count), -1)[
        tracks
    ]
    columns = {"tracks": tracks, "times": start_times + np.arange(count) % 2}
    columns = {name: list(map(str, values)) for name, values in columns.items()}
    ids = ["" if number < 0 else str(number) for number in identities]
    images = make_image_table(list(map(str, cameras)), labels=ids, **columns)
    codes = assign_pseudo_labels(features, histograms, images, 0).codes

    is_same_cluster = codes[:, None] == codes
    is_labeled_pair = np.outer(identities >= 0, identities >= 0)
    assert is_same_cluster[tracks[:, None] == tracks].all()
    assert (is_same_cluster == (identities[:, None] == identities))[is_labeled_pair].all()
    overlap = (cameras[:, None] == cameras) & (abs(start_times[:, None] - start_times) <= 1)
    is_unconstrained = ~np.isin(codes, codes[identities >= 0])
    assert not (is_same_cluster & overlap & (tracks[:, None] != tracks))[is_unconstrained].any()


@pytest.fixture
def unlabeled_manifest(manifest, tmp_path):
    """A manifest of the synthetic images with only the path and camera columns."""
    rows = csv.DictReader(manifest.read_text().splitlines())
    lines = [f"{manifest.parent / row['path']},{row['camera']}" for row in rows]
    (tmp_path / "bare.csv").write_text("\n".join(["path,camera", *lines]))
    return tmp_path / "bare.csv"


def test_unlabelled_recipe_trains_on_all_images_and_logs_statistics(unlabeled_manifest, tmp_path):
    assert not train_tiny_run(
        CONFIG, tmp_path / "run", unlabeled_manifest, "SOLVER.MAX_EPOCH", 2
    ).rows
    log = RunDirectory(tmp_path / "run").log.read_text()
    assert "train: 93 images, 0 identities" in log and "Before epoch 2: " in log
    assert load_model(tmp_path / "run").card.seen.trained


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 10])
def test_resume_after_interrupt_gives_identical_weights(step, unlabeled_manifest, tmp_path):
    uninterrupted_cfg, interrupted_cfg = (
        load_config(
            CONFIG, build_tiny_overrides(tmp_path / name, unlabeled_manifest, "SOLVER.MAX_EPOCH", 2)
        )
        for name in "ab"
    )
    VehicleTrainer(uninterrupted_cfg).train()

    def interrupt(trainer):
        if trainer.iter == step:
            signal.raise_signal(signal.SIGINT)

    trainer = VehicleTrainer(interrupted_cfg)
    trainer.register_hooks([CallbackHook(after_step=interrupt)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer = VehicleTrainer(interrupted_cfg)
    trainer.resume_or_load()
    trainer.train()
    expected, actual = (read_tensors(RunDirectory(tmp_path / name).weights) for name in "ab")
    assert all(expected[name].equal(actual[name]) for name in expected)


@pytest.mark.slow
def test_unlabelled_recipe_loads_weights_of_supervised_run(manifest, unlabeled_manifest, tmp_path):
    train_tiny_run("strong_custom.yml", tmp_path / "first", manifest, "DATASETS.TESTS", [])
    overrides = ["MODEL.WEIGHTS", tmp_path / "first", "SOLVER.BASE_LR", 0]
    train_tiny_run(CONFIG, tmp_path / "second", unlabeled_manifest, *overrides)
    before, after = (
        read_tensors(RunDirectory(tmp_path / name).weights) for name in ("first", "second")
    )
    assert before["backbone.0.0.weight"].equal(after["backbone.0.0.weight"])


def test_unlabelled_recipe_rejects_small_training_set(unlabeled_manifest, tmp_path):
    unlabeled_manifest.write_text("\n".join(unlabeled_manifest.read_text().splitlines()[:31]))
    with pytest.raises(UserError, match=r"has 30 images, but .* requires at least 40"):
        train_tiny_run(CONFIG, tmp_path / "run", unlabeled_manifest)
