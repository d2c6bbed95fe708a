"""Atomic file writes, text, config and versioned JSON files, and content digests."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml
from platformdirs import user_cache_dir

from fastvehicle.utils.errors import TEXT_FILE, TEXT_ROLE, FileError, check_file_type

PathLike = str | os.PathLike[str]
OptionalPath = PathLike | None
FORMAT_VERSION = 1


@contextmanager
def write_atomically(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a binary stream that replaces `path` atomically, even if the process is killed."""
    path = Path(path)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial_path, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial_path, path)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def remove_partial_files(directory: Path) -> None:
    """Delete temporary files of killed writers. The caller must be the only writer in `directory`."""
    for partial_path in directory.glob(".*.partial"):
        partial_path.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with write_atomically(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def read_text(path: PathLike) -> str:
    """Read UTF-8 text, with or without a byte-order mark, and with any line endings."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if "\0" not in text:
            return text
    except UnicodeDecodeError:
        pass
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    check_file_type(path, TEXT_ROLE, [TEXT_FILE])
    is_config = Path(path).suffix in (".yml", ".yaml", ".json")
    excel_hint = "" if is_config else ' (in Excel: "CSV UTF-8")'
    raise FileError(f"{path} is not UTF-8 text. Save it again as UTF-8{excel_hint}.")


def parse_config_dict(text: str) -> dict[str, Any]:
    """Parse a config as fast-reid saves or logs it, into nested dicts, lists and strings.

    YAML tags such as `!!python/tuple` are ignored. Returns {} unless `text` is a YAML mapping.
    """
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        return {}
    return content if isinstance(content, dict) else {}


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a nested config, with its value."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _convert_to_builtin(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode_json(value: Any) -> str:
    """Serialize to strict JSON. Arrays become lists, NaN null, and objects their `to_dict()`."""
    return json.dumps(_convert_to_builtin(value), indent=1)


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    """Write `content` atomically as a JSON object, with FORMAT_VERSION under the key `format`."""
    write_text(path, encode_json({"format": FORMAT_VERSION, **content}) + "\n")


def parse_versioned_json(text: str, path: PathLike) -> dict[str, Any]:
    """Parse a JSON object, check and remove its `format` key, and return it. Errors name `path`."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or "format" not in content:
        raise FileError(f"{path} was not written by fastvehicle: it has no format version.")
    version = content.pop("format")
    if version != FORMAT_VERSION:
        raise FileError(f"{path} has format {version}, not {FORMAT_VERSION}. Upgrade fastvehicle.")
    return content


def read_json(path: PathLike) -> dict[str, Any]:
    """Read an object that `write_json` wrote."""
    return parse_versioned_json(read_text(path), path)


def get_cache_directory() -> Path:
    """Return the directory for extracted features and other data that can be recomputed."""
    return Path(os.environ.get("FASTVEHICLE_CACHE") or user_cache_dir("fastvehicle", False))


def compute_digest(*values: object) -> str:
    """Return 20 hex digits of the SHA-256 of arrays' data, bytes and other values' `ascii()`."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(np.ascontiguousarray(value).data)
        else:
            hasher.update(value if isinstance(value, bytes) else ascii(value).encode())
    return hasher.hexdigest()[:20]


def compute_file_digest(path: PathLike) -> str:
    """Return `compute_digest` of the file's bytes, without loading the file into memory."""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:20]
