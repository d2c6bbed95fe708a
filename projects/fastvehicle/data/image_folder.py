"""Read a directory of images whose subdirectories or file names encode the labels.

`scan_directory` lists the images, `infer_layouts` determines which directory levels are identities
and cameras, and `read_image_directory` combines the two.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import permutations
from pathlib import Path

from fastvehicle.data.dataset import ImageTable
from fastvehicle.data.labels import has_cameras
from fastvehicle.data.splitting import SPLITS, UnsplitDataset
from fastvehicle.utils.errors import (
    FEATURE_FILE,
    TEXT_FILE,
    TORCH_FILE,
    DatasetError,
    FileError,
    format_truncated_list,
    get_file_type,
)
from fastvehicle.utils.image import is_image_name
from fastvehicle.utils.io import PathLike

# The directories that contain an image, outermost first, excluding those of splits.
PathParts = tuple[str, ...]
# The meaning of each directory level, such as (CAMERA_LEVEL, ID_LEVEL). The layout (FILE_NAMES,)
# takes the labels from VeRi-style file names.
Layout = tuple[str, ...]
ID_LEVEL = "{id}"
CAMERA_LEVEL = "{camera}"
ANY_LEVEL = "{any}"
FILE_NAMES = "{id}_c{camera}"
MAX_SUGGESTED_LAYOUTS = 6
VERI_NAME = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)

_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_NON_IMAGE_NAMES = ("thumbs.db", "icon\r", "readme", "license")
_SPLIT_DIRECTORY = re.compile(r"(?:bounding_box_|images?_)?([a-z]+?)(?:[_ -]?(?:images|set))?")
_MARKET1501_UNUSED_DIRECTORY = "gt_bbox"


class _LevelRole(Enum):
    """What the directories at one depth represent, according to their names."""

    VEHICLES = auto()
    CAMERAS = auto()
    TRACKS = auto()  # Tracks or clips: subsets of a vehicle's images, or one vehicle each.
    GROUPS = auto()  # Days or file categories: never vehicles, unless the user's layout says so.
    AMBIGUOUS = auto()  # Names such as car3_cam1.
    UNKNOWN = auto()


_CAMERA = r"(?:(?:dash|web|ip|body|traffic|street|road)?(?:camera|cam)|cctv)"
_NUMBER = r"[\W_]*\d+"
_DATE = r"(?:19|20)\d\d[-_.]\d\d[-_.]\d\d"
_TIME = r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:\D.*)?"
_WORDS = r"(?:[\W_]+[a-z]+)"
_ROLE_PATTERNS = {
    _LevelRole.VEHICLES: rf"(?:vehicle|veh|car|truck|bus|van|identity|id|v)(?:[\W_]*id)?{_NUMBER}|-1",
    _LevelRole.CAMERAS: rf"{_CAMERA}(?:{_NUMBER}|{_WORDS}|[a-z]){_WORDS}?|[a-z]+[\W_]{_CAMERA}(?:{_NUMBER})?",
    _LevelRole.GROUPS: rf"{_DATE}|(?:day|week|batch){_NUMBER}|(?:image|img|photo|crop|frame|mask)s?",
    _LevelRole.TRACKS: rf"(?:track|tracklet|clip|video|seq|session|visit|pass|part|day)[\W_\d].*|{_TIME}",
}
_CAMERA_WORD = re.compile(rf"(?<![a-z]){_CAMERA}(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class DirectoryListing:
    """A directory's images, and its `skipped` entries by reason. Paths are relative and sorted."""

    images: list[str]
    skipped: dict[str, list[str]]


@dataclass(frozen=True)
class DirectoryTree:
    """Each image's directories, and the labels in its file name, or "" if that is not VeRi-style."""

    directories: Sequence[PathParts]
    file_identities: list[str]
    file_cameras: list[str]

    def get_level(self, depth: int) -> list[str]:
        """Return each image's directory name at `depth`, or "" if its path is shorter."""
        return [names[depth] if len(names) > depth else "" for names in self.directories]

    def get_labels(self, layout: Layout) -> tuple[list[str], list[str]]:
        """Return each image's identity and each image's camera under `layout`."""
        cameras = self.file_cameras
        if CAMERA_LEVEL in layout:
            cameras = self.get_level(layout.index(CAMERA_LEVEL))
        if ID_LEVEL in layout:
            return self.get_level(layout.index(ID_LEVEL)), cameras
        if FILE_NAMES in layout:
            return self.file_identities, cameras
        return [""] * len(self.file_identities), cameras


def scan_directory(directory: PathLike) -> DirectoryListing:
    """List the images below `directory`, following symbolic links.

    Every other entry is reported in `skipped`, except hidden, system, text and model files.
    """
    images = []
    unsupported_files = []
    unreadable_directories = []
    repeated_directories = []
    visited = set()
    root = os.path.join(directory, "")

    def get_relative_prefix(path: str) -> str:
        return os.path.join(path, "")[len(root) :].replace(os.sep, "/")

    def handle_error(error: OSError) -> None:
        prefix = get_relative_prefix(error.filename)
        if not prefix:
            raise FileError(f"Cannot read {directory}: {error.strerror}.")
        unreadable_directories.append(prefix)

    for parent, subdirectories, file_names in os.walk(root, onerror=handle_error, followlinks=True):
        prefix = get_relative_prefix(parent)
        real_path = os.path.realpath(parent)
        if real_path in visited:
            repeated_directories.append(prefix)
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in _SYSTEM_DIRECTORIES
        )
        for name in file_names:
            if is_image_name(name):
                images.append(prefix + name)
            elif _is_possible_image(name):
                unsupported_files.append(prefix + name)
    paths_by_reason = {
        "Files skipped until they are converted to JPEG or PNG, with that suffix": unsupported_files,
        "Directories skipped because their permissions deny reading": unreadable_directories,
        "Directories skipped because a link leads to them twice": repeated_directories,
    }
    skipped = {reason: sorted(paths) for reason, paths in paths_by_reason.items() if paths}
    return DirectoryListing(sorted(images), skipped)


def _is_possible_image(name: str) -> bool:
    if name.startswith(".") or name.lower() in _NON_IMAGE_NAMES:
        return False
    return get_file_type(name) not in (TEXT_FILE, FEATURE_FILE, TORCH_FILE)


def infer_layouts(tree: DirectoryTree) -> list[Layout]:
    """Return the plausible layouts of `tree`. There is exactly one if it is unambiguous."""
    levels = [tree.get_level(depth) for depth in range(max(map(len, tree.directories)))]
    level_names = [set(level) - {""} for level in levels]
    roles = [_classify_level(names) for names in level_names]
    for depth in range(1, len(roles)):
        if roles[depth] is _LevelRole.UNKNOWN and _is_track_level(levels, depth, roles[depth - 1]):
            roles[depth] = _LevelRole.TRACKS
    varying_depths = [depth for depth, names in enumerate(level_names) if len(names) > 1]
    identities = tree.file_identities
    all_veri_style = all(identities)
    directory_layouts = _infer_directory_layouts(
        roles, varying_depths, use_cameras=not all_veri_style
    )
    if 2 * identities.count("") >= len(identities):
        return directory_layouts
    if all_veri_style:
        for depth, level in enumerate(levels):
            if all(level) and _is_bijection(level, identities):
                return [_build_layout(depth)]
    # A level that only groups the images by day or by camera does not conflict with the file names.
    has_conflicting_level = any(
        roles[depth] not in (_LevelRole.CAMERAS, _LevelRole.GROUPS)
        and not _is_bijection(levels[depth], identities)
        and not _is_bijection(levels[depth], tree.file_cameras)
        for depth in varying_depths
    )
    if not has_conflicting_level and all_veri_style:
        return [(FILE_NAMES,)]
    if has_conflicting_level and (_LevelRole.VEHICLES in roles or _has_counters_in_names(tree)):
        return directory_layouts
    return [(FILE_NAMES,), *directory_layouts]


def _has_counters_in_names(tree: DirectoryTree) -> bool:
    """Return whether the file names' identities are constant or never recur in another view.

    Such numbers, like those of frames or tracks, cannot form a test split.
    """
    identities = tree.file_identities
    views = tree.file_cameras if has_cameras(tree.file_cameras) else range(len(identities))
    pairs = [(identity, view) for identity, view in set(zip(identities, views)) if identity]
    return len(dict(pairs)) in (1, len(pairs))


def _classify_level(names: set[str]) -> _LevelRole:
    for role, pattern in _ROLE_PATTERNS.items():
        if all(map(re.compile(pattern, re.IGNORECASE).fullmatch, names)):
            return role
    camera_name_count = sum(bool(_CAMERA_WORD.search(name)) for name in names)
    return _LevelRole.AMBIGUOUS if 2 * camera_name_count > len(names) else _LevelRole.UNKNOWN


def _is_track_level(levels: list[list[str]], depth: int, parent_role: _LevelRole) -> bool:
    """Return whether the level at `depth` only subdivides the images of a vehicle.

    It does if few images are that deep, or if none of its names occurs under two vehicles.
    """
    parents = levels[depth - 1]
    level = levels[depth]
    if 2 * (level.count("") - parents.count("")) > len(level):
        return True
    pairs = [pair for pair in set(zip(level, parents)) if all(pair)]
    if parent_role is _LevelRole.VEHICLES and len(pairs) == len(dict(pairs)):
        return True
    return len(pairs) > 1 and _is_bijection(level, parents)


def _infer_directory_layouts(
    roles: list[_LevelRole], varying_depths: list[int], use_cameras: bool
) -> list[Layout]:
    """Return the plausible layouts that take the identities from directory names.

    `varying_depths` are the levels with more than one distinct name.
    """
    camera_depths = [depth for depth, role in enumerate(roles) if role is _LevelRole.CAMERAS]
    vehicle_depths = [depth for depth, role in enumerate(roles) if role is _LevelRole.VEHICLES]
    camera_depth = camera_depths[0] if camera_depths and use_cameras else None
    candidate_depths = [depth for depth in varying_depths if depth not in camera_depths[:1]]
    if not candidate_depths:  # There is at most one vehicle.
        if vehicle_depths:
            return [_build_layout(vehicle_depths[0], camera_depth)]
        if roles and not camera_depths and roles[0] is not _LevelRole.GROUPS:
            return [_build_layout(0, camera_depth)]
        return [_build_layout(None, camera_depth)]

    first_depth, *deeper_depths = candidate_depths
    if vehicle_depths and vehicle_depths[0] < first_depth:
        first_depth = vehicle_depths[0]
        deeper_depths = candidate_depths
    identity_roles = [_LevelRole.VEHICLES, _LevelRole.UNKNOWN]
    if not camera_depths:  # Track numbers restart in each camera, so they are no identities there.
        identity_roles.append(_LevelRole.TRACKS)
    subdivision_roles = (_LevelRole.TRACKS, _LevelRole.GROUPS)
    has_only_subdivisions = all(roles[depth] in subdivision_roles for depth in deeper_depths)
    if roles[first_depth] in identity_roles and has_only_subdivisions:
        return [_build_layout(first_depth, camera_depth)]
    if not deeper_depths:
        unlabeled_layout = _build_layout(
            None, first_depth if camera_depth is None else camera_depth
        )
        return [_build_layout(first_depth, camera_depth), unlabeled_layout]

    # Each pair is (identity depth, camera depth). Levels that are named like vehicles come first.
    depth_pairs: list[tuple[int, int | None]] = []
    if camera_depth is None:
        depth_pairs += permutations(candidate_depths, 2)
    depth_pairs += [(depth, camera_depth) for depth in candidate_depths]
    depth_pairs.sort(key=lambda pair: pair[0] not in vehicle_depths)
    return [_build_layout(*pair) for pair in depth_pairs]


def _build_layout(identity_depth: int | None, camera_depth: int | None = None) -> Layout:
    levels = {}
    if identity_depth is not None:
        levels[identity_depth] = ID_LEVEL
    if camera_depth is not None:
        levels[camera_depth] = CAMERA_LEVEL
    return tuple(levels.get(depth, ANY_LEVEL) for depth in range(max(levels, default=0) + 1))


def _is_bijection(directory_names: list[str], labels: list[str]) -> bool:
    """Return whether directory names map one-to-one to labels, among the images that have both."""
    pairs = [pair for pair in set(zip(directory_names, labels)) if all(pair)]
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def split_layout(source: Path) -> tuple[Path, Layout]:
    """Split a path such as `photos/{camera}/{id}` into the directory and the layout, or ()."""
    layout: Layout = ()
    directory = source
    while re.search(r"\{.*\}", directory.name) and not os.path.exists(directory):
        layout = (directory.name, *layout)
        directory = directory.parent
    is_directory_layout = (
        {ID_LEVEL, CAMERA_LEVEL, ANY_LEVEL}.issuperset(layout)
        and layout.count(ID_LEVEL) < 2
        and layout.count(CAMERA_LEVEL) < 2
    )
    if not (is_directory_layout or layout == (FILE_NAMES,)):
        raise DatasetError(
            f"{source} does not exist, and is not a valid layout. After the directory, name its "
            f"levels with {ID_LEVEL}, {CAMERA_LEVEL} (once each) and {ANY_LEVEL}, or write "
            f"{FILE_NAMES} for VeRi-style file names."
        )
    return directory, layout


def read_image_directory(source: Path, layout: Layout = ()) -> UnsplitDataset:
    """List the images below `source` in path order, labeled by `layout` or by the inferred layout."""
    listing = scan_directory(source)
    paths = listing.images
    skipped = listing.skipped
    if not paths:
        causes = "".join(
            f" {reason}: {format_truncated_list(items)}." for reason, items in skipped.items()
        )
        raise DatasetError(f"{source} contains no images.{causes}")

    parents = [path.rpartition("/")[0] for path in paths]
    parsed_parents = _parse_split_directories(set(parents))
    if any(split for split, _ in parsed_parents.values()):
        unused_parents = {
            parent
            for parent, (_, names) in parsed_parents.items()
            if names == (_MARKET1501_UNUSED_DIRECTORY,)
        }
        unused_paths = [path for path, parent in zip(paths, parents) if parent in unused_parents]
        if unused_paths:
            skipped["Images skipped because Market-1501's protocol does not use them"] = (
                unused_paths
            )
            paths = [path for path, parent in zip(paths, parents) if parent not in unused_parents]
            parents = [parent for parent in parents if parent not in unused_parents]
    splits = [parsed_parents[parent][0] for parent in parents]
    name_matches = [VERI_NAME.match(path, path.rfind("/") + 1) for path in paths]
    tree = DirectoryTree(
        directories=[parsed_parents[parent][1] for parent in parents],
        file_identities=[match[1] if match else "" for match in name_matches],
        file_cameras=[str(int(match[2])) if match else "" for match in name_matches],
    )
    unlabeled = ImageTable.from_paths(paths, cameras=tree.file_cameras)
    unsplit = UnsplitDataset(source, source.absolute(), unlabeled, splits, skipped=skipped)
    if any(splits) and not all(splits):
        message = (
            f"{source} has split directories, but {paths[splits.index('')]} is in none of them. "
            "Move it into train, val, query, gallery or test."
        )
        return replace(unsplit, ambiguity_message=message)

    candidates = [layout] if layout else infer_layouts(tree)
    if len(candidates) > 1:
        message = _describe_ambiguity(source, paths, tree, candidates)
        return replace(unsplit, ambiguity_message=message)
    labels, cameras = tree.get_labels(candidates[0])
    if (ID_LEVEL in layout or FILE_NAMES in layout) and not any(labels):
        raise DatasetError(
            f"No image in {source} has an identity under {'/'.join(layout)}. Correct the layout."
        )
    if CAMERA_LEVEL in layout and not any(cameras):
        raise DatasetError(
            f"No image in {source} is as deep as {'/'.join(layout)}. Correct the layout."
        )
    example_row = next((row for row, label in enumerate(labels) if label), 0)
    description = (
        f"{source} is read as {_format_layout(source, candidates[0])}: "
        f"{paths[example_row]} has {_describe_labels(labels[example_row], cameras[example_row])}."
    )
    images = ImageTable.from_paths(paths, labels=labels, cameras=cameras)
    return replace(unsplit, images=images, description=description)


def _parse_split_directories(parents: Collection[str]) -> dict[str, tuple[str, PathParts]]:
    """Map each directory in `parents` to its split, or "", and its path within that split.

    The split directories may be nested in directories that contain nothing else.
    """
    components = {parent: tuple(filter(None, parent.split("/"))) for parent in parents}
    depth = 0
    while True:
        level_names = {names[depth] for names in components.values() if len(names) > depth}
        splits = {name: _parse_split_name(name) for name in level_names}
        if any(splits.values()):
            break
        if len(level_names) != 1:
            return {parent: ("", names) for parent, names in components.items()}
        depth += 1
    if "gallery" in splits.values():
        splits.update({name: "query" for name in level_names if name.lower() == "probe"})
    if "query" in splits.values() and "gallery" not in splits.values():
        splits.update({name: "gallery" for name in level_names if splits[name] == "test"})
    parsed_parents = {}
    for parent, names in components.items():
        split = splits[names[depth]] if len(names) > depth else ""
        remaining = names[depth + 1 :] if split else names[depth:]
        if split in ("test", "val") and remaining:
            nested_split = _parse_split_name(remaining[0])
            if nested_split in ("query", "gallery"):
                remaining = remaining[1:]
                if split == "test":
                    split = nested_split
        parsed_parents[parent] = (split, remaining)
    return parsed_parents


def _parse_split_name(directory_name: str) -> str:
    """Return the split for a name such as `bounding_box_train`, or "" for any other name."""
    regex_match = _SPLIT_DIRECTORY.fullmatch(directory_name.lower())
    return SPLITS.get(regex_match[1], "") if regex_match else ""


def _format_layout(source: Path, layout: Layout) -> str:
    return f'"{source.joinpath(*layout)}"'


def _describe_labels(identity: str, camera: str) -> str:
    identity_text = f"identity {identity}" if identity else "no identity"
    camera_text = f"camera {camera}" if camera else "no camera"
    return f"{identity_text} and {camera_text}"


def _describe_ambiguity(
    source: Path, paths: Sequence[str], tree: DirectoryTree, layouts: Sequence[Layout]
) -> str:
    """Return a message that lists `layouts`, with the labels that each gives the deepest image."""
    depths = list(map(len, tree.directories))
    example_row = depths.index(max(depths))
    choices = []
    for layout in layouts[:MAX_SUGGESTED_LAYOUTS]:
        labels, cameras = tree.get_labels(layout)
        example = _describe_labels(labels[example_row], cameras[example_row])
        choices.append(f"{_format_layout(source, layout)} ({example})")
    message = f"The layout of {source} is ambiguous."
    if (FILE_NAMES,) in layouts and not all(tree.file_identities):
        outlier = paths[tree.file_identities.index("")]
        message += f" {outlier} is not named like 0123_c004_0.jpg, as most others are."
    return (
        f"{message} Write a manifest, or pass one of these paths, shown with the labels of "
        f"{paths[example_row]}: {'; '.join(choices)}."
    )
