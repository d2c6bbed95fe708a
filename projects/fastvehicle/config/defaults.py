"""The config keys of fastvehicle and of plugins, and the custom code that a config depends on."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastvehicle.backends.device import get_default_device
from fastvehicle.compat.internals import get_registry_entries
from fastvehicle.config.recipe_registry import find_recipe, load_recipes
from fastvehicle.data.catalog import get_default_root
from fastvehicle.modeling.registry import LOSS_REGISTRY, SAMPLER_REGISTRY
from fastvehicle.ranking.fusion import RULES
from fastvehicle.utils import plugins
from fastvehicle.utils.errors import UnknownNameError
from fastvehicle.utils.image import Preprocess
from fastvehicle.utils.io import flatten_config

from fastreid import config
from fastreid.config import CfgNode

AddKeys = Callable[[CfgNode], None]
_key_adders: dict[tuple[str, str], AddKeys] = {}


def register_config(add_keys: AddKeys) -> AddKeys:
    """Decorate a function that adds your own keys to a config. Every new config then has them.

    Args:
        add_keys: Takes the config, and sets each key to its default.

    Example:
        >>> @fastvehicle.register_config
        ... def add_keys(cfg):
        ...     cfg.MODEL.HEADS.STRIPES = 4
        >>> fastvehicle.get_cfg().MODEL.HEADS.STRIPES
        4
    """
    _key_adders[add_keys.__module__, add_keys.__qualname__] = add_keys
    return add_keys


def get_key_adders() -> list[AddKeys]:
    """Return the functions passed to `register_config`, including those of installed plugins."""
    plugins.load_plugins()
    return list(_key_adders.values())


def get_import_source(component: Any) -> str:
    """Return the `--import` argument that defines a class or function, or "" if it is built in."""
    module_name = getattr(inspect.getmodule(component), "__name__", "fastvehicle")
    top_module = sys.modules.get(module_name.partition(".")[0])
    if not top_module or top_module.__name__ in ("fastvehicle", "fastreid"):
        return ""
    file = getattr(top_module, "__file__", None)
    if module_name in ("__main__", "__mp_main__"):
        return str(Path(file).absolute()) if file else "a notebook or an interactive session"
    is_package = hasattr(top_module, "__path__")
    if file and not is_package and "site-packages" not in file:
        return str(Path(file).absolute())
    return module_name


def list_config_components(cfg: CfgNode) -> list[Any]:
    """Return the registered classes and functions that `cfg` names."""
    from fastreid.data.datasets import DATASET_REGISTRY
    from fastreid.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, REID_HEADS_REGISTRY

    model = cfg.MODEL
    names_by_registry = (
        (META_ARCH_REGISTRY, [model.META_ARCHITECTURE]),
        (BACKBONE_REGISTRY, [model.BACKBONE.NAME]),
        (REID_HEADS_REGISTRY, [model.HEADS.NAME]),
        (LOSS_REGISTRY, model.LOSSES.NAME),
        (SAMPLER_REGISTRY, [cfg.DATALOADER.SAMPLER_TRAIN]),
        (DATASET_REGISTRY, [*cfg.DATASETS.NAMES, *cfg.DATASETS.TESTS]),
    )
    components = []
    for registry, names in names_by_registry:
        entries = get_registry_entries(registry)
        components += [entries.get(name) for name in names]
    rule = RULES.get(cfg.TEST.FUSION.METHOD)
    if rule:
        components.append(rule.weight)
    return [component for component in components if component]


@contextmanager
def add_import_hint(sources: Any) -> Iterator[None]:
    """Extend an UnknownNameError with how to import `sources`, the config's NEEDS_CODE."""
    try:
        yield
    except UnknownNameError as error:
        if sources and isinstance(sources, list | tuple):
            advice = (
                f". This run was made with code of its own, from {' and '.join(map(str, sources))}. "
                "If you trust that code, add it with --import FILE_OR_MODULE, or in Python import "
                "it first."
            )
        elif error.has_suggestion:
            raise
        else:
            hint = "If it comes from your own code, add that with --import FILE_OR_MODULE."
            advice = f"{error.advice} {hint}"
        raise UnknownNameError(error.problem, advice, has_suggestion=True) from None


def add_vehicle_config(cfg: CfgNode) -> None:
    """Add fastvehicle's keys to a fast-reid config, and its networks to fast-reid's registries.

    docs/config.md describes the keys. Once fastvehicle is imported, fast-reid's `get_cfg` does this
    by itself, and doing it again changes nothing.

    Args:
        cfg: The config to add to, before any file is merged into it.

    Example:
        >>> from fastreid.config import get_cfg
        >>> cfg = get_cfg()
        >>> fastvehicle.add_vehicle_config(cfg)
        >>> cfg.TEST.FUSION.METHOD
        'mean'
    """
    if "NEEDS_CODE" not in cfg:
        _add_builtin_keys(cfg)
    for add_keys in get_key_adders():
        extended_cfg = cfg.clone()
        add_keys(extended_cfg)
        _fill_defaults(cfg, extended_cfg)


def _add_builtin_keys(cfg: CfgNode) -> None:
    cfg.SEED = 0
    cfg.PAPER = ""
    cfg.NEEDS_CODE = []
    cfg.MODEL.PRECISION = ""
    cfg.MODEL.COMPILE = "auto"
    cfg.DATASETS.update(ROOT=get_default_root(), MANIFEST="", VAL_FRACTION=0.0)
    if cfg.MODEL.DEVICE == "cuda":
        cfg.MODEL.DEVICE = get_default_device()
    cfg.SOLVER.update(CHECKPOINT_SECONDS=60.0, KEEP_BEST=False, PATIENCE=0)
    cfg.TEST.update(AP="step", CENTRE_CAMERAS=False, TRACKS="", REFINE=False, TRAVEL_TIMES=False)
    cfg.TEST.PCA = CfgNode({"DIM": 0, "WHITEN": 0.5, "VIEWS": 4, "TOTAL": 0.0})
    cfg.TEST.FUSION = CfgNode({"MEMBERS": [], "METHOD": "mean", "WEIGHTS": []})
    cfg.TEST.FUSION.update(FILTER="", ATTRIBUTES="", CORRELATION=True)
    for recipe in load_recipes():
        recipe.add_config(cfg)


def get_cfg() -> CfgNode:
    """Return a new config with the default keys of fast-reid, fastvehicle and `register_config`.

    Example:
        >>> cfg = fastvehicle.get_cfg()
        >>> cfg.merge_from_list(["TEST.PCA.DIM", 256])
        >>> cfg.TEST.PCA.DIM
        256
    """
    return config.get_cfg()  # compat/patches.py makes it call `add_vehicle_config`.


def get_fastreid_cfg() -> CfgNode:
    """Return fast-reid's defaults, without fastvehicle's keys."""
    return config.get_cfg.__wrapped__()


def find_unused_plugin_keys(cfg: CfgNode) -> set[str]:
    """Return the keys of loaded plugins from which `cfg` uses no component and changes no key."""
    unused_keys: set[str] = set()
    for add_keys in get_key_adders():
        if get_import_source(add_keys) not in list_required_code(cfg):
            unused_keys.update(_get_added_keys(add_keys))
    return unused_keys


def list_required_code(cfg: CfgNode) -> list[str]:
    """Return the custom files and modules that define a component or a changed key of `cfg`."""
    values = dict(flatten_config(cfg))
    used_key_adders = []
    for add_keys in get_key_adders():
        defaults = _get_added_keys(add_keys)
        if any(values.get(key, default) != default for key, default in defaults.items()):
            used_key_adders.append(add_keys)
    components = [*list_config_components(cfg), *used_key_adders]
    recipe = find_recipe(cfg)
    if recipe:
        components.append(type(recipe))
    return sorted(set(map(get_import_source, components)) - {""})


def _get_added_keys(add_keys: AddKeys) -> dict[str, Any]:
    """Return the dotted keys that `add_keys` adds, with their defaults."""
    cfg = get_fastreid_cfg()
    _add_builtin_keys(cfg)
    builtin_keys = dict(flatten_config(cfg))
    add_keys(cfg)
    return {key: value for key, value in flatten_config(cfg) if key not in builtin_keys}


def _fill_defaults(node: CfgNode, defaults: CfgNode) -> None:
    for key, value in defaults.items():
        if isinstance(node.setdefault(key, value), dict):
            _fill_defaults(node[key], value)


def make_editable_copy(cfg: CfgNode) -> CfgNode:
    """Return an unfrozen copy of `cfg`, with defaults for any missing keys."""
    cfg = cfg.clone()
    cfg.defrost()
    _fill_defaults(cfg, get_cfg())
    return cfg


def build_preprocess(cfg: CfgNode) -> Preprocess:
    """Return the resize and crop that `cfg` applies to test images."""
    crop = cfg.INPUT.CROP
    return Preprocess(tuple(cfg.INPUT.SIZE_TEST), tuple(crop.SIZE) if crop.ENABLED else ())
