import importlib.util
import json
import subprocess
from pathlib import Path

import pytest
import torch


@pytest.fixture
def gpu_check():
    file = Path(__file__).parents[2] / "tools" / "gpu_check.py"
    spec = importlib.util.spec_from_file_location("gpu_check", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_main_reports_a_missing_gpu(gpu_check, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 1 and "Nothing was checked" in capsys.readouterr().out


def test_main_prints_the_card_the_ratios_and_a_timeout(gpu_check, capsys, monkeypatch):
    def run(command, timeout, **_):
        if "gpu_extraction" in command:
            raise subprocess.TimeoutExpired(command, timeout)
        if "tools/benchmark.py" in command:
            row = {
                "work": "a GMBFF branch's step against fast-reid",
                "peer": 0.3,
                "ours": 0.1,
                "unit": "s",
                "note": "",
            }
            Path(command[-1]).write_text(json.dumps({"rows": [row]}))
        return subprocess.CompletedProcess(command, 0, "20 passed", "")

    monkeypatch.setattr(gpu_check, "get_default_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    monkeypatch.setattr(subprocess, "run", run)
    assert gpu_check.main([]) == 1
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("Some Card", "20 passed", "3.00x", "2.5x", "timed out after")
    )
