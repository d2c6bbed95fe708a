"""fast-reid's samplers: checked against the batch and its losses, seeded, and resumable."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from yacs.config import CfgNode

from fastvehicle.backends.device import derive_seed
from fastvehicle.utils.errors import UserError, check_choice

_FIXED_INSTANCE_SAMPLERS = ("NaiveIdentitySampler", "BalancedIdentitySampler")
IDENTITY_SAMPLERS = (*_FIXED_INSTANCE_SAMPLERS, "SetReWeightSampler")
SAMPLERS = ("TrainingSampler", *IDENTITY_SAMPLERS, "ImbalancedDatasetSampler")
# The losses that compare a batch's images with each other, and their sections of MODEL.LOSSES.
_PAIR_LOSSES = {"TripletLoss": "TRI", "CircleLoss": "CIRCLE", "Cosface": "COSFACE"}


@dataclass(frozen=True)
class BatchConfig:
    """How batches are drawn from a training split.

    Attributes:
        sampler: The name of fast-reid's sampler.
        size: The images in a batch, over all processes.
        instance_count: The images of each identity, if the sampler draws identities.
        process_count: The processes that split a batch. Each computes losses on its local batch.
        counts: The number of images that each identity has.
        pair_losses: The losses that need images of the same and of other identities in a local batch.
    """

    sampler: str
    size: int
    instance_count: int
    process_count: int
    counts: Sequence[int]
    pair_losses: Sequence[str] = ()

    @classmethod
    def from_config(
        cls, cfg: CfgNode, identities: Iterable[object], process_count: int
    ) -> "BatchConfig":
        """Read `cfg`. `identities` holds the identity of each training image.

        An architecture that does not read MODEL.LOSSES.NAME declares `pair_losses`.
        """
        from fastreid.modeling.meta_arch import META_ARCH_REGISTRY  # Patches import this module.

        losses = cfg.MODEL.LOSSES
        configured_losses = [
            name for name, key in _PAIR_LOSSES.items() if name in losses.NAME and losses[key].SCALE
        ]
        architecture = META_ARCH_REGISTRY._obj_map.get(cfg.MODEL.META_ARCHITECTURE)
        pair_losses = getattr(architecture, "pair_losses", configured_losses)
        return cls(
            sampler=cfg.DATALOADER.SAMPLER_TRAIN,
            size=cfg.SOLVER.IMS_PER_BATCH,
            instance_count=cfg.DATALOADER.NUM_INSTANCE,
            process_count=process_count,
            counts=list(Counter(identities).values()),
            pair_losses=pair_losses if cfg.SOLVER.MAX_EPOCH else (),
        )

    @property
    def local_batch_size(self) -> int:
        """The number of images that one process gets."""
        return self.size // self.process_count

    def check(self) -> None:
        """Raise UserError if a batch cannot be filled, or lacks the pairs that a loss needs."""
        if self.pair_losses and (len(self.counts) < 2 or max(self.counts) < 2):
            contents = "one identity" if len(self.counts) < 2 else "one image of each identity"
            raise UserError(
                f"{self.pair_losses[0]} compares images of the same and of different vehicles, but "
                f"the training split has only {contents}. Check its identities, or add images."
            )
        if error_message := self._find_error():
            self.raise_error(error_message)

    def find_sampling_error(self) -> str | None:
        """Return why an identity sampler would loop forever, or None."""
        if self.instance_count < 1 or self.local_batch_size % self.instance_count:
            return (
                f"A batch of {self._batch_description} cannot hold {self.instance_count} of each identity: "
                "it must be a multiple of DATALOADER.NUM_INSTANCE"
            )
        required_count = self.size // self.instance_count
        if required_count > len(self.counts):
            return f"A batch needs {required_count} identities, but the training split has {len(self.counts)}"
        return None

    def raise_error(self, error_message: str) -> NoReturn:
        """Raise a UserError with `error_message` and the values that determine a batch."""
        raise UserError(
            f"{error_message}. Got SOLVER.IMS_PER_BATCH={self.size}, "
            f"DATALOADER.NUM_INSTANCE={self.instance_count} and DATALOADER.SAMPLER_TRAIN={self.sampler}, "
            f"for {sum(self.counts)} training images of {len(self.counts)} identities."
        )

    @property
    def _batch_description(self) -> str:
        suffix = " for each process" if self.process_count > 1 else ""
        return f"{self.local_batch_size} images{suffix}"

    def _find_error(self) -> str | None:
        if self.sampler in _FIXED_INSTANCE_SAMPLERS and (
            error_message := self.find_sampling_error()
        ):
            return error_message
        if sum(self.counts) < self.size:
            return f"The training split has fewer images than one batch of {self.size}"
        if not self.pair_losses or self.sampler not in SAMPLERS:  # Custom samplers are not checked.
            return None
        requirement = f"{self.pair_losses[0]} needs two"
        if self.sampler not in IDENTITY_SAMPLERS:
            if self.local_batch_size > 2 and self._estimate_pair_count() > math.log(2):
                return None
            return (
                f"{requirement} images of one identity beside one of another, but most of "
                f"{self.sampler}'s batches of {self._batch_description} lack them"
            )
        if self.instance_count < 2:
            return (
                f"{requirement} images of each identity in a batch, "
                f"but DATALOADER.NUM_INSTANCE is {self.instance_count}"
            )
        if self.local_batch_size < 2 * self.instance_count:
            return (
                f"{requirement} identities in a batch, but one of {self._batch_description} holds just one, "
                f"since DATALOADER.NUM_INSTANCE is {self.instance_count}"
            )
        return None

    def _estimate_pair_count(self) -> float:
        """Return the mean number of same-identity pairs in a local batch. Below ln 2, most have none."""
        pair_probability = sum(math.comb(n, 2) for n in self.counts) / max(
            math.comb(sum(self.counts), 2), 1
        )
        if self.sampler == "ImbalancedDatasetSampler":  # It draws every identity equally often.
            pair_probability = 1 / len(self.counts)
        return math.comb(self.local_batch_size, 2) * pair_probability


def add_batch_check(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a sampler's `__init__`, which accepts sizes that it would loop on forever."""

    def checked_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        name = init.__qualname__.partition(".")[0]
        counts = list(map(len, self.pid_index.values()))
        batches = BatchConfig(name, self.batch_size, self.num_instances, self._world_size, counts)
        if error_message := batches.find_sampling_error():
            batches.raise_error(error_message)

    return checked_init


def generate_reweighted_indices(self: Any) -> Iterator[int]:
    """Yield SetReWeightSampler's rows. Each set (camera) fills its weight's fraction of a batch."""
    from fastreid.data.samplers.triplet_sampler import reorder_index

    sets = [sorted(set(self.cam_pid[name])) for name in sorted(self.cam_pid)]
    factor = self.batch_size // (sum(self.set_weight) * self.num_instances)
    identity_counts = [weight * factor for weight in self.set_weight]
    if len(sets) != len(identity_counts) or any(
        n > len(ids) for n, ids in zip(identity_counts, sets)
    ):
        raise UserError(
            f"DATALOADER.SET_WEIGHT asks for {identity_counts} identities a batch, but the cameras have "
            f"{[len(ids) for ids in sets]}. Give one weight for each camera, or use "
            "NaiveIdentitySampler."
        )
    np.random.seed(self._seed)
    while True:
        batch: list[int] = []
        for ids, count in zip(sets, identity_counts):
            for index in np.random.choice(len(ids), count, replace=False):
                rows = self.pid_index[ids[index]]
                repeat = len(rows) < self.num_instances
                batch.extend(np.random.choice(rows, self.num_instances, repeat))
        yield from reorder_index(batch, self._world_size)


def get_sampler_classes() -> dict[str, Any]:
    """Return fast-reid's samplers, including a checkout's additions, and the registered ones."""
    from fastvehicle.compat.internals import get_registry_entries
    from fastvehicle.modeling.registry import SAMPLER_REGISTRY

    from fastreid.data import samplers

    fastreid_samplers = {name: getattr(samplers, name) for name in (*SAMPLERS, *samplers.__all__)}
    del fastreid_samplers["InferenceSampler"]
    return {**fastreid_samplers, **get_registry_entries(SAMPLER_REGISTRY)}


def build_sampler(cfg: CfgNode, items: Sequence[tuple], local_batch_size: int, seed: int) -> Any:
    """Build DATALOADER.SAMPLER_TRAIN over (path, identity, camera) `items`."""
    name = cfg.DATALOADER.SAMPLER_TRAIN
    instance_count = cfg.DATALOADER.NUM_INSTANCE
    classes = get_sampler_classes()
    check_choice("DATALOADER.SAMPLER_TRAIN", name, list(classes))
    arguments = {
        "TrainingSampler": (len(items),),
        "ImbalancedDatasetSampler": (items,),
        "SetReWeightSampler": (items, local_batch_size, instance_count, cfg.DATALOADER.SET_WEIGHT),
    }.get(name, (items, local_batch_size, instance_count))
    try:
        return classes[name](*arguments, seed=seed)
    except (AssertionError, ZeroDivisionError) as error:
        raise UserError(
            f"{name} cannot fill a batch of {local_batch_size}: {error}. Use NaiveIdentitySampler."
        ) from None


class ResumableBatchSampler:
    """An endless stream of (step, rows), which depends on the seed and the step alone.

    `sampler` builds a sampler from a seed. Samplers draw from the global generators, as augmentations do.
    Here each epoch has a separate seed, with the global generators swapped out meanwhile.
    """

    def __init__(
        self, sampler: Callable[[int], Any], local_batch_size: int, steps_per_epoch: int, seed: int
    ) -> None:
        self.sampler = sampler
        self.local_batch_size = local_batch_size
        self.steps_per_epoch = steps_per_epoch
        self.seed = seed
        self.start = 0

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        for epoch in itertools.count(self.start // self.steps_per_epoch):
            seed = derive_seed(self.seed, epoch)
            stream = self._iterate_rows(seed)
            states = [
                np.random.RandomState(seed).get_state(),
                torch.Generator().manual_seed(seed).get_state(),
                random.Random(seed).getstate(),
            ]
            for step in range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch):
                with _swap_rng_states(states):
                    rows = [int(row) for row in itertools.islice(stream, self.local_batch_size)]
                if step >= self.start:
                    yield step, rows

    def _iterate_rows(self, seed: int) -> Iterator[int]:
        """Yield a sampler's rows. fast-reid's samplers are infinite, and a finite one is repeated."""
        sampler = self.sampler(seed)
        while True:
            rows = iter(sampler)
            first_row = next(rows, None)
            if first_row is None:
                raise UserError(f"The sampler {type(sampler).__name__} yields no image.")
            yield first_row
            yield from rows


@contextmanager
def _swap_rng_states(states: list[Any]) -> Iterator[None]:
    """Run the block with the NumPy, torch and Python generator `states`, and update them."""

    def swap_states() -> None:
        current_states = [np.random.get_state(), torch.get_rng_state(), random.getstate()]
        np.random.set_state(states[0])
        torch.set_rng_state(states[1])
        random.setstate(states[2])
        states[:] = current_states

    swap_states()
    try:
        yield
    finally:
        swap_states()
