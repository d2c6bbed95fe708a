"""Image records to insert into an index or remove from it, and the precedence of their labels.

`list_records` expands a file, directory or manifest in the same way for adding, searching and
removing.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from fastvehicle.data.dataset import ImageTable
from fastvehicle.data.labels import normalize_camera, normalize_identity
from fastvehicle.data.manifest import find_manifest, list_source_images
from fastvehicle.utils.cache import read_file_signature
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import is_image_name
from fastvehicle.utils.io import PathLike

Sources = PathLike | Sequence[PathLike]
# The name of each field of `Labels` in the `predicted` column of an index.
LABEL_KEYS = ("identity", "camera", "color", "type", "track", "time")


class Labels(NamedTuple):
    """An image's labels. An unknown label is ""."""

    identity: str = ""
    camera: str = ""
    color: str = ""
    type: str = ""
    track: str = ""
    time: str = ""

    @classmethod
    def from_dict(cls, labels: Mapping[str, str]) -> Self:
        """Build labels from a mapping with any of `LABEL_KEYS`."""
        return cls(*(labels.get(key, "") for key in LABEL_KEYS))

    def fill_missing(self, *fallbacks: "Labels") -> "Labels":
        """Return a copy with each empty label taken from the first of `fallbacks` that has it."""
        return Labels(*(next(filter(None, values), "") for values in zip(self, *fallbacks)))


NO_LABELS = Labels()


@dataclass(frozen=True, slots=True)
class IndexRecord:
    """An image to add to an index.

    Attributes:
        path: Its real path.
        signature: Its file's size and timestamps, which detect changes.
        explicit: The labels from a manifest, or from a layout that the user specified.
        inferred: The labels parsed from directory and file names.
        predicted: The labels from an attribute model.
        links: The paths through symbolic links under which it was listed.
    """

    path: str
    signature: str = ""
    explicit: Labels = NO_LABELS
    inferred: Labels = NO_LABELS
    predicted: Labels = NO_LABELS
    links: tuple[str, ...] = ()

    def merge_labels(self, stored: Labels, stored_predicted_keys: str) -> tuple[Labels, str]:
        """Return the labels to store, and the space-separated keys of those that are predictions.

        The arguments are the same pair as the index currently stores it. Only an explicit label
        replaces a stored one, except that a prediction replaces an earlier prediction. Another
        spelling of the stored identity or camera is not a change.
        """
        old_keys = stored_predicted_keys.split()
        stored_confirmed = Labels(
            *("" if key in old_keys else value for key, value in zip(LABEL_KEYS, stored))
        )
        confirmed = self.explicit.fill_missing(stored_confirmed, self.inferred)
        if normalize_identity(confirmed.identity) == normalize_identity(stored.identity):
            confirmed = confirmed._replace(identity=stored.identity)
        if normalize_camera(confirmed.camera) == normalize_camera(stored.camera):
            confirmed = confirmed._replace(camera=stored.camera)
        confirmed = confirmed._replace(track=normalize_identity(confirmed.track))
        merged = confirmed.fill_missing(self.predicted, stored)
        predicted_keys = [
            key
            for key, confirmed_value, merged_value in zip(LABEL_KEYS, confirmed, merged)
            if confirmed_value != merged_value
        ]
        return merged, " ".join(predicted_keys)


@dataclass(frozen=True)
class Removal:
    """The paths that one argument of `Index.remove` selects.

    `literal_paths` is the file or directory itself, even if it no longer exists, and is empty for a
    manifest. `resolved_paths` is the current targets of its symbolic links or manifest rows.
    """

    source: str
    literal_paths: list[str]
    resolved_paths: list[str]

    @classmethod
    def from_source(cls, source: str) -> Self:
        """Expand a file, directory or manifest."""
        require_nonempty_path(source)
        literal_paths = []
        resolved_paths = []
        if not _is_manifest_source(source):
            literal_paths.append(_resolve_parent(source))
            resolved_paths.append(os.path.realpath(source))
        try:
            records = list_records(source)
        except UserError:
            if not literal_paths:
                raise
            records = []  # The source is deleted or empty, so only the index lists its images.
        prefixes = tuple(path + os.sep for path in literal_paths + resolved_paths)
        resolved_paths += [
            record.path for record in records if not record.path.startswith(prefixes)
        ]
        return cls(source, _filter_utf8_paths(literal_paths), _filter_utf8_paths(resolved_paths))


def convert_to_path_list(sources: Sources) -> list[str]:
    """Return a path or a sequence of paths as a list of strings."""
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    return [os.fspath(source) for source in sources]


def require_nonempty_path(path: PathLike) -> str:
    """Return `path` as a string, or raise UserError if it is empty.

    An empty path, as from an unset shell variable, would select the current directory.
    """
    if not os.fspath(path).strip():
        raise UserError(
            "A path is empty. Name a file or a directory; the current directory is `.`."
        )
    return os.fspath(path)


def list_records(sources: Sources) -> list[IndexRecord]:
    """Return one record, without a signature, for each image in files, directories and manifests."""
    records: dict[str, IndexRecord] = {}
    for source in map(require_nonempty_path, convert_to_path_list(sources)):
        root, images = _list_images(source)
        link_root = _resolve_parent(root)
        # Labels from a directory's names are only inferred: listing its parent would give others.
        has_explicit_labels = _is_manifest_source(source) or not os.path.isdir(source)
        for name, *label_values in zip(*images.all_columns):
            path = os.path.realpath(os.path.join(root, name))
            link = os.path.normpath(os.path.join(link_root, name))
            labels = Labels(*label_values)
            explicit = labels if has_explicit_labels else NO_LABELS
            inferred = NO_LABELS if has_explicit_labels else labels
            links: tuple[str, ...] = () if link == path else (link,)
            previous = records.get(path)
            if previous:
                explicit = explicit.fill_missing(previous.explicit)
                inferred = previous.inferred.fill_missing(inferred)
                links += previous.links
            records[path] = IndexRecord(path, explicit=explicit, inferred=inferred, links=links)
    return list(records.values())


def attach_file_signature(record: IndexRecord) -> IndexRecord:
    """Return a copy of `record` with its file's current signature."""
    try:
        "".join((record.path, *record.links)).encode()
        size, mtime_ns, ctime_ns, _ = read_file_signature(record.path)
    except (OSError, UnicodeEncodeError) as error:
        cause = getattr(error, "strerror", "its name is not UTF-8")
        raise UserError(
            f"Cannot read the image {record.path}: {cause}. Nothing was added."
        ) from None
    # Indexes store this string, which has no inode.
    return replace(record, signature=f"{size} {mtime_ns} {ctime_ns}")


def _filter_utf8_paths(paths: list[str]) -> list[str]:
    """Drop the paths that SQLite cannot store."""
    return [path for path in paths if path == path.encode(errors="replace").decode()]


def _is_image(source: str) -> bool:
    return is_image_name(os.path.basename(source)) and not os.path.isdir(source)


def _is_manifest_source(source: str) -> bool:
    return not _is_image(source) and bool(os.path.isfile(source) or find_manifest(source))


def _list_images(source: str) -> tuple[Path, ImageTable]:
    """Return the root directory of `source`, and its images with paths relative to that root."""
    if _is_image(source):
        return Path(source).parent, ImageTable.from_paths([os.path.basename(source)])
    return list_source_images(source)[:2]


def _resolve_parent(path: PathLike) -> str:
    """Return the real path, without following a symbolic link in the last component."""
    path = Path(path).absolute()
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))
