"""Read the checkpoint format that torch wrote before 1.6, without running code.

Many published ImageNet and re-identification weights have this format, which torch 2.16 loads only
with `weights_only=False`. A file holds five pickles (magic number, protocol version, system
information, content, storage keys), then each storage as an int64 element count and its raw bytes.
"""

import codecs
import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

from fastvehicle.utils.io import PathLike

_HEADER = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGE_DTYPES = {
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
}


def is_legacy_checkpoint(path: PathLike) -> bool:
    """Return whether the file starts with the format's magic number."""
    with open(path, "rb") as stream:
        return stream.read(len(_HEADER)) == _HEADER


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> torch.Tensor:
    return torch.as_strided(storage, shape, strides, offset)  # Raises if out of bounds.


def _rebuild_parameter(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor


def _build_ordered_dict(items: Any = ()) -> OrderedDict:
    return OrderedDict(items)


class _Unpickler(pickle.Unpickler):
    """Resolves only allowlisted globals, and allocates each storage as a 1-D tensor."""

    def __init__(self, stream: BinaryIO, extra_globals: Mapping[str, Any]) -> None:
        super().__init__(stream, encoding="latin1")  # NumPy needs latin1 for Python 2's pickles.
        self.storages: dict[str, torch.Tensor] = {}
        self._unallocated_bytes = os.fstat(stream.fileno()).st_size
        self._globals = {
            **_STORAGE_DTYPES,
            **extra_globals,
            "_codecs.encode": codecs.encode,
            "__builtin__.set": set,
            "collections.OrderedDict": _build_ordered_dict,
            "torch._utils._rebuild_parameter": _rebuild_parameter,
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
        }

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        # torch 0.x pickled the storage class of a GPU tensor under torch.cuda.
        allowed = self._globals.get(qualified_name.replace("torch.cuda.", "torch."))
        if allowed is None:
            raise pickle.UnpicklingError(f"GLOBAL {qualified_name} is not allowed")
        return allowed

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, element_count, view = identifier
        if key not in self.storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise pickle.UnpicklingError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("storage views are not supported")
        return self.storages[key]


def read_legacy_checkpoint(path: PathLike, extra_globals: Mapping[str, Any]) -> Any:
    """Return the file's content, with its tensors on the CPU.

    Args:
        path: A file for which `is_legacy_checkpoint` is true.
        extra_globals: Further objects that the pickle may name, by qualified name.
    """
    with open(path, "rb") as stream:
        for _ in range(3):
            _Unpickler(stream, {}).load()
        unpickler = _Unpickler(stream, extra_globals)
        content = unpickler.load()
        keys = _Unpickler(stream, {}).load()
        if set(keys) != unpickler.storages.keys():
            raise pickle.UnpicklingError("the storage keys do not match the content")
        for key in keys:
            storage = unpickler.storages[key]
            element_count = int.from_bytes(stream.read(8), "little")
            byte_count = stream.readinto(storage.view(torch.uint8).numpy())
            if element_count != storage.numel() or byte_count != storage.nbytes:
                raise pickle.UnpicklingError(f"storage {key} is truncated")
    return content
