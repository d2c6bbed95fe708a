"""User-defined components, and fast-reid's scripts on fastvehicle runs."""

import re
import runpy
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

import fastvehicle
from fastvehicle import UserError
from fastvehicle.compat.internals import get_registry_entries
from fastvehicle.config import defaults
from fastvehicle.config.compatibility import (
    compute_code_digest,
    compute_recipe_digest,
    record_probe,
)
from fastvehicle.modeling.registry import SAMPLER_REGISTRY
from fastvehicle.modeling.weights import read_tensors
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils import plugins
from fastvehicle.utils.image import read_image
from tests.support import (
    SINGLE,
    build_tiny_overrides,
    read_file_contents,
    run_python,
    train_single,
    train_tiny_run,
)

from fastreid.config import get_cfg
from fastreid.engine import DefaultPredictor, DefaultTrainer, default_setup
from fastreid.utils.checkpoint import Checkpointer

MANUAL = (Path(__file__).parents[2] / "docs" / "own-code.md").read_text()
COMPONENT_SOURCE = re.search(r"```python\n(# my_parts.py\n.*?)```", MANUAL, re.DOTALL)[1]
CUSTOM_OVERRIDES = ["MODEL.HEADS.NAME", "UpperHead", "MODEL.HEADS.UPPER_SHARE", 0.6]
CUSTOM_OVERRIDES += ["MODEL.LOSSES.NAME", ["CrossEntropyLoss", "CentreLoss"]]


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory, manifest):
    directory = tmp_path_factory.mktemp("custom")
    (directory / "my_parts.py").write_text(COMPONENT_SOURCE)
    overrides = build_tiny_overrides(
        directory / "run",
        manifest,
        *SINGLE,
        *CUSTOM_OVERRIDES,
        "--import",
        directory / "my_parts.py",
    )
    run_python("-m", "fastvehicle", "train", "--config-file", "gmbff_custom.yml", *overrides)
    return directory / "run"


@pytest.mark.slow
def test_custom_loss_is_trained_and_logged(custom_run):
    assert "loss_CentreLoss" in RunDirectory(custom_run).log.read_text()
    assert read_tensors(RunDirectory(custom_run).weights)["own_losses.CentreLoss.centres"].any()


def test_load_model_names_required_code_without_importing_it(custom_run):
    with pytest.raises(UserError, match=r"my_parts\.py.*--import"):
        fastvehicle.load_model(custom_run)
    assert "my_parts" not in sys.modules


def load_run_with_code(code, run, directory):
    (directory / "my_parts.py").write_text(code)
    script = """import sys; sys.path.append(sys.argv[1]); import my_parts, fastvehicle
try:
    print(fastvehicle.load_model(sys.argv[2]).card.name)
except fastvehicle.UserError as error:
    print(error)"""
    return run_python("-c", script, directory, run)


@pytest.mark.slow
def test_check_probe_rejects_edit_that_changes_features(custom_run, tmp_path):
    edited = COMPONENT_SOURCE.replace("maps[:, :, :rows]", "maps[:, :, -rows:]")
    assert "its own code has changed" in load_run_with_code(edited, custom_run, tmp_path)


@pytest.mark.slow
def test_check_probe_accepts_edit_that_preserves_features(custom_run, tmp_path):
    assert (
        load_run_with_code(COMPONENT_SOURCE.replace("0.01 *", "50 *"), custom_run, tmp_path)
        == "run\n"
    )


def test_record_probe_skips_nondeterministic_network(gmbff_run, tmp_path):
    network = fastvehicle.load_model(gmbff_run / "branch_16")
    network.pipeline.model.register_forward_hook(lambda _, __, outputs: torch.rand_like(outputs))
    record_probe(RunDirectory(tmp_path), network)
    assert not RunDirectory(tmp_path).probe.exists()


LOSS_SOURCE = (
    "SCALE = 1\ndef half(x):\n    return SCALE * x / 2\ndef loss(x):\n    return half(x)\n"
)


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("half(x)\n", "half( x )  # A comment.\ndef other():\n    pass\n", True),
        ("half(x)\n", "half(-x)\n", False),
        ("/ 2", "/ 3", False),
        ("SCALE = 1", "SCALE = 2", False),
    ],
)
def test_compute_code_digest_covers_component_and_dependencies(
    old, new, is_equal, tmp_path, monkeypatch
):
    digests = []
    for name, text in (("first", LOSS_SOURCE), ("second", LOSS_SOURCE.replace(old, new))):
        file = tmp_path / f"{name}.py"
        file.write_text(text)
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        vars(module).update(runpy.run_path(str(file), run_name=name))
        digests.append(compute_code_digest([module.loss]))
    assert (digests[0] == digests[1]) is is_equal


def test_compute_recipe_digest_depends_on_code_digest(custom_run):
    training = RunDirectory(custom_run).training
    cfg = fastvehicle.get_cfg()
    assert training.code_digest
    assert compute_recipe_digest(training, cfg) != compute_recipe_digest(
        replace(training, code_digest="other"), cfg
    )


@pytest.mark.slow
def test_load_model_imports_installed_plugin(custom_run, tmp_path, monkeypatch):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fastvehicle.plugins]\nmine = my_parts\n")
    code = "import sys; sys.path += sys.argv[1:3]; import fastvehicle\n"
    code += "print(fastvehicle.load_model(sys.argv[3]).card.name)"
    assert run_python("-c", code, tmp_path, custom_run.parent, custom_run) == "run\n"


def test_evaluate_does_not_require_unused_plugin(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_key_adders", {})

    def add_keys(cfg):
        cfg.MODEL.CUSTOM = 3

    def get_import_source(component):
        return "plugin" if component is add_keys else ""

    monkeypatch.setattr(defaults, "get_import_source", get_import_source)
    fastvehicle.register_config(add_keys)

    (row,) = train_single(tmp_path, manifest).rows
    defaults._key_adders.clear()
    assert fastvehicle.evaluate(tmp_path, data=manifest)["mAP"] == pytest.approx(row["mAP"])


def test_build_train_loader_restarts_finite_sampler_each_epoch(manifest, tmp_path, monkeypatch):
    def shuffle_rows(items, batch_size, num_instances, seed):
        return np.random.permutation(len(items))[:20]

    monkeypatch.setitem(get_registry_entries(SAMPLER_REGISTRY), "CustomSampler", shuffle_rows)
    cfg = fastvehicle.get_cfg()
    cfg.merge_from_list(["DATASETS.NAMES", ["Manifest"], "DATASETS.MANIFEST", str(manifest)])
    cfg.merge_from_list(["DATALOADER.SAMPLER_TRAIN", "CustomSampler", "SOLVER.IMS_PER_BATCH", 16])
    batches = fastvehicle.VehicleTrainer.build_train_loader(cfg).batches
    first = [rows for (_, rows), _ in zip(batches, range(6))]
    batches.start = 4
    assert first[0] != first[3] and next(iter(batches)) == (4, first[4])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent.py", "no such Python file"), ("absent", "No module named"), ("json.py", "Rename it")],
)
def test_load_plugins_error_names_cause(name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("json.py").touch()
    with pytest.raises(UserError, match=cause):
        plugins.load_plugins([name])


def load_fastreid_config(run, weights):
    cfg = get_cfg()
    cfg.merge_from_file(str(RunDirectory(run).config))
    cfg.merge_from_list(["MODEL.WEIGHTS", str(weights)])
    return cfg


@pytest.fixture(scope="module")
def compressed_run(tmp_path_factory, manifest):
    directory = tmp_path_factory.mktemp("runs") / "compressed"
    overrides = ["MODEL.GMBFF.DIMS", [16, 32], "TEST.PCA.DIM", 8, "MODEL.PRECISION", "float32"]
    return directory, train_tiny_run("gmbff_custom.yml", directory, manifest, *overrides).rows[-1]


@pytest.mark.slow
@pytest.mark.parametrize("subdirectory", [".", "branch_16"])
def test_default_predictor_matches_run_features(subdirectory, compressed_run, manifest):
    directory = compressed_run[0] / subdirectory
    file = next(manifest.parent.glob("images/*"))
    model = fastvehicle.load_model(directory)
    pixels = torch.tensor(model.card.preprocess(read_image(file))).permute(2, 0, 1)[None].float()
    weights = directory if subdirectory == "." else RunDirectory(directory).weights
    predictor = DefaultPredictor(load_fastreid_config(directory, weights))
    actual = torch.nn.functional.normalize(predictor(pixels))
    expected = torch.nn.functional.normalize(torch.tensor(model.embed(file)))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_default_trainer_test_matches_run_score_and_preserves_config(compressed_run):
    directory, row = compressed_run
    cfg = load_fastreid_config(directory, directory)
    before = RunDirectory(directory).config.read_bytes()
    default_setup(cfg, Namespace(eval_only=True))
    model = DefaultTrainer.build_model(cfg)
    Checkpointer(model).load(cfg.MODEL.WEIGHTS)
    assert DefaultTrainer.test(cfg, model)["mAP"] == pytest.approx(row["mAP"], abs=0.01)
    assert RunDirectory(directory).config.read_bytes() == before


def test_save_checkpoint_rejects_native_run_directory(gmbff_run):
    directory = gmbff_run / "branch_16"
    before = read_file_contents(directory)
    with pytest.raises(UserError, match="Set another OUTPUT_DIR"):
        Checkpointer(torch.nn.Linear(1, 1), str(directory)).save("model_final")
    assert read_file_contents(directory) == before


def test_load_checkpoint_rejects_branch_weights_for_ensemble(gmbff_run):
    with pytest.raises(UserError, match="No tensor of"):
        DefaultPredictor(
            load_fastreid_config(gmbff_run, gmbff_run / "branch_16" / "model_final.pth")
        )


def train_student(directory, manifest, teacher, *overrides):
    student = ["MODEL.META_ARCHITECTURE", "Distiller", "KD.MODEL_CONFIG", [str(teacher)]]
    return train_single(directory, manifest, *student, *overrides)


def test_distiller_student_loads_without_teacher(gmbff_run, manifest, tmp_path):
    teacher = tmp_path / "teacher"
    teacher.symlink_to(gmbff_run)
    (row,) = train_student(tmp_path / "run", manifest, teacher).rows
    teacher.unlink()
    assert "loss_jsdiv" in RunDirectory(tmp_path / "run").log.read_text()
    assert fastvehicle.evaluate(tmp_path / "run", data=manifest)["mAP"] == pytest.approx(row["mAP"])


def test_distiller_rejects_test_images_that_trained_teacher(gmbff_run, manifest, tmp_path):
    swapped = (
        manifest.read_text()
        .replace(",train", ",x")
        .replace(",test", ",train")
        .replace(",x", ",test")
    )
    file = tmp_path / "swapped.csv"
    file.write_text(swapped.replace("images/", f"{manifest.parent}/images/"))
    with pytest.raises(UserError, match="is trained on images"):
        train_student(tmp_path / "run", file, gmbff_run)
