"""Vehicle re-identification for fast-reid.

Importing this package needs only the standard library, and makes `import fastreid` work.
"""

from importlib import import_module
from typing import Any

from fastvehicle.compat import importer
from fastvehicle.utils.constants import VERSION

__version__ = VERSION

# The module that defines each public name. __init__.pyi repeats them for type checkers.
_MODULES = {
    "FeatureSet": "fastvehicle.ranking.features",
    "FusionEvaluator": "fastvehicle.engine.evaluator",
    "LOSS_REGISTRY": "fastvehicle.modeling.registry",
    "RankCorrelationHook": "fastvehicle.engine.evaluator",
    "Rerank": "fastvehicle.ranking.options",
    "SAMPLER_REGISTRY": "fastvehicle.modeling.registry",
    "UserError": "fastvehicle.utils.errors",
    "VehicleTrainer": "fastvehicle.workflows.trainer",
    "add_vehicle_config": "fastvehicle.config.defaults",
    "check": "fastvehicle.workflows.data",
    "crops": "fastvehicle.workflows.data",
    "embed": "fastvehicle.workflows.evaluate",
    "evaluate": "fastvehicle.workflows.evaluate",
    "export": "fastvehicle.workflows.export",
    "get_cfg": "fastvehicle.config.defaults",
    "leaderboard": "fastvehicle.workflows.reports",
    "link": "fastvehicle.workflows.link",
    "load_features": "fastvehicle.ranking.feature_io",
    "load_model": "fastvehicle.engine.model_factory",
    "open_index": "fastvehicle.workflows.index",
    "rank": "fastvehicle.workflows.rank",
    "rank_correlation": "fastvehicle.workflows.evaluate",
    "register_config": "fastvehicle.config.defaults",
    "select": "fastvehicle.workflows.evaluate",
    "write_report": "fastvehicle.workflows.reports",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastvehicle' has no attribute {name!r}")
    from fastvehicle.utils.plugins import load_plugins

    load_plugins()
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES])


importer.install_import_hook()
