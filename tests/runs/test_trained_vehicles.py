"""A vehicle that has a training image is never used for scoring or calibration."""

import csv
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from fastvehicle import (
    FusionEvaluator,
    UserError,
    VehicleTrainer,
    embed,
    evaluate,
    load_model,
    open_index,
)
from fastvehicle.data import leakage
from fastvehicle.data.manifest import load_manifest
from fastvehicle.workflows.export import export
from tests.support import draw_vehicles, load_single_config, train_single, train_tiny_run

from fastreid.engine import DefaultTrainer
from fastreid.evaluation import inference_on_dataset
from fastreid.utils.checkpoint import Checkpointer


def read_split_ids(run, name):
    rows = csv.DictReader((run / "split.csv").read_text().splitlines())
    return {row["id"] for row in rows if row["split"] == name}


def get_scored_ids(member, **options):
    return set(evaluate(member, **options).members[0].gallery.labels)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run trained on a directory of 40 vehicles, its export, and a run fine-tuned from it."""
    root = tmp_path_factory.mktemp("trained")
    train_single(root / "run", draw_vehicles(root / "photos", range(40)))
    export(root / "run", root / "export")
    shutil.copy(root / "run" / "model_final.pth", root / "moved.pth")
    other_images = draw_vehicles(root / "other", range(100, 120))
    train_single(root / "tuned", other_images, "MODEL.WEIGHTS", root / "moved.pth")
    return root


@pytest.fixture(params=["run", "export", "tuned", "run/config.yaml:{}/moved.pth"])
def model(request, root):
    return f"{root}/{request.param.format(root)}"


@pytest.fixture
def images(root, tmp_path):
    return shutil.copytree(root / "photos", tmp_path / "copy")


def write_manifest(images, **splits):
    rows = [
        f"{file},{name},{split}"
        for split, names in splits.items()
        for name in sorted(names)
        for file in sorted((images / name).iterdir())
    ]
    path = images.parent / "given.csv"
    path.write_text("\n".join(["path,id,split", *rows]))
    return path


@pytest.mark.slow
def test_evaluate_scores_all_untrained_vehicles_after_addition(model, root, images):
    draw_vehicles(images, [77])
    assert get_scored_ids(model, data=images) == read_split_ids(root / "run", "gallery") | {"v077"}


def test_evaluate_scores_same_vehicles_on_copy(root, images):
    assert dict(evaluate(root / "run", data=images)) == dict(evaluate(root / "run"))


def test_evaluate_recognizes_renamed_and_reencoded_training_images(root, tmp_path):
    for file in (root / "photos").glob("*/*"):
        directory = tmp_path / file.parent.name[::-1]
        directory.mkdir(exist_ok=True)
        Image.open(file).save(directory / f"x{file.stem}.bmp")
    assert get_scored_ids(root / "run", data=tmp_path) == {
        label[::-1] for label in read_split_ids(root / "run", "gallery")
    }


def test_evaluate_scores_new_vehicles_with_training_labels(root, tmp_path):
    images = draw_vehicles(tmp_path / "new", range(200, 240), lambda number: f"v{number - 200:03d}")
    trained = read_split_ids(root / "run", "train")
    assert get_scored_ids(root / "run", data=write_manifest(images, test=trained)) == trained


def test_evaluate_names_trained_vehicle_in_explicit_split(model, root, images):
    trained = min(read_split_ids(root / "run", "train"))
    manifest_path = write_manifest(images, test={trained, *read_split_ids(root / "run", "gallery")})
    with pytest.raises(UserError, match=f"given.csv.*{trained}"):
        evaluate(model, data=manifest_path)


def test_evaluate_rejects_new_images_of_trained_vehicle(root, images):
    trained = min(read_split_ids(root / "run", "train"))
    manifest_path = write_manifest(
        draw_vehicles(images, [77, 78]), train={trained}, test={"v077", "v078"}
    )
    manifest_path.write_text(manifest_path.read_text().replace(",v077,", f",{trained},"))
    with pytest.raises(UserError, match=trained):
        evaluate(root / "run", data=manifest_path)


def test_embed_saves_trained_vehicles_but_evaluate_rejects_them(root, images, tmp_path):
    embed(
        root / "run",
        write_manifest(images, test=read_split_ids(root / "run", "train")),
        tmp_path / "f.npz",
    )
    with pytest.raises(UserError, match=r"f\.npz is trained on"):
        evaluate(tmp_path / "f.npz")


def test_evaluate_reuses_split_of_saved_features(root, images, tmp_path):
    embed(root / "run", draw_vehicles(images, [77]), tmp_path / "f.npz")
    assert get_scored_ids(tmp_path / "f.npz", data=images) == read_split_ids(
        root / "run", "gallery"
    ) | {"v077"}


def test_evaluate_fusion_excludes_training_vehicles_of_every_member(root, images, tmp_path):
    train_single(tmp_path / "b", draw_vehicles(images, [77]))
    expected = read_split_ids(tmp_path / "b", "gallery") - read_split_ids(root / "run", "train")
    assert get_scored_ids([root / "run", tmp_path / "b"], data=images) == expected


def test_evaluate_rejects_data_with_only_trained_vehicles(root, images):
    for name in read_split_ids(root / "run", "gallery"):
        shutil.rmtree(images / name)
    with pytest.raises(UserError, match="Every vehicle"):
        evaluate(root / "run", data=images)


def test_regenerated_test_split_excludes_validation_vehicles(images, tmp_path):
    train_single(tmp_path / "run", images, "DATASETS.VAL_FRACTION", 0.25)
    (member,) = evaluate(tmp_path / "run", data=draw_vehicles(images, [77])).members
    assert set(member.val.labels) == read_split_ids(tmp_path / "run", "val")
    assert set(member.gallery.labels) == read_split_ids(tmp_path / "run", "gallery") | {"v077"}


def test_calibrate_excludes_trained_vehicles_of_copy(model, root, images, tmp_path):
    index = open_index(tmp_path / "index", model)
    index.add(images / "v000" / "1.png")
    assert index.calibrate(images, 0.3).identities == len(read_split_ids(root / "run", "gallery"))


@pytest.fixture(scope="module")
def keep_best_run(root):
    overrides = ["DATASETS.VAL_FRACTION", 0.4, "SOLVER.KEEP_BEST", True]
    train_single(root / "best", root / "photos", *overrides)
    return root / "best"


def test_calibrate_excludes_vehicles_used_by_keep_best(keep_best_run, images, tmp_path):
    index = open_index(tmp_path / "index", keep_best_run)
    index.add(images / "v000" / "1.png")
    assert index.calibrate(images, 0.3).identities == len(read_split_ids(keep_best_run, "gallery"))


def test_evaluate_on_val_finds_renamed_validation_vehicles(keep_best_run, images):
    for directory in list(images.iterdir()):
        directory.rename(images / f"car{directory.name[::-1]}")
    expected = {f"car{name[::-1]}" for name in read_split_ids(keep_best_run, "val")}
    assert get_scored_ids(keep_best_run, data=images, on="val") == expected


def test_calibrate_rejects_val_split_of_trained_vehicles(root, images, tmp_path):
    index = open_index(tmp_path / "index", root / "run")
    index.add(images / "v000" / "1.png")
    with pytest.raises(UserError, match="trained on"):
        index.calibrate(write_manifest(images, val=read_split_ids(root / "run", "train")), 0.3)


def test_fine_tuning_holds_out_only_untrained_vehicles(root, images, tmp_path):
    overrides = ["MODEL.WEIGHTS", root / "run", "DATASETS.VAL_FRACTION", 0.2]
    train_single(tmp_path / "b", draw_vehicles(images, range(70, 90)), *overrides)
    test_ids = read_split_ids(tmp_path / "b", "gallery")
    validation_ids = read_split_ids(tmp_path / "b", "val")
    assert (len(test_ids), len(validation_ids)) == (30, 6)
    assert not (test_ids | validation_ids) & read_split_ids(root / "run", "train")


def test_fine_tuned_run_resumes_with_same_split_without_initial_weights(root, images, tmp_path):
    first = train_single(tmp_path / "b", draw_vehicles(images, [77]), "MODEL.WEIGHTS", root / "run")
    resumed = train_single(tmp_path / "b", images, resume=True)
    assert resumed.rows[-1].split == first.rows[-1].split
    assert resumed.rows[-1]["mAP"] == first.rows[-1]["mAP"]


def test_run_rejects_image_in_both_explicit_splits(images, tmp_path):
    shutil.copy(images / "v000" / "1.png", images / "v039" / "1.png")
    names = sorted(directory.name for directory in images.iterdir())
    with pytest.raises(UserError, match="v039"):
        train_single(tmp_path / "run", write_manifest(images, train=names[:20], test=names[20:]))
    assert not (tmp_path / "run").exists()


def test_find_leaked_vehicles_ignores_overlap_of_official_split(images, monkeypatch):
    shutil.copy(images / "v000" / "1.png", images / "v039" / "1.png")
    dataset = replace(
        load_manifest(write_manifest(images, train=["v000"], test=["v038", "v039"])), name="VeRi"
    )
    monkeypatch.setattr(leakage, "is_official_split", lambda *_: True)
    training_hashes = leakage.TrainingImageHashes.from_files(
        [str(images / name / "1.png") for name in ("v000", "v038")], []
    )
    assert training_hashes.find_leaked_vehicles(dataset) == ["v038"]


@pytest.mark.parametrize("trainer", [VehicleTrainer, DefaultTrainer])
@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "TEST.FUSION.MEMBERS"])
def test_fusion_evaluator_rejects_trained_vehicles(key, trainer, root, images, gmbff_run, tmp_path):
    manifest_path = write_manifest(images, test=read_split_ids(root / "run", "train"))
    cfg = load_single_config(tmp_path, manifest_path, key, str(root / "run" / "model_final.pth"))
    loader, query_count = trainer.build_test_loader(cfg, "Manifest")
    network = load_model(gmbff_run / "branch_16").pipeline.model
    with pytest.raises(UserError, match="trained on"):
        inference_on_dataset(network, loader, FusionEvaluator(cfg, query_count))


def test_fastreid_checkpoint_inherits_training_hashes(root, images, tmp_path):
    network = load_model(root / "run").pipeline.model
    checkpointer = Checkpointer(network, str(tmp_path))
    checkpointer.load(str(root / "moved.pth"))
    checkpointer.save("stock")
    manifest_path = write_manifest(images, test=read_split_ids(root / "run", "train"))
    with pytest.raises(UserError, match="trained on"):
        evaluate(f"{root}/run/config.yaml:{tmp_path}/stock.pth", data=manifest_path)


@pytest.mark.slow
def test_evaluate_rejects_vehicles_used_to_fit_fusion_weights(images, tmp_path):
    overrides = [
        "MODEL.GMBFF.DIMS",
        [8, 16],
        "TEST.FUSION.METHOD",
        "learned",
        "DATASETS.VAL_FRACTION",
        0.25,
    ]
    train_tiny_run("gmbff_custom.yml", tmp_path / "run", images, *overrides)
    with pytest.raises(UserError, match="trained on"):
        evaluate(
            tmp_path / "run",
            data=write_manifest(images, test=read_split_ids(tmp_path / "run", "val")),
        )


@pytest.mark.slow
@pytest.mark.parametrize(("dimension", "adds_hashes"), [(0, False), (8, True)])
def test_zero_epoch_run_records_only_projection_images(dimension, adds_hashes, root, tmp_path):
    overrides = ["MODEL.WEIGHTS", root / "run", "SOLVER.MAX_EPOCH", 0, "TEST.PCA.DIM", dimension]
    train_single(tmp_path / "b", root / "other", *overrides)
    before, after = (load_model(run).card.seen.trained for run in (root / "run", tmp_path / "b"))
    assert (after != before) == adds_hashes


def test_val_fraction_rejects_data_without_untrained_vehicles(root, images, tmp_path):
    with pytest.raises(UserError, match="finds no vehicle that is new"):
        train_single(
            tmp_path / "b", images, "MODEL.WEIGHTS", root / "run", "DATASETS.VAL_FRACTION", 0.3
        )
