"""Time and memory at the largest sizes. Memory is the peak resident size of a process."""

import multiprocessing
import re
import resource
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import fastvehicle
from bench import peer
from bench.harness import WILD_10000, Bench, make_synthetic_features, run_in_new_process
from bench.peer import time_call
from fastvehicle.data.catalog import load_named_dataset
from fastvehicle.data.manifest import load_manifest
from fastvehicle.ranking.feature_io import save_features

if TYPE_CHECKING:
    from fastvehicle.index.store import IndexStorage

INDEX_CHUNK_SIZE = 100_000


def format_peak_memory() -> str:
    """Return the peak resident size of this process as text."""
    status = Path("/proc/self/status")
    regex_match = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    if not regex_match:
        return "memory unknown"
    return f"{int(regex_match[1]) * 1024 / 1e9:.2f} GB"


def _write_veriwild_lists(root: Path, names: list[str]) -> None:
    list_directory = root / "train_test_split"
    list_directory.mkdir(parents=True)
    (root / "images").mkdir()
    info_lines = [
        f"{name};{row % 174};2018-03-01 08:00:00;Brand;SUV;white" for row, name in enumerate(names)
    ]
    lines_by_stem = {
        "train_list": names[:277_797],
        "test_10000_query": names[277_797:287_797],
        "test_10000": names[287_797:],
        "vehicle_info": ["id/image;Camera ID;Time;Model;Type;Color", *info_lines],
    }
    for stem, lines in lines_by_stem.items():
        (list_directory / f"{stem}.txt").write_text("\n".join(lines) + "\n")


def benchmark_listing(bench: Bench) -> None:
    names = [f"{row // 10:05d}/{row:06d}" for row in range(416_314)]
    _write_veriwild_lists(bench.scratch_directory / "VERI-Wild", names)
    seconds = time_call(lambda: load_named_dataset("VeRiWild", bench.scratch_directory))[0]
    peer_seconds = bench.run_in_peer(peer.time_veriwild_listing, bench.scratch_directory)
    bench.record_comparison("VERI-Wild's 416,000 images", peer_seconds, seconds)
    path = bench.scratch_directory / "large.csv"
    for row_count in (40_000, 400_000):
        lines = (
            f"images/{name}.jpg,{name[:5]},{row % 9},test\n"
            for row, name in enumerate(names[:row_count])
        )
        path.write_text("path,id,camera,split\n" + "".join(lines))
        seconds = time_call(partial(load_manifest, path), 2)[0]
        tracemalloc.start()
        load_manifest(path)
        peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        bench.record_value(
            f"a manifest of {row_count} rows", f"{seconds:.2f} s, {peak_megabytes:.0f} MB"
        )


def _make_clustered_vectors(count: int, seed: int, frame_count: int = 1) -> np.ndarray:
    """Return (count, 256) unit vectors, sampled from 100,000 vehicles of 2000 models.

    Each sampled image is repeated as `frame_count` near duplicates.
    """
    vehicle_random = np.random.default_rng(0)
    models = vehicle_random.standard_normal((2000, 256), np.float32)
    vehicles = models[vehicle_random.integers(2000, size=100_000)]
    vehicles += vehicle_random.standard_normal((100_000, 256), np.float32)
    image_random = np.random.default_rng(seed)
    vectors = vehicles[image_random.integers(len(vehicles), size=count // frame_count)]
    vectors += 0.7 * image_random.standard_normal(vectors.shape, np.float32)
    if frame_count > 1:
        vectors = np.repeat(vectors, frame_count, axis=0)
        vectors += 0.1 * image_random.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _add_vectors(storage: "IndexStorage", vectors: np.ndarray, first_key: int) -> None:
    from fastvehicle.index.records import IndexRecord

    with storage.begin_write() as writer:
        writer.use_model("benchmark", "benchmark", "cosine")
        writer.add([IndexRecord(str(first_key + row)) for row in range(len(vectors))], vectors)


def _open_storage(directory: Path) -> "IndexStorage":
    from fastvehicle.index.store import IndexStorage

    return IndexStorage(directory)


def _measure_index_build(directory: Path, chunk_count: int, frame_count: int) -> str:
    storage = _open_storage(directory)
    started = time.perf_counter()
    for chunk in range(chunk_count):
        vectors = _make_clustered_vectors(INDEX_CHUNK_SIZE, chunk + 1, frame_count)
        _add_vectors(storage, vectors, INDEX_CHUNK_SIZE * chunk)
        del vectors  # Otherwise two chunks would count toward the peak memory.
    return f"{time.perf_counter() - started:.0f} s, {format_peak_memory()}"


def _measure_index_search(
    directory: Path, queries: np.ndarray
) -> tuple[float, list[set[int]], str]:
    """Return the seconds per query, each query's result keys, and the peak memory."""
    storage = _open_storage(directory)
    seconds, results = time_call(lambda: [storage.search(query[None])[0] for query in queries], 2)
    keys = [{int(match.path) for match in matches} for matches in results]
    return seconds / len(queries), keys, format_peak_memory()


def _get_written_bytes() -> float:
    """Return the bytes that this process has written, or NaN without /proc."""
    counters = Path("/proc/self/io")
    return int(counters.read_text().split()[3]) if counters.exists() else float("nan")


def _measure_single_additions(
    directory: Path, vectors: np.ndarray, first_key: int, min_interval: float
) -> tuple[float, float]:
    """Add one vector per transaction, at most one every `min_interval` seconds.

    Returns the additions per second and the bytes written per addition.
    """
    storage = _open_storage(directory)
    initial_bytes = _get_written_bytes()
    started = time.perf_counter()
    for row, vector in enumerate(vectors):
        time.sleep(max(0, started + row * min_interval - time.perf_counter()))
        _add_vectors(storage, vector[None], first_key + row)
    rate = len(vectors) / (time.perf_counter() - started)
    return rate, (_get_written_bytes() - initial_bytes) / len(vectors)


def _benchmark_concurrent_writes(bench: Bench, directory: Path, queries: np.ndarray) -> None:
    from fastvehicle.index import compaction

    storage = _open_storage(directory)
    vectors = _make_clustered_vectors(1000, 98)

    def measure_search_ms(should_continue: Callable[[int], bool]) -> float:
        """Return the mean milliseconds per search, searching while `should_continue(count)`."""
        count = 0
        started = time.perf_counter()
        while should_continue(count):
            storage.search(queries[count % len(queries)][None])
            count += 1
        return 1000 * (time.perf_counter() - started) / count

    storage.search(queries)
    rate, byte_count = _measure_single_additions(
        directory, vectors, storage.metadata.image_count, 0
    )
    bench.record_value(
        "single additions", f"{rate:.0f} a second, {byte_count / 1e3:.0f} kB written for each"
    )
    process_pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for worker_type, pool in (("thread", ThreadPoolExecutor(1)), ("process", process_pool)):
        with pool:
            pool.submit(_open_storage, directory).result()
            for min_interval in (1 / 200, 0):
                idle_ms = measure_search_ms(lambda count: count < 2000)
                first_key = storage.metadata.image_count
                job = pool.submit(
                    _measure_single_additions, directory, vectors, first_key, min_interval
                )
                busy_ms = measure_search_ms(lambda _, job=job: not job.done())
                bench.record_value(
                    f"a search while a {worker_type} adds {job.result()[0]:.0f} a second",
                    f"{busy_ms:.2f} ms, {busy_ms / idle_ms:.2f}x the {idle_ms:.2f} ms at rest",
                )
    first_key = storage.metadata.image_count
    extra_vectors = _make_clustered_vectors(INDEX_CHUNK_SIZE, 97)
    while not compaction.needs_compaction(storage.metadata):
        offset = storage.metadata.image_count - first_key
        _add_vectors(storage, extra_vectors[offset : offset + 1000], first_key + offset)
        storage.search(queries[:1])
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(time_call, storage.wait_for_compaction, 1)
        busy_ms = measure_search_ms(lambda _: not job.done())
    reload_seconds = time_call(lambda: _open_storage(directory).search(queries[:1]), 1)[0]
    bench.record_value(
        "a search during compaction", f"{busy_ms:.2f} ms, for {job.result()[0]:.0f} s"
    )
    bench.record_value("a process's first search after it", f"{reload_seconds:.2f} s")


def _measure_exact_search(
    queries: np.ndarray, chunk_count: int, frame_count: int
) -> tuple[float, np.ndarray]:
    """Return the seconds per query of a flat faiss index, and the (queries, 10) nearest keys."""
    import faiss

    flat_index = faiss.IndexFlatL2(256)
    for chunk in range(chunk_count):
        flat_index.add(_make_clustered_vectors(INDEX_CHUNK_SIZE, chunk + 1, frame_count))
    seconds = time_call(lambda: [flat_index.search(query[None], 10) for query in queries[:20]], 1)[
        0
    ]
    return seconds / 20, flat_index.search(queries, 10)[1]


def benchmark_index(bench: Bench) -> None:
    queries = _make_clustered_vectors(500, 99)
    for chunk_count, frame_count in ((2, 20), (10, 1)):
        directory = bench.scratch_directory / f"by{frame_count}"
        bench.record_value(
            f"indexing {chunk_count * INDEX_CHUNK_SIZE:,} vectors, {frame_count} a pass",
            run_in_new_process(_measure_index_build, directory, chunk_count, frame_count),
        )
        peer_seconds, expected = _measure_exact_search(queries, chunk_count, frame_count)
        seconds, actual, peak_memory = run_in_new_process(_measure_index_search, directory, queries)
        recall = np.mean([len(keys & set(row)) / 10 for keys, row in zip(actual, expected)])
        note = f"recall@10 {recall:.4f}, {peak_memory}"
        bench.record_comparison(
            "one search against exact faiss", 1000 * peer_seconds, 1000 * seconds, note, "ms"
        )
    _benchmark_concurrent_writes(bench, directory, queries)


def _measure_scoring(size: tuple[int, int, int], rerank: bool) -> tuple[float, str]:
    """Return the seconds and the peak memory of `evaluate`, after a small warm-up call."""
    features = make_synthetic_features(size, 512, 4.5)
    fastvehicle.evaluate(make_synthetic_features((50, 300, 25), 512, 3), rerank=rerank)
    seconds = time_call(lambda: fastvehicle.evaluate(features, rerank=rerank), 1)[0]
    return seconds, format_peak_memory()


def _time_limited_fusion(files: list[Path], limit_bytes: int) -> tuple[float, float]:
    """Return the seconds and the mAP of fusing `files` with RLIMIT_DATA set to `limit_bytes`."""
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    return time_call(lambda: fastvehicle.evaluate(files)["mAP"], 1)


def _benchmark_out_of_core_fusion(bench: Bench) -> None:
    """Each member lists its images in a different order, so all but one must be copied."""
    files = [bench.scratch_directory / f"member{seed}.npz" for seed in range(8)]
    for seed, file in enumerate(files):
        member = make_synthetic_features((1000, WILD_10000[1], 10_000), 1024, 1.5, seed)
        splits = {}
        for role, split in member.splits.items():
            paths = np.arange(len(split)).astype("U6")
            order = np.random.default_rng(seed).permutation(len(split))
            splits[role] = replace(split, paths=paths).take(order)
        save_features(member.with_splits(splits), file)
    total_gigabytes = sum(file.stat().st_size for file in files) / 1e9
    for limit_gigabytes in (1.5, 20):
        seconds, mean_ap = run_in_new_process(
            _time_limited_fusion, files, int(limit_gigabytes * 1e9)
        )
        bench.record_value(
            f"fusing {total_gigabytes:.1f} GB with {limit_gigabytes} GB to allocate",
            f"{seconds:.1f} s, mAP {mean_ap:.4f}",
        )


def benchmark_scale(bench: Bench) -> None:
    seconds, peak_memory = run_in_new_process(_measure_scoring, WILD_10000, False)
    bench.record_value("scoring VERI-Wild 10000", f"{seconds:.1f} s, {peak_memory}")
    seconds, peak_memory = run_in_new_process(_measure_scoring, WILD_10000, True)
    row_tile = np.ones((8192, 512), np.float32)
    column_tile = row_tile.copy()
    out = np.empty((8192, 8192), np.float32)
    tile_seconds = time_call(lambda: np.matmul(row_tile, column_tile.T, out=out))[0]
    product_seconds = tile_seconds * (sum(WILD_10000[:2]) / 8192) ** 2
    bench.record_value(
        "re-ranking it",
        f"{seconds:.1f} s, {peak_memory}; {seconds / product_seconds:.2f}x the all-pairs product",
    )
    for gallery_size in (100_000, 500_000, 1_000_000):
        size = (1000, gallery_size, gallery_size // 10)
        seconds, peak_memory = run_in_new_process(_measure_scoring, size, False)
        bench.record_value(
            f"1000 queries in {gallery_size} images", f"{seconds:.2f} s, {peak_memory}"
        )
    _benchmark_out_of_core_fusion(bench)
