"""The `Model` interface, batched extraction with several models, and the feature cache."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image

from fastvehicle.data.dataset import Dataset, ImageTable
from fastvehicle.data.leakage import TrainingImageHashes
from fastvehicle.ranking.features import FeatureSet, Split
from fastvehicle.utils import cache
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import ImageLike, Preprocess, read_image
from fastvehicle.utils.logging import track_progress
from fastvehicle.utils.memory import allocate_array, take_rows
from fastvehicle.utils.parallel import (
    SINGLE_PROCESS,
    ProcessGroup,
    get_core_count,
    make_slices,
    map_in_threads,
)

Outputs = dict[str, np.ndarray]
# (N, H, W, 3) uint8 RGB: an array, or for a model with a `loader`, also a tensor from that loader.
Pixels = Any
Batch = dict[Preprocess, Pixels]
PendingResult = Callable[[], tuple[Outputs, float]]
# On a CPU, a batch of about this many pixels fits in the cache: four images of 224 x 224.
CPU_BATCH_PIXELS = 4 * 224 * 224
GPU_BATCH_SIZE = 64
# Batches are larger only if there are this many, so that decoding overlaps the GPU's work and the
# median time per image excludes the first and last batch, for which cuDNN builds new plans.
MIN_GPU_BATCH_COUNT = 8
DECODE_CHUNK_SIZE = 32
# The fields that a FeatureSet copies from its model's card.
_CARD_FIELDS = ("name", "metric", "parameters", "recipe", "seed", "classes", "digest", "seen")


@dataclass(frozen=True)
class ModelCard:
    """A model's metadata, which is available without running it.

    `digest` changes with the weights or the preprocessing. `precision` is the model's default
    precision setting. `recipe` is equal for models that differ only in their seed.
    """

    name: str
    preprocess: Preprocess
    metric: str
    precision: str = "auto"
    digest: str = ""
    parameters: int = 0
    recipe: str = ""
    seed: int | None = None
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    seen: TrainingImageHashes = field(default_factory=TrainingImageHashes, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the model's entries of export.json."""
        return {
            "name": self.name,
            "preprocess": self.preprocess.to_dict(),
            "metric": self.metric,
            "precision": self.precision,
            "digest": self.digest,
            "parameters": self.parameters,
            "recipe": self.recipe,
            "seed": self.seed,
            "classes": self.classes,
            "seen": self.seen.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            name=stored["name"],
            preprocess=Preprocess.from_dict(stored["preprocess"]),
            metric=stored["metric"],
            precision=stored["precision"],
            digest=stored["digest"],
            parameters=stored["parameters"],
            recipe=stored["recipe"],
            seed=stored["seed"],
            classes=stored["classes"],
            seen=TrainingImageHashes.from_dict(stored["seen"]),
        )


class BatchLoader(Protocol):
    """Loads images onto a GPU. `backends/image_loader.py` implements it, and imports torch."""

    def get_batch_size(self, pixel_count: int) -> int: ...

    def open_batches(
        self,
        images: Sequence[ImageLike],
        slices: Sequence[slice],
        preprocesses: Sequence[Preprocess],
        decode_on_host: Callable[[Sequence[slice]], Iterator[Batch]],
    ) -> AbstractContextManager[Iterator[Batch]]: ...


class Model(ABC):
    """A model that maps images to features. `load_model` returns one.

    Attributes:
        card: Its name, preprocessing, metric, digest and training-image hashes.
        source: The path that loads it again.
        precision: The dtype that it runs in, such as "float32".

    Example:
        >>> fastvehicle.load_model("logs/a").card.preprocess.shape
        (32, 32)
    """

    card: ModelCard
    source: str
    precision: str
    is_on_gpu = False
    loader: BatchLoader | None = None

    @property
    def networks(self) -> Sequence["Model"]:
        """The models whose outputs `combine_outputs` takes. For a single network, `[self]`."""
        return [self]

    def combine_outputs(self, outputs: Sequence[Outputs]) -> Outputs:
        """Compute this model's outputs from those of its `networks` for the same images."""
        return outputs[0]

    @abstractmethod
    def run(self, pixels: np.ndarray) -> Outputs:
        """Map (N, H, W, 3) uint8 RGB to float32 `features` and any other outputs. Thread-safe."""

    def submit_batch(self, pixels: Pixels) -> PendingResult:
        """Start `run`. Returns a function that waits for the outputs and the elapsed seconds."""
        start_time = time.perf_counter()
        outputs = self.run(pixels)
        seconds = time.perf_counter() - start_time
        return lambda: (outputs, seconds)

    @abstractmethod
    def get_runtime_key(self) -> str:
        """Return a cache key for everything besides `card.digest` that could change a feature."""

    @contextmanager
    def prepare_threads(self, thread_count: int) -> Iterator[None]:
        """Configure the model for concurrent calls from `thread_count` threads within the block."""
        yield

    def embed(self, images: Iterable[ImageLike] | ImageLike) -> np.ndarray:
        """Return the (N, D) float32 features of `images`.

        Args:
            images: One image or several: paths, PIL images, or uint8 RGB arrays of shape (H, W, 3).

        Example:
            >>> fastvehicle.load_model("logs/a").embed(["car.jpg"]).shape
            (1, 48)
        """
        return self.describe(images)["features"]

    def describe(self, images: Iterable[ImageLike] | ImageLike) -> Outputs:
        """Return every output by name: `features`, and any `color_prob` and `type_prob`.

        Args:
            images: As for `embed`.

        Example:
            >>> list(fastvehicle.load_model("logs/a").describe("car.jpg"))
            ['features']
        """
        image_list = convert_to_image_list(images)
        if not image_list:
            dummy_outputs = self.describe([np.zeros((8, 8, 3), np.uint8)])
            return {name: values[:0] for name, values in dummy_outputs.items()}
        return run_models([self], image_list, show_progress=False)[0].outputs


@dataclass(frozen=True)
class ExtractionResult:
    """A model's outputs. `ms_per_image` is its inference time on all cores, excluding decoding."""

    outputs: Outputs
    ms_per_image: float


def convert_to_image_list(images: Iterable[ImageLike] | ImageLike) -> list[ImageLike]:
    """Return an image or an iterable of images as a list."""
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim > 3 or images.dtype.kind in "OU" else [images]
    is_collection = isinstance(images, Iterable) and not isinstance(images, str | bytes)
    return list(images) if is_collection else [images]  # type: ignore[arg-type,list-item]


def choose_batch_size(models: Sequence[Model], image_count: int) -> int:
    """Return the batch size for running all of `models` on `image_count` images."""
    pixel_count = int(max(np.prod(model.card.preprocess.shape) for model in models))
    if any(model.is_on_gpu for model in models):
        sizes = [model.loader.get_batch_size(pixel_count) for model in models if model.loader]
        batch_size = min(sizes, default=GPU_BATCH_SIZE)
        while batch_size > GPU_BATCH_SIZE and image_count < MIN_GPU_BATCH_COUNT * batch_size:
            batch_size //= 2
        return batch_size
    return int(np.clip(CPU_BATCH_PIXELS // pixel_count, 2, 32))


def run_models(
    models: Sequence[Model],
    images: Sequence[ImageLike],
    process_group: ProcessGroup = SINGLE_PROCESS,
    show_progress: bool = True,
) -> list[ExtractionResult]:
    """Run `models` on `images`, decoding each image once and holding only a few batches in memory.

    Processes take complete batches, so an image's batch does not depend on the number of processes.
    Returns one result per model on rank 0, and `[]` on other ranks.
    """
    batch_size = min(process_group.all_gather(choose_batch_size(models, len(images))))
    slices = make_slices(len(images), batch_size)[process_group.rank :: process_group.size]
    worker_count = max(1, min(get_core_count(), len(slices)))
    preprocesses = list(dict.fromkeys(model.card.preprocess for model in models))
    loaders = {model.loader for model in models}
    shared_loader = loaders.pop() if len(loaders) == 1 else None

    # A GPU runs one batch at a time, and cuDNN builds new plans for each thread. With a GPU, the
    # workers therefore only decode, and this thread calls the models.
    model_thread_count = 1 if any(model.is_on_gpu for model in models) else worker_count

    def decode_rows(rows: slice) -> Batch:
        decoded = (_read_image_row(images, row) for row in range(len(images))[rows])
        resized = [{key: key(image) for key in preprocesses} for image in decoded]
        return {key: np.stack([image[key] for image in resized]) for key in preprocesses}

    def submit_batch(batch: Batch) -> list[PendingResult]:
        return [model.submit_batch(batch[model.card.preprocess]) for model in models]

    decode_slices = partial(_decode_in_threads, decode_rows)
    model_outputs: list[Outputs] = [{} for _ in models]
    model_timings: list[list[float]] = [[] for _ in models]
    local_count = sum(rows.stop - rows.start for rows in slices)
    completed_count = 0
    with ExitStack() as stack:
        submitted: Iterator[list[PendingResult]]
        if model_thread_count > 1:
            submitted = map_in_threads(
                lambda rows: submit_batch(decode_rows(rows)), slices, worker_count
            )
        elif shared_loader:
            batches = shared_loader.open_batches(images, slices, preprocesses, decode_slices)
            submitted = map(submit_batch, stack.enter_context(batches))
        else:
            submitted = map(submit_batch, decode_slices(slices))
        for model in models:
            stack.enter_context(model.prepare_threads(model_thread_count))
        has_progress_bar = show_progress and process_group.rank == 0
        advance = stack.enter_context(
            track_progress("extracting", local_count, show=has_progress_bar)
        )
        # `pairwise` submits the next batch before this one is awaited, so a GPU is never idle.
        for rows, (pending_results, _) in zip(slices, pairwise(chain(submitted, [[]]))):
            row_count = rows.stop - rows.start
            local_rows = slice(completed_count, completed_count + row_count)
            for outputs, timings, get_result in zip(model_outputs, model_timings, pending_results):
                batch_outputs, seconds = get_result()
                write_rows(outputs, batch_outputs, local_rows, local_count)
                timings.append(seconds / row_count / model_thread_count)
            completed_count += row_count
            advance(row_count)
    if process_group.size > 1:
        model_outputs = _merge_shards(process_group.gather((slices, model_outputs)), len(images))
    for model, outputs in zip(models, model_outputs):
        _check_finite_features(model, outputs["features"], images)
    return [
        ExtractionResult(outputs, ms_per_image=1000 * float(np.median(timings)))
        for outputs, timings in zip(model_outputs, model_timings)
    ]


def _check_finite_features(model: Model, features: np.ndarray, images: Sequence[ImageLike]) -> None:
    invalid_rows = np.flatnonzero(~np.isfinite(features.sum(axis=1)))
    if len(invalid_rows):
        row = invalid_rows[0]
        name = images[row] if isinstance(images[row], str) else f"image {row}"
        raise UserError(f"{model.source} gives NaN features for {name}. It may have diverged.")


def _decode_in_threads(
    decode_rows: Callable[[slice], Batch], slices: Sequence[slice]
) -> Iterator[Batch]:
    """Yield `decode_rows(rows)` for each of `slices`. Threads decode a slice in parallel chunks."""
    chunks_by_slice = []
    for rows in slices:
        starts = range(rows.start, rows.stop, DECODE_CHUNK_SIZE)
        chunks_by_slice.append(
            [slice(start, min(start + DECODE_CHUNK_SIZE, rows.stop)) for start in starts]
        )
    worker_count = min(get_core_count(), sum(map(len, chunks_by_slice)))
    all_chunks = chain.from_iterable(chunks_by_slice)
    decoded: Iterator[Batch] = map(decode_rows, all_chunks)
    if worker_count > 1:
        decoded = map_in_threads(decode_rows, all_chunks, worker_count)
    for chunks in chunks_by_slice:
        batches = list(islice(decoded, len(chunks)))
        yield {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def _read_image_row(images: Sequence[ImageLike], row: int) -> Image.Image:
    """Read `images[row]`. The error for an image without a path names its row."""
    try:
        return read_image(images[row])
    except UserError as error:
        if isinstance(images[row], str | os.PathLike):
            raise
        raise UserError(f"images[{row}]: {error}") from None


def write_rows(
    destination: Outputs, outputs: Outputs, rows: slice | np.ndarray, row_count: int
) -> None:
    """Copy `outputs` into `rows` of `destination`, allocating missing arrays with `row_count` rows."""
    for name, values in outputs.items():
        if name not in destination:
            destination[name] = allocate_array((row_count, *values.shape[1:]))
        destination[name][rows] = values


def _merge_shards(shards: list[tuple[list[slice], list[Outputs]]], row_count: int) -> list[Outputs]:
    """Return each model's outputs in image order, from each process's (slices, model outputs)."""
    if not shards:
        return []
    merged: list[Outputs] = [{} for _ in shards[0][1]]
    for slices, model_outputs in shards:
        rows = np.array([row for chunk in slices for row in range(chunk.start, chunk.stop)], int)
        for destination, outputs in zip(merged, model_outputs):
            write_rows(destination, outputs, rows, row_count)
    return merged


def run_models_with_cache(
    models: Sequence[Model], files: list[str], process_group: ProcessGroup = SINGLE_PROCESS
) -> list[ExtractionResult]:
    """Return the results of `run_models`, running only the models with no cache entry for `files`."""
    entry_paths = []
    results = []
    if process_group.rank == 0:
        model_keys = [(model.card.digest, model.get_runtime_key()) for model in models]
        entry_paths = cache.get_entry_paths(files, model_keys)
        results = [_read_cached_result(path) for path in entry_paths]
    missing_indices = [index for index, result in enumerate(results) if result is None]
    missing_indices = process_group.all_gather(missing_indices)[0]  # Broadcast from rank 0.
    if missing_indices:
        uncached_models = [models[index] for index in missing_indices]
        new_results = run_models(uncached_models, files, process_group)
        for index, result in zip(missing_indices, new_results):
            cache.write_entry(entry_paths[index], result.outputs, ms_per_image=result.ms_per_image)
            results[index] = result
    return [result for result in results if result]


def _read_cached_result(path: Path) -> ExtractionResult | None:
    entry = cache.read_entry(path)
    if entry is None:
        return None
    outputs, metadata = entry
    return ExtractionResult(outputs, **metadata)


def embed_images(
    models: Sequence[Model],
    files: list[str],
    process_group: ProcessGroup = SINGLE_PROCESS,
    *,
    use_cache: bool = True,
) -> Iterator[tuple[ExtractionResult, list[ExtractionResult]]]:
    """Yield each model's outputs for `files`, and those of each of its networks.

    Every process must iterate, and only rank 0 gets results. Without `use_cache`, which is for
    weights that change every epoch, no progress bar is shown either.
    """
    networks = [network for model in models for network in model.networks]
    run = run_models_with_cache if use_cache else partial(run_models, show_progress=False)
    results = run(networks, files, process_group)
    if not results:
        return
    for model in models:
        # Popping frees each network's outputs once the caller has copied them.
        network_results = [results.pop(0) for _ in model.networks]
        outputs = model.combine_outputs([result.outputs for result in network_results])
        ms_per_image = sum(result.ms_per_image for result in network_results)
        yield ExtractionResult(outputs, ms_per_image), network_results


def extract_features(
    models: Sequence[Model], dataset: Dataset, process_group: ProcessGroup = SINGLE_PROCESS
) -> list[FeatureSet]:
    """Extract each model's features for the query, gallery and validation images of `dataset`.

    A model's networks run separately, so that each is timed, cached and can be scored on its own.
    Returns one FeatureSet per model on rank 0, and `[]` on other ranks.
    """
    if not models:
        return []
    splits = {
        role: images for role, images in dataset.splits.items() if role != "train" and len(images)
    }
    files = list(dict.fromkeys(dataset.get_files(ImageTable.concatenate(splits.values()))))
    row_by_file = {file: row for row, file in enumerate(files)}
    leaked_vehicles_by_model = [
        model.card.seen.find_leaked_vehicles(dataset, process_group) for model in models
    ]

    def build_feature_set(
        model: Model, result: ExtractionResult, leaked_vehicles: list[str]
    ) -> FeatureSet:
        fields: dict[str, Any] = {name: getattr(model.card, name) for name in _CARD_FIELDS}
        for role, images in splits.items():
            rows = [row_by_file[file] for file in dataset.get_files(images)]
            outputs = {name: take_rows(values, rows) for name, values in result.outputs.items()}
            fields[role] = Split.from_outputs(images, outputs)
        return FeatureSet(
            source=model.source,
            dataset=dataset.name,
            root=str(dataset.root),
            ms_per_image=result.ms_per_image,
            precision=model.precision,
            protocol=dataset.protocol,
            trained_vehicles=leaked_vehicles,
            **fields,
        )

    feature_sets = []
    results = embed_images(models, files, process_group)
    for (result, network_results), model, leaked_vehicles in zip(
        results, models, leaked_vehicles_by_model
    ):
        networks = [
            build_feature_set(network, network_result, leaked_vehicles)
            for network, network_result in zip(model.networks, network_results)
            if network is not model
        ]
        feature_set = build_feature_set(model, result, leaked_vehicles)
        feature_sets.append(replace(feature_set, networks=networks))
    return feature_sets
