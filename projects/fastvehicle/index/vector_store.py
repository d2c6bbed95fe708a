"""The faiss index of a gallery: exhaustive while it is small, and IVF once it is large.

faiss compares squared Euclidean distances. `convert_to_l2_vectors` and `convert_to_metric_distances`
map a model's metric to those and back.

The farther a neighbor is, the more inverted lists must be probed to find it. The next frame of a
video is in the first list, and the nearest images to an unknown vehicle may be in any. So `nprobe` is
tuned for each distance, and a search is repeated with the `nprobe` for its k-th result's distance.
"""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import write_atomically
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import ReadWriteLock, make_slices

FILE_PATTERN = "vectors-*.faiss"
MIN_NPROBE = 8
TRAINING_VECTORS_PER_LIST = 32
TUNING_QUERY_COUNT = 600
# Above the documented 99.5%, because it is measured on a sample.
_TARGET_RECALL = 0.998
_MAX_TUNING_RANK = 512
_TUNING_RANK_COUNT = 64
_DISTANCE_BIN_COUNT = 24
_BATCH_SIZE = 16_384
# Assigning one vector to its list takes half as long as a search, and far less in a batch.
_MAX_BUFFERED_VECTORS = 128


@dataclass(frozen=True)
class IvfParameters:
    """An IVF index's size and next key at training time, and its tuned search parameters.

    Probing `nprobes[i]` lists finds the neighbors up to the squared distance `distance_bounds[i]`.
    """

    image_count: int
    next_key: int
    distance_bounds: Sequence[float]
    nprobes: Sequence[int]

    def to_dict(self) -> dict[str, Any]:
        """Return the `grouping` entry of an index's metadata."""
        return {
            "images": self.image_count,
            "key": self.next_key,
            "reach": self.distance_bounds,
            "lists": self.nprobes,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            image_count=stored["images"],
            next_key=stored["key"],
            distance_bounds=stored["reach"],
            nprobes=stored["lists"],
        )

    def get_nprobes(self, squared_distances: Array, list_count: int) -> Array:
        """Return the `nprobe` for each distance, which is `list_count` beyond the last bound."""
        bin_indices = np.searchsorted(self.distance_bounds, squared_distances)
        return np.array([*self.nprobes, list_count])[bin_indices]


@dataclass(frozen=True)
class VectorBatch:
    """(N, D) vectors and their keys. `list_ids` is the inverted list that each was read from."""

    vectors: Array
    keys: Array
    list_ids: Array | None = None

    @classmethod
    def concatenate(cls, batches: Iterable["VectorBatch"]) -> "VectorBatch":
        """Join the vectors and keys of `batches`."""
        vectors, keys = zip(*((batch.vectors, batch.keys) for batch in batches))
        return cls(np.concatenate(vectors), np.concatenate(keys))

    def select(self, keys: Array) -> "VectorBatch":
        """Return the rows whose key is in the sorted array `keys`."""
        keep_mask = np.searchsorted(keys, self.keys) != np.searchsorted(keys, self.keys, "right")
        return VectorBatch(self.vectors[keep_mask], self.keys[keep_mask])


class VectorStore:
    """Vectors under integer keys, searched by squared Euclidean distance. Thread-safe."""

    def __init__(self, index: Any) -> None:
        self.index = index
        self.is_exact = isinstance(index, faiss.IndexIDMap)
        self._lock = ReadWriteLock()
        self._buffer = VectorBatch(np.empty((0, index.d), np.float32), np.empty(0, np.int64))

    @classmethod
    def create_exact(cls, dimension: int) -> "VectorStore":
        """Create an empty store that is searched exhaustively."""
        return cls(faiss.IndexIDMap(faiss.IndexFlatL2(dimension)))

    @classmethod
    def load(cls, directory: Path, file_name: str) -> "VectorStore":
        """Read a file that `save` wrote."""
        path = directory / os.path.basename(file_name)
        try:
            with open(path, "rb") as stream:  # faiss itself may fail to open a non-ASCII path.
                return cls(faiss.read_index(faiss.PyCallbackIOReader(stream.read, 1 << 22)))
        except (OSError, RuntimeError):
            raise UserError(f"{path} is missing or damaged. Build the index again.") from None

    def save(self, directory: Path) -> str:
        """Write the store atomically under a unique file name, and return that name."""
        file_name = FILE_PATTERN.replace("*", uuid.uuid4().hex)
        with write_atomically(directory / file_name) as stream:
            try:
                faiss.write_index(self.index, faiss.PyCallbackIOWriter(stream.write, 1 << 22))
            except RuntimeError:
                raise OSError("the disk may be full") from None
        if os.name == "posix":  # The directory entry must be durable before a commit refers to it.
            descriptor = os.open(directory, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return file_name

    def __len__(self) -> int:
        with self._lock.read_lock():
            return int(self.index.ntotal) + len(self._buffer.keys)

    def add(self, batch: VectorBatch, allow_buffering: bool = False) -> None:
        """Add vectors under new keys. Only `search` and `len` see buffered vectors until `flush`."""
        with self._lock:
            self._buffer = VectorBatch.concatenate([self._buffer, batch])
        if not allow_buffering or len(self._buffer.keys) > _MAX_BUFFERED_VECTORS:
            self.flush()

    def flush(self) -> None:
        """Move the buffered vectors into the faiss index."""
        with self._lock:
            batch = self._buffer
            self.index.add_with_ids(batch.vectors, batch.keys)
            self._buffer = VectorBatch(batch.vectors[:0].copy(), batch.keys[:0])

    def retain(self, keys: Array) -> None:
        """Remove every vector whose key is not in `keys`."""
        with self._lock:
            selector = faiss.IDSelectorBatch(keys)
            self.index.remove_ids(faiss.IDSelectorNot(selector))

    def iter_batches(self) -> Iterator[VectorBatch]:
        """Yield every vector of the faiss index, in batches."""
        if self.is_exact:
            with self._lock.read_lock():
                keys = faiss.vector_to_array(self.index.id_map)
            for rows in make_slices(len(keys), _BATCH_SIZE):
                with self._lock.read_lock():
                    vectors = self.index.index.reconstruct_n(rows.start, rows.stop - rows.start)
                yield VectorBatch(vectors, keys[rows])
            return
        lists_per_batch = 1 + _BATCH_SIZE * self.index.nlist // (len(self) + 1)
        for chunk in make_slices(self.index.nlist, lists_per_batch):
            list_ids = range(chunk.start, chunk.stop)
            with self._lock.read_lock():
                lists = [get_invlist(self.index.invlists, list_id) for list_id in list_ids]
            keys_by_list, codes_by_list = zip(*lists)
            list_sizes = [len(list_keys) for list_keys in keys_by_list]
            yield VectorBatch(
                vectors=self.index.sq.decode(np.concatenate(codes_by_list)),
                keys=np.concatenate(keys_by_list),
                list_ids=np.repeat(np.array(list_ids, np.int64), list_sizes),
            )

    def search_range(self, vector: Array, radius: float) -> Array:
        """Return the keys within the squared distance `radius` of `vector`, for a small `radius`."""
        with self._lock.read_lock():
            return self.index.range_search(vector[None], radius)[2]

    def search(
        self,
        queries: Array,
        k: int,
        allowed_keys: Array | None,
        ivf_parameters: IvfParameters | None,
    ) -> tuple[Array, Array]:
        """Return (N, k) squared distances and keys, nearest first. Missing results have the key -1.

        `allowed_keys` must be sorted.
        """
        selector = None if allowed_keys is None else faiss.IDSelectorBatch(allowed_keys)
        with self._lock.read_lock():
            if self.is_exact:
                distances, keys = self._search_index(queries, k, selector, nprobe=0)
            else:
                distances, keys = self._search_adaptively(queries, k, selector, ivf_parameters)
            buffer = self._buffer if allowed_keys is None else self._buffer.select(allowed_keys)
        if not len(buffer.keys):
            return distances, keys
        buffer_distances, buffer_rows = faiss.knn(queries, buffer.vectors, min(k, len(buffer.keys)))
        distances = np.hstack([distances, buffer_distances])
        keys = np.hstack([keys, buffer.keys[buffer_rows]])
        rows = np.arange(len(queries))[:, None]
        columns = distances.argsort(axis=1, kind="stable")[:, :k]
        return distances[rows, columns], keys[rows, columns]

    def _search_adaptively(
        self, queries: Array, k: int, selector: Any, ivf_parameters: IvfParameters | None
    ) -> tuple[Array, Array]:
        """Search with the smallest `nprobe`, then repeat each query that needs a larger one."""
        initial_nprobe = ivf_parameters.nprobes[0] if ivf_parameters else self.index.nprobe
        distances, keys = self._search_index(queries, k, selector, initial_nprobe)
        if ivf_parameters:
            nprobes = ivf_parameters.get_nprobes(distances[:, -1], self.index.nlist)
        else:  # Format 1 stores a single `nprobe`, which suits only unfiltered searches.
            needs_all_lists = (keys[:, -1] < 0) | (selector is not None)
            nprobes = np.where(needs_all_lists, self.index.nlist, initial_nprobe)
        for nprobe in set(nprobes.tolist()) - {initial_nprobe}:
            rows = nprobes == nprobe
            distances[rows], keys[rows] = self._search_index(queries[rows], k, selector, nprobe)
        return distances, keys

    def _search_index(
        self, queries: Array, k: int, selector: Any, nprobe: int
    ) -> tuple[Array, Array]:
        parameters = faiss.SearchParametersIVF(nprobe=nprobe) if nprobe else None
        if selector is not None:
            parameters = parameters or faiss.SearchParameters()
            parameters.sel = selector
        return self.index.search(queries, k, params=parameters)


def sample_vectors(batches: Iterable[VectorBatch], keys: Array, count: int) -> Array:
    """Return the vectors of `count` of `keys`, drawn and shuffled with a fixed seed."""
    rng = np.random.default_rng(0)
    sampled_keys = np.sort(rng.permutation(keys)[:count])
    vectors = VectorBatch.concatenate(batch.select(sampled_keys) for batch in batches).vectors
    rng.shuffle(vectors)
    return vectors


def choose_list_count(image_count: int) -> int:
    """Return the `nlist` at which coarse quantization costs about as much as scanning a few lists."""
    return max(1, int(3 * image_count**0.5))


def train_ivf_index(training_vectors: Array, list_count: int) -> Any:
    """Return an empty float16 IVF index, with centroids from k-means on `training_vectors`."""
    vector_count, dimension = training_vectors.shape
    index = faiss.index_factory(dimension, f"IVF{min(list_count, vector_count)},SQfp16")
    index.by_residual = False
    index.nprobe = MIN_NPROBE
    index.cp.min_points_per_centroid = 1
    index.train(training_vectors)
    return index


def tune_nprobe(
    index: Any, queries: Array, contents: Iterable[tuple[Array, Array]]
) -> tuple[list[float], list[int]]:
    """Return the `distance_bounds` and `nprobes` of `IvfParameters`, from exact neighbors.

    Args:
        index: A populated faiss IVF index.
        queries: (N, D) vectors sampled from `index`.
        contents: Batches of all vectors in `index`, each with the IDs of their inverted lists.
    """
    depth = min(_MAX_TUNING_RANK + 1, index.ntotal)
    heap = faiss.ResultHeap(len(queries), depth)
    for vectors, list_ids in contents:
        for rows in make_slices(len(vectors), 8192):
            chunk = vectors[rows]
            partial_distances = queries @ (-2 * chunk.T)
            partial_distances += (chunk**2).sum(axis=1)
            heap.add_result_subset(np.arange(len(queries)), partial_distances, list_ids[rows])
    heap.finalize()
    # Rank 0 is the query itself. High ranks represent queries without near-duplicates in the gallery.
    ranks = np.unique(np.geomspace(1, depth - 1, _TUNING_RANK_COUNT).astype(int))
    squared_distances = (heap.D[:, ranks] + (queries**2).sum(axis=1, keepdims=True)).ravel()
    list_ranks = np.argsort(index.quantizer.search(queries, index.nlist)[1], axis=1)
    required_nprobes = 1 + np.take_along_axis(list_ranks, heap.I[:, ranks], axis=1).ravel()
    bins = np.array_split(np.argsort(squared_distances), _DISTANCE_BIN_COUNT)
    quantiles = [np.quantile(required_nprobes[members], _TARGET_RECALL) for members in bins]
    nprobes = np.maximum.accumulate(quantiles)
    # Each bin takes the next bin's value: its upper end may be beyond a gap that no sample covers.
    nprobes = np.ceil([*nprobes[1:], nprobes[-1]]).clip(min(MIN_NPROBE, index.nlist))
    bound_by_nprobe = {
        int(nprobe): float(squared_distances[members[-1]]) for nprobe, members in zip(nprobes, bins)
    }
    return list(bound_by_nprobe.values()), list(bound_by_nprobe)


def convert_to_l2_vectors(features: np.ndarray, metric: str) -> np.ndarray:
    """Return float32 rows whose Euclidean distances have the same order as `metric` on `features`."""
    features = np.ascontiguousarray(features, np.float32)
    if metric == "euclidean":
        return features
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)


def convert_to_metric_distances(squared_distances: np.ndarray, metric: str) -> np.ndarray:
    """Convert faiss's squared distances to `metric`: Euclidean, or 1 - cosine."""
    squared_distances = np.maximum(squared_distances, 0)
    return np.sqrt(squared_distances) if metric == "euclidean" else squared_distances / 2


def convert_to_index_vectors(features: np.ndarray, dimension: int, metric: str) -> np.ndarray:
    """Check that `features` is finite and (N, `dimension`), and apply `convert_to_l2_vectors`."""
    if features.ndim != 2 or features.shape[1] != dimension or not np.isfinite(features.sum()):
        raise UserError(
            f"`features` must be finite with shape (N, {dimension}), got shape {features.shape}."
        )
    return convert_to_l2_vectors(features, metric)
