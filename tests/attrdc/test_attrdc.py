import colorsys
import csv
import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from fastvehicle import embed, evaluate, load_features, load_model
from fastvehicle.attrdc.attribute_net import (
    NETWORKS,
    AttributeNet,
    convert_rgb_to_hsv,
    fuse_scale_probabilities,
)
from fastvehicle.attrdc.backbones import TCBR
from fastvehicle.attrdc.dc_head import (
    DCHead,
    apply_distance_control,
    compute_pairwise_distances,
    compute_triplet_loss,
)
from fastvehicle.config.loading import load_config
from fastvehicle.data.dataset import UNKNOWN_CLASS
from fastvehicle.modeling.weights import read_tensors
from fastvehicle.ranking.build import build_distance
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.dc import compute_dc_distances
from tests.support import train_tiny_run


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def test_convert_rgb_to_hsv_matches_colorsys():
    colors = [
        *itertools.product((0, 1, 128, 255), repeat=3),
        *torch.randint(256, (300, 3)).tolist(),
    ]
    expected = [colorsys.rgb_to_hsv(*(channel / 255 for channel in color)) for color in colors]
    actual = convert_rgb_to_hsv(torch.tensor(colors).float()[..., None, None])[..., 0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_tcbr_matches_formula():
    def apply_cbr(layers, x):
        weight = layers[0].weight.detach().numpy()
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1)))
        output = np.zeros_like(x)
        for channel, row, column in np.ndindex(x.shape):
            window = padded[:, row : row + 3, column : column + 3]
            output[channel, row, column] = (weight[channel] * window).sum()
        mean = output.mean((1, 2), keepdims=True)
        variance = output.var((1, 2), keepdims=True)
        return np.maximum((output - mean) / np.sqrt(variance + 1e-5), 0)

    block = TCBR(3)
    x = torch.randn(3, 4, 5).numpy()
    first_output = apply_cbr(block.first, x)
    expected = x + first_output + apply_cbr(block.second, x + first_output)
    np.testing.assert_allclose(block(torch.tensor(x)[None])[0].detach(), expected, atol=1e-4)


def test_fuse_scale_probabilities_predicts_best_per_scale_argmax():
    tied = torch.randint(1, 4, (3, 500, 5)).float()
    outvoted = torch.tensor(
        [[0.36, 0.35, 0.29, 0, 0], [0.01, 0.35, 0.36, 0.28, 0], [0.2, 0.35, 0.09, 0.36, 0]]
    )
    probabilities = torch.cat([tied / tied.sum(2, keepdim=True), outvoted[:, None]], dim=1)
    predictions = fuse_scale_probabilities(probabilities).argmax(1)
    for scales, predicted in zip(probabilities.transpose(0, 1), predictions):
        candidates = sorted({int(scale.argmax()) for scale in scales})
        scores = {
            index: (scales[:, index] ** 2).sum() / scales[:, index].sum() for index in candidates
        }
        assert predicted == max(scores, key=scores.get)
    assert predicted != 1


def select_window_extrema(a, b):
    """Return (A - B, B) at each window's most similar and most different position."""
    similar = []
    different = []
    for channel, y, x in itertools.product(
        range(len(a)), range(0, a.shape[1] - 2, 2), range(0, a.shape[2] - 2, 2)
    ):
        cells = [
            (float(a[channel, i, j] - b[channel, i, j]), float(b[channel, i, j]))
            for i in range(y, y + 3)
            for j in range(x, x + 3)
        ]
        similar.append(min(cells, key=lambda cell: abs(cell[0])))
        different.append(max(cells, key=lambda cell: abs(cell[0])))
    return np.array(similar), np.array(different)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(3, 3), (7, 7), (6, 9)])
def test_dc_operators_match_reference_loops_with_ties(size):
    maps = torch.randint(-2, 3, (4, 3, *size)).float()
    outputs = apply_distance_control(maps[:1], maps[1:2])
    for actual, expected in zip(outputs, select_window_extrema(maps[0], maps[1])):
        assert actual.flatten().tolist() == expected[:, 1].tolist()
    expected = np.empty((4, 4))
    for row, column in np.ndindex(expected.shape):
        selections = select_window_extrema(maps[row], maps[column])
        expected[row, column] = np.mean([np.linalg.norm(cells[:, 0]) for cells in selections])
    stored = maps.permute(0, 2, 3, 1).contiguous().numpy()
    np.testing.assert_allclose(compute_pairwise_distances(maps), expected, rtol=1e-5)
    np.testing.assert_allclose(
        compute_dc_distances(stored, stored, np.tile(np.arange(4), (4, 1))), expected, rtol=1e-5
    )


def test_dc_head_uses_target_entry_in_training_and_nearest_in_eval():
    overrides = ["MODEL.BACKBONE.FEAT_DIM", 2, "MODEL.DC.MAP_SIZE", 5, "MODEL.HEADS.NUM_CLASSES", 3]
    head = DCHead(load_config("attrdc_veri.yml", overrides))
    maps = head.compute_unit_maps(torch.randn(3, 2, 5, 5))
    head.entries[:] = maps
    image = head.compute_unit_maps(maps[2:] + 0.05 * torch.randn(1, 2, 5, 5))
    training_features = head(image, torch.tensor([0]))["features"]
    test_features = head.eval()(image)
    for entry, actual in ((0, training_features), (2, test_features)):
        expected = sum(
            cells[:, 1] for cells in select_window_extrema(head.entries[entry].float(), image[0])
        )
        np.testing.assert_allclose(actual[0], expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_dc_operators_propagate_gradients(temperature):
    maps = torch.randn(4, 2, 5, 5, requires_grad=True)
    for value in (
        sum(apply_distance_control(torch.randn(4, 2, 5, 5), maps, temperature)),
        compute_pairwise_distances(maps),
    ):
        (gradient,) = torch.autograd.grad(value.sum(), maps)
        assert gradient.isfinite().all() and (gradient.flatten(1).abs().sum(1) > 0).all()


def test_compute_triplet_loss_is_batch_hard_on_squared_distances():
    points = torch.tensor([0.0, 2.0, 3.0, 7.0])
    loss = compute_triplet_loss((points[:, None] - points) ** 2, torch.tensor([0, 0, 1, 1]), 0.3)
    assert float(loss) == pytest.approx((0 + 3.3 + 15.3 + 0) / 4)


def test_dc_head_veriwild_feature_set_is_under_one_gigabyte():
    with torch.device("meta"):
        head = DCHead(load_config("attrdc_veriwild.yml", ["MODEL.HEADS.NUM_CLASSES", 30_671]))
    assert len(head.entries) == 30_671 and head.entries.nbytes < 1e9


@pytest.mark.parametrize(("network", "hsv"), list(zip(NETWORKS, (True, False, True, False))))
def test_attribute_net_loss_ignores_missing_labels(network, hsv):
    cfg = load_config("attribute_veri.yml")
    cfg.MODEL.ATTRIBUTES.update(COLORS=list("abc"), TYPES=list("xy"), NETWORK=network, HSV=hsv)
    model = AttributeNet(cfg)
    losses = model(
        {
            "images": 255 * torch.rand(2, 3, 32, 32),
            "color": torch.tensor([UNKNOWN_CLASS, 2]),
            "type": torch.tensor([UNKNOWN_CLASS] * 2),
        }
    )
    assert losses["loss_color"] > 0 and losses["loss_type"] == 0


@pytest.mark.slow
def test_ablation_run_has_six_rows_and_stores_feature_set(attrdc_run):
    rows = json.loads((attrdc_run / "results.json").read_text())["rows"]
    assert [row["model"] for row in rows] == [
        "attribute",
        "backbone",
        "+color",
        "+type",
        "+color+DC",
        "+type+DC",
        "all",
    ]
    assert np.trace(rows[0]["confusion"]["color"]["counts"]) == pytest.approx(
        rows[0]["color_accuracy"] * 45 / 100
    )
    entries = read_tensors(attrdc_run / "dc" / "model_final.pth")["heads.entries"].float()
    torch.testing.assert_close(entries.flatten(1).norm(dim=1), torch.ones(11), atol=1e-2, rtol=0)
    assert evaluate(attrdc_run, filter="soft")["mAP"] == pytest.approx(rows[-1]["mAP"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["feature_set", "pairwise"])
def test_features_and_distances_are_independent_of_test_labels(
    mode, manifest, tmp_path, monkeypatch
):
    shutil.copytree(manifest.parent, tmp_path / "data")
    rows = list(csv.reader(manifest.read_text().splitlines()))
    test_rows = [row for row in rows if row[3] == "test"]
    for column in (1, 4, 5):
        values = np.random.default_rng(column).permutation([row[column] for row in test_rows])
        for row, value in zip(test_rows, values):
            row[column] = value
    (tmp_path / "data" / "manifest.csv").write_text("\n".join(map(",".join, rows)))
    outputs = []
    for name, source in (("true", manifest), ("shuffled", tmp_path / "data")):
        train_tiny_run(
            "attrdc_custom.yml",
            tmp_path / name,
            source,
            "MODEL.DC.MODE",
            mode,
            "MODEL.DC.TEMPERATURE",
            0,
        )
        member = load_features(tmp_path / name / "features_Manifest.npz")
        scoring = evaluate(member, filter="soft", dc=mode == "pairwise").scoring
        blocks = [
            build_distance([member], options).compute_block(slice(0, 45)).values
            for options in (scoring, ScoringOptions(filter="hard"))
        ]
        outputs.append(
            [member.query.features, embed(tmp_path / name / "dc", source).gallery.features, *blocks]
        )
    for original, shuffled in zip(*outputs):
        np.testing.assert_array_equal(original, shuffled)


@pytest.mark.slow
def test_attribute_net_trains_with_one_attribute_and_no_identities(manifest, tmp_path):
    rows = [line.split(",") for line in manifest.read_text().splitlines()[1:]]
    lines = []
    for index, cells in enumerate(rows):
        color = cells[4] if index % 5 else ""
        lines.append(f"{manifest.parent / cells[0]},{cells[3]},{color}")
    (tmp_path / "m.csv").write_text("\n".join(["path,split,color", *lines]))
    overrides = ["SOLVER.MAX_EPOCH", 15, "TEST.EVAL_PERIOD", 15]
    (row,) = train_tiny_run(
        "attribute_custom.yml", tmp_path / "run", tmp_path / "m.csv", *overrides
    ).rows
    assert row["color_accuracy"] > 50 and row["type_accuracy"] is None
    assert set(load_model(tmp_path / "run").describe(manifest.parent / rows[0][0])) == {
        "features",
        "color_prob",
    }
