"""Every name that commit c43aefc documented still exists."""

import ast
import json
import pkgutil
from pathlib import Path

import pytest

import fastvehicle
from fastvehicle.engine.recipes import Recipe
from fastvehicle.workflows.train import run
from tests.released import write_documented_names as current

EXPECTED = json.loads(Path(__file__).with_name("documented_names.json").read_text())
MEMBERS = ["single", "timm"]
QUERY = "photos/v20/1.png"


def open_export_index():
    return fastvehicle.open_index("export_index", "export")


def evaluate_single():
    return fastvehicle.evaluate("single")


def resume_gmbff():
    return run("gmbff/config.yaml", resume=True)


# Objects are reached through documented calls, so their classes may be renamed or moved.
ATTRIBUTES = {
    "model": (
        lambda: fastvehicle.load_model("single"),
        "card describe embed networks precision source",
    ),
    "card": (
        lambda: fastvehicle.load_model("single").card,
        "digest name parameters precision preprocess recipe seen",
    ),
    "features": (
        lambda: fastvehicle.load_features("features.npz"),
        "classes dataset digest dimension distances gallery metric ms_per_image name networks on "
        "parameters precision protocol query recipe root seed seen source trained_vehicles val",
    ),
    "split": (
        lambda: fastvehicle.load_features("features.npz").query,
        "cameras extras features labels paths",
    ),
    "scores": (
        evaluate_single,
        "choice draw_spread intervals items members minus outcomes plain queries scoring unmatched",
    ),
    "difference": (lambda: evaluate_single().minus(evaluate_single()), "high low p value"),
    "correlation": (
        lambda: fastvehicle.rank_correlation(MEMBERS),
        "mean members negative on overall positive",
    ),
    "selection": (
        lambda: fastvehicle.select(MEMBERS),
        "costs fusion on order scored selected steps weights",
    ),
    "step": (
        lambda: fastvehicle.select(MEMBERS).steps[0],
        "added gain ms_per_image scores val_scores",
    ),
    "ranking": (
        lambda: fastvehicle.rank("features.npz"),
        "choice distances features images paths queries rows scoring",
    ),
    "linked": (
        lambda: fastvehicle.link("export", "crops/manifest.csv"),
        "confidences groups ids images root scores tracks trained",
    ),
    "index": (open_export_index, "add calibrate model remove search"),
    "match": (
        lambda: open_export_index().search(QUERY)[0][0],
        "accepted camera color distance identity path time track type",
    ),
    "threshold": (
        lambda: open_export_index().calibrate("tracked.csv", 0.4),
        "distance gallery_size high identities low passes radius rate true_match_rate",
    ),
    "leaderboard": (lambda: fastvehicle.leaderboard("single"), "rows save save_bib text"),
    "report": (lambda: fastvehicle.write_report("single", "page.html"), "figures page summary"),
    "results": (resume_gmbff, "correlation rows saved_in selection validation"),
    "row": (lambda: resume_gmbff().rows[-1], "dataset intervals model on scores"),
    "rerank": (fastvehicle.Rerank, "k1 k2 lambda_value"),
    "recipe": (
        lambda: Recipe(fastvehicle.get_cfg()),
        "cfg classes effects fuses learns_attributes needs_identities options schedules",
    ),
    "evaluator": (lambda: fastvehicle.FusionEvaluator, "evaluate process reset"),
    "trainer": (
        lambda: fastvehicle.VehicleTrainer,
        "build_evaluator build_model build_test_loader build_train_loader register_hooks "
        "resume_or_load test train",
    ),
}
SLOW_OBJECTS = ("report", "results", "row")
METHOD_PARAMETERS = {
    ("model", "embed"): "images",
    ("model", "describe"): "images",
    ("scores", "minus"): "other measure",
    ("index", "add"): "sources",
    ("index", "remove"): "sources",
    ("index", "search"): "images top * same_vehicle camera color type since until per_track",
    ("index", "calibrate"): "data false_match_rate gallery_size",
    ("leaderboard", "save"): "path format bib",
    ("leaderboard", "text"): "format cite",
}


def assert_accepts_parameters(function, expected):
    """Check that positional parameters keep their index, and keyword-only ones their name."""
    positional, _, keywords = expected.partition("*")
    actual = current.list_parameters(function)
    assert actual[: len(positional.split())] == positional.split()
    assert set(keywords.split()) <= set(actual)


@pytest.mark.parametrize("path", EXPECTED["parameters"])
def test_import_path_resolves_and_accepts_its_parameters(path):
    assert_accepts_parameters(pkgutil.resolve_name(path), EXPECTED["parameters"][path])


def test_all_lists_every_top_level_name():
    paths = [path for path in EXPECTED["parameters"] if path.startswith("fastvehicle:")]
    assert {path.partition(":")[2] for path in paths} <= set(fastvehicle.__all__)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in SLOW_OBJECTS else name
        for name in ATTRIBUTES
    ],
)
def test_returned_object_has_its_attributes(name, private_answers):
    create_object, attributes = ATTRIBUTES[name]
    instance = create_object()
    assert not [attribute for attribute in attributes.split() if not hasattr(instance, attribute)]


@pytest.mark.parametrize(("name", "method"), METHOD_PARAMETERS)
def test_method_accepts_its_parameters(name, method, answers):
    create_object, _ = ATTRIBUTES[name]
    assert_accepts_parameters(getattr(create_object(), method), METHOD_PARAMETERS[name, method])


@pytest.mark.parametrize("command", EXPECTED["flags"])
def test_command_accepts_its_flags(command):
    assert set(EXPECTED["flags"][command].split()) <= set(current.list_flags()[command])


@pytest.mark.parametrize("registry", EXPECTED["registered"])
def test_registry_keeps_the_names_that_configs_store(registry):
    actual = current.list_registered_names()[registry]
    assert set(EXPECTED["registered"][registry].split()) <= set(actual)


def test_get_cfg_keeps_every_key():
    actual = current.list_config_keys(fastvehicle.get_cfg())
    assert set(EXPECTED["config"]["keys"].split()) <= set(actual)


def test_every_shipped_config_exists():
    actual = {path.name for path in Path(__file__).parents[2].glob("configs/*.yml")}
    assert set(EXPECTED["config"]["files"].split()) <= actual


def test_type_stub_imports_every_public_name_from_its_module():
    stub = ast.parse(Path(fastvehicle.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: node.module for node in imports for alias in node.names}
    assert modules == fastvehicle._MODULES
