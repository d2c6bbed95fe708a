"""Indexes of earlier formats: 1, as release 0.1.0 wrote them, and 2."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fastvehicle import UserError, load_model, open_index
from fastvehicle.index import compaction
from fastvehicle.index.records import IndexRecord, Labels
from fastvehicle.index.search import Filters
from fastvehicle.index.store import IndexStorage
from tests.index.support import (
    PixelModel,
    add_vectors,
    make_vector,
    search_paths,
    write_format1_index,
    write_image,
)

VECTORS = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
# Kills itself before committing the n-th metadata write, where n is its second argument.
KILL_SCRIPT = """import itertools, os, pathlib, signal, sys
from fastvehicle.index import compaction
from fastvehicle.index.schema import IndexMetadata
from fastvehicle.index.store import IndexStorage
from tests.index.support import add_vectors, make_vector
original_write = IndexMetadata.write
write_counter = itertools.count(1)
def write_and_kill(self, db):
    original_write(self, db)
    if next(write_counter) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
IndexMetadata.write = write_and_kill
compaction.MAX_EXACT_IMAGES = 1000
store = IndexStorage(pathlib.Path(sys.argv[1]))
add_vectors(store, ["new"], make_vector(1))
store.wait_for_compaction()"""


@pytest.mark.parametrize("model", ["fusion", "export"])
def test_search_results_of_released_index_unchanged_by_migration(model, released):
    index = open_index(f"{model}_index", load_model(model, precision="float32"))
    before = index.search("photos/v23/2.png")
    assert index.store.metadata.format == 1 and len(before[0]) == 4
    index.add("photos/v00")
    assert len(index.search("photos/v23/2.png")[0]) == 6
    index.remove("photos/v00")
    assert index.store.metadata.format == 3
    assert index.search("photos/v23/2.png") == before
    assert open_index(f"{model}_index", index.model).search("photos/v23/2.png") == before


@pytest.mark.parametrize("list_count", [0, 40])
def test_search_reads_format_1_in_read_only_directory(list_count, public_directory, make_read_only):
    faiss_index = write_format1_index(
        public_directory / "index", range(2000), VECTORS, list_count=list_count
    )
    expected = faiss_index.search(make_vector(1) / np.linalg.norm(make_vector(1)), 10)[1][0]
    with make_read_only(public_directory / "index"):
        assert search_paths(IndexStorage(public_directory / "index"), make_vector(1), 10) == [
            *map(str, expected)
        ]


def test_first_write_retrains_large_format_1_index(store, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 1000)
    write_format1_index(store.directory, range(2000), VECTORS, list_count=40)
    add_vectors(store, ["new"], make_vector(1))
    store.wait_for_compaction()
    assert store.metadata.ivf_parameters.image_count == 2001
    actual = [(row[0].path, row[0].identity) for row in store.search(VECTORS, 1)]
    assert actual == [(str(number), f"v{number}") for number in range(2000)]


@pytest.mark.parametrize("commit", [1, 2], ids=["migration", "ivf_training"])
def test_migration_loses_nothing_when_killed(commit, store, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 1000)
    write_format1_index(store.directory, range(2000), VECTORS, list_count=40)
    command = [sys.executable, "-c", KILL_SCRIPT, store.directory, str(commit)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert (
        store.metadata.format == (1, 3)[commit - 1]
        and len(search_paths(store, make_vector(1))) == 1999 + commit
    )
    add_vectors(store, ["new"], make_vector(1))
    store.wait_for_compaction()
    assert (
        len(search_paths(store, make_vector(1))) == 2001
        and len([*store.directory.glob("*.faiss")]) == 1
    )


@pytest.fixture
def damaged_index_files(index):
    """Of six images, 3 has two vectors, and 4 and 5 have none. Key 9 has no image."""
    files = [os.path.realpath(write_image(f"photos/{number}.png", number)) for number in range(6)]
    features = PixelModel().embed(files)[[0, 1, 2, 3, 0, 1]]
    write_format1_index(Path("index"), files, features, keys=[0, 1, 2, 3, 3, 9])
    return files


@pytest.mark.parametrize("operation", ["add", "remove"])
def test_next_write_restores_missing_vectors(operation, index, damaged_index_files):
    getattr(index, operation)(damaged_index_files[0])
    assert [row[0].identity for row in index.search(damaged_index_files[1:])] == [
        "v1",
        "v2",
        "v3",
        "v4",
        "v5",
    ]
    assert len(index.search(damaged_index_files[0])[0]) == len(index) == 5 + (operation == "add")


def test_next_write_removes_and_names_unreadable_images_without_vectors(
    index, damaged_index_files, capsys
):
    shutil.move(damaged_index_files[5], "moved.png")
    index.add(damaged_index_files[0])
    assert "5.png" in capsys.readouterr().err
    assert len(index.search(damaged_index_files[0])[0]) == len(index) == 5


@pytest.mark.parametrize("version", [1, 2])
def test_upgrade_tables_adds_tracks_and_times_and_keeps_images(version, store):
    write_format1_index(store.directory, "ab", VECTORS[:2])
    if version == 2:
        with store.begin_write() as writer:
            for name in ("images_by_time", "named_tracks"):
                writer.db.execute(f"DROP INDEX {name}")
            for name in ("track", "time", "seconds"):
                writer.db.execute(f"ALTER TABLE images DROP COLUMN {name}")
            writer.update_metadata(format=2)
    before = store.search(VECTORS[:1], per_track=True)[0]
    with pytest.raises(UserError, match="has a time"):
        store.search(VECTORS[:1], filters=Filters(since=0))
    with store.begin_write() as writer:
        writer.relabel([IndexRecord("b", explicit=Labels(track="7", time="12.5"))])
    assert store.search(VECTORS[:1])[0] == [before[0], replace(before[1], track="7", time="12.5")]
    assert search_paths(store, VECTORS[:1], filters=Filters(since=12.5)) == ["b"]
