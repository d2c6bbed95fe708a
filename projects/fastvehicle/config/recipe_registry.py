"""The registry through which recipes add config keys and declare their effects.

Config code reads recipes from here, so that it does not import the training code that they use.
"""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from fastvehicle.compat.internals import get_registry_entries

from fastreid.config import CfgNode
from fastreid.utils.registry import Registry

RECIPE_REGISTRY = Registry("RECIPE")


@cache
def _discover_recipes() -> None:
    """Import the `recipe.py` of every subpackage that has one."""
    for directory in sys.modules["fastvehicle"].__path__:
        for file in sorted(Path(directory).glob("*/recipe.py")):
            import_module(f"fastvehicle.{file.parent.name}.recipe")


def load_recipes() -> list[Any]:
    """Return every registered `Recipe` subclass.

    The first call also adds the papers' networks and the Manifest dataset to fast-reid's registries.
    """
    _discover_recipes()
    return list(get_registry_entries(RECIPE_REGISTRY).values())


def find_recipe(cfg: CfgNode) -> Any:
    """Return an instance of the first registered recipe that applies to `cfg`, or None."""
    for recipe_class in load_recipes():
        recipe = recipe_class(cfg)
        if recipe.applies():
            return recipe
    return None
