import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from fastvehicle import open_index
from fastvehicle.index.store import IndexStorage
from tests.index.support import PixelModel


@pytest.fixture
def store(tmp_path):
    store = IndexStorage(tmp_path / "index")
    yield store
    store.wait_for_compaction()


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_index("index", PixelModel())


@pytest.fixture
def public_directory():
    """A directory that every user can traverse."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def make_read_only():
    """A context manager that revokes write permission. Root ignores modes, so it changes its euid."""

    @contextmanager
    def revoke_write_permission(directory):
        original_euid = os.geteuid()
        for path in directory.iterdir():
            path.chmod(0o444)
        directory.chmod(0o555)
        os.seteuid(original_euid or 65534)
        try:
            yield
        finally:
            os.seteuid(original_euid)
            for path in (directory, *directory.iterdir()):
                path.chmod(0o755)

    return revoke_write_permission
