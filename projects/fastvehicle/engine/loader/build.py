"""The training dataset and loader. A batch depends only on the seed and the step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from fastvehicle.backends.device import derive_seed, seed_everything
from fastvehicle.config.recipe_registry import load_recipes
from fastvehicle.data.dataset import ATTRIBUTES, UNKNOWN_CLASS, ImageTable
from fastvehicle.engine.loader.image_cache import DecodedImageCache, ResidentImages
from fastvehicle.engine.loader.samplers import BatchConfig, ResumableBatchSampler, build_sampler
from fastvehicle.engine.loader.transforms import (
    BatchTransform,
    apply_transforms,
    find_batch_transform,
)
from fastvehicle.engine.loader.workers import (
    get_worker_count,
    get_worker_options,
    upload_batch,
    upload_tensor,
)
from fastvehicle.engine.recipes import get_recipe
from fastvehicle.engine.signals import ignore_signals_in_worker
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import Preprocess, read_image

from fastreid.config import CfgNode
from fastreid.data.common import CommDataset
from fastreid.data.transforms import ToTensor, build_transforms
from fastreid.utils import comm

# The step, the rows of its images, and their (N, H, W, 3) uint8 pixels.
HostBatch = tuple[int, list[int], torch.Tensor]


def _convert_to_uint8_tensor(image: Image.Image | np.ndarray) -> torch.Tensor:
    """Return (3, H, W) uint8. Pixels become floats only on the device."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _read_resized_image(preprocess: Preprocess, file: str) -> np.ndarray:
    return preprocess(read_image(file))


def build_train_transforms(cfg: CfgNode) -> list[Any]:
    """Return fast-reid's transforms, with the recipes' before the image becomes a tensor."""
    steps = build_transforms(cfg, is_train=True).transforms
    tensor_index = [type(step) for step in steps].index(ToTensor)
    # AugMix returns an array, so the recipes' transforms precede it.
    recipe_index = tensor_index - 1 if cfg.INPUT.AUGMIX.ENABLED else tensor_index
    steps[tensor_index] = _convert_to_uint8_tensor
    for recipe in reversed(load_recipes()):
        steps[recipe_index:recipe_index] = recipe.augmentations(cfg)
    return steps


class TrainDataset(CommDataset):
    """A dataset of batches, each augmented from a separate seed.

    Indexing does the host's part, and `build_batch` the rest. With `on_device`, that includes the
    last transforms that have a batch form.

    Attributes:
        is_stored_form: Whether the host's part gives the stored pixels unchanged.
    """

    def __init__(self, cfg: CfgNode, images: ImageTable, on_device: bool = False) -> None:
        steps = build_train_transforms(cfg)
        size = tuple(cfg.INPUT.SIZE_TRAIN)
        # fast-reid runs AutoAugment before the resize, so the images that it selects are decoded again.
        self.auto_augment = steps.pop(0) if cfg.INPUT.AUTOAUG.ENABLED else None
        self.resize = steps.pop(0) if size[0] > 0 else transforms.Compose([])
        self.has_augmentation = len(steps) > 1 or self.auto_augment is not None
        self.image_cache = None
        self.batch_transforms: list[BatchTransform] = []
        self.apply_transforms: Callable[..., torch.Tensor] = apply_transforms
        if len(size) == 2 and size[0] > 0:
            self.image_cache = DecodedImageCache(
                images.paths, (*size, 3), partial(_read_resized_image, Preprocess(size))
            )
            while on_device and steps:
                if batch_transform := find_batch_transform(steps[-1]):
                    self.batch_transforms.insert(0, batch_transform)
                elif steps[-1] is not _convert_to_uint8_tensor:
                    break
                steps.pop()
        if _convert_to_uint8_tensor not in steps:
            steps.append(_convert_to_uint8_tensor)
        self.is_stored_form = len(steps) == 1 and bool(self.image_cache) and not self.auto_augment
        items = list(zip(images.paths, images.labels, images.cameras))
        super().__init__(items, transforms.Compose(steps), relabel=True)
        self.seed = cfg.SEED
        self.rank = comm.get_rank()
        self.attributes = {}
        for name in ATTRIBUTES:
            numbers = {label: number for number, label in enumerate(images.list_classes(name))}
            labels = [numbers.get(label, UNKNOWN_CLASS) for label in images.get_attribute(name)]
            self.attributes[name] = torch.tensor(labels)

    def load_image(self, row: int) -> Image.Image:
        """Return the image at `row`, decoded and resized but not augmented."""
        if self.image_cache:
            return Image.fromarray(self.image_cache[[row]][0])
        return self.resize(read_image(self.img_items[row][0]))

    def _augment_image(self, row: int) -> torch.Tensor:
        if self.auto_augment and self.auto_augment.p >= torch.rand(1):
            (policy,) = self.auto_augment.transforms
            return self.transform(self.resize(policy(read_image(self.img_items[row][0]))))
        return self.transform(self.load_image(row))

    def load_pixels(self, rows: Sequence[int], seed: int) -> torch.Tensor:
        """Return the (N, H, W, 3) uint8 images of `rows`, after the host's transforms."""
        if self.is_stored_form and self.image_cache:
            # A copy to a GPU is asynchronous only from contiguous memory.
            return torch.from_numpy(self.image_cache[rows]).contiguous()
        seed_everything(seed, devices=False)
        return torch.stack([self._augment_image(row).permute(1, 2, 0) for row in rows])

    def __getitem__(self, key: tuple[int, list[int]]) -> HostBatch | UserError:
        step, rows = key
        try:
            return step, rows, self.load_pixels(rows, derive_seed(self.seed, step, self.rank, 1))
        except UserError as error:
            return error  # Raised in a worker, it would arrive buried in a traceback.

    def build_batch(self, step: int, rows: list[int], pixels: torch.Tensor) -> dict[str, Any]:
        """Return fast-reid's batch of `rows`, fully augmented, on the device of `pixels`."""
        generator = np.random.default_rng([self.seed, step, self.rank])
        size = tuple(pixels.shape[1:3])
        parameters = []
        for transform in self.batch_transforms:
            values = transform.sample_parameters(generator, len(rows), size)
            parameters.append(upload_tensor(torch.from_numpy(values).float(), pixels.device))
            size = transform.get_output_size(size)
        paths, identities, cameras = zip(*(self.img_items[row] for row in rows))
        batch = {
            "images": self.apply_transforms(self.batch_transforms, pixels, parameters),
            "targets": torch.tensor([self.pid_dict[identity] for identity in identities]),
            "camids": torch.tensor([self.cam_dict[camera] for camera in cameras]),
            "img_paths": list(paths),
            **{name: numbers[rows] for name, numbers in self.attributes.items()},
        }
        return upload_batch(batch, pixels.device)


def _skip_collation(batch: Any) -> Any:
    return batch


class TrainLoader:
    """Endless batches on the model's device.

    They are indexed from `resident_images` on the device if they fit there and need no transform on
    the host. Otherwise worker processes read them from the disk cache. The batches are the same.
    """

    def __init__(self, cfg: CfgNode, images: ImageTable, resident_images: ResidentImages) -> None:
        size = cfg.SOLVER.IMS_PER_BATCH
        process_count = comm.get_world_size()
        # Until a recipe groups them, images without identities count as one vehicle each.
        identities = images.labels if get_recipe(cfg).needs_identities else images.paths
        batches = BatchConfig.from_config(cfg, identities, process_count)
        if RunDirectory(cfg.OUTPUT_DIR).weights.exists():  # A trained network is only scored.
            batches = replace(batches, pair_losses=())
        batches.check()
        if size % process_count:
            batches.raise_error(
                f"{process_count} processes cannot share SOLVER.IMS_PER_BATCH {size}"
            )
        if batches.local_batch_size < 2:
            batches.raise_error(
                "Batch norm needs SOLVER.IMS_PER_BATCH of at least 2 for each process"
            )
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.resident_images = resident_images
        self._seek_count = 0
        self.dataset = TrainDataset(cfg, images, on_device=self.device.type == "cuda")
        self._cfg = cfg
        local_batch_size = batches.local_batch_size
        items = list(zip(images.paths, identities, images.cameras))
        sampler = partial(build_sampler, cfg, items, local_batch_size)
        self.batches = ResumableBatchSampler(
            sampler, local_batch_size, len(images) // size, cfg.SEED
        )
        next(iter(self.batches))  # A sampler that cannot fill a batch raises here.

    def relabel(self, labels: list[int], step: int) -> None:
        """Give the images the identities `labels`, from `step` on."""
        dataset = self.dataset
        batch_size = self._cfg.SOLVER.IMS_PER_BATCH
        instance_count = self._cfg.DATALOADER.NUM_INSTANCE
        identity_count = len(set(labels))
        if identity_count * instance_count < batch_size:
            raise UserError(
                f"Clustering produced {identity_count} pseudo-identities, too few for "
                f"SOLVER.IMS_PER_BATCH={batch_size} with DATALOADER.NUM_INSTANCE={instance_count}. "
                "Add images, or lower SOLVER.IMS_PER_BATCH."
            )
        dataset.img_items = [
            (path, label, camera) for (path, _, camera), label in zip(dataset.img_items, labels)
        ]
        dataset.pid_dict = {label: label for label in labels}
        self.batches.sampler = partial(
            build_sampler, self._cfg, dataset.img_items, self.batches.local_batch_size
        )
        self.seek(step)

    def seek(self, step: int) -> None:
        """Make the batch of `step` the next one, and discard those that were prefetched."""
        self.batches.start = step
        self._seek_count += 1

    @property
    def is_resident(self) -> bool:
        """Whether the images are indexed on the device."""
        store = self.dataset.image_cache
        # One process of several could not recover alone if its memory ran out.
        is_eligible = self.dataset.is_stored_form and comm.get_world_size() == 1
        return bool(is_eligible and store and self.resident_images.can_hold(store, self.device))

    @property
    def worker_count(self) -> int:
        """The number of worker processes."""
        if self.is_resident:
            return 0
        return get_worker_count(self._cfg.DATALOADER.NUM_WORKERS, self.device.type != "cpu")

    def _index_resident_images(self) -> Iterator[HostBatch]:
        assert self.dataset.image_cache
        for step, rows in self.batches:
            pixels = self.resident_images.load(self.dataset.image_cache, self.device)
            yield step, rows, pixels[upload_tensor(torch.tensor(rows), self.device)]

    def _build_host_loader(self) -> DataLoader:
        return DataLoader(
            self.dataset,
            batch_size=None,
            sampler=self.batches,
            collate_fn=_skip_collation,
            worker_init_fn=ignore_signals_in_worker,
            pin_memory=self.device.type == "cuda",
            persistent_workers=self.worker_count > 0,
            **get_worker_options(self.worker_count),
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        host_loader = None if self.is_resident else self._build_host_loader()
        while True:
            seek_count = self._seek_count
            for item in self._index_resident_images() if host_loader is None else host_loader:
                if isinstance(item, UserError):
                    raise item
                step, rows, pixels = item
                yield self.dataset.build_batch(step, rows, upload_tensor(pixels, self.device))
                if self._seek_count != seek_count:
                    break
