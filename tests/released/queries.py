"""Queries on the contents of c43aefc.tar.xz, run in the directory that it was extracted to.

write_c43aefc.py records their results under that commit and the tests repeat them, so apart from
`main` they use only documented names.
"""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import fastvehicle
from fastvehicle.cli.main import main

IMAGES = ["photos/v20/1.png", "photos/v23/2.png"]
RUNS = ["single", "gmbff", "attrdc", "timm"]
UNFINISHED_RUNS = ["unfinished", "unfinished_unlabelled"]
STOCK_MODEL = "stock/config.yml:stock/weights.pth"
MODELS = [*RUNS, "gmbff/branch_8", "attrdc/dc", "unlabelled", "export", STOCK_MODEL]
INDEXES = {"track_index": "gmbff", "export_index": "export", "stock_index": STOCK_MODEL}
NETWORKS = ["single", "gmbff/branch_8", "attrdc/attribute", "attrdc/dc", "timm", "unlabelled"]
JSON_COMMANDS = {
    "leaderboard": "leaderboard single gmbff attrdc timm --no-published",
    "fusion": "evaluate single timm --weights 1 2",
    "options": "evaluate features.npz --rerank --k1 4 --k2 2 --expand 2",
    "correlate": "correlate single gmbff timm",
    "select": "select single gmbff timm",
    "check": "check linked.csv",
    "search": "search export_index photos/v20/1.png --top 1 --model export",
    "crops": "crops footage/north.mp4 footage/north.txt --camera north -o crops --per-track 2 "
    "--start 2024-05-01T08:00Z",
}


def run_json_command(line):
    """Run a fastvehicle command with --json and return the parsed output."""
    with redirect_stdout(StringIO()) as stdout:
        main([*line.split(), "--json"])
    return json.loads(stdout.getvalue())


def load_float32(model):
    return fastvehicle.load_model(model, precision="float32")


def embed_images(model):
    return load_float32(model).embed(IMAGES).tolist()


def search_index(name):
    """Return the documented attributes of each match, with the path relative to photos/."""
    index = fastvehicle.open_index(name, load_float32(INDEXES[name]))
    attributes = ("identity", "camera", "color", "type", "distance", "accepted", "track", "time")
    rows = []
    for matches in index.search(IMAGES, 4, per_track=name == "track_index"):
        for match in matches:
            row = {attribute: getattr(match, attribute) for attribute in attributes}
            row["path"] = match.path.rpartition("/photos/")[2]
            rows.append(row)
    return rows


def compute_network_digest(network):
    """Hash a network again. Outside its run directory there is no stored digest to read."""
    directory = Path("detached", network)
    directory.mkdir(parents=True)
    shutil.copy(f"{network}/config.yaml", directory / "config.yml")
    shutil.copy(f"{network}/model_final.pth", directory / "weights.pth")
    return load_float32(f"{directory}/config.yml:{directory}/weights.pth").card.digest


def collect_answers():
    resumed = [f"resumed/{name}" for name in UNFINISHED_RUNS]
    return {
        "embeddings": {model: embed_images(model) for model in [*MODELS, "custom", *resumed]},
        "scores": {name: dict(fastvehicle.evaluate(name)) for name in [*RUNS, "features.npz"]},
        "searches": {name: search_index(name) for name in INDEXES},
        "commands": {name: run_json_command(line) for name, line in JSON_COMMANDS.items()},
        "model_digests": {model: load_float32(model).card.digest for model in MODELS},
        "network_digests": {network: compute_network_digest(network) for network in NETWORKS},
        "recipe_digests": {model: load_float32(model).card.recipe for model in [*RUNS, "custom"]},
    }
