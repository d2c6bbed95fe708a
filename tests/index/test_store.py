"""`IndexStorage` against a dictionary with brute-force search, and its disk usage and failures."""

import pickle
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from fastvehicle import UserError
from fastvehicle.index import compaction
from fastvehicle.index.search import Filters
from fastvehicle.index.store import IndexStorage
from fastvehicle.index.vector_store import VectorStore
from tests.index.support import add_vectors, make_vector, search_paths
from tests.support import compute_reference_distances

NAMES = st.sampled_from([f"/{directory}/{n}" for directory in ("a", "a/b", "ab") for n in range(8)])
HANDLES = st.integers(0, 1)
SEEDS = st.integers(0, 10**6)


class IndexStateMachine(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.directory = Path(tempfile.mkdtemp())
        self.expected_images = {}  # The seed and camera of each image, by name.
        self.stores = [IndexStorage(self.directory), IndexStorage(self.directory)]
        self.add(0, {"/a/0": (0, "")})

    @rule(
        handle=HANDLES,
        images=st.dictionaries(
            NAMES, st.tuples(SEEDS, st.sampled_from(["", "1", "2"])), min_size=1
        ),
    )
    def add(self, handle, images):
        seeds, cameras = zip(*images.values())
        add_vectors(
            self.stores[handle], images, np.concatenate([*map(make_vector, seeds)]), cameras
        )
        for name, (seed, camera) in images.items():
            self.expected_images[name] = seed, camera or self.expected_images.get(name, (0, ""))[1]

    @rule(handle=HANDLES, root=NAMES | st.sampled_from(["/a", "/a/b", "/ab"]))
    def remove(self, handle, root):
        removed_names = [name for name in self.expected_images if f"{name}/".startswith(f"{root}/")]
        with self.stores[handle].begin_write() as writer:
            assert writer.remove([root]) == len(removed_names)
        self.expected_images = {
            name: self.expected_images[name] for name in self.expected_images.keys() - removed_names
        }

    @rule(handle=HANDLES)
    def interrupt_transaction(self, handle):
        with suppress(KeyboardInterrupt), self.stores[handle].begin_write() as writer:
            writer.remove(["/"])
            raise KeyboardInterrupt

    @rule(handle=HANDLES)
    def reopen(self, handle):
        self.stores[handle].wait_for_compaction()
        self.stores[handle] = pickle.loads(pickle.dumps(self.stores[handle]))

    @rule(handle=HANDLES, seed=SEEDS, top=st.integers(1, 12), use_filter=st.booleans())
    def search(self, handle, seed, top, use_filter):
        all_cameras = sorted({camera for _, camera in self.expected_images.values()} - {""})
        cameras = all_cameras[:1] if use_filter else []
        reference_distances = {
            name: compute_reference_distances(
                make_vector(seed), make_vector(image_seed), "cosine"
            ).item()
            for name, (image_seed, camera) in self.expected_images.items()
            if not cameras or camera in cameras
        }
        (matches,) = self.stores[handle].search(make_vector(seed), top, Filters(cameras))
        expected = pytest.approx(sorted(reference_distances.values())[:top], abs=2e-3)
        assert [match.distance for match in matches] == expected
        assert [reference_distances[match.path] for match in matches] == expected

    @invariant()
    def holds_each_image_once(self):
        (matches,) = self.stores[0].search(make_vector(0), 100)
        expected = sorted((name, camera) for name, (_, camera) in self.expected_images.items())
        assert sorted((match.path, match.camera) for match in matches) == expected
        assert self.stores[1].metadata.image_count == len(self.expected_images)

    def teardown(self):
        for store in getattr(self, "stores", ()):
            store.wait_for_compaction()
        shutil.rmtree(getattr(self, "directory", ""), ignore_errors=True)


@pytest.mark.slow
def test_index_storage_matches_dictionary_with_brute_force_search(monkeypatch, capsys):
    monkeypatch.setattr(compaction, "MIN_CHANGE_COUNT", 6)
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 8)
    hypothesis_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(IndexStateMachine, settings=hypothesis_settings)
    assert "compaction" not in capsys.readouterr().err


def make_grouped_vectors(rng, group_count, group_size):
    """Return near-duplicate groups of vectors, for vehicles of 60 models."""
    models = np.random.default_rng(0).normal(size=(60, 32))
    vectors = models[rng.integers(60, size=group_count)] + rng.normal(size=(group_count, 32))
    return vectors.repeat(group_size, axis=0) + 0.05 * rng.normal(
        size=(group_count * group_size, 32)
    )


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [1, 15, 600])
def test_search_reaches_documented_recall_at_10_on_ivf_index(group_size, store, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 3000)
    rng = np.random.default_rng(1)
    count = 12_000
    vectors = make_grouped_vectors(rng, count // group_size, group_size)
    cameras = np.arange(count) % 20
    add_vectors(store, range(count), vectors, [*map(str, cameras)])
    repeat_queries = vectors[:: count // 200] + 0.5 * rng.normal(size=(200, 32))
    queries = np.concatenate([repeat_queries, make_grouped_vectors(rng, 200, 1)])
    matrix = -queries @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
    assert not store.metadata.is_exact
    for filters, allowed in ((Filters(), cameras >= 0), (Filters(["7"]), cameras == 7)):
        tenth_distances = np.partition(matrix[:, allowed], 9)[:, 9] + 1e-3
        results = store.search(queries, 10, filters)
        rows = [[int(match.path) for match in matches] for matches in results]
        assert (
            np.mean(np.take_along_axis(matrix, np.array(rows), 1) <= tenth_distances[:, None])
            >= 0.995
        )


def test_compaction_retrains_ivf_as_index_grows(store, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_EXACT_IMAGES", 100)
    list_counts = []
    for start in range(0, 900, 60):
        add_vectors(
            store,
            range(start, start + 60),
            make_grouped_vectors(np.random.default_rng(start), 60, 1),
        )
        store.wait_for_compaction()
        list_counts.append(
            store.read_snapshot(lambda snapshot: getattr(snapshot.store.index, "nlist", 0))
        )
    assert sorted(set(list_counts)) == [0, 32, 46, 65]
    assert (
        len(search_paths(store, make_vector(0, 32))) == 900
        and len([*store.directory.glob("*.faiss")]) == 1
    )


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts written bytes as Linux does")
def test_add_single_image_writes_few_bytes(store):
    def get_written_bytes():
        return int(Path("/proc/self/io").read_text().split()[3])

    add_vectors(store, range(10_000), np.random.default_rng(0).normal(size=(10_000, 256)))
    before = get_written_bytes()
    add_vectors(store, ["new"], make_vector(1, 256))
    store.wait_for_compaction()
    assert get_written_bytes() - before < 50_000
    assert search_paths(IndexStorage(store.directory), make_vector(1, 256), 1) == ["new"]


def test_failed_compaction_keeps_change_and_is_retried(store, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise UserError("the disk may be full")

    add_vectors(store, ["a"], make_vector(0))
    monkeypatch.setattr(compaction, "MIN_CHANGE_COUNT", 1)
    with monkeypatch.context() as patch:
        patch.setattr(VectorStore, "save", raise_disk_full)
        add_vectors(store, ["b"], make_vector(1))
    assert "is saved" in capsys.readouterr().err and search_paths(store, make_vector(1)) == [
        "b",
        "a",
    ]
    add_vectors(store, ["c"], make_vector(2))
    assert store.metadata.first_recent_key == 3


def test_search_follows_rebuilt_directory(store):
    add_vectors(store, ["old"], make_vector(0))
    assert search_paths(store, make_vector(0)) == ["old"]
    shutil.rmtree(store.directory)
    rebuilt_store = IndexStorage(store.directory)
    add_vectors(rebuilt_store, ["new"], make_vector(1))
    assert (
        search_paths(store, make_vector(0))
        == search_paths(rebuilt_store, make_vector(0))
        == ["new"]
    )


def test_read_only_directory_allows_search_but_not_add(public_directory, make_read_only):
    add_vectors(IndexStorage(public_directory), "ab", np.eye(2))
    with make_read_only(public_directory):
        assert search_paths(IndexStorage(public_directory), np.eye(2)) == ["a", "b"]
        with pytest.raises(UserError, match="Cannot use"):
            add_vectors(IndexStorage(public_directory), "c", np.ones((1, 2)))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE state SET content = '{\"format\": 4}'", "format 4.*Upgrade"),
        ("UPDATE state SET content = '[]'", "damaged"),
        ("DELETE FROM recent", "vectors are missing"),
        ("UPDATE state SET content = REPLACE(content, 'vectors-', 'gone-')", "missing or damaged"),
    ],
)
def test_search_error_names_cause_of_corruption(statement, message, store):
    add_vectors(store, ["a"], make_vector(0))
    with closing(sqlite3.connect(store.directory / "index.sqlite")) as db, db:
        db.execute(statement)
    with pytest.raises(UserError, match=message):
        store.search(make_vector(0))


def test_sql_statements_support_sqlite_of_rhel_8(store, monkeypatch):
    def connect_with_trace(*arguments, connect=sqlite3.connect, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(statements.append)
        return db

    statements = []
    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    monkeypatch.setattr(compaction, "MIN_CHANGE_COUNT", 1)
    for cameras in ("12", "21"):
        add_vectors(store, "ab", np.eye(2), cameras)
    with store.begin_write() as writer:
        writer.remove(["a"])
    assert search_paths(store, np.eye(2), filters=Filters(["1"])) == ["b"]
    unsupported_syntax = re.compile(
        r"\b(IIF|RETURNING|STRICT|DROP COLUMN|sqlite_schema|json_\w+)\b", re.I
    )
    assert statements and not [*filter(unsupported_syntax.search, statements)]
