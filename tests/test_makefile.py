import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def test_make_names_missing_python_version(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    # An outer `make PYTHON=...` passes its variables on through the environment.
    command = ["env", "-u", "MAKEFLAGS", "-u", "PYTHON", "make", "demo"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode
    assert "Cannot run python3.99. Install Python 3.99" in process.stderr
