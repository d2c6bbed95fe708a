import json
import tarfile
from pathlib import Path

import pytest


def extract_archive(directory):
    """Extract c43aefc.tar.xz, and point the paths in its configs and splits at `directory`."""
    with tarfile.open(Path(__file__).with_name("c43aefc.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    for path in [*directory.rglob("config.yaml"), *directory.rglob("split.csv")]:
        path.write_text(path.read_text().replace("/tmp/c43aefc", str(directory)))
    return directory


@pytest.fixture(scope="session")
def shared_archive_directory(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("c43aefc"))


@pytest.fixture
def answers(shared_archive_directory, monkeypatch):
    """Work in a shared copy of the archive, which must not be changed. Returns answers.json."""
    monkeypatch.chdir(shared_archive_directory)
    return json.loads(Path("answers.json").read_text())


@pytest.fixture
def private_answers(tmp_path, monkeypatch):
    """Like `answers`, in a copy that the test may change."""
    monkeypatch.chdir(extract_archive(tmp_path))
    return json.loads(Path("answers.json").read_text())
