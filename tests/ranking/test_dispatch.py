"""The choice of device, by default and through `--device` and `device=`."""

import sys
from types import SimpleNamespace

import pytest

import fastvehicle
from fastvehicle.backends import device as devices
from fastvehicle.engine import model_loading
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.kernels import dispatch
from tests.support import make_feature_set, run_python

RANKING_COMMANDS = [
    "evaluate a.npz",
    "rank a.npz",
    "correlate a.npz b.npz",
    "select a.npz b.npz",
    "link {run} --data cars.csv -o linked.csv",
]
EXTRACTING_COMMANDS = [
    "embed {run} cars.csv -o features.npz",
    "evaluate {run} --data cars.csv",
    "rank {run} --data cars.csv",
    "correlate {run} --data cars.csv",
    "select {run} --data cars.csv",
    "link {run} --data cars.csv -o linked.csv",
    "index {run} photos -o gallery",
    "search gallery car.jpg --model {run}",
    "calibrate gallery validation.csv --model {run} --false-match-rate 0.5",
]


@pytest.fixture
def loaded_devices(monkeypatch):
    """Accept any GPU, and record the devices that networks are requested on."""
    requested = []
    load_network = model_loading.load_torch_model

    def load_cpu_network(name, device, precision):
        requested.append(device)
        return load_network(name, "cpu", precision)

    monkeypatch.setattr(devices, "check_device", lambda *_: None)
    monkeypatch.setattr(model_loading, "load_torch_model", load_cpu_network)
    return requested


@pytest.mark.parametrize(
    ("initialized", "cpu_seconds", "expected"),
    [
        (None, 3, "cpu"),
        (None, 9, "cuda"),
        (False, 1, "cpu"),
        (False, 3, "cuda"),
        (True, 0.001, "cpu"),
        (True, 1, "cuda"),
    ],
)
def test_select_device_accounts_for_startup_cost(monkeypatch, initialized, cpu_seconds, expected):
    torch = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: initialized))
    monkeypatch.setitem(sys.modules, "torch", None if initialized is None else torch)
    monkeypatch.setattr(dispatch, "_find_default_device", lambda: "cuda")
    assert dispatch.select_device(cpu_seconds) == expected


def test_use_device_overrides_default_until_exit(monkeypatch):
    monkeypatch.setattr(dispatch, "_find_default_device", lambda: "cuda")
    with dispatch.use_device("cpu"), dispatch.use_device(None):
        assert dispatch.select_device(100) == "cpu"
    assert dispatch.select_device(100) == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--device", "cpu"]])
def test_evaluate_does_not_import_torch_for_small_input(tmp_path, options):
    save_features(make_feature_set(), tmp_path / "a.npz")
    code = "import sys; from fastvehicle.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    output = run_python("-c", code, "evaluate", tmp_path / "a.npz", "--rerank", *options)
    assert "mAP" in output
    assert output.split()[-1] == "False"


@pytest.mark.slow
@pytest.mark.parametrize("command", RANKING_COMMANDS)
def test_device_option_reaches_ranking(
    cli, workspace, gmbff_run, loaded_devices, monkeypatch, command
):
    selected = []

    def create_backend(_):
        selected.append(dispatch.select_device(100))
        return dispatch.CPU

    monkeypatch.setattr(dispatch, "create_backend", create_backend)
    cli(*command.format(run=gmbff_run).split(), "--device", "cuda:3")
    assert set(selected) == {"cuda:3"}


@pytest.mark.slow
@pytest.mark.parametrize("command", EXTRACTING_COMMANDS)
def test_device_option_reaches_model(cli, workspace, gmbff_run, loaded_devices, command):
    fastvehicle.open_index("gallery", gmbff_run).add("photos/v0001")
    loaded_devices.clear()
    cli(*command.format(run=gmbff_run).split(), "--device", "cuda:3")
    assert set(loaded_devices) == {"cuda:3"}


@pytest.mark.parametrize("command", EXTRACTING_COMMANDS)
def test_device_option_rejects_absent_gpu_before_reading_input(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    message = cli(*command.format(run="missing").split(), "--device", "cuda:63", fails=True)
    assert "(--device) is cuda:63, but" in message


@pytest.mark.parametrize(
    "function",
    [fastvehicle.evaluate, fastvehicle.rank, fastvehicle.rank_correlation, fastvehicle.select],
)
def test_validate_device_rejects_unknown_name(function):
    with pytest.raises(fastvehicle.UserError, match="cpu, cuda or cuda:N, got 'gpu'"):
        function([make_feature_set(0), make_feature_set(1)], device="gpu")
