"""Build step that puts a private copy of fast-reid, and our configs, inside the package.

fast-reid's wheel pins torch 1.13, so it cannot be an ordinary dependency.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PROJECT_ROOT = Path(__file__).parent
FASTREID_REQUIREMENT = (
    "fastreid==1.4.0 --hash=sha256:6b308165bc29beb69c1df86285797c6cf9105a416e04545ad1376dd67e1a23ee"
)


def install_fastreid(target: Path) -> None:
    """Replace the directory `target` with the hash-checked fast-reid wheel's content."""
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        requirements = Path(temporary_directory, "requirements.txt")
        requirements.write_text(FASTREID_REQUIREMENT)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--no-user"]
        options = ["--require-hashes", "--target", str(target), "-r", str(requirements)]
        subprocess.run(pip + options, check=True)
    # Keep the code and its license. The metadata would declare the torch pin again.
    for metadata in target.glob("*.dist-info"):
        shutil.rmtree(metadata)


class BuildWithFastreid(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            install_fastreid(PROJECT_ROOT / "projects" / "fastvehicle" / "_fastreid")
            return
        package = Path(self.build_lib, "fastvehicle")
        install_fastreid(package / "_fastreid")
        shutil.copytree(PROJECT_ROOT / "configs", package / "configs", dirs_exist_ok=True)


setup(cmdclass={"build_py": BuildWithFastreid})
