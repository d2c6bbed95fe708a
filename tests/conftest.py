import itertools
import json
import os
import shutil
import tarfile
from pathlib import Path

# One thread for each of pytest's processes. Tests of threaded code ask for more.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "")
)

import pytest
from hypothesis import HealthCheck, settings

from fastvehicle.cli.main import main
from fastvehicle.data.synthetic import generate_dataset, render_vehicle
from fastvehicle.ranking.feature_io import save_features
from tests import layouts
from tests.support import FASTREID_CONFIG, make_feature_set, train_tiny_run

# Hypothesis's wall-clock checks would fail on a loaded machine.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FASTVEHICLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("synthetic"), train=16, test=15, cameras=3)


@pytest.fixture(scope="session")
def benchmarks(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets") / "2024_c001 [копия]"
    layouts.write_veri(root / "VeRi")
    layouts.write_vehicleid(root / "VehicleID_V1.0")
    layouts.write_veriwild(root / "VERI-Wild", new_release=True)
    layouts.write_cityflow(root / "AIC21_Track2_ReID", new_release=True)
    return root


@pytest.fixture(scope="session")
def gmbff_run(tmp_path_factory, manifest):
    """A finished two-branch run. Tests must not modify it, nor `attrdc_run`."""
    run_directory = tmp_path_factory.mktemp("runs") / "gmbff"
    overrides = ["MODEL.GMBFF.DIMS", [16, 32], "SOLVER.MAX_EPOCH", 4]
    train_tiny_run("gmbff_custom.yml", run_directory, manifest, *overrides)
    return run_directory


@pytest.fixture(scope="session")
def attrdc_run(tmp_path_factory, manifest):
    run_directory = tmp_path_factory.mktemp("runs") / "attrdc"
    train_tiny_run("attrdc_custom.yml", run_directory, manifest, "DATASETS.VAL_FRACTION", 0.3)
    return run_directory


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Change to a directory with the files of release 0.1.0. Returns that release's results."""
    with tarfile.open(Path(__file__).parent / "released" / "format1.tar.xz") as archive:
        for entry in archive:
            content = archive.extractfile(entry).read()
            if entry.name.endswith((".csv", ".yaml")):
                content = content.replace(b"/tmp/format1", bytes(tmp_path))
            (tmp_path / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / entry.name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "answers.json").read_text())


@pytest.fixture
def cli(capsys):
    """Run a command. Returns its stdout, or with `fails` its one-line error message."""

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert bool(status) == fails, stderr
        if fails and stderr:
            assert stderr.splitlines()[-1].startswith("error: ") and "Traceback" not in stderr
            return stderr.splitlines()[-1]
        return stdout

    return run_command


@pytest.fixture
def workspace(manifest, benchmarks, tmp_path, monkeypatch):
    """The files that the manual and the docstrings assume."""
    monkeypatch.chdir(tmp_path)
    Path("datasets").mkdir()
    Path("datasets/veri").symlink_to(benchmarks / "VeRi")
    Path("images").symlink_to(manifest.parent / "images")
    _, *rows = manifest.read_text().splitlines()
    for _, identity, camera, *_ in (row.split(",") for row in rows):
        Path("photos", identity).mkdir(parents=True, exist_ok=True)
        render_vehicle(int(identity[1:]), int(camera[3:]), 1).save(
            f"photos/{identity}/{camera}.jpg"
        )
    shutil.copy("photos/v0001/cam1.jpg", "car.jpg")
    shutil.copy(manifest, "cars.csv")
    Path("new").mkdir()
    for number, camera in itertools.product(range(100, 140), (1, 2)):
        render_vehicle(number, camera, 0).save(f"new/{number}_{camera}.jpg")
    manifest_rows = [
        f"{path},{path.stem.replace('_', ',')}" for path in sorted(Path("new").iterdir())
    ]
    Path("validation.csv").write_text("\n".join(["path,id,camera", *manifest_rows]))
    shutil.copy("validation.csv", "new_cameras.csv")
    Path("more.csv").write_text("dataset,model,mAP\nVeRi,mine,80\n")
    Path("stock.yml").write_text(FASTREID_CONFIG)
    for seed, name in enumerate("ab"):
        save_features(make_feature_set(seed), f"{name}.npz")


@pytest.fixture
def announcements(monkeypatch):
    """The lines that the training step shows and logs."""
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(f"fastvehicle.utils.logging.training_logger.{level}", lines.append)
    return lines
