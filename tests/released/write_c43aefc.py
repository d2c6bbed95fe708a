"""Write c43aefc.tar.xz: one example of everything that commit c43aefc stores, and its answers.

Run it only with that commit on PYTHONPATH. Large weight tensors repeat a short pattern and stay
frozen, so that the archive compresses to a size that can be committed.
"""

import json
import os
import runpy
import shutil
import signal
import tarfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch

import fastvehicle
from fastvehicle.cli.main import main
from fastvehicle.data.footage import synthetic_footage
from fastvehicle.data.synthetic import photograph
from fastvehicle.engine.trainer import NetworkTrainer

SOURCE_DIRECTORY = Path(__file__).absolute().parent
WORK_DIRECTORY = Path("/tmp/c43aefc")

COMMON = """INPUT.SIZE_TRAIN [32,32] INPUT.SIZE_TEST [32,32] INPUT.CROP.SIZE [32,32] MODEL.DEVICE cpu
MODEL.BACKBONE.PRETRAIN False MODEL.PRECISION float32 SOLVER.MAX_EPOCH 2 SOLVER.IMS_PER_BATCH 8
DATASETS.MANIFEST cars.csv"""
TCBR = f"{COMMON} MODEL.BACKBONE.NAME build_tcbr_backbone MODEL.BACKBONE.FEAT_DIM 100"
SINGLE = f"gmbff_custom.yml {TCBR} MODEL.META_ARCHITECTURE Baseline MODEL.HEADS.EMBEDDING_DIM 8"
UNLABELLED = f"{SINGLE} MODEL.META_ARCHITECTURE Unlabelled DATASETS.MANIFEST unlabelled.csv"
FROZEN = "MODEL.FREEZE_LAYERS [backbone] SOLVER.FREEZE_ITERS 99"
FINISHED_RUNS = {
    "single": SINGLE,
    "gmbff": f"gmbff_custom.yml {TCBR} MODEL.GMBFF.DIMS [8,16] TEST.PCA.DIM 8 "
    "DATASETS.VAL_FRACTION 0.25 TEST.FLIP.ENABLED True",
    "attrdc": f"attrdc_custom.yml {TCBR} MODEL.HEADS.EMBEDDING_DIM 2",
    "timm": f"strong_custom.yml {COMMON} MODEL.BACKBONE.TIMM test_vit.r160_in1k "
    "MODEL.BACKBONE.FEAT_DIM 64 TEST.PCA.DIM 16 TEST.PCA.VIEWS 2",
    "unlabelled": UNLABELLED,
    "custom": f"{SINGLE} MODEL.HEADS.NAME ScaledHead MODEL.HEADS.INPUT_SCALE 0.5 "
    "MODEL.LOSSES.NAME [CrossEntropyLoss,OffsetLoss]",
}
UNFINISHED_RUNS = {
    "unfinished": f"{SINGLE} {FROZEN}",
    "unfinished_unlabelled": f"{UNLABELLED} {FROZEN}",
}
STOCK_MODEL = "stock/config.yml:stock/weights.pth"
STOCK_CONFIG = """MODEL:
  BACKBONE: {NAME: build_tcbr_backbone, FEAT_DIM: 100}
  HEADS: {WITH_BNNECK: True}
INPUT: {SIZE_TEST: [32, 32]}
"""
INDEXES = {"track_index": "gmbff", "export_index": "export", "stock_index": STOCK_MODEL}


def run_command(line):
    """Run a fastvehicle command and return its stdout."""
    with redirect_stdout(StringIO()) as stdout:
        main(line.split())
    return stdout.getvalue()


def fill_with_pattern(model, freeze):
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.numel() > 2000:
            pattern = torch.randn(31) / parameter[0].numel() ** 0.5
            values = pattern[torch.arange(parameter.numel()) % len(pattern)]
            parameter.data.copy_(values.view(parameter.shape))
            if freeze:
                parameter.requires_grad = False
    return model


def write_images():
    labelled = ["path,id,camera,split,color,type"]
    unlabelled = ["path,camera"]
    tracked = ["path,id,camera,track,time"]
    for number in range(24):
        identity = f"v{number:02d}"
        Path("photos", identity).mkdir(parents=True)
        split = "train" if number < 16 else "test"
        for camera in (1, 2):
            path = f"photos/{identity}/{camera}.png"
            photograph(number, camera, 0).reduce(4).save(path)
            attributes = f"{'ab'[number % 2]},{'xyz'[number % 3]}"
            labelled.append(f"{path},{identity},{camera},{split},{attributes}")
            unlabelled.append(f"{path},{camera}")
            if split == "test":
                timestamp = f"2024-05-01T08:{number}:0{camera}Z"
                tracked.append(f"{path},{identity},{camera},t{number},{timestamp}")
    Path("cars.csv").write_text("\n".join(labelled))
    Path("unlabelled.csv").write_text("\n".join(unlabelled))
    Path("tracked.csv").write_text("\n".join(tracked))


def write_runs():
    build_model = NetworkTrainer.build_model
    run_step = NetworkTrainer.run_step

    def interrupt_after_three_steps(trainer):
        run_step(trainer)
        if trainer.iter == 2:
            signal.raise_signal(signal.SIGINT)

    def train(name, arguments, freeze):
        NetworkTrainer.build_model = classmethod(
            lambda _, cfg: fill_with_pattern(build_model(cfg), freeze)
        )
        code = "--import my_code.py" if name == "custom" else ""
        run_command(f"train {code} --config-file {arguments} OUTPUT_DIR {name}")

    NetworkTrainer.run_step = interrupt_after_three_steps
    for name, arguments in UNFINISHED_RUNS.items():
        train(name, arguments, freeze=False)
    NetworkTrainer.run_step = run_step
    for name in UNFINISHED_RUNS:
        shutil.copytree(name, f"resumed/{name}")
        run_command(f"train --config-file {name}/config.yaml --resume OUTPUT_DIR resumed/{name}")
    for name, arguments in FINISHED_RUNS.items():
        train(name, arguments, freeze=True)


def write_stock_model():
    from fastreid.modeling import build_model

    Path("stock").mkdir()
    Path("stock/config.yml").write_text(STOCK_CONFIG)
    cfg = fastvehicle.get_cfg()
    cfg.merge_from_file("stock/config.yml")
    cfg.MODEL.DEVICE = "cpu"
    model = fill_with_pattern(build_model(cfg), freeze=True)
    torch.save({"model": model.state_dict()}, "stock/weights.pth")


def write_indexes():
    for name, model in INDEXES.items():
        index = fastvehicle.open_index(name, fastvehicle.load_model(model, precision="float32"))
        index.add("tracked.csv" if name == "track_index" else ["photos/v20", "photos/v21"])
        index.calibrate("tracked.csv", 0.4)


def write_crops():
    synthetic_footage("footage", vehicles=6)
    for camera in ("north", "south"):
        video = f"footage/{camera}.mp4"
        tracks = f"footage/{camera}.txt"
        fastvehicle.crops(video, tracks, camera, "crops", start="2024-05-01T08:00Z", per_track=2)
    fastvehicle.link("export", "crops/manifest.csv", "linked.csv")
    Path("footage/south.mp4").unlink()


def anonymize_entry(entry):
    entry.uname = ""
    entry.gname = ""
    return entry


def write_archive():
    # TensorBoard's file names and the logs describe the machine.
    with tarfile.open(SOURCE_DIRECTORY / "c43aefc.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(Path().rglob("*")):
            is_log = path.name.startswith("events.") or path.name == "log.txt"
            is_generated = path.name == "report.html" or path.suffix == ".pyc"
            if path.is_file() and not is_log and not is_generated:
                archive.add(path, filter=anonymize_entry)


if __name__ == "__main__":
    WORK_DIRECTORY.mkdir()
    os.chdir(WORK_DIRECTORY)
    shutil.copy(SOURCE_DIRECTORY / "custom_components.py", "my_code.py")
    write_images()
    write_runs()
    write_stock_model()
    run_command("embed gmbff cars.csv -o features.npz")
    run_command("export single -o export")
    write_indexes()
    write_crops()
    queries = runpy.run_path(str(SOURCE_DIRECTORY / "queries.py"))
    Path("answers.json").write_text(json.dumps(queries["collect_answers"]()))
    shutil.rmtree("resumed")
    shutil.rmtree("detached")
    write_archive()
    shutil.rmtree(WORK_DIRECTORY)
