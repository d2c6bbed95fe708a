"""Small test inputs, and slow reference implementations of the optimized code."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.ranking.features import FeatureSet, Split

# In seconds. Timeouts only detect hangs, so this leaves room for a heavily loaded machine.
HANG_TIMEOUT = 1800
requires_onnxruntime = pytest.mark.skipif(
    sys.version_info >= (3, 15) and find_spec("onnxruntime") is None,
    reason="onnxruntime has no build for this Python",
)

SMALL_INPUT = ["INPUT.SIZE_TRAIN", [32, 32], "INPUT.SIZE_TEST", [32, 32]]
SMALL_INPUT += ["INPUT.CROP.SIZE", [32, 32]]
QUICK = ["MODEL.BACKBONE.PRETRAIN", False, "MODEL.DEVICE", "cpu"]
QUICK += ["SOLVER.MAX_EPOCH", 1, "SOLVER.IMS_PER_BATCH", 8]
TCBR = ["MODEL.BACKBONE.NAME", "build_tcbr_backbone", "MODEL.BACKBONE.FEAT_DIM", 100]
TINY = [*SMALL_INPUT, *QUICK, *TCBR]
SINGLE = ["MODEL.META_ARCHITECTURE", "Baseline", "MODEL.HEADS.EMBEDDING_DIM", 16]

FASTREID_CONFIG = """
MODEL:
  FREEZE_LAYERS: [backbone]
  BACKBONE: {DEPTH: 18x, FEAT_DIM: 512, LAST_STRIDE: 2, NORM: syncBN, WITH_IBN: True}
  HEADS: {WITH_BNNECK: True, POOL_LAYER: GeneralizedMeanPoolingP, NORM: syncBN}
  LOSSES:
    NAME: ("CrossEntropyLoss", "TripletLoss",)
INPUT: {SIZE_TRAIN: [32, 32], SIZE_TEST: [32, 32], REA: {ENABLED: True}, AFFINE: {ENABLED: True}}
DATASETS:
  NAMES: ("VeRi",)
  TESTS: ("VeRi",)
DATALOADER: {SAMPLER_TRAIN: NaiveIdentitySampler, NUM_INSTANCE: 2}
SOLVER: {AMP: {ENABLED: True}, MAX_EPOCH: 2, IMS_PER_BATCH: 16, WARMUP_ITERS: 1, FREEZE_ITERS: 1}
"""

# Transforms of features that produce ties and near ties.
HARD_CASES = {
    "plain": lambda values: values,
    "repeated rows": lambda values: values[np.arange(len(values)) % 7],
    "collapsed": np.ones_like,
    "all zero": np.zeros_like,
    "some zero": lambda values: values * (np.arange(len(values)) % 3 > 0)[:, None],
    "nearly collapsed": lambda values: 1 + 1e-3 * values,
    "float16": lambda values: values.astype(np.float16),
    "far from the origin": lambda values: values + 3000,
    "float64 far away": lambda values: values.astype(np.float64) + 1e4,
    "two distant clusters": lambda values: (
        values + 300 * (np.arange(len(values)) % 2)[:, None].astype(np.float32)
    ),
    "an outlier": lambda values: (
        values * np.where(np.arange(len(values)) == 1, 1e6, 1)[:, None].astype(np.float32)
    ),
    "tiny values": lambda values: values * 1e-9,
}


def build_tiny_overrides(output_directory, manifest, *overrides):
    return [
        *TINY,
        "OUTPUT_DIR",
        str(output_directory),
        "DATASETS.MANIFEST",
        str(manifest),
        *overrides,
    ]


def train_tiny_run(config, output_directory, manifest, *overrides, **flags):
    from fastvehicle.workflows.train import run

    return run(config, build_tiny_overrides(output_directory, manifest, *overrides), **flags)


def train_single(output_directory, manifest, *overrides, **flags):
    """Train and score one small branch."""
    return train_tiny_run(
        "gmbff_custom.yml", output_directory, manifest, *SINGLE, *overrides, **flags
    )


def draw_vehicles(directory, numbers, name="v{:03d}".format):
    """Write a subdirectory per vehicle, with an image from each of two cameras."""
    for number in numbers:
        (directory / name(number)).mkdir(parents=True)
        for camera in (1, 2):
            render_vehicle(number, camera, 0).save(directory / name(number) / f"{camera}.png")
    return directory


def write_varied_images(directory, count, shape):
    """Write noise in several formats, at 0.1 to 3.5 times `shape`. Every third has EXIF rotation."""
    random = np.random.default_rng(0)
    formats = [("RGB", "jpg"), ("CMYK", "jpg"), ("L", "jpg"), ("RGBA", "png")]
    files = []
    for index in range(count):
        height, width = np.ceil(random.uniform(0.1, 3.5, 2) * shape).astype(int)
        mode, suffix = formats[index % len(formats)]
        exif = Image.Exif()
        exif[0x0112] = 1 if index % 3 else 6
        files.append(str(directory / f"{index}.{suffix}"))
        image = Image.fromarray(random.integers(0, 256, (height, width, 4), np.uint8))
        image.convert(mode).save(files[-1], exif=exif)
    return files


def build_resnet(depth, with_ibn=False):
    """Return fast-reid's ResNet with random weights, and norms that add a bias."""
    import torch

    import fastvehicle

    from fastreid.modeling.backbones import build_resnet_backbone

    cfg = fastvehicle.get_cfg()
    cfg.MODEL.BACKBONE.merge_from_list(["DEPTH", depth, "WITH_IBN", with_ibn, "LAST_STRIDE", 2])
    torch.manual_seed(0)
    resnet = build_resnet_backbone(cfg).eval()
    for layer in resnet.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(layer.bias, std=0.3)
            torch.nn.init.uniform_(layer.weight, 0.4, 0.8)
    return resnet


def read_file_contents(directory):
    """Return the bytes of every file below `directory`, by path."""
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def load_single_config(output_directory, manifest, *overrides):
    """Load the config of one small branch, for tests that call a trainer directly."""
    from fastvehicle.config.loading import load_config

    return load_config(
        "gmbff_custom.yml", build_tiny_overrides(output_directory, manifest, *SINGLE, *overrides)
    )


def run_python(*arguments, **options):
    """Run Python in a subprocess, assert that it succeeds, and return its stdout."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=HANG_TIMEOUT,
        **options,
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def make_feature_set(
    seed=0, queries=30, gallery=120, identities=12, dimension=16, noise=1.0, labels_seed=0, val=0
):
    """Return random features clustered by identity. Equal `labels_seed`s give the same images."""
    label_rng = np.random.default_rng(labels_seed)
    feature_rng = np.random.default_rng([seed, 1])
    centers = feature_rng.normal(size=(2 * identities, dimension))

    def make_split(role, count, first_id=0):
        ids = first_id + label_rng.integers(identities, size=count)
        cameras = label_rng.integers(3, size=count)
        values = centers[ids] + noise * feature_rng.normal(size=(count, dimension))
        paths = np.array([f"{role}/{index}.jpg" for index in range(count)])
        return Split(values.astype(np.float32), ids, cameras, paths)

    query_split = make_split("query", queries)
    gallery_split = make_split("gallery", gallery)
    val_split = make_split("val", val, identities) if val else None
    return FeatureSet(query_split, gallery_split, val_split, name=f"m{seed}", source=f"m{seed}.npz")


def map_member_features(member, function):
    """Return `member` with `function` applied to the feature matrix of each split."""
    splits = {
        role: split.with_features(function(split.features)) for role, split in member.splits.items()
    }
    return member.with_splits(splits)


def compute_reference_distances(query, gallery, metric):
    """Return the (query, gallery) matrix of cosine or squared Euclidean distances, in float64."""
    query = query.astype(np.float64)
    gallery = gallery.astype(np.float64)
    if metric == "euclidean":
        return np.array([((row - gallery) ** 2).sum(axis=1) for row in query])
    norm_products = np.outer(np.linalg.norm(query, axis=1), np.linalg.norm(gallery, axis=1))
    dot_products = np.array([(row * gallery).sum(axis=1) for row in query])
    return 1 - dot_products / np.maximum(norm_products, 1e-300)


def compute_member_distances(member, metric="cosine"):
    return compute_reference_distances(member.query.features, member.gallery.features, metric)


def iter_reference_rankings(matrix, member):
    """Yield each query's sorted gallery rows, without the ignored ones, and their match mask."""
    for row, label, camera in zip(matrix, member.query.labels, member.query.cameras):
        order = np.argsort(row, kind="stable")
        order = order[
            (member.gallery.labels[order] != label) | (member.gallery.cameras[order] != camera)
        ]
        yield order, member.gallery.labels[order] == label


def compute_reference_ranks(matrix, member):
    """Return the 1-based ranks of the true matches, for each query that has any."""
    rankings = iter_reference_rankings(matrix, member)
    return [np.flatnonzero(is_match) + 1 for _, is_match in rankings if is_match.any()]


def compute_reference_map(matrix, member):
    """Return the mAP in percent."""
    average_precisions = [
        np.mean(np.arange(1, len(ranks) + 1) / ranks)
        for ranks in compute_reference_ranks(matrix, member)
    ]
    return 100 * np.mean(average_precisions)
