"""Errors in launched processes reach the caller."""

import pytest

from fastvehicle import UserError
from fastvehicle.engine.launch import DistributedConfig, distribute_jobs, launch_job


def raise_user_error(*_):
    raise UserError("invalid option")


def raise_runtime_error(_):
    raise RuntimeError("unexpected failure")


@pytest.mark.slow
def test_launch_job_raises_user_error_of_process(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(UserError, match=r"^invalid option$"):
        launch_job(raise_user_error, DistributedConfig(2), on_gpu=False)


@pytest.mark.slow
def test_distribute_jobs_raises_user_error_of_job():
    with pytest.raises(UserError, match=r"^invalid option$"):
        distribute_jobs([raise_user_error], ["cpu"])


@pytest.mark.slow
def test_distribute_jobs_reports_traceback_and_exit_code(capfd):
    with pytest.raises(UserError, match="on cpu ended with status 1"):
        distribute_jobs([raise_runtime_error], ["cpu"])
    assert "RuntimeError: unexpected failure" in capfd.readouterr().err
