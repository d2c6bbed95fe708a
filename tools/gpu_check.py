#!/usr/bin/env python
"""Run the GPU tests, and the benchmarks beside fast-reid, on this machine's card.

It needs no dataset and downloads nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from fastvehicle.backends.device import get_default_device

ROOT = Path(__file__).parents[1]
STAGES = ("tests", "gpu_training", "gpu_extraction", "gpu_ranking")
TIMEOUT_SECONDS = 900
TARGETS = {
    "a GMBFF branch's step against fast-reid": "2.5x",
    "a GMBFF branch's step against a plain loop": "within 10%",
    "strong_veri.yml's step against a plain loop": "within 15%",
    "ResNet-50, JPEG to features": "3x",
    "ten branches, JPEG to features": "3x",
    "ten-branch MFM at VeRi's size": "20x",
    "VERI-Wild 10000, 2048 dimensions": "20x",
    "re-ranking at VeRi's size": "20x",
}

TableRow = tuple[str, str, str]


def run_python(*arguments: object) -> tuple[bool, str]:
    """Run Python with `arguments`. Returns whether it succeeded, and its last line of output."""
    # The tests hide every GPU unless this variable names some.
    visible_devices = ",".join(map(str, range(torch.cuda.device_count())))
    environment = {"CUDA_VISIBLE_DEVICES": visible_devices, **os.environ, "HF_HUB_OFFLINE": "1"}
    try:
        process = subprocess.run(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        print((error.stdout or b"").decode(errors="replace"), file=sys.stderr)
        return False, f"timed out after {TIMEOUT_SECONDS} s"
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr)
    return not process.returncode, ["", *(process.stdout or process.stderr).splitlines()][-1]


def run_tests() -> tuple[bool, list[TableRow]]:
    files = sorted(ROOT.glob("tests/cuda/gpu_*.py"))
    worker_count = min(8, (os.cpu_count() or 1) // 2)
    options = ["-q", "--tb=short", "--show-capture=no", "-n", worker_count]
    passed, last_line = run_python("-m", "pytest", *options, *files)
    return passed, [("GPU tests", last_line, "")]


def format_row(row: dict) -> TableRow:
    if "value" in row:
        return row["work"], row["value"], ""
    times = f"{row['ours']:.3g} {row['unit']} against {row['peer']:.3g}"
    return row["work"], f"{row['peer'] / row['ours']:.2f}x: {times}", row["note"]


def run_benchmark(section: str) -> tuple[bool, list[TableRow]]:
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "figures.json")
        passed, last_line = run_python("tools/benchmark.py", section, "--json", output_path)
        if not passed:
            return False, [(section, f"failed: {last_line}", "")]
        return True, list(map(format_row, json.loads(output_path.read_text())["rows"]))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {', '.join(STAGES)}")
    stages = parser.parse_args(arguments).stages or STAGES
    if unknown_stages := set(stages) - set(STAGES):
        parser.error(f"unknown stage: {', '.join(unknown_stages)}")
    if get_default_device() != "cuda":
        print(f"Nothing was checked: torch {torch.__version__} finds no GPU that it can use.")
        return 1
    started = time.monotonic()
    results = []
    for stage in stages:
        print(f"Running {stage}.", file=sys.stderr)
        results.append(run_tests() if stage == "tests" else run_benchmark(stage))
        print(tabulate(results[-1][1], tablefmt="plain"), file=sys.stderr)
    card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"{card}, {os.cpu_count()} cores, torch {torch.__version__}")
    table = [
        (work, result, TARGETS.get(work, ""), note)
        for _, rows in results
        for work, result, note in rows
    ]
    print(tabulate(table, ("work", "result", "target", "note")))
    print(f"This took {time.monotonic() - started:.0f} s.")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
