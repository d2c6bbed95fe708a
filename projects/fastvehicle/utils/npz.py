"""Read and write .npz archives with versioned JSON metadata, without pickle."""

import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from fastvehicle.utils.errors import FileError, UserError
from fastvehicle.utils.io import (
    FORMAT_VERSION,
    PathLike,
    encode_json,
    parse_versioned_json,
    write_atomically,
)
from fastvehicle.utils.memory import allocate_array, can_fit_in_memory, track_allocation

MAP_ABOVE_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 22


def write_arrays(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write an .npz whose `meta` entry is JSON text, so that nothing needs pickle."""
    with write_atomically(path) as stream:
        np.savez(stream, meta=encode_json({"format": FORMAT_VERSION, **metadata}), **arrays)


def read_arrays(path: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays of an .npz and its metadata, or {}. Large arrays are memory-mapped."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".npy"):
                    arrays[entry.filename[:-4]] = _read_entry(path, archive, entry)
    except UserError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise FileError(f"{path} is not a complete .npz file: {error}.") from None
    return split_metadata(arrays, path)


def split_metadata(arrays: dict[str, Any], path: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """Pop a versioned `meta` entry from `arrays`. Return `arrays` and the parsed entry, or {}."""
    if "meta" not in arrays or '"format"' not in str(arrays["meta"]):
        return arrays, {}
    return arrays, parse_versioned_json(str(arrays.pop("meta")), path)


def _read_entry(path: PathLike, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as stream:
        version = np.lib.format.read_magic(stream)
        if version == (1, 0):
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
            if dtype.hasobject:
                raise FileError(
                    f"{path} contains pickled objects, which are never loaded. "
                    "Save it again with arrays of numbers or strings."
                )
            is_large = entry.file_size > MAP_ABOVE_BYTES or not can_fit_in_memory(entry.file_size)
            if is_large and dtype.kind == "f" and not is_fortran_order:
                if entry.file_size - stream.tell() != math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"{entry.filename} does not have the size of its shape")
                if entry.compress_type != zipfile.ZIP_STORED:
                    return _read_into_array(stream, allocate_array(shape, dtype))
                offset = _get_data_offset(path, entry) + stream.tell()
                while stream.read(_CHUNK_BYTES):  # Reading to the end verifies the checksum.
                    pass
                return np.asarray(np.memmap(path, dtype, "r", offset, shape))
        stream.seek(0)
        return track_allocation(np.lib.format.read_array(stream, allow_pickle=False))


def _read_into_array(stream: IO[bytes], out: np.ndarray) -> np.ndarray:
    buffer = out.reshape(-1).view(np.uint8)
    for start in range(0, len(buffer), _CHUNK_BYTES):
        buffer[start : start + _CHUNK_BYTES] = np.frombuffer(stream.read(_CHUNK_BYTES), np.uint8)
    return out


def _get_data_offset(path: PathLike, entry: zipfile.ZipInfo) -> int:
    """Return the file offset of the data of `entry`.

    The 30-byte local header ends with the lengths of the two variable-size fields that follow it.
    """
    with open(path, "rb") as stream:
        stream.seek(entry.header_offset + 26)
        return entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
