"""The compiled training step against the eager one."""

from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastvehicle import UserError, VehicleTrainer, get_cfg
from fastvehicle.backends import compilation
from fastvehicle.compat import internals
from fastvehicle.config.loading import load_config
from fastvehicle.engine import step
from fastvehicle.engine.build import build_network
from tests.recipes import RECIPES, get_losses, run_steps, start_trainer
from tests.support import load_single_config, train_tiny_run

FLOAT32 = ["MODEL.PRECISION", "float32"]


@pytest.fixture
def use_backend(monkeypatch):
    """Replace code generation, which takes most of the time. Returns the list of traced graphs."""
    graphs = []

    def install(change_outputs=lambda outputs: outputs):
        def compile_graph(graph, inputs):
            graphs.append(graph)
            return lambda *arguments: change_outputs(graph(*arguments))

        @cache
        def compile_function(function, use_cuda_graphs):
            return torch.compile(function, fullgraph=True, dynamic=False, backend=compile_graph)

        monkeypatch.setattr(compilation, "_compile_function", compile_function)
        return graphs

    torch.compiler.reset()
    yield install
    torch.compiler.reset()


def train_steps(recipe, output_directory, manifest, should_compile, prepare=lambda trainer: None):
    settings = [*FLOAT32, "MODEL.COMPILE", should_compile]
    with start_trainer(recipe, output_directory, manifest, *settings) as trainer:
        prepare(trainer)
        run_steps(trainer, 5)
    return get_losses(trainer), list(trainer.training_step.compiled_backbones.values())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_traced_step_gives_the_eager_losses(recipe, use_backend, manifest, tmp_path):
    use_backend()
    losses, graphs = train_steps(recipe, tmp_path, manifest, True)
    assert graphs and all(graph.is_enabled and graph.compilation_count == 1 for graph in graphs)
    assert losses == pytest.approx(train_steps(recipe, tmp_path, manifest, False)[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["branch", "strong"])
def test_generated_code_gives_the_eager_losses(recipe, manifest, tmp_path):
    losses, (graph,) = train_steps(recipe, tmp_path, manifest, True)
    assert graph.is_enabled and graph.compilation_count == 1
    assert losses == pytest.approx(train_steps(recipe, tmp_path, manifest, False)[0], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["gmbff_veri.yml", "strong_veri.yml", "strong_small_custom.yml"])
def test_full_size_backbone_traces_without_a_graph_break(config, use_backend):
    graphs = use_backend()
    settings = ["MODEL.META_ARCHITECTURE", "Baseline", "INPUT.CROP.SIZE", [56, 56]]
    backbone = build_network(load_config(config, settings), pretrained=False).backbone
    compiled = compilation._compile_function(compilation._call_with_autocast, False)
    compiled(backbone.forward, torch.float32, torch.randn(2, 3, 56, 56))
    assert len(graphs) == 1


@pytest.mark.slow
def test_gmbff_compiles_once_for_all_branches(use_backend, manifest, tmp_path, announcements):
    graphs = use_backend()
    settings = ["MODEL.GMBFF.DIMS", [8, 16, 32], "MODEL.COMPILE", True]
    train_tiny_run("gmbff_custom.yml", tmp_path, manifest, *settings)
    assert len(graphs) == 1 and "without compilation" not in "".join(announcements)


def test_unfreezing_the_backbone_compiles_it_again(use_backend, manifest, tmp_path):
    use_backend()
    settings = ["MODEL.FREEZE_LAYERS", ["backbone"], "SOLVER.FREEZE_ITERS", 3]
    trainer = VehicleTrainer(
        load_single_config(tmp_path, manifest, "MODEL.COMPILE", True, *settings)
    )
    trainer.train(evaluate=False, seal=False)
    (graph,) = trainer.training_step.compiled_backbones.values()
    assert graph.is_enabled and graph.compilation_count == 2


def raise_kernel_error(outputs):
    raise RuntimeError("no kernel image is available")


def scale_gradients(outputs):
    return [value + (value - value.detach()) / 2 for value in outputs]


FAULTS = {
    "compiled outputs have": lambda outputs: [1.01 * value for value in outputs],
    "compiled gradients have": scale_gradients,
    "no kernel image": raise_kernel_error,
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", FAULTS)
def test_compiled_step_falls_back_to_eager_after_injected_fault(
    reason, use_backend, manifest, tmp_path, announcements
):
    use_backend(FAULTS[reason])
    losses, _ = train_steps("branch", tmp_path, manifest, True)
    (line,) = [line for line in announcements if "without comp" in line]
    assert reason in line and losses == train_steps("branch", tmp_path, manifest, False)[0]


class DataDependentLayer(torch.nn.Module):
    def forward(self, maps):
        return maps if maps.sum() > 0 else -maps


class CountingLayer(torch.nn.Module):
    call_count = 0

    def forward(self, maps):
        self.call_count += 1
        return maps * (1 + 0.1 * self.call_count)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [DataDependentLayer, CountingLayer])
def test_custom_layer_without_a_static_graph_trains_eagerly(cls, use_backend, manifest, tmp_path):
    use_backend()

    def add_layer(trainer):
        trainer.model.backbone.append(cls())

    losses, (graph,) = train_steps("branch", tmp_path, manifest, True, add_layer)
    expected, _ = train_steps("branch", tmp_path, manifest, False, add_layer)
    assert not graph.is_enabled and losses == expected


def test_wrong_compiled_augmentation_falls_back(use_backend):
    use_backend(lambda outputs: [value + 1 for value in outputs])
    messages = []
    augment = compilation.CompiledAugmentation(lambda images: images * 2, messages.append)
    assert augment(torch.ones(4)).tolist() == [2] * 4 and "differ by 1" in messages[0]


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that would make the host synchronize with a GPU."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.index.Tensor:
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            blocking_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            synchronizes = not blocking_tags.isdisjoint(operator.tags)
        if synchronizes:
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", RECIPES)
def test_run_step_has_no_data_dependent_synchronization(recipe, manifest, tmp_path, monkeypatch):
    with start_trainer(recipe, tmp_path, manifest) as trainer:
        batch = internals.get_next_batch(trainer)
        monkeypatch.setattr(internals, "get_next_batch", lambda _: batch)
        # On a GPU, `put_scalar` defers the copy to the host.
        monkeypatch.setattr(trainer.storage, "put_scalar", lambda *_, **__: None)
        with SynchronizationRecorder() as recorder:
            trainer.run_step()
            bool(batch["targets"].sum())
    assert recorder.operators == [torch.ops.aten._local_scalar_dense.default]  # The probe alone.


@pytest.mark.parametrize(
    ("device", "network_count", "expected"),
    [("cuda", 1, False), ("cuda", 2, True), ("cpu", 2, False)],
)
def test_compile_auto_applies_only_to_long_gpu_runs(
    device, network_count, expected, manifest, tmp_path
):
    trainer = VehicleTrainer(load_single_config(tmp_path, manifest), network_count=network_count)
    trainer.max_iter = step.MIN_COMPILED_STEPS // 2
    trainer.device = torch.device(device)
    assert bool(trainer.training_step.compiled_backbones) == expected


def test_compile_key_accepts_boolean(tmp_path):
    cfg = get_cfg()
    (tmp_path / "config.yml").write_text("MODEL: {COMPILE: False}")
    cfg.merge_from_file(str(tmp_path / "config.yml"))
    cfg.merge_from_list(["MODEL.COMPILE", "True"])
    assert cfg.MODEL.COMPILE == "True"


def test_check_config_rejects_unknown_compile_value(manifest, tmp_path):
    with pytest.raises(UserError, match=r"MODEL\.COMPILE.*fast"):
        VehicleTrainer(load_single_config(tmp_path, manifest, "MODEL.COMPILE", "fast"))
