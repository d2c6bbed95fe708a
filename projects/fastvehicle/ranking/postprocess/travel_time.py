"""A prior on the time that vehicles take between two cameras, fitted on training identities."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from fastvehicle.ranking.distances import VALUE_TOLERANCE, Distance, DistanceBlock
from fastvehicle.ranking.postprocess.knn_graph import estimate_temperature
from fastvehicle.utils.errors import ScoringError, format_truncated_list
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel, map_parallel, partition_rows

# The bins on each side of zero. They widen with the delay, so times may be in any unit.
BIN_COUNT = 100
SMOOTHING_SIGMA = 1.5  # In bins.
MAX_IMAGES_PER_VEHICLE = 48
MIN_VEHICLE_COUNT = 10
MAX_CAMERA_COUNT = 1000
# Candidates for the fraction of a route's vehicles that follow its distribution of delays. All are
# below 1, because some vehicles stop between the cameras.
INLIER_FRACTIONS = np.array([0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95])
# A route's delays are used only if their log-likelihood exceeds that of chance by this much.
MIN_LOG_LIKELIHOOD_RATIO = 3.0
# Below 1, because good features are more reliable than their temperature implies.
PRIOR_WEIGHT = 0.7
SAMPLE_PAIR_COUNT = 1 << 18
SAMPLE_QUERY_COUNT = 128
# Query and gallery times, their camera codes, `routes`, `edges`, and (routes, bins) costs.
CostTables = tuple[Array, Array, Array, Array, Array, Array, Array]


@dataclass(frozen=True, eq=False)
class TravelTimePrior:
    """The distribution of delays on each route, which is an ordered pair of cameras.

    Attributes:
        cameras: The sorted camera names.
        routes: (cameras + 1, cameras + 1) route indices. Route 0 is for pairs without vehicles.
        edges: The boundaries between the bins of delays.
        histograms: (routes, bins) fractions of each route's vehicles.
        inlier_fractions: (routes, 1) fractions of vehicles whose delay is informative.
    """

    cameras: Array
    routes: Array
    edges: Array
    histograms: Array
    inlier_fractions: Array

    @classmethod
    def fit(cls, labels: Array, cameras: Array, times: Array) -> "TravelTimePrior":
        """Fit on each training image's identity, camera and time. Incomplete rows are skipped."""
        labels = labels.astype(str)
        cameras = cameras.astype(str)
        rows = np.flatnonzero((labels != "") & (cameras != "") & np.isfinite(times))
        rows = rows[np.lexsort((times[rows], labels[rows]))]
        times = times[rows]
        camera_names, camera_codes = np.unique(cameras[rows], return_inverse=True)
        camera_count = len(camera_names)
        if camera_count > MAX_CAMERA_COUNT:
            raise ScoringError(
                f"Travel times take at most {MAX_CAMERA_COUNT:,} cameras, got {camera_count:,}."
            )
        _, identities = np.unique(labels[rows], return_inverse=True)
        origins, destinations = _list_same_identity_pairs(identities)
        is_cross_camera = camera_codes[origins] != camera_codes[destinations]
        vehicle_count = len(np.unique(identities[origins[is_cross_camera]]))
        if vehicle_count < MIN_VEHICLE_COUNT:
            raise ScoringError(
                f"Travel times need {MIN_VEHICLE_COUNT} training vehicles that have times at two "
                f"cameras, and there are {vehicle_count}. Give the training images a camera and a "
                "time."
            )
        delays = times[destinations] - times[origins]
        edges = _make_bin_edges(np.abs(delays[(delays != 0) & is_cross_camera]))

        pair_keys = camera_codes[origins] * camera_count + camera_codes[destinations]
        route_keys, pair_routes = np.unique(pair_keys, return_inverse=True)
        route_count = len(route_keys)
        routes = np.zeros((camera_count + 1, camera_count + 1), np.int32)
        routes[np.divmod(route_keys, camera_count)] = np.arange(1, route_count + 1)

        # A vehicle has a total weight of 1 on a route, however many images the two cameras have.
        _, trips = np.unique(identities[origins] * route_count + pair_routes, return_inverse=True)
        weights = 1 / np.bincount(trips)[trips]
        coordinates = (pair_routes + 1, np.searchsorted(edges, delays))
        shape = (route_count + 1, len(edges) + 1)
        vehicle_counts = sparse.coo_array((weights, coordinates), shape=shape).toarray()
        background = _estimate_background(edges, times, times)
        histograms, inlier_fractions = _fit_histograms(vehicle_counts, background)
        return cls(camera_names, routes, edges, histograms, inlier_fractions)

    def encode_cameras(self, cameras: Array) -> Array:
        """Return each camera's row in `routes`. Cameras absent from training get the last row."""
        cameras = cameras.astype(str)
        indices = np.searchsorted(self.cameras, cameras)
        is_fitted = self.cameras[indices.clip(max=len(self.cameras) - 1)] == cameras
        if not is_fitted.any():
            raise ScoringError(
                "Travel times were learned for the cameras "
                f"{format_truncated_list(self.cameras.tolist())}, but the images are from "
                f"{format_truncated_list(np.unique(cameras).tolist())}."
            )
        return np.where(is_fitted, indices, len(self.cameras))

    def compute_log_ratios(self, start_times: Array, end_times: Array) -> Array:
        """Return (routes, bins) log-likelihood ratios of one vehicle against two random times."""
        background = _estimate_background(self.edges, start_times, end_times)
        return np.log1p(self.inlier_fractions * (self.histograms / background - 1))


class TravelTimeDistance(Distance):
    """`base`, plus a cost that is lowest at the typical delays of each route.

    A pair whose route or delay is unknown has the cost of an uninformative delay.
    """

    def __init__(
        self, base: Distance, prior: TravelTimePrior, cameras: Array, times: Array
    ) -> None:
        """`cameras` and `times` have the queries and then the gallery. An unknown time is NaN."""
        self.base = base
        self.shape = base.shape
        query_times, gallery_times = np.split(times.astype(np.float64), [base.shape[0]])
        start_times = query_times[np.isfinite(query_times)]
        end_times = gallery_times[np.isfinite(gallery_times)]
        if not len(start_times) or not len(end_times):
            raise ScoringError("Travel times need the times of queries and of gallery images.")
        log_ratios = prior.compute_log_ratios(start_times, end_times)
        temperature = _estimate_distance_temperature(base)
        self._costs = PRIOR_WEIGHT * temperature * (log_ratios.max() - log_ratios)
        query_cameras, gallery_cameras = np.split(prior.encode_cameras(cameras), [base.shape[0]])
        self._tables: CostTables = (
            query_times,
            gallery_times,
            query_cameras,
            gallery_cameras,
            prior.routes,
            prior.edges,
            self._costs,
        )
        self.upper_bound = base.upper_bound + float(self._costs.max())

    def compute_block(self, rows: slice, out: Array | None = None) -> DistanceBlock:
        block = self.base.compute_block(rows, out)

        def add_chunk_costs(chunk: slice) -> None:
            _add_costs(block.values[chunk], rows.start + chunk.start, self._tables)

        map_parallel(add_chunk_costs, partition_rows(len(block.values), 64))
        return DistanceBlock(block.values, block.tolerance + VALUE_TOLERANCE * self._costs.max())

    def compute_exact(self, rows: Array, columns: Array) -> Array:
        return self.base.compute_exact(rows, columns) + _get_pair_costs(rows, columns, self._tables)


def _list_same_identity_pairs(identities: Array) -> tuple[Array, Array]:
    """Return all ordered pairs of rows with equal sorted `identities`, subsampling large ones."""
    sizes = np.bincount(identities)[identities]
    positions = np.arange(len(identities)) - np.searchsorted(identities, identities)
    strides = -(-sizes // MAX_IMAGES_PER_VEHICLE)
    rows = np.flatnonzero(positions % strides == 0)
    entries = (np.ones(len(rows), bool), (rows, identities[rows]))
    membership = sparse.csr_array(entries, shape=(len(sizes), len(sizes)))
    origins, destinations = (membership @ membership.T).nonzero()
    is_distinct = origins != destinations
    return origins[is_distinct], destinations[is_distinct]


def _make_bin_edges(durations: Array) -> Array:
    """Return symmetric edges that are linear around zero and logarithmic for long delays."""
    time_scale = float(np.quantile(durations, 0.1)) / 2 if len(durations) else 1.0
    limit = np.arcsinh(2 * durations.max(initial=time_scale) / time_scale)
    return time_scale * np.sinh(np.linspace(-limit, limit, 2 * BIN_COUNT))


def _estimate_background(edges: Array, start_times: Array, end_times: Array) -> Array:
    """Return the histogram of delays between random times. It does not depend on their order."""
    random = np.random.default_rng(0)
    sampled_starts = random.choice(np.sort(start_times), SAMPLE_PAIR_COUNT)
    delays = random.choice(np.sort(end_times), SAMPLE_PAIR_COUNT) - sampled_starts
    counts = np.bincount(np.searchsorted(edges, delays), minlength=len(edges) + 1) + 1.0
    return ndimage.gaussian_filter1d(counts / counts.sum(), SMOOTHING_SIGMA)


def _fit_histograms(vehicle_counts: Array, background: Array) -> tuple[Array, Array]:
    """Return each route's smoothed histogram, and its best inlier fraction by leave-one-out."""
    smoothed = ndimage.gaussian_filter1d(vehicle_counts, SMOOTHING_SIGMA, axis=1)
    totals = vehicle_counts.sum(axis=1)[:, None]
    kernel_peak = 1 / (SMOOTHING_SIGMA * np.sqrt(2 * np.pi))
    held_out_densities = (smoothed - kernel_peak).clip(min=0) / (totals - 1).clip(min=1)
    log_ratios = [
        (vehicle_counts * np.log1p(fraction * (held_out_densities / background - 1))).sum(axis=1)
        for fraction in INLIER_FRACTIONS
    ]
    is_informative = np.max(log_ratios, axis=0) > MIN_LOG_LIKELIHOOD_RATIO
    inlier_fractions = np.where(is_informative, INLIER_FRACTIONS[np.argmax(log_ratios, axis=0)], 0)
    return smoothed / totals.clip(min=1), inlier_fractions[:, None]


def _estimate_distance_temperature(base: Distance) -> float:
    """Return the difference in distance that makes a match e times as likely, from a sample."""
    query_count = base.shape[0]
    sorted_distances = []
    for start in np.unique(np.linspace(0, query_count - 1, 4).astype(int)):
        rows = slice(start, min(start + SAMPLE_QUERY_COUNT // 4, query_count))
        sorted_distances.append(np.sort(base.compute_block(rows).values)[:, :256])
    similarities = -np.vstack(sorted_distances)
    # If true matches fill the first ranks, only the later ranks show the scale.
    stride = max(similarities.shape[1] // 49, 1)
    return min(estimate_temperature(similarities), estimate_temperature(similarities[:, ::stride]))


@jit_kernel
def _get_cost(row: int, column: int, tables: CostTables) -> float:
    query_times, gallery_times, query_cameras, gallery_cameras, routes, edges, costs = tables
    delay = gallery_times[column] - query_times[row]
    if np.isnan(delay):
        return costs[0, 0]
    route = routes[query_cameras[row], gallery_cameras[column]]
    return costs[route, np.searchsorted(edges, delay)]


@jit_kernel
def _add_costs(values: Array, first_row: int, tables: CostTables) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            values[row, column] += _get_cost(first_row + row, column, tables)


@jit_kernel
def _get_pair_costs(rows: Array, columns: Array, tables: CostTables) -> Array:
    costs = np.empty(len(rows))
    for pair in range(len(rows)):
        costs[pair] = _get_cost(rows[pair], columns[pair], tables)
    return costs
