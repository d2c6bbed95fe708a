"""Two CPU processes on the loopback interface give the results of a single process."""

import json
import subprocess
import sys
import time

import pytest

from fastvehicle.modeling.weights import read_tensors
from fastvehicle.workflows.train import run
from tests.support import (
    HANG_TIMEOUT,
    SINGLE,
    TINY,
    build_tiny_overrides,
    load_single_config,
    run_python,
)

FASTREID_TRAINER_SCRIPT = """import json, sys
import fastvehicle
from fastreid.engine import DefaultTrainer
from fastvehicle.config.loading import load_config
from fastvehicle.engine.launch import DistributedConfig, launch_job

class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name, output_dir=None):
        loader, count = cls.build_test_loader(cfg, name)
        return loader, fastvehicle.FusionEvaluator(cfg, count, dataset_name=name)

def job():
    model = fastvehicle.load_model(sys.argv[2], device="cpu").pipeline.model
    results = Trainer.test(load_config(sys.argv[1]), model)
    if all(results.values()):
        print(json.dumps(results))

if __name__ == "__main__":
    launch_job(job, DistributedConfig(int(sys.argv[3])), False)
"""


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def train_concurrently(*argument_lists):
    """Run `fastvehicle train` concurrently with each argument list, and return each stdout."""
    command = [sys.executable, "-m", "fastvehicle", "train"]
    processes = [
        subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=HANG_TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return outputs


def assert_same_branch_weights(actual_directory, expected_directory):
    for weights in ("branch_16/model_final.pth", "branch_32/model_final.pth"):
        actual = read_tensors(actual_directory / weights)
        expected = read_tensors(expected_directory / weights)
        assert all(actual[name].equal(expected[name]) for name in expected)


def has_finished_first_epoch(directory):
    return any("Epoch 1/" in log.read_text() for log in directory.rglob("log.txt"))


@pytest.mark.slow
def test_fusion_evaluator_is_independent_of_process_count(
    gmbff_run, manifest, benchmarks, tmp_path, monkeypatch
):
    (tmp_path / "vehicleid").symlink_to(benchmarks / "VehicleID_V1.0")
    tests = ["DATASETS.TESTS", ["Manifest", "SmallVehicleID"], "DATASETS.ROOT", tmp_path]
    fusion = ["TEST.FUSION.MEMBERS", [str(gmbff_run / "branch_32")], "TEST.IMS_PER_BATCH", 14]
    (tmp_path / "config.yml").write_text(
        load_single_config(tmp_path, manifest, *tests, *fusion).dump()
    )
    script = tmp_path / "custom_trainer.py"
    script.write_text(FASTREID_TRAINER_SCRIPT)
    results = []
    for count in (1, 2):
        monkeypatch.setenv("FASTVEHICLE_CACHE", str(tmp_path / f"cache{count}"))
        output = run_python(script, tmp_path / "config.yml", gmbff_run / "branch_16", count)
        results.append(json.loads(output))
    assert list(results[0]) == tests[1] and results[0] == results[1]


@pytest.mark.slow
def test_train_with_two_machines_matches_single_process_scores(manifest, tmp_path, monkeypatch):
    overrides = build_tiny_overrides(tmp_path / "run", manifest, "TEST.PCA.VIEWS", 1)
    common = ["--config-file", "strong_small_custom.yml", "--json", "--num-machines", 2]
    common += ["--dist-url", (tmp_path / "rendezvous").as_uri()]
    first, second = train_concurrently(
        *([*common, "--machine-rank", rank, *overrides] for rank in (0, 1))
    )
    monkeypatch.setenv("FASTVEHICLE_CACHE", str(tmp_path / "empty"))
    expected_rows = run("strong_small_custom.yml", overrides, eval_only=True).rows
    assert not second and expected_rows[-1]["model"].endswith("WCCN")
    assert [row["mAP"] for row in json.loads(first)["rows"]] == [
        row["mAP"] for row in expected_rows
    ]


@pytest.mark.slow
def test_train_concurrent_branches_in_same_directory_match_sequential(
    gmbff_run, manifest, tmp_path
):
    overrides = build_tiny_overrides(tmp_path, manifest, "SOLVER.MAX_EPOCH", 4, "MODEL.GMBFF.DIMS")
    arguments = ["--config-file", "gmbff_custom.yml", "--resume", *overrides]
    train_concurrently([*arguments, [16]], [*arguments, [32]])
    rows = run("gmbff_custom.yml", [*overrides, [16, 32]], resume=True).rows
    assert rows[-1]["members"] == ["branch_16", "branch_32"]
    assert_same_branch_weights(tmp_path, gmbff_run)


@pytest.mark.slow
def test_distribute_jobs_matches_sequential_branch_weights(gmbff_run, manifest, tmp_path):
    overrides = build_tiny_overrides(
        tmp_path, manifest, "SOLVER.MAX_EPOCH", 4, "MODEL.GMBFF.DIMS", [16, 32]
    )
    train_concurrently(["--config-file", "gmbff_custom.yml", "--num-gpus", 2, *overrides])
    assert_same_branch_weights(tmp_path, gmbff_run)


@pytest.mark.slow
@pytest.mark.parametrize("networks", [SINGLE, ["MODEL.GMBFF.DIMS", [16, 32]]], ids=["one", "two"])
def test_train_saves_checkpoint_after_sigterm(networks, manifest, tmp_path):
    overrides = build_tiny_overrides(tmp_path, manifest, *networks, "SOLVER.MAX_EPOCH", 9999)
    command = [sys.executable, "-m", "fastvehicle", "train", "--config-file", "gmbff_custom.yml"]
    command += ["--num-gpus", "2", *map(str, overrides)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not has_finished_first_epoch(tmp_path):
            time.sleep(0.1)
        job.terminate()
        assert "Continue with --resume" in job.communicate(timeout=HANG_TIMEOUT)[1]
    last_checkpoint = max(file.name for file in tmp_path.rglob("model_step_*.pth"))
    assert last_checkpoint >= "model_step_000000006.pth"


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["flags", "torchrun"])
def test_train_with_two_processes_matches_single_process_scores(
    launcher, benchmarks, gmbff_run, tmp_path, monkeypatch
):
    """Cover VehicleID's gallery draws, odd image counts and a fusion member."""
    overrides = [*TINY, "DATASETS.ROOT", benchmarks, "TEST.EVAL_PERIOD", 1]
    overrides += ["TEST.FUSION.MEMBERS", [str(gmbff_run)]]
    overrides += ["INPUT.SIZE_TEST", [192, 192], "OUTPUT_DIR", tmp_path / "run"]
    script = "tools/train_net.py"
    command = [script, "--num-gpus", 2] if launcher == "flags" else [*TORCHRUN, script]
    output = run_python(*command, "--config-file", "baseline_vehicleid.yml", "--json", *overrides)
    rows = json.loads(output)["rows"]
    weights = read_tensors(tmp_path / "run" / "model_final.pth")
    assert weights["backbone.0.1.num_batches_tracked"] == 4
    monkeypatch.setenv("FASTVEHICLE_CACHE", str(tmp_path / "empty"))
    expected_rows = run("baseline_vehicleid.yml", overrides, eval_only=True).rows
    assert len(rows) == 9
    assert [row["mAP"] for row in rows] == [row["mAP"] for row in expected_rows]


LIST_THREADS_SCRIPT = """import sys
from pathlib import Path
from fastvehicle.cli.main import main

assert main(sys.argv[1:]) == 0
print("threads:", *(name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_launch_job_stops_gloo_threads_before_exit(manifest, tmp_path):
    script = tmp_path / "threads.py"
    script.write_text(LIST_THREADS_SCRIPT)
    command = ["train", "--config-file", "strong_small_custom.yml"]
    overrides = build_tiny_overrides(tmp_path / "run", manifest, "TEST.PCA.DIM", 0)
    output = run_python(*TORCHRUN, script, *command, *overrides)
    assert output.count("threads:") == 2 and "gloo_runloop" not in output
