import os
import re

import pytest

from tests.support import run_python

# These take long, and CPU tests cover the same code.
SELECTION = "not (stable_float64_sort or over_the_gpus or float32_features_of_a_resnet)"


@pytest.mark.slow
def test_gpu_tests_pass_on_emulated_gpus():
    files = [f"tests/cuda/gpu_{name}.py" for name in ("inference", "ranking", "training")]
    options = ["-q", "--tb=short", "-m", "not real_gpu", "-k", SELECTION]
    environment = {**os.environ, "FASTVEHICLE_TEST_GPU": "emulated"}
    output = run_python("-m", "pytest", *options, *files, env=environment)
    assert re.search(r"\d+ passed", output) and "skipped" not in output
