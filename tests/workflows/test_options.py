"""An option means the same in every interface, and in every section of the results."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import evaluate
from fastvehicle.ranking.feature_io import save_features
from tests.support import make_feature_set, train_tiny_run


def test_attribute_filter_agrees_across_python_command_and_config(
    cli, gmbff_run, attrdc_run, manifest, tmp_path
):
    attributes = attrdc_run / "attribute"
    printed = cli("evaluate", gmbff_run, "--attributes", attributes, "--data", manifest, "--json")
    overrides = ["MODEL.GMBFF.DIMS", [16, 32], "MODEL.WEIGHTS", gmbff_run]
    overrides += ["TEST.FUSION.ATTRIBUTES", attributes]
    results = train_tiny_run("gmbff_custom.yml", tmp_path, manifest, *overrides, eval_only=True)
    expected = evaluate(gmbff_run, attributes=attributes, data=manifest)["mAP"]
    assert json.loads(printed)["rows"][-1]["mAP"] == pytest.approx(expected)
    assert results.rows[-1]["mAP"] == pytest.approx(expected)
    assert expected != evaluate(gmbff_run)["mAP"]


@pytest.fixture(params=[(0, "cross-camera"), (60, "cross-camera"), (0, "ten-draws")], ids=str)
def files(request, tmp_path):
    for seed in range(3):
        val, protocol = request.param
        member = replace(make_feature_set(seed, noise=2, val=val), protocol=protocol)
        save_features(member, tmp_path / f"m{seed}.npz")
    return sorted(tmp_path.glob("*.npz"))


OPTIONS = ["", "--rerank", "--ap trapezoid", "--weights 5 0 1", "--expand", "--centre-cameras"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [*OPTIONS, "--fusion sfm --metric cosine"])
def test_greedy_selection_ends_at_fusion_score(options, files, cli, tmp_path):
    results = json.loads(
        cli("evaluate", *files, *options.split(), "-o", tmp_path / "out", "--json")
    )
    last_scores = results["selection"]["features"]["steps"][-1]["scores"]
    assert last_scores == pytest.approx({name: results["rows"][-1][name] for name in last_scores})


@pytest.mark.slow
def test_saved_correlation_uses_scoring_options(files, cli, tmp_path):
    base, reranked = (
        json.loads(cli("evaluate", *files, *flags, "-o", tmp_path / "out", "--json"))["correlation"]
        for flags in ([], ["--rerank"])
    )
    assert not np.allclose(base["features"]["overall"], reranked["features"]["overall"], atol=1e-3)
