"""The `gpu_*.py` files run on a real GPU with `make gpu-check`, and on emulated ones in CI."""

import os

import pytest

IS_EMULATED = os.environ.get("FASTVEHICLE_TEST_GPU") == "emulated"
if IS_EMULATED:
    from tests.cuda import emulation

    emulation.install()


@pytest.fixture
def python_module():
    """The module with which Python starts `fastvehicle` in a new process."""
    return "tests.cuda.command" if IS_EMULATED else "fastvehicle"
