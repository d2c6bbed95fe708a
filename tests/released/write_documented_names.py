"""Write documented_names.json. Run it only with commit c43aefc on PYTHONPATH."""

import argparse
import inspect
import json
import pkgutil
from pathlib import Path

import fastvehicle
from fastvehicle.cli.main import build_parser

RECIPE_HOOKS = "add_config applies augmentations fill_in fusion hooks identities networks rows"
IMPORT_PATHS = [
    *(f"fastvehicle:{name}" for name in fastvehicle.__all__),
    "fastvehicle.ranking.fusion:RULES",
    "fastvehicle.ranking.fusion:Rule",
    "fastvehicle.engine.recipes:RECIPE_REGISTRY",
    "fastvehicle.engine.recipes:Recipe",
    *(f"fastvehicle.engine.recipes:Recipe.{name}" for name in RECIPE_HOOKS.split()),
    "fastvehicle.data.footage:synthetic_footage",
    "fastvehicle.workflows.train:run",
    "fastvehicle.gmbff.head:BranchHead",
    "fastvehicle.cli.main:program",
]


def list_parameters(function):
    """Return the parameter names in order, with "*" before the keyword-only ones."""
    if not callable(function) or function is fastvehicle.UserError:
        return []
    names = []
    target = function.__init__ if inspect.isclass(function) else function
    for parameter in inspect.signature(target).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and parameter.name != "self":
            names.append(parameter.name)
    return names


def list_flags():
    """Return each command's flags. A flag with choices appears once for each, as FLAG=CHOICE."""
    actions = build_parser()._actions
    commands = next(action for action in actions if isinstance(action, argparse._SubParsersAction))
    flags = {}
    for name, parser in commands.choices.items():
        flags[name] = []
        for action in parser._actions:
            for flag in action.option_strings:
                flags[name] += [flag, *(f"{flag}={choice}" for choice in action.choices or ())]
    return flags


def list_config_keys(node, prefix=""):
    keys = []
    for name, value in node.items():
        if isinstance(value, dict):
            keys += list_config_keys(value, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys


def list_registered_names():
    from fastreid.data.datasets import DATASET_REGISTRY
    from fastreid.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, REID_HEADS_REGISTRY

    fastvehicle.get_cfg()  # Registers the recipes' components.
    registries = (META_ARCH_REGISTRY, BACKBONE_REGISTRY, REID_HEADS_REGISTRY, DATASET_REGISTRY)
    return {registry._name: sorted(registry._obj_map) for registry in registries}


if __name__ == "__main__":
    config_directory = Path(fastvehicle.__file__).parents[2] / "configs"
    groups = {
        "parameters": {path: list_parameters(pkgutil.resolve_name(path)) for path in IMPORT_PATHS},
        "flags": list_flags(),
        "registered": list_registered_names(),
        "config": {
            "keys": list_config_keys(fastvehicle.get_cfg()),
            "files": sorted(path.name for path in config_directory.glob("*.yml")),
        },
    }
    content = {
        group: {key: " ".join(names) for key, names in entries.items()}
        for group, entries in groups.items()
    }
    output_path = Path(__file__).with_name("documented_names.json")
    output_path.write_text(json.dumps(content, indent=1) + "\n")
