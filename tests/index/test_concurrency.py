"""Concurrent access to an index from threads and processes, some of which are killed."""

import itertools
import multiprocessing
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastvehicle import open_index
from fastvehicle.index import compaction
from fastvehicle.index.store import IndexStorage
from tests.index.support import PixelModel, add_vectors, make_vector, search_paths, write_image
from tests.support import HANG_TIMEOUT, run_python

ROOT = Path(__file__).parents[2]
ADD_SCRIPT = """import pathlib, sys
from fastvehicle.index import compaction
from fastvehicle.index.store import IndexStorage
from tests.index.support import add_vectors, make_vector
compaction.MIN_CHANGE_COUNT = 40
compaction.MAX_EXACT_IMAGES = 300
store = IndexStorage(pathlib.Path(sys.argv[1]))
for number in range(*map(int, sys.argv[2:])):
    add_vectors(store, [number], make_vector(number))
    print(number, flush=True)"""


@pytest.mark.slow
def test_add_loses_nothing_with_threads_and_killed_processes(store, monkeypatch, capfd):
    monkeypatch.setattr(compaction, "MIN_CHANGE_COUNT", 40)
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 300)
    stop_event = threading.Event()

    def is_searchable(number):
        return search_paths(store, make_vector(number), 1) == [str(number)]

    def add_in_thread(start):
        for number in range(start, start + 250):
            add_vectors(store, [number], make_vector(number))
            assert is_searchable(number)

    def add_in_killed_processes(start):
        end = start + 250
        while start < end:
            command = [sys.executable, "-c", ADD_SCRIPT, store.directory, str(start), str(end)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
                confirmed = [*map(int, itertools.islice(process.stdout, 63))]
                process.kill()
            assert confirmed and all(map(is_searchable, confirmed))
            start = confirmed[-1] + 1

    def replace_and_remove():
        while not stop_event.wait(0.01):
            add_vectors(
                store, [5000, "transient"], make_vector(5000).repeat(2, axis=0) * [[1], [-1]]
            )
            with store.begin_write() as writer:
                assert writer.remove(["transient"]) == 1

    def search_repeatedly():
        while not stop_event.wait(0.001):
            assert is_searchable(5000)

    add_vectors(store, [5000], make_vector(5000))
    with ThreadPoolExecutor(6) as pool:
        background_jobs = [pool.submit(replace_and_remove), pool.submit(search_repeatedly)]
        add_jobs = [pool.submit(add_in_thread, start) for start in (0, 250)]
        add_jobs += [pool.submit(add_in_killed_processes, start) for start in (500, 750)]
        try:
            for job in add_jobs:
                job.result()
        finally:
            stop_event.set()
        for job in background_jobs:
            job.result()
    store.wait_for_compaction()
    assert sorted(map(int, search_paths(IndexStorage(store.directory), make_vector(0)))) == [
        *range(1000),
        5000,
    ]
    assert all(map(is_searchable, range(1000))) and not store.metadata.is_exact
    assert not capfd.readouterr().err


def test_begin_write_blocks_writers_not_readers(store):
    add_vectors(store, ["a"], make_vector(0))
    with ThreadPoolExecutor(1) as pool:
        with IndexStorage(store.directory).begin_write() as writer:
            writer.remove(["a"])
            second_write = pool.submit(add_vectors, store, ["b"], make_vector(1))
            assert search_paths(store, make_vector(0)) == ["a"] and not second_write.done()
        second_write.result()
    assert search_paths(store, make_vector(0)) == ["b"]


def test_add_holds_no_write_lock_during_extraction(index):
    class ConcurrentlyAddingModel(PixelModel):
        def run(self, pixels):
            pool.submit(index.add, write_image("b.png", 1)).result(HANG_TIMEOUT)
            return super().run(pixels)

    with ThreadPoolExecutor(1) as pool:
        open_index("index", ConcurrentlyAddingModel()).add(write_image("a.png", 0))
    assert len(index) == 2


def test_add_from_threads_creates_index_without_duplicates(index):
    files = [write_image(f"{number}.png", number) for number in range(5)]
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda _: open_index("index", PixelModel()).add(files), range(4)))
    assert sum(count["added"] for count in counts) == len(index.search(files[0])[0]) == 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_add_in_forked_child_persists_after_parent_closes_index(tmp_path):
    def add_in_child():
        add_vectors(stores[0], ["b"], make_vector(1))
        barrier.wait(HANG_TIMEOUT)
        barrier.wait(HANG_TIMEOUT)
        add_vectors(stores[0], ["c"], make_vector(2))

    fork_context = multiprocessing.get_context("fork")
    stores = [IndexStorage(tmp_path)]
    add_vectors(stores[0], ["a"], make_vector(0))
    barrier = fork_context.Barrier(2)
    child = fork_context.Process(target=add_in_child)
    child.start()
    barrier.wait(HANG_TIMEOUT)
    stores.clear()
    barrier.wait(HANG_TIMEOUT)
    child.join()
    assert sorted(search_paths(IndexStorage(tmp_path), make_vector(0))) == ["a", "b", "c"]


def test_add_stays_visible_to_other_processes_after_open_index_is_copied(store, tmp_path):
    add_vectors(store, [0], make_vector(0))
    shutil.copytree(store.directory, tmp_path / "copy")  # Closing a file drops the locks on it.
    run_python("-c", ADD_SCRIPT, store.directory, 1, 2, cwd=ROOT)
    add_vectors(store, [2], make_vector(2))
    run_python("-c", ADD_SCRIPT, store.directory, 3, 4, cwd=ROOT)
    assert sorted(search_paths(store, make_vector(0))) == list("0123")
    assert search_paths(IndexStorage(tmp_path / "copy"), make_vector(0)) == ["0"]
