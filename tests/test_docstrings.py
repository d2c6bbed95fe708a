"""`help()` is enough for each public name, and its example runs."""

import doctest
import inspect
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fastvehicle
from fastvehicle.clustering.linking import LinkResult
from fastvehicle.engine.recipes import Recipe
from fastvehicle.evaluation.correlation import Correlation
from fastvehicle.evaluation.ranked_lists import RankedLists
from fastvehicle.evaluation.scores import Scores
from fastvehicle.evaluation.selection import Selection
from fastvehicle.gmbff.head import BranchHead
from fastvehicle.inference.model import Model
from fastvehicle.ranking.features import Split
from fastvehicle.ranking.fusion import Rule
from fastvehicle.workflows.index import Index, Match
from fastvehicle.workflows.train import run
from tests.support import run_python

from fastreid.engine import defaults

# The top-level names, what they return, and what the manual imports from submodules.
PUBLIC = [
    *(getattr(fastvehicle, name) for name in fastvehicle.__all__ if not name.isupper()),
    *(Model, Model.embed, Model.describe, Split, Scores, Correlation, Selection, Match),
    *(Index, Index.add, Index.remove, Index.search, Index.calibrate),
    *(Scores.minus, RankedLists, LinkResult, Rule, Recipe, BranchHead, run),
]
for_each_public_object = pytest.mark.parametrize(
    "public_object", PUBLIC, ids=lambda public_object: public_object.__qualname__
)


@for_each_public_object
def test_docstring_describes_every_argument(public_object):
    function = public_object.__init__ if inspect.isclass(public_object) else public_object
    names = inspect.signature(function).parameters.keys() - {"self", "args", "kwargs"}
    assert not [name for name in names if f" {name}: " not in public_object.__doc__]


@pytest.mark.slow
@for_each_public_object
def test_docstring_example_runs(public_object, workspace, gmbff_run, monkeypatch):
    monkeypatch.setattr(defaults, "setup_logger", lambda: None)  # It would print fast-reid's log.
    monkeypatch.setattr("fastvehicle.config.defaults._key_adders", {})
    shutil.copytree(gmbff_run, "logs/a")
    if '"gallery"' in public_object.__doc__:
        fastvehicle.open_index("gallery", "logs/a").add("photos")
    names = {
        **vars(sys.modules[public_object.__module__]),
        "fastvehicle": fastvehicle,
        "torch": torch,
    }
    example = doctest.DocTestParser().get_doctest(
        public_object.__doc__, names, public_object.__name__, None, 0
    )
    failure_count, attempt_count = doctest.DocTestRunner().run(example)
    assert attempt_count and not failure_count


@pytest.mark.slow
def test_type_stub_exposes_types_of_top_level_names(tmp_path):
    lines = [
        f"reveal_type(fastvehicle.{name})" for name in fastvehicle.__all__ if not name.isupper()
    ]
    script = tmp_path / "use.py"
    script.write_text("\n".join(["import fastvehicle", *lines]))
    root = Path(__file__).parents[1]
    stdout = run_python("-m", "mypy", script, "projects/fastvehicle", cwd=root)
    assert stdout.count('Revealed type is "def ') == len(lines)
