# The names that __init__.py imports on first use, for editors and type checkers.
from fastvehicle.config.defaults import add_vehicle_config as add_vehicle_config
from fastvehicle.config.defaults import get_cfg as get_cfg
from fastvehicle.config.defaults import register_config as register_config
from fastvehicle.engine.evaluator import FusionEvaluator as FusionEvaluator
from fastvehicle.engine.evaluator import RankCorrelationHook as RankCorrelationHook
from fastvehicle.engine.model_factory import load_model as load_model
from fastvehicle.modeling.registry import LOSS_REGISTRY as LOSS_REGISTRY
from fastvehicle.modeling.registry import SAMPLER_REGISTRY as SAMPLER_REGISTRY
from fastvehicle.ranking.feature_io import load_features as load_features
from fastvehicle.ranking.features import FeatureSet as FeatureSet
from fastvehicle.ranking.options import Rerank as Rerank
from fastvehicle.utils.errors import UserError as UserError
from fastvehicle.workflows.data import check as check
from fastvehicle.workflows.data import crops as crops
from fastvehicle.workflows.evaluate import embed as embed
from fastvehicle.workflows.evaluate import evaluate as evaluate
from fastvehicle.workflows.evaluate import rank_correlation as rank_correlation
from fastvehicle.workflows.evaluate import select as select
from fastvehicle.workflows.export import export as export
from fastvehicle.workflows.index import open_index as open_index
from fastvehicle.workflows.link import link as link
from fastvehicle.workflows.rank import rank as rank
from fastvehicle.workflows.reports import leaderboard as leaderboard
from fastvehicle.workflows.reports import write_report as write_report
from fastvehicle.workflows.trainer import VehicleTrainer as VehicleTrainer

__version__: str
