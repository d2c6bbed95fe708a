"""The public benchmarks' names and official sizes."""

from dataclasses import dataclass

from fastvehicle.data.dataset import CROSS_CAMERA, TEN_DRAWS


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's image counts. `size` is the number in the file name of its test list."""

    family: str
    size: int
    train: int
    query: int
    gallery: int

    @property
    def identities(self) -> int:
        """The number of identities in the test split."""
        return self.size or 200

    @property
    def protocol(self) -> str:
        """The evaluation protocol."""
        return TEN_DRAWS if self.family == "VehicleID" else CROSS_CAMERA


# Keyed by fast-reid's registered names.
BENCHMARKS = {
    "VeRi": Benchmark("VeRi", 0, 37_778, 1_678, 11_579),
    "SmallVehicleID": Benchmark("VehicleID", 800, 113_346, 6_493 - 800, 800),
    "MediumVehicleID": Benchmark("VehicleID", 1600, 113_346, 13_377 - 1_600, 1_600),
    "LargeVehicleID": Benchmark("VehicleID", 2400, 113_346, 19_777 - 2_400, 2_400),
    # The query count of the full list is unknown, and no results are published on it.
    "VehicleID": Benchmark("VehicleID", 13164, 113_346, 0, 13_164),
    "SmallVeRiWild": Benchmark("VeRiWild", 3000, 277_797, 3_000, 38_861),
    "MediumVeRiWild": Benchmark("VeRiWild", 5000, 277_797, 5_000, 64_389),
    "LargeVeRiWild": Benchmark("VeRiWild", 10000, 277_797, 10_000, 128_517),
    "VeRiWild": Benchmark("VeRiWild", 10000, 277_797, 10_000, 128_517),
}


def is_official_split(name: str, query_count: int, gallery_size: int, identity_count: int) -> bool:
    """Return whether a test split has the name and the exact size of a benchmark."""
    benchmark = BENCHMARKS.get(name)
    if benchmark is None:
        return False
    official_sizes = (benchmark.query, benchmark.gallery, benchmark.identities)
    return (query_count, gallery_size, identity_count) == official_sizes
