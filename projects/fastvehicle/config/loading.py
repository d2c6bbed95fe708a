"""Read config files and command-line overrides.

A value is converted to the type of its key's default. YAML's implicit typing is not used, since
it would silently change some values.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fastvehicle.config.defaults import add_import_hint, get_cfg, make_editable_copy
from fastvehicle.utils.errors import ConfigError, UnknownNameError, format_suggestion
from fastvehicle.utils.io import PathLike, flatten_config, read_text

from fastreid.config import CfgNode

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
SHIPPED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not SHIPPED_CONFIG_DIRECTORY.is_dir():  # A source checkout has them in the repository root.
    SHIPPED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parents[1] / "configs"

_FEATURE_KEY_PREFIXES = ("MODEL.", "INPUT.", "TEST.FLIP", "TEST.METRIC")
_TAG_PREFIX = "tag:yaml.org,2002:"
_IMPLICIT_TAGS = [_TAG_PREFIX + name for name in ("bool", "int", "float", "timestamp")]


class _Loader(yaml.SafeLoader):
    """Rejects conflicting duplicate keys, and leaves scalar values as strings.

    SafeLoader keeps the last of two sections, and reads `off` as False and a directory `010` as 8.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        first_entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for index, (key, value) in enumerate(node.value):
            earlier_key, earlier_value = first_entries.setdefault(str(key.value), (key, value))
            if str(earlier_value.value) != str(value.value):
                problem = f"{key.value} is also set on line {earlier_key.start_mark.line + 1}"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark, "Merge the two.")
            if value.tag in _IMPLICIT_TAGS:
                node.value[index] = (key, yaml.ScalarNode(_TAG_PREFIX + "str", value.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the nested mapping in `path`, or raise a ConfigError that names the invalid line."""
    text = read_text(path)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        line = error.problem_mark.line
        advice = (
            error.note or "Write plain YAML: check the indentation, colons and quotes up to there."
        )
        raise ConfigError(f"{path}, line {line + 1}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} is not a config: expected a mapping of keys to values.")
    return content


def find_config(name: PathLike, directory: Path = Path()) -> Path:
    """Return the file `name` relative to `directory`, or else the shipped config of that name."""
    path = Path(name).expanduser()
    fallback_path = path
    if path.parent in (Path(), Path("configs")):
        fallback_path = SHIPPED_CONFIG_DIRECTORY / path.name
    for candidate in (directory / path, fallback_path):
        if candidate.is_file():
            return candidate
    shipped_names = [file.name for file in SHIPPED_CONFIG_DIRECTORY.glob("*.yml")]
    suggestion = format_suggestion(path.name, shipped_names)
    raise ConfigError(f"There is no config file {directory / path}.{suggestion}")


def _iter_entries(path: Path, visited: tuple[Path, ...] = ()) -> Iterator[tuple[str, Any, str]]:
    """Yield the (key, value, file) entries of a config, those of its _BASE_ configs first."""
    if path.resolve() in visited:
        raise ConfigError(f"{path} is its own _BASE_.")
    content = read_yaml(path)
    base = content.pop("_BASE_", None)
    if base:
        yield from _iter_entries(find_config(str(base), path.parent), (*visited, path.resolve()))
    for key, value in flatten_config(content):
        yield key, value, str(path)


def load_config(name: PathLike, overrides: Sequence = (), for_inference: bool = False) -> CfgNode:
    """Read a config and KEY VALUE overrides.

    `for_inference` ignores unknown keys that cannot change a feature.
    """
    if len(overrides) % 2:
        raise ConfigError(f"Overrides are KEY VALUE pairs, but {overrides[-1]!r} has no value.")
    override_entries = [
        (*pair, "the command line") for pair in zip(overrides[::2], overrides[1::2])
    ]
    entries = [*_iter_entries(find_config(name)), *override_entries]
    values = {key: value for key, value, _ in entries}
    with add_import_hint(values.get("NEEDS_CODE")):
        return _merge_entries(get_cfg(), entries, for_inference)


def apply_settings(cfg: CfgNode, settings: Mapping[str, Any]) -> CfgNode:
    """Return a copy of `cfg` with the values of `settings`, which is keyed by dotted name."""
    entries = [(*item, "the run's spec") for item in settings.items()]
    with add_import_hint(cfg.get("NEEDS_CODE")):
        return _merge_entries(make_editable_copy(cfg), entries, for_inference=False)


def _merge_entries(
    cfg: CfgNode, entries: Sequence[tuple[str, Any, str]], for_inference: bool
) -> CfgNode:
    defaults = dict(flatten_config(cfg))
    cfg.MODEL.HEADS.SCALE = float(cfg.MODEL.HEADS.SCALE)
    defaults["MODEL.HEADS.SCALE"] = cfg.MODEL.HEADS.SCALE
    for key, value, origin in entries:
        if key not in defaults:
            if value is None and any(name.startswith(f"{key}.") for name in defaults):
                continue  # A section whose every line is commented out.
            if for_inference and (not key.startswith(_FEATURE_KEY_PREFIXES) or ".LOSSES." in key):
                continue
            hint = " Put flags first." if key[:1] == "-" else format_suggestion(key, defaults)
            raise UnknownNameError(f"Unknown config key {key} in {origin}", f".{hint}", bool(hint))
        converted = _convert_value(defaults[key], value, f"{key} in {origin}")
        # yacs evaluates strings, so a directory named 2024 must be passed in quotes.
        cfg.merge_from_list([key, repr(converted)])
    return cfg


def _convert_value(default: Any, value: Any, location: str) -> Any:
    """Convert `value` to the type of `default`. `location` names the key and its file in errors."""
    if isinstance(default, str) and not isinstance(value, list | tuple):
        return "" if value in (None, "''", '""') else str(value)
    if isinstance(value, str) and value.isdecimal():
        value = int(value)  # To YAML, a leading zero means octal.
    if isinstance(value, str):
        # YAML reads 1e-4 and ("VeRi",) as text, and a shell leaves [a,b] without quotes.
        for parse in (ast.literal_eval, yaml.safe_load):
            with suppress(ValueError, SyntaxError, yaml.YAMLError):
                value = parse(value)
                break
    number_types = (int, float)
    if isinstance(default, list | tuple):
        if isinstance(value, list | tuple):
            items = value
        elif value is None:
            items = []
        else:
            items = [value]
        if default and type(default[0]) in number_types:
            items = [
                item if type(item) in number_types else _convert_value(default[0], item, location)
                for item in items
            ]
        return type(default)(items)
    if type(value) is type(default) or (type(default) is float and type(value) in number_types):
        return type(default)(value)
    raise ConfigError(f"{location} must be of type {type(default).__name__}, not {value!r}.")
