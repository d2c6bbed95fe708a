"""Import user code: the arguments of `--import`, and the entry points of installed packages."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from fastvehicle.utils.errors import UserError

ENTRY_POINT_GROUP = "fastvehicle.plugins"
_imported_names: list[str] = []
_entry_points_loaded = False


def get_imported_plugins() -> list[str]:
    """Return the names passed to `load_plugins`, so that a subprocess can import them too."""
    return list(_imported_names)


def load_plugins(names: Iterable[str] = ()) -> None:
    """Import the installed plugins, then the files or modules in `names`. Each runs once."""
    global _entry_points_loaded
    if not _entry_points_loaded:
        from importlib.metadata import entry_points

        _entry_points_loaded = True  # Set first, since a plugin imports this package.
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            _import_plugin(entry_point.module, f"The installed plugin {entry_point.name}")
    for name in names:
        path = Path(name).expanduser()
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            _import_file(path.absolute())
            _imported_names.append(str(path.absolute()))
        else:
            _import_plugin(name, f"--import {name}", Path.cwd())
            _imported_names.append(name)


def _import_file(path: Path) -> None:
    """Import a file or package by name, so that it can import its siblings and be pickled."""
    if not (path.is_dir() or (path.is_file() and path.suffix == ".py")):
        raise UserError(f"--import {path}: there is no such Python file or package.")
    if "." in path.stem:
        raise UserError(
            f"--import {path}: Python cannot import a name with a dot in it. Rename it."
        )
    namespace = vars(_import_plugin(path.stem, f"--import {path}", path.parent))
    module_paths = [namespace.get("__file__"), *namespace.get("__path__", ())]
    if not any(module_path and path.samefile(module_path) for module_path in module_paths):
        raise UserError(f"--import {path}: another module is named {path.stem} already. Rename it.")


def _import_plugin(module: str, origin: str, directory: Path | None = None) -> object:
    # Append, so that a file in `directory` cannot shadow a library.
    if directory and str(directory) not in sys.path:
        sys.path.append(str(directory))
    try:
        return import_module(module)
    except ModuleNotFoundError as error:  # Any other failure needs its traceback.
        raise UserError(f"{origin} cannot be imported: {error}.") from None
