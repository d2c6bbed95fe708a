"""`UserError` and its subclasses, and helpers that build their messages.

File types are detected by suffix, so that an error can name the type of an unsupported file.
"""

import difflib
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass


class UserError(ValueError):
    """Invalid input that a user can correct. The message names the file or key, cause and remedy.

    The command line prints it as one line. In Python it is a ValueError.

    Example:
        >>> try:
        ...     fastvehicle.evaluate("a.npz", fusion="maen")
        ... except fastvehicle.UserError as error:
        ...     print(error)
        Unknown fusion 'maen': use mean, sfm, mfm, learned. Did you mean mean?
    """


class FileError(UserError):
    """A file cannot be read, parsed or written."""


class ConfigError(UserError):
    """A config file or an override is invalid."""


class DatasetError(UserError):
    """A dataset is missing, or its images or labels cannot be listed."""


class ScoringError(UserError):
    """A split cannot be scored with these members and options."""


class UnknownNameError(UserError):
    """A config key or a choice that is not registered, and that user code might define.

    `problem` names it, without a final period. `advice` is the rest of the message.
    `has_suggestion` is True if `advice` gives a likely correction.
    """

    def __init__(self, problem: str, advice: str = ".", has_suggestion: bool = False) -> None:
        super().__init__(problem, advice, has_suggestion)
        self.problem = problem
        self.advice = advice
        self.has_suggestion = has_suggestion

    def __str__(self) -> str:
        return self.problem + self.advice


def format_truncated_list(items: Sequence[object], limit: int = 3) -> str:
    """Join the first `limit` of `items` with commas, and append the count of the rest."""
    text = ", ".join(str(item) for item in items[:limit])
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" if `name` is a close match for one of `valid_names`, else ""."""
    spellings = {candidate.lower(): candidate for candidate in valid_names}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[matches[0]]}?" if matches else ""


def check_choice(parameter_name: str, value: str, choices: Sequence[str]) -> None:
    """Raise UnknownNameError, naming `parameter_name`, if `value` is not in `choices`."""
    if value not in choices:
        suggestion = format_suggestion(value, choices)
        advice = f": use {', '.join(choices)}.{suggestion}"
        raise UnknownNameError(f"Unknown {parameter_name} {value!r}", advice, bool(suggestion))


@dataclass(frozen=True)
class FileRole:
    """The purpose for which a file is read. `advice` lists the inputs that are accepted for it."""

    name: str
    advice: str


@dataclass(frozen=True)
class FileType:
    """A file format and its space-separated `suffixes`.

    `advice` describes how to convert such a file for one of `convertible_roles`.
    """

    name: str
    suffixes: str
    advice: str = ""
    convertible_roles: tuple[FileRole, ...] = ()


TEXT_ROLE = FileRole("text", "Expected a UTF-8 text file.")
DATASET_ROLE = FileRole("a manifest", "Expected a CSV file or a directory of images.")
IMAGE_ROLE = FileRole("an image", "Expected JPEG, PNG or another common image format.")
FEATURES_ROLE = FileRole("a feature file", "Expected an .npz, .mat or .pt file.")
MODEL_ROLE = FileRole("a model", "Expected a run directory, an export or CONFIG.yml:WEIGHTS.pth.")
MEMBER_ROLE = FileRole(
    "a member",
    "Expected an .npz, .mat or .pt feature file, a run directory, an export or "
    "CONFIG.yml:WEIGHTS.pth.",
)
_TABLE_ROLES = (TEXT_ROLE, DATASET_ROLE)
_IMAGE_ROLES = (IMAGE_ROLE, DATASET_ROLE)
_ARRAY_ROLES = (FEATURES_ROLE, MEMBER_ROLE)

_CSV_ADVICE = 'Save it as CSV (in Excel: "CSV UTF-8").'
_NPZ_ADVICE = (
    "Save features with numpy.savez or in a dict with torch.save, as query_f, query_label, "
    "query_cam, gallery_f, gallery_label and gallery_cam."
)
_JPEG_ADVICE = "Convert it to JPEG or PNG."

TEXT_FILE = FileType(
    "a text file", ".csv .tsv .txt .json .jsonl .xml .md .html .log .ini .yml .yaml"
)
IMAGE_FILE = FileType(
    "a single image", ".jpg .jpeg .jfif .png .webp .avif .bmp .tif .tiff .gif .ppm"
)
FEATURE_FILE = FileType("a file of features", ".npz .mat")
ARCHIVE_FILE = FileType(
    "an archive", ".zip .tar .gz .tgz .bz2 .xz .7z .rar", "Unpack it.", _TABLE_ROLES
)
TORCH_FILE = FileType(
    "a file of tensors",
    ".pt .pth .ckpt .pkl .safetensors",
    f"Pass weights with their config, as CONFIG.yml:WEIGHTS.pth. {_NPZ_ADVICE}",
    _ARRAY_ROLES,
)
_FILE_TYPES = (
    TEXT_FILE,
    IMAGE_FILE,
    FEATURE_FILE,
    ARCHIVE_FILE,
    TORCH_FILE,
    FileType("an Excel workbook", ".xlsx .xlsm .xlsb .xls", _CSV_ADVICE, _TABLE_ROLES),
    FileType("a spreadsheet", ".ods .numbers", _CSV_ADVICE, _TABLE_ROLES),
    FileType("a binary table", ".parquet .feather .arrow", "Save it as CSV.", _TABLE_ROLES),
    FileType("a single NumPy array", ".npy", _NPZ_ADVICE, _ARRAY_ROLES),
    FileType("an HDF5 file", ".h5 .hdf5", _NPZ_ADVICE, _ARRAY_ROLES),
    FileType("a graph without export.json", ".onnx .engine .trt .tflite"),
    FileType("a video", ".mp4 .mov .avi .mkv .webm", "Save its vehicles as images.", _IMAGE_ROLES),
    FileType("a HEIC image", ".heic .heif .hif", _JPEG_ADVICE, _IMAGE_ROLES),
    FileType(
        "an image in an unsupported format",
        ".jxl .jp2 .psd .tga .exr .svg .pdf .dng .cr2 .cr3 .nef .arw .raf .orf .rw2",
        _JPEG_ADVICE,
        _IMAGE_ROLES,
    ),
)
_FILE_TYPES_BY_SUFFIX = {
    suffix: file_type for file_type in _FILE_TYPES for suffix in file_type.suffixes.split()
}


def get_file_type(path: str | os.PathLike[str]) -> FileType | None:
    """Return the file type for the suffix of `path`, or None if the suffix is not recognized."""
    return _FILE_TYPES_BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def is_torch_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is an existing file with the suffix .pt or .pth."""
    return os.fspath(path).lower().endswith((".pt", ".pth")) and os.path.isfile(path)


def check_file_type(
    path: str | os.PathLike[str], role: FileRole, accepted_types: Container[FileType]
) -> None:
    """Raise FileError if `path` is a file of a recognized type that is not in `accepted_types`."""
    file_type = get_file_type(path)
    if file_type is None or file_type in accepted_types or not os.path.isfile(path):
        return
    if role in file_type.convertible_roles:
        raise FileError(f"{path} is {file_type.name}. {file_type.advice}")
    raise FileError(f"{path} is {file_type.name}, not {role.name}. {role.advice}")
