"""Wrote format1.tar.xz: one of everything that release 0.1.0 stores, and that release's answers.

Run it only with commit b6c8df6 on PYTHONPATH. Convolutions repeat a short pattern and stay frozen,
which lets the archive compress to a size that can be committed.
"""

import json
import os
import shutil
import signal
import tarfile
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import torch

import fastvehicle
from fastvehicle.cli.main import main
from fastvehicle.data.synthetic import photograph
from fastvehicle.engine.trainer import VehicleTrainer

HOME, ARCHIVE = Path("/tmp/format1"), Path(__file__).absolute().with_name("format1.tar.xz")
TINY = """INPUT.SIZE_TRAIN [32,32] INPUT.SIZE_TEST [32,32] INPUT.CROP.SIZE [32,32] MODEL.DEVICE cpu
MODEL.BACKBONE.PRETRAIN False MODEL.BACKBONE.NAME build_tcbr_backbone MODEL.BACKBONE.FEAT_DIM 100
MODEL.PRECISION float32 SOLVER.MAX_EPOCH 2 SOLVER.IMS_PER_BATCH 8"""
SINGLE = "gmbff_custom.yml MODEL.META_ARCHITECTURE Baseline MODEL.HEADS.EMBEDDING_DIM 16"
RUNS = {
    "single": f"{SINGLE} DATASETS.MANIFEST photos",
    "fusion": "gmbff_custom.yml DATASETS.MANIFEST cars.csv MODEL.GMBFF.DIMS [16,32] TEST.PCA.DIM 8",
    "attrdc": "attrdc_custom.yml DATASETS.MANIFEST cars.csv MODEL.HEADS.EMBEDDING_DIM 2",
    "unfinished": f"{SINGLE} DATASETS.MANIFEST cars.csv MODEL.FREEZE_LAYERS [backbone] "
    "SOLVER.FREEZE_ITERS 99",
}


def command(line):
    with redirect_stdout(StringIO()) as printed:
        main(line.split())
    with suppress(ValueError):
        return json.loads(printed.getvalue())


def patterned(conv):
    pattern = torch.randn(101) / conv.weight[0].numel() ** 0.5
    conv.weight.data = pattern[torch.arange(conv.weight.numel()) % 101].view_as(conv.weight)
    conv.weight.requires_grad = not frozen
    if conv.bias is not None:
        conv.bias.data.zero_()


def stop_after_three_steps(trainer, step=VehicleTrainer.run_step):
    step(trainer)
    if trainer.iter == 2:
        signal.raise_signal(signal.SIGINT)


HOME.mkdir()
os.chdir(HOME)
rows = ["path,id,camera,split,color,type"]
for number in range(24):
    Path(f"photos/v{number:02d}").mkdir(parents=True)
    for camera in (1, 2):
        photograph(number, camera, 0).reduce(2).save(path := f"photos/v{number:02d}/{camera}.png")
        labels = ("train" if number < 16 else "test", "ab"[number % 2], "xyz"[number % 3])
        rows.append(",".join((path, f"v{number:02d}", str(camera), *labels)))
Path("cars.csv").write_text("\n".join(rows))

torch.nn.Conv2d.reset_parameters, whole_step = patterned, VehicleTrainer.run_step
for name, words in RUNS.items():
    frozen = name != "unfinished"
    VehicleTrainer.run_step = whole_step if frozen else stop_after_three_steps
    command(f"train --config-file {words} {TINY} OUTPUT_DIR {name}")
VehicleTrainer.run_step = whole_step
shutil.copytree("unfinished", "resumed")
command("train --config-file resumed/config.yaml --resume OUTPUT_DIR resumed")
command("embed fusion cars.csv -o features.npz")
command("export single -o export")
for name in ("fusion", "export"):
    gallery = fastvehicle.open_index(
        f"{name}_index", fastvehicle.load_model(name, precision="float32")
    )
    gallery.add("photos/v20")
    gallery.add("photos/v21")
export_threshold = gallery.calibrate("photos", 0.4)

images = ["photos/v20/1.png", "photos/v23/2.png"]
models = ("single", "fusion", "fusion/branch_16", "attrdc", "attrdc/dc", "export", "resumed")
answers = {
    "embeddings": {
        m: fastvehicle.load_model(m, precision="float32").embed(images).tolist() for m in models
    },
    "scores": {
        m: dict(fastvehicle.evaluate(m)) for m in ("single", "fusion", "attrdc", "features.npz")
    },
    "leaderboard": command("leaderboard single fusion attrdc --json")["rows"],
    "calibrated_on": export_threshold.identities,
    "searches": {
        name: [
            [[Path(m.path).relative_to(HOME).as_posix(), m.distance, m.accepted] for m in matches]
            for matches in fastvehicle.open_index(
                f"{name}_index", fastvehicle.load_model(name, precision="float32")
            ).search(images)
        ]
        for name in ("fusion", "export")
    },
}
Path("answers.json").write_text(json.dumps(answers))
shutil.rmtree("resumed")


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
    for path in sorted(Path().rglob("*")):  # TensorBoard's files are named after the machine.
        if path.is_file() and not path.name.startswith("events.") and path.suffix != ".html":
            archive.add(path, filter=anonymous)
shutil.rmtree(HOME)
