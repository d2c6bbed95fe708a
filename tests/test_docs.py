"""Run every `sh` and `python` block of the manual, with a minimal training config."""

import re
import shlex
from pathlib import Path

import pytest

from fastvehicle import get_cfg
from fastvehicle.config.defaults import get_fastreid_cfg
from fastvehicle.utils.io import flatten_config
from tests.support import TINY, run_python

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_shell_line(line, cli):
    line = line.replace("python tools/train_net.py", "fastvehicle train")
    program, *arguments = shlex.split(line, comments=True)
    if arguments[0] == "train" and "stock.yml" not in arguments:
        arguments += TINY
        if "MODEL.GMBFF.DIMS" not in arguments:
            arguments += ["MODEL.GMBFF.DIMS", [16, 32]]
    if program == "python":
        run_python(*arguments)
    elif "--import" in arguments:  # Its registrations would persist in this process.
        run_python("-m", program, *arguments)
    else:
        assert program == "fastvehicle"
        cli(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_docs_code_blocks_run(page, workspace, cli):
    for language, block in BLOCK.findall(page.read_text()):
        file_header = re.match(r"# (\w+\.py)\n", block)
        if file_header:
            Path(file_header[1]).write_text(block)
        elif language == "python":
            run_python("-c", block)
        if language == "sh":
            for line in block.splitlines():
                run_shell_line(line, cli)


@pytest.mark.slow
def test_docs_recipe_example_trains_from_one_directory(workspace):
    text = (ROOT / "docs" / "architecture.md").read_text().partition("## Adding a paper")[2]
    Path("papers/twins").mkdir(parents=True)
    Path("papers/twins/recipe.py").write_text(BLOCK.search(text)[2])
    command = re.search(r"^fastvehicle (train .*)", text, re.MULTILINE)[1].split()
    code = """import sys, fastvehicle; from fastvehicle.cli.main import main
fastvehicle.__path__.append("papers")
main(sys.argv[1:])
print(fastvehicle.load_model("logs/twins").embed("car.jpg").shape)"""
    lines = run_python("-c", code, *command, *TINY, "TEST.PCA.DIM", 0).splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["plain", "flipping", "mean"]
    assert lines[-1] == "(1, 200)"


def test_docs_list_every_added_config_key():
    added_keys = (
        dict(flatten_config(get_cfg())).keys() - dict(flatten_config(get_fastreid_cfg())).keys()
    )
    text = (ROOT / "docs" / "config.md").read_text()
    assert added_keys and not [key for key in added_keys if f"`{key}`" not in text]


def test_docs_links_resolve():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links and not [target for page, target in links if not (page.parent / target).exists()]
