"""Make `import fastreid` work, and patch each of its modules as it is imported.

Standard library only: this runs on every `import fastvehicle`.
"""

import collections
import collections.abc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from os import path
from types import ModuleType
from typing import Any

from fastvehicle.compat.rewrites import has_rewrites, rewrite_source

BUNDLED_FASTREID_PATH = path.join(path.dirname(path.dirname(__file__)), "_fastreid")
_IMPORT_FAISS = (".evaluation.roc", ".utils.compute_dist", ".utils.faiss_utils")


def _patch_module(module: ModuleType) -> None:
    from fastvehicle.compat import patches  # It imports torch.

    patches.apply_patches(module)


def _restore_removed_names() -> None:
    """Restore two names that fast-reid imports and that torch and Python have removed."""
    six = ModuleType("torch._six")
    vars(six).update(string_classes=(str, bytes))
    sys.modules.setdefault("torch._six", six)
    vars(collections).setdefault("Mapping", collections.abc.Mapping)


class _LazyFaissModule(ModuleType):
    METRIC_L2 = 1  # One of fast-reid's default arguments reads this.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module("faiss"), name)


@contextmanager
def _defer_faiss_import(importer: str) -> Iterator[None]:
    """Give the module `importer` a lazy faiss. On macOS, faiss's OpenMP aborts beside torch's."""
    is_deferred = importer.endswith(_IMPORT_FAISS) and "faiss" not in sys.modules
    if is_deferred:
        sys.modules["faiss"] = _LazyFaissModule("faiss")
    try:
        yield
    finally:
        if is_deferred:
            del sys.modules["faiss"]


class _Finder:
    def find_spec(
        self, name: str, search_path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "fastreid":
            return None
        finders = [finder for finder in sys.meta_path if finder is not self]
        specs = (finder.find_spec(name, search_path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if name == "fastreid":
            _restore_removed_names()
            # An installed fast-reid takes precedence, but a namespace package does not.
            if spec is None or spec.origin is None:
                spec = PathFinder.find_spec(name, [BUNDLED_FASTREID_PATH])
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            original_exec_module = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                with _defer_faiss_import(name):
                    if has_rewrites(name) and (source := loader.get_source(name)):
                        code = compile(
                            rewrite_source(name, source), loader.get_filename(name), "exec"
                        )
                        exec(code, vars(module))
                    else:
                        original_exec_module(module)
                _patch_module(module)

            loader.exec_module = execute_and_patch
        return spec


def install_import_hook() -> None:
    """Add the import hook, unless an earlier import of this package has added it."""
    if any(type(finder).__module__ == __name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    if "fastreid" in sys.modules:
        _restore_removed_names()
        for name in [name for name in sys.modules if name.startswith("fastreid.")]:
            _patch_module(sys.modules[name])
