"""Export a model, and keep the export only if it agrees with PyTorch."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.checks import validate_test_split
from fastvehicle.data.dataset import Dataset
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.engine.model_factory import TIMM_PREFIX, load_model
from fastvehicle.engine.model_loading import resolve_model_name
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.evaluation.metrics import compute_attribute_scores
from fastvehicle.evaluation.scores import evaluate_features
from fastvehicle.inference.model import Model, Outputs, extract_features
from fastvehicle.inference.onnx_export import adapt_graph_to_tracker, quantize_graph, write_graph
from fastvehicle.inference.openvino_model import (
    GRAPH_FILE,
    TRACKERS,
    OpenVINOModel,
    import_export_library,
    write_export_metadata,
)
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import DatasetError, FileError, ScoringError, UserError, check_choice
from fastvehicle.utils.image import read_image
from fastvehicle.utils.io import OptionalPath, PathLike
from fastvehicle.utils.parallel import make_slices

from fastreid.config import CfgNode

MIN_COSINE = 0.999
MIN_INT8_COSINE = 0.9
COMPARISON_IMAGE_COUNT = 21
CALIBRATION_IMAGE_COUNT = 128


def export(
    model: PathLike,
    output: PathLike,
    data: OptionalPath = None,
    int8: bool = False,
    root: OptionalPath = None,
    *,
    tracker: str | None = None,
) -> dict[str, Any]:
    """Write a model as ONNX, and return the verification results. This is `fastvehicle export`.

    Args:
        model: A run directory, "timm:NAME", or "CONFIG.yml:WEIGHTS.pth".
        output: A new or empty directory.
        data: Images to compare and calibrate on. The default is the model's test set.
        int8: Quantize the backbone to eight bits.
        root: The directory that contains named datasets.
        tracker: Use the input format of "ultralytics", "boxmot" or "deepstream". The result's `config`
            then has the lines that make that tracker use the graph.

    Example:
        >>> export("logs/a", "exported", tracker="boxmot")["cosine"] > 0.999
        True
    """
    if int8:
        import_export_library("onnxruntime")
    for library in ("onnx", "onnxscript", "openvino"):
        import_export_library(library)
    output = Path(output)
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Choose a new or empty directory.")
    network = load_model(model, device="cpu", precision="float32")
    if not isinstance(network, TorchModel):
        raise UserError(f"{model} is an export already. Pass the run that it was exported from.")
    if tracker is not None:
        _check_tracker(tracker, network, int8)
    cfg = None
    if not str(model).startswith(TIMM_PREFIX):
        cfg = resolve_model_name(os.path.expanduser(model))[0]
    precision = "auto" if int8 or cfg is None else cfg.MODEL.PRECISION or "float32"
    card = replace(network.card, precision=precision)

    dataset = None
    if data:
        dataset = open_dataset(data, root)
    elif cfg:
        dataset = _open_test_dataset(cfg)
    if dataset:
        with suppress(ScoringError):  # Trained vehicles still serve for comparison and calibration.
            dataset = card.seen.exclude_trained_vehicles(dataset)
    if int8 and dataset is None:
        raise UserError(
            "`int8` (--int8) requires calibration images. Pass them as `data` (--data)."
        )
    images: list[Any] = [render_vehicle(index, 1, 0) for index in range(COMPARISON_IMAGE_COUNT)]
    if dataset:
        files = dataset.get_files(dataset.gallery or dataset.train)
        images = _sample_files(files, COMPARISON_IMAGE_COUNT)
    expected = network.describe(images)
    dimension = expected["features"].shape[1]
    compared_on = "real images" if dataset else "synthetic images"
    checks: dict[str, Any] = {"compared_on": compared_on, "int8": int8}
    if tracker:
        expected = {"features": expected["features"]}
        card = replace(card, classes={})
        checks["for"] = tracker
        checks["config"] = TRACKERS[tracker].format_config(
            output / GRAPH_FILE, card.preprocess.shape, dimension
        )

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".export-") as temporary_directory:
        staging_directory = Path(temporary_directory, output.name)
        staging_directory.mkdir()
        graph_path = staging_directory / GRAPH_FILE
        write_graph(network, graph_path)
        if tracker:
            adapt_graph_to_tracker(graph_path, TRACKERS[tracker], dimension)
        write_export_metadata(staging_directory, card, checks)
        checks["cosine"] = _verify_outputs(
            expected, OpenVINOModel(staging_directory, "float32"), images, MIN_COSINE
        )
        if int8 and dataset:
            quantize_graph(graph_path, _load_calibration_batches(network, dataset, tracker))
            write_export_metadata(staging_directory, card, checks)
            quantized = OpenVINOModel(staging_directory)
            checks["int8_cosine"] = _verify_outputs(expected, quantized, images, MIN_INT8_COSINE)
            if len(dataset.train):
                score_attributes = bool(cfg and get_recipe(cfg).learns_attributes) and not tracker
                checks.update(_compare_accuracy([network, quantized], dataset, score_attributes))
        write_export_metadata(staging_directory, card, checks)
        os.replace(staging_directory, output)
    return checks


def _check_tracker(tracker: str, network: TorchModel, int8: bool) -> None:
    check_choice("tracker", tracker, list(TRACKERS))
    if int8 and tracker == "deepstream":
        raise UserError("TensorRT cannot read the unsigned values of --int8. Export without it.")
    preprocess = network.card.preprocess
    if preprocess.size != preprocess.shape:
        raise UserError(
            f"{network.source} center-crops each image from {preprocess.size} to {preprocess.shape}, "
            f"but {tracker} passes the uncropped box. Set INPUT.SIZE_TEST to the network's input "
            "size, or for timm write timm:NAME@224."
        )


def _open_test_dataset(cfg: CfgNode) -> Dataset | None:
    """Return the first dataset of DATASETS.TESTS, or None if it or a gallery image is unavailable."""
    if not cfg.DATASETS.TESTS:
        return None
    with suppress(DatasetError, FileError):
        dataset = DataModule(cfg)[cfg.DATASETS.TESTS[0]]
        return dataset if all(map(os.path.isfile, dataset.get_files(dataset.gallery))) else None
    return None


def _sample_files(files: list[str], count: int) -> list[str]:
    return [files[row] for row in np.random.default_rng(0).permutation(len(files))[:count]]


def _load_calibration_batches(
    network: TorchModel, dataset: Dataset, tracker: str | None
) -> list[np.ndarray]:
    """Return graph inputs for quantization, from training images so that test images stay unused."""
    files = dataset.get_files(dataset.train or dataset.gallery)
    sampled_files = _sample_files(files, CALIBRATION_IMAGE_COUNT)
    inputs = np.stack([network.card.preprocess(read_image(file)) for file in sampled_files])
    if tracker:
        inputs = TRACKERS[tracker].normalize_pixels(inputs)
    return [inputs[rows] for rows in make_slices(len(inputs), 4)]


def _flatten_outputs(values: np.ndarray) -> ConcatenatedFeatures:
    return ConcatenatedFeatures.from_array(values.reshape(len(values), -1).copy())


def _verify_outputs(
    expected: Outputs, exported: Model, images: list[Any], min_cosine: float
) -> float:
    """Return the lowest cosine between `expected` and the export's outputs for `images`.

    Raises UserError if it is below `min_cosine`, or if the shapes or the norms differ.
    """
    actual = exported.describe(images)
    lowest_cosine = 1.0
    for name in expected:
        if actual[name].shape != expected[name].shape:
            raise UserError(
                f"The export's {name} have shape {actual[name].shape}, expected "
                f"{expected[name].shape}. Nothing was written."
            )
        reference = _flatten_outputs(expected[name])
        candidate = _flatten_outputs(actual[name])
        cosines = (reference.normalize().to_dense() * candidate.normalize().to_dense()).sum(axis=1)
        cosines = np.where(reference.lengths + candidate.lengths > 0, cosines, 1)
        lowest_cosine = min(lowest_cosine, float(cosines.min()))
        norm_tolerance = np.sqrt(2 - 2 * min_cosine)
        has_equal_norms = np.allclose(candidate.lengths, reference.lengths, rtol=norm_tolerance)
        if lowest_cosine < min_cosine or not has_equal_norms:
            raise UserError(
                f"The export's {name} differ from PyTorch's (cosine {lowest_cosine:.4f}; expected at "
                f"least {min_cosine}, with equal norms). Nothing was written."
            )
    return lowest_cosine


def _compare_accuracy(
    models: list[Model], dataset: Dataset, score_attributes: bool
) -> dict[str, Any]:
    """Score the float32 and the int8 model. Returns `{}` if `dataset` has no usable test split."""
    accuracy = {}
    scores: Mapping[str, Any]
    keys = ("mAP", "Rank-1", "color_accuracy", "type_accuracy")
    with suppress(ScoringError):
        validate_test_split(dataset, identities=not score_attributes)
        for precision, features in zip(("float32", "int8"), extract_features(models, dataset)):
            if score_attributes:
                scores = compute_attribute_scores(features).scores
            else:
                scores = evaluate_features(align_members([features]), ScoringOptions())
            accuracy[precision] = {key: scores[key] for key in keys if scores.get(key) is not None}
    return {"accuracy": accuracy} if accuracy else {}
