"""fast-reid's losses without waits for the GPU, against its unchanged source."""

import importlib
import types
from pathlib import Path

import pytest
import torch

from fastvehicle.compat import rewrites

TARGETS = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])


def load_both_versions(name):
    module = importlib.import_module(f"fastreid.{name}")
    original = types.ModuleType(module.__name__)
    original.__package__ = module.__package__
    exec(Path(module.__file__).read_text(), vars(original))
    return module, original


def assert_same_value_and_gradient(functions, inputs):
    results = []
    for function in functions:
        leaf = inputs.clone().requires_grad_()
        value = function(leaf.clone())
        (value * torch.arange(1.0, value.numel() + 1).view_as(value)).sum().backward()
        results.append((value, leaf.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def make_inputs(scale):
    return scale * (2 * torch.rand(8, 5, generator=torch.Generator().manual_seed(0)) - 1)


@pytest.mark.parametrize("name", rewrites._REWRITES)
def test_every_rewrite_applies_to_the_bundled_fastreid(name):
    source = Path(importlib.import_module(name).__file__).read_text()
    rewritten = rewrites.rewrite_source(name, source)
    assert all(line in rewritten for line in rewrites._REWRITES[name].values())


def test_rewrite_source_leaves_an_edited_loss_unchanged():
    name = "fastreid.modeling.losses.triplet_loss"
    source = Path(importlib.import_module(name).__file__).read_text()
    edited = source.replace("soft_margin_loss(dist_an", "soft_margin_loss(2 * dist_an")
    assert rewrites.rewrite_source(name, edited) == edited != source


@pytest.mark.parametrize("epsilon", [0.0, 0.1, -1.0])
@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_cross_entropy_is_unchanged(epsilon, scale):
    functions = [
        lambda logits, module=module: module.cross_entropy_loss(logits, TARGETS, epsilon)
        for module in load_both_versions("modeling.losses.cross_entroy_loss")
    ]
    assert_same_value_and_gradient(functions, make_inputs(scale))


@pytest.mark.parametrize("hard_mining", [False, True])
@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_soft_margin_triplet_is_unchanged_also_when_it_overflows(hard_mining, scale):
    functions = [
        lambda rows, module=module: module.triplet_loss(rows, TARGETS, 0, False, hard_mining)
        for module in load_both_versions("modeling.losses.triplet_loss")
    ]
    assert_same_value_and_gradient(functions, make_inputs(scale if hard_mining else 1.0))


@pytest.mark.parametrize("layer", ["CosSoftmax", "ArcSoftmax", "CircleSoftmax"])
def test_margin_softmax_is_unchanged_also_for_targets_of_minus_one(layer):
    functions = [
        lambda logits, module=module: getattr(module, layer)(5, 30, 0.3)(logits, TARGETS - 1)
        for module in load_both_versions("layers.any_softmax")
    ]
    assert_same_value_and_gradient(functions, make_inputs(0.9))
